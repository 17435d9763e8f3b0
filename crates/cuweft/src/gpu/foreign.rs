//! Work that other code submits to a raw stream.

use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};

use cuweft_backend::native;
use cuweft_cuda::CapturedGraph;
use cuweft_cuda::driver::sys::{CUstream, CUstreamCaptureMode};
use cuweft_ir::{self as ir, Access, Op};

use super::import::{HostMemory, Keeper, Reach, Snapshots, Terms, import};
use super::keeping::Keeping;
use crate::cursor::{Cursor, Target};
use crate::error::{Error, Result, never_allocated};
use crate::stream::{Hold, Mark, Work, capture};
use crate::work::Site;
use crate::{CaptureMode, Device, Path, Stream, View, ordering};

const FEATURE: &str = "a call on a raw stream";

/// Taking a view's address pins it, and orders it against all work that follows raw pointers.
pub(super) fn expose(uses: &[View<u8>]) -> Result<Vec<ir::View>> {
    (uses
        .iter()
        .map(|view| view.address().map(|_| view.any.ir.clone())))
    .collect()
}

/// What is promised of calls on a raw stream.
#[derive(Clone, Copy)]
pub(crate) struct Foreign<'a> {
    pub(crate) uses: &'a [View<u8>],
    /// If the calls touch nothing but `uses`: how many of those, from the first on, they only read.
    pub(crate) only_read: Option<usize>,
    /// Whether they may free host memory that they upload, as Rust code does.
    pub(crate) frees_uploads: bool,
}

impl<'a> Foreign<'a> {
    pub(crate) fn using(uses: &'a [View<u8>]) -> Self {
        Self {
            uses,
            only_read: None,
            frees_uploads: false,
        }
    }

    /// Runs the calls, or captures them.
    ///
    /// # Safety
    /// As for [`Ops::foreign`](crate::Ops::foreign), and the fields are true.
    #[track_caller]
    pub(crate) unsafe fn submit<R>(
        self,
        on: &(impl Target + ?Sized),
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let recording = on.as_stream().map(Stream::recording).transpose()?;
        let mode = recording.flatten().map(|recording| recording.mode());
        // SAFETY: the caller makes the same promise.
        unsafe {
            match on.cursor()? {
                Cursor::Eager(stream) => stream.run_foreign(self.uses, calls),
                Cursor::Recording(path) => self.capture(&path, mode.unwrap_or_default(), calls),
            }
        }
    }

    /// # Safety
    /// As for [`submit`](Self::submit).
    #[track_caller]
    unsafe fn capture<R>(
        self,
        path: &Path,
        mode: CaptureMode,
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let device = path.device()?;
        device.gpu(FEATURE)?;
        expose(self.uses)?;
        // SAFETY: the caller makes the same promise.
        unsafe {
            let (outcome, keeping) = Keeping::during(|| capture_raw(&device, None, mode, calls));
            let (value, captured) = outcome?;
            let host_memory = match self.frees_uploads {
                true => HostMemory::Kept(&keeping),
                false => HostMemory::Promised,
            };
            let imported = self.import(&device, captured, host_memory)?;
            path.add_captured(&imported, Location::caller())?;
            Ok(value)
        }
    }

    /// # Safety
    /// The graph's work keeps the promises of [`submit`](Self::submit).
    pub(super) unsafe fn import(
        self,
        device: &Device,
        captured: CapturedGraph,
        host_memory: HostMemory<'_>,
    ) -> Result<ir::Graph> {
        let (keeper, uses) = (Keeper::default(), expose(self.uses)?);
        let footprint = self.only_read.map(|only_read| {
            let access = |index| {
                if index < only_read {
                    Access::Read
                } else {
                    Access::Write
                }
            };
            (uses.iter().cloned().zip((0..).map(access))).collect::<Vec<_>>()
        });
        let terms = Terms {
            device,
            keeper: &keeper,
            functions: &mut device.gpu(FEATURE)?.functions(keeper.to_native()),
            uses: &uses,
            reach: Reach::Declared,
            footprint: footprint.as_deref(),
            purity: None,
            host_memory,
            snapshots: &mut Snapshots::default(),
        };
        // SAFETY: the caller has promised the terms.
        let imported = unsafe { import(captured, terms) }?;
        if self.only_read.is_some() {
            check_visible(&imported, &uses)?;
        }
        Ok(imported)
    }
}

