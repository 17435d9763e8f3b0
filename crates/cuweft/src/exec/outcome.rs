//! What an update did, or why it could not.

use std::fmt;

use cuweft_ir::update::{Mismatch, Reason};
use cuweft_ir::{self as ir, NodeName};

/// What an update did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Updated {
    /// The executable was changed in place.
    InPlace {
        /// How many written nodes differed.
        nodes: usize,
    },
    /// It could not be, so the graph was planned and instantiated again.
    Reinstantiated(Refusal),
}

/// Why an update could not be applied in place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The kind of change that stood in the way.
    pub reason: Reason,
    /// The node at fault, if one is.
    pub node: Option<Box<NodeName>>,
    /// The source of the edge at fault, if one is.
    pub from: Option<Box<NodeName>>,
    /// More about the cause.
    pub detail: Option<String>,
}

impl Refusal {
    pub(super) fn at(reason: Reason, node: NodeName) -> Self {
        Self {
            node: Some(Box::new(node)),
            ..reason.into()
        }
    }

    pub(super) fn because(self, detail: &dyn ToString) -> Self {
        Self {
            detail: Some(detail.to_string()),
            ..self
        }
    }

    pub(super) fn of(Mismatch { reason, node, from }: Mismatch, newer: &ir::Graph) -> Self {
        let name = |id| Box::new(newer.name_of(id));
        Self {
            node: node.map(name),
            from: from.map(name),
            ..reason.into()
        }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            node: None,
            from: None,
            detail: None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the update cannot be applied in place: {}", self.reason)?;
        self.node
            .iter()
            .try_for_each(|node| write!(f, ", at {node}"))?;
        self.from
            .iter()
            .try_for_each(|from| write!(f, ", on its edge from {from}"))?;
        self.detail
            .iter()
            .try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for Refusal {}
