//! Whether two members' uses of the same bytes stay within a thread, or within a block.

use std::sync::Arc;

use cuweft_ptx::compose::{Leader, Seat};
use cuweft_ptx::footprint::{Axis, Pattern, Span, Sweep};

use crate::schedule::Seating;
use crate::survey::unit::{Touch, Traced, Unit};

/// How far apart the threads are that use the same byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    Thread,
    Block,
    Grid,
}

/// A touch, in terms of the threads that make it in its lane.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Seated {
    pub seating: Seating,
    /// The blocks of the lane that its member uses.
    pub blocks: u32,
    /// Counted from `origin` in the store.
    pub pattern: Option<Arc<Pattern>>,
    pub origin: i64,
}

impl Seating {
    /// A launch on the threads that it was written for.
    pub(crate) fn natural(traced: &Traced<'_>) -> Self {
        let (grid, block) = (traced.shape().grid, traced.shape().block);
        let seat = if traced.is_flat() {
            Seat::Spread(block[0])
        } else {
            Seat::Whole
        };
        Self {
            seat,
            grid,
            block,
            leader: None,
        }
    }

    pub(crate) fn blocks(&self, traced: &Traced<'_>) -> u32 {
        match self.seat {
            Seat::Whole => self.grid.iter().product(),
            Seat::Spread(per_block) => traced.threads().div_ceil(per_block.into()).max(1) as u32,
        }
    }

    /// Puts a flat launch's threads on those that `stored` their elements, if that is one each.
    pub(crate) fn following(stored: &Seated, threads: u64) -> Option<Self> {
        let pattern = stored
            .pattern
            .as_ref()
            .filter(|pattern| pattern.fills_extent())?;
        let spans = pattern.axes.map(|axis| axis.global);
        let elements = (pattern.extent().end - pattern.extent().start) / i64::from(pattern.bytes);
        let is_plain = |span: &Span| {
            span.first == 0 && span.stride >= 0 && span.stride % i64::from(pattern.bytes) == 0
        };
        let is_one_each = spans.iter().map(|span| span.steps()).product::<i64>() == elements;
        let by_global = pattern.axes.iter().all(|axis| !is_split(axis));
        let Seating {
            seat, grid, block, ..
        } = stored.seating;
        (seat == Seat::Whole
            && by_global
            && spans.iter().all(is_plain)
            && is_one_each
            && elements as u64 == threads)
            .then(|| {
                let extent = spans.map(|span| span.steps() as u32);
                let strides = spans.map(|span| (span.stride / i64::from(pattern.bytes)) as u32);
                Self {
                    seat,
                    grid,
                    block,
                    leader: Some(Leader {
                        grid,
                        block,
                        extent,
                        strides,
                    }),
                }
            })
    }
}

/// Whether the address depends on the thread or the block other than through their sum.
fn is_split(axis: &Axis) -> bool {
    axis.thread.stride != 0 || axis.block.stride != 0
}

impl Seated {
    pub(crate) fn new(unit: &Unit<'_>, touch: &Touch, seating: Seating) -> Self {
        let origin = touch.origin.and_then(|origin| i64::try_from(origin).ok());
        let own = origin.and(unit.access(touch).pattern.as_ref());
        Self {
            seating,
            blocks: seating.blocks(unit.code()),
            pattern: match seating.leader {
                Some(leader) => own.and_then(|own| led(own, &leader)).map(Arc::new),
                None => own.cloned(),
            },
            origin: origin.filter(|_| own.is_some()).unwrap_or(0),
        }
    }

    pub(crate) fn reach(&self, other: &Self) -> Reach {
        let by_block = || {
            let same_numbering = self.numbering() == other.numbering();
            Some(same_numbering && self.by_block()?.keeps_owners(&other.by_block()?))
        };
        if self
            .by_thread(other)
            .is_some_and(|[a, b]| a.keeps_owners(&b))
        {
            Reach::Thread
        } else if self.blocks.max(other.blocks) == 1 || by_block() == Some(true) {
            Reach::Block
        } else {
            Reach::Grid
        }
    }

    /// The grid, if its blocks are not simply counted along x.
    fn numbering(&self) -> Option<[u32; 3]> {
        Some(self.seating.grid).filter(|grid| grid[1..] != [1, 1])
    }

