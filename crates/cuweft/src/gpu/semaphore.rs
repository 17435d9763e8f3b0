//! Importing semaphores from other APIs.

use std::os::fd::OwnedFd;

use cuweft_backend::native;
use cuweft_cuda::SemaphoreKind;
use cuweft_ir as ir;

use crate::error::Result;
use crate::{Device, Semaphore};

impl Device {
    /// Imports a semaphore that another API has exported as an opaque file descriptor, as
    /// `vkGetSemaphoreFdKHR` does. It needs the GPU that the exporter uses.
    ///
    /// A node keeps the timeline value that it was given, so [set](crate::Exec::set_node) the next
    /// value before each launch.
    ///
    /// ```no_run
    /// # use cuweft::{Device, Graph, Ops, SemaphoreKind};
    /// # fn exported() -> std::os::fd::OwnedFd { unreachable!() }
    /// let device = Device::cuda(0)?;
    /// let frames = device.import_semaphore(exported(), SemaphoreKind::Timeline)?;
    /// let pixels = device.buffer::<u32>(1024)?;
    /// let graph = Graph::new();
    /// let path = graph.path(&device);
    /// path.wait_semaphore(&frames, 1)?;
    /// path.fill(&pixels, 0)?;
    /// path.signal_semaphore(&frames, 2)?;
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn import_semaphore(&self, descriptor: OwnedFd, kind: SemaphoreKind) -> Result<Semaphore> {
        let semaphore = self
            .gpu("an external semaphore")?
            .import_semaphore(descriptor, kind)?;
        let (device, native) = (self.id(), native::wrap(Box::new(semaphore)));
        Ok(Semaphore(ir::Semaphore::new(ir::ObjectInfo {
            device,
            native,
        })))
    }
}
