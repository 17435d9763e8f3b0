//! A function as typed steps over numbered registers, with its scopes resolved.
//!
//! A step is simpler than an instruction: it computes one scalar. Packed arithmetic, carries,
//! `setp` with two results, vector registers and 128-bit values become several steps over
//! temporary registers, so that the interpreter and the analyses meet few kinds of step.
//!
//! A register holds 64 bits. Bits above the type that wrote it are unspecified, except after a load
//! or a conversion, which extend their result. A predicate is bit 0.

use smallvec::SmallVec;

use crate::semantics::{AtomicOp, Operation};
use crate::syntax::{Name, SourceLocation, Variable};
use crate::types::{Space, Type, keywords};

/// A decoded function.
#[derive(Clone, Debug, Default)]
pub struct Code {
    /// The registers in use, indexed by [`Reg`].
    pub registers: Vec<Register>,
    /// The variables and functions that it names, indexed by [`SymbolId`].
    pub symbols: Vec<Symbol>,
    /// Its parameters, each a [`Value::Symbol`] or a [`Value::Reg`].
    pub params: Vec<Value>,
    /// Its results, likewise.
    pub returns: Vec<Value>,
    /// Its steps. The last is always an unguarded [`Op::Return`].
    pub steps: Vec<Step>,
}

/// An index into [`Code::registers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(pub u32);

/// An index into [`Code::symbols`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SymbolId(pub u32);

/// A scalar register.
#[derive(Clone, Debug)]
pub struct Register {
    /// Its name in the PTX; empty for a temporary.
    pub name: Name,
    /// Its declared type.
    pub ty: Type,
}

/// A name that stands for an address.
#[derive(Clone, Debug)]
pub enum Symbol {
    /// The function's own parameter at this position.
    Param(usize),
    /// A variable declared in the function, or one of its results.
    Declared(Box<Variable>),
    /// A name that the function does not declare: a module variable or a function, if anything.
    Module(Name),
}

/// One thing that a thread does.
#[derive(Clone, Debug)]
pub struct Step {
    /// The condition under which it happens.
    pub guard: Option<Guard>,
    /// What happens.
    pub op: Op,
    /// Which instruction it comes from, counting depth first through the body. The closing
    /// [`Op::Return`] has the index after the last instruction's.
    pub instruction: u32,
    /// That instruction's PTX line.
    pub line: u32,
    /// That instruction's source line.
    pub source: Option<SourceLocation>,
}

/// A predicate register, or its opposite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// The register.
    pub register: Reg,
    /// Whether the step happens when the register is false.
    pub negated: bool,
}

/// An input to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// A register.
    Reg(Reg),
    /// The bits of a constant, already in the type that the step reads.
    Constant(u64),
    /// A special register.
    Special(Special),
    /// A symbol's address in its own state space, plus an offset.
    Symbol(SymbolId, i64),
}

/// A special register. The number in a variant is the axis, 0 for `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the ISA")]
pub enum Special {
    Tid(u8),
    Ntid(u8),
    Ctaid(u8),
    Nctaid(u8),
    ClusterId(u8),
    NclusterId(u8),
    ClusterCtaid(u8),
    ClusterNctaid(u8),
    ClusterCtaRank,
    ClusterNctaRank,
    IsExplicitCluster,
    LaneId,
    WarpId,
    NwarpId,
    LaneMaskEq,
    LaneMaskLt,
    LaneMaskLe,
    LaneMaskGt,
    LaneMaskGe,
    SmId,
    NsmId,
    GridId,
    DynamicSmemSize,
    TotalSmemSize,
    /// `%reserved_smem_offset_1`, where cooperative groups keep their scratch memory.
    ReservedSmem,
    /// `%envregN`
    EnvReg(u8),
    /// `%clock`, `%clock64` and `%globaltimer`, or with `high` their upper 32 bits.
    Clock {
        high: bool,
    },
}

/// A place in memory: `base + offset` in a state space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// `None` is the generic space, where a [`Value::Symbol`] base means that symbol wherever it
    /// lives. `shared::cluster` is [`Space::Shared`].
    pub space: Option<Space>,
    /// A register, symbol or constant.
    pub base: Value,
    /// Bytes added to it.
    pub offset: i64,
}

