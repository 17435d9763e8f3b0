//! From a plan to a graph of the driver's, in one pass in topological order.

use std::cell::OnceCell;
use std::ptr;
use std::sync::Arc;

use cuweft_backend::{Error, ExecFlags, Memory, Purpose, Result};
use cuweft_ir::verify::Verified;
use cuweft_ir::{
    Addresses, BodyId, Buffer, Condition, Conditional, ConditionalKind, DeviceKind, EdgeKind, Fill,
    Kernel, Launch, MemoryKind, NodeId, Object, Op, Pack, Storage, Test, View,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::fills::{FillState, Fills};
use super::node::edge_data;
use super::{Node, OwnedGraph, add_node, first, lanes, loops};
use crate::capture::ForeignGraph;
use crate::context::{Context, Handle};
use crate::describe::{self, HostCall, Scratch};
use crate::driver::sys::{
    CU_GRAPH_COND_ASSIGN_DEFAULT, CUDA_CONDITIONAL_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS, CUgraph,
    CUgraphConditionalHandle, CUgraphConditionalNodeType as Form, CUgraphEdgeData, CUgraphNode,
    CUgraphNode_st,
};
use crate::driver::{Driver, output};
use crate::memory::{Allocation, access_for};
use crate::module::Function;
use crate::{Device, Event, Version};

/// A plan as a graph of the driver's.
pub struct LoweredGraph {
    pub(super) graph: OwnedGraph,
    /// By node id; null where a node has none of its own.
    nodes: Vec<Handle<CUgraphNode_st>>,
    /// The graph buffers that the plan left to the back end, by id.
    pub(super) buffers: FxHashMap<u64, GraphBuffer>,
    /// By the condition's id.
    conditions: FxHashMap<u64, CUgraphConditionalHandle>,
    pub(super) host_calls: Vec<Arc<HostCall>>,
    pub(super) fills: Fills,
    /// The kernels that must stay enabled for their loops to be [safe](loops).
    pub(super) spacers: FxHashSet<NodeId>,
    scratch: Scratch,
    named: Named,
}

/// The objects whose handles are in the graph's nodes. An update of an executable leaves those
/// nodes as they are, and the driver may look at them again.
#[derive(Default)]
struct Named {
    kernels: FxHashSet<Kernel>,
    objects: Vec<Object>,
}

impl Named {
    fn add_kernel(&mut self, kernel: &Kernel) {
        if !self.kernels.contains(kernel) {
            self.kernels.insert(kernel.clone());
        }
    }

    fn add(&mut self, op: &Op) {
        match op {
            Op::Kernel(launch) => self.add_kernel(&launch.kernel),
            Op::RecordEvent(event) | Op::WaitEvent(event) => self.objects.push(event.clone()),
            Op::SignalSemaphores(list) | Op::WaitSemaphores(list) => {
                (self.objects).extend(list.iter().map(|one| one.semaphore.clone()));
            }
            _ => {}
        }
    }
}

pub(super) enum GraphBuffer {
    /// The address of a memory node.
    Node(u64),
    /// Allocated with the graph, since memory nodes give only device memory, and none that batch
    /// memory operations accept.
    Reserved(Arc<Allocation>),
}

impl GraphBuffer {
    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Node(address) => *address,
            Self::Reserved(memory) => memory.address(),
        }
    }
}

