//! The beginnings of a graph: what is left of it when its later nodes do nothing.

use cuweft_ir::{
    self as ir, BodyId, ConditionalKind, Edge, EdgeKind, MemoryKind, NodeId, Op, Order, Test,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::super::probes::has_work;
use super::super::rewire::{chain, filling, without_edges};
use crate::error::Result;
use crate::exec::program::Program;
use crate::{Device, lower};

#[derive(Clone, Copy)]
pub(super) enum Step {
    Node(NodeId),
    /// The passes of a loop after its first.
    Repeat(NodeId),
}

/// Whether the temporaries that later steps use are compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Temporaries {
    Hidden,
    Shown,
}

/// A graph's work in one order that its edges allow.
pub(super) struct Steps<'a> {
    program: &'a Program,
    order: Order,
    steps: Vec<Step>,
}

pub(super) struct Prefix {
    pub(super) graph: ir::Graph,
    /// Ordinary buffers that have taken the place of graph buffers, so that the host can read them.
    pub(super) stand_ins: Vec<ir::Buffer>,
}

impl<'a> Steps<'a> {
    pub(super) fn of(program: &'a Program) -> Self {
        let order = Order::of(&program.graph).expect("an instantiated graph has no cycle");
        let mut steps = Vec::new();
        list(&program.graph, &order, BodyId::ROOT, &mut steps);
        Self {
            program,
            order,
            steps,
        }
    }

    pub(super) fn graph(&self) -> &ir::Graph {
        &self.program.graph
    }

    pub(super) fn graph_name(&self) -> &str {
        &self.program.name
    }

    pub(super) fn len(&self) -> usize {
        self.steps.len()
    }

    pub(super) fn last_of(&self, count: usize) -> Option<Step> {
        self.steps[..count].last().copied()
    }

    pub(super) fn nodes_before(&self, count: usize) -> impl Iterator<Item = NodeId> {
        let nodes = self.steps[..count].iter().filter_map(|step| match *step {
            Step::Node(id) => Some(id),
            Step::Repeat(_) => None,
        });
        nodes.filter(|&id| self.graph()[id].enabled)
    }

    /// A prefix's graph, with each node after the one before it, and its graph buffers starting as
    /// `unwritten` bytes.
    pub(super) fn node_by_node(&self, graph: &ir::Graph, unwritten: u8) -> Result<ir::Graph> {
        let mut line = without_edges(graph);
        for body in graph.bodies() {
            let mut nodes = Vec::new();
            for &id in self.order.nodes_in(body) {
                nodes.push(id);
                if let Op::Alloc(buffer) = &graph[id].op
                    && buffer.bytes > 0
                {
                    nodes.push(line.add(body, filling_anywhere(buffer, unwritten)?, &[]));
                }
            }
            chain(&mut line, &nodes);
        }
        Ok(line)
    }

    /// The graph of the first `count` steps.
    pub(super) fn cut(&self, count: usize, temporaries: Temporaries) -> Result<Prefix> {
        let mut graph = self.graph().clone();
        self.steps[count..]
            .iter()
            .for_each(|&step| leave_out(&mut graph, step));
        settle_edges(&mut graph);

        let (before, after) = self.steps.split_at(count);
        let needed_later = self.graph_buffers(after);
        let is_shown = |buffer: &&ir::Buffer| {
            self.program.outputs.contains(*buffer)
                || temporaries == Temporaries::Shown && needed_later.contains(buffer)
        };
        let mut shown: Vec<_> = (self.graph_buffers(before).into_iter().filter(is_shown)).collect();
        shown.sort_unstable_by_key(|buffer| buffer.id());
        let stand_ins: Vec<_> = shown.iter().copied().map(stand_in).collect::<Result<_>>()?;
        substitute(&mut graph, &shown.into_iter().zip(&stand_ins).collect());
        Ok(Prefix { graph, stand_ins })
    }

