//! Sets of a block's threads.

use std::ops::{BitAnd, BitOr, Deref, Range, Sub};

use crate::lanes::{LANES, Row, WARPS, bits};

/// Neighbouring threads of a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    start: u16,
    end: u16,
}

impl Span {
    pub(crate) const EMPTY: Self = Self::new(0, 0);
    pub(crate) const ALL: Self = Self::new(0, (WARPS * LANES) as u32);

    #[inline(always)]
    pub(crate) const fn new(start: u32, end: u32) -> Self {
        Self {
            start: start as u16,
            end: end as u16,
        }
    }

    #[inline(always)]
    pub(crate) fn of(thread: u32) -> Self {
        Self::new(thread, thread + 1)
    }

    #[inline(always)]
    pub(crate) fn first(self) -> u32 {
        self.start.into()
    }

    #[inline(always)]
    pub(crate) fn last(self) -> u32 {
        u32::from(self.end) - 1
    }

    #[inline(always)]
    pub(crate) fn len(self) -> u32 {
        (self.end - self.start).into()
    }

    #[inline(always)]
    pub(crate) fn covers(self, other: Self) -> bool {
        (self.start <= other.start) & (other.end <= self.end)
    }

    #[inline(always)]
    pub(crate) fn meets(self, other: Self) -> bool {
        (self.start < other.end) & (other.start < self.end)
    }

    #[inline(always)]
    pub(crate) fn warps(self) -> Range<usize> {
        usize::from(self.start) / LANES..usize::from(self.end).div_ceil(LANES)
    }

    #[inline(always)]
    pub(crate) fn lanes(self, warp: usize) -> u32 {
        let from = |thread: u16| {
            u32::MAX.unbounded_shl(u32::from(thread).saturating_sub((warp * LANES) as u32))
        };
        from(self.start) & !from(self.end)
    }
}

/// Threads that run an instruction together. There is at least one.
#[derive(Clone, Copy)]
pub(crate) struct Active {
    mask: Mask,
    span: Span,
    count: u32,
}

impl Active {
    #[inline(always)]
    pub(crate) fn new(mask: Mask) -> Option<Self> {
        let (low, high) = (bits(mask.warps).next()?, mask.warps.ilog2() as usize);
        let start = (low * LANES) as u32 + mask.lanes[low].trailing_zeros();
        let end = ((high + 1) * LANES) as u32 - mask.lanes[high].leading_zeros();
        Some(Self {
            span: Span::new(start, end),
            count: mask.warps().map(|(_, lanes)| lanes.count_ones()).sum(),
            mask,
        })
    }

    /// From the first of them to the last.
    #[inline(always)]
    pub(crate) fn span(&self) -> Span {
        self.span
    }

    /// Their span, if they fill it.
    #[inline(always)]
    pub(crate) fn whole_span(&self) -> Option<Span> {
        (self.count == self.span.len()).then_some(self.span)
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.count
    }
}

impl Deref for Active {
    type Target = Mask;

    #[inline(always)]
    fn deref(&self) -> &Mask {
        &self.mask
    }
}

/// A set of a block's threads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mask {
    lanes: [u32; WARPS],
    /// A bit for each warp that has lanes.
    warps: u32,
}

impl Mask {
    #[inline(always)]
    fn new(lanes: [u32; WARPS]) -> Self {
        let warps = Row::from_fn(|warp| lanes[warp].into()).lanes_where(|lanes| lanes != 0);
        Self { lanes, warps }
    }

    pub(crate) fn of(span: Span) -> Self {
        let mut mask = Self::default();
        for warp in span.warps() {
            mask.set(warp, span.lanes(warp));
        }
        mask
    }

    #[inline(always)]
    pub(crate) fn lanes(&self, warp: usize) -> u32 {
        self.lanes[warp]
    }

    #[inline(always)]
    pub(crate) fn set(&mut self, warp: usize, lanes: u32) {
        self.lanes[warp] = lanes;
        self.warps = self.warps & !(1 << warp) | u32::from(lanes != 0) << warp;
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.warps == 0
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> u32 {
        self.lanes.iter().map(|lanes| lanes.count_ones()).sum()
    }

    /// One bit for each warp that has a thread in the set.
    #[inline(always)]
    pub(crate) fn warp_set(&self) -> u32 {
        self.warps
    }

    /// Each warp that has a thread in the set, with its lanes.
    #[inline(always)]
    pub(crate) fn warps(&self) -> impl Iterator<Item = (usize, u32)> {
        bits(self.warps).map(|warp| (warp, self.lanes[warp]))
    }

    pub(crate) fn threads(&self) -> impl Iterator<Item = usize> {
        self.warps()
            .flat_map(|(warp, lanes)| bits(lanes).map(move |lane| warp * LANES + lane))
    }

    pub(crate) fn first_thread(&self) -> usize {
        self.threads().next().unwrap_or(0)
    }

    /// Its threads that are among the lanes that `select` gives for their warp.
    #[inline(always)]
    pub(crate) fn filter(&self, select: impl Fn(usize) -> u32) -> Self {
        let mut kept = Self::default();
        for (warp, lanes) in self.warps() {
            kept.set(warp, lanes & select(warp));
        }
        kept
    }

    #[inline(always)]
    fn combine(mut self, other: Self, combine: impl Fn(u32, u32) -> u32) -> [u32; WARPS] {
        for warp in 0..WARPS {
            self.lanes[warp] = combine(self.lanes[warp], other.lanes[warp]);
        }
        self.lanes
    }
}

impl BitOr for Mask {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self {
            lanes: self.combine(other, |a, b| a | b),
            warps: self.warps | other.warps,
        }
    }
}

impl BitAnd for Mask {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        if self.warps & other.warps == 0 {
            Self::default()
        } else {
            Self::new(self.combine(other, |a, b| a & b))
        }
    }
}

impl Sub for Mask {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        if self.warps & other.warps == 0 {
            self
        } else {
            Self::new(self.combine(other, |a, b| a & !b))
        }
    }
}
