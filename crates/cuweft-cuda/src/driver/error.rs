use std::fmt;

use super::sys::CUresult;
use crate::Version;

/// Why the driver could not be used, or refused a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library did not load; holds the loader's reason.
    #[error("no NVIDIA driver is installed ({0})")]
    NoDriver(String),
    /// The driver sees no GPU.
    #[error("the NVIDIA driver found no GPU")]
    NoDevice,
    /// A feature is newer than the driver.
    #[error(
        "{feature} needs a driver for CUDA {needs} or later, but this one supports CUDA {found}"
    )]
    TooOld {
        /// What was asked for.
        feature: &'static str,
        /// The release that brought it.
        needs: Version,
        /// The driver's release.
        found: Version,
    },
    /// The driver does not export a function.
    #[error("this driver, for CUDA {found}, lacks {call}")]
    MissingFunction {
        /// The exported name.
        call: &'static str,
        /// The driver's release.
        found: Version,
    },
    /// A call returned an error code.
    #[error("{0}")]
    Call(Failure),
}

impl Error {
    /// The driver's code, if a call returned one.
    pub fn code(&self) -> Option<CUresult> {
        match self {
            Self::Call(failure) => Some(failure.code),
            _ => None,
        }
    }
}

/// A driver call and the code it returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The exported name.
    pub call: &'static str,
    /// What it returned.
    pub code: CUresult,
    /// The code's name in `cuda.h`.
    pub name: &'static str,
    /// The driver's description of the code.
    pub meaning: &'static str,
}

impl Failure {
    /// Whether all later work fails too. Such a code comes from earlier work on the device, not
    /// from the call that reports it.
    pub fn is_sticky(&self) -> bool {
        matches!(
            self.code,
            CUresult::CUDA_ERROR_CONTAINED
                | CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
                | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
                | CUresult::CUDA_ERROR_ASSERT
                | CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR
                | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
                | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
                | CUresult::CUDA_ERROR_INVALID_ADDRESS_SPACE
                | CUresult::CUDA_ERROR_INVALID_PC
                | CUresult::CUDA_ERROR_LAUNCH_FAILED
                | CUresult::CUDA_ERROR_TENSOR_MEMORY_LEAK
                | CUresult::CUDA_ERROR_MPS_CLIENT_TERMINATED
                | CUresult::CUDA_ERROR_EXTERNAL_DEVICE
        )
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            call,
            code,
            name,
            meaning,
        } = self;
        write!(f, "{call} failed with {name} ({}): {meaning}", code.0)?;
        if self.is_sticky() {
            f.write_str("; the GPU is unusable until the process restarts")?;
        }
        Ok(())
    }
}
