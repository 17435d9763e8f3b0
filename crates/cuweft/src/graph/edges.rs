//! Listing and editing edges. Each edit applies whole or not at all.

use std::borrow::Borrow;

use cuweft_ir::verify::{self, Problem};
use cuweft_ir::{self as ir, EdgeKind, NodeId, NodeName};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Graph, Node};
use crate::error::{Error, Result};

/// An edge. A pair of nodes converts into an ordinary one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    /// The node that comes first.
    pub from: Node,
    /// The node that follows it.
    pub to: Node,
    /// When `to` may start.
    pub kind: EdgeKind,
}

impl From<(&Node, &Node)> for Edge {
    fn from((from, to): (&Node, &Node)) -> Self {
        Self {
            from: from.clone(),
            to: to.clone(),
            kind: EdgeKind::Full,
        }
    }
}

type Link = (NodeId, NodeId, EdgeKind);

/// Which of a node's edges.
#[derive(Clone, Copy)]
enum Side {
    Before,
    After,
}

impl Side {
    fn link(self, node: NodeId, other: NodeId) -> Link {
        match self {
            Side::Before => (other, node, EdgeKind::Full),
            Side::After => (node, other, EdgeKind::Full),
        }
    }

    fn neighbours(self, graph: &ir::Graph, node: NodeId) -> Vec<NodeId> {
        match self {
            Side::Before => graph.inputs(node).iter().map(|edge| edge.from).collect(),
            Side::After => graph.outputs(node).to_vec(),
        }
    }
}

impl Graph {
    /// The edges directly in it, by their targets.
    pub fn edges(&self) -> Result<Vec<Edge>> {
        let graph = &self.lock()?.ir;
        let into = |to| {
            graph.inputs(to).iter().map(move |edge| Edge {
                from: self.node(edge.from),
                to: self.node(to),
                kind: edge.kind,
            })
        };
        Ok(graph.nodes_in(self.body).flat_map(into).collect())
    }

    /// The nodes that follow no other.
    pub fn roots(&self) -> Result<Vec<Node>> {
        let graph = &self.lock()?.ir;
        let roots = graph
            .nodes_in(self.body)
            .filter(|&id| graph.inputs(id).is_empty());
        Ok(roots.map(|id| self.node(id)).collect())
    }

    /// Adds edges; one that is already there takes the given kind. A cycle is found when the graph
    /// is instantiated.
    ///
    /// # Safety
    /// The target of each edge that is not [`Full`](EdgeKind::Full) may run while its source does, and
    /// the promise made for its kernel covers that.
    pub unsafe fn add_edges_of_any_kind(
        &self,
        edges: impl IntoIterator<Item = Edge>,
    ) -> Result<()> {
        let links = self.links(edges)?;
        self.edit_edges(|_| Vec::new(), &links)
    }