/// A foreign node does not show its views, so nothing would check an output's lifetime or a host
/// node's slices against it. Calls that declare their accesses count on both checks.
fn check_visible(imported: &ir::Graph, uses: &[ir::View]) -> Result<()> {
    let needs_checks = |view: &&ir::View| {
        view.buffer.kind != ir::MemoryKind::Device || ordering::usage(&view.buffer).is_output()
    };
    let has_foreign = imported
        .nodes()
        .any(|(_, node)| matches!(node.op, Op::Foreign(_)));
    match uses.iter().find(needs_checks) {
        Some(view) if has_foreign => Err(Error::Capture(format!(
            "the captured calls do something that cuweft cannot read back, so they cannot use {}, which is an output or on the host",
            view.buffer
        ))),
        _ => Ok(()),
    }
}

/// Has the driver capture what `calls` submits to `stream`, or else to a new stream.
///
/// # Safety
/// The stream is the device's. `calls` neither ends the capture nor destroys the stream.
pub(super) unsafe fn capture_raw<R>(
    device: &Device,
    stream: Option<CUstream>,
    mode: CaptureMode,
    calls: impl FnOnce(CUstream) -> Result<R>,
) -> Result<(R, CapturedGraph)> {
    let mode = match mode {
        CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
    };
    // SAFETY: the caller makes the same promise.
    let outcome = unsafe { device.gpu(FEATURE)?.capture(stream, mode, calls) }?;
    match (outcome.value, outcome.graph) {
        (Err(own), Err(spoiled)) => Err(Error::Capture(format!("{own}, and {spoiled}"))),
        (value, graph) => Ok((value?, graph?)),
    }
}

impl Path {
    pub(super) fn add_captured(&self, captured: &ir::Graph, site: Site) -> Result<()> {
        if captured.is_empty() {
            return Err(capture::empty(site));
        }
        self.splice(captured, site)
    }
}

impl Stream {
    /// # Safety
    /// As for [`Ops::foreign`](crate::Ops::foreign).
    #[track_caller]
    unsafe fn run_foreign<R>(
        &self,
        uses: &[View<u8>],
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let (device, gpu) = (self.device().id(), self.device().gpu(FEATURE)?);
        if let Some(view) = uses
            .iter()
            .find(|view| view.any.ir.buffer.is_graph_buffer() && !view.is_empty())
        {
            return Err(never_allocated(&view.any.ir.buffer));
        }
        // It is ordered, and keeps its memory, as a foreign node is and does.
        let graph = ir::Object::new(ir::ObjectInfo {
            device,
            native: native::wrap(Box::new(expose(uses)?)),
        });
        let op = Op::Foreign(ir::Foreign {
            graph,
            fits_in_body: false,
        });
        let enter = |mark: &Mark| ordering::enter_op(&op, mark);
        let mut outcome = None;
        self.timeline("given raw calls")?
            .submit(Work::Blocking, enter, |queue, mark| {
                // Calls that fail halfway have still submitted work.
                mark.hold(Hold::Any(Box::new(op.clone())));
                let stream = cuweft_cuda::Queue::of(queue).raw();
                outcome =
                    Some(gpu.with_current(|| catch_unwind(AssertUnwindSafe(|| calls(stream))))?);
                Ok(())
            })?;
        outcome
            .expect("a submission that succeeds has run")
            .unwrap_or_else(|panic| resume_unwind(panic))
    }
}
