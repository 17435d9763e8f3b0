//! What a kernel did wrong, and where.

use std::fmt;

use crate::memory::{AccessError, OutOfMemory, Place};

/// The end of a launch that went wrong. The device stays usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Fault {
    /// The kernel that was launched.
    pub kernel: String,
    /// The thread and instruction at fault, unless the launch never started.
    pub site: Option<Box<Site>>,
    /// What happened.
    pub cause: Box<Cause>,
}

/// One thread at one instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    /// The line in the PTX.
    pub line: u32,
    /// The source file and line, if the PTX records them.
    pub source: Option<(String, u32)>,
    /// The block's index in the grid.
    pub block: [u32; 3],
    /// The thread's index in the block.
    pub thread: [u32; 3],
}

/// The kinds of fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// An access was out of bounds, misaligned or after free.
    #[error(transparent)]
    Access(#[from] AccessError),
    /// In checking mode: memory was read before anything was written to it.
    #[error("read of uninitialized memory at {0}")]
    Uninitialized(Place),
    /// In checking mode: two threads touched the same byte, at least one wrote, and nothing orders them.
    #[error("race on {place}: nothing orders this {this} and the {other} at {site}")]
    Race {
        /// The byte.
        place: Place,
        /// What the faulting thread did.
        this: Use,
        /// What the other thread did.
        other: Use,
        /// The other thread and its instruction.
        site: Site,
    },
    /// Threads wait for others that can never come. The text says at what.
    #[error("{0} can never complete")]
    Deadlock(&'static str),
    /// The kernel executed `trap`.
    #[error("trap")]
    Trap,
    /// An `assert` failed. The text holds its condition and place.
    #[error("assertion failed: {0}")]
    Assertion(String),
    /// A block ran more instructions than [`Launch::step_limit`](crate::Launch::step_limit).
    #[error("the step limit of {0} instructions was reached")]
    StepLimit(u64),
    /// Calls nested too deeply.
    #[error("stack overflow")]
    StackOverflow,
    /// An operand or a launch's shape is outside what the ISA allows.
    #[error("{0}")]
    Invalid(String),
    /// The host has no room for the launch's own memory.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
}

/// What an access does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It reads.
    Read,
    /// It writes.
    Write,
    /// It reads and writes in one atomic step.
    Update,
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Update => "atomic update",
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "kernel `{}`", self.kernel)?;
        if let Some(site) = &self.site {
            write!(f, ", {site}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PTX line {}", self.line)?;
        if let Some((file, line)) = &self.source {
            write!(f, " ({file}:{line})")?;
        }
        let ([x, y, z], [i, j, k]) = (self.thread, self.block);
        write!(f, ", thread ({x}, {y}, {z}) of block ({i}, {j}, {k})")
    }
}
