//! Which pointer arguments an address may come from.

use super::values::{Kind, Operator, Values};
use crate::footprint::Use;

/// The most pointer arguments that a kernel's analysis tells apart.
pub const MAX_POINTERS: usize = 128;

/// A set of pointer arguments, by their place in the list that the caller gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pointers(u128);

impl Pointers {
    /// Every pointer.
    pub const ALL: Self = Self(u128::MAX);

    /// Whether it holds the pointer at this place.
    pub fn contains(self, index: usize) -> bool {
        self.0 >> index.min(MAX_POINTERS - 1) & 1 == 1
    }

    fn only(index: usize) -> Self {
        Self(1 << index)
    }

    fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What any launch of a kernel may do with its pointer arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Those that it may read through.
    pub reads: Pointers,
    /// Those that it may write through.
    pub writes: Pointers,
    /// Those whose value it may store, or act on other than as an address.
    pub leaks: Pointers,
    /// Whether it may touch its module's variables.
    pub touches_variables: bool,
    /// Whether it may touch any other memory, as through a pointer that it loads.
    pub touches_elsewhere: bool,
}

impl Summary {
    /// What is known of code that cannot be read.
    pub const UNKNOWN: Self = Self {
        reads: Pointers::ALL,
        writes: Pointers::ALL,
        leaks: Pointers::ALL,
        touches_variables: true,
        touches_elsewhere: true,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    /// The pointers that the value is computed from, in any way.
    pub pointers: Pointers,
    pub variables: bool,
    pub private: bool,
    /// Whether a pointer was subtracted on the way, so that an offset may lead to another buffer.
    pub has_distance: bool,
    /// Whether, on every path, it is an offset from one of those or from a private address.
    pub anchored: bool,
}

/// `pointers` holds the offsets of the argument words that are pointers.
pub(crate) fn origins(values: &Values, pointers: &[u32]) -> Vec<Origin> {
    let hopeful = Origin {
        pointers: Pointers::default(),
        variables: false,
        private: false,
        has_distance: false,
        anchored: true,
    };
    let mut origins = vec![hopeful; values.nodes.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for id in 0..origins.len() {
            let origin = origin_of(values, id, pointers, &origins);
            changed |= std::mem::replace(&mut origins[id], origin) != origin;
        }
    }
    origins
}

fn origin_of(values: &Values, id: usize, pointers: &[u32], origins: &[Origin]) -> Origin {
    let node = &values.nodes[id];
    let is_null = |&input: &usize| values.nodes[input].kind == Kind::Constant(0);
    let is_plain = |&input: &usize| {
        matches!(
            values.nodes[input].kind,
            Kind::Constant(_) | Kind::Argument(..)
        )
    };
    let inputs = match node.kind {
        Kind::Loaded(..) => &[][..],
        // That a pointer is not null says nothing of where it points.
        Kind::Equal(_) if node.inputs.iter().any(is_null) && node.inputs.iter().all(is_plain) => {
            &[]
        }
        _ => &node.inputs,
    };
    // An undefined value is never used as an address, so it spoils no merge, and anchors no sum.
    let anchors = |&input: &usize| origins[input].anchored;
    let is_undefined = |&input: &usize| values.nodes[input].kind == Kind::Undefined;
    let all_anchor = |inputs: &[usize]| {
        inputs
            .iter()
            .all(|input| anchors(input) || is_undefined(input))
    };
    let mut origin = Origin {
        pointers: (inputs.iter()).fold(Pointers::default(), |all, &input| {
            all.with(origins[input].pointers)
        }),
        variables: node.kind == Kind::ModuleAddress
            || inputs.iter().any(|&input| origins[input].variables),
        private: node.kind == Kind::PrivateAddress
            || inputs.iter().any(|&input| origins[input].private),
        has_distance: inputs.iter().any(|&input| origins[input].has_distance)
            || matches!(node.kind, Kind::Integer(Operator::Subtract, _))
                && origins[inputs[1]].pointers != Pointers::default(),
        anchored: match node.kind {
            Kind::PrivateAddress | Kind::ModuleAddress | Kind::ArgumentAddress(_) => true,
            Kind::Integer(Operator::Add | Operator::Or, _) => inputs.iter().any(anchors),
            Kind::Integer(Operator::Subtract, _) => anchors(&inputs[0]),
            Kind::Integer(Operator::And, _) => {
                anchors(&inputs[0]) && matches!(values.nodes[inputs[1]].kind, Kind::Constant(..0))
            }
            Kind::Select => all_anchor(&inputs[1..]),
            Kind::Merge(_) => all_anchor(inputs),
            _ => false,
        },
    };
    if let Kind::Argument(at, ty) = node.kind {
        for (index, &word) in pointers.iter().enumerate() {
            if word < at + ty.bytes() && at < word + 8 {
                origin.pointers = origin.pointers.with(Pointers::only(index));
                origin.anchored = word == at && ty.bytes() == 8;
            }
        }
    }
    origin
}

pub(crate) fn summary(values: &Values, origins: &[Origin]) -> Summary {
    let mut summary = Summary::default();
    for site in &values.sites {
        let origin = origins[site.address];
        if site.usage != Use::Write {
            summary.reads = summary.reads.with(origin.pointers);
        }
        if site.usage != Use::Read {
            summary.writes = summary.writes.with(origin.pointers);
        }
        summary.touches_variables |= origin.variables;
        summary.touches_elsewhere |= !origin.anchored;
    }
    if summary.touches_elsewhere {
        // A pointer that it loads may be one of its own arguments.
        return Summary::UNKNOWN;
    }
    summary.leaks = leaks(values, origins);
    summary
}

pub(crate) fn leaks(values: &Values, origins: &[Origin]) -> Pointers {
    let start = if values.indexes_arguments {
        Pointers::ALL
    } else {
        Pointers::default()
    };
    // After rounding or subtracting, the bytes that an address reaches depend on its value.
    let rounded = (0..origins.len()).filter(|&id| {
        origins[id].has_distance
            || matches!(
                values.nodes[id].kind,
                Kind::Integer(Operator::And | Operator::Or, _)
            )
    });
    (values.escaping.iter().copied().chain(rounded))
        .fold(start, |all, id| all.with(origins[id].pointers))
}
