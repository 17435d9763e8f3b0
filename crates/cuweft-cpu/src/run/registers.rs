//! The values of a block's threads.
//!
//! A slot has a row for each warp. It may also have a [`Pattern`], which then stands for the rows in
//! a span of threads, and is written out only when something needs the rows.

use std::hint::select_unpredictable;

use crate::lanes::{LANES, Row, Rows};
use crate::memory::OutOfMemory;
use crate::pattern::Pattern;
use crate::program::{Program, Slot};
use crate::threads::{Active, Span};

/// Rows at the start of the file, each for one operand that is the same in all threads.
const SCRATCH_ROWS: usize = 3;

/// A slot within a particular call.
#[derive(Clone, Copy)]
pub(super) struct Cell(usize);

#[derive(Clone, Copy)]
struct Known {
    pattern: Pattern,
    /// The threads for which it holds.
    span: Span,
    /// Whether the rows hold the same values.
    is_written: bool,
}

const UNKNOWN: Known = Known {
    pattern: Pattern::level(0),
    span: Span::EMPTY,
    is_written: true,
};

#[derive(Default)]
pub(super) struct Registers {
    /// Scratch rows, then those of the uniforms, the threads' special registers, and each call.
    pub(super) file: Vec<Row>,
    /// By cell.
    known: Vec<Known>,
    uniforms: usize,
    first_register: usize,
    warps: usize,
}

impl Registers {
    /// Makes room for a kernel, whose slots then hold nothing in particular.
    pub(super) fn prepare(&mut self, program: &Program, warps: usize) -> Result<(), OutOfMemory> {
        (self.uniforms, self.warps) = (program.uniforms.len(), warps);
        self.first_register = self.uniforms + program.thread_specials.len();
        self.known.clear();
        self.reserve(program.functions[0].registers)
    }

    pub(super) fn reserve(&mut self, registers: usize) -> Result<(), OutOfMemory> {
        let cells = self.first_register + registers;
        let rows = SCRATCH_ROWS + self.uniforms + (cells - self.uniforms) * self.warps;
        let missing = rows.saturating_sub(self.file.len());
        let refused = |_| OutOfMemory {
            bytes: rows * size_of::<Row>(),
            name: "registers".into(),
        };
        self.file.try_reserve(missing).map_err(refused)?;
        self.file.resize(self.file.len() + missing, Row::default());
        self.known.resize(self.known.len().max(cells), UNKNOWN);
        Ok(())
    }

    /// Drops the patterns that an earlier block left, so that nothing is spent on writing them out.
    pub(super) fn forget(&mut self) {
        self.known[self.first_register..].fill(UNKNOWN);
    }

    /// Where a slot is in a call whose callers have `outer` registers.
    #[inline(always)]
    pub(super) fn cell(&self, slot: Slot, outer: usize) -> Cell {
        let (Slot::Uniform(index) | Slot::Thread(index) | Slot::Register(index)) = slot;
        let is_uniform = matches!(slot, Slot::Uniform(_));
        let fixed = select_unpredictable(is_uniform, 0, self.uniforms);
        let is_register = matches!(slot, Slot::Register(_));
        let first = select_unpredictable(is_register, self.first_register + outer, fixed);
        Cell(first + index as usize)
    }

    #[inline(always)]
    fn rows(&self, Cell(cell): Cell) -> Rows {
        match cell.checked_sub(self.uniforms) {
            None => Rows::shared(SCRATCH_ROWS + cell),
            Some(index) => Rows::from(SCRATCH_ROWS + self.uniforms + index * self.warps),
        }
    }

    #[inline(always)]
    pub(super) fn value(&self, cell: Cell, thread: u32) -> u64 {
        let known = &self.known[cell.0];
        if known.span.covers(Span::of(thread)) {
            return known.pattern.at(thread);
        }
        let thread = thread as usize;
        self.file[self.rows(cell).of(thread / LANES)][thread % LANES]
    }

