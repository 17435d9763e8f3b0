//! Who last touched each word of some memory during a launch.

use crate::lanes::LANES;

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

impl Cell {
    /// The cell of one lane, given that of its warp's first.
    #[inline(always)]
    fn of_lane(self, lane: usize) -> Self {
        let shift = |stamp: Stamp| {
            if stamp.is_none() {
                stamp
            } else {
                stamp.plus_threads(lane)
            }
        };
        Self {
            write: shift(self.write),
            reads: self.reads.map(shift),
        }
    }
}

/// Its words are as wide as the narrowest access so far.
#[derive(Default)]
struct Page {
    cells: Vec<Cell>,
    /// The logarithm of a word's bytes.
    shift: u32,
    /// So far whole warps have taken consecutive words in lane order, so one cell stands for 32.
    is_by_warp: bool,
}

impl Page {
    fn word(&self, index: usize) -> Cell {
        if self.is_by_warp {
            self.cells[index / LANES].of_lane(index % LANES)
        } else {
            self.cells[index]
        }
    }
}

#[derive(Default)]
pub(super) struct Shadow(Vec<Page>);

impl Shadow {
    #[inline(always)]
    fn page(&mut self, offset: usize) -> &mut Page {
        let index = offset / PAGE_BYTES;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, Page::default);
        }
        &mut self.0[index]
    }

    /// The cells for an aligned access of at most 32 bytes.
    #[inline(always)]
    pub(super) fn cells(&mut self, offset: usize, bytes: usize) -> &mut [Cell] {
        let (page, shift) = (self.page(offset), bytes.trailing_zeros());
        if page.cells.is_empty() || page.is_by_warp || page.shift > shift {
            refine(page, shift);
        }
        &mut page.cells[(offset % PAGE_BYTES) >> page.shift..][..bytes >> page.shift]
    }

    /// The one cell for 32 consecutive words of `bytes`, if their page still allows that.
    pub(super) fn warp_cell(&mut self, offset: usize, bytes: usize) -> Option<&mut Cell> {
        let (page, shift) = (self.page(offset), bytes.trailing_zeros());
        if !offset.is_multiple_of(LANES * bytes) {
            return None;
        }
        if page.cells.is_empty() {
            let cells = vec![Cell::default(); (PAGE_BYTES >> shift) / LANES];
            *page = Page {
                cells,
                shift,
                is_by_warp: true,
            };
        }
        (page.is_by_warp && page.shift == shift)
            .then(|| &mut page.cells[((offset % PAGE_BYTES) >> shift) / LANES])
    }

    /// Calls `visit` with the offset and width of every word of the pages in use, in order.
    pub(super) fn for_each(&self, mut visit: impl FnMut(usize, usize, Cell)) {
        for (index, page) in self
            .0
            .iter()
            .enumerate()
            .filter(|(_, page)| !page.cells.is_empty())
        {
            for i in 0..PAGE_BYTES >> page.shift {
                visit(
                    index * PAGE_BYTES + (i << page.shift),
                    1 << page.shift,
                    page.word(i),
                );
            }
        }
    }
}

/// Gives each word of at most `1 << shift` bytes a cell of its own.
#[cold]
fn refine(page: &mut Page, shift: u32) {
    *page = if page.cells.is_empty() {
        Page {
            cells: vec![Cell::default(); PAGE_BYTES >> shift],
            shift,
            is_by_warp: false,
        }
    } else {
        let shift = shift.min(page.shift);
        let cells = (0..PAGE_BYTES >> shift).map(|i| page.word(i << shift >> page.shift));
        Page {
            cells: cells.collect(),
            shift,
            is_by_warp: false,
        }
    };
}
