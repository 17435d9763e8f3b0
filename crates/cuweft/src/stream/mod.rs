//! Streams: work that runs in order, at once or into a capture.

pub(crate) mod capture;
mod future;
mod lost;
mod outside_waits;
mod timeline;
mod timeout;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cuweft_backend::host::Deferred;
use cuweft_ir::verify;
use cuweft_ir::{self as ir, Op};
use parking_lot::Mutex;

use crate::error::{Error, Result, never_allocated, same_device};
use crate::work::Site;
use crate::{Device, Event, NodeParams, Ops, lower, ordering};

use capture::Recording;
pub use future::LaunchFuture;
pub(crate) use outside_waits::{Patience, waits_for_outside};
pub(crate) use timeline::{Hold, Mark, Timeline, Work, outside_foreign_calls};

/// A queue of work on one device. [`Ops`] submits to it; [`capture`](Self::capture) records instead.
///
/// Work on different streams runs side by side, except that two submissions of which one writes a
/// buffer that both use run in the order in which they were submitted.
///
/// A failure of the work, such as a panic in a callback, is reported once, by the first
/// wait on the stream, on one of its launches, or for a buffer that the work used. Dropping the last
/// handle to a stream waits for its work.
///
/// A fault on a GPU is [fatal](crate::DeviceError::Lost): every later call that needs a GPU returns it.
#[derive(Clone)]
pub struct Stream(Arc<Deferred<Inner>>);

struct Inner {
    timeline: Arc<Timeline>,
    mode: Mutex<Mode>,
}

#[derive(Clone)]
enum Mode {
    Eager,
    Capturing(Recording),
    /// A branch of a capture that has been joined.
    Closed,
}

impl Device {
    /// Makes a stream.
    pub fn stream(&self) -> Result<Stream> {
        crate::device::checks::from_environment()?;
        Ok(self.stream_on(self.backend()?.queue()?))
    }

    pub(crate) fn stream_on(&self, queue: Box<dyn cuweft_backend::Queue>) -> Stream {
        let inner = Inner {
            timeline: Timeline::new(self, queue),
            mode: Mutex::new(Mode::Eager),
        };
        Stream(Arc::new(Deferred::new(Box::new(inner))))
    }
}

