//! A handle to one node.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use cuweft_ir::{self as ir, NodeId, NodeName, OpKind};
use parking_lot::MutexGuard;

use super::{Graph, Shared, State};
use crate::NodeParams;
use crate::error::{Error, Result};

/// A node of a graph, which it keeps alive. [`Ops`](crate::Ops) adds work after it.
///
/// It is invalid once the node has been removed, and from the start if the call that returned it
/// added no node. Handles compare by the node that they stand for.
#[derive(Clone)]
pub struct Node(Option<(Arc<Shared>, NodeId)>);

/// A node that does not keep its graph alive, for what the graph itself may hold.
pub(crate) struct WeakNode(Weak<Shared>, NodeId);

impl WeakNode {
    pub(crate) fn upgrade(&self) -> Node {
        Node(self.0.upgrade().map(|shared| (shared, self.1)))
    }
}

impl Graph {
    #[inline]
    pub(crate) fn node(&self, id: NodeId) -> Node {
        Node(Some((Arc::clone(&self.shared), id)))
    }

    pub(crate) fn check_same(&self, other: &Graph) -> Result<()> {
        if self != other {
            return Err(Error::WrongNode(format!(
                "{other:?} is not {self:?}: edges stay within one graph and body"
            )));
        }
        Ok(())
    }

    /// The ids of nodes that are directly in this graph or body.
    pub(crate) fn ids_of(
        &self,
        nodes: impl IntoIterator<Item = impl Borrow<Node>>,
    ) -> Result<Vec<NodeId>> {
        let id_of = |node: &Node| {
            let (graph, id) = node.locate()?;
            if graph != *self {
                let (name, here) = (node.describe()?, self.name());
                let there = if graph.id() == self.id() {
                    "another body of it".to_owned()
                } else {
                    format!("graph {:?}", graph.name())
                };
                return Err(Error::WrongNode(format!(
                    "{name} is not in graph {here:?} but in {there}"
                )));
            }
            Ok(id)
        };
        nodes.into_iter().map(|node| id_of(node.borrow())).collect()
    }
}

impl Node {
    pub(crate) fn none() -> Self {
        Self(None)
    }

    pub(crate) fn downgrade(&self) -> Option<WeakNode> {
        (self.0.as_ref()).map(|(shared, id)| WeakNode(Arc::downgrade(shared), *id))
    }

    pub(super) fn removed(&self) -> Error {
        Error::WrongNode(match &self.0 {
            Some((shared, id)) => {
                format!("node {id} of graph {:?} has been removed", shared.name())
            }
            None => {
                "the call that returned this node added none: its work ran at once, or was empty"
                    .to_owned()
            }
        })
    }

    pub(super) fn lock(&self) -> Result<(MutexGuard<'_, State>, NodeId)> {
        let (shared, id) = self.0.as_ref().ok_or_else(|| self.removed())?;
        let state = shared.state.lock();
        state.ir.kind(*id).ok_or_else(|| self.removed())?;
        Ok((state, *id))
    }

    fn read<R>(&self, read: impl FnOnce(&ir::Node) -> R) -> Result<R> {
        self.lock().map(|(state, id)| read(&state.ir[id]))
    }

    fn body_view(&self, body: ir::BodyId) -> Graph {
        let (shared, _) = self.0.as_ref().expect("a node that was just read");
        Graph {
            shared: Arc::clone(shared),
            body,
        }
    }

    /// The graph or body that holds it, and its id.
    pub(crate) fn locate(&self) -> Result<(Graph, NodeId)> {
        let (state, id) = self.lock()?;
        Ok((self.body_view(state.ir.body_of(id)), id))
    }

    /// Whether it stands for a node that is in a graph.
    pub fn is_valid(&self) -> bool {
        self.lock().is_ok()
    }

    /// Its number within its graph, as errors and pictures show it; `None` if no node was added.
    /// With the [graph's id](Graph::id), it is unique in the process.
    pub fn id(&self) -> Option<NodeId> {
        self.0.as_ref().map(|(_, id)| *id)
    }

    /// The graph or body that holds it.
    pub fn graph(&self) -> Result<Graph> {
        Ok(self.locate()?.0)
    }

    /// Its kind.
    pub fn kind(&self) -> Result<OpKind> {
        self.read(|node| node.op.kind())
    }

    /// How errors refer to it: its kind, label and the line that added it.
    pub fn describe(&self) -> Result<NodeName> {
        self.read(|node| node.name(self.id()))
    }

    /// Gives it a label for errors, pictures and reports. An invalid node ignores it.
    pub fn label(self, label: &str) -> Self {
        if let Ok((mut state, id)) = self.lock() {
            state.ir.set_label(id, label.into());
        }
        self
    }

    /// Its work.
    pub fn params(&self) -> Result<NodeParams> {
        self.read(|node| NodeParams::of(node, |body| self.body_view(body)))
    }

    /// The bodies of a child or conditional node, which can be edited like any graph.
    pub fn bodies(&self) -> Result<Vec<Graph>> {
        self.read(|node| {
            node.op
                .bodies()
                .iter()
                .map(|&body| self.body_view(body))
                .collect()
        })
    }

    /// Removes it with its edges and bodies; its neighbours are not joined. Returns whether it was
    /// there.
    pub fn remove(&self) -> bool {
        let removed = self.lock().map(|(mut state, id)| state.remove(id));
        removed.is_ok()
    }

    fn identity(&self) -> Option<(u64, NodeId)> {
        self.0.as_ref().map(|(shared, id)| (shared.id, *id))
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Node {}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Ok(name) => write!(f, "Node({name})"),
            Err(_) => f.write_str("Node(invalid)"),
        }
    }
}
