//! Tests of the back end against a table that reports CUDA 12.4 and records what it is asked.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use cuweft_backend::{Device as _, Error, ExecFlags, Executable, Image, Purpose, Result, native};
use cuweft_ir::verify::Verified;
use cuweft_ir::{self as ir, BodyId, ConditionalKind, Edge, EdgeKind, MemoryKind, NodeId, Op};

use crate::Device;
use crate::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdeviceptr, CUgraph, CUgraphEdgeData,
    CUgraphNode, CUgraphNodeParams, CUgraphNodeType as Type, CUresult, CUstream,
    CUstreamCaptureMode,
};
use crate::driver::{Driver, Table};

const OK: CUresult = CUresult::CUDA_SUCCESS;
const PRIMARY: CUcontext = ptr::without_provenance_mut(0xc0);

/// A node as the driver received it.
#[derive(Debug, PartialEq)]
struct Added {
    type_: Type,
    /// Each input's place among the nodes, its port and its type.
    inputs: Vec<(usize, u8, u8)>,
}

thread_local! {
    static ADDED: RefCell<Vec<Added>> = const { RefCell::new(Vec::new()) };
    static NODES_ALLOWED: Cell<usize> = const { Cell::new(usize::MAX) };
    static DESTROYED: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) };
    static STREAM_STATE: Cell<CUresult> = const { Cell::new(OK) };
    static CURRENT: Cell<CUcontext> = const { Cell::new(ptr::null_mut()) };
    static MODE: Cell<CUstreamCaptureMode> = const { Cell::new(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) };
}

/// An entry of the table.
macro_rules! entry {
    (|$($argument:tt: $type:ty),*| $body:expr) => {{
        unsafe extern "C" fn entry($($argument: $type),*) -> CUresult {
            $body
        }
        Some(entry)
    }};
}

fn put<T>(to: *mut T, value: T) -> CUresult {
    // SAFETY: the back end passes valid pointers.
    unsafe { to.write(value) };
    OK
}

fn destroyed(what: &'static str) -> CUresult {
    DESTROYED.with_borrow_mut(|list| list.push(what));
    OK
}

unsafe extern "C" fn add_node(
    node: *mut CUgraphNode,
    _: CUgraph,
    inputs: *const CUgraphNode,
    edges: *const CUgraphEdgeData,
    count: usize,
    params: *mut CUgraphNodeParams,
) -> CUresult {
    static BODIES: [usize; 1] = [0xb0];
    if ADDED.with_borrow(Vec::len) == NODES_ALLOWED.get() {
        return CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    }
    // SAFETY: the back end passes valid parameters, and lists of that length.
    let added = unsafe {
        let input = |index| {
            let edge = if edges.is_null() {
                CUgraphEdgeData::default()
            } else {
                *edges.add(index)
            };
            ((*inputs.add(index)).addr() - 1, edge.from_port, edge.type_)
        };
        (*params).__bindgen_anon_1.conditional.phGraph_out = BODIES.as_ptr().cast_mut().cast();
        Added {
            type_: (*params).type_,
            inputs: (0..count).map(input).collect(),
        }
    };
    ADDED.with_borrow_mut(|list| list.push(added));
    put(
        node,
        ptr::without_provenance_mut(ADDED.with_borrow(Vec::len)),
    )
}

unsafe extern "C" fn add_kernel_node(
    node: *mut CUgraphNode,
    graph: CUgraph,
    inputs: *const CUgraphNode,
    count: usize,
    _: *const CUDA_KERNEL_NODE_PARAMS,
) -> CUresult {
    let mut params = CUgraphNodeParams {
        type_: Type::CU_GRAPH_NODE_TYPE_KERNEL,
        ..Default::default()
    };
    // SAFETY: the back end passes a list of that length.
    unsafe { add_node(node, graph, inputs, ptr::null(), count, &mut params) }
}

