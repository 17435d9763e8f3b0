//! Which pointer arguments an address may come from.

use serde::{Deserialize, Serialize};

use super::values::{Kind, Operator, Values};
use crate::footprint::{KNOWN_ALIGNMENT, Use};

/// How deep a tree of sums and unions is searched for an alignment test.
const MAX_UNION_DEPTH: u32 = 6;

/// The most pointer arguments that a kernel's analysis tells apart.
pub const MAX_POINTERS: usize = 128;

/// A set of pointer arguments, by their place in the list that the caller gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pointers(u128);

impl Pointers {
    /// Every pointer.
    pub const ALL: Self = Self(u128::MAX);

    /// Whether it holds the pointer at this place.
    #[inline]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// Whether a pointer was subtracted or rounded on the way, so that where the value leads depends
    /// on addresses.
    pub is_bent: bool,
    /// Whether, on every path, it is an offset from one of those or from a private address.
    pub anchored: bool,
}

/// `pointers` holds the offsets of the argument words that are pointers.
pub(crate) fn origins(values: &Values, pointers: &[u32]) -> Vec<Origin> {
    let hopeful = Origin {
        pointers: Pointers::default(),
        variables: false,
        private: false,
        is_bent: false,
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
        _ if keeps_low_bits(values, id) => &[],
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
    let is_pointer = |&input: &usize| origins[input].pointers != Pointers::default();
    let mut origin = Origin {
        pointers: (inputs.iter()).fold(Pointers::default(), |all, &input| {
            all.with(origins[input].pointers)
        }),
        variables: node.kind == Kind::ModuleAddress
            || inputs.iter().any(|&input| origins[input].variables),
        private: node.kind == Kind::PrivateAddress
            || inputs.iter().any(|&input| origins[input].private),
        is_bent: inputs.iter().any(|&input| origins[input].is_bent)
            || match node.kind {
                Kind::Integer(Operator::Subtract, _) => is_pointer(&inputs[1]),
                Kind::Integer(Operator::And | Operator::Or, _) => inputs.iter().any(is_pointer),
                _ => false,
            },
        anchored: match node.kind {
            Kind::PrivateAddress | Kind::ModuleAddress | Kind::ArgumentAddress(_) => true,
            Kind::Integer(Operator::Add | Operator::Or, _) => inputs.iter().any(anchors),
            Kind::Integer(Operator::Subtract, _) => anchors(&inputs[0]),
            Kind::Integer(Operator::And, _) => {
                matches!(inputs, [address, mask] if anchors(address) && matches!(values.nodes[*mask].kind, Kind::Constant(..0)))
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
    let bent = values
        .sites
        .iter()
        .map(|site| site.address)
        .filter(|&address| origins[address].is_bent);
    (values.escaping.iter().copied().chain(bent))
        .fold(start, |all, id| all.with(origins[id].pointers))
}

/// Whether a node masks a sum or union of values down to bits that moving a buffer keeps.
fn keeps_low_bits(values: &Values, id: usize) -> bool {
    let node = &values.nodes[id];
    matches!(node.kind, Kind::Integer(Operator::And, _))
        && matches!(
            values.nodes[node.inputs[1]].kind,
            Kind::Constant(0..KNOWN_ALIGNMENT)
        )
        && carries_only_upwards(values, node.inputs[0], MAX_UNION_DEPTH)
}

/// Whether the low bits of a value depend on no higher bits of any pointer.
fn carries_only_upwards(values: &Values, id: usize, depth: u32) -> bool {
    let node = &values.nodes[id];
    match node.kind {
        Kind::Argument(_, ty) => ty.bytes() == 8,
        Kind::Constant(_) => true,
        Kind::Integer(Operator::Add | Operator::Or, _) if depth > 0 => node
            .inputs
            .iter()
            .all(|&input| carries_only_upwards(values, input, depth - 1)),
        _ => false,
    }
}

/// Whether the low bits of some pointer may reach the rest of the code without leaking it.
pub(crate) fn tests_alignment(values: &Values) -> bool {
    (0..values.nodes.len()).any(|id| keeps_low_bits(values, id))
}
