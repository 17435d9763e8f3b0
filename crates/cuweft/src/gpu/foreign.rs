//! Work that other code submits to a raw stream.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use cuweft_backend::native;
use cuweft_cuda::driver::sys::{CUstream, CUstreamCaptureMode};
use cuweft_ir::{self as ir, Op};

use crate::error::{Error, Result};
use crate::stream::{Hold, Mark, Work};
use crate::work::Site;
use crate::{CaptureMode, Path, Stream, View, ordering};

const FEATURE: &str = "a call on a raw stream";

/// Taking a view's address pins it, and orders it against all work that follows raw pointers.
pub(super) fn expose(uses: &[View<u8>]) -> Result<Vec<ir::View>> {
    (uses
        .iter()
        .map(|view| view.address().map(|_| view.any.ir.clone())))
    .collect()
}

impl Path {
    /// # Safety
    /// As for [`Ops::foreign`](crate::Ops::foreign).
    pub(crate) unsafe fn capture_foreign<R>(
        &self,
        mode: CaptureMode,
        uses: &[View<u8>],
        site: Site,
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let device = self.device()?;
        let gpu = device.gpu(FEATURE)?;
        let mode = match mode {
            CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        // SAFETY: the caller makes the same promise.
        let (value, imported) = unsafe { gpu.capture(mode, &expose(uses)?, calls) }??;
        if imported.graph.is_empty() {
            return Err(Error::Capture(format!(
                "the calls at {site} submitted nothing to the stream that they were given"
            )));
        }
        self.add_imported(&imported, site)?;
        Ok(value)
    }

    pub(super) fn add_imported(&self, imported: &cuweft_cuda::Imported, site: Site) -> Result<()> {
        imported.temporaries.iter().for_each(ordering::expose);
        if imported.graph.is_empty() {
            return Ok(());
        }
        self.splice(&imported.graph, site)
    }
}

impl Stream {
    /// # Safety
    /// As for [`Ops::foreign`](crate::Ops::foreign).
    #[track_caller]
    pub(crate) unsafe fn run_foreign<R>(
        &self,
        uses: &[View<u8>],
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let (device, gpu) = (self.device().id(), self.device().gpu(FEATURE)?);
        if let Some(view) = uses
            .iter()
            .find(|view| view.any.ir.buffer.is_graph_buffer() && !view.is_empty())
        {
            let buffer = view.any.ir.buffer.to_string();
            return Err(ir::verify::Problem::NeverAllocated { buffer }.into());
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
