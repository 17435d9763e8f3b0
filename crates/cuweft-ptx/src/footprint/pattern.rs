//! The addresses that one instruction uses, thread by thread.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::linear::{AXES, BLOCK, GLOBAL, Interval, Linear, THREAD, gcd};
use super::region::{Facts, Region};

/// No buffer is this large, and sums of such offsets cannot overflow.
const MAX_OFFSET: i64 = 1 << 52;

/// `stride × i`, for each `i` from `first` to `last`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// The bytes from one step to the next.
    pub stride: i64,
    /// The first step.
    pub first: i64,
    /// The last step.
    pub last: i64,
}

impl Span {
    fn offsets(self) -> Interval {
        Interval::new(self.first, self.last).times(self.stride.into())
    }

    /// The number of steps.
    pub fn steps(self) -> i64 {
        self.last - self.first + 1
    }

    /// Whether it has every step that `other` has.
    pub fn holds(self, other: Span) -> bool {
        self.first <= other.first && other.last <= self.last
    }
}

/// How an address moves along one dimension of a launch, and which threads use it. Either the
/// global coordinate has a stride, or the other two do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axis {
    /// By the thread's place in its block.
    pub thread: Span,
    /// By the block's place in the grid.
    pub block: Span,
    /// By the thread's place in the grid.
    pub global: Span,
}

/// `bytes` bytes at `offset`, plus a step of each span.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// The constant part.
    pub offset: i64,
    /// The length of one access.
    pub bytes: u32,
    /// What depends on the thread, along x, y and z.
    pub axes: [Axis; 3],
    /// What depends on anything else, such as a loop or an index that was loaded.
    pub others: SmallVec<[Span; 2]>,
    /// Whether every thread within the axes' bounds is sure to make the access.
    pub is_certain: bool,
}

impl Pattern {
    pub(super) fn of(address: &Linear, bytes: u32, facts: &Facts, region: &Region) -> Option<Self> {
        let address = address.merged(facts.grid, facts.block);
        let fits = |range| Interval::new(-MAX_OFFSET, MAX_OFFSET).holds(range);
        let mut offset =
            Some(address.constant).filter(|&constant| fits(Interval::new(constant, constant)))?;
        let mut span = |unknown| {
            let (range, stride) = (facts.interval(unknown, region), address.factor(unknown));
            let (first, last) = (range.low as i64, range.high as i64);
            let fixed = if first == last { stride } else { 0 };
            fits(range.times(stride.into())).then(|| {
                offset += fixed * first;
                Span {
                    stride: stride - fixed,
                    first,
                    last,
                }
            })
        };
        let mut axes = [Axis::default(); 3];
        for (d, axis) in axes.iter_mut().enumerate() {
            *axis = Axis {
                thread: span(THREAD + d)?,
                block: span(BLOCK + d)?,
                global: span(GLOBAL + d)?,
            };
        }
        let others = address
            .terms
            .iter()
            .filter(|term| term.0 >= AXES)
            .map(|term| span(term.0));
        let mut others: SmallVec<[Span; 2]> = others.collect::<Option<_>>()?;
        others.retain(|span| span.stride != 0);
        // Bounds on both of its parts leave holes in the range of a global coordinate.
        let is_solid = |(axis, threads): (&Axis, u32)| {
            let is_whole = axis.thread.steps() == i64::from(threads) || axis.block.steps() == 1;
            let ends = [axis.block.first, axis.block.last].map(|block| block * i64::from(threads));
            let spans_the_blocks = (axis.global.first, axis.global.last)
                == (ends[0] + axis.thread.first, ends[1] + axis.thread.last);
            match (axis.global.stride, axis.thread.stride) {
                (0, 0) => is_whole || spans_the_blocks,
                (_, 0) => is_whole,
                _ => spans_the_blocks,
            }
        };
        let is_certain =
            !region.partial && others.is_empty() && axes.iter().zip(facts.block).all(is_solid);
        Some(Self {
            offset,
            bytes,
            axes,
            others,
            is_certain,
        })
    }

    /// The same pattern, `bytes` further on.
    #[inline]
    pub fn shifted(&self, bytes: i64) -> Self {
        Self {
            offset: self.offset + bytes,
            others: SmallVec::from_slice(&self.others),
            ..*self
        }
    }

    fn spans(&self) -> impl Iterator<Item = Span> {
        let axes = self
            .axes
            .iter()
            .flat_map(|axis| [axis.global, axis.block, axis.thread]);
        axes.chain(self.others.iter().copied())
            .filter(|span| span.stride != 0)
    }

    /// The smallest range that holds every byte that it may touch.
    pub fn extent(&self) -> Range<i64> {
        let start = Interval::new(self.offset, self.offset + i64::from(self.bytes));
        let all = self
            .spans()
            .fold(start, |sum, span| sum.plus(span.offsets()));
        all.low as i64..all.high as i64
    }

