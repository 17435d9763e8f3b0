//! Bodies too wide for the driver.
//!
//! Driver 580 instantiates in time quadratic in the number of nodes that could run side by side,
//! however the forks and joins are arranged: 0.4 s for 12,000. No GPU runs more than 128 grids at
//! once, so the nodes of a wider body queue up in lanes instead.

use std::iter::successors;

use cuweft_ir::verify::Verified;
use cuweft_ir::{BodyId, Edge, Graph, NodeId, OpKind};
use rustc_hash::FxHashMap;

/// The most nodes of a body that stay unordered, among those held up by the same waits.
const LANES: usize = 256;

/// The plan with the edges that put its wide bodies in lanes; `None` if it needs none.
pub(super) fn narrowed(plan: &Verified) -> Option<Graph> {
    let large = plan.bodies().filter(|&body| plan.len_of(body) > LANES);
    let edges = Vec::from_iter(large.flat_map(|body| queue_up(plan, body)));
    (!edges.is_empty()).then(|| {
        let mut graph = Graph::clone(plan);
        for (from, to) in edges {
            graph.add_edge(Edge::full(from), to);
        }
        graph
    })
}

#[derive(Clone, Copy, Default)]
struct LaneSet([u64; LANES / 64]);

impl LaneSet {
    fn insert(&mut self, lane: usize) {
        self.0[lane / 64] |= 1 << (lane % 64);
    }

    fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(word, &bits)| {
            let rests = successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
            (rests.take_while(|&rest| rest != 0))
                .map(move |rest| word * 64 + rest.trailing_zeros() as usize)
        })
    }
}

struct Seat {
    /// Stands for the waits that hold the node up. A node behind another that has other waits could
    /// be the very one that those wait for, so each gate has lanes of its own.
    gate: Option<NodeId>,
    /// The lanes that ended in the node or in an ancestor of it when it took its seat.
    finished: LaneSet,
    /// The position of the last node that directly follows it.
    wanted_until: Option<usize>,
}

fn gate(plan: &Verified, id: NodeId, before: impl Iterator<Item = NodeId>) -> Option<NodeId> {
    use OpKind::{Foreign, MemoryOps, WaitEvent, WaitSemaphores};
    match plan.kind(id) {
        Some(WaitEvent | WaitSemaphores | MemoryOps | Foreign) => Some(id),
        _ => before.reduce(|first, other| if first == other { first } else { id }),
    }
}

/// Covers a body with chains, and returns the edges that keep them few. A node joins a lane that
/// it follows anyway where there is one, so a body that is long but narrow gets no edge.
fn queue_up(plan: &Verified, body: BodyId) -> Vec<(NodeId, NodeId)> {
    let nodes = plan.order().nodes_in(body);
    let mut seats: Vec<Seat> = Vec::with_capacity(nodes.len());
    // For each gate, the position of each lane's last node.
    let mut ends: FxHashMap<_, Vec<usize>> = FxHashMap::default();
    let mut edges = Vec::new();
    for (position, &id) in nodes.iter().enumerate() {
        let inputs = (plan.inputs(id).iter()).map(|edge| plan.order().position(edge.from));
        let gate = gate(plan, id, inputs.clone().filter_map(|at| seats[at].gate));
        let (ends, mut finished) = (ends.entry(gate).or_default(), LaneSet::default());
        for input in inputs.filter(|&at| seats[at].gate == gate) {
            let unchanged = seats[input]
                .finished
                .iter()
                .filter(|&lane| ends[lane] <= input);
            unchanged.for_each(|lane| finished.insert(lane));
        }
        // A lane that a later node could continue is left to that node.
        let spare = finished
            .iter()
            .min_by_key(|&lane| seats[ends[lane]].wanted_until);
        let lane = match spare {
            Some(lane) => lane,
            None if ends.len() < LANES => {
                ends.push(position);
                ends.len() - 1
            }
            None => {
                let idlest = (0..LANES).min_by_key(|&lane| ends[lane]).expect("a lane");
                edges.push((nodes[ends[idlest]], id));
                idlest
            }
        };
        ends[lane] = position;
        finished.insert(lane);
        let outputs = plan.outputs(id).iter().map(|&to| plan.order().position(to));
        seats.push(Seat {
            gate,
            finished,
            wanted_until: outputs.max(),
        });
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

    #[test]
    fn a_few_long_chains_that_feed_each_other_stay_as_written() {
        let mut random = fastrand::Rng::with_seed(1);
        for (chains, longest_run) in [(2, 1), (2, 300), (8, 5), (64, 1), (64, 20)] {
            let (mut graph, mut lasts) = (Graph::default(), vec![None; chains]);
            while graph.len() < 50_000 {
                let chain = random.usize(..chains);
                for _ in 0..random.usize(1..=longest_run) {
                    let feeder = lasts[..chain].get(random.usize(..chains)).copied();
                    let after = Vec::from_iter(feeder.flatten().into_iter().chain(lasts[chain]));
                    lasts[chain] = Some(add(&mut graph, Op::Empty, &after));
                }
            }
            assert!(narrow(graph).is_none(), "{chains} chains");
        }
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

    //  in  ─► in  ─► …
    //  rung   rung
    //  out ─► out ─► …
    #[test]
    fn rungs_between_two_chains_are_narrowed_too() {
        let (mut graph, mut rungs) = (Graph::default(), Vec::new());
        let (mut feed, mut drain) = (None, None);
        for _ in 0..2 * LANES {
            feed = Some(add(&mut graph, Op::Empty, feed.as_slice()));
            let rung = *rungs.push_mut(add(&mut graph, Op::Empty, feed.as_slice()));
            let after: Vec<_> = drain.into_iter().chain([rung]).collect();
            drain = Some(add(&mut graph, Op::Empty, &after));
        }
        let graph = narrow(graph).unwrap();
        let (order, last) = (Order::of(&graph).unwrap(), rungs.pop().unwrap());
        let beside = rungs
            .iter()
            .filter(|&&id| !order.precedes(&graph, id, last));
        assert!((LANES / 2..LANES).contains(&beside.count()));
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
