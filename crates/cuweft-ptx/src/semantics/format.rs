//! Floating-point formats narrower than `f64`, by way of `f64`.
//!
//! Widening is exact. An operation then yields its exact result, or that result rounded to odd,
//! which keeps enough to round once more correctly. One routine, free of branches so that it
//! vectorizes, does that last rounding for every format and direction.

use super::{Mode, Rounding};
use crate::types::Type;

pub(super) const SIGN: u64 = 1 << 63;

#[inline(always)]
fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// Added to a number of less than 51 bits, this leaves the nearest whole number in the low bits. Unlike
/// a cast, that vectorizes.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// The signed integer nearest to a small `value`.
#[inline(always)]
pub(super) fn whole_bits(value: f64) -> u64 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits())
}

/// The value of a small signed integer.
#[inline(always)]
pub(super) fn small_float(bits: u64) -> f64 {
    f64::from_bits(bits.wrapping_add(ROUNDER.to_bits())) - ROUNDER
}

#[derive(Clone, Copy)]
pub(super) struct Format {
    fraction_bits: u32,
    bias: i64,
    pub(super) sign: u64,
    /// The largest finite magnitude.
    largest: u64,
    /// The magnitude of an infinity; no magnitude at all in a format that lacks them.
    infinity: u64,
}

impl Format {
    /// For `tf32`, the 19 bits that count.
    pub(super) fn of(ty: Type) -> Self {
        let (exponent_bits, fraction_bits) = match ty {
            Type::E4m3 => (4, 3),
            Type::E5m2 => (5, 2),
            Type::F16 => (5, 10),
            Type::BF16 => (8, 7),
            Type::TF32 => (8, 10),
            _ => (8, 23),
        };
        let sign = 1 << (exponent_bits + fraction_bits);
        let infinity = sign - (1 << fraction_bits);
        let (largest, infinity) = if ty == Type::E4m3 {
            (sign - 2, sign)
        } else {
            (infinity - 1, infinity)
        };
        Self {
            fraction_bits,
            bias: (1 << (exponent_bits - 1)) - 1,
            sign,
            largest,
            infinity,
        }
    }

    /// The NaN that a GPU produces.
    #[inline(always)]
    pub(super) fn nan(self) -> u64 {
        self.sign - 1
    }

    /// The `f64` NaN with the sign and payload of the NaN `bits`.
    pub(super) fn widen_nan(self, bits: u64) -> u64 {
        let payload = bits << (64 - self.fraction_bits) >> 12;
        u64::from(bits & self.sign != 0) << 63 | 0x7ff8 << 48 | payload
    }

    /// The NaN with the sign of an `f64` NaN, and as much of its payload as fits.
    pub(super) fn narrow_nan(self, bits: u64) -> u64 {
        let payload = (bits << 12 | SIGN) >> (64 - self.fraction_bits);
        ((bits >> 63) * self.sign) | self.infinity | payload
    }

    /// `bits`, or with `flush` a zero of the same sign in place of a subnormal.
    #[inline(always)]
    pub(super) fn flush(self, bits: u64, flush: bool) -> u64 {
        let smallest = u64::from(flush) << self.fraction_bits;
        if bits & (self.sign - 1) < smallest {
            bits & self.sign
        } else {
            bits
        }
    }

    #[inline(always)]
    pub(super) fn widen(self, bits: u64, flush: bool) -> f64 {
        let magnitude = self.flush(bits, flush) & (self.sign - 1);
        let shifted = f64::from_bits(magnitude << (52 - self.fraction_bits));
        let finite = shifted * power_of_two(1023 - self.bias);
        let special = if magnitude == self.infinity {
            f64::INFINITY
        } else {
            f64::NAN
        };
        let value = if magnitude > self.largest {
            special
        } else {
            finite
        };
        if bits & self.sign == 0 { value } else { -value }
    }

