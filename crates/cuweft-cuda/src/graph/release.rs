//! Freeing a memory node's allocation outside its graph.
//!
//! On driver 580, `cuMemFree` and `cuMemFreeAsync` of such memory crash if another thread trims graph
//! memory meanwhile, or runs out of device memory. Any library's thread can do that, so no lock
//! would do. A free node is safe, so each allocation gets a graph that is nothing else.

use cuweft_backend::Result;
use parking_lot::Mutex;

use super::{Node, OwnedExec, OwnedGraph};
use crate::context::Context;
use crate::driver::sys::CUstream;
use crate::driver::{self, Driver};

/// Frees what one memory node allocates, each time that it has.
pub(crate) struct Release {
    context: &'static Context,
    pub(crate) address: u64,
    /// Made on first use.
    exec: Mutex<Option<OwnedExec>>,
}

impl Release {
    pub(crate) fn new(context: &'static Context, address: u64) -> Self {
        Self {
            context,
            address,
            exec: Mutex::default(),
        }
    }

    /// Frees the allocation after the work now on `stream`.
    ///
    /// # Safety
    /// It is live, and only that work uses it. The stream is live, and `driver` is entered.
    pub(crate) unsafe fn after(
        &self,
        driver: &Driver,
        stream: CUstream,
    ) -> Result<(), driver::Error> {
        // SAFETY: the caller's promise. A graph takes memory of its own, and freeing must work when
        // there is none left. `cuMemFree` would not do: compute-sanitizer misses it, and then finds
        // faults in the next allocation at that address.
        unsafe {
            (self.launch(driver, stream)).or_else(|_| driver.cuMemFreeAsync(self.address, stream))
        }
    }

    /// Frees the allocation, so that its node can run again on any stream.
    ///
    /// # Safety
    /// It is live, and no work uses it.
    pub(crate) unsafe fn now(&self) {
        let stream = self.context.heap.stream.0;
        // SAFETY: the caller's promise, and the stream lives as long as the context.
        self.context.destroy(|driver| unsafe {
            self.after(driver, stream)?;
            driver.cuStreamSynchronize(stream)
        });
    }

    /// # Safety
    /// As for [`after`](Self::after).
    unsafe fn launch(&self, driver: &Driver, stream: CUstream) -> Result<()> {
        let exec = match &mut *self.exec.lock() {
            Some(exec) => exec.raw(),
            none => {
                let mut graph = OwnedGraph::new(self.context)?;
                // SAFETY: the description points to nothing.
                unsafe { graph.add_root(&mut Node::free(self.address)) }?;
                none.insert(graph.instantiate(&mut Default::default())?)
                    .raw()
            }
        };
        // SAFETY: the caller's promise, by which no other thread frees it meanwhile.
        Ok(unsafe { driver.cuGraphLaunch(exec, stream) }?)
    }
}
