//! A kernel and the functions that it calls, lowered for the interpreter.

mod aliases;
mod layout;
mod link;
mod lower;
mod operands;
mod slots;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cuweft_ptx::code::{Order, Special, Vote, WarpOp};
use cuweft_ptx::semantics::AtomicOp;
use cuweft_ptx::syntax::SourceLocation;
use cuweft_ptx::{Name, Space, Type};
use smallvec::SmallVec;

use crate::compute::Compute;
use crate::module::Image;
use crate::pattern::Rule;
use crate::shuffle::Sources;
pub(crate) use layout::*;

pub(crate) struct Program {
    pub(crate) name: Name,
    pub(crate) image: Arc<Image>,
    /// The code of all functions; the kernel's comes first.
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) functions: Vec<Function>,
    /// What fills each [`Slot::Uniform`].
    pub(crate) uniforms: Vec<Uniform>,
    /// What fills each [`Slot::Thread`].
    pub(crate) thread_specials: Vec<Special>,
    pub(crate) shared: SharedLayout,
    pub(crate) parameter_bytes: usize,
    pub(crate) required_cluster: Option<[u32; 3]>,
    /// The local memory of each thread.
    pub(crate) stack_bytes: usize,
    /// Instructions for each thread in the last launch, which tells whether helpers will pay.
    pub(crate) cost: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Function {
    /// What a pointer to it holds.
    pub(crate) address: u64,
    pub(crate) entry: usize,
    pub(crate) registers: usize,
    pub(crate) frame_bytes: usize,
    /// Registers that receive an address within the frame on entry.
    pub(crate) frame_addresses: Vec<(Slot, u64)>,
    pub(crate) params: Vec<Argument>,
    pub(crate) returns: Vec<Argument>,
}

/// Where an operand lives in the register file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// A value that the whole block shares.
    Uniform(u32),
    /// A special register that differs between threads.
    Thread(u32),
    /// A register of the running function.
    Register(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Uniform {
    Constant(u64),
    Parameter { offset: usize, ty: Type },
    Special(Special),
}

/// A parameter or result of a call.
#[derive(Clone, Copy)]
pub(crate) enum Argument {
    Register(Slot),
    Frame { offset: usize, bytes: usize },
}

pub(crate) struct Instruction {
    pub(crate) action: Action,
    /// A predicate, and whether it is negated.
    pub(crate) guard: Option<(Slot, bool)>,
    /// How many PTX instructions it stands for.
    pub(crate) weight: u32,
    pub(crate) line: u32,
    pub(crate) source: Option<SourceLocation>,
}

/// An access to consecutive values.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) space: Option<Space>,
    pub(crate) base: Slot,
    pub(crate) offset: u64,
    pub(crate) ty: Type,
    pub(crate) order: Order,
}

impl Access {
    /// The generic address for a value of the base register.
    #[inline(always)]
    pub(crate) fn generic(&self) -> impl Fn(u64) -> u64 {
        let (start, offset) = (self.space.map_or(0, window), self.offset);
        let mask = if start == 0 {
            u64::MAX
        } else {
            u32::MAX.into()
        };
        move |base| start | base.wrapping_add(offset) & mask
    }
}

/// The counterpart of [`cuweft_ptx::code::Op`], with slots for operands.
pub(crate) enum Action {
    Compute(Computation),
    Load(Access, SmallVec<[Slot; 4]>),
    Store(Access, SmallVec<[Slot; 4]>),
    Atomic {
        access: Access,
        op: AtomicOp,
        dst: Slot,
        args: [Slot; 2],
    },
    AsyncCopy {
        to: Access,
        from: Access,
        bytes: u32,
        read: Slot,
    },
    Fence,
    Barrier(Barrier),
    ClusterArrive,
    ClusterWait,
    Warp(Exchange),
    ActiveMask(Slot),
    Clock {
        dst: Slot,
        high: bool,
    },
    Branch(usize),
    BranchIndexed(Slot, Vec<usize>),
    Call(Box<Call>),
    Return,
    Exit,
    Trap,
    Sleep,
    Nothing,
}

pub(crate) struct Computation {
    pub(crate) function: Box<dyn Compute>,
    pub(crate) rule: Rule,
    pub(crate) dst: Slot,
    /// Those that the function lacks repeat the first.
    pub(crate) args: [Slot; 3],
    pub(crate) fourth: Option<Slot>,
}

pub(crate) struct Barrier {
    pub(crate) id: Slot,
    pub(crate) threads: Option<Slot>,
    pub(crate) waits: bool,
    /// The summary wanted, its destination, and each thread's predicate.
    pub(crate) reduce: Option<(Vote, Slot, Slot)>,
}

pub(crate) struct Exchange {
    pub(crate) op: WarpOp,
    pub(crate) dst: Slot,
    pub(crate) predicate: Option<Slot>,
    pub(crate) args: [Slot; 3],
    pub(crate) members: Slot,
    /// Those of a shuffle by constants.
    pub(crate) sources: Option<Box<Sources>>,
}

pub(crate) struct Call {
    pub(crate) callee: Callee,
    pub(crate) args: Vec<Argument>,
    pub(crate) returns: Vec<Argument>,
}

#[derive(Clone, Copy)]
pub(crate) enum Callee {
    Direct(usize),
    Indirect(Slot),
    Builtin(Builtin),
}

/// The functions that the driver supplies.
#[derive(Clone, Copy)]
pub(crate) enum Builtin {
    Printf,
    AssertFail,
    SetConditional,
    Malloc,
    Free,
}
