//! Rows: one value for each lane of a warp.

use std::ops::{Deref, DerefMut};

/// The threads in a warp.
pub(crate) const LANES: usize = 32;
/// The most warps in a block.
pub(crate) const WARPS: usize = 32;

/// One value for each lane of a warp.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Row(pub(crate) [u64; LANES]);

/// A row with `$value` for each `$lane`, hidden from the compiler. Were it to see the values, it would
/// treat each lane as a special case and vectorize badly.
macro_rules! opaque_row {
    (|$lane:ident| $value:expr) => {{
        static ROW: Row = {
            let (mut row, mut $lane) = (Row([0; LANES]), 0);
            while $lane < LANES {
                row.0[$lane] = $value;
                $lane += 1;
            }
            row
        };
        std::hint::black_box(&ROW)
    }};
}

#[inline(always)]
fn lane_bits() -> &'static Row {
    opaque_row!(|lane| 1 << lane)
}

#[inline(always)]
fn lane_numbers() -> &'static Row {
    opaque_row!(|lane| lane as u64)
}

impl Row {
    #[inline(always)]
    pub(crate) fn splat(value: u64) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    pub(crate) fn from_fn(mut value: impl FnMut(usize) -> u64) -> Self {
        let mut row = Self::default();
        for lane in 0..LANES {
            row[lane] = value(lane);
        }
        row
    }

    /// `step` times each lane's number.
    #[inline(always)]
    pub(crate) fn ramp(step: u64) -> Self {
        let numbers = lane_numbers();
        Self::from_fn(|lane| numbers[lane].wrapping_mul(step))
    }

    /// Takes the values of `lanes` from `other`.
    #[inline(always)]
    pub(crate) fn blend(&mut self, other: &Self, lanes: u32) {
        if lanes == u32::MAX {
            *self = *other;
        } else {
            let bits = lane_bits();
            *self = Self::from_fn(|i| {
                let taken = u64::from(u64::from(lanes) & bits[i] != 0).wrapping_neg();
                other[i] & taken | self[i] & !taken
            });
        }
    }

    /// The lanes whose value passes `test`.
    #[inline(always)]
    pub(crate) fn lanes_where(&self, test: impl Fn(u64) -> bool) -> u32 {
        let (bits, mut lanes) = (lane_bits(), 0);
        for lane in 0..LANES {
            lanes |= u64::from(test(self[lane])).wrapping_neg() & bits[lane];
        }
        (lanes | lanes >> 32) as u32
    }

    /// Whether each value exceeds the one before by `1 << shift`.
    #[inline(always)]
    pub(crate) fn rises_by(&self, shift: u32) -> bool {
        let (numbers, mut differences) = (lane_numbers(), 0);
        for lane in 0..LANES {
            differences |= self[lane].wrapping_sub(numbers[lane] << shift) ^ self[0];
        }
        differences == 0
    }

    /// The lanes in which this predicate is true.
    #[inline(always)]
    pub(crate) fn true_lanes(&self) -> u32 {
        self.lanes_where(|value| value & 1 == 1)
    }
}

impl Deref for Row {
    type Target = [u64; LANES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Row {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Where an operand's rows lie in a block's register file. A value common to all warps has one row.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rows {
    first: usize,
    step: usize,
}

impl Rows {
    /// A row for each warp, from `first` on.
    #[inline(always)]
    pub(crate) fn from(first: usize) -> Self {
        Self { first, step: 1 }
    }

    /// One row for all warps.
    #[inline(always)]
    pub(crate) fn shared(first: usize) -> Self {
        Self { first, step: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_shared(self) -> bool {
        self.step == 0
    }

    #[inline(always)]
    pub(crate) fn of(self, warp: usize) -> usize {
        self.first + warp * self.step
    }
}

/// The positions of the set bits, lowest first.
#[inline(always)]
pub(crate) fn bits(mut set: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (set != 0).then(|| set.trailing_zeros() as usize % LANES);
        set &= set.wrapping_sub(1);
        bit
    })
}

/// Calls `visit` for each of `lanes`, without a test per lane when the warp is whole.
#[inline(always)]
pub(crate) fn for_lanes(lanes: u32, mut visit: impl FnMut(usize)) {
    if lanes == u32::MAX {
        for lane in 0..LANES {
            visit(lane);
        }
    } else {
        for lane in bits(lanes) {
            visit(lane);
        }
    }
}