impl LoweredGraph {
    /// Lowers a plan as [`cuweft_backend::Device::instantiate`] describes it.
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn new(
        device: &Device,
        plan: &Verified,
        addresses: &Addresses,
        flags: ExecFlags,
    ) -> Result<Self> {
        let narrowed = lanes::narrowed(plan).map(|graph| {
            Verified::placed(graph, DeviceKind::Cuda, addresses).expect("edges along its order")
        });
        let plan = narrowed.as_ref().unwrap_or(plan);
        let mut lowered = Self {
            graph: OwnedGraph::new(device.context)?,
            nodes: std::iter::repeat_with(|| Handle(ptr::null_mut()))
                .take(plan.node_slots())
                .collect(),
            buffers: FxHashMap::default(),
            conditions: FxHashMap::default(),
            host_calls: Vec::new(),
            fills: Fills::default(),
            spacers: FxHashSet::default(),
            scratch: Scratch::default(),
            named: Named::default(),
        };
        (plan.packs().flat_map(Pack::kernels)).for_each(|kernel| lowered.named.add_kernel(kernel));
        let (driver, root) = (device.context.enter()?, lowered.raw());
        let bypassed = flags.device_launch.then(FxHashMap::default);
        let (signalled, inputs, edges) = Default::default();
        Lowering {
            lowered: &mut lowered,
            driver: &driver,
            plan,
            addresses,
            bypassed,
            signalled,
            inputs,
            edges,
        }
        .body(BodyId::ROOT, root, None)?;
        if flags.device_launch && lowered.nodes.iter().all(|node| node.0.is_null()) {
            // The driver refuses a graph for device launch that has no work.
            let mut work = lowered.fills.without_effect(device.context)?;
            // SAFETY: the memory that it fills lives as long as the graph.
            unsafe { lowered.graph.add_root(&mut work) }?;
        }
        Ok(lowered)
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUgraph {
        self.graph.raw()
    }

    /// The driver's handle of a node of the plan.
    pub fn raw_node(&self, id: NodeId) -> Option<CUgraphNode> {
        self.nodes
            .get(id.index())
            .map(|node| node.0)
            .filter(|node| !node.is_null())
    }

    fn context_of(&self, op: &Op) -> Result<&'static Context> {
        self.graph.context.of(op.device())
    }

    pub(super) fn fill_state(
        &self,
        fill: &Fill,
        addresses: &Addresses,
        enabled: bool,
    ) -> Result<FillState> {
        let context = self.graph.context.of(Some(fill.to.buffer.device))?;
        Ok(FillState::new(
            context,
            fill,
            &|view| address_of(view, addresses, &self.buffers),
            enabled,
        ))
    }

    /// Describes a launch whose conditions have handles, as [`describe`](Self::describe) does.
    #[inline]
    fn describe_kernel(
        &mut self,
        launch: &Launch,
        addresses: &Addresses,
    ) -> Result<CUDA_KERNEL_NODE_PARAMS> {
        let locate = |view: &View| address_of(view, addresses, &self.buffers);
        (self.scratch).kernel(launch, locate, |condition| self.conditions[&condition.id()])
    }

    /// Describes an op that can be updated. The description points into `self` until the next one.
    pub(super) fn describe(&mut self, op: &Op, addresses: &Addresses) -> Result<Node> {
        let context = self.context_of(op)?;
        let Self {
            buffers,
            conditions,
            host_calls,
            scratch,
            ..
        } = self;
        let locate = |view: &View| address_of(view, addresses, buffers);
        Ok(match op {
            Op::Kernel(launch) => {
                if launch
                    .conditions()
                    .any(|condition| !conditions.contains_key(&condition.id()))
                {
                    return Err(Error::Unsupported(
                        "the kernel sets a condition that no node of the executable tests".into(),
                    ));
                }
                Node::kernel(&self.describe_kernel(launch, addresses)?)
            }
            Op::Copy(copy) => Node::copy(&describe::copy(copy, &locate)?, context.raw()),
            Op::Fill(_) => unreachable!("a fill is described through its state"),
            Op::Host(host) => Node::host(host_calls.push_mut(HostCall::new(host, &locate)).node()),
            Op::RecordEvent(event) => Node::record_event(Event::raw_of(event)),
            Op::WaitEvent(event) => Node::wait_event(Event::raw_of(event)),
            Op::SignalSemaphores(list) => Node::signal_semaphores(&scratch.signals(list)),
            Op::WaitSemaphores(list) => Node::wait_semaphores(&scratch.waits(list)),
            Op::MemoryOps(steps) => Node::memory_ops(&scratch.memory_ops(context, steps, &locate)?),
            Op::Empty
            | Op::Child(_)
            | Op::Conditional(_)
            | Op::Alloc(_)
            | Op::Free(_)
            | Op::Foreign(_) => {
                return Err(Error::Unsupported(format!(
                    "the driver cannot change a {} node",
                    op.kind()
                )));
            }
        })
    }
}

