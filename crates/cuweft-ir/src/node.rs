//! One node, and how errors refer to it.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::{Bindings, NodeId, Op, OpKind};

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
