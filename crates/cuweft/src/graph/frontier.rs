//! The place in a graph where the next node goes.

use std::sync::atomic::{AtomicU32, Ordering};

use cuweft_ir::{self as ir, EdgeKind, NodeId, OpKind};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Graph, State};
use crate::error::{Error, Result};

const NOT_ONE: u32 = u32::MAX;

/// The nodes that the next node follows.
///
/// They are read and written only under the graph's lock, so the usual case of one node takes no
/// lock of its own.
pub(crate) struct Frontier {
    pub(crate) graph: Graph,
    /// The index of its one node, or `NOT_ONE`.
    only: AtomicU32,
    /// Its nodes otherwise. Duplicates go when a node is added, which keeps a wide join linear.
    several: Mutex<SmallVec<[NodeId; 4]>>,
}

impl Frontier {
    pub(crate) fn new(graph: &Graph, ids: &[NodeId]) -> Self {
        let (only, several) = match ids {
            [only] => (only.index() as u32, SmallVec::new()),
            _ => (NOT_ONE, SmallVec::from_slice(ids)),
        };
        Self {
            graph: graph.clone(),
            only: AtomicU32::new(only),
            several: Mutex::new(several),
        }
    }

    #[inline]
    fn only(&self, _locked: &State) -> Option<NodeId> {
        let index = self.only.load(Ordering::Relaxed);
        (index != NOT_ONE).then(|| NodeId::from_index(index as usize))
    }

    fn listed(&self, locked: &State) -> Vec<NodeId> {
        if let Some(only) = self.only(locked) {
            return vec![only];
        }
        let mut ids = self.several.lock().to_vec();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub(super) fn move_to(&self, _locked: &State, ids: &[NodeId]) {
        self.only.store(NOT_ONE, Ordering::Relaxed);
        *self.several.lock() = SmallVec::from_slice(ids);
    }

    /// Its nodes, by rising id.
    pub(crate) fn ids(&self) -> Vec<NodeId> {
        self.listed(&self.graph.shared.state.lock())
    }

    pub(crate) fn set(&self, ids: &[NodeId]) {
        self.move_to(&self.graph.shared.state.lock(), ids);
    }

    pub(crate) fn widen(&self, ids: &[NodeId]) {
        let state = self.graph.shared.state.lock();
        if let Some(only) = self.only(&state) {
            self.move_to(&state, &[only]);
        }
        self.several.lock().extend_from_slice(ids);
    }

    /// The edges into a node that follows it and wants edges of kind `start` from kernels.
    pub(super) fn edges(&self, state: &State, start: EdgeKind) -> Result<Vec<ir::Edge>> {
        let ids = self.listed(state).into_iter();
        ids.map(|from| edge(state, from, start)).collect()
    }

    /// Has `add` add a node with those edges, and moves on to it.
    #[inline(always)]
    pub(super) fn advance(
        &self,
        start: EdgeKind,
        add: impl FnOnce(&mut State, &[ir::Edge]) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let mut state = self.graph.lock()?;
        let id = if let Some(from) = self.only(&state) {
            let edge = edge(&state, from, start)?;
            add(&mut state, &[edge])?
        } else {
            let edges = self.edges(&state, start)?;
            add(&mut state, &edges)?
        };
        self.only.store(id.index() as u32, Ordering::Relaxed);
        Ok(id)
    }
}

#[inline]
fn edge(state: &State, from: NodeId, start: EdgeKind) -> Result<ir::Edge> {
    if start == EdgeKind::Full && !state.ir.has_lost_nodes() {
        return Ok(ir::Edge::full(from));
    }
    let kind = match state.ir.kind(from) {
        Some(OpKind::Kernel) => start,
        Some(_) => EdgeKind::Full,
        None => return Err(removed(from)),
    };
    Ok(ir::Edge { from, kind })
}

#[cold]
fn removed(from: NodeId) -> Error {
    Error::WrongNode(format!(
        "the new node would follow node {from}, which has been removed"
    ))
}
