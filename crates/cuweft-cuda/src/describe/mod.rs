//! Ops in the driver's structs, for streams, new nodes and updates alike.

mod host;
mod kernel;
mod signals;
mod transfer;

use std::ffi::c_void;

use cuweft_ir::View;

use crate::driver::sys::{
    CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS, CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS,
    CUexternalSemaphore, CUstreamBatchMemOpParams,
};

pub(crate) use host::{HostCall, copy_on_host};
pub(crate) use kernel::attributes;
pub(crate) use transfer::{End, copy, copy_box, fill};

/// Gives a view's address.
pub(crate) type Locate<'a> = &'a dyn Fn(&View) -> u64;

/// The arrays that the latest description points into. They are kept, so that describing an op
/// seldom allocates.
#[derive(Default)]
pub(crate) struct Scratch {
    arguments: Vec<u8>,
    argument_bytes: usize,
    /// To each argument, or to all of them and their size.
    pointers: Vec<*mut c_void>,
    memory_ops: Vec<CUstreamBatchMemOpParams>,
    semaphores: Vec<CUexternalSemaphore>,
    signals: Vec<CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS>,
    waits: Vec<CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS>,
}

// SAFETY: its pointers are rewritten before each use, which takes `&mut`.
unsafe impl Send for Scratch {}
// SAFETY: as above.
unsafe impl Sync for Scratch {}
