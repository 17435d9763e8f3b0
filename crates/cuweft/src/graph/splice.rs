//! Adding the nodes of an imported capture.

use cuweft_ir::{self as ir, BodyId, NodeId, verify};

use super::Graph;
use crate::error::Result;
use crate::work::Site;

/// What a splice added.
pub(crate) struct Spliced {
    pub(crate) nodes: Vec<NodeId>,
    /// The nodes that no other of them follows.
    pub(crate) ends: Vec<NodeId>,
}

impl Graph {
    /// Adds all of `part`, which has one body, after the given nodes; or nothing.
    pub(crate) fn splice(&self, part: &ir::Graph, after: &[NodeId], site: Site) -> Result<Spliced> {
        let order = ir::Order::of(part).expect("a capture has no cycle");
        let node = |id: NodeId| ir::Node::at(part[id].op.clone(), site);
        let mut state = self.lock()?;
        for (id, written) in part.nodes() {
            verify::placement(&state.ir, self.body, &written.op)
                .map_err(|problem| problem.at(node(id).name(None)))?;
        }
        let entry = state.edges_from(after, ir::EdgeKind::Full)?;
        let mut spliced = Spliced {
            nodes: Vec::new(),
            ends: Vec::new(),
        };
        for &id in order.nodes_in(BodyId::ROOT) {
            let moved = |edge: &ir::Edge| ir::Edge {
                from: spliced.nodes[order.position(edge.from)],
                ..*edge
            };
            let inputs: Vec<_> = part.inputs(id).iter().map(moved).collect();
            let added = state.ir.add(
                self.body,
                node(id),
                if inputs.is_empty() { &entry } else { &inputs },
            );
            spliced.nodes.push(added);
            spliced
                .ends
                .extend(part.outputs(id).is_empty().then_some(added));
            state.device = state.device.or_else(|| part[id].op.device());
        }
        state.captured = true;
        Ok(spliced)
    }
}
