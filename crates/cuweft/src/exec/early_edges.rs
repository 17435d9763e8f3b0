//! Edges that let a kernel start early do not say when the kernel before it ends.
//!
//! The verifier counts them as order all the same. Where that order guards memory, this makes it
//! true, with a full edge from the earlier kernel to the host node or free node after them.

use cuweft_ir::verify::Verified;
use cuweft_ir::{self as ir, Addresses, DeviceKind, Edge, NodeId, Op};
use cuweft_opt::Level;
use rustc_hash::FxHashSet;

use crate::error::Result;

pub(super) fn await_early_sources(
    graph: Verified,
    back_end: DeviceKind,
    level: Level,
) -> Result<Verified> {
    let sources: FxHashSet<_> = graph.early_edges().map(|(edge, _)| edge.from).collect();
    if sources.is_empty() {
        return Ok(graph);
    }
    let mut missing = before_host_nodes(&graph, &sources);
    // At other levels, a free node is no work, and the optimizer orders the reuse of memory.
    if level == Level::None {
        missing.extend(before_free_nodes(&graph, &sources)?);
    }
    missing.retain(|&(from, to)| graph.edge(from, to).is_none());
    if missing.is_empty() {
        return Ok(graph);
    }
    let mut closed = ir::Graph::clone(&graph);
    for (from, to) in missing {
        closed.add_edge(Edge::full(from), to);
    }
    Ok(Verified::new(closed, back_end)?)
}

/// Every source counts, whatever it uses, since an update in place may give it any view.
fn before_host_nodes(graph: &Verified, sources: &FxHashSet<NodeId>) -> Vec<(NodeId, NodeId)> {
    let lends = |id: NodeId| matches!(&graph[id].op, Op::Host(host) if !host.views.is_empty());
    let mut edges = Vec::new();
    for (host, _) in graph.nodes().filter(|&(id, _)| lends(id)) {
        let (mut seen, mut pending) = (FxHashSet::default(), vec![host]);
        while let Some(id) = pending.pop() {
            edges.extend(sources.contains(&id).then_some((id, host)));
            // What comes before another such node has ended by the time that one does.
            let inputs = graph.inputs(id).iter().map(|edge| edge.from);
            pending.extend(inputs.filter(|&from| !lends(from) && seen.insert(from)));
        }
    }
    edges
}

fn before_free_nodes(
    graph: &Verified,
    sources: &FxHashSet<NodeId>,
) -> Result<Vec<(NodeId, NodeId)>> {
    let mut edges = Vec::new();
    for lifetime in ir::verify::Lifetimes::of(graph, &Addresses::default())?.0 {
        let Some(free) = lifetime.free else { continue };
        // A use inside a conditional node has ended when that node does.
        let is_open =
            |id: &NodeId| sources.contains(id) && graph.body_of(*id) == graph.body_of(free);
        let open = lifetime.uses.into_iter().filter(is_open);
        edges.extend(open.map(|id| (id, free)));
    }
    Ok(edges)
}