    /// The graph buffers that some steps use, and whose address nobody has taken.
    fn graph_buffers(&self, steps: &[Step]) -> FxHashSet<&ir::Buffer> {
        let mut buffers = FxHashSet::default();
        for Step::Node(id) | Step::Repeat(id) in steps {
            self.graph()[*id].op.for_each_view(|view, _| {
                buffers.extend(view.buffer.placed().is_none().then_some(&view.buffer));
            });
        }
        buffers
    }
}

/// A conditional's body can fill managed memory only with a kernel.
fn filling_anywhere(buffer: &ir::Buffer, byte: u8) -> Result<ir::Node> {
    let mut node = filling(buffer, &[byte]);
    if let (Op::Fill(fill), MemoryKind::Managed) = (&node.op, buffer.kind) {
        node.op = Op::Kernel(lower::fill_kernel(fill)?);
    }
    Ok(node)
}

fn list(graph: &ir::Graph, order: &Order, body: BodyId, steps: &mut Vec<Step>) {
    for &id in order.nodes_in(body) {
        let op = &graph[id].op;
        if has_work(op) && !matches!(op, Op::Child(_)) {
            steps.push(Step::Node(id));
        }
        for &inner in op.bodies() {
            list(graph, order, inner, steps);
        }
        if matches!(op, Op::Conditional(it) if it.kind == ConditionalKind::While) {
            steps.push(Step::Repeat(id));
        }
    }
}

/// A conditional stays, with nothing to do, since earlier kernels may set its condition.
fn leave_out(graph: &mut ir::Graph, step: Step) {
    let (Step::Node(id) | Step::Repeat(id)) = step;
    let (body, node) = (graph.body_of(id), graph.node_mut(id));
    match (step, &mut node.op) {
        (Step::Repeat(_), Op::Conditional(it)) => it.kind = ConditionalKind::If,
        (Step::Node(_), Op::Conditional(it)) => {
            if let Test::Value(_) = it.test {
                let never = ir::Condition::new(ir::ConditionInfo { default: Some(0) });
                it.test = Test::Condition(never.clone());
                node.bindings.clear();
                graph.body_mut(body).conditions.push(never);
            }
        }
        _ => *node = ir::Node::at(Op::Empty, node.site),
    }
}

/// Only kernels can have other edges than full ones.
fn settle_edges(graph: &mut ir::Graph) {
    let is_stranded = |edge: &Edge, to| {
        edge.kind != EdgeKind::Full
            && [edge.from, to]
                .iter()
                .any(|&end| graph[end].op == Op::Empty)
    };
    let stranded: FxHashSet<_> = (graph.nodes())
        .flat_map(|(to, _)| graph.inputs(to).iter().map(move |edge| (edge, to)))
        .filter_map(|(edge, to)| is_stranded(edge, to).then_some((edge.from, to)))
        .collect();
    graph.remove_edges(&stranded);
    for (from, to) in stranded {
        graph.add_edge(Edge::full(from), to);
    }
}

fn stand_in(buffer: &ir::Buffer) -> Result<ir::Buffer> {
    let (device, name) = (Device::of(buffer.device), buffer.to_string());
    let purpose = cuweft_backend::Purpose::Buffer;
    let memory = device.allocate(buffer.bytes.max(1), buffer.kind, purpose, &name)?;
    let storage = crate::memory::fixed(memory);
    let stand_in = ir::Buffer::with_storage(buffer.device, buffer.kind, buffer.bytes, storage);
    stand_in.name_after(buffer);
    Ok(stand_in)
}

fn substitute(graph: &mut ir::Graph, stand_ins: &FxHashMap<&ir::Buffer, &ir::Buffer>) {
    if stand_ins.is_empty() {
        return;
    }
    for id in graph.nodes().map(|(id, _)| id).collect::<Vec<_>>() {
        match &mut graph.node_mut(id).op {
            op @ (Op::Alloc(_) | Op::Free(_)) => {
                if matches!(&*op, Op::Alloc(it) | Op::Free(it) if stand_ins.contains_key(it)) {
                    *op = Op::Empty;
                }
            }
            op => op.for_each_view_mut(|view, _| {
                if let Some(&stand_in) = stand_ins.get(&view.buffer) {
                    view.buffer = stand_in.clone();
                }
            }),
        }
    }
}
