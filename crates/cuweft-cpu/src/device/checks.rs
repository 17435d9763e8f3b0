//! How closely each CPU device watches what it runs.

use std::collections::BTreeMap;

use parking_lot::RwLock;

/// What a CPU device checks beyond bounds, alignment, freed memory and barriers, which it always does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checks {
    /// Whether to look for races and for reads of uninitialized memory.
    pub checking: Checking,
    /// The most instructions that one block may run. Threads that run together count once.
    pub step_limit: Option<u64>,
}

/// The checking mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Checking {
    /// Off. Graphs are planned for the interpreter, which gains from few of the rewrites.
    #[default]
    Off,
    /// As `Off`, but graphs are planned as for a GPU, so that tests cover what would run there.
    GpuPlan,
    /// Runs graphs as they were written, so that reports name the user's own nodes and kernels.
    AsWritten,
    /// Runs what the optimizer makes of them for a GPU, which checks the optimizer too.
    AsPlanned,
}

static BY_DEVICE: RwLock<BTreeMap<u16, Checks>> = RwLock::new(BTreeMap::new());

impl Checks {
    /// Those of the CPU device with this ordinal.
    pub fn of(ordinal: u16) -> Self {
        BY_DEVICE.read().get(&ordinal).copied().unwrap_or_default()
    }

    /// Applies them to the executables that the device makes, and the stream work that it is given,
    /// from now on.
    pub fn apply_to(self, ordinal: u16) {
        BY_DEVICE.write().insert(ordinal, self);
    }

    pub(super) fn is_checking(self) -> bool {
        matches!(self.checking, Checking::AsWritten | Checking::AsPlanned)
    }
}
