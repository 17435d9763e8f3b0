//! Who last touched each word of some memory during a launch.

const PAGE_BYTES: usize = 1024;
const THREAD_BITS: u32 = 10;
const STRONG: u64 = 1 << THREAD_BITS;
const PC_SHIFT: u32 = THREAD_BITS + 1;

/// The most instructions that a kernel and its functions may have.
pub(crate) const MAX_INSTRUCTIONS: usize = 1 << (32 - PC_SHIFT);

/// An access: its epoch, which also tells its block, then its instruction, strength and thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Stamp(u64);

impl Stamp {
    pub(super) fn new(epoch: u32, pc: usize, is_strong: bool, thread: usize) -> Self {
        Self(
            u64::from(epoch) << 32
                | (pc as u64) << PC_SHIFT
                | (u64::from(is_strong) * STRONG)
                | thread as u64,
        )
    }

    #[inline(always)]
    pub(super) fn plus_threads(self, threads: usize) -> Self {
        Self(self.0 + threads as u64)
    }

    #[inline(always)]
    pub(super) fn is_none(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(super) fn epoch(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub(super) fn pc(self) -> usize {
        self.0 as u32 as usize >> PC_SHIFT
    }

    #[inline(always)]
    pub(super) fn is_strong(self) -> bool {
        self.0 & STRONG != 0
    }

    #[inline(always)]
    pub(super) fn thread(self) -> usize {
        (self.0 % STRONG) as usize
    }

    /// Whether `other` differs in its thread at most.
    #[inline(always)]
    pub(super) fn is_with(self, other: Self) -> bool {
        self.0 ^ other.0 < STRONG
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cell {
    pub(super) write: Stamp,
    pub(super) reads: [Stamp; 2],
}

/// Its cells are as wide as the narrowest access so far.
#[derive(Default)]
struct Page {
    cells: Vec<Cell>,
    /// The logarithm of a cell's bytes.
    shift: u32,
}

#[derive(Default)]
pub(super) struct Shadow(Vec<Page>);

impl Shadow {
    /// The cells for an aligned access of at most 32 bytes.
    #[inline(always)]
    pub(super) fn cells(&mut self, offset: usize, bytes: usize) -> &mut [Cell] {
        let (index, shift) = (offset / PAGE_BYTES, bytes.trailing_zeros());
        if !self
            .0
            .get(index)
            .is_some_and(|page| page.shift <= shift && !page.cells.is_empty())
        {
            self.refine(index, shift);
        }
        let page = &mut self.0[index];
        &mut page.cells[(offset % PAGE_BYTES) >> page.shift..][..bytes >> page.shift]
    }

    #[cold]
    fn refine(&mut self, index: usize, shift: u32) {
        if self.0.len() <= index {
            self.0.resize_with(index + 1, Page::default);
        }
        let old = &self.0[index];
        let cells = if old.cells.is_empty() {
            vec![Cell::default(); PAGE_BYTES >> shift]
        } else {
            (0..PAGE_BYTES >> shift)
                .map(|i| old.cells[i << shift >> old.shift])
                .collect()
        };
        self.0[index] = Page { cells, shift };
    }

    /// Calls `visit` with the offset and width of every cell, in order.
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, usize, &Cell)) {
        for (index, page) in self.0.iter().enumerate() {
            for (i, cell) in page.cells.iter().enumerate() {
                visit(
                    index * PAGE_BYTES + (i << page.shift),
                    1 << page.shift,
                    cell,
                );
            }
        }
    }
}
