//! An executable's own copy of the graph as written, with its parameters' values.

use std::sync::OnceLock;

use cuweft_ir::update::Pairing;
use cuweft_ir::{self as ir, BodyId, Identity, NodeId, Op, Parameter};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result};
use crate::{Graph, Node, ordering};

/// By rising id.
type Followers = smallvec::SmallVec<[NodeId; 4]>;

/// How the nodes of a graph are found in a program.
struct Source {
    graph: u64,
    /// `None` where the ids are the same.
    ids: Option<FxHashMap<NodeId, NodeId>>,
}

impl Source {
    fn find(&self, graph: u64, id: NodeId) -> Option<NodeId> {
        let found = self
            .ids
            .as_ref()
            .map_or(Some(id), |ids| ids.get(&id).copied());
        found.filter(|_| graph == self.graph)
    }
}

pub(super) struct Program {
    pub(super) graph: ir::Graph,
    pub(super) name: String,
    pub(super) values: ir::Values,
    /// The graph buffers that outlive a launch.
    pub(super) outputs: FxHashSet<ir::Buffer>,
    /// By a parameter's id, the nodes that follow or once followed it.
    followers: FxHashMap<u64, Followers>,
    /// The ids of the parameters that the graph declares, once one without followers is asked for.
    declared: OnceLock<FxHashSet<u64>>,
    origin: Source,
    /// The latest graph applied in place, and the graph buffers here that stand for its own.
    twin: Option<(Source, FxHashMap<ir::Buffer, ir::Buffer>)>,
}

impl Program {
    pub(super) fn of(source: &Graph) -> Result<Self> {
        let mut graph = source.to_ir()?;
        let ids = (source.body() != BodyId::ROOT).then(|| {
            let whole = std::mem::take(&mut graph);
            graph.embed(BodyId::ROOT, &whole, source.body(), Identity::Kept)
        });
        Ok(Self {
            outputs: outputs(&graph),
            followers: followers(&graph),
            declared: OnceLock::new(),
            graph,
            name: source.name().to_owned(),
            values: ir::Values::default(),
            origin: Source {
                graph: source.id(),
                ids,
            },
            twin: None,
        })
    }

    /// The node here that a handle stands for.
    pub(super) fn find(&self, node: &Node) -> Result<NodeId> {
        let (graph, id) = node.locate()?;
        let sources = self.twin.iter().map(|(twin, _)| twin).chain([&self.origin]);
        let found = sources
            .filter_map(|source| source.find(graph.id(), id))
            .find(|&id| self.graph.get(id).is_some());
        found.ok_or_else(|| match node.describe() {
            Ok(name) => Error::WrongNode(format!(
                "{name} of graph {:?} is not in this executable of {:?}",
                graph.name(),
                self.name
            )),
            Err(removed) => removed,
        })
    }

    /// The graph buffer here that the user's stands for.
    pub(super) fn own_buffer<'a>(&'a self, buffer: &'a ir::Buffer) -> &'a ir::Buffer {
        self.twin
            .as_ref()
            .and_then(|(_, buffers)| buffers.get(buffer))
            .unwrap_or(buffer)
    }

    /// `None` for a parameter that it does not know.
    fn known_followers(&self, parameter: &Parameter) -> Option<&[NodeId]> {
        let declared = || self.graph.parameters.iter().map(Parameter::id).collect();
        match self.followers.get(&parameter.id()) {
            Some(followers) => Some(followers),
            None => (self
                .declared
                .get_or_init(declared)
                .contains(&parameter.id()))
            .then_some(&[]),
        }
    }

    pub(super) fn followers(&self, parameter: &Parameter) -> Result<&[NodeId]> {
        self.known_followers(parameter)
            .ok_or_else(|| Error::Parameter {
                name: parameter.name.clone(),
                why: format!("graph {:?} neither declares nor uses it", self.name),
            })
    }

    pub(super) fn note_follower(&mut self, id: NodeId) {
        note_bindings(&mut self.followers, id, &self.graph[id]);
    }

    /// Whether the same graph buffers outlive a launch here as in `newer`.
    pub(super) fn has_outputs_of(&self, newer: &Program, pairing: &Pairing) -> bool {
        let own: FxHashMap<_, _> = pairing
            .buffers
            .iter()
            .map(|(new, old)| (new, old))
            .collect();
        let mut wanted = newer
            .outputs
            .iter()
            .map(|new| own.get(new).copied().unwrap_or(new));
        newer.outputs.len() == self.outputs.len()
            && wanted.all(|buffer| self.outputs.contains(buffer))
    }

    /// Takes over the values that `older` has for the parameters that this knows.
    pub(super) fn inherit_values(&mut self, older: &Program) -> Result<()> {
        let mut values = older.values.clone();
        values.retain(|parameter| self.known_followers(parameter).is_some());
        self.values = values;
        for id in (self.values.changed())
            .flat_map(|parameter| self.known_followers(parameter).unwrap_or_default())
            .copied()
            .collect::<FxHashSet<_>>()
        {
            let node = self.graph.node_mut(id);
            let bound = node
                .bind(&self.values)
                .and_then(|()| crate::work::check(&node.op));
            bound.map_err(|problem| problem.at(self.graph.name_of(id)))?;
        }
        Ok(())
    }

