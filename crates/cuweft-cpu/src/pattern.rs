//! Values that follow a pattern from thread to thread, and the operations that keep it.
//!
//! Most of a kernel's instructions compute indices, addresses and bounds tests, whose results are
//! the same in every thread, rise evenly, or change at one thread. Evaluating such an instruction in
//! two or three threads gives its result in all. A [`Rule`] only says when that is so; the values
//! still come from the operation's one definition.

use cuweft_ptx::Type;
use cuweft_ptx::semantics::{IntOp, Operation};

use crate::threads::Span;

/// A value for each thread of a block. As in a register, bits above the value's type mean nothing.
///
/// A *line* is `start + step * thread`, wrapping. A *band* is `start + step` in the threads of a span
/// and `start` elsewhere. Either is *level* if its step is 0.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) start: u64,
    pub(crate) step: u64,
    /// Empty for a line.
    band: Span,
}

impl Pattern {
    #[inline(always)]
    pub(crate) const fn line(start: u64, step: u64) -> Self {
        Self {
            start,
            step,
            band: Span::EMPTY,
        }
    }

    #[inline(always)]
    pub(crate) const fn level(value: u64) -> Self {
        Self::line(value, 0)
    }

    /// The line that has these values in `thread` and the next.
    #[inline(always)]
    fn through(thread: u32, value: u64, next: u64) -> Self {
        let step = next.wrapping_sub(value);
        Self::line(value.wrapping_sub(step.wrapping_mul(thread.into())), step)
    }

    #[inline(always)]
    fn stepping(band: Span, inside: u64, outside: u64) -> Self {
        Self {
            start: outside,
            step: inside.wrapping_sub(outside),
            band: if inside == outside { Span::EMPTY } else { band },
        }
    }

    /// The threads that stand out, if it is a band.
    #[inline(always)]
    pub(crate) fn band(self) -> Option<Span> {
        (self.band != Span::EMPTY).then_some(self.band)
    }

    /// The value after so many steps.
    #[inline(always)]
    pub(crate) fn after(self, steps: u32) -> u64 {
        self.start
            .wrapping_add(self.step.wrapping_mul(steps.into()))
    }

    #[inline(always)]
    pub(crate) fn at(self, thread: u32) -> u64 {
        let is_inside = |band: Span| band.covers(Span::of(thread)).into();
        self.after(self.band().map_or(thread, is_inside))
    }

    /// The same pattern, simpler if only `threads` matter.
    #[inline(always)]
    pub(crate) fn within(self, threads: Span) -> Self {
        match self.band() {
            Some(band) if band.covers(threads) => Self::level(self.after(1)),
            Some(band) if !band.meets(threads) => Self::level(self.start),
            Some(_) | None => self,
        }
    }
}

/// An integer type, as a way to map its values in order onto all of `u64`.
#[derive(Clone, Copy)]
pub(crate) struct Scale {
    unused_bits: u8,
    is_signed: bool,
}

impl Scale {
    fn of(ty: Type) -> Self {
        Self {
            unused_bits: 64 - ty.bits().min(64) as u8,
            is_signed: ty.is_signed(),
        }
    }

    #[inline(always)]
    fn key(self, value: u64) -> u64 {
        value << self.unused_bits ^ u64::from(self.is_signed) << 63
    }

    #[inline(always)]
    fn extend(self, value: u64) -> u64 {
        (self.key(value) >> self.unused_bits).wrapping_sub(self.key(0) >> self.unused_bits)
    }

    /// Where a line stands in the first and the last of `threads`, unless it wraps between them.
    #[inline(always)]
    fn ends(self, line: Pattern, threads: Span) -> Option<[i128; 2]> {
        let first = i128::from(self.key(line.after(threads.first())));
        let step = (line.step << self.unused_bits).cast_signed();
        let last = first + i128::from(step) * i128::from(threads.len() - 1);
        u64::try_from(last).is_ok().then_some([first, last])
    }

    /// How far `a` is above `b` in the first and the last of `threads`.
    #[inline(always)]
    fn gaps(self, a: Pattern, b: Pattern, threads: Span) -> Option<[i128; 2]> {
        let (a, b) = (self.ends(a, threads)?, self.ends(b, threads)?);
        Some([a[0] - b[0], a[1] - b[1]])
    }
}

/// What an operation makes of arguments `a`, `b` and `c` that are lines.
#[derive(Clone, Copy)]
pub(crate) enum Rule {
    /// Nothing regular.
    None,
    /// A line.
    Sum,
    /// A line, if `a` or `b` is level.
    Product,
    /// A line, if `a` or `b` is level and neither wraps.
    WideProduct(Scale),
    /// A line, if `b` is level.
    Shift,
    /// A line, if `c` is level.
    Choice,
    /// A line, if `a` wraps in neither type.
    Resized { from: Scale, to: Scale },
    /// A line, if `a` and `b` do not cross.
    Extreme(Scale),
    /// A band, since it depends only on which of `a` and `b` is greater.
    Order(Scale),
    /// Level, if `b` is and both ends agree, since it never turns back.
    Quotient(Scale),
    /// A line, if `b` is level and the result rises as far as `a` does.
    Remainder(Scale),
    /// As a remainder, if `b` has only its lowest bits set.
    Masked(Scale),
}

