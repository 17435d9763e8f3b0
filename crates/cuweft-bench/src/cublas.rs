//! The one cuBLAS operation that the workloads use.

use std::ffi::c_int;

use anyhow::Result;
use cuweft_cuda::cublas::{self, Cublas, Scalar};
use cuweft_cuda::driver::Driver;
use cuweft_cuda::driver::sys::CUstream;

use crate::program::Gemm;

/// Given a workspace, cuBLAS puts no allocations in a graph.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;

/// The handle of the GPU that the benchmarks run on.
fn handle() -> Result<&'static Cublas> {
    let ordinal = cuweft::Device::best()?.id().ordinal;
    Ok(cuweft_cuda::Device::open(&Driver::system()?, ordinal)?.cublas()?)
}

/// Loads the library, which must not first happen inside a capture.
pub(crate) fn prepare() -> Result<()> {
    handle().map(drop)
}

/// # Safety
/// `addresses` are those of the product's [arrays](Gemm::arrays), which outlive the work.
pub(crate) unsafe fn submit(stream: CUstream, gemm: &Gemm, addresses: [u64; 4]) -> Result<()> {
    let [out, workspace, a, b] = addresses;
    let product = cublas::Gemm {
        scalar: Scalar::F32,
        sizes: [gemm.width as c_int; 3],
        transposed: [false; 2],
        factors: [1.0, 0.0],
        addresses: [out, a, b],
    };
    // SAFETY: the caller's promise.
    Ok(unsafe { handle()?.gemm(stream, &product, (workspace, WORKSPACE_BYTES)) }?)
}
