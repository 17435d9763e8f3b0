//! Loads and stores whose addresses rise evenly over neighbouring threads. Checking both ends checks
//! them all. Whatever is in doubt is left to [`access`](super::access), which also reports faults.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::registers::Registers;
use super::step::Running;
use super::window::Stride;
use crate::Use;
use crate::lanes::{LANES, Row, for_lanes};
use crate::memory::Word;
use crate::pattern::Pattern;
use crate::program::{Access, Slot};
use crate::threads::{Active, Span};

/// One access, apart from the width of its words.
struct Walk<'a> {
    stride: Stride<'a>,
    kind: Use,
    is_signed: bool,
    slots: &'a [Slot],
    /// The registers of the running call's callers.
    outer: usize,
    threads: &'a Active,
}

impl Running<'_> {
    /// Reads into `slots` or writes them, or returns `None` having done nothing.
    #[inline(always)]
    pub(super) fn strided(
        &mut self,
        access: &Access,
        kind: Use,
        slots: &[Slot],
        threads: &Active,
    ) -> Option<()> {
        let span = threads.whole_span()?;
        let base = self.pattern(access.base, span)?;
        if base.band().is_some() || self.worker.checker.is_some() {
            return None;
        }
        let address = |thread| access.generic()(base.after(thread));
        let first = address(span.first());
        let step = address(span.first() + 1).wrapping_sub(first).cast_signed();
        let bytes = slots.len() as u64 * u64::from(access.ty.bytes());
        let outer = self.at.frame.first_register;
        let (mut reach, registers, _) = self.reach();
        let window = reach.find(first, bytes).ok()?;
        let walk = Walk {
            stride: window.stride(first, step, bytes, span)?,
            kind,
            is_signed: access.ty.is_signed(),
            slots,
            outer,
            threads,
        };
        match access.ty.bytes() {
            1 => walk.run::<AtomicU8>(registers),
            2 => walk.run::<AtomicU16>(registers),
            4 => walk.run::<AtomicU32>(registers),
            _ => walk.run::<AtomicU64>(registers),
        }
        Some(())
    }
}

impl Walk<'_> {
    fn run<W: Word>(&self, registers: &mut Registers) {
        let (span, width) = (self.threads.span(), size_of::<W>());
        for (element, &slot) in self.slots.iter().enumerate() {
            let cell = registers.cell(slot, self.outer);
            let words = Words {
                all: self.stride.bytes.words::<W>(),
                first: self.stride.first / width + element,
                step: self.stride.step / width as isize,
                span,
            };
            let only = &words.all[words.first];
            match (self.kind, words.step) {
                (Use::Read, 0) => {
                    let value = only.get_extended(self.is_signed);
                    registers.set_pattern(cell, Pattern::level(value), span);
                }
                (Use::Read, _) => {
                    let first = registers.overwrite(cell, self.threads);
                    let rows = &mut registers.file[first.of(0)..];
                    if self.is_signed {
                        words.load(rows, W::get_signed);
                    } else {
                        words.load(rows, W::get);
                    }
                }
                (_, 0) => only.set(registers.value(cell, span.last())),
                (_, _) => {
                    let rows = registers.operand(cell, span, 0);
                    for warp in span.warps() {
                        let row = &registers.file[rows.of(warp)];
                        words.each(warp, |lane, word| word.set(row[lane]));
                    }
                }
            }
        }
    }
}

/// A word for each thread of a span.
struct Words<'a, W> {
    all: &'a [W],
    first: usize,
    step: isize,
    span: Span,
}

impl<W: Word> Words<'_, W> {
    #[inline(always)]
    fn load(&self, rows: &mut [Row], get: impl Fn(&W) -> u64) {
        for warp in self.span.warps() {
            let row = &mut rows[warp];
            self.each(warp, |lane, word| row[lane] = get(word));
        }
    }

    /// Calls `visit` with each lane of `warp` that is in the span, and its word.
    #[inline(always)]
    fn each(&self, warp: usize, mut visit: impl FnMut(usize, &W)) {
        let threads = (warp * LANES) as isize - self.span.first() as isize;
        let start = self.first.wrapping_add_signed(threads * self.step);
        match self.span.lanes(warp) {
            u32::MAX if self.step == 1 => {
                let words = &self.all[start..][..LANES];
                for_lanes(u32::MAX, |lane| visit(lane, &words[lane]));
            }
            lanes => for_lanes(lanes, |lane| {
                let index = start.wrapping_add_signed(lane as isize * self.step);
                visit(lane, &self.all[index]);
            }),
        }
    }
}