    /// If it keeps to rows with gaps between them: the distance from one row to the next, and a
    /// range that holds its part of one of them.
    pub fn rows(&self) -> Option<(i64, Range<i64>)> {
        let pitch = self.spans().map(|span| span.stride.abs()).max()?;
        let within = self.spans().filter(|span| span.stride.abs() != pitch);
        let start = Interval::new(self.offset, self.offset + i64::from(self.bytes));
        let row = within.fold(start, |sum, span| sum.plus(span.offsets()));
        (row.high - row.low < pitch.into()).then_some((pitch, row.low as i64..row.high as i64))
    }

    /// Whether it is sure to touch every byte of its [extent](Self::extent).
    pub fn fills_extent(&self) -> bool {
        let mut spans: SmallVec<[Span; 4]> = self.spans().collect();
        spans.sort_unstable_by_key(|span| span.stride.abs());
        let grow = |filled: i64, span: &Span| {
            (span.stride.abs() <= filled).then(|| filled + span.stride.abs() * (span.steps() - 1))
        };
        self.is_certain && spans.iter().try_fold(self.bytes.into(), grow).is_some()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {}", self.bytes, self.offset)?;
        let axes = self.axes.iter().zip(["x", "y", "z"]).flat_map(|(axis, d)| {
            [
                ("global.", d, axis.global),
                ("block.", d, axis.block),
                ("thread.", d, axis.thread),
            ]
        });
        let others = self.others.iter().map(|&span| ("any", "", span));
        for (name, d, span) in axes.chain(others).filter(|term| term.2.stride != 0) {
            write!(
                f,
                " + {}·{name}{d}[{}..={}]",
                span.stride, span.first, span.last
            )?;
        }
        Ok(())
    }
}

/// Addresses in terms of who uses them, for comparing the accesses of two kernels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sweep {
    /// The constant part.
    pub offset: i64,
    /// The length of one access.
    pub bytes: u32,
    /// The coordinates that together identify an owner, such as a thread or a block.
    pub owners: SmallVec<[Span; 3]>,
    /// Everything else that the address depends on.
    pub others: SmallVec<[Span; 3]>,
}

impl Sweep {
    /// The smallest range that holds what an owner with coordinates of zero would touch.
    pub fn extent_of_first_owner(&self) -> Range<i64> {
        let start = Interval::new(self.offset, self.offset + i64::from(self.bytes));
        let all = (self.others.iter()).fold(start, |sum, span| sum.plus(span.offsets()));
        all.low as i64..all.high as i64
    }

    /// Whether every byte that both touch has the same owner in both.
    pub fn keeps_owners(&self, other: &Sweep) -> bool {
        // The distance between two addresses, and the distances at which they share a byte.
        let mut gap = Interval::new(1 - i64::from(other.bytes), i64::from(self.bytes) - 1).plus(
            Interval::new(self.offset - other.offset, self.offset - other.offset),
        );
        let mirrored = other.others.iter().map(|span| Span {
            stride: -span.stride,
            ..*span
        });
        let free: SmallVec<[Span; 6]> = self.others.iter().copied().chain(mirrored).collect();
        let mut differences = SmallVec::<[Span; 3]>::new();
        for (a, b) in self.owners.iter().zip(&other.owners) {
            // An owner that is alone on its axis fits any stride.
            let stride = if a.steps() == 1 { b.stride } else { a.stride };
            if b.steps() > 1 && b.stride != stride {
                return false;
            }
            let [a_part, b_part] =
                [a, b].map(|span| i128::from(span.stride - stride) * i128::from(span.first));
            gap = gap.plus(Interval::new(a_part - b_part, a_part - b_part));
            differences.push(Span {
                stride,
                first: a.first - b.last,
                last: a.last - b.first,
            });
        }
        differences.sort_unstable_by_key(|span| span.stride.abs());
        while let Some(difference) = differences.pop() {
            let below = Span {
                last: difference.last.min(-1),
                ..difference
            };
            let above = Span {
                first: difference.first.max(1),
                ..difference
            };
            let can_meet = |apart: &Span| {
                let rest = differences.iter().chain(&free).copied();
                apart.steps() > 0
                    && can_cancel(gap.plus(apart.offsets()), rest, difference.stride.abs())
            };
            if [below, above].iter().any(can_meet) {
                return false;
            }
        }
        true
    }
}

/// Whether a value in `near` plus a step of each span may be zero. Spans coarser than `fine` only
/// reach multiples of their common stride.
fn can_cancel(mut near: Interval, spans: impl Iterator<Item = Span>, fine: i64) -> bool {
    let (mut far, mut period) = (Interval::new(0, 0), 0);
    for span in spans {
        if span.stride.abs() > fine {
            far = far.plus(span.offsets());
            period = gcd(period, span.stride.unsigned_abs());
        } else {
            near = near.plus(span.offsets());
        }
    }
    let (wanted, period) = (near.meet(far.times(-1)), i128::from(period.max(1)));
    wanted.high.div_euclid(period) * period >= wanted.low
}