keywords! {
    /// How an access takes part in the memory model.
    Order {
        Weak = "weak", Volatile = "volatile", Relaxed = "relaxed", Acquire = "acquire",
        Release = "release", AcqRel = "acq_rel",
    }
}

keywords! {
    /// Which lane a shuffle reads.
    Shuffle { Up = "up", Down = "down", Butterfly = "bfly", Index = "idx" }
}

keywords! {
    /// How the predicates of several threads are summed up.
    Vote {
        All = "all", Any = "any", Uniform = "uni", Ballot = "ballot", Count = "popc",
    }
}

/// An exchange among the lanes of a warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarpOp {
    /// `bar.warp.sync`
    Sync,
    /// `shfl`: the arguments are the value, the lane or distance, and the bounds.
    Shuffle(Shuffle),
    /// `vote`
    Vote(Vote),
    /// `match.any`
    MatchAny(Type),
    /// `match.all`
    MatchAll(Type),
    /// `redux`
    Reduce(Operation),
    /// `elect`
    Elect,
}

/// What a thread does at a block's barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BarrierOp {
    /// Arrives and waits.
    Sync,
    /// Arrives and goes on.
    Arrive,
    /// Arrives, waits, and receives a summary of everyone's predicate.
    Reduce(Vote, Reg, Value),
}

/// A computation on an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressOp {
    /// `cvta.space`
    ToGeneric(Space),
    /// `cvta.to.space`
    FromGeneric(Space),
    /// `isspacep`; `shared` means the block's own shared memory.
    IsIn(Space),
    /// `isspacep.shared::cluster`
    IsInCluster,
    /// `mapa`: the same place in the block whose rank is the second argument.
    MapToRank,
    /// `getctarank`
    Rank,
}

/// What a step does.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Op {
    /// `dst = operation(args)`
    Compute {
        operation: Operation,
        dst: Reg,
        args: SmallVec<[Value; 4]>,
    },
    /// `dst = op(args)`
    Address {
        op: AddressOp,
        dst: Reg,
        args: SmallVec<[Value; 2]>,
    },
    /// Reads consecutive values of `ty`, one for each of `dst`. `non_coherent` is `ld.global.nc`
    /// or `ldu`.
    Load {
        address: Address,
        ty: Type,
        order: Order,
        non_coherent: bool,
        dst: SmallVec<[Reg; 4]>,
    },
    /// Writes consecutive values of `ty`.
    Store {
        address: Address,
        ty: Type,
        order: Order,
        values: SmallVec<[Value; 4]>,
    },
    /// Replaces a value of `ty` by `op(old, args)` and leaves the old one in `dst`.
    Atomic {
        address: Address,
        ty: Type,
        order: Order,
        op: AtomicOp,
        dst: Reg,
        args: [Value; 2],
    },
    /// `cp.async`: writes `bytes` bytes, of which the first `read` come from `from` and the rest
    /// are zero.
    AsyncCopy {
        to: Address,
        from: Address,
        bytes: u32,
        read: Value,
    },
    /// `cp.async.commit_group`, `wait_group` and `wait_all`.
    AsyncWait,
    /// `fence` and `membar`.
    Fence,
    /// `bar` and `barrier`, among `threads` threads or else the whole block.
    Barrier {
        op: BarrierOp,
        id: Value,
        threads: Option<Value>,
    },
    /// `barrier.cluster.arrive`
    ClusterArrive,
    /// `barrier.cluster.wait`
    ClusterWait,
    /// Waits for the lanes in `members`, then gives each a value and a predicate.
    Warp {
        op: WarpOp,
        dst: Reg,
        predicate: Option<Reg>,
        args: [Value; 3],
        members: Value,
    },
    /// `activemask`
    ActiveMask(Reg),
    /// Goes to the step at this index.
    Branch(usize),
    /// Goes to `targets[index]`.
    BranchIndexed { index: Value, targets: Vec<usize> },
    /// Calls a function by symbol or through a register. A [`Value::Symbol`] among `args` and
    /// `returns` stands for the contents of a `.param` variable.
    Call {
        callee: Value,
        args: Vec<Value>,
        returns: Vec<Value>,
    },
    /// Leaves the function.
    Return,
    /// Ends the thread.
    Exit,
    /// `trap` and `brkpt`.
    Trap,
    /// `griddepcontrol`
    GridDependency,
    /// `nanosleep`
    Sleep,
    /// Prefetches and other hints, which change no value.
    Hint,
    /// An instruction whose meaning is not known here. It may do anything.
    Unsupported(Box<Unsupported>),
}

