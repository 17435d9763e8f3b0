//! What only a GPU has. The CPU device refuses each of these by name.

mod adopt;
mod array;
mod blas;
#[cfg(feature = "cudarc")]
mod cudarc;
mod foreign;
mod import;
mod keeping;
mod native;
mod recorder;
#[cfg(unix)]
mod semaphore;
mod texture;

use std::any::Any;

use cuweft_cuda::driver;

use crate::error::{Error, Result};
use crate::{Device, DeviceError};

pub use array::{Array, Texel};
pub use blas::{Blas, BlasElement, Product};
#[cfg(feature = "cudarc")]
pub use cudarc::{CudarcScope, Loan, SharedStream};
pub(crate) use foreign::Foreign;
pub use keeping::KeepUploads;
pub use recorder::Recorder;
pub use texture::Texture;

impl Device {
    /// The CUDA back end, which `feature` needs.
    pub(crate) fn gpu(&self, feature: &str) -> Result<&'static cuweft_cuda::Device> {
        let backend: &dyn Any = self.backend()?;
        backend
            .downcast_ref()
            .ok_or_else(|| DeviceError::needs_gpu(feature).into())
    }
}

/// Lets `?` pass on a failure of a raw call.
impl From<driver::Error> for Error {
    fn from(error: driver::Error) -> Self {
        DeviceError::from(error).into()
    }
}
