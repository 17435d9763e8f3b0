//! Rows of values, sets of threads, and operations applied across them.

use std::ops::{BitAnd, BitOr, Deref, DerefMut, Sub};

use cuweft_ptx::semantics::{Consumer, Operation};

/// The threads in a warp.
pub(crate) const LANES: usize = 32;
/// The most warps in a block.
pub(crate) const WARPS: usize = 32;

/// One value for each lane of a warp.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Row(pub(crate) [u64; LANES]);

/// Each lane's own bit. Were the compiler to see the values, it would treat each lane as a special
/// case and vectorize badly.
#[inline(always)]
fn lane_bits() -> &'static Row {
    static BITS: Row = {
        let (mut row, mut lane) = (Row([0; LANES]), 0);
        while lane < LANES {
            row.0[lane] = 1 << lane;
            lane += 1;
        }
        row
    };
    std::hint::black_box(&BITS)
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
    pub(crate) first: usize,
    pub(crate) step: usize,
}

impl Rows {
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
pub(crate) fn for_lanes(lanes: u32, visit: impl FnMut(usize)) {
    if lanes == u32::MAX {
        (0..LANES).for_each(visit)
    } else {
        bits(lanes).for_each(visit)
    }
}

/// A set of a block's threads: the lanes of each warp.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mask(pub(crate) [u32; WARPS]);

impl Mask {
    /// The first `count` threads.
    pub(crate) fn first(count: usize) -> Self {
        let lanes = |warp| !u32::MAX.unbounded_shl(count.saturating_sub(warp * LANES) as u32);
        Self(std::array::from_fn(lanes))
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, lanes| any | lanes) == 0
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.0.iter().map(|lanes| lanes.count_ones()).sum()
    }

    /// One bit for each warp that has a thread in the set.
    #[inline(always)]
    pub(crate) fn warp_set(&self) -> u32 {
        Row::from_fn(|warp| self.0[warp].into()).lanes_where(|lanes| lanes != 0)
    }

    /// Each warp that has a thread in the set, with its lanes.
    #[inline(always)]
    pub(crate) fn warps(&self) -> impl Iterator<Item = (usize, u32)> {
        bits(self.warp_set()).map(|warp| (warp, self.0[warp]))
    }

    pub(crate) fn threads(&self) -> impl Iterator<Item = usize> {
        self.warps()
            .flat_map(|(warp, lanes)| bits(lanes).map(move |lane| warp * LANES + lane))
    }

    pub(crate) fn first_thread(&self) -> usize {
        self.threads().next().unwrap_or(0)
    }
}

macro_rules! set_operator {
    ($operator:ident, $method:ident, |$a:ident, $b:ident| $lanes:expr) => {
        impl $operator for Mask {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for warp in 0..WARPS {
                    let ($a, $b) = (self.0[warp], other.0[warp]);
                    self.0[warp] = $lanes;
                }
                self
            }
        }
    };
}
set_operator!(BitOr, bitor, |a, b| a | b);
set_operator!(BitAnd, bitand, |a, b| a & b);
set_operator!(Sub, sub, |a, b| a & !b);

/// A destination followed by up to four arguments.
pub(crate) type Operands = [Rows; 5];

/// An operation applied to every thread in a mask.
pub(crate) type LaneFunction = Box<dyn Fn(&mut [Row], &Mask, &Operands) + Send + Sync>;

pub(crate) fn across_lanes(operation: Operation) -> LaneFunction {
    operation.build(AcrossLanes)
}

pub(crate) struct AcrossLanes;

impl Consumer for AcrossLanes {
    type Output = LaneFunction;

    fn simple<const N: usize>(
        self,
        function: impl Fn([u64; N]) -> u64 + Copy + Send + Sync + 'static,
    ) -> LaneFunction {
        Box::new(move |file, mask, operands| whole_rows(function, file, mask, operands))
    }

    fn costly(self, function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> LaneFunction {
        Box::new(move |file, mask, operands| {
            for (warp, lanes) in mask.warps() {
                let [dst, a, b, c, d] = operands.map(|rows| rows.of(warp));
                for i in bits(lanes) {
                    file[dst][i] = function([file[a][i], file[b][i], file[c][i], file[d][i]]);
                }
            }
        })
    }
}

vectorized! {
    fn whole_rows<const N: usize, F: Fn([u64; N]) -> u64 + Copy>(
        function: F,
        file: &mut [Row],
        mask: &Mask,
        operands: &Operands,
    ) {
        for (warp, lanes) in mask.warps() {
            let args: [&Row; N] = std::array::from_fn(|i| &file[operands[i + 1].of(warp)]);
            let mut result = Row::default();
            for lane in 0..LANES {
                result[lane] = function(std::array::from_fn(|i| args[i][lane]));
            }
            file[operands[0].of(warp)].blend(&result, lanes);
        }
    }
}
