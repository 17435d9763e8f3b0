//! Nodes, edges and bodies.

use std::any::Any;
use std::fmt;
use std::ops::Index;
use std::panic::Location;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::chunked::Chunked;
use crate::{Bindings, Condition, Op, OpKind, Parameter};

/// A node of one graph, printed as `n3`. Ids rise in order of creation and are never reused.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct NodeId(u32);

impl NodeId {
    /// Its place in a table of [`Graph::node_slots`] entries.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

/// A body of one graph, printed as `b1`.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct BodyId(u32);

impl BodyId {
    /// The graph's top level.
    pub const ROOT: BodyId = BodyId(0);

    /// Its place in a table of [`Graph::body_slots`] entries.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for BodyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}", self.0)
    }
}

/// When an edge lets its target start. All but the first need a kernel at the source.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum EdgeKind {
    /// When the source has finished and its writes are visible.
    #[default]
    Full,
    /// When every block of the source has triggered or exited. The target, a kernel, sees the
    /// source's writes only after `griddepcontrol.wait`.
    Programmatic,
    /// As `Programmatic`, but when every block of the source has started.
    ProgrammaticAtStart,
    /// When every block of the source has started. It orders no memory.
    LaunchOrder,
}

/// An edge, seen from its target.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Edge {
    /// The source.
    pub from: NodeId,
    /// When the target may start.
    pub kind: EdgeKind,
}

impl Edge {
    /// An ordinary edge.
    pub fn full(from: NodeId) -> Self {
        Self {
            from,
            kind: EdgeKind::Full,
        }
    }
}

/// An op, and what is known of it beside its place in a graph.
#[derive(Clone, Debug)]
pub struct Node {
    /// The work.
    pub op: Op,
    /// The parts of the op that follow named parameters.
    pub bindings: Bindings,
    /// Whether it runs. A disabled node acts as an empty one.
    pub enabled: bool,
    /// What reports call it.
    pub label: Option<Arc<str>>,
    /// The line that added it.
    pub site: &'static Location<'static>,
}

impl Node {
    /// An enabled node without label or bindings, added by the caller.
    #[track_caller]
    #[inline]
    pub fn new(op: Op) -> Self {
        Self::at(op, Location::caller())
    }

    /// An enabled node without label or bindings.
    #[inline]
    pub fn at(op: Op, site: &'static Location<'static>) -> Self {
        Self {
            op,
            bindings: Bindings::new(),
            enabled: true,
            label: None,
            site,
        }
    }

    /// How errors refer to it.
    pub fn name(&self, id: Option<NodeId>) -> NodeName {
        NodeName {
            id,
            kind: self.op.kind(),
            kernel: match &self.op {
                Op::Kernel(launch) => Some(launch.kernel.name.as_str().into()),
                _ => None,
            },
            label: self.label.clone(),
            site: self.site,
        }
    }
}

/// How errors refer to a node: `kernel node n3 "step" (axpy, added at src/main.rs:10:5)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName {
    /// Its id, once it is in a graph.
    pub id: Option<NodeId>,
    /// Its kind.
    pub kind: OpKind,
    /// The kernel that it runs.
    pub kernel: Option<Arc<str>>,
    /// Its label.
    pub label: Option<Arc<str>>,
    /// The line that added it.
    pub site: &'static Location<'static>,
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} node", self.kind)?;
        if let Some(id) = self.id {
            write!(f, " {id}")?;
        }
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        match &self.kernel {
            Some(kernel) => write!(f, " ({kernel}, added at {})", self.site),
            None => write!(f, " (added at {})", self.site),
        }
    }
}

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
struct Entry {
    /// Shared, so that a graph is cheap to copy for an executable or a pass.
    node: Arc<Node>,
    body: BodyId,
    inputs: SmallVec<[Edge; 2]>,
    outputs: SmallVec<[NodeId; 4]>,
}

