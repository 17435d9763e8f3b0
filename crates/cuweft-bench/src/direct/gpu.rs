//! The thinnest owners of driver objects that the baselines need. Errors in `Drop` are left to
//! the next call, which a broken context fails as well.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anyhow::{Result, ensure};
use cuweft_cuda::driver::sys::*;
use cuweft_cuda::driver::{Driver, output};

use crate::program::Shape;

/// A GPU's primary context, made current on this thread, and one stream. They last as long as the
/// process.
pub(crate) struct Gpu {
    pub(super) driver: Arc<Driver>,
    pub(super) context: CUcontext,
    pub(super) stream: CUstream,
    modules: RefCell<HashMap<*const u8, CUmodule>>,
}

impl Gpu {
    /// The GPU behind a device, unless that is the CPU.
    pub(crate) fn of(device: &cuweft::Device) -> Result<Option<Self>> {
        let ordinal = device.is_gpu().then(|| device.id().ordinal.into());
        ordinal.map(Self::open).transpose()
    }

    fn open(ordinal: i32) -> Result<Self> {
        let driver = Driver::system()?;
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: each call gets a valid pointer for its result, and handles from those before it.
        unsafe {
            let device = output(|device| driver.cuDeviceGet(device, ordinal))?;
            let context = output(|context| driver.cuDevicePrimaryCtxRetain(context, device))?;
            driver.cuCtxSetCurrent(context)?;
            Ok(Self {
                stream: output(|stream| driver.cuStreamCreate(stream, flags))?,
                context,
                driver,
                modules: RefCell::default(),
            })
        }
    }

    pub(crate) fn function(&self, ptx: &'static str, name: &str) -> Result<CUfunction> {
        let mut modules = self.modules.borrow_mut();
        let module = match modules.get(&ptx.as_ptr()) {
            Some(&module) => module,
            None => {
                let text = CString::new(ptx)?;
                // SAFETY: the image is PTX that ends in a NUL.
                output(|out| unsafe { self.driver.cuModuleLoadData(out, text.as_ptr().cast()) })?
            }
        };
        modules.insert(ptx.as_ptr(), module);
        let name = CString::new(name)?;
        // SAFETY: modules are never unloaded, and the name ends in a NUL.
        Ok(output(|out| unsafe {
            self.driver.cuModuleGetFunction(out, module, name.as_ptr())
        })?)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        Ok(unsafe { self.driver.cuStreamSynchronize(self.stream) }?)
    }
}

/// Device or pinned memory. Under unified addressing one address serves the host and the device.
pub(crate) struct Memory<'gpu> {
    gpu: &'gpu Gpu,
    pub(crate) address: CUdeviceptr,
    bytes: usize,
    pinned: bool,
}

impl<'gpu> Memory<'gpu> {
    pub(crate) fn device(gpu: &'gpu Gpu, bytes: usize) -> Result<Self> {
        Ok(Self {
            // SAFETY: the pointer is valid for the call.
            address: output(|out| unsafe { gpu.driver.cuMemAlloc_v2(out, bytes) })?,
            pinned: false,
            gpu,
            bytes,
        })
    }

    pub(super) fn pinned(gpu: &'gpu Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the pointer is valid for the call.
        let host = output(|out| unsafe { gpu.driver.cuMemHostAlloc(out, bytes, 0) })?;
        Ok(Self {
            address: host as CUdeviceptr,
            pinned: true,
            gpu,
            bytes,
        })
    }

    /// The stream must be idle.
    pub(super) fn write(&mut self, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.bytes);
        // SAFETY: both sides have that length, and nothing else uses them until the copy is over.
        unsafe { self.copy(self.address as *mut u8, from.as_ptr()) }
    }

    /// The stream must be idle.
    pub(super) fn read(&self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.bytes);
        // SAFETY: as in `write`.
        unsafe { self.copy(into.as_mut_ptr(), self.address as *const u8) }
    }

    /// # Safety
    /// One side is this memory, and the other is host memory of the same length.
    unsafe fn copy(&self, to: *mut u8, from: *const u8) -> Result<()> {
        let Gpu { driver, stream, .. } = self.gpu;
        // SAFETY: the caller's promise; the wait ends the driver's use of the host side.
        unsafe {
            if self.pinned {
                to.copy_from_nonoverlapping(from, self.bytes);
                return Ok(());
            }
            driver.cuMemcpyAsync(to as CUdeviceptr, from as CUdeviceptr, self.bytes, *stream)?;
        }
        self.gpu.wait()
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and every launch has been waited for.
        let _ = unsafe {
            match self.pinned {
                true => self.gpu.driver.cuMemFreeHost(self.address as *mut c_void),
                false => self.gpu.driver.cuMemFree_v2(self.address),
            }
        };
    }
}

