//! Adds a plan's nodes to a graph of the driver's, in one pass in topological order.

use std::cell::OnceCell;
use std::ptr;
use std::sync::Arc;

use cuweft_backend::{Error, ExecFlags, Purpose, Result};
use cuweft_ir::verify::Verified;
use cuweft_ir::{
    Addresses, BodyId, Buffer, Condition, Conditional, ConditionalKind, EdgeKind, Launch,
    MemoryKind, NodeId, Op, Storage, Test, View,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{GraphBuffer, LoweredGraph, address_of};
use crate::capture::ForeignGraph;
use crate::context::{Context, Handle};
use crate::driver::sys::{
    CU_GRAPH_COND_ASSIGN_DEFAULT, CUDA_CONDITIONAL_NODE_PARAMS, CUDA_KERNEL_NODE_PARAMS, CUgraph,
    CUgraphConditionalHandle, CUgraphConditionalNodeType as Form, CUgraphEdgeData, CUgraphNode,
};
use crate::driver::{Driver, output};
use crate::graph::node::edge_data;
use crate::graph::{Node, add_node, first, loops};
use crate::memory::{Allocation, access_for};
use crate::module::Function;
use crate::{Version, describe};

pub(super) fn add_nodes(
    lowered: &mut LoweredGraph,
    driver: &Driver,
    plan: &Verified,
    addresses: &Addresses,
    flags: ExecFlags,
) -> Result<()> {
    let root = lowered.raw();
    let mut lowering = Lowering {
        lowered,
        driver,
        plan,
        addresses,
        bypassed: flags.device_launch.then(FxHashMap::default),
        signalled: OnceCell::new(),
        inputs: Vec::new(),
        edges: Vec::new(),
    };
    lowering.body(BodyId::ROOT, root, None)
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

    /// The driver's nodes that stand for these, each once.
    fn lowered_as(&self, ids: impl Iterator<Item = NodeId>) -> Vec<CUgraphNode> {
        let mut nodes = Vec::new();
        for id in ids {
            let own = [self.lowered.nodes[id.index()].0];
            let stand_ins = (self.bypassed.as_ref()).and_then(|bypassed| bypassed.get(&id));
            nodes.extend_from_slice(stand_ins.map_or(&own, |inputs| inputs));
        }
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    fn gather_inputs(&mut self, id: NodeId) {
        let (plan, nodes) = (self.plan, &self.lowered.nodes);
        let inputs = plan.inputs(id);
        self.inputs.clear();
        self.edges.clear();
        if let Some(bypassed) = &self.bypassed
            && inputs.iter().any(|edge| bypassed.contains_key(&edge.from))
        {
            self.inputs = self.lowered_as(inputs.iter().map(|edge| edge.from));
            return;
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

    /// Lowers a loop's body, with the nodes around it that [it needs](loops).
    fn loop_body(&mut self, body: BodyId, graph: CUgraph, context: &'static Context) -> Result<()> {
        if let Some(spacers) = loops::spacers(self.plan, body) {
            self.lowered.spacers.extend(spacers);
            return self.body(body, graph, None);
        }
        let lead = self.pad(graph, &[], context)?;
        self.body(body, graph, Some(lead))?;
        if loops::needs_tail(self.plan, body) {
            let nodes = self.plan.order().nodes_in(body).iter();
            let ends = nodes.filter(|&&id| self.plan.outputs(id).is_empty());
            self.pad(graph, &self.lowered_as(ends.copied()), context)?;
        }
        Ok(())
    }

    /// Adds a node that runs and has no effect.
    fn pad(
        &mut self,
        graph: CUgraph,
        inputs: &[CUgraphNode],
        context: &'static Context,
    ) -> Result<CUgraphNode> {
        let mut work = self.lowered.fills.without_effect(context)?;
        // SAFETY: the graph is being built here, the inputs are its nodes, and the description is fresh.
        unsafe { add_node(self.driver, graph, inputs, &[], &mut work.0) }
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
            match kind {
                ConditionalKind::While => self.loop_body(body, inner, context)?,
                ConditionalKind::If | ConditionalKind::Switch => self.body(body, inner, None)?,
            }
        }
        Ok(node)
    }
}