    /// Clamps, rounds and flushes `value` as `mode` says.
    #[inline(always)]
    pub(super) fn narrow(self, value: f64, mode: Mode) -> u64 {
        let value = clamp(value, mode);
        // Flushing judges a result as if the exponents went on below the normal range.
        let least = 1 - self.bias - i64::from(mode.flush);
        let exponent = ((value.abs().to_bits() >> 52) as i64 - 1023)
            .max(least)
            .min(256);
        let scaled = value * power_of_two(i64::from(self.fraction_bits) - exponent);
        let units = round(scaled, mode.rounding).abs() + power_of_two(52);
        let units = units.to_bits().wrapping_sub(power_of_two(52).to_bits());
        let binade = (exponent + self.bias - 1) << self.fraction_bits;
        let magnitude = binade.wrapping_add_unsigned(units).max(0) as u64;

        let rounds_outwards = !rounds_inwards(value.is_sign_negative(), mode.rounding);
        let overflows = (rounds_outwards | value.is_infinite()) & !mode.finite;
        let magnitude = magnitude.min(self.largest + u64::from(overflows));
        let sign = if value.is_sign_negative() {
            self.sign
        } else {
            0
        };
        if value.is_nan() {
            self.nan()
        } else {
            self.flush(sign | magnitude, mode.flush)
        }
    }
}

/// Applies `.sat` and `.relu`.
#[inline(always)]
pub(super) fn clamp(value: f64, mode: Mode) -> f64 {
    let to_zero = (mode.saturate | mode.relu) & (value <= 0.0) | mode.saturate & value.is_nan();
    let capped = if mode.saturate & (value > 1.0) {
        1.0
    } else {
        value
    };
    if to_zero { 0.0 } else { capped }
}

/// Rounds to a whole number.
#[inline(always)]
pub(super) fn round(value: f64, rounding: Option<Rounding>) -> f64 {
    let (magnitude, is_negative) = (value.abs(), value.is_sign_negative());
    let nearest = magnitude.round_ties_even();
    let is_tie = (rounding == Some(Rounding::NearestAway)) & (magnitude - nearest == 0.5);
    let more = rounds_inwards(!is_negative, rounding) & (rounding != Some(Rounding::Zero));
    let up = if more & (nearest < magnitude) | is_tie {
        nearest + 1.0
    } else {
        nearest
    };
    let less = rounds_inwards(is_negative, rounding) & (nearest > magnitude);
    (if less { nearest - 1.0 } else { up }).copysign(value)
}

/// Whether numbers of this sign are always rounded towards zero.
#[inline(always)]
fn rounds_inwards(is_negative: bool, rounding: Option<Rounding>) -> bool {
    let is = |direction| rounding == Some(direction);
    is(Rounding::Zero) | is(Rounding::Up) & is_negative | is(Rounding::Down) & !is_negative
}

/// `nearest + error` rounded to odd, where `error` is less than a unit in the last place.
#[inline(always)]
pub(super) fn to_odd(nearest: f64, error: f64) -> f64 {
    let towards_zero = nearest
        .to_bits()
        .wrapping_sub((nearest.to_bits() ^ error.to_bits()) >> 63);
    if error.abs() > 0.0 {
        f64::from_bits(towards_zero | 1)
    } else {
        nearest
    }
}

/// `a + b` rounded to odd. An exact zero takes the sign that `mode`'s direction gives it.
#[inline(always)]
pub(super) fn sum(a: f64, b: f64, mode: Mode) -> f64 {
    let nearest = a + b;
    let b_part = nearest - a;
    let error = (a - (nearest - b_part)) + (b - b_part);
    let negative_zero = (mode.rounding == Some(Rounding::Down)) & (nearest == 0.0);
    let zero_sign = if negative_zero {
        (a.to_bits() | b.to_bits()) & SIGN
    } else {
        0
    };
    f64::from_bits(to_odd(nearest, error).to_bits() | zero_sign)
}
