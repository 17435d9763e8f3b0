//! Integer and bit operations.

use super::format::{small_float, whole_bits};
use super::{Consumer, IntOp, Outcomes, Overshoot, Permutation};
use crate::types::Type;

/// An integer type as masks, so that one closure serves every type without branching.
#[derive(Clone, Copy)]
pub(crate) struct Width {
    mask: u64,
    sign: u64,
}

impl Width {
    #[inline]
    pub(crate) fn of(ty: Type) -> Self {
        let bits = if ty == Type::Pred {
            1
        } else {
            ty.bits().min(64)
        };
        Self {
            mask: u64::MAX >> (64 - bits),
            sign: u64::from(ty.is_signed()) << (bits - 1),
        }
    }

    /// Orders the type's values as unsigned numbers.
    #[inline(always)]
    fn key(self, value: u64) -> u64 {
        (value & self.mask) ^ self.sign
    }

    #[inline(always)]
    pub(crate) fn extend(self, value: u64) -> u64 {
        self.key(value).wrapping_sub(self.sign)
    }

    /// The number that `value` stands for.
    pub(super) fn number(self, value: u64) -> i128 {
        i128::from(self.key(value)) - i128::from(self.sign)
    }

    /// The type's value nearest to `number`, extended.
    pub(super) fn saturate(self, number: i128) -> u64 {
        number.clamp(-i128::from(self.sign), i128::from(self.mask - self.sign)) as u64
    }
}

#[inline(always)]
fn low(value: u64) -> u64 {
    value & 0xffff_ffff
}

