//! What names a node, a body and an edge.

use std::fmt;

/// A node of one graph, printed as `n3`. Ids rise in order of creation and are never reused.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct NodeId(pub(super) u32);

impl NodeId {
    /// Its place in a table of [`Graph::node_slots`](super::Graph::node_slots) entries.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The id with this [index](Self::index).
    #[inline]
    pub fn from_index(index: usize) -> Self {
        Self(u32::try_from(index).expect("fewer than 2^32 nodes"))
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
pub struct BodyId(pub(super) u32);

impl BodyId {
    /// The graph's top level.
    pub const ROOT: BodyId = BodyId(0);

    /// Its place in a table of [`Graph::body_slots`](super::Graph::body_slots) entries.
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