/// A kernel with its arguments, ready for the driver. Each argument has eight bytes, of which the
/// driver reads as many low ones as the parameter has.
pub(crate) struct Call {
    function: CUfunction,
    shape: Shape,
    arguments: Box<[u64]>,
}

impl Call {
    const MOST_ARGUMENTS: usize = 12;

    /// # Safety
    /// The arguments must match the kernel's parameters. Whenever the call runs, the kernel must
    /// keep within live allocations.
    pub(crate) unsafe fn new(function: CUfunction, shape: Shape, arguments: Box<[u64]>) -> Self {
        assert!(arguments.len() <= Self::MOST_ARGUMENTS);
        Self {
            function,
            shape,
            arguments,
        }
    }

    pub(crate) fn set_float(&mut self, position: usize, value: f32) {
        self.arguments[position] = value.to_bits().into();
    }

    fn with_params<T>(&self, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T) -> T {
        let mut pointers = [null_mut::<c_void>(); Self::MOST_ARGUMENTS];
        for (pointer, argument) in pointers.iter_mut().zip(&self.arguments) {
            *pointer = std::ptr::from_ref(argument).cast_mut().cast();
        }
        let Shape { grid, block } = self.shape;
        call(&CUDA_KERNEL_NODE_PARAMS {
            func: self.function,
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: 1,
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: 1,
            kernelParams: pointers.as_mut_ptr(),
            ..Default::default()
        })
    }
}

/// A driver graph, or the body of one of its conditional nodes.
pub(crate) struct Graph<'gpu> {
    gpu: &'gpu Gpu,
    raw: CUgraph,
    is_body: bool,
}

impl<'gpu> Graph<'gpu> {
    pub(crate) fn new(gpu: &'gpu Gpu) -> Result<Self> {
        Ok(Self {
            // SAFETY: the pointer is valid for the call.
            raw: output(|graph| unsafe { gpu.driver.cuGraphCreate(graph, 0) })?,
            is_body: false,
            gpu,
        })
    }

    pub(crate) fn add_kernel(&self, after: &[CUgraphNode], call: &Call) -> Result<CUgraphNode> {
        let (driver, edges) = (&self.gpu.driver, after.as_ptr());
        // SAFETY: the promise made to `Call::new`; the driver copies the arguments.
        Ok(call.with_params(|params| unsafe {
            output(|node| {
                driver.cuGraphAddKernelNode_v2(node, self.raw, edges, after.len(), params)
            })
        })?)
    }