/// Nested bodies of nodes. The editing methods keep it well formed as a data structure, and panic
/// on an id that is not in it; whether it may run is for [`verify`](crate::verify) to say.
#[derive(Clone)]
pub struct Graph {
    entries: Chunked<Option<Entry>>,
    bodies: Vec<Option<Body>>,
    len: usize,
    /// The named parameters that it declares.
    pub parameters: Vec<Parameter>,
    /// Whatever the user wants kept alive with it.
    pub attachments: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Default for Graph {
    fn default() -> Self {
        Self {
            entries: Chunked::new(),
            bodies: vec![Some(Body::default())],
            len: 0,
            parameters: Vec::new(),
            attachments: Vec::new(),
        }
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.entry(id).node
    }
}

impl Graph {
    #[inline]
    fn find(&self, id: NodeId) -> Option<&Entry> {
        self.entries.get(id.index())?.as_ref()
    }

    #[inline]
    fn slot_mut(&mut self, id: NodeId) -> &mut Option<Entry> {
        self.entries
            .get_mut(id.index())
            .expect("an id of this graph")
    }

    #[inline]
    fn entry(&self, id: NodeId) -> &Entry {
        self.find(id).expect("a live node")
    }

    #[inline]
    fn entry_mut(&mut self, id: NodeId) -> &mut Entry {
        self.slot_mut(id).as_mut().expect("a live node")
    }

    /// The number of nodes, in all bodies.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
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
        Some(&self.find(id)?.node)
    }

    /// The node, to share with another graph.
    #[inline]
    pub fn shared(&self, id: NodeId) -> &Arc<Node> {
        &self.entry(id).node
    }

    /// The node, to change it. Its op must keep the same bodies.
    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        Arc::make_mut(&mut self.entry_mut(id).node)
    }

    /// The node as it is shared, to change or replace it. Its op must keep the same bodies.
    #[inline]
    pub fn shared_mut(&mut self, id: NodeId) -> &mut Arc<Node> {
        &mut self.entry_mut(id).node
    }

    /// Puts another node in its place and returns the old one. The op must keep the same bodies.
    pub fn replace(&mut self, id: NodeId, node: Arc<Node>) -> Arc<Node> {
        std::mem::replace(&mut self.entry_mut(id).node, node)
    }

    /// How errors refer to the node.
    pub fn name_of(&self, id: NodeId) -> NodeName {
        self[id].name(Some(id))
    }

    /// The nodes of all bodies, by rising id.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        (self.entries.iter().zip(0..))
            .filter_map(|(entry, id)| Some((NodeId(id), &*entry.as_ref()?.node)))
    }

    /// The nodes directly in a body, in the order in which they were put there.
    pub fn nodes_in(&self, body: BodyId) -> impl Iterator<Item = NodeId> {
        (self.body(body).members.iter().copied())
            .filter(move |id| self.find(*id).is_some_and(|entry| entry.body == body))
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

    /// Adds an empty body, for the next child or conditional node to own.
    pub fn add_body(&mut self) -> BodyId {
        let id = BodyId(u32::try_from(self.bodies.len()).expect("fewer than 2^32 bodies"));
        self.bodies.push(Some(Body::default()));
        id
    }

    /// Adds a node after distinct nodes of the same body. It becomes the owner of its op's bodies.
    #[inline]
    pub fn add(&mut self, body: BodyId, node: impl Into<Arc<Node>>, inputs: &[Edge]) -> NodeId {
        let id = NodeId(u32::try_from(self.entries.len()).expect("fewer than 2^32 nodes"));
        let node = node.into();
        for &owned in node.op.bodies() {
            self.body_mut(owned).owner = Some(id);
        }
        for input in inputs {
            self.entry_mut(input.from).outputs.push(id);
        }
        self.entries.push(Some(Entry {
            node,
            body,
            inputs: match *inputs {
                // The usual case, without a call to copy it.
                [only] => SmallVec::from_buf_and_len([only; 2], 1),
                _ => SmallVec::from_slice(inputs),
            },
            outputs: SmallVec::new(),
        }));
        self.len += 1;
        self.enter(body, id);
        id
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
            let node = self.slot_mut(id).take().expect("a live node").node;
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
        for id in self.nodes_in(inner).collect::<Vec<_>>() {
            self.entry_mut(id).body = outer;
            self.enter(outer, id);
        }
        let dissolved = self.bodies[inner.index()].take().expect("a live body");
        self.body_mut(outer).conditions.extend(dissolved.conditions);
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

    /// Adds an edge that is not there yet, between nodes of one body.
    pub fn add_edge(&mut self, edge: Edge, to: NodeId) {
        self.entry_mut(edge.from).outputs.push(to);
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
