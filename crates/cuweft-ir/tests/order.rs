//! Order and reachability on random graphs, against petgraph.

use cuweft_ir::{BodyId, Edge, Graph, Node, NodeId, Op, Order};
use petgraph::algo::{has_path_connecting, is_cyclic_directed};
use petgraph::graph::{DiGraph, NodeIndex};
use proptest::prelude::*;

const NODES: usize = 14;

fn both(edges: impl IntoIterator<Item = (usize, usize)>) -> (Graph, Vec<NodeId>, DiGraph<(), ()>) {
    let (mut graph, mut oracle) = (Graph::default(), DiGraph::new());
    let ids: Vec<_> = (0..NODES)
        .map(|_| graph.add(BodyId::ROOT, Node::new(Op::Empty), &[]))
        .collect();
    ids.iter().for_each(|_| _ = oracle.add_node(()));
    for (from, to) in edges {
        if from != to && graph.edge(ids[from], ids[to]).is_none() {
            graph.add_edge(Edge::full(ids[from]), ids[to]);
            oracle.add_edge(NodeIndex::new(from), NodeIndex::new(to), ());
        }
    }
    (graph, ids, oracle)
}

fn pairs(most: usize) -> impl Strategy<Value = Vec<(usize, usize)>> {
    prop::collection::vec((0..NODES, 0..NODES), 0..most)
}

proptest! {
    #[test]
    fn a_graph_is_sorted_or_one_of_its_cycles_is_given(edges in pairs(18)) {
        let (graph, ids, oracle) = both(edges);
        match Order::of(&graph) {
            Ok(order) => {
                prop_assert!(!is_cyclic_directed(&oracle));
                prop_assert_eq!(order.nodes_in(BodyId::ROOT).len(), NODES);
                for id in ids {
                    prop_assert!(graph.inputs(id).iter().all(|edge| order.position(edge.from) < order.position(id)));
                }
            }
            Err(cycle) => {
                for (&from, &to) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
                    prop_assert!(graph.edge(from, to).is_some(), "{cycle:?}");
                }
            }
        }
    }

    #[test]
    fn reachability_agrees_with_a_search(edges in pairs(40), ranks in Just((0..NODES).collect::<Vec<_>>()).prop_shuffle()) {
        let (graph, ids, oracle) = both(edges.into_iter().map(|(a, b)| (ranks[a.min(b)], ranks[a.max(b)])));
        let order = Order::of(&graph).expect("edges follow the ranks");
        let reaches = |from: NodeId, to: NodeId| {
            from != to && has_path_connecting(&oracle, NodeIndex::new(from.index()), NodeIndex::new(to.index()), None)
        };
        for &anchor in &ids {
            for targets in ids.chunks(1).chain(ids.chunks(3)) {
                let stray = |fits: &dyn Fn(NodeId) -> bool| targets.iter().copied().find(|&id| !fits(id));
                prop_assert_eq!(order.first_not_after(&graph, targets, anchor), stray(&|id| reaches(anchor, id)));
                prop_assert_eq!(order.first_not_before(&graph, targets, anchor), stray(&|id| reaches(id, anchor)));
            }
        }
    }
}
