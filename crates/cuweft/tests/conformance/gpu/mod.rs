//! What only a GPU has.

mod arrays;
mod binaries;
mod cublas;
mod device_launch;
mod foreign;
mod guest;
mod limits;
mod native;
#[cfg(unix)]
mod semaphores;
#[cfg(unix)]
mod vulkan;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cuweft::driver::Driver;
use cuweft::driver::sys::CUstream;
use cuweft::{IntoArgs, KernelCall, NodeParams, Result, Shape};

use crate::fixture::Fixture;

fn driver() -> Arc<Driver> {
    Driver::system().expect("these tests run where there is a driver")
}

/// One block of a kernel from `gpu_only.cu`.
fn gpu_only(f: &Fixture, kernel: &str, threads: usize, args: impl IntoArgs) -> Result<NodeParams> {
    let kernel = f
        .device
        .load_ptx(include_str!("../../kernels/gpu_only.ptx"))?
        .kernel(kernel)?;
    // SAFETY: each test gives a kernel an element for every thread.
    Ok(NodeParams::Kernel(unsafe {
        KernelCall::new(&kernel, Shape::new(1, threads), args)
    }))
}

/// Adds `amount` to the integer at `address`, as code that knows nothing of cuweft would.
///
/// # Safety
/// The stream is live, and the integer and the fixture's module outlive the work.
unsafe fn raw_add(f: &Fixture, stream: CUstream, mut address: u64, mut amount: i32) -> Result<()> {
    let mut arguments: [*mut c_void; 2] = [(&raw mut address).cast(), (&raw mut amount).cast()];
    let add = f.module.kernel("add")?.raw()?;
    // SAFETY: the kernel takes these two arguments.
    Ok(unsafe {
        driver().cuLaunchKernel(
            add,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            stream,
            arguments.as_mut_ptr(),
            ptr::null_mut(),
        )
    }?)
}
