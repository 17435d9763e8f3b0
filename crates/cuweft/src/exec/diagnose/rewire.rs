//! Adding cuweft's own nodes to a graph, while its nodes keep their ids.

use cuweft_ir::{self as ir, BodyId, Edge, NodeId, Op, Target};

use crate::lower;

/// A kernel on one thread, whose arguments are `targets` and then `words`.
pub(super) fn one_thread(kernel: &ir::Kernel, targets: Vec<Target>, words: &[u64]) -> Op {
    let words = targets.iter().map(|_| &0).chain(words);
    let arguments = words.flat_map(|word| word.to_le_bytes()).collect();
    Op::Kernel(lower::launch(kernel.clone(), 1, 1, arguments, targets))
}

pub(super) fn zeroing(buffer: &ir::Buffer) -> ir::Node {
    filling(buffer, &[0; 4])
}

pub(super) fn filling(buffer: &ir::Buffer, element: &[u8]) -> ir::Node {
    ir::Node::new(Op::Fill(ir::Fill {
        to: buffer.whole(),
        element: element.into(),
        rows: None,
    }))
}

pub(super) fn without_edges(graph: &ir::Graph) -> ir::Graph {
    let edges = (graph.nodes())
        .flat_map(|(to, _)| graph.inputs(to).iter().map(move |edge| (edge.from, to)));
    let mut bare = graph.clone();
    bare.remove_edges(&edges.collect());
    bare
}

/// Makes nodes of one body, which have no edges yet, run one after another.
pub(super) fn chain(graph: &mut ir::Graph, nodes: &[NodeId]) {
    for pair in nodes.windows(2) {
        graph.add_edge(Edge::full(pair[0]), pair[1]);
    }
}

/// Whether a kernel of `device` may be added to the body.
pub(super) fn is_open_to(graph: &ir::Graph, body: BodyId, device: ir::DeviceId) -> bool {
    let owner = graph.body(body).owner;
    owner.is_none_or(|owner| graph[owner].op.device() == Some(device))
}