fn device() -> Device {
    let table = Table {
        cuDriverGetVersion: entry!(|version: *mut c_int| put(version, 12040)),
        cuDeviceGetCount: entry!(|count: *mut c_int| put(count, 1)),
        cuDevicePrimaryCtxRetain: entry!(|context: *mut CUcontext, _: CUdevice| put(
            context, PRIMARY
        )),
        cuCtxGetCurrent: entry!(|context: *mut CUcontext| put(context, CURRENT.get())),
        cuCtxSetCurrent: entry!(|context: CUcontext| put(CURRENT.with(Cell::as_ptr), context)),
        cuThreadExchangeStreamCaptureMode: entry!(|mode: *mut CUstreamCaptureMode| put(
            mode,
            // SAFETY: the back end passes a valid pointer.
            MODE.replace(unsafe { *mode })
        )),
        cuStreamQuery: entry!(|_: CUstream| STREAM_STATE.get()),
        cuMemHostAlloc: entry!(|pointer: *mut *mut c_void, bytes: usize, _: c_uint| {
            assert_eq!(
                (CURRENT.get(), MODE.get()),
                (PRIMARY, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            );
            put(pointer, ptr::without_provenance_mut(bytes))
        }),
        cuMemFreeHost: entry!(|_: *mut c_void| destroyed("pinned")),
        cuMemFree_v2: entry!(|_: CUdeviceptr| destroyed("device")),
        cuGraphDestroy: entry!(|_: CUgraph| destroyed("graph")),
        cuGraphAddNode_v2: Some(add_node),
        cuGraphAddKernelNode_v2: Some(add_kernel_node),
        ..Table::inert()
    };
    // SAFETY: no test reaches memory or handles through what these entries return.
    Device::open(&unsafe { Driver::new(table) }.unwrap(), 0).unwrap()
}

struct Builder {
    device: Device,
    graph: ir::Graph,
}

impl Builder {
    fn new() -> Self {
        Self {
            device: device(),
            graph: ir::Graph::default(),
        }
    }

    fn add(&mut self, op: Op, inputs: &[(NodeId, EdgeKind)]) -> NodeId {
        let inputs: Vec<_> = inputs
            .iter()
            .map(|&(from, kind)| Edge { from, kind })
            .collect();
        self.graph.add(BodyId::ROOT, ir::Node::new(op), &inputs)
    }

    fn launch(&self, blocks: u32, attributes: ir::Attributes) -> Op {
        let text = ".version 8.0\n.target sm_90\n.address_size 64\n.entry k() { ret; }";
        let parsed = &Arc::new(cuweft_ptx::parse(text).unwrap());
        // SAFETY: the image is PTX.
        let loaded = unsafe { self.device.load(Image::Ptx { text, parsed }) }.unwrap();
        let (function, facts) = loaded.kernel("k").unwrap().unwrap();
        let module = ir::Module::new(ir::ModuleInfo {
            device: self.device.info().id,
            ptx: None,
            native: native::wrap(loaded),
        });
        let kernel = ir::KernelInfo {
            name: "k".into(),
            facts,
            native: native::wrap(function),
            analysis: OnceLock::new(),
            module,
        };
        let shape = ir::Shape {
            grid: [blocks, 1, 1],
            block: [1; 3],
            shared_bytes: 0,
        };
        Op::Kernel(ir::Launch {
            kernel: ir::Kernel::new(kernel),
            shape,
            attributes,
            arguments: Default::default(),
            references: Default::default(),
        })
    }

    fn kernel(&mut self, blocks: u32, inputs: &[(NodeId, EdgeKind)]) -> NodeId {
        self.add(self.launch(blocks, ir::Attributes::default()), inputs)
    }

    fn conditional(mut self, kind: ConditionalKind, bodies: usize) -> Self {
        let condition = ir::Condition::new(ir::ConditionInfo { default: Some(1) });
        self.graph
            .body_mut(BodyId::ROOT)
            .conditions
            .push(condition.clone());
        let (device, bodies) = (
            self.device.info().id,
            (0..bodies).map(|_| self.graph.add_body()).collect(),
        );
        self.add(
            Op::Conditional(ir::Conditional {
                kind,
                test: ir::Test::Condition(condition),
                device,
                bodies,
            }),
            &[],
        );
        self
    }

    fn instantiate(self, flags: ExecFlags) -> Result<Box<dyn Executable>> {
        let plan = Verified::new(self.graph, ir::DeviceKind::Cuda).unwrap();
        // SAFETY: the table's entries follow no address or handle.
        unsafe { (self.device).instantiate(&plan, &ir::Addresses::default(), flags) }
    }

    fn refusal(self) -> Option<String> {
        self.instantiate(ExecFlags::default())
            .err()
            .map(|error| error.to_string())
    }
}

fn needs(feature: &str, version: &str) -> Option<String> {
    Some(format!(
        "{feature} needs a driver for CUDA {version} or later, but this one supports CUDA 12.4"
    ))
}

fn added(type_: Type, inputs: &[(usize, u8, u8)]) -> Added {
    Added {
        type_,
        inputs: inputs.to_vec(),
    }
}

#[test]
fn if_and_while_work_and_else_and_switch_name_their_version() {
    let refusal = |kind, bodies| Builder::new().conditional(kind, bodies).refusal();
    assert_eq!(refusal(ConditionalKind::If, 1), None);
    assert_eq!(refusal(ConditionalKind::While, 1), None);
    assert_eq!(
        refusal(ConditionalKind::If, 2),
        needs("an if with an else", "12.8")
    );
    assert_eq!(
        refusal(ConditionalKind::Switch, 1),
        needs("a switch", "12.8")
    );
}

#[test]
fn a_cache_preference_names_its_version() {
    let mut builder = Builder::new();
    builder.add(
        builder.launch(
            1,
            ir::Attributes {
                cache: Some(ir::CachePreference::L1),
                ..Default::default()
            },
        ),
        &[],
    );
    assert_eq!(builder.refusal(), needs("a cache preference", "12.5"));
}

#[test]
fn a_foreign_node_that_allocates_names_its_version() {
    let mut builder = Builder::new();
    let graph = crate::graph::OwnedGraph::new(builder.device.context).unwrap();
    builder.add(
        crate::capture::ForeignGraph::op(graph, crate::capture::Contents::Allocating, Box::new(())),
        &[],
    );
    assert_eq!(
        builder.refusal(),
        needs("a foreign node that allocates memory", "12.9")
    );
}

#[test]
fn what_the_device_lacks_is_named() {
    let mut builder = Builder::new();
    let managed = builder
        .device
        .allocate(4, MemoryKind::Managed, Purpose::Buffer, "x")
        .err();
    assert!(
        managed
            .unwrap()
            .to_string()
            .contains("does not support managed memory")
    );
    builder.add(Op::MemoryOps(vec![ir::MemoryOp::Flush]), &[]);
    assert!(
        builder
            .refusal()
            .unwrap()
            .ends_with("does not support flushing remote writes")
    );
}

#[test]
fn edges_carry_their_data_except_beside_a_kernel_without_work() {
    let mut builder = Builder::new();
    let first = builder.kernel(1, &[]);
    let idle = builder.kernel(0, &[(first, EdgeKind::Programmatic)]);
    let second = builder.kernel(
        1,
        &[
            (first, EdgeKind::Programmatic),
            (idle, EdgeKind::Programmatic),
        ],
    );
    builder.kernel(
        1,
        &[
            (first, EdgeKind::LaunchOrder),
            (second, EdgeKind::ProgrammaticAtStart),
        ],
    );
    assert_eq!(builder.refusal(), None);
    let (kernel, empty) = (
        Type::CU_GRAPH_NODE_TYPE_KERNEL,
        Type::CU_GRAPH_NODE_TYPE_EMPTY,
    );
    let expected = [
        added(kernel, &[]),
        added(empty, &[(0, 0, 0)]),
        added(kernel, &[(0, 1, 1), (1, 0, 0)]),
        added(kernel, &[(0, 2, 0), (2, 2, 1)]),
    ];
    assert_eq!(ADDED.take(), expected);
}

#[test]
fn a_graph_for_device_launch_has_no_empty_nodes_and_keeps_their_order() {
    let mut builder = Builder::new();
    let (left, right) = (builder.kernel(1, &[]), builder.kernel(1, &[]));
    let join = builder.add(
        Op::Empty,
        &[(left, EdgeKind::Full), (right, EdgeKind::Full)],
    );
    builder.kernel(1, &[(join, EdgeKind::Full), (left, EdgeKind::Full)]);
    builder
        .instantiate(ExecFlags {
            device_launch: true,
            ..Default::default()
        })
        .unwrap();
    assert_eq!(
        ADDED.take()[2..],
        [added(
            Type::CU_GRAPH_NODE_TYPE_KERNEL,
            &[(0, 0, 0), (1, 0, 0)]
        )]
    );
}

#[test]
fn a_failed_call_names_its_node_and_leaves_no_graph_behind() {
    let mut builder = Builder::new();
    let second = [builder.kernel(1, &[]), builder.kernel(1, &[])][1];
    NODES_ALLOWED.set(1);
    let Err(Error::AtNode(node, error)) = builder.instantiate(ExecFlags::default()) else {
        panic!("the failure has no node");
    };
    assert!(
        matches!(*error, Error::OutOfMemory(ref why) if why.starts_with("cuGraphAddKernelNode_v2 failed")),
        "{error}"
    );
    assert_eq!((node, DESTROYED.take()), (second, vec!["graph"]));
}

#[test]
fn pinned_memory_is_freed_only_while_the_queues_are_idle_and_is_reused_until_then() {
    const LARGE: u64 = 1 << 30;
    let device = device();
    let allocate = |bytes| {
        device
            .allocate(
                bytes,
                MemoryKind::Pinned,
                Purpose::Graph { peers: &[] },
                "x",
            )
            .unwrap()
    };
    let _queue = device.queue().unwrap();
    STREAM_STATE.set(CUresult::CUDA_ERROR_NOT_READY);
    for _ in 0..10 {
        drop(allocate(LARGE));
    }
    let _small = allocate(1);
    assert!(DESTROYED.take().is_empty());
    STREAM_STATE.set(OK);
    let _another = allocate(1);
    assert_eq!(DESTROYED.take(), ["pinned"]);
}

#[test]
fn a_thread_keeps_its_own_context_and_capture_mode() {
    let theirs: CUcontext = ptr::without_provenance_mut(0xdd);
    CURRENT.set(theirs);
    device()
        .allocate(1, MemoryKind::Pinned, Purpose::Graph { peers: &[] }, "x")
        .unwrap();
    assert_eq!(
        (CURRENT.get(), MODE.get()),
        (theirs, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
    );
}

#[test]
fn a_missing_gpu_is_named() {
    let error = Device::open(&device().context.driver, 1).err();
    assert_eq!(
        error,
        Some(Error::Unavailable(
            "there is no cuda:1; the number of GPUs is 1".into()
        ))
    );
}

type MakeOp = fn(&Builder) -> Op;

/// How many nodes lowering adds to a loop whose body has these ops, each after the places listed.
fn padding(body: &[(MakeOp, &[usize])]) -> usize {
    let mut builder = Builder::new().conditional(ConditionalKind::While, 1);
    let inner = builder.graph.bodies().last().unwrap();
    let mut ids = Vec::new();
    for (op, after) in body {
        let edges: Vec<_> = after.iter().map(|&place| Edge::full(ids[place])).collect();
        let node = ir::Node::new(op(&builder));
        ids.push(builder.graph.add(inner, node, &edges));
    }
    ADDED.take();
    builder.instantiate(ExecFlags::default()).unwrap();
    ADDED.take().len() - 1 - body.len()
}

#[test]
fn a_loop_is_padded_if_one_node_could_be_a_whole_pass() {
    let kernel = |builder: &Builder| builder.launch(1, ir::Attributes::default());
    let idle = |builder: &Builder| builder.launch(0, ir::Attributes::default());
    let empty = |_: &Builder| Op::Empty;
    assert_eq!(padding(&[(kernel, &[])]), 1);
    assert_eq!(padding(&[(kernel, &[]), (kernel, &[])]), 1);
    assert_eq!(padding(&[(kernel, &[]), (idle, &[0])]), 2);
    assert_eq!(padding(&[(kernel, &[]), (kernel, &[0]), (kernel, &[])]), 2);
    assert_eq!(padding(&[(empty, &[])]), 0);
    assert_eq!(padding(&[(kernel, &[]), (empty, &[0]), (kernel, &[1])]), 0);
}

#[test]
fn the_first_two_kernels_of_a_loop_are_disabled_only_by_instantiating() {
    for is_first_enabled in [true, false] {
        let mut builder = Builder::new().conditional(ConditionalKind::While, 1);
        let (body, mut ids) = (builder.graph.bodies().last().unwrap(), Vec::new());
        for _ in 0..3 {
            let node = ir::Node::new(builder.launch(1, ir::Attributes::default()));
            let after = ids.last().copied().map(Edge::full);
            ids.push(builder.graph.add(body, node, after.as_slice()));
        }
        builder.graph.node_mut(ids[0]).enabled = is_first_enabled;
        ADDED.take();
        let mut executable = builder.instantiate(ExecFlags::default()).unwrap();
        let has_lead = ADDED.take().len() == 6;
        let disable = |&id| executable.set_enabled(id, false).is_ok();
        let in_place: Vec<_> = ids.iter().map(disable).collect();
        assert_eq!(has_lead, !is_first_enabled);
        assert_eq!(in_place, [has_lead, has_lead, true]);
    }
}
