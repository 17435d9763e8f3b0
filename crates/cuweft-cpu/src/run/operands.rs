//! The running call's view of the registers, and the instructions that touch nothing else.

use super::registers::Cell;
use super::step::Running;
use crate::lanes::{Row, Rows};
use crate::pattern::Pattern;
use crate::program::{Computation, Slot};
use crate::threads::{Active, Mask, Span};

impl Running<'_> {
    #[inline(always)]
    pub(super) fn cell(&self, slot: Slot) -> Cell {
        let outer = self.at.frame.first_register;
        self.block.registers.cell(slot, outer)
    }

    #[inline(always)]
    pub(super) fn pattern(&self, slot: Slot, threads: Span) -> Option<Pattern> {
        self.block.registers.pattern(self.cell(slot), threads)
    }

    pub(super) fn value(&self, slot: Slot, thread: usize) -> u64 {
        self.block.registers.value(self.cell(slot), thread as u32)
    }

    #[inline(always)]
    pub(super) fn read(&mut self, slot: Slot) -> Rows {
        self.block.registers.read(self.cell(slot))
    }

    #[inline(always)]
    pub(super) fn operand(&mut self, slot: Slot, threads: &Active, position: usize) -> Rows {
        let cell = self.cell(slot);
        self.block.registers.operand(cell, threads.span(), position)
    }

    #[inline(always)]
    pub(super) fn overwrite(&mut self, slot: Slot, threads: &Active) -> Rows {
        self.block.registers.overwrite(self.cell(slot), threads)
    }

    /// Gives the threads of each warp the value that `value` makes of their lanes.
    pub(super) fn set(&mut self, slot: Slot, threads: &Mask, value: impl Fn(u32) -> u64) {
        let rows = self.block.registers.edit(self.cell(slot));
        for (warp, lanes) in threads.warps() {
            self.block.registers.file[rows.of(warp)].blend(&Row::splat(value(lanes)), lanes);
        }
    }

    #[inline(always)]
    pub(super) fn compute(&mut self, computation: &Computation, threads: &Active) {
        let (function, [a, b, c]) = (&*computation.function, computation.args);
        let (dst, args) = (
            self.cell(computation.dst),
            [self.cell(a), self.cell(b), self.cell(c)],
        );
        let (registers, span) = (&mut self.block.registers, threads.span());
        if threads.whole_span().is_some() && computation.fourth.is_none() {
            if span.len() == 1 {
                let value = |index: usize| registers.value(args[index], span.first());
                let result = function.once(value(0), value(1), value(2));
                return registers.set_pattern(dst, Pattern::level(result), span);
            }
            if let Some(args) = registers.patterns(args, span)
                && let Some(result) =
                    computation
                        .rule
                        .apply(|a, b, c| function.once(a, b, c), args, span)
            {
                return registers.set_pattern(dst, result, span);
            }
        }
        let a = registers.operand(args[0], span, 0);
        let b = registers.operand(args[1], span, 1);
        let c = registers.operand(args[2], span, 2);
        let d = computation.fourth.map_or(a, |slot| self.read(slot));
        let registers = &mut self.block.registers;
        let dst = registers.overwrite(dst, threads);
        function.apply(&mut registers.file, threads, &[dst, a, b, c, d]);
    }

    /// Whether `threads` pass a guard, if it is known that they agree.
    #[inline(always)]
    pub(super) fn verdict(
        &self,
        threads: Span,
        (predicate, negated): (Slot, bool),
    ) -> Option<bool> {
        let pattern = self.pattern(predicate, threads)?;
        (pattern.step & 1 == 0).then_some((pattern.start & 1 == 1) != negated)
    }

    /// Those of `threads` whose `predicate` is true, or with `negated` false.
    #[inline(always)]
    pub(super) fn passing(&mut self, threads: &Active, (predicate, negated): (Slot, bool)) -> Mask {
        let all_if = |is_true: bool| u32::from(is_true).wrapping_neg();
        if let Some(pattern) = self.pattern(predicate, threads.span())
            && let Some(band) = pattern.band()
        {
            let outside = all_if((pattern.start & 1 == 1) != negated);
            let differs = all_if(pattern.step & 1 == 1);
            return threads.filter(|warp| outside ^ band.lanes(warp) & differs);
        }
        let (rows, file) = (self.read(predicate), &self.block.registers.file);
        threads.filter(
            #[inline(always)]
            |warp| file[rows.of(warp)].true_lanes() ^ all_if(negated),
        )
    }

    /// Those of `threads` that have the same bits under `mask` in `slot` as the first, and those bits.
    pub(super) fn alike(&mut self, threads: &Mask, slot: Slot, mask: u64) -> (Active, u64) {
        let value = self.value(slot, threads.first_thread()) & mask;
        let (rows, file) = (self.read(slot), &self.block.registers.file);
        let alike =
            threads.filter(|warp| file[rows.of(warp)].lanes_where(|other| other & mask == value));
        (Active::new(alike).expect("the first is like itself"), value)
    }
}
