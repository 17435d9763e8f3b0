//! Capturing calls that other code makes into the driver, and reading them back.
//!
//! This tells what the driver tells: kernels with their argument bytes, copies, fills, and memory
//! nodes, all with raw addresses. Making views of those is the caller's business. A capture with
//! anything else in it stays whole, as one [`foreign`] node.

mod allocation;
mod foreign;
mod functions;
mod held;
mod read;
mod transfer;

use std::ops::Range;

use cuweft_backend::{Error, Result};
use cuweft_ir::{self as ir, Native, Op};

use crate::Device;
use crate::context::{Context, Handle};
use crate::driver::output;
use crate::driver::sys::{CUgraph, CUresult, CUstream, CUstream_st, CUstreamCaptureMode};
use crate::error::reword;
use crate::graph::OwnedGraph;
use crate::queue::create_stream;

pub use allocation::Allocation;
#[cfg(test)]
pub(crate) use foreign::Contents;
pub(crate) use foreign::ForeignGraph;
pub use functions::Functions;
pub use held::{HELD_TEMPORARIES, spans};
pub use read::{Listing, Work};
pub use transfer::{CapturedCopy, CapturedFill, CopyEnds};

/// A graph of the driver's that other code has filled. Dropping it destroys it, and with it the
/// state that libraries have hung on it.
pub struct CapturedGraph(OwnedGraph);

impl CapturedGraph {
    /// What it holds.
    pub fn read(&mut self, functions: &mut Functions) -> Result<Listing> {
        read::read(&mut self.0, functions)
    }

    /// All of it as one node, which keeps `kept`.
    pub fn into_foreign(self, listing: &Listing, kept: Native) -> Op {
        ForeignGraph::op(self.0, listing.contents(), kept)
    }

    /// Destroys it, and returns memory at the addresses that these allocations of it had.
    pub fn into_held(self, allocations: Vec<Range<u64>>) -> Result<Vec<ir::Buffer>> {
        held::hold(self.0, allocations)
    }
}

/// What came of running calls in a capture.
pub struct Outcome<R> {
    /// What the calls returned.
    pub value: R,
    /// The graph, or the likely reason why the driver gave none.
    pub graph: Result<CapturedGraph>,
}

impl Device {
    /// Captures what `calls` submits to `stream`, or else to a new stream, with the context current.
    /// The stream leaves the capture whatever happens, a panic included.
    ///
    /// # Safety
    /// The stream is of this context. `calls` neither ends the capture nor destroys the stream.
    pub unsafe fn capture<R>(
        &self,
        stream: Option<CUstream>,
        mode: CUstreamCaptureMode,
        calls: impl FnOnce(CUstream) -> R,
    ) -> Result<Outcome<R>> {
        let _current = self.context.make_current()?;
        let own;
        let stream = match stream {
            Some(stream) => stream,
            None => {
                own = OwnStream(self.context, create_stream(&*self.context.enter()?)?);
                own.1.0
            }
        };
        // SAFETY: the caller's promise, and the context is current.
        let capture = unsafe { Capture::begin(self.context, stream, mode) }?;
        let value = calls(stream);
        let graph = capture.end().map(CapturedGraph);
        Ok(Outcome { value, graph })
    }

    /// Takes over a graph.
    ///
    /// # Safety
    /// It is a top-level graph of this context that nothing else uses or destroys.
    pub unsafe fn adopt_graph(&self, raw: CUgraph) -> CapturedGraph {
        // SAFETY: the caller makes the same promise.
        CapturedGraph(unsafe { OwnedGraph::adopt(self.context, raw) })
    }
}

struct OwnStream(&'static Context, Handle<CUstream_st>);

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is not used again.
        self.0
            .destroy(|driver| unsafe { driver.cuStreamDestroy_v2(self.1.0) });
    }
}

/// A stream, while it captures.
struct Capture {
    context: &'static Context,
    stream: CUstream,
}

impl Capture {
    /// # Safety
    /// The stream is of the context, which is current, and outlives the result.
    unsafe fn begin(
        context: &'static Context,
        stream: CUstream,
        mode: CUstreamCaptureMode,
    ) -> Result<Self> {
        let mut open = context.open_captures.lock();
        // SAFETY: the caller's promise.
        let begun = unsafe { context.driver.cuStreamBeginCapture_v2(stream, mode) };
        begun.map_err(|error| {
            reword(error, |why| {
                format!("the stream is the default one, or is capturing already: {why}")
            })
        })?;
        *open += 1;
        Ok(Self { context, stream })
    }

    fn end(self) -> Result<OwnedGraph> {
        std::mem::ManuallyDrop::new(self).leave()
    }

    /// The stream leaves the capture even if that has been spoiled and gives no graph.
    fn leave(&self) -> Result<OwnedGraph> {
        // SAFETY: the stream is capturing, and the graph is given to the caller.
        let graph = unsafe {
            output(|raw| self.context.driver.cuStreamEndCapture(self.stream, raw))
                .map(|raw| OwnedGraph::adopt(self.context, raw))
                .map_err(with_likely_cause)
        };
        *self.context.open_captures.lock() -= 1;
        graph
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        // The panic that abandoned the capture is the one to report.
        drop(self.leave());
    }
}

fn with_likely_cause(error: crate::driver::Error) -> Error {
    let cause = match error.code() {
        Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) => {
            "; most likely they read a result back, synchronized, or waited for an event from outside the capture, as cudarc's event tracking does"
        }
        Some(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED) => {
            "; they drew in another stream and did not wait for it"
        }
        _ => "",
    };
    reword(error, |why| {
        format!("the captured calls did not make a graph: {why}{cause}")
    })
}