    /// Adds ordinary edges, each from the first node of a pair to the second. A cycle is found when
    /// the graph is instantiated.
    pub fn add_edges<'a>(
        &self,
        edges: impl IntoIterator<Item = (&'a Node, &'a Node)>,
    ) -> Result<()> {
        let links = self.links(edges)?;
        self.edit_edges(|_| Vec::new(), &links)
    }

    /// Removes the edges between these nodes, of whatever kind. One that is not there is passed over.
    pub fn remove_edges(&self, edges: impl IntoIterator<Item = impl Into<Edge>>) -> Result<()> {
        let links = self.links(edges)?;
        self.edit_edges(|_| links, &[])
    }

    fn links(&self, edges: impl IntoIterator<Item = impl Into<Edge>>) -> Result<Vec<Link>> {
        let link =
            |Edge { from, to, kind }| self.ids_of([from, to]).map(|ids| (ids[0], ids[1], kind));
        edges.into_iter().map(|edge| link(edge.into())).collect()
    }

    fn edit_edges(&self, remove: impl FnOnce(&ir::Graph) -> Vec<Link>, add: &[Link]) -> Result<()> {
        let graph = &mut self.lock()?.ir;
        for &(from, to, kind) in add {
            // Another thread may have removed a node since its id was taken.
            let (Some(source), Some(target)) = (graph.get(from), graph.get(to)) else {
                return Err(Error::WrongNode(format!(
                    "node {from} or {to} has been removed"
                )));
            };
            let checked = match from == to {
                true => Err(Problem::Cycle {
                    through: Vec::new(),
                }),
                false => verify::edge(source.op.kind(), kind, target.op.kind()),
            };
            checked.map_err(|problem| problem.at(graph.name_of(to)))?;
        }
        let gone = remove(graph)
            .into_iter()
            .filter(|&(from, to, _)| graph.get(from).and(graph.get(to)).is_some());
        let mut gone: FxHashSet<_> = gone.map(|(from, to, _)| (from, to)).collect();
        let mut new = FxHashMap::default();
        for &(from, to, kind) in add {
            match graph.edge(from, to) {
                Some(present) if present == kind => drop(gone.remove(&(from, to))),
                present => {
                    gone.extend(present.map(|_| (from, to)));
                    new.insert((from, to), kind);
                }
            }
        }
        graph.remove_edges(&gone);
        for &(from, to, _) in add {
            if let Some(kind) = new.remove(&(from, to)) {
                graph.add_edge(ir::Edge { from, kind }, to);
            }
        }
        Ok(())
    }

    /// The first of `nodes` that neither is in `ends` nor leads to one of them.
    pub(crate) fn first_not_leading_to(
        &self,
        nodes: &[NodeId],
        ends: &[NodeId],
    ) -> Option<NodeName> {
        let graph = &self.shared.state.lock().ir;
        let mut reached: FxHashSet<_> = ends.iter().copied().collect();
        let mut open = nodes
            .iter()
            .filter(|id| !reached.contains(id) && graph.get(**id).is_some())
            .copied()
            .collect::<Vec<_>>();
        let mut pending: Vec<_> = ends
            .iter()
            .copied()
            .filter(|&id| !open.is_empty() && graph.get(id).is_some())
            .collect();
        while let Some(id) = pending.pop() {
            pending.extend(
                graph
                    .inputs(id)
                    .iter()
                    .map(|edge| edge.from)
                    .filter(|&from| reached.insert(from)),
            );
        }
        open.retain(|id| !reached.contains(id));
        open.first().map(|&id| graph.name_of(id))
    }
}

impl Node {
    /// The nodes that it directly follows.
    pub fn predecessors(&self) -> Result<Vec<Node>> {
        self.neighbours(Side::Before)
    }

    /// The nodes that directly follow it.
    pub fn successors(&self) -> Result<Vec<Node>> {
        self.neighbours(Side::After)
    }

    /// Makes it follow exactly these nodes.
    pub fn set_predecessors(
        &self,
        nodes: impl IntoIterator<Item = impl Borrow<Node>>,
    ) -> Result<()> {
        self.set_neighbours(Side::Before, nodes)
    }

    /// Makes exactly these nodes follow it.
    pub fn set_successors(&self, nodes: impl IntoIterator<Item = impl Borrow<Node>>) -> Result<()> {
        self.set_neighbours(Side::After, nodes)
    }

    fn neighbours(&self, side: Side) -> Result<Vec<Node>> {
        let graph = self.graph()?;
        let (state, id) = self.lock()?;
        Ok(side
            .neighbours(&state.ir, id)
            .into_iter()
            .map(|id| graph.node(id))
            .collect())
    }

    fn set_neighbours(
        &self,
        side: Side,
        nodes: impl IntoIterator<Item = impl Borrow<Node>>,
    ) -> Result<()> {
        let (graph, id) = self.locate()?;
        let links = |others: Vec<NodeId>| {
            others
                .into_iter()
                .map(|other| side.link(id, other))
                .collect::<Vec<_>>()
        };
        let present = |graph: &ir::Graph| {
            graph
                .get(id)
                .map_or_else(Vec::new, |_| links(side.neighbours(graph, id)))
        };
        graph.edit_edges(present, &links(graph.ids_of(nodes)?))
    }
}