#[inline]
fn address_of(view: &View, addresses: &Addresses, buffers: &FxHashMap<u64, GraphBuffer>) -> u64 {
    let start = addresses.of(&view.buffer);
    start.unwrap_or_else(|| buffers[&view.buffer.id()].address()) + view.offset
}

struct Lowering<'a> {
    lowered: &'a mut LoweredGraph,
    driver: &'a Driver,
    plan: &'a Verified,
    addresses: &'a Addresses,
    /// A graph that kernels launch may have no empty nodes. There, each one's inputs stand in for it.
    bypassed: Option<FxHashMap<NodeId, SmallVec<[CUgraphNode; 2]>>>,
    /// The ids of the buffers that batch memory operations use, found on first need.
    signalled: OnceCell<FxHashSet<u64>>,
    /// What the next node follows.
    inputs: Vec<CUgraphNode>,
    /// The data of each input; empty if all are ordinary.
    edges: Vec<CUgraphEdgeData>,
}

impl Lowering<'_> {
    /// Lowers a body, after `lead` if that is given.
    fn body(&mut self, body: BodyId, graph: CUgraph, lead: Option<CUgraphNode>) -> Result<()> {
        for &id in self.plan.order().nodes_in(body) {
            self.gather_inputs(id);
            if self.inputs.is_empty() {
                self.inputs.extend(lead);
            }
            let node = self.node(id, graph).map_err(|error| match error {
                Error::AtNode(..) => error,
                _ => Error::AtNode(id, Box::new(error)),
            })?;
            self.lowered.nodes[id.index()] = Handle(node);
        }
        Ok(())
    }

    fn gather_inputs(&mut self, id: NodeId) {
        let (plan, nodes) = (self.plan, &self.lowered.nodes);
        let inputs = plan.inputs(id);
        self.inputs.clear();
        self.edges.clear();
        if let Some(bypassed) = &self.bypassed
            && inputs.iter().any(|edge| bypassed.contains_key(&edge.from))
        {
            for edge in inputs {
                let own = [nodes[edge.from.index()].0];
                self.inputs
                    .extend_from_slice(bypassed.get(&edge.from).map_or(&own, |inputs| inputs));
            }
            self.inputs.sort_unstable();
            return self.inputs.dedup();
        }
        self.inputs
            .extend(inputs.iter().map(|edge| nodes[edge.from.index()].0));
        if inputs.iter().any(|edge| edge.kind != EdgeKind::Full) && !plan[id].op.is_no_op() {
            // A kernel without work has become an empty node, which takes only ordinary edges.
            let kinds = inputs.iter().map(|edge| {
                if plan[edge.from].op.is_no_op() {
                    EdgeKind::Full
                } else {
                    edge.kind
                }
            });
            self.edges.extend(kinds.map(edge_data));
        }
    }

    fn add(&self, graph: CUgraph, node: &mut Node) -> Result<CUgraphNode> {
        // SAFETY: the graph is being built here, the inputs are its nodes, and the description is fresh.
        unsafe { add_node(self.driver, graph, &self.inputs, &self.edges, &mut node.0) }
    }

    #[inline]
    fn add_kernel(&self, graph: CUgraph, params: &CUDA_KERNEL_NODE_PARAMS) -> Result<CUgraphNode> {
        // The call for kernels alone is a tenth quicker, but takes no edge data.
        if !self.edges.is_empty() {
            return self.add(graph, &mut Node::kernel(params));
        }
        let (inputs, count) = (first(&self.inputs), self.inputs.len());
        // SAFETY: as for `add`.
        Ok(output(|node| unsafe {
            (self.driver).cuGraphAddKernelNode_v2(node, graph, inputs, count, params)
        })?)
    }

    fn node(&mut self, id: NodeId, graph: CUgraph) -> Result<CUgraphNode> {
        if let Some(launch) = self.plan.packed(id) {
            let LoweredGraph {
                scratch, buffers, ..
            } = &mut *self.lowered;
            let params = scratch.packed(launch, |view| address_of(view, self.addresses, buffers));
            return self.add_kernel(graph, &params);
        }
        let op = &self.plan[id].op;
        self.lowered.named.add(op);
        match op {
            _ if op.is_no_op() => self.empty(id, graph),
            Op::Alloc(buffer) | Op::Free(buffer) if self.addresses.of(buffer).is_some() => {
                self.empty(id, graph)
            }
            Op::Alloc(buffer) => self.alloc(buffer, graph),
            Op::Free(buffer) => match self.lowered.buffers[&buffer.id()] {
                GraphBuffer::Node(address) => self.add(graph, &mut Node::free(address)),
                GraphBuffer::Reserved(_) => self.empty(id, graph),
            },
            Op::Kernel(launch) => self.kernel(launch, graph),
            Op::Fill(fill) => {
                let state = self
                    .lowered
                    .fill_state(fill, self.addresses, self.plan[id].enabled)?;
                self.lowered.fills.states.insert(id, state);
                let mut node = self.lowered.fills.describe(&state)?;
                self.add(graph, &mut node)
            }
            Op::Conditional(conditional) => self.conditional(conditional, graph),
            Op::Foreign(foreign) => ForeignGraph::of(foreign).embed(|child| self.add(graph, child)),
            _ => {
                let mut node = self.lowered.describe(op, self.addresses)?;
                self.add(graph, &mut node)
            }
        }
    }

    fn empty(&mut self, id: NodeId, graph: CUgraph) -> Result<CUgraphNode> {
        match &mut self.bypassed {
            Some(bypassed) => {
                bypassed.insert(id, SmallVec::from_slice(&self.inputs));
                Ok(ptr::null_mut())
            }
            None => self.add(graph, &mut Node::empty()),
        }
    }

    fn kernel(&mut self, launch: &Launch, graph: CUgraph) -> Result<CUgraphNode> {
        for condition in launch.conditions() {
            self.handle(condition, Function::of(&launch.kernel).context)?;
        }
        let params = self.lowered.describe_kernel(launch, self.addresses)?;
        let node = self.add_kernel(graph, &params)?;
        if launch.attributes.are_default() {
            return Ok(node);
        }
        let locate = |view: &View| address_of(view, self.addresses, &self.lowered.buffers);
        for attribute in describe::attributes(launch, &locate)? {
            // SAFETY: the node is a kernel's, and the value is of the attribute's type.
            unsafe {
                self.driver
                    .cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value)
            }?;
        }
        Ok(node)
    }

    fn suits_a_memory_node(&self, buffer: &Buffer) -> bool {
        let signalled = self.signalled.get_or_init(|| {
            let mut ids = FxHashSet::default();
            for (_, node) in self
                .plan
                .lone_nodes()
                .filter(|(_, node)| matches!(node.op, Op::MemoryOps(_)))
            {
                node.op
                    .for_each_view(|word, _| _ = ids.insert(word.buffer.id()));
            }
            ids
        });
        buffer.kind == MemoryKind::Device && !signalled.contains(&buffer.id())
    }

    fn alloc(&mut self, buffer: &Buffer, graph: CUgraph) -> Result<CUgraphNode> {
        let context = self.lowered.graph.context.of(Some(buffer.device))?;
        let peers = match &buffer.storage {
            Storage::Graph { peers, .. } => peers.as_slice(),
            Storage::Fixed(_) => &[],
        };
        let (node, memory) = if self.suits_a_memory_node(buffer) {
            let peers = access_for(context, peers)?;
            let mut description = Node::alloc(context.device, buffer.bytes, &peers);
            let _choosing = context.graph_addresses.lock();
            (
                self.add(graph, &mut description)?,
                GraphBuffer::Node(description.allocated_address()),
            )
        } else {
            let memory =
                Allocation::new(context, buffer.bytes, buffer.kind, Purpose::Graph { peers })?;
            (
                self.add(graph, &mut Node::empty())?,
                GraphBuffer::Reserved(Arc::new(memory)),
            )
        };
        self.lowered.buffers.insert(buffer.id(), memory);
        Ok(node)
    }

    /// Handles are made on first use, since the driver refuses one that no node tests. They belong
    /// to the top-level graph, which encloses every use.
    fn handle(
        &mut self,
        condition: &Condition,
        context: &Context,
    ) -> Result<CUgraphConditionalHandle> {
        if let Some(&handle) = self.lowered.conditions.get(&condition.id()) {
            return Ok(handle);
        }
        let (default, flags) = condition
            .default
            .map_or((0, 0), |default| (default, CU_GRAPH_COND_ASSIGN_DEFAULT));
        // SAFETY: the graph is being built here.
        let handle = output(|handle| unsafe {
            self.driver.cuGraphConditionalHandleCreate(
                handle,
                self.lowered.raw(),
                context.raw(),
                default,
                flags,
            )
        })?;
        self.lowered.conditions.insert(condition.id(), handle);
        Ok(handle)
    }

    /// Adds a first node to a loop's body, if [it needs one](loops).
    fn lead_of_loop(
        &mut self,
        body: BodyId,
        graph: CUgraph,
        context: &'static Context,
    ) -> Result<Option<CUgraphNode>> {
        if let Some(spacers) = loops::spacers(self.plan, body) {
            self.lowered.spacers.extend(spacers);
            return Ok(None);
        }
        let mut work = self.lowered.fills.without_effect(context)?;
        // SAFETY: the body is being built here, and the description is fresh.
        unsafe { add_node(self.driver, graph, &[], &[], &mut work.0) }.map(Some)
    }

    fn conditional(&mut self, conditional: &Conditional, graph: CUgraph) -> Result<CUgraphNode> {
        let Conditional {
            kind,
            test: Test::Condition(condition),
            device,
            bodies,
        } = conditional
        else {
            unreachable!("a plan tests no values in memory");
        };
        let (type_, newer_feature) = match kind {
            ConditionalKind::If => (
                Form::CU_GRAPH_COND_TYPE_IF,
                (bodies.len() > 1).then_some("an if with an else"),
            ),
            ConditionalKind::While => (Form::CU_GRAPH_COND_TYPE_WHILE, None),
            ConditionalKind::Switch => (Form::CU_GRAPH_COND_TYPE_SWITCH, Some("a switch")),
        };
        if let Some(feature) = newer_feature {
            self.driver
                .require(feature, Version::BRANCHING_CONDITIONALS)?;
        }
        let context = self.lowered.graph.context.of(Some(*device))?;
        let mut description = Node::conditional(CUDA_CONDITIONAL_NODE_PARAMS {
            handle: self.handle(condition, context)?,
            type_,
            size: bodies.len() as u32,
            phGraph_out: ptr::null_mut(),
            ctx: context.raw(),
        });
        let node = self.add(graph, &mut description)?;
        for (index, &body) in bodies.iter().enumerate() {
            // SAFETY: the node owns a list with a graph for each body.
            let inner = unsafe { *description.bodies().add(index) };
            let lead = match kind {
                ConditionalKind::While => self.lead_of_loop(body, inner, context)?,
                ConditionalKind::If | ConditionalKind::Switch => None,
            };
            self.body(body, inner, lead)?;
        }
        Ok(node)
    }
}