impl Rule {
    pub(crate) fn of(operation: Operation) -> Self {
        use IntOp::*;
        match operation {
            Operation::Move(_) => Self::Sum,
            Operation::Select(_) => Self::Choice,
            Operation::Int(op, ty) if ty.is_integer() => match op {
                Add | Sub | Neg | Not => Self::Sum,
                Mul | Mad => Self::Product,
                MulWide => Self::WideProduct(Scale::of(ty)),
                Shl => Self::Shift,
                Min | Max => Self::Extreme(Scale::of(ty)),
                Shr | Div => Self::Quotient(Scale::of(ty)),
                Rem => Self::Remainder(Scale::of(ty)),
                And => Self::Masked(Scale::of(ty)),
                _ => Self::None,
            },
            Operation::Compare(_, ty, _) if ty.is_integer() => Self::Order(Scale::of(ty)),
            Operation::Convert { to, from, mode }
                if to.is_integer() && from.is_integer() && !mode.saturate =>
            {
                Self::resized(from, to)
            }
            Operation::Int(..)
            | Operation::Float(..)
            | Operation::Compare(..)
            | Operation::Convert { .. } => Self::None,
        }
    }

    pub(crate) fn resized(from: Type, to: Type) -> Self {
        Self::Resized {
            from: Scale::of(from),
            to: Scale::of(to),
        }
    }

    /// The pattern that `function` makes of `args` in `threads`, if it makes one.
    #[inline(always)]
    pub(crate) fn apply(
        self,
        function: impl Fn(u64, u64, u64) -> u64,
        [a, b, c]: [Pattern; 3],
        threads: Span,
    ) -> Option<Pattern> {
        if a.step | b.step | c.step == 0 {
            return Some(Pattern::level(function(a.start, b.start, c.start)));
        }
        if a.band().is_some() | b.band().is_some() | c.band().is_some() {
            return of_bands(function, [a, b, c].map(|arg| arg.within(threads)));
        }
        let at = |thread| function(a.after(thread), b.after(thread), c.after(thread));
        let (first, is_scaling) = (threads.first(), a.step == 0 || b.step == 0);
        let stays = |scale: Scale, line| scale.ends(line, threads).is_some();
        let is_line = match self {
            Self::None => false,
            Self::Sum => true,
            Self::Product => is_scaling,
            Self::WideProduct(scale) => is_scaling && stays(scale, a) && stays(scale, b),
            Self::Shift => b.step == 0,
            Self::Choice => c.step == 0,
            Self::Resized { from, to } => {
                let value = |thread| from.extend(a.after(thread));
                stays(from, a) && stays(to, Pattern::through(first, value(first), value(first + 1)))
            }
            Self::Extreme(scale) => !crosses(scale.gaps(a, b, threads)?),
            Self::Order(scale) => return Some(order(at, scale.gaps(a, b, threads)?, threads)),
            Self::Quotient(scale) => {
                let value = (b.step == 0 && stays(scale, a)).then(|| at(first))?;
                return (value == at(threads.last())).then_some(Pattern::level(value));
            }
            Self::Masked(scale) if !is_low_mask(b.start, scale) => false,
            Self::Remainder(scale) | Self::Masked(scale) => {
                let [from, to] = scale.ends(a, threads).filter(|_| b.step == 0)?;
                let key = |thread| i128::from(scale.key(at(thread)));
                key(threads.last()) - key(first) == to - from
            }
        };
        if !is_line {
            return None;
        }
        Some(Pattern::through(first, at(first), at(first + 1)))
    }
}

#[inline(always)]
fn is_low_mask(value: u64, scale: Scale) -> bool {
    (value & value.wrapping_add(1)) << scale.unused_bits == 0
}

#[inline(always)]
fn crosses([first, last]: [i128; 2]) -> bool {
    first.min(last) <= 0 && first.max(last) >= 0
}

/// Any function of bands with one span, and of level values, is such a band too.
#[inline(always)]
fn of_bands(function: impl Fn(u64, u64, u64) -> u64, [a, b, c]: [Pattern; 3]) -> Option<Pattern> {
    let band = a.band().or(b.band()).or(c.band());
    let fits = |arg: Pattern| arg.step == 0 || Some(arg.band) == band;
    let after = |steps| function(a.after(steps), b.after(steps), c.after(steps));
    (fits(a) && fits(b) && fits(c))
        .then(|| Pattern::stepping(band.unwrap_or(Span::EMPTY), after(1), after(0)))
}

/// The result of comparing two lines that are `gaps` apart at the ends of `threads`.
#[inline(always)]
fn order(at: impl Fn(u32) -> u64, gaps: [i128; 2], threads: Span) -> Pattern {
    let (first, before) = (threads.first(), at(threads.first()));
    if gaps[0] == gaps[1] || !crosses(gaps) {
        return Pattern::level(before);
    }
    // The lines meet at the thread `reached`, or just before it.
    let distance = gaps[0].unsigned_abs() * u128::from(threads.len() - 1);
    let whole = gaps[0].abs_diff(gaps[1]);
    let reached = first + distance.div_ceil(whole) as u32;
    let (there, after) = (at(reached), at(threads.last()));
    if before == after {
        Pattern::stepping(Span::of(reached), there, before)
    } else {
        let change = reached + u32::from(there == before);
        Pattern::stepping(Span::new(first, change), before, after)
    }
}