    /// Both sweeps with threads as owners, if a thread has the same coordinates in both.
    fn by_thread(&self, other: &Self) -> Option<[Sweep; 2]> {
        let (a, b) = (self.pattern.as_ref()?, other.pattern.as_ref()?);
        let same_block = self.seating.block == other.seating.block;
        let comparable = match self.seating.seat {
            Seat::Whole => same_block && self.numbering() == other.numbering(),
            Seat::Spread(_) => same_block || !is_split(&a.axes[0]) && !is_split(&b.axes[0]),
        };
        let sweep = |(own, origin): (&Arc<Pattern>, i64)| {
            let mut sweep = unowned(own, origin);
            for (d, axis) in own.axes.iter().enumerate() {
                match is_split(&a.axes[d]) || is_split(&b.axes[d]) {
                    true => sweep.owners.extend(parts(axis, self.seating.block[d])),
                    false => sweep.owners.push(axis.global),
                }
            }
            sweep
        };
        (comparable && self.seating.seat == other.seating.seat)
            .then(|| [(a, self.origin), (b, other.origin)].map(sweep))
    }

    /// Its sweep with the lane's blocks as owners.
    pub(crate) fn by_block(&self) -> Option<Sweep> {
        let pattern = self.pattern.as_ref()?;
        let mut sweep = unowned(pattern, self.origin);
        for (d, axis) in pattern.axes.iter().enumerate() {
            let own = self.seating.block[d];
            let [block, thread] = parts(axis, own);
            match self.seating.seat {
                Seat::Spread(per_block) if d == 0 && per_block != own => {
                    let (span, together) = match is_split(axis) {
                        true if per_block % own != 0 => return None,
                        true => (block, per_block / own),
                        false => (axis.global, per_block),
                    };
                    let [owner, within] = grouped(span, together.into());
                    sweep.owners.push(owner);
                    sweep.others.push(within);
                    sweep.others.extend(is_split(axis).then_some(thread));
                }
                Seat::Spread(_) | Seat::Whole => {
                    sweep.owners.push(block);
                    sweep.others.push(thread);
                }
            }
        }
        Some(sweep)
    }

    /// Whether every thread that makes `other` is sure to have made this, a touch of the same run.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let (Some(own), Some(theirs)) = (&self.pattern, &other.pattern) else {
            return false;
        };
        let same_block = self.seating.block == other.seating.block;
        let covers = |d: usize| {
            let (own, theirs) = (own.axes[d], theirs.axes[d]);
            let has_no_holes =
                own.thread.steps() == i64::from(self.seating.block[d]) || own.block.steps() == 1;
            own.global.holds(theirs.global)
                && (has_no_holes || same_block && own.thread.holds(theirs.thread))
        };
        own.is_certain && (0..3).all(covers)
    }
}

fn unowned(pattern: &Pattern, origin: i64) -> Sweep {
    Sweep {
        offset: origin + pattern.offset,
        bytes: pattern.bytes,
        others: pattern.others.iter().copied().collect(),
        ..Sweep::default()
    }
}

/// An axis in terms of the block and the thread alone.
fn parts(axis: &Axis, threads: u32) -> [Span; 2] {
    let block = axis.block.stride + axis.global.stride * i64::from(threads);
    [
        Span {
            stride: block,
            ..axis.block
        },
        Span {
            stride: axis.thread.stride + axis.global.stride,
            ..axis.thread
        },
    ]
}

/// A span as groups of `size` steps, and the steps within a group.
fn grouped(span: Span, size: i64) -> [Span; 2] {
    let (first, last) = (span.first / size, span.last / size);
    match first == last {
        true => [
            Span {
                stride: 0,
                first,
                last,
            },
            span,
        ],
        false => [
            Span {
                stride: span.stride * size,
                first,
                last,
            },
            Span {
                first: 0,
                last: size - 1,
                ..span
            },
        ],
    }
}

/// A flat launch's pattern, in the coordinates of the launch whose threads run it.
fn led(own: &Pattern, leader: &Leader) -> Option<Pattern> {
    let along = Some(own.axes[0]).filter(|axis| !is_split(axis))?.global;
    let threads: i64 = leader
        .extent
        .iter()
        .map(|&extent| i64::from(extent))
        .product();
    let axes = std::array::from_fn(|d| {
        let (last, size) = (i64::from(leader.extent[d]) - 1, i64::from(leader.block[d]));
        Axis {
            thread: Span {
                stride: 0,
                first: 0,
                last: last.min(size - 1),
            },
            block: Span {
                stride: 0,
                first: 0,
                last: last / size,
            },
            global: Span {
                stride: along.stride * i64::from(leader.strides[d]),
                first: 0,
                last,
            },
        }
    });
    let is_certain = own.is_certain && along.stride != 0 && along.steps() == threads;
    Some(Pattern {
        axes,
        is_certain,
        ..own.clone()
    })
}
