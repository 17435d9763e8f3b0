//! Nodes, edges and bodies.

mod chunked;
mod edit;
mod ids;
mod packed;

use std::any::Any;
use std::ops::Index;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::{Condition, Node, NodeName, OpKind, Parameter};
use chunked::Chunked;
pub use ids::{BodyId, Edge, EdgeKind, NodeId};
pub use packed::{Pack, PackedLaunch};
use packed::{Packs, Place};

/// A set of nodes that runs as a whole. Edges never leave their body.
#[derive(Clone, Debug, Default)]
pub struct Body {
    /// The node that runs it; `None` for the top level, and until that node is added.
    pub owner: Option<NodeId>,
    /// The conditions that it declares, which it and the bodies inside it may use.
    pub conditions: Vec<Condition>,
    /// Nodes that were put here; some may since have left.
    members: Vec<NodeId>,
    len: usize,
}

#[derive(Clone, Debug)]
enum Stored {
    /// Shared, so that a graph is cheap to copy for an executable or a pass.
    Alone(Arc<Node>),
    Packed(Place),
}

#[derive(Clone, Debug)]
struct Entry {
    node: Stored,
    body: BodyId,
    inputs: SmallVec<[Edge; 2]>,
    outputs: SmallVec<[NodeId; 4]>,
}

/// Nested bodies of nodes. The editing methods keep it well formed as a data structure, and panic
/// on an id that is not in it; whether it may run is for [`verify`](crate::verify) to say.
#[derive(Clone)]
pub struct Graph {
    entries: Chunked<Option<Entry>>,
    packs: Packs,
    bodies: Vec<Option<Body>>,
    len: usize,
    /// Whether it has ever had an edge that is not full.
    starts_early: bool,
    /// Whether a node has ever been given an edge or another body after it was added.
    is_rewired: bool,
    /// The named parameters that it declares.
    pub parameters: Arc<Vec<Parameter>>,
    /// Whatever the user wants kept alive with it.
    pub attachments: Vec<Arc<dyn Any + Send + Sync>>,
}

/// Spares a small graph its first few reallocations.
const FIRST_MEMBERS: usize = 128;

impl Default for Graph {
    fn default() -> Self {
        Self {
            entries: Chunked::new(),
            packs: Packs::default(),
            bodies: vec![Some(Body {
                members: Vec::with_capacity(FIRST_MEMBERS),
                ..Body::default()
            })],
            len: 0,
            starts_early: false,
            is_rewired: false,
            parameters: Arc::default(),
            attachments: Vec::new(),
        }
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        self.shared(id)
    }
}

impl Graph {
    #[inline]
    fn find(&self, id: NodeId) -> Option<&Entry> {
        self.entries.get(id.index())?.as_ref()
    }

    #[inline(always)]
    fn slot_mut(&mut self, id: NodeId) -> &mut Option<Entry> {
        self.entries
            .get_mut(id.index())
            .expect("an id of this graph")
    }

    #[inline]
    fn entry(&self, id: NodeId) -> &Entry {
        self.find(id).expect("a live node")
    }

    #[inline(always)]
    fn entry_mut(&mut self, id: NodeId) -> &mut Entry {
        self.slot_mut(id).as_mut().expect("a live node")
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = (NodeId, &Entry)> {
        (self.entries.iter().enumerate())
            .filter_map(|(id, entry)| Some((NodeId(id as u32), entry.as_ref()?)))
    }

    #[inline]
    fn node_of<'a>(&'a self, entry: &'a Entry) -> &'a Arc<Node> {
        match &entry.node {
            Stored::Alone(node) => node,
            Stored::Packed(place) => self.packs.get(*place).node(),
        }
    }

    /// A copy that shares all it can with this graph, and with its own copies.
    pub fn snapshot(&mut self) -> Self {
        self.entries.share();
        self.packs.close();
        self.clone()
    }

    /// The number of nodes, in all bodies.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether a node has ever been removed.
    #[inline]
    pub fn has_lost_nodes(&self) -> bool {
        self.len < self.entries.len()
    }

    /// The size of a table that every node id indexes.
    pub fn node_slots(&self) -> usize {
        self.entries.len()
    }

    /// The size of a table that every body id indexes.
    pub fn body_slots(&self) -> usize {
        self.bodies.len()
    }

    /// The node, unless it has been removed.
    #[inline]
    pub fn get(&self, id: NodeId) -> Option<&Node> {
        Some(self.node_of(self.find(id)?))
    }

    /// The node's kind, unless it has been removed.
    #[inline]
    pub fn kind(&self, id: NodeId) -> Option<OpKind> {
        Some(match &self.find(id)?.node {
            Stored::Alone(node) => node.op.kind(),
            Stored::Packed(_) => OpKind::Kernel,
        })
    }

    /// The node as a launch in a pack, if it is one.
    #[inline]
    pub fn packed(&self, id: NodeId) -> Option<PackedLaunch<'_>> {
        match self.entry(id).node {
            Stored::Alone(_) => None,
            Stored::Packed(place) => Some(self.packs.get(place)),
        }
    }

    /// The node, to share with another graph.
    #[inline]
    pub fn shared(&self, id: NodeId) -> &Arc<Node> {
        self.node_of(self.entry(id))
    }