    /// Disables the nodes whose counterparts in `older` are disabled: those of `pairing`, else the
    /// same nodes of the same graph, else those with the same kind and label.
    pub(super) fn inherit_disabled(&mut self, older: &Program, pairing: Option<&Pairing>) {
        let is_off = |id| older.graph.get(id).is_some_and(|node| !node.enabled);
        let same_graph = self.origin.graph == older.origin.graph
            && self.origin.ids.is_none()
            && older.origin.ids.is_none();
        let off: Vec<NodeId> = match pairing {
            _ if same_graph && older.twin.is_none() => self
                .graph
                .nodes()
                .map(|(id, _)| id)
                .filter(|&id| is_off(id))
                .collect(),
            Some(pairing) => pairing
                .nodes
                .iter()
                .filter(|pair| is_off(pair.old))
                .map(|pair| pair.new)
                .collect(),
            None => {
                let key = |node: &ir::Node| Some((node.op.kind(), node.label.clone()?));
                let keys = |enabled| {
                    older
                        .graph
                        .nodes()
                        .filter(move |(_, node)| node.enabled == enabled)
                        .filter_map(|(_, node)| key(node))
                };
                let (off, on): (FxHashSet<_>, FxHashSet<_>) =
                    (keys(false).collect(), keys(true).collect());
                let twin = older.twin.as_ref().map(|(twin, _)| twin);
                let was_off = |id, node| match twin
                    .into_iter()
                    .chain([&older.origin])
                    .find_map(|source| source.find(self.origin.graph, id))
                {
                    Some(old) if self.origin.ids.is_none() => is_off(old),
                    _ => key(node).is_some_and(|key| off.contains(&key) && !on.contains(&key)),
                };
                self.graph
                    .nodes()
                    .filter(|&(id, node)| was_off(id, node))
                    .map(|(id, _)| id)
                    .collect()
            }
        };
        off.into_iter()
            .for_each(|id| self.graph.node_mut(id).enabled = false);
    }

    /// Takes from `newer`, whose nodes have been applied in place, all else that it brings. What it
    /// replaces is left in `newer`.
    pub(super) fn become_twin_of(&mut self, newer: &mut Program, pairing: &Pairing) {
        let old_of: FxHashMap<_, _> = pairing
            .nodes
            .iter()
            .map(|pair| (pair.new, pair.old))
            .collect();
        let ids = match &newer.origin.ids {
            Some(ids) => ids
                .iter()
                .map(|(&theirs, new)| (theirs, old_of[new]))
                .collect(),
            None => old_of.clone(),
        };
        let source = Source {
            graph: newer.origin.graph,
            ids: Some(ids),
        };
        self.twin = Some((source, pairing.buffers.iter().cloned().collect()));
        let followers = newer.followers.drain().map(|(parameter, mut ids)| {
            ids.iter_mut().for_each(|id| *id = old_of[id]);
            ids.sort_unstable();
            (parameter, ids)
        });
        self.followers = followers.collect();
        self.declared.take();
        std::mem::swap(&mut self.values, &mut newer.values);
        std::mem::swap(&mut self.graph.parameters, &mut newer.graph.parameters);
        std::mem::swap(&mut self.graph.attachments, &mut newer.graph.attachments);
    }
}

fn followers(graph: &ir::Graph) -> FxHashMap<u64, Followers> {
    let mut followers = FxHashMap::default();
    followers.reserve(graph.parameters.len());
    for launch in graph.packs().flat_map(ir::Pack::launches) {
        (launch.parameters())
            .for_each(|(_, parameter)| note(&mut followers, parameter, launch.id()));
    }
    for (id, node) in graph.lone_nodes() {
        note_bindings(&mut followers, id, node);
    }
    followers
}

fn note_bindings(followers: &mut FxHashMap<u64, Followers>, id: NodeId, node: &ir::Node) {
    for binding in &node.bindings {
        binding.for_each_parameter(|parameter| note(followers, parameter, id));
    }
}

#[inline]
fn note(followers: &mut FxHashMap<u64, Followers>, parameter: &Parameter, id: NodeId) {
    let known = followers.entry(parameter.id()).or_default();
    if known.last().is_none_or(|&last| last < id) {
        known.push(id);
    } else if let Err(place) = known.binary_search(&id) {
        known.insert(place, id);
    }
}

/// The graph buffers that no node frees and that the user can still ask for.
fn outputs(graph: &ir::Graph) -> FxHashSet<ir::Buffer> {
    let always_runs =
        |id| (graph.owners(graph.body_of(id))).all(|owner| matches!(graph[owner].op, Op::Child(_)));
    let mut outputs = FxHashSet::default();
    let mut freed = Vec::new();
    for (id, node) in graph.lone_nodes() {
        match &node.op {
            Op::Alloc(buffer)
                if buffer.bytes > 0 && ordering::usage(buffer).has_handle() && always_runs(id) =>
            {
                outputs.insert(buffer.clone());
            }
            Op::Free(buffer) => freed.push(buffer),
            _ => {}
        }
    }
    for buffer in freed {
        outputs.remove(buffer);
    }
    outputs
}
