//! A graph as it will run, and how it follows changes to the written one.

use std::sync::Arc;

use cuweft_ir::verify::{Invalid, Verified};
use cuweft_ir::{Arena, BodyId, NodeId, Op};

use crate::{Devices, Options};

/// Why a plan no longer stands for the written graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Stale {
    /// The written node whose change broke it.
    pub node: NodeId,
    /// What the plan had relied on.
    pub why: String,
}

/// A graph as it will run.
pub struct Plan {
    graph: Verified,
    arenas: Vec<Arena>,
}

impl Plan {
    /// Plans a graph. `previous` is the plan that has gone stale, for a graph with the same ids.
    ///
    /// Pinned graph buffers, and those without a free node, keep their memory nodes or their
    /// address. Every other graph buffer inside a conditional goes into an arena at every level.
    pub fn new(
        written: &Verified,
        _options: &Options,
        _devices: &dyn Devices,
        _previous: Option<&Plan>,
    ) -> Result<Self, Invalid> {
        let arenas = (written.nodes())
            .filter_map(|(id, node)| match &node.op {
                Op::Alloc(buffer)
                    if written.body_of(id) != BodyId::ROOT && buffer.placed().is_none() =>
                {
                    Some(Arena {
                        device: buffer.device,
                        kind: buffer.kind,
                        bytes: buffer.bytes,
                        offsets: vec![(buffer.clone(), 0)],
                    })
                }
                _ => None,
            })
            .collect();
        let graph = written.clone();
        Ok(Self { graph, arenas })
    }

    /// The graph to lower.
    pub fn graph(&self) -> &Verified {
        &self.graph
    }

    /// The memory for its graph buffers.
    pub fn arenas(&self) -> &[Arena] {
        &self.arenas
    }

    /// Whether anything was rewritten.
    pub fn is_rewritten(&self) -> bool {
        false
    }

    /// The planned nodes that do a written node's work; none if it was dropped.
    pub fn destinations(&self, written: NodeId) -> Vec<NodeId> {
        vec![written]
    }

    /// The written nodes whose work a planned node does.
    pub fn origins(&self, planned: NodeId) -> Vec<NodeId> {
        vec![planned]
    }

    /// What was merged with what, and why the rest was left apart.
    pub fn explain(&self, _written: &Verified) -> String {
        self.graph.to_string()
    }

    /// Follows new ops or enabled states of `changed` written nodes, which keep their kinds, bodies,
    /// conditions and graph buffers. Returns the planned nodes that changed with them. Calling it
    /// again with the old graph undoes it.
    ///
    /// # Errors
    /// The plan relied on something that no longer holds. It is unchanged.
    pub fn refresh(
        &mut self,
        written: &Verified,
        changed: &[NodeId],
    ) -> Result<Vec<NodeId>, Stale> {
        for &id in changed {
            self.graph.replace(id, Arc::clone(written.shared(id)));
        }
        Ok(changed.to_vec())
    }
}
