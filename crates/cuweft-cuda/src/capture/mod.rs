//! Capturing calls that other code makes into the driver, and reading them back as ops.
//!
//! Kernels, copies and fills become nodes of their own, and memory nodes become [`held`] memory. A
//! capture with anything else in it stays whole, as one [`foreign`] node.

mod adopt;
mod foreign;
mod held;
mod import;
mod read;

use cuweft_backend::Result;
use cuweft_ir::{self as ir, View};

use crate::Device;
use crate::context::{Context, Handle};
use crate::driver::output;
use crate::driver::sys::{CUstream, CUstream_st, CUstreamCaptureMode};
use crate::error::reword;
use crate::graph::OwnedGraph;
use crate::queue::create_stream;

pub use adopt::AdoptedGraph;
#[cfg(test)]
pub(crate) use foreign::Contents;
pub(crate) use foreign::ForeignGraph;

/// A capture, read back.
pub struct Imported {
    /// Its work, in one body.
    pub graph: ir::Graph,
    /// The memory that it allocates and frees. Its nodes reach this by raw pointers.
    pub temporaries: Vec<ir::Buffer>,
}

impl Device {
    /// Captures what `calls` submits to a new stream, with the context current. `uses` are placed
    /// views that the work touches; the nodes keep them, and copies and fills refer to them.
    ///
    /// If `calls` fails or panics, the capture is ended and thrown away.
    ///
    /// # Safety
    /// `calls` neither ends the capture nor destroys the stream, and whatever else the work uses
    /// outlives the nodes.
    pub unsafe fn capture<R, E>(
        &self,
        mode: CUstreamCaptureMode,
        uses: &[View],
        calls: impl FnOnce(CUstream) -> Result<R, E>,
    ) -> Result<Result<(R, Imported), E>> {
        let _current = self.context.make_current()?;
        let mut capture = Capture::begin(self.context, mode)?;
        let value = match calls(capture.stream.0) {
            Ok(value) => value,
            Err(error) => return Ok(Err(error)),
        };
        let graph = capture.end().map_err(|error| {
            reword(error, |why| {
                format!("the captured calls did not make a graph: {why}")
            })
        })?;
        Ok(Ok((value, import::import(graph, uses)?)))
    }
}

/// A stream of its own, while it captures.
struct Capture {
    context: &'static Context,
    stream: Handle<CUstream_st>,
    is_active: bool,
}

impl Capture {
    fn begin(context: &'static Context, mode: CUstreamCaptureMode) -> Result<Self> {
        let stream = create_stream(&*context.enter()?)?;
        let mut capture = Self {
            context,
            stream,
            is_active: false,
        };
        // SAFETY: the stream is new, and the caller has made the context current.
        unsafe {
            context
                .driver
                .cuStreamBeginCapture_v2(capture.stream.0, mode)
        }?;
        capture.is_active = true;
        Ok(capture)
    }

    /// The stream leaves the capture even if that has been spoiled and gives no graph.
    fn end(&mut self) -> Result<OwnedGraph> {
        self.is_active = false;
        // SAFETY: the stream is capturing, and the graph is given to the caller.
        unsafe {
            let raw = output(|raw| self.context.driver.cuStreamEndCapture(self.stream.0, raw))?;
            Ok(OwnedGraph::adopt(self.context, raw))
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.is_active {
            // The failure that abandoned the capture is the one to report.
            drop(self.end());
        }
        // SAFETY: the stream is not used again.
        self.context
            .destroy(|driver| unsafe { driver.cuStreamDestroy_v2(self.stream.0) });
    }
}