/// Why a kernel can be neither analysed nor interpreted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{what}` on PTX line {line}: {reason}")]
pub struct Unsupported {
    /// The instruction's mnemonic, or the name of a declaration.
    pub what: String,
    /// Its PTX line.
    pub line: u32,
    /// What stands in the way.
    pub reason: String,
}

impl Code {
    /// The first instruction that could not be decoded.
    pub fn unsupported(&self) -> Option<&Unsupported> {
        self.steps.iter().find_map(|step| match &step.op {
            Op::Unsupported(unsupported) => Some(&**unsupported),
            _ => None,
        })
    }
}

impl Value {
    /// The register, if it is one.
    pub fn register(self) -> Option<Reg> {
        match self {
            Self::Reg(register) => Some(register),
            Self::Constant(_) | Self::Special(_) | Self::Symbol(..) => None,
        }
    }
}

impl Op {
    /// The values that it reads.
    pub fn inputs(&self) -> SmallVec<[Value; 6]> {
        let mut inputs = SmallVec::new();
        match self {
            Self::Compute { args, .. } => inputs.extend_from_slice(args),
            Self::Address { args, .. } => inputs.extend_from_slice(args),
            Self::Load { address, .. } => inputs.push(address.base),
            Self::Store {
                address, values, ..
            } => {
                inputs.push(address.base);
                inputs.extend_from_slice(values);
            }
            Self::Atomic { address, args, .. } => inputs.extend([address.base, args[0], args[1]]),
            Self::AsyncCopy { to, from, read, .. } => inputs.extend([to.base, from.base, *read]),
            Self::Barrier { op, id, threads } => {
                inputs.extend([*id].into_iter().chain(*threads));
                if let BarrierOp::Reduce(_, _, predicate) = op {
                    inputs.push(*predicate);
                }
            }
            Self::Warp { args, members, .. } => {
                inputs.extend(args.iter().copied().chain([*members]))
            }
            Self::BranchIndexed { index, .. } => inputs.push(*index),
            Self::Call { callee, args, .. } => inputs.extend(args.iter().copied().chain([*callee])),
            Self::AsyncWait
            | Self::Fence
            | Self::ClusterArrive
            | Self::ClusterWait
            | Self::ActiveMask(_)
            | Self::Branch(_)
            | Self::Return
            | Self::Exit
            | Self::Trap
            | Self::GridDependency
            | Self::Sleep
            | Self::Hint
            | Self::Unsupported(_) => {}
        }
        inputs
    }

    /// The registers that it writes.
    pub fn outputs(&self) -> SmallVec<[Reg; 4]> {
        match self {
            Self::Compute { dst, .. }
            | Self::Address { dst, .. }
            | Self::Atomic { dst, .. }
            | Self::Barrier {
                op: BarrierOp::Reduce(_, dst, _),
                ..
            }
            | Self::ActiveMask(dst) => SmallVec::from_slice(&[*dst]),
            Self::Load { dst, .. } => dst.clone(),
            Self::Warp { dst, predicate, .. } => [*dst].into_iter().chain(*predicate).collect(),
            Self::Call { returns, .. } => returns.iter().filter_map(|r| r.register()).collect(),
            Self::Store { .. }
            | Self::AsyncCopy { .. }
            | Self::AsyncWait
            | Self::Fence
            | Self::Barrier {
                op: BarrierOp::Sync | BarrierOp::Arrive,
                ..
            }
            | Self::ClusterArrive
            | Self::ClusterWait
            | Self::Branch(_)
            | Self::BranchIndexed { .. }
            | Self::Return
            | Self::Exit
            | Self::Trap
            | Self::GridDependency
            | Self::Sleep
            | Self::Hint
            | Self::Unsupported(_) => SmallVec::new(),
        }
    }

    /// The steps that it may branch to.
    pub fn targets(&self) -> &[usize] {
        match self {
            Self::Branch(target) => std::slice::from_ref(target),
            Self::BranchIndexed { targets, .. } => targets,
            _ => &[],
        }
    }
}
