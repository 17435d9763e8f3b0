//! Adding and removing nodes, bodies and edges.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::{Body, BodyId, Edge, EdgeKind, Entry, Graph, NodeId, Stored};
use crate::{Node, PlainLaunch};

impl Graph {
    /// Adds an empty body, for the next child or conditional node to own.
    pub fn add_body(&mut self) -> BodyId {
        let id = BodyId(u32::try_from(self.bodies.len()).expect("fewer than 2^32 bodies"));
        self.bodies.push(Some(Body::default()));
        id
    }

    /// Adds a node after distinct nodes of the same body. It becomes the owner of its op's bodies.
    #[inline]
    pub fn add(&mut self, body: BodyId, node: impl Into<Arc<Node>>, inputs: &[Edge]) -> NodeId {
        let node = node.into();
        let id = self.next_id();
        for &owned in node.op.bodies() {
            self.body_mut(owned).owner = Some(id);
        }
        self.add_entry(id, body, || Stored::Alone(node), inputs)
    }

    /// As [`add`](Self::add) at the top level, for a launch that [may be packed](crate::verify::packable).
    #[inline(always)]
    pub fn add_packed(&mut self, launch: &PlainLaunch<'_>, inputs: &[Edge]) -> NodeId {
        let id = self.next_id();
        let place = self.packs.push(id, launch);
        self.add_entry(id, BodyId::ROOT, move || Stored::Packed(place), inputs)
    }

    #[inline]
    fn next_id(&self) -> NodeId {
        NodeId::from_index(self.entries.len())
    }

    #[inline(always)]
    fn add_entry(
        &mut self,
        id: NodeId,
        body: BodyId,
        node: impl FnOnce() -> Stored,
        inputs: &[Edge],
    ) -> NodeId {
        for &input in inputs {
            self.leave(input, id);
        }
        let entry = self.entries.push_with(move || {
            Some(Entry {
                node: node(),
                body,
                inputs: SmallVec::new(),
                outputs: SmallVec::new(),
            })
        });
        let entry = entry.as_mut().expect("just added");
        match *inputs {
            // The usual case, without a call to copy it.
            [only] => entry.inputs.push(only),
            _ => entry.inputs.extend_from_slice(inputs),
        }
        self.len += 1;
        self.enter(body, id);
        id
    }

    /// Notes an edge at its source.
    #[inline(always)]
    fn leave(&mut self, edge: Edge, to: NodeId) {
        self.starts_early |= edge.kind != EdgeKind::Full;
        self.entry_mut(edge.from).outputs.push(to);
    }

    #[inline]
    fn enter(&mut self, body: BodyId, id: NodeId) {
        let body = self.body_mut(body);
        body.members.push(id);
        body.len += 1;
    }

    /// Removes a node with its edges and everything inside it, and returns all nodes removed.
    pub fn remove(&mut self, id: NodeId) -> Vec<(NodeId, Arc<Node>)> {
        self.set_inputs(id, &[]);
        for to in std::mem::take(&mut self.entry_mut(id).outputs) {
            self.entry_mut(to).inputs.retain(|edge| edge.from != id);
        }
        self.body_mut(self.body_of(id)).len -= 1;
        self.take_with_contents(vec![id])
    }

    /// Removes every node of a body, and returns all nodes removed.
    pub fn clear(&mut self, body: BodyId) -> Vec<(NodeId, Arc<Node>)> {
        let members = self.nodes_in(body).collect();
        let cleared = self.body_mut(body);
        cleared.members = Vec::new();
        cleared.len = 0;
        self.take_with_contents(members)
    }

    /// Deletes a body that its owner no longer has, and returns all nodes removed.
    pub fn remove_body(&mut self, body: BodyId) -> Vec<(NodeId, Arc<Node>)> {
        let removed = self.clear(body);
        self.bodies[body.index()] = None;
        removed
    }

    fn take_with_contents(&mut self, mut pending: Vec<NodeId>) -> Vec<(NodeId, Arc<Node>)> {
        let mut removed = Vec::new();
        while let Some(id) = pending.pop() {
            let node = Arc::clone(self.shared_mut(id));
            *self.slot_mut(id) = None;
            for &body in node.op.bodies() {
                pending.extend(self.nodes_in(body));
                self.bodies[body.index()] = None;
            }
            removed.push((id, node));
        }
        self.len -= removed.len();
        removed
    }

    /// Moves the nodes and conditions of `inner` into `outer` and deletes it. The caller gives its
    /// owner an op without it.
    pub fn dissolve(&mut self, inner: BodyId, outer: BodyId) {
        self.is_rewired = true;
        for id in self.nodes_in(inner).collect::<Vec<_>>() {
            self.entry_mut(id).body = outer;
            self.enter(outer, id);
        }
        let dissolved = self.bodies[inner.index()].take().expect("a live body");
        self.body_mut(outer).conditions.extend(dissolved.conditions);
    }

    /// Adds an edge that is not there yet, between nodes of one body.
    pub fn add_edge(&mut self, edge: Edge, to: NodeId) {
        self.is_rewired = true;
        self.leave(edge, to);
        self.entry_mut(to).inputs.push(edge);
    }

    /// Removes many edges, each from a node to a node, visiting each node's lists once.
    pub fn remove_edges(&mut self, edges: &FxHashSet<(NodeId, NodeId)>) {
        let (sources, targets): (FxHashSet<_>, FxHashSet<_>) = edges.iter().copied().unzip();
        for from in sources {
            (self.entry_mut(from).outputs).retain(|to| !edges.contains(&(from, *to)));
        }
        for to in targets {
            (self.entry_mut(to).inputs).retain(|edge| !edges.contains(&(edge.from, to)));
        }
    }

    /// Replaces the edges into a node.
    pub fn set_inputs(&mut self, id: NodeId, inputs: &[Edge]) {
        for old in std::mem::take(&mut self.entry_mut(id).inputs) {
            self.entry_mut(old.from).outputs.retain(|to| *to != id);
        }
        for &edge in inputs {
            self.add_edge(edge, id);
        }
    }
}
