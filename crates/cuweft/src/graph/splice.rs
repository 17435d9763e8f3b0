//! Adding the nodes of an imported capture.

use cuweft_ir::{self as ir, BodyId, NodeId, verify};

use super::Frontier;
use crate::error::Result;
use crate::work::Site;

impl Frontier {
    /// Adds all of `part`, which has one body, or nothing. Returns the nodes that it added.
    pub(crate) fn splice(&self, part: &ir::Graph, site: Site) -> Result<Vec<NodeId>> {
        let order = ir::Order::of(part).expect("a capture has no cycle");
        let node = |id: NodeId| ir::Node::at(part[id].op.clone(), site);
        let (mut state, body) = (self.graph.lock()?, self.graph.body);
        for (id, written) in part.nodes() {
            verify::placement(&state.ir, body, &written.op)
                .map_err(|problem| problem.at(node(id).name(None)))?;
        }
        let entry = self.edges(&state, ir::EdgeKind::Full)?;
        let (mut nodes, mut ends) = (Vec::new(), Vec::new());
        for &id in order.nodes_in(BodyId::ROOT) {
            let moved = |edge: &ir::Edge| ir::Edge {
                from: nodes[order.position(edge.from)],
                ..*edge
            };
            let inputs: Vec<_> = part.inputs(id).iter().map(moved).collect();
            let added = state.ir.add(
                body,
                node(id),
                if inputs.is_empty() { &entry } else { &inputs },
            );
            nodes.push(added);
            ends.extend(part.outputs(id).is_empty().then_some(added));
            state.device = state.device.or_else(|| part[id].op.device());
        }
        state.captured = true;
        self.move_to(&state, &ends);
        Ok(nodes)
    }
}
