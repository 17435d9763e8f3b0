//! A kernel's registers as a graph of values, each defined once.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Type;
use crate::footprint::Use;

/// Indexes [`Values::nodes`].
pub(crate) type ValueId = usize;

/// How many threads are sure to agree on a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Agreement {
    #[default]
    Block,
    Warp,
    Thread,
}

/// A special register with three dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coordinate {
    Thread,
    Threads,
    Block,
    Blocks,
}

impl Coordinate {
    /// The register and dimension that a name such as `%ctaid.y` stands for.
    pub(crate) fn named(name: &str) -> Option<(Self, usize)> {
        let (register, dimension) = name.split_once('.')?;
        let coordinate = match register {
            "%tid" => Self::Thread,
            "%ntid" => Self::Threads,
            "%ctaid" => Self::Block,
            "%nctaid" => Self::Blocks,
            _ => return None,
        };
        Some((
            coordinate,
            ["x", "y", "z"].iter().position(|&d| d == dimension)?,
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    ShiftLeft,
    ShiftRight,
    And,
    Or,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Undefined,
    Constant(i64),
    /// The argument bytes at an offset.
    Argument(u32, Type),
    Coordinate(Coordinate, usize),
    /// The address of a byte among the arguments.
    ArgumentAddress(u32),
    /// The address of something that no other launch writes: shared, local, or a math table.
    PrivateAddress,
    /// The address of one of the module's variables.
    ModuleAddress,
    Integer(Operator, Type),
    /// The low bits of its input, read as this type.
    Extend(Type),
    Less(Type),
    Equal(Type),
    Not,
    Both,
    Either,
    /// Its second input if the first holds, else its third.
    Select,
    /// One input for each predecessor of its block, held in a register of this type.
    Merge(Type),
    /// What is at the address in its input.
    Loaded(Type, Agreement),
    /// Any other function of its inputs.
    Other(Agreement),
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub kind: Kind,
    pub inputs: SmallVec<[ValueId; 3]>,
}

/// An instruction that may touch global memory, or that sets a condition.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub line: usize,
    pub block: usize,
    pub usage: Use,
    pub address: ValueId,
    pub guard: Option<ValueId>,
    /// The registers that it loads or stores.
    pub data: SmallVec<[ValueId; 4]>,
    pub element_bytes: u32,
    pub lanes: u32,
    /// Whether a copy between registers could stand in for it without changing any result.
    pub forwardable: bool,
}

/// An instruction that a whole warp or block must reach together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Meeting {
    pub block: usize,
    pub guard: Option<ValueId>,
    pub of: Agreement,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct BlockValues {
    pub nodes: Range<ValueId>,
    /// The predicate under which it goes to its first successor.
    pub branch: Option<ValueId>,
}

#[derive(Debug, Default)]
pub(crate) struct Values {
    pub nodes: Vec<Node>,
    pub blocks: Vec<BlockValues>,
    pub sites: Vec<Site>,
    pub meetings: Vec<Meeting>,
    /// Values that reach memory or a callee, or decide whether something does.
    pub escaping: Vec<ValueId>,
    /// The results of instructions that are not understood, floating-point ones among them, by line.
    pub arithmetic: Vec<(usize, ValueId)>,
    /// Whether arguments are read at offsets that the code computes.
    pub indexes_arguments: bool,
}

impl Values {
    /// Which nodes `roots` depend on, themselves included.
    pub(crate) fn slice(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        let mut pending: Vec<_> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut needed[id], true) {
                pending.extend(&self.nodes[id].inputs);
            }
        }
        needed
    }

    /// The nodes that decide where threads go and what they touch.
    pub(crate) fn steering(&self) -> Vec<bool> {
        let sites =
            (self.sites.iter()).flat_map(|site| site.guard.into_iter().chain([site.address]));
        let branches = self.blocks.iter().filter_map(|block| block.branch);
        let meetings = self.meetings.iter().filter_map(|meeting| meeting.guard);
        self.slice(sites.chain(branches).chain(meetings))
    }
}