    pub(super) fn add_copy(
        &self,
        after: &[CUgraphNode],
        to: &Memory,
        from: &Memory,
    ) -> Result<CUgraphNode> {
        assert_eq!(to.bytes, from.bytes);
        let mut params = node_params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY);
        params.__bindgen_anon_1.memcpy = CUDA_MEMCPY_NODE_PARAMS {
            copyCtx: self.gpu.context,
            copyParams: CUDA_MEMCPY3D {
                srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                srcDevice: from.address,
                dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
                dstDevice: to.address,
                WidthInBytes: to.bytes,
                Height: 1,
                Depth: 1,
                ..Default::default()
            },
            ..Default::default()
        };
        self.add(after, &mut params)
    }

    pub(super) fn add_zero(&self, after: &[CUgraphNode], memory: &Memory) -> Result<CUgraphNode> {
        let mut params = node_params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET);
        params.__bindgen_anon_1.memset = CUDA_MEMSET_NODE_PARAMS_v2 {
            dst: memory.address,
            elementSize: 4,
            width: memory.bytes / 4,
            height: 1,
            ctx: self.gpu.context,
            ..Default::default()
        };
        self.add(after, &mut params)
    }

    /// Adds what `submit` puts on a stream, and returns the node that this ends in.
    pub(super) fn add_captured(
        &self,
        after: &[CUgraphNode],
        submit: impl FnOnce(CUstream) -> Result<()>,
    ) -> Result<CUgraphNode> {
        let (driver, stream) = (&self.gpu.driver, self.gpu.stream);
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut ends, mut count) = (null(), 0);
        // SAFETY: the pointers are valid for each call, and the list of ends is read before the
        // next call on the stream.
        unsafe {
            driver.cuStreamBeginCaptureToGraph(
                stream,
                self.raw,
                after.as_ptr(),
                null(),
                after.len(),
                mode,
            )?;
            let last = submit(stream).and_then(|()| {
                let (id, graph, edges) = (null_mut(), null_mut(), null_mut());
                driver.cuStreamGetCaptureInfo_v3(
                    stream,
                    &mut status,
                    id,
                    graph,
                    &mut ends,
                    edges,
                    &mut count,
                )?;
                ensure!(count == 1, "the captured calls end in {count} nodes");
                Ok(*ends)
            });
            let ended = output(|graph| driver.cuStreamEndCapture(stream, graph));
            last.and_then(|last| Ok(ended.map(|_| last)?))
        }
    }

    /// A condition that each launch of the graph starts at 1.
    pub(super) fn condition(&self) -> Result<CUgraphConditionalHandle> {
        let (
            Gpu {
                driver, context, ..
            },
            flags,
        ) = (self.gpu, CU_GRAPH_COND_ASSIGN_DEFAULT);
        // SAFETY: the graph and the context are alive.
        Ok(output(|out| unsafe {
            driver.cuGraphConditionalHandleCreate(out, self.raw, *context, 1, flags)
        })?)
    }

    /// Returns the node and its body.
    pub(super) fn add_conditional(
        &self,
        after: &[CUgraphNode],
        kind: CUgraphConditionalNodeType,
        condition: CUgraphConditionalHandle,
    ) -> Result<(CUgraphNode, Graph<'_>)> {
        let mut params = node_params(CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL);
        params.__bindgen_anon_1.conditional = CUDA_CONDITIONAL_NODE_PARAMS {
            handle: condition,
            type_: kind,
            size: 1,
            phGraph_out: null_mut(),
            ctx: self.gpu.context,
        };
        let node = self.add(after, &mut params)?;
        let body = Graph {
            // SAFETY: the driver has stored the address of the node's one body there.
            raw: unsafe { *params.__bindgen_anon_1.conditional.phGraph_out },
            is_body: true,
            gpu: self.gpu,
        };
        Ok((node, body))
    }

    fn add(&self, after: &[CUgraphNode], params: &mut CUgraphNodeParams) -> Result<CUgraphNode> {
        let (driver, edges) = (&self.gpu.driver, after.as_ptr());
        // SAFETY: each caller fills in the member that the type names.
        Ok(output(|node| unsafe {
            driver.cuGraphAddNode_v2(node, self.raw, edges, null(), after.len(), params)
        })?)
    }

    pub(crate) fn instantiate(self) -> Result<Exec<'gpu>> {
        let driver = &self.gpu.driver;
        Ok(Exec {
            // SAFETY: the graph is alive.
            raw: output(|exec| unsafe { driver.cuGraphInstantiateWithFlags(exec, self.raw, 0) })?,
            graph: self,
        })
    }
}

fn node_params(kind: CUgraphNodeType) -> CUgraphNodeParams {
    CUgraphNodeParams {
        type_: kind,
        ..Default::default()
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        if !self.is_body {
            // SAFETY: this is the only owner.
            let _ = unsafe { self.gpu.driver.cuGraphDestroy(self.raw) };
        }
    }
}

/// An executable, with the graph by whose nodes it is updated.
pub(crate) struct Exec<'gpu> {
    raw: CUgraphExec,
    graph: Graph<'gpu>,
}

impl Exec<'_> {
    pub(crate) fn update(&self, node: CUgraphNode, call: &Call) -> Result<()> {
        let driver = &self.graph.gpu.driver;
        // SAFETY: the promise made to `Call::new`; the driver copies the arguments.
        Ok(call.with_params(|params| unsafe {
            driver.cuGraphExecKernelNodeSetParams_v2(self.raw, node, params)
        })?)
    }

    pub(crate) fn launch_and_wait(&self) -> Result<()> {
        let gpu = self.graph.gpu;
        // SAFETY: the promise made to `Call::new` for each kernel.
        unsafe { gpu.driver.cuGraphLaunch(self.raw, gpu.stream) }?;
        gpu.wait()
    }
}

impl Drop for Exec<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let _ = unsafe { self.graph.gpu.driver.cuGraphExecDestroy(self.raw) };
    }
}
