//! Semaphores imported from another API.

use cuweft_backend::native;

use crate::context::{Context, Handle};
use crate::driver::sys::{CUextSemaphore_st, CUexternalSemaphore};

/// How a semaphore counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SemaphoreKind {
    /// Each signal lets one wait through, and must be submitted before that wait.
    Binary,
    /// A signal sets a rising value, and a wait ends once the value has been reached.
    Timeline,
}

/// A semaphore that another API has exported.
pub struct Semaphore {
    context: &'static Context,
    raw: Handle<CUextSemaphore_st>,
}

#[cfg(unix)]
impl crate::Device {
    /// Imports a semaphore from an opaque file descriptor.
    pub fn import_semaphore(
        &self,
        descriptor: std::os::fd::OwnedFd,
        kind: SemaphoreKind,
    ) -> cuweft_backend::Result<Semaphore> {
        use std::os::fd::AsRawFd;

        use crate::driver::output;
        use crate::driver::sys::{
            CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC, CUexternalSemaphoreHandleType as Type,
        };

        let type_ = match kind {
            SemaphoreKind::Binary => Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD,
            SemaphoreKind::Timeline => {
                Type::CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD
            }
        };
        let mut handle = CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC {
            type_,
            ..Default::default()
        };
        handle.handle.fd = descriptor.as_raw_fd();
        let (context, driver) = (self.context, self.context.enter()?);
        // SAFETY: the pointers are valid for the call, and the descriptor is open.
        let raw = output(|raw| unsafe { driver.cuImportExternalSemaphore(raw, &handle) })?;
        // The driver owns the descriptor now, but only because the import succeeded.
        std::mem::forget(descriptor);
        Ok(Semaphore {
            context,
            raw: Handle(raw),
        })
    }
}

impl Semaphore {
    pub(crate) fn raw_of(semaphore: &cuweft_ir::Semaphore) -> CUexternalSemaphore {
        native::get::<Self>(&semaphore.native).raw.0
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        // SAFETY: every signal and wait holds the semaphore until it has finished.
        self.context
            .destroy(|driver| unsafe { driver.cuDestroyExternalSemaphore(self.raw.0) });
    }
}
