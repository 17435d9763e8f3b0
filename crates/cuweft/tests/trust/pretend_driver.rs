//! A driver that hands out handles and host memory, and runs nothing.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuweft::driver::Table;
use cuweft::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUdevice, CUdevice_attribute as Attribute, CUdeviceptr, CUfunction,
    CUfunction_attribute, CUgraph, CUgraphEdgeData, CUgraphNode, CUgraphNodeParams,
    CUgraphNodeType, CUhostFn, CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmodule,
    CUmoduleLoadingMode, CUresult, CUstream,
};

/// An entry of the table that stores a value through its first argument.
macro_rules! gives {
    ($kind:ty, ($($argument:tt: $type:ty),*) => $value:expr) => {{
        unsafe extern "C" fn entry(to: *mut $kind, $($argument: $type),*) -> CUresult {
            let value = $value;
            // SAFETY: cuweft passes valid pointers.
            unsafe { to.write(value) };
            CUresult::CUDA_SUCCESS
        }
        Some(entry)
    }};
}

/// A number far from any other, as a handle or an address.
fn unique() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed) << 28
}

/// Memory for the host to touch, which lasts as long as the process.
fn host_memory(bytes: usize) -> *mut u8 {
    static ALL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());
    let memory = ALL
        .lock()
        .unwrap()
        .push_mut(vec![0; bytes + 256])
        .as_mut_ptr();
    memory.wrapping_add(memory.align_offset(256))
}

unsafe extern "C" fn add_node(
    node: *mut CUgraphNode,
    _: CUgraph,
    _: *const CUgraphNode,
    _: *const CUgraphEdgeData,
    _: usize,
    params: *mut CUgraphNodeParams,
) -> CUresult {
    static BODIES: [usize; 8] = [1; 8];
    // SAFETY: cuweft passes valid pointers, and the type says which member is in use.
    unsafe {
        let payload = &mut (*params).__bindgen_anon_1;
        match (*params).type_ {
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL => {
                payload.conditional.phGraph_out = BODIES.as_ptr().cast_mut().cast();
            }
            CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC => payload.alloc.dptr = unique() as u64,
            _ => {}
        }
        node.write(ptr::without_provenance_mut(unique()));
    }
    CUresult::CUDA_SUCCESS
}

/// Keeps the call for ever, like a stream that never gets to it.
extern "C" fn queue_host_call(_: CUstream, _: CUhostFn, data: *mut c_void) -> CUresult {
    static QUEUED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    QUEUED.lock().unwrap().push(data.addr());
    CUresult::CUDA_SUCCESS
}

fn attribute(which: Attribute) -> c_int {
    match which {
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => 0,
        Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 132,
        Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => 2048,
        _ => 1 << 24,
    }
}

pub(crate) fn table() -> Table {
    Table {
        cuDriverGetVersion: gives!(c_int, () => 13_000),
        cuDeviceGetCount: gives!(c_int, () => 1),
        cuDeviceGetAttribute: gives!(c_int, (which: Attribute, _: CUdevice) => attribute(which)),
        cuFuncGetAttribute: gives!(c_int, (which: CUfunction_attribute, _: CUfunction) => {
            1024 * c_int::from(
                which == CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            )
        }),
        cuOccupancyMaxActiveBlocksPerMultiprocessor: gives!(
            c_int,
            (_: CUfunction, threads: c_int, _: usize) => 2048 / threads
        ),
        cuModuleGetLoadingMode: gives!(CUmoduleLoadingMode, () => CUmoduleLoadingMode::CU_MODULE_LAZY_LOADING),
        cuStreamCreate: gives!(CUstream, (_: c_uint) => ptr::without_provenance_mut(unique())),
        cuMemAlloc_v2: gives!(CUdeviceptr, (_: usize) => unique() as u64),
        cuMemAllocManaged: gives!(CUdeviceptr, (bytes: usize, _: c_uint) => {
            host_memory(bytes).expose_provenance() as u64
        }),
        cuMemHostAlloc: gives!(*mut c_void, (bytes: usize, _: c_uint) => host_memory(bytes).cast()),
        cuMemGetAllocationGranularity: gives!(
            usize,
            (_: *const CUmemAllocationProp, _: CUmemAllocationGranularity_flags) => 2 << 20
        ),
        cuMemAddressReserve: gives!(CUdeviceptr, (_: usize, _: usize, _: CUdeviceptr, _: u64) => {
            unique() as u64
        }),
        cuModuleGetGlobal_v2: gives!(CUdeviceptr, (bytes: *mut usize, _: CUmodule, _: *const c_char) => {
            // SAFETY: cuweft passes valid pointers.
            unsafe { bytes.write(4) };
            unique() as u64
        }),
        cuLaunchHostFunc: Some(queue_host_call),
        cuGraphAddNode_v2: Some(add_node),
        cuGraphAddKernelNode_v2: gives!(CUgraphNode, (_: CUgraph, _: *const CUgraphNode, _: usize, _: *const CUDA_KERNEL_NODE_PARAMS) => ptr::without_provenance_mut(unique())),
        ..Table::inert()
    }
}