impl Stream {
    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.timeline.device
    }

    /// Waits for all its work, and returns the first failure that no wait has reported.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.timeline("waited for")?.wait_for_all()
    }

    /// Whether all its work is over.
    #[track_caller]
    pub fn is_idle(&self) -> Result<bool> {
        self.timeline("queried")?.latest().poll()
    }

    /// Its timeline, for something that cannot be captured. Asking during a capture spoils that.
    #[track_caller]
    pub(crate) fn timeline(&self, action: &str) -> Result<&Arc<Timeline>> {
        match self.recording()? {
            None => Ok(&self.0.timeline),
            Some(recording) => Err(recording.spoil(format_args!("its stream was {action}"))),
        }
    }

    /// Tells it from every other stream and path that exists.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn recording(&self) -> Result<Option<Recording>> {
        match &*self.0.mode.lock() {
            Mode::Eager => Ok(None),
            Mode::Capturing(recording) => Ok(Some(recording.clone())),
            Mode::Closed => Err(Error::Capture(
                "this branch of a capture has been joined, and is closed".into(),
            )),
        }
    }

    /// Submits a node that has no bodies.
    pub(crate) fn run(&self, params: NodeParams, site: Site) -> Result<()> {
        let timeline = &self.0.timeline;
        let node = params.into_node(site, || Ok(self.device().clone()))?;
        check_eager(&node.op, self.device()).map_err(|error| match error {
            Error::Rule(problem) => problem.at(node.name(None)).into(),
            other => other,
        })?;
        if node.op.is_no_op() {
            return Ok(());
        }
        capture::check_escape(&node)?;
        let lowered = lower::op(&node, None, &timeline.failure)?;
        self.submit(lowered.map_or(node, |op| Arc::new(ir::Node::at(op, site))))
    }

    fn submit(&self, node: Arc<ir::Node>) -> Result<()> {
        let op = &node.op;
        let work = match op {
            _ if waits_for_outside(op) => Work::OutsideWait,
            Op::Host(_) | Op::WaitEvent(_) | Op::MemoryOps(_) => Work::Blocking,
            _ => Work::Plain,
        };
        let enter = |mark: &Mark| ordering::enter_op(op, mark);
        let mark = self.0.timeline.submit(work, enter, |queue, _| match op {
            // SAFETY: entering a free claims its buffer as ending.
            Op::Free(output) => unsafe { ordering::usage(output).free_output(queue) },
            // SAFETY: the op is checked, ordered by its claims and held below, and whoever made a
            // kernel call has answered for the kernel.
            _ => Ok(unsafe { queue.run(op) }?),
        })?;
        mark.hold(Hold::Node(node));
        Ok(())
    }

    /// Frees an output in stream order. Any other buffer goes when nothing refers to it.
    pub(crate) fn free_now(&self, buffer: &ir::Buffer) -> Result<()> {
        if buffer.is_graph_buffer() {
            return Err(never_allocated(buffer));
        }
        if !ordering::usage(buffer).is_output() {
            return Ok(());
        }
        verify::on_back_end(&Op::Free(buffer.clone()), self.device().id().kind)?;
        self.submit(Arc::new(ir::Node::new(Op::Free(buffer.clone()))))
    }

    /// Records an event, or, while capturing, makes it stand for the stream's place in the graph.
    #[track_caller]
    pub(crate) fn record(&self, event: &Event) -> Result<crate::Node> {
        match self.recording()? {
            Some(recording) => recording.capture_event(event)?,
            None => {
                self.push(NodeParams::RecordEvent(event.clone()))?;
                capture::release_event(event);
            }
        }
        Ok(crate::Node::none())
    }
}

/// The rules for an op that runs at once, beyond those for any op.
fn check_eager(op: &Op, device: &Device) -> Result<()> {
    verify::placement(&ir::Graph::default(), ir::BodyId::ROOT, op)?;
    verify::on_back_end(op, device.id().kind)?;
    let mut graph_buffer = match op {
        Op::Alloc(buffer) | Op::Free(buffer) => {
            Some(buffer).filter(|buffer| buffer.is_graph_buffer())
        }
        _ => None,
    };
    op.for_each_view(|view, _| {
        if view.buffer.is_graph_buffer() && view.buffer.bytes > 0 {
            graph_buffer = Some(&view.buffer);
        }
    });
    if let Some(buffer) = graph_buffer {
        return Err(never_allocated(buffer));
    }
    match (op, op.device()) {
        (Op::Copy(_) | Op::Free(_), _) | (_, None) => Ok(()),
        (_, Some(found)) => same_device("work given to a stream", found, device.id()),
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let latest = self.timeline.latest();
        if latest.settle().is_err() && !latest.is_finished() {
            // The work may still be running, so what it holds must stay.
            self.timeline.device.keep_until_over(latest);
        }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(on {})", self.device().id())
    }
}

/// A launch of an executable, to wait for, poll or await. Dropping it neither waits nor cancels.
pub struct Launch(Mark);

impl Launch {
    pub(crate) fn new(mark: Mark) -> Self {
        mark.timeline.watchers.fetch_add(1, Ordering::Relaxed);
        Self(mark)
    }

    /// Waits until it is over, and returns the first failure on its stream that no wait has reported.
    pub fn wait(self) -> Result<()> {
        self.0.wait()
    }

    /// Whether it is over.
    pub fn is_done(&self) -> Result<bool> {
        self.0.poll()
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.0.timeline.watchers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Launch(on {})", self.0.timeline.device.id())
    }
}