pub(super) fn build<C: Consumer>(op: IntOp, ty: Type, consumer: C) -> C::Output {
    use IntOp::*;
    let (width, bits) = (Width::of(ty), ty.bits().min(64));
    match op {
        Add => simple!(consumer, |[a, b]| a.wrapping_add(b)),
        Sub => simple!(consumer, |[a, b]| a.wrapping_sub(b)),
        Mul if bits <= 32 => simple!(consumer, |[a, b]| low(a) * low(b)),
        Mad if bits <= 32 => simple!(consumer, |[a, b, c]| (low(a) * low(b)).wrapping_add(c)),
        Mad => simple!(consumer, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        MulWide if ty == Type::S32 => {
            simple!(
                consumer,
                |[a, b]| (i64::from(a as i32) * i64::from(b as i32)) as u64
            )
        }
        Mul | MulWide => simple!(consumer, |[a, b]| width
            .extend(a)
            .wrapping_mul(width.extend(b))),
        MulHi if bits <= 32 => {
            simple!(consumer, |[a, b]| width
                .extend(a)
                .wrapping_mul(width.extend(b))
                >> bits)
        }
        Abs => simple!(consumer, |[a]| (width.extend(a) as i64).unsigned_abs()),
        Neg => simple!(consumer, |[a]| a.wrapping_neg()),
        Min => simple!(consumer, |[a, b]| if width.key(a) < width.key(b) {
            a
        } else {
            b
        }),
        Max => simple!(consumer, |[a, b]| if width.key(a) > width.key(b) {
            a
        } else {
            b
        }),
        And => simple!(consumer, |[a, b]| a & b),
        Or => simple!(consumer, |[a, b]| a | b),
        Xor => simple!(consumer, |[a, b]| a ^ b),
        Not => simple!(consumer, |[a]| !a),
        Shl => simple!(consumer, |[a, b]| if low(b) < 64 {
            a << (b & 63)
        } else {
            0
        }),
        Shr if ty.is_signed() => {
            simple!(
                consumer,
                |[a, b]| (width.extend(a) as i64 >> low(b).min(63)) as u64
            )
        }
        Shr => simple!(consumer, |[a, b]| if low(b) < 64 {
            (a & width.mask) >> (b & 63)
        } else {
            0
        }),
        Pack => simple!(consumer, |[a, b]| a & width.mask | b.wrapping_shl(bits)),
        MulHi => consumer
            .costly(move |[a, b, ..]| (width.number(a).wrapping_mul(width.number(b)) >> 64) as u64),
        Div if bits <= 32 => simple!(consumer, |[a, b]| divide_narrow(width, a, b).0),
        Rem if bits <= 32 => simple!(consumer, |[a, b]| divide_narrow(width, a, b).1),
        Div => consumer.costly(move |[a, b, ..]| divide(width, a, b).0),
        Rem => consumer.costly(move |[a, b, ..]| divide(width, a, b).1),
        AddSat => {
            consumer.costly(move |[a, b, ..]| width.saturate(width.number(a) + width.number(b)))
        }
        SubSat => {
            consumer.costly(move |[a, b, ..]| width.saturate(width.number(a) - width.number(b)))
        }
        Carry => simple!(consumer, |[a, b, c]| {
            (a & b | (a | b) & !a.wrapping_add(b).wrapping_add(c & 1)) >> (bits - 1) & 1
        }),

        Mul24Lo => consumer.costly(move |[a, b, ..]| product24(ty, a, b)),
        Mul24Hi => consumer.costly(move |[a, b, ..]| product24(ty, a, b) >> 16),
        Sad => {
            consumer.costly(move |[a, b, c, _]| width.key(a).abs_diff(width.key(b)).wrapping_add(c))
        }
        Popc => consumer.costly(move |[a, ..]| (a & width.mask).count_ones().into()),
        Clz => {
            consumer.costly(move |[a, ..]| ((a & width.mask).leading_zeros() + bits - 64).into())
        }
        Brev => consumer.costly(move |[a, ..]| a.reverse_bits() >> (64 - bits)),
        Bfind => consumer.costly(move |[a, ..]| top_bit(width, a).map_or(u64::MAX, u64::from)),
        BfindShiftAmount => consumer.costly(move |[a, ..]| {
            top_bit(width, a).map_or(u64::MAX, |bit| (bits - 1 - bit).into())
        }),
        Bfe => consumer.costly(move |[a, b, c, _]| extract(ty, a, b as u8, c as u8)),
        Bfi => consumer.costly(|[a, b, c, d]| {
            let field = ones((d as u8).into()).unbounded_shl((c as u8).into());
            b & !field | a.unbounded_shl((c as u8).into()) & field
        }),
        Fns => consumer.costly(|[a, b, c, _]| nth_set_bit(a as u32, b as u32, c as i32)),
        Bmsk(rule) => consumer.costly(move |[a, b, ..]| ones(rule.apply(b)) << rule.apply(a)),
        Szext(rule) => consumer.costly(move |[a, b, ..]| extract(ty, a, 0, rule.apply(b) as u8)),
        ShfLeft(rule) => simple!(consumer, |[a, b, c]| (b << 32 | low(a)) << rule.apply(c)
            >> 32),
        ShfRight(rule) => simple!(consumer, |[a, b, c]| (b << 32 | low(a)) >> rule.apply(c)),
        Prmt(mode) => consumer.costly(move |[a, b, c, _]| permute(b << 32 | low(a), c, mode)),
        Lop3 => simple!(consumer, |[a, b, c, table]| look_up(a, b, c, table)),
        Dp4a(other) => consumer.costly(move |[a, b, c, _]| dot(4, (a, ty), (b, other), c)),
        Dp2a(other) => consumer.costly(move |[a, b, c, _]| dot(2, (a, ty), (b, other), c)),
    }
}

pub(super) fn compare<C: Consumer>(outcomes: Outcomes, ty: Type, consumer: C) -> C::Output {
    let width = Width::of(ty);
    simple!(consumer, |[a, b]| outcomes.of(width.key(a), width.key(b)))
}

impl Overshoot {
    #[inline(always)]
    fn apply(self, position: u64) -> u32 {
        match self {
            Self::Clamp => (position as u32).min(32),
            Self::Wrap => position as u32 & 31,
        }
    }
}

fn ones(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

/// Quotient and remainder. The ISA leaves division by zero open; an H100 gives all ones.
#[inline]
fn divide(width: Width, a: u64, b: u64) -> (u64, u64) {
    let (a, b) = (width.extend(a), width.extend(b));
    if b == 0 {
        (u64::MAX, u64::MAX)
    } else if width.sign == 0 {
        (a / b, a % b)
    } else {
        (
            (a as i64).wrapping_div(b as i64) as u64,
            (a as i64).wrapping_rem(b as i64) as u64,
        )
    }
}

/// [`divide`] for at most 32 bits, which vectorizes. No such quotient is so near a whole number that
/// rounding it to `f64` would cross one.
#[inline(always)]
fn divide_narrow(width: Width, a: u64, b: u64) -> (u64, u64) {
    let (a, b) = (width.extend(a), width.extend(b));
    let quotient = whole_bits((small_float(a) / small_float(b)).trunc());
    if b == 0 {
        (u64::MAX, u64::MAX)
    } else {
        (quotient, a.wrapping_sub(quotient.wrapping_mul(b)))
    }
}

/// The `len` bits from `start` up, extended as `ty` is. Bits beyond the type repeat its sign.
fn extract(ty: Type, value: u64, start: u8, len: u8) -> u64 {
    let shifted = (Width::of(ty).number(value) >> start.min(127)) as u64;
    let mask = ones(len.into());
    let sign = if ty.is_signed() { mask ^ mask >> 1 } else { 0 };
    Width { mask, sign }.extend(shifted)
}

fn product24(ty: Type, a: u64, b: u64) -> u64 {
    extract(ty, a, 0, 24).wrapping_mul(extract(ty, b, 0, 24))
}

/// The highest bit that differs from the sign.
fn top_bit(width: Width, value: u64) -> Option<u32> {
    let number = width.number(value);
    (if number < 0 { !number } else { number }).checked_ilog2()
}

fn nth_set_bit(mask: u32, base: u32, offset: i32) -> u64 {
    let mut set = (0..32).filter(|bit| mask >> bit & 1 == 1);
    let skip = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        0 => set.find(|&bit| bit == base),
        1.. => set.filter(|&bit| bit >= base).nth(skip),
        _ => set.rev().filter(|&bit| bit <= base).nth(skip),
    };
    found.map_or(u64::MAX, u64::from)
}

#[inline]
fn permute(bytes: u64, control: u64, mode: Option<Permutation>) -> u64 {
    let first = control & 3;
    let select = |i: u64| match mode {
        None => control >> (4 * i) & 15,
        Some(Permutation::Forward) => first + i,
        Some(Permutation::Backward) => first.wrapping_sub(i) & 7,
        Some(Permutation::Replicate8) => first,
        Some(Permutation::ClampLeft) => first.max(i),
        Some(Permutation::ClampRight) => first.min(i),
        Some(Permutation::Replicate16) => (first & 1) * 2 + (i & 1),
    };
    (0..4).fold(0, |result, i| {
        let byte = (bytes >> (8 * (select(i) & 7))) as i8;
        let byte = if select(i) & 8 == 0 { byte } else { byte >> 7 };
        result | u64::from(byte as u8) << (8 * i)
    })
}

#[inline(always)]
fn look_up(a: u64, b: u64, c: u64, table: u64) -> u64 {
    let choose = |by: u64, set: u64, clear: u64| by & set | !by & clear;
    let row = |i: u32| (table >> i & 1).wrapping_neg();
    let pair = |i| choose(c, row(i + 1), row(i));
    choose(a, choose(b, pair(6), pair(4)), choose(b, pair(2), pair(0)))
}

/// The dot product of `terms` equal fields of `a` with as many bytes of `b`, plus `sum`.
fn dot(terms: u8, a: (u64, Type), b: (u64, Type), sum: u64) -> u64 {
    let len = 32 / terms;
    let term = |i| extract(a.1, a.0, i * len, len).wrapping_mul(extract(b.1, b.0, i * 8, 8));
    (0..terms).map(term).fold(sum, u64::wrapping_add)
}
