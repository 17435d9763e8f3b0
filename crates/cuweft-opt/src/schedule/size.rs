//! How large a generated kernel would be, and how large it may be.

use std::hash::{Hash, Hasher};
use std::ops::Add;

use super::{Lane, Stage};
use crate::Level;
use crate::survey::{MAX_SHARED_BYTES, Survey};

/// What counts against the limits of one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub members: usize,
    pub lines: usize,
    pub argument_bytes: usize,
    pub shared_bytes: u32,
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            members: self.members + other.members,
            lines: self.lines + other.lines,
            argument_bytes: self.argument_bytes + other.argument_bytes,
            shared_bytes: self.shared_bytes + other.shared_bytes,
        }
    }
}

impl Size {
    /// The limit that it passes, if any.
    pub(crate) fn excess(self, survey: &Survey<'_>) -> Option<&'static str> {
        // Compiling takes time in proportion to the code, and longer code misses the cache.
        let lines = if survey.options.level == Level::Aggressive {
            24_000
        } else {
            8_000
        };
        let argument_bytes = if survey.machine.architecture >= 70 {
            32_000
        } else {
            4_000
        };
        match self {
            Self { members, .. } if members > survey.options.max_fused.unwrap_or(usize::MAX) => {
                Some("the options limit how many kernels join")
            }
            _ if self.lines > lines => Some("the code would be too long"),
            _ if self.argument_bytes > argument_bytes => {
                Some("there would be too many argument bytes")
            }
            _ if self.shared_bytes > MAX_SHARED_BYTES => {
                Some("it would need too much shared memory")
            }
            _ => None,
        }
    }
}

impl Stage {
    /// Lanes with the same code are counted once, since they will share it.
    pub(crate) fn size(&self, survey: &Survey<'_>) -> Size {
        let mut seen = rustc_hash::FxHashSet::default();
        let counted = |lane: &Lane| Size {
            lines: if seen.insert(likeness(lane, survey)) {
                lane.size.lines
            } else {
                0
            },
            shared_bytes: 0,
            ..lane.size
        };
        self.all_lanes()
            .map(counted)
            .fold(Size::default(), Size::add)
    }
}

/// A number that is equal for lanes that are likely to have the same code.
pub(crate) fn likeness(lane: &Lane, survey: &Survey<'_>) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    lane.blocks.next_power_of_two().hash(&mut hasher);
    for member in &lane.members {
        let traced = survey.unit(member.node).code();
        let fixed_grid =
            traced.footprint.busy_threads.is_none() || traced.call.known.code.reads_grid();
        std::ptr::from_ref(traced.call.known).hash(&mut hasher);
        (
            member.seating.seat,
            traced.shape().block,
            fixed_grid.then_some(traced.shape().grid),
        )
            .hash(&mut hasher);
    }
    hasher.finish()
}
