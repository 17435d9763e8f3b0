//! Bodies too wide for the driver.
//!
//! Driver 580 instantiates in time quadratic in the number of nodes that could run side by side,
//! however the forks and joins are arranged: 0.4 s for 12,000. No GPU runs more than 128 grids at
//! once, so the nodes of a wider body queue up in lanes instead.

use std::collections::VecDeque;

use cuweft_ir::verify::Verified;
use cuweft_ir::{BodyId, Edge, Graph, NodeId, OpKind};
use rustc_hash::FxHashMap;

/// The most nodes of a body that stay unordered, among those held up by the same waits.
const LANES: usize = 256;

/// The plan with the edges that put its wide bodies in lanes; `None` if it needs none.
pub(super) fn narrowed(plan: &Verified) -> Option<Graph> {
    let mut large = (plan.bodies().filter(|&body| plan.len_of(body) > LANES)).peekable();
    large.peek()?;
    let (mut seats, mut edges) = (vec![Seat::default(); plan.node_slots()], Vec::new());
    for body in large {
        let own = queue_up(plan, body, &mut seats);
        // A long body runs out of lanes too, and its few branches must stay side by side.
        if !own.is_empty() && is_wide(plan, body) {
            edges.extend(own);
        }
    }
    (!edges.is_empty()).then(|| {
        let mut graph = Graph::clone(plan);
        for (from, to) in edges {
            graph.add_edge(Edge::full(from), to);
        }
        graph
    })
}

/// Whether more than [`LANES`] nodes are equally far from the start or the end, and so unordered.
fn is_wide(plan: &Verified, body: BodyId) -> bool {
    let nodes = plan.order().nodes_in(body).iter().copied();
    let before = |id| plan.inputs(id).iter().map(|edge| edge.from);
    let after = |id| plan.outputs(id).iter().copied();
    has_wide_level(plan, nodes.clone(), before) || has_wide_level(plan, nodes.rev(), after)
}

/// `nodes` are a whole body, each after those that lie `behind` it.
fn has_wide_level<Behind: Iterator<Item = NodeId>>(
    plan: &Verified,
    mut nodes: impl ExactSizeIterator<Item = NodeId>,
    behind: impl Fn(NodeId) -> Behind,
) -> bool {
    let (mut levels, mut widths) = (vec![0; nodes.len()], vec![0; nodes.len()]);
    nodes.any(|id| {
        let beyond = behind(id).map(|other| levels[plan.order().position(other)] + 1);
        let level = beyond.max().unwrap_or(0);
        levels[plan.order().position(id)] = level;
        widths[level] += 1;
        widths[level] > LANES
    })
}

#[derive(Clone, Copy, Default)]
struct Seat {
    lane: usize,
    /// Stands for the waits that hold the node up. A node behind another that has other waits could
    /// be the very one that those wait for.
    gate: Option<NodeId>,
}

fn gate(plan: &Verified, id: NodeId, seats: &[Seat]) -> Option<NodeId> {
    use OpKind::{Foreign, MemoryOps, WaitEvent, WaitSemaphores};
    if let Some(WaitEvent | WaitSemaphores | MemoryOps | Foreign) = plan.kind(id) {
        return Some(id);
    }
    let gates = (plan.inputs(id).iter()).filter_map(|edge| seats[edge.from.index()].gate);
    gates.reduce(|first, other| if first == other { first } else { id })
}

/// The lanes behind one gate, each with the node that was its last when it joined the queue.
type Queue = VecDeque<(usize, NodeId)>;

/// The first lane that has gained no node while it was in the queue, and its last node.
fn take_idlest(queue: &mut Queue, lasts: &[NodeId]) -> (usize, NodeId) {
    loop {
        let (lane, last) = queue.pop_front().expect("a full queue");
        if lasts[lane] == last {
            return (lane, last);
        }
        queue.push_back((lane, lasts[lane]));
    }
}

/// Covers a body with chains, and returns the edges that keep them few.
fn queue_up(plan: &Verified, body: BodyId, seats: &mut [Seat]) -> Vec<(NodeId, NodeId)> {
    let mut lasts: Vec<NodeId> = Vec::new();
    let mut queues: FxHashMap<_, Queue> = FxHashMap::default();
    let mut edges = Vec::new();
    for &id in plan.order().nodes_in(body) {
        let gate = gate(plan, id, seats);
        let continued = plan.inputs(id).iter().find_map(|edge| {
            let seat = seats[edge.from.index()];
            (seat.gate == gate && lasts[seat.lane] == edge.from).then_some(seat.lane)
        });
        let lane = continued.unwrap_or_else(|| {
            let queue = queues.entry(gate).or_default();
            let lane = if queue.len() < LANES {
                lasts.push(id);
                lasts.len() - 1
            } else {
                let (lane, last) = take_idlest(queue, &lasts);
                if !plan.order().plainly_precedes(plan, last, id) && plan.edge(last, id).is_none() {
                    edges.push((last, id));
                }
                lane
            };
            queue.push_back((lane, id));
            lane
        });
        lasts[lane] = id;
        seats[id.index()] = Seat { lane, gate };
    }
    edges
}

