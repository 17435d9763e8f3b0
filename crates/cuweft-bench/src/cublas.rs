//! The one cuBLAS operation that the workloads use, with the library loaded at run time.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, ensure};
use cuweft_cuda::driver::sys::CUstream;
use libloading::Library;

use crate::program::Gemm;

const NAMES: [&str; 4] = [
    "libcublas.so.13",
    "libcublas.so.12",
    "cublas64_13.dll",
    "cublas64_12.dll",
];

/// Given a workspace, cuBLAS puts no allocations in a graph.
pub(crate) const WORKSPACE_BYTES: usize = 32 << 20;

type Handle = *mut c_void;
type Create = unsafe extern "C" fn(*mut Handle) -> c_int;
type SetStream = unsafe extern "C" fn(Handle, CUstream) -> c_int;
type SetWorkspace = unsafe extern "C" fn(Handle, u64, usize) -> c_int;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, &f32, u64, c_int, u64, c_int, &f32, u64, c_int,
) -> c_int;

/// A handle on the current context. It and the library last as long as the process.
struct Cublas {
    handle: Handle,
    set_stream: SetStream,
    set_workspace: SetWorkspace,
    sgemm: Sgemm,
}

thread_local! {
    static LOADED: Result<Cublas> = Cublas::load();
}

/// Runs `work` with this thread's handle.
fn with_handle(work: impl FnOnce(&Cublas) -> Result<()>) -> Result<()> {
    LOADED.with(|loaded| work(loaded.as_ref().map_err(|error| anyhow!("{error:#}"))?))
}

/// Loads the library, which must not first happen inside a capture.
pub(crate) fn prepare() -> Result<()> {
    with_handle(|_| Ok(()))
}

/// # Safety
/// `addresses` are those of the product's [arrays](Gemm::arrays), which outlive the work.
pub(crate) unsafe fn submit(stream: CUstream, gemm: &Gemm, addresses: [u64; 4]) -> Result<()> {
    let ([out, workspace, a, b], n) = (addresses, gemm.width as c_int);
    // SAFETY: the caller's promise. Setting the stream resets the workspace, so it comes first.
    with_handle(
        |&Cublas {
             handle,
             set_stream,
             set_workspace,
             sgemm,
         }| unsafe {
            check("cublasSetStream", set_stream(handle, stream))?;
            check(
                "cublasSetWorkspace",
                set_workspace(handle, workspace, WORKSPACE_BYTES),
            )?;
            // cuBLAS is column-major, so the factors change places.
            check(
                "cublasSgemm",
                sgemm(handle, 0, 0, n, n, n, &1.0, b, n, a, n, &0.0, out, n),
            )
        },
    )
}

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{call} failed with status {status}");
    Ok(())
}

impl Cublas {
    fn load() -> Result<Self> {
        // SAFETY: the library is cuBLAS, each type is that of its function, and it is never unloaded.
        unsafe {
            let library = NAMES.into_iter().find_map(|name| Library::new(name).ok());
            let library = Box::leak(Box::new(
                library.context("cuBLAS is not on the library path")?,
            ));
            let mut handle = null_mut();
            check(
                "cublasCreate",
                library.get::<Create>(b"cublasCreate_v2")?(&mut handle),
            )?;
            Ok(Self {
                handle,
                set_stream: *library.get(b"cublasSetStream_v2")?,
                set_workspace: *library.get(b"cublasSetWorkspace_v2")?,
                sgemm: *library.get(b"cublasSgemm_v2")?,
            })
        }
    }
}
