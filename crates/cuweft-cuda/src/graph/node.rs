//! The driver's tagged description of a node, and its edge data.

use cuweft_ir::EdgeKind;

use crate::driver::sys::{
    CU_GRAPH_KERNEL_NODE_PORT_DEFAULT, CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, CUDA_BATCH_MEM_OP_NODE_PARAMS_v2,
    CUDA_CONDITIONAL_NODE_PARAMS, CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2,
    CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2, CUDA_HOST_NODE_PARAMS_v2, CUDA_KERNEL_NODE_PARAMS,
    CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUcontext, CUdevice, CUevent, CUgraph,
    CUgraphChildGraphNodeOwnership, CUgraphDependencyType, CUgraphEdgeData, CUgraphNodeParams,
    CUgraphNodeParams_st__bindgen_ty_1 as Payload, CUgraphNodeType as Type, CUmemAccessDesc,
    CUmemAllocationType,
};
use crate::memory::location;

/// A node's description. The driver wants every unused byte zero, so a payload with padding is
/// written field by field rather than copied.
pub(crate) struct Node(pub(super) CUgraphNodeParams);

/// Copies the named fields of `$from` into one member of the payload.
macro_rules! fields {
    ($payload:ident.$member:ident = $from:ident: $($field:ident)*) => {{
        $($payload.$member.$field = $from.$field;)*
    }};
}

impl Node {
    #[inline]
    fn new(type_: Type, fill: impl FnOnce(&mut Payload)) -> Self {
        let mut params = CUgraphNodeParams {
            type_,
            ..Default::default()
        };
        fill(&mut params.__bindgen_anon_1);
        Self(params)
    }

    pub(super) fn empty() -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_EMPTY, |_| {})
    }

    #[inline]
    pub(super) fn kernel(from: &CUDA_KERNEL_NODE_PARAMS) -> Self {
        Self::new(
            Type::CU_GRAPH_NODE_TYPE_KERNEL,
            |to| fields!(to.kernel = from: func gridDimX gridDimY gridDimZ blockDimX blockDimY blockDimZ sharedMemBytes kernelParams extra),
        )
    }

    pub(crate) fn copy(from: &CUDA_MEMCPY3D, context: CUcontext) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_MEMCPY, |to| {
            to.memcpy.copyCtx = context;
            // SAFETY: the payload is all zeros, which is a valid copy.
            let to = unsafe { &mut to.memcpy };
            fields!(to.copyParams = from:
                srcXInBytes srcY srcZ srcMemoryType srcHost srcDevice srcArray srcPitch srcHeight
                dstXInBytes dstY dstZ dstMemoryType dstHost dstDevice dstArray dstPitch dstHeight
                WidthInBytes Height Depth)
        })
    }

    pub(crate) fn fill(from: &CUDA_MEMSET_NODE_PARAMS, context: CUcontext) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_MEMSET, |to| {
            to.memset.ctx = context;
            fields!(to.memset = from: dst pitch value elementSize width height)
        })
    }

    pub(super) fn host(from: CUDA_HOST_NODE_PARAMS_v2) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_HOST, |to| to.host = from)
    }

    pub(crate) fn child(graph: CUgraph, ownership: CUgraphChildGraphNodeOwnership) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_GRAPH, |to| {
            (to.graph.graph, to.graph.ownership) = (graph, ownership)
        })
    }

    pub(super) fn record_event(event: CUevent) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_EVENT_RECORD, |to| {
            to.eventRecord.event = event
        })
    }

    pub(super) fn wait_event(event: CUevent) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_WAIT_EVENT, |to| {
            to.eventWait.event = event
        })
    }

    pub(super) fn signal_semaphores(from: &CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2) -> Self {
        Self::new(
            Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL,
            |to| fields!(to.extSemSignal = from: extSemArray paramsArray numExtSems),
        )
    }

    pub(super) fn wait_semaphores(from: &CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2) -> Self {
        Self::new(
            Type::CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT,
            |to| fields!(to.extSemWait = from: extSemArray paramsArray numExtSems),
        )
    }

    pub(super) fn memory_ops(from: &CUDA_BATCH_MEM_OP_NODE_PARAMS_v2) -> Self {
        Self::new(
            Type::CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
            |to| fields!(to.memOp = from: ctx count paramArray),
        )
    }

    pub(crate) fn alloc(device: CUdevice, bytes: u64, peers: &[CUmemAccessDesc]) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC, |to| {
            to.alloc.poolProps.allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            to.alloc.poolProps.location = location(device);
            to.alloc.accessDescs = super::first(peers);
            to.alloc.accessDescCount = peers.len();
            to.alloc.bytesize = bytes as usize;
        })
    }

    pub(super) fn free(address: u64) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_MEM_FREE, |to| {
            to.free.dptr = address
        })
    }

    pub(super) fn conditional(from: CUDA_CONDITIONAL_NODE_PARAMS) -> Self {
        Self::new(Type::CU_GRAPH_NODE_TYPE_CONDITIONAL, |to| {
            to.conditional = from
        })
    }

    /// The address that the driver chose when it added an alloc node.
    pub(crate) fn allocated_address(&self) -> u64 {
        // SAFETY: every byte of the payload is initialized.
        unsafe { self.0.__bindgen_anon_1.alloc.dptr }
    }

    /// Where the driver listed the bodies when it added a conditional node.
    pub(super) fn bodies(&self) -> *const CUgraph {
        // SAFETY: every byte of the payload is initialized.
        unsafe { self.0.__bindgen_anon_1.conditional.phGraph_out }
    }
}

pub(super) fn edge_data(kind: EdgeKind) -> CUgraphEdgeData {
    let (ordinary, programmatic) = (
        CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_DEFAULT,
        CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
    );
    let (port, type_) = match kind {
        EdgeKind::Full => (CU_GRAPH_KERNEL_NODE_PORT_DEFAULT, ordinary),
        EdgeKind::Programmatic => (CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, programmatic),
        EdgeKind::ProgrammaticAtStart => (CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER, programmatic),
        EdgeKind::LaunchOrder => (CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER, ordinary),
    };
    CUgraphEdgeData {
        from_port: port as u8,
        type_: type_.0 as u8,
        ..Default::default()
    }
}

/// The kind of edge that has this data, if one has.
pub(crate) fn edge_kind(data: &CUgraphEdgeData) -> Option<EdgeKind> {
    let fields = |data: &CUgraphEdgeData| (data.from_port, data.to_port, data.type_, data.reserved);
    [
        EdgeKind::Full,
        EdgeKind::Programmatic,
        EdgeKind::ProgrammaticAtStart,
        EdgeKind::LaunchOrder,
    ]
    .into_iter()
    .find(|&kind| fields(&edge_data(kind)) == fields(data))
}