#[cfg(test)]
mod tests {
    use cuweft_ir::{DeviceKind, MemoryOp, Node, Op, Order};

    use super::*;

    fn add(graph: &mut Graph, op: Op, after: &[NodeId]) -> NodeId {
        let inputs: Vec<_> = after.iter().copied().map(Edge::full).collect();
        graph.add(BodyId::ROOT, Node::new(op), &inputs)
    }

    fn fan(graph: &mut Graph, after: &[NodeId], width: usize) -> Vec<NodeId> {
        (0..width).map(|_| add(graph, Op::Empty, after)).collect()
    }

    fn narrow(graph: Graph) -> Option<Graph> {
        narrowed(&Verified::new(graph, DeviceKind::Cuda).unwrap())
    }

    /// The most of `nodes` that are at one depth, and so unordered.
    fn widest_level(graph: &Graph, nodes: &[NodeId]) -> usize {
        let mut depths = vec![0; graph.node_slots()];
        for &id in Order::of(graph).unwrap().nodes_in(BodyId::ROOT) {
            let before = graph
                .inputs(id)
                .iter()
                .map(|edge| depths[edge.from.index()]);
            depths[id.index()] = before.max().map_or(0, |depth| depth + 1);
        }
        let mut widths = vec![0; graph.node_slots()];
        nodes.iter().for_each(|id| widths[depths[id.index()]] += 1);
        widths.into_iter().max().unwrap()
    }

    #[test]
    fn a_wide_fan_keeps_as_many_branches_side_by_side_as_there_are_lanes() {
        let mut graph = Graph::default();
        let start = add(&mut graph, Op::Empty, &[]);
        let branches = fan(&mut graph, &[start], 10 * LANES);
        add(&mut graph, Op::Empty, &branches);
        assert_eq!(widest_level(&narrow(graph).unwrap(), &branches), LANES);
    }

    //  root  root  root
    //   └─► sum ─► sum ─► …
    #[test]
    fn roots_that_one_chain_gathers_are_narrowed_too() {
        let (mut graph, mut roots, mut sum) = (Graph::default(), Vec::new(), None);
        for _ in 0..10 * LANES {
            let root = *roots.push_mut(add(&mut graph, Op::Empty, &[]));
            let after: Vec<_> = sum.into_iter().chain([root]).collect();
            sum = Some(add(&mut graph, Op::Empty, &after));
        }
        assert!(widest_level(&narrow(graph).unwrap(), &roots) <= LANES);
    }

    #[test]
    fn many_narrow_fans_in_a_row_stay_as_written() {
        let (mut graph, mut join) = (Graph::default(), None);
        for _ in 0..LANES {
            let branches = fan(&mut graph, join.as_slice(), 8);
            join = Some(add(&mut graph, Op::Empty, &branches));
        }
        assert!(narrow(graph).is_none());
    }

    fn diamonds(graph: &mut Graph) {
        let mut join = None;
        for _ in 0..2 * LANES {
            let branches = fan(graph, join.as_slice(), 2);
            join = Some(add(graph, Op::Empty, &branches));
        }
    }

    //  alone    ◇─◇─◇─…    ◇─◇─◇─…
    #[test]
    fn long_branches_of_a_narrow_body_stay_side_by_side() {
        let mut graph = Graph::default();
        add(&mut graph, Op::Empty, &[]);
        diamonds(&mut graph);
        diamonds(&mut graph);
        assert!(narrow(graph).is_none());
    }

    //  link ─► link ─► …
    //   └► leaf └► leaf
    #[test]
    fn leaves_that_hang_from_one_chain_are_narrowed_too() {
        let (mut graph, mut link) = (Graph::default(), None);
        for _ in 0..10 * LANES {
            link = Some(add(&mut graph, Op::Empty, link.as_slice()));
            fan(&mut graph, link.as_slice(), 2);
        }
        let graph = narrow(graph).unwrap();
        let ends = graph
            .nodes()
            .filter(|&(id, _)| graph.outputs(id).is_empty());
        assert!(ends.count() <= LANES);
    }

    #[test]
    fn nothing_queues_behind_a_wait_that_it_did_not_follow() {
        let mut graph = Graph::default();
        let wait = add(&mut graph, Op::MemoryOps(vec![MemoryOp::Flush]), &[]);
        let held_up = fan(&mut graph, &[wait], 2 * LANES);
        let free = fan(&mut graph, &[], 2 * LANES);
        let graph = narrow(graph).unwrap();
        let order = Order::of(&graph).unwrap();
        assert!(free.iter().all(|&id| !order.precedes(&graph, wait, id)));
        let widths = [held_up, free].map(|nodes| widest_level(&graph, &nodes));
        assert_eq!(widths, [LANES; 2]);
    }
}