    /// The pattern that a cell's values follow in `threads`, if one is known.
    #[inline(always)]
    pub(super) fn pattern(&self, cell: Cell, threads: Span) -> Option<Pattern> {
        let known = &self.known[cell.0];
        if threads.len() == 1 {
            Some(Pattern::level(self.value(cell, threads.first())))
        } else if known.span.covers(threads) {
            Some(known.pattern.within(threads))
        } else {
            None
        }
    }

    /// The patterns of three cells, if all have one in `threads`.
    #[inline(always)]
    pub(super) fn patterns(&self, [a, b, c]: [Cell; 3], threads: Span) -> Option<[Pattern; 3]> {
        let known = [&self.known[a.0], &self.known[b.0], &self.known[c.0]];
        let holds = |index: usize| known[index].span.covers(threads);
        (holds(0) && holds(1) && holds(2))
            .then(|| [known[0].pattern, known[1].pattern, known[2].pattern])
    }

    #[inline(always)]
    pub(super) fn set_pattern(&mut self, cell: Cell, pattern: Pattern, threads: Span) {
        let known = &self.known[cell.0];
        if !known.is_written && !threads.covers(known.span) {
            self.write_out(cell, threads);
        }
        self.known[cell.0] = Known {
            pattern,
            span: threads,
            is_written: false,
        };
    }

    /// A cell's rows, for reading. They stay right for a thread until that thread writes the cell.
    #[inline(always)]
    pub(super) fn read(&mut self, cell: Cell) -> Rows {
        if !self.known[cell.0].is_written {
            self.write_out(cell, Span::EMPTY);
            self.known[cell.0].is_written = true;
        }
        self.rows(cell)
    }

    /// Rows with a cell's values in `threads`, right until the next operand at this `position`.
    #[inline(always)]
    pub(super) fn operand(&mut self, cell: Cell, threads: Span, position: usize) -> Rows {
        let known = &self.known[cell.0];
        let is_level = known.pattern.step == 0 && known.span.covers(threads);
        if !known.is_written && is_level && cell.0 >= self.uniforms {
            self.file[position] = Row::splat(known.pattern.start);
            return Rows::shared(position);
        }
        self.read(cell)
    }

    /// A cell's rows, in which all of `threads` must be given values before they read it again.
    #[inline(always)]
    pub(super) fn overwrite(&mut self, cell: Cell, threads: &Active) -> Rows {
        let known = &self.known[cell.0];
        let replaced = threads.whole_span().unwrap_or(Span::EMPTY);
        if !known.is_written && !replaced.covers(known.span) {
            self.write_out(cell, replaced);
        }
        self.known[cell.0] = UNKNOWN;
        self.rows(cell)
    }

    /// A cell's rows, for changing any of its values.
    pub(super) fn edit(&mut self, cell: Cell) -> Rows {
        let rows = self.read(cell);
        self.known[cell.0] = UNKNOWN;
        rows
    }

    #[inline(always)]
    fn write_out(&mut self, cell: Cell, except: Span) {
        let rows = self.rows(cell);
        write_pattern(&self.known[cell.0], except, &mut self.file, rows);
    }
}

vectorized! {
    fn write_pattern(known: &Known, except: Span, file: &mut [Row], rows: Rows) {
        let pattern = known.pattern;
        if rows.is_shared() {
            file[rows.of(0)] = Row::splat(pattern.start);
            return;
        }
        let rise = Row::ramp(pattern.step);
        for warp in known.span.warps() {
            let lanes = known.span.lanes(warp) & !except.lanes(warp);
            if lanes == 0 {
                continue;
            }
            let row = &mut file[rows.of(warp)];
            if let Some(band) = pattern.band() {
                row.blend(&Row::splat(pattern.start), lanes);
                row.blend(&Row::splat(pattern.after(1)), lanes & band.lanes(warp));
            } else {
                let first = pattern.after((warp * LANES) as u32);
                row.blend(&Row::from_fn(|lane| first.wrapping_add(rise[lane])), lanes);
            }
        }
    }
}
