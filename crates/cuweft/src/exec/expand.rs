//! From the graph as written to one that the optimizer and the back ends take.
//!
//! Written nodes keep their ids. Children are inlined, conditions get the kernels that set them, and
//! graph buffers that are not outputs get a free node.

use std::sync::Arc;

use cuweft_ir::verify::{Lifetimes, Verified};
use cuweft_ir::{
    self as ir, Addresses, BodyId, ConditionalKind, DeviceKind, Edge, NodeId, Op, Test,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::lower;
use crate::work::Failure;

pub(super) fn expand(
    written: &ir::Graph,
    outputs: &FxHashSet<ir::Buffer>,
    back_end: DeviceKind,
    failure: &Arc<Failure>,
) -> Result<Verified> {
    let mut graph = written.clone();
    let mut allocates = false;
    for (id, node) in written.lone_nodes() {
        allocates |= matches!(node.op, Op::Alloc(_));
        if let Some(op) = lower::op(node, Some(id), failure)? {
            graph.replace(id, Arc::new(derived(node, op)));
        }
    }
    if written.body_slots() > 1 {
        reset_conditions(&mut graph)?;
        inline_children(&mut graph);
        load_tested_values(&mut graph)?;
    }
    if allocates {
        free_temporaries(&mut graph, outputs)?;
    }
    Ok(Verified::new(graph, back_end)?)
}

/// A written node as the expanded graph has it.
pub(super) fn expand_node(
    written: &ir::Graph,
    id: NodeId,
    failure: &Arc<Failure>,
) -> Result<Arc<ir::Node>> {
    let lowered = lower::op(&written[id], Some(id), failure)?;
    Ok(lowered.map_or_else(
        || Arc::clone(written.shared(id)),
        |op| Arc::new(derived(&written[id], op)),
    ))
}

/// A node that does `op` on behalf of a written one, and is blamed on it.
pub(super) fn derived(written: &ir::Node, op: Op) -> ir::Node {
    ir::Node {
        enabled: written.enabled,
        label: written.label.clone(),
        ..ir::Node::at(op, written.site)
    }
}

pub(super) fn roots(graph: &ir::Graph, body: BodyId) -> Vec<NodeId> {
    graph
        .nodes_in(body)
        .filter(|&id| graph.inputs(id).is_empty())
        .collect()
}

pub(super) fn edges_from_ends(graph: &ir::Graph, body: BodyId) -> Vec<Edge> {
    let ends = graph
        .nodes_in(body)
        .filter(|&id| graph.outputs(id).is_empty());
    ends.map(Edge::full).collect()
}

/// Hands a node's inputs to a new node, and returns that.
fn take_inputs(graph: &mut ir::Graph, id: NodeId, new: ir::Node) -> NodeId {
    let inputs = graph.inputs(id).to_vec();
    graph.set_inputs(id, &[]);
    graph.add(graph.body_of(id), new, &inputs)
}

/// The driver applies a default once a launch, which is not enough inside a loop.
fn reset_conditions(graph: &mut ir::Graph) -> Result<()> {
    let testers: FxHashMap<_, _> = (graph.lone_nodes())
        .filter_map(|(id, node)| match &node.op {
            Op::Conditional(ir::Conditional {
                test: Test::Condition(condition),
                device,
                ..
            }) => Some((condition.clone(), (id, *device))),
            _ => None,
        })
        .collect();
    for body in graph.bodies().collect::<Vec<_>>() {
        let is_loop = |id| matches!(&graph[id].op, Op::Conditional(conditional) if conditional.kind == ConditionalKind::While);
        if !graph.owners(body).any(is_loop) {
            continue;
        }
        let (roots, mut last) = (roots(graph, body), None);
        for condition in graph.body(body).conditions.clone() {
            if let (Some(default), Some(&(tester, device))) =
                (condition.default, testers.get(&condition))
            {
                let reset = derived(
                    &graph[tester],
                    lower::set_condition(device, &condition, default)?,
                );
                last = Some(Edge::full(graph.add(body, reset, last.as_slice())));
            }
        }
        if let Some(reset) = last {
            roots
                .into_iter()
                .for_each(|root| graph.add_edge(reset, root));
        }
    }
    Ok(())
}

/// A child node becomes an empty node after its contents, which a second one precedes.
fn inline_children(graph: &mut ir::Graph) {
    // Outermost first, so that each node moves once.
    for inner in graph.bodies_within(BodyId::ROOT) {
        let owner = graph.body(inner).owner;
        let Some(id) = owner.filter(|&id| matches!(graph[id].op, Op::Child(_))) else {
            continue;
        };
        let (roots, ends) = (roots(graph, inner), edges_from_ends(graph, inner));
        graph.node_mut(id).op = Op::Empty;
        graph.dissolve(inner, graph.body_of(id));
        if roots.is_empty() {
            continue;
        }
        let start = match *graph.inputs(id) {
            [] => None,
            [only] => Some(only),
            _ => Some(Edge::full(take_inputs(
                graph,
                id,
                derived(&graph[id], Op::Empty),
            ))),
        };
        // Left in place, the edge from a single input is redundant, and costs nothing to find.
        ends.into_iter().for_each(|end| graph.add_edge(end, id));
        if let Some(start) = start {
            roots
                .into_iter()
                .for_each(|root| graph.add_edge(start, root));
        }
    }
}

/// A value in memory is tested through a condition that a kernel sets from it.
fn load_tested_values(graph: &mut ir::Graph) -> Result<()> {
    let conditionals = graph.lone_nodes().filter_map(|(id, node)| match &node.op {
        Op::Conditional(conditional) => Some((id, conditional.clone())),
        _ => None,
    });
    let mut loops = Vec::new();
    for (id, conditional) in conditionals.collect::<Vec<_>>() {
        let Test::Value(value) = &conditional.test else {
            continue;
        };
        let condition = ir::Condition::new(ir::ConditionInfo { default: None });
        let load = derived(
            &graph[id],
            lower::load_condition(conditional.device, &condition, value)?,
        );
        if conditional.kind == ConditionalKind::While {
            loops.push((conditional.bodies[0], load.clone()));
        }
        let before = take_inputs(graph, id, load);
        graph.add_edge(Edge::full(before), id);
        graph
            .body_mut(graph.body_of(id))
            .conditions
            .push(condition.clone());
        let op = Op::Conditional(ir::Conditional {
            test: Test::Condition(condition),
            ..conditional
        });
        graph.replace(id, Arc::new(derived(&graph[id], op)));
    }
    for (body, load) in loops {
        let ends = edges_from_ends(graph, body);
        graph.add(body, load, &ends);
    }
    Ok(())
}

fn free_temporaries(graph: &mut ir::Graph, outputs: &FxHashSet<ir::Buffer>) -> Result<()> {
    for lifetime in Lifetimes::of(graph, &Addresses::default())?.0 {
        let (Some(alloc), None) = (lifetime.alloc, lifetime.free) else {
            continue;
        };
        if outputs.contains(&lifetime.buffer) {
            continue;
        }
        let body = graph.body_of(alloc);
        // A use that cannot be lifted is for the verifier to refuse.
        let uses: FxHashSet<_> = (lifetime.uses.iter().filter_map(|&id| graph.lift(id, body)))
            .chain([alloc])
            .collect();
        let is_last = |id: &NodeId| !graph.outputs(*id).iter().any(|next| uses.contains(next));
        let mut after: Vec<_> = uses
            .iter()
            .copied()
            .filter(is_last)
            .map(Edge::full)
            .collect();
        after.sort_unstable();
        graph.add(
            body,
            derived(&graph[alloc], Op::Free(lifetime.buffer)),
            &after,
        );
    }
    Ok(())
}