    /// The node, to change it. Its op must keep the same bodies.
    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        Arc::make_mut(self.shared_mut(id))
    }

    /// The node as it is shared, to change or replace it. Its op must keep the same bodies.
    #[inline]
    pub fn shared_mut(&mut self, id: NodeId) -> &mut Arc<Node> {
        if let Stored::Packed(place) = self.entry(id).node {
            self.unpack(place);
        }
        match &mut self.entry_mut(id).node {
            Stored::Alone(node) => node,
            Stored::Packed(_) => unreachable!("just unpacked"),
        }
    }

    /// The whole pack goes, since it would keep what a changed launch no longer uses.
    fn unpack(&mut self, place: Place) {
        for launch in self.packs.take(place).launches() {
            self.entry_mut(launch.id()).node = Stored::Alone(Arc::clone(launch.node()));
        }
    }

    /// Gives the node a label.
    pub fn set_label(&mut self, id: NodeId, label: Arc<str>) {
        if let Stored::Packed(place) = self.entry(id).node
            && let Some(own) = self.packs.label_mut(place)
        {
            *own = Some(label);
        } else {
            self.node_mut(id).label = Some(label);
        }
    }

    /// Puts another node in its place and returns the old one. The op must keep the same bodies.
    pub fn replace(&mut self, id: NodeId, node: Arc<Node>) -> Arc<Node> {
        std::mem::replace(self.shared_mut(id), node)
    }

    /// How errors refer to the node.
    pub fn name_of(&self, id: NodeId) -> NodeName {
        self[id].name(Some(id))
    }

    /// The nodes of all bodies, by rising id.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        (self.entries()).map(|(id, entry)| (id, &**self.node_of(entry)))
    }

    /// Its packs of plain launches.
    pub fn packs(&self) -> impl Iterator<Item = &Pack> {
        self.packs.iter()
    }

    /// The nodes that are in no pack, by rising id.
    pub fn lone_nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        let lone = self.len - self.packs().map(Pack::len).sum::<usize>();
        let nodes = self.entries().filter_map(|(id, entry)| match &entry.node {
            Stored::Alone(node) => Some((id, &**node)),
            Stored::Packed(_) => None,
        });
        nodes.take(lone)
    }

    /// The edges that let their target start early, each with its target.
    pub fn early_edges(&self) -> impl Iterator<Item = (Edge, NodeId)> {
        let searched = if self.starts_early { self.len } else { 0 };
        (self.entries().take(searched))
            .flat_map(|(id, entry)| entry.inputs.iter().map(move |&edge| (edge, id)))
            .filter(|(edge, _)| edge.kind != EdgeKind::Full)
    }

    /// The nodes directly in a body, in the order in which they were put there.
    pub fn nodes_in(&self, body: BodyId) -> impl Iterator<Item = NodeId> {
        (self.body(body).members.iter().copied())
            .filter(move |id| self.find(*id).is_some_and(|entry| entry.body == body))
    }

    /// The nodes of a body, if the order in which they were put there is sure to be topological.
    pub(crate) fn nodes_as_added(&self, body: BodyId) -> Option<&[NodeId]> {
        let Body { members, len, .. } = self.body(body);
        (!self.is_rewired && members.len() == *len).then_some(members)
    }

    /// The number of nodes directly in a body.
    pub fn len_of(&self, body: BodyId) -> usize {
        self.body(body).len
    }

    /// The body that directly holds the node.
    #[inline]
    pub fn body_of(&self, id: NodeId) -> BodyId {
        self.entry(id).body
    }

    /// The edges into the node, in the order in which they were added.
    #[inline]
    pub fn inputs(&self, id: NodeId) -> &[Edge] {
        &self.entry(id).inputs
    }

    /// The targets of the edges out of the node.
    #[inline]
    pub fn outputs(&self, id: NodeId) -> &[NodeId] {
        &self.entry(id).outputs
    }

    /// Whether the body still exists.
    #[inline]
    pub fn has_body(&self, body: BodyId) -> bool {
        matches!(self.bodies.get(body.index()), Some(Some(_)))
    }

    /// The body.
    #[inline]
    pub fn body(&self, body: BodyId) -> &Body {
        self.bodies[body.index()].as_ref().expect("a live body")
    }

    /// The body, to change it.
    #[inline]
    pub fn body_mut(&mut self, body: BodyId) -> &mut Body {
        self.bodies[body.index()].as_mut().expect("a live body")
    }

    /// All bodies, the top level first.
    pub fn bodies(&self) -> impl Iterator<Item = BodyId> {
        (self.bodies.iter().zip(0..)).filter_map(|(body, id)| body.as_ref().map(|_| BodyId(id)))
    }

    /// The nodes whose bodies enclose `body`, from the inside out.
    pub fn owners(&self, body: BodyId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.body(body).owner, |&owner| {
            self.body(self.body_of(owner)).owner
        })
    }

    /// The node of `body` that is `id` or has it somewhere inside.
    pub fn lift(&self, id: NodeId, body: BodyId) -> Option<NodeId> {
        (std::iter::once(id).chain(self.owners(self.body_of(id))))
            .find(|&candidate| self.body_of(candidate) == body)
    }

    /// The kind of the edge between two nodes, if there is one.
    #[inline]
    pub fn edge(&self, from: NodeId, to: NodeId) -> Option<EdgeKind> {
        let inputs = self.inputs(to);
        // A miss is decided by the shorter list, which keeps building a wide join linear.
        if inputs.len() > 1 {
            let outputs = self.outputs(from);
            if outputs.len() < inputs.len() && !outputs.contains(&to) {
                return None;
            }
        }
        (inputs.iter().find(|edge| edge.from == from)).map(|edge| edge.kind)
    }
}
