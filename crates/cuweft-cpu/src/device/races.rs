//! Races between the nodes of a running graph: the bytes that each node touched are compared with
//! those of every earlier node that no path leads from.

use std::hash::BuildHasher;

use cuweft_backend::{Error, Result};
use cuweft_ir::verify::Verified;
use cuweft_ir::{BodyId, EdgeKind, NodeId};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::Use;
use crate::check::{Actor, Trace};
use crate::run::Locator;

/// What one run of a node did.
#[derive(Default)]
pub(super) struct Record {
    pub(super) trace: Trace,
    /// Present for a kernel.
    pub(super) locator: Option<Locator>,
}

/// The records of a node, or of the nodes inside it. A loop leaves each distinct one once.
#[derive(Default)]
pub(super) struct Records {
    list: Vec<(NodeId, Record)>,
    seen: FxHashSet<u64>,
}

impl Records {
    pub(super) fn add(&mut self, id: NodeId, record: Record) {
        if self
            .seen
            .insert(FxBuildHasher.hash_one((id, &record.trace)))
        {
            self.list.push((id, record));
        }
    }
}

/// The nodes that have run in one pass through a body.
pub(super) struct History<'a> {
    graph: &'a Verified,
    /// Whether each node, by position, is ordered with all the others.
    is_waist: Vec<bool>,
    /// The records since the last such node, each under the node of this body that it belongs to.
    records: Vec<(NodeId, NodeId, Record)>,
    by_storage: FxHashMap<u64, Vec<usize>>,
}

/// The sources of a node's edges that order memory.
fn sources(graph: &Verified, id: NodeId) -> impl Iterator<Item = NodeId> {
    let edges = graph
        .inputs(id)
        .iter()
        .filter(|edge| edge.kind != EdgeKind::LaunchOrder);
    edges.map(|edge| edge.from)
}

/// A node is ordered with all others if no earlier node's first successor lies beyond it, and no
/// later node's last predecessor before it.
fn waists(graph: &Verified, body: BodyId) -> Vec<bool> {
    let (order, nodes) = (graph.order(), graph.order().nodes_in(body));
    let mut first_successor = vec![usize::MAX; nodes.len()];
    let mut is_waist = vec![true; nodes.len()];
    let mut earliest = Some(usize::MAX);
    for (position, &id) in nodes.iter().enumerate().rev() {
        is_waist[position] = earliest >= Some(position);
        let predecessors = || sources(graph, id).map(|source| order.position(source));
        predecessors().for_each(|source| first_successor[source] = position);
        earliest = earliest.min(predecessors().max());
    }
    let mut latest = 0;
    for (position, successor) in first_successor.into_iter().enumerate() {
        is_waist[position] &= latest <= position;
        latest = latest.max(successor);
    }
    is_waist
}

impl<'a> History<'a> {
    pub(super) fn new(graph: &'a Verified, body: BodyId) -> Self {
        Self {
            graph,
            is_waist: waists(graph, body),
            records: Vec::new(),
            by_storage: FxHashMap::default(),
        }
    }

    /// Whether some node of the body is unordered with `id`.
    pub(super) fn can_race(&self, id: NodeId) -> bool {
        !self.is_waist[self.graph.order().position(id)]
    }

    /// Checks the records of the node `id`, which has just run. Those that no later node of the
    /// body can race with move to `outer`.
    pub(super) fn add(
        &mut self,
        id: NodeId,
        new: Records,
        outer: Option<&mut Records>,
    ) -> Result<()> {
        if self.can_race(id) {
            self.check(id, &new)?;
        }
        for (node, record) in new.list {
            for storage in record.trace.storages() {
                self.by_storage
                    .entry(storage)
                    .or_default()
                    .push(self.records.len());
            }
            self.records.push((id, node, record));
        }
        if !self.can_race(id) {
            self.flush(outer);
        }
        Ok(())
    }

    pub(super) fn flush(&mut self, outer: Option<&mut Records>) {
        self.by_storage.clear();
        let records = self.records.drain(..);
        if let Some(outer) = outer {
            records.for_each(|(_, node, record)| outer.add(node, record));
        }
    }

    fn check(&self, id: NodeId, new: &Records) -> Result<()> {
        let mut ancestors = None;
        for (node, record) in &new.list {
            let candidates = record
                .trace
                .storages()
                .filter_map(|storage| self.by_storage.get(&storage));
            for (owner, earlier_node, earlier) in
                candidates.flatten().map(|&index| &self.records[index])
            {
                if !ancestors
                    .get_or_insert_with(|| self.ancestors(id))
                    .contains(owner)
                    && let Some(conflict) = earlier.trace.conflict(&record.trace)
                {
                    let [first, second] = conflict.sides;
                    return Err(Error::Fault(format!(
                        "race on {}: no path orders {} and {}",
                        conflict.place,
                        self.describe(*earlier_node, earlier, first),
                        self.describe(*node, record, second),
                    )));
                }
            }
        }
        Ok(())
    }

    /// The nodes from which a path leads to `id`, back to the oldest record.
    fn ancestors(&self, id: NodeId) -> FxHashSet<NodeId> {
        let order = self.graph.order();
        let oldest = self
            .records
            .first()
            .map_or(0, |(owner, ..)| order.position(*owner));
        let (mut found, mut pending) = (FxHashSet::default(), vec![id]);
        while let Some(next) = pending.pop() {
            let recent =
                sources(self.graph, next).filter(|&source| order.position(source) >= oldest);
            pending.extend(recent.filter(|&source| found.insert(source)));
        }
        found
    }

    fn describe(&self, id: NodeId, record: &Record, (kind, actor): (Use, Option<Actor>)) -> String {
        let name = self.graph.name_of(id);
        match record.locator.as_ref().zip(actor) {
            Some((locator, actor)) => format!("the {kind} by {name} at {}", locator.site(actor)),
            None => format!("the {kind} by {name}"),
        }
    }
}
