//! Floating-point arithmetic.
//!
//! `f32` and `f64` rounded to nearest use the host's own instructions. Everything else narrower
//! than `f64` goes through [`Format`], and `f64` in other directions through a software library.

use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

use super::format::{Format, SIGN, small_float, sum, whole_bits};
use super::{Class, Consumer, FloatOp, Mode, Outcomes, Rounding};
use crate::types::Type;

const QUIET: u64 = 1 << 51;
const DEFAULT_NAN: u64 = 0xfff8 << 48;

#[inline(always)]
pub(super) fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

#[inline(always)]
pub(super) fn double(bits: u64) -> f64 {
    f64::from_bits(bits)
}

/// Single precision has one NaN.
#[inline(always)]
fn from_single(value: f32) -> u64 {
    if value.is_nan() {
        0x7fff_ffff
    } else {
        value.to_bits().into()
    }
}

/// Double precision passes on the first NaN among `args`.
#[inline(always)]
pub(super) fn from_double<const N: usize>(value: f64, args: [u64; N]) -> u64 {
    let mut nan = DEFAULT_NAN;
    for i in (0..N).rev() {
        nan = if double(args[i]).is_nan() {
            args[i] | QUIET
        } else {
            nan
        };
    }
    if value.is_nan() { nan } else { value.to_bits() }
}

pub(super) fn build<C: Consumer>(op: FloatOp, ty: Type, mode: Mode, consumer: C) -> C::Output {
    let nearest = matches!(mode.rounding, None | Some(Rounding::Nearest));
    match ty {
        Type::F64 if nearest => nearest_double(op, mode, consumer),
        Type::F64 => consumer.costly(move |args| directed_double(op, mode, args)),
        Type::F32 if nearest && !(mode.flush || mode.saturate) => plain_single(op, mode, consumer),
        _ => narrow(op, Format::of(ty), mode, consumer),
    }
}

pub(super) fn compare<C: Consumer>(is: Outcomes, ty: Type, mode: Mode, consumer: C) -> C::Output {
    let (format, flush) = (Format::of(ty), mode.flush);
    match ty {
        Type::F64 => simple!(consumer, |[a, b]| is.of(double(a), double(b))),
        Type::F32 if !flush => simple!(consumer, |[a, b]| is.of(single(a), single(b))),
        _ => simple!(consumer, |[a, b]| is
            .of(format.widen(a, flush), format.widen(b, flush))),
    }
}

fn plain_single<C: Consumer>(op: FloatOp, mode: Mode, consumer: C) -> C::Output {
    match op {
        FloatOp::Add => simple!(consumer, |[a, b]| from_single(single(a) + single(b))),
        FloatOp::Sub => simple!(consumer, |[a, b]| from_single(single(a) - single(b))),
        FloatOp::Mul => simple!(consumer, |[a, b]| from_single(single(a) * single(b))),
        FloatOp::Div => simple!(consumer, |[a, b]| from_single(single(a) / single(b))),
        FloatOp::Fma => {
            simple!(consumer, |[a, b, c]| from_single(
                single(a).mul_add(single(b), single(c))
            ))
        }
        FloatOp::Rcp => simple!(consumer, |[a]| from_single(1.0 / single(a))),
        FloatOp::Sqrt => simple!(consumer, |[a]| from_single(single(a).sqrt())),
        FloatOp::Neg => simple!(consumer, |[a]| from_single(-single(a))),
        FloatOp::Abs => simple!(consumer, |[a]| from_single(single(a).abs())),
        FloatOp::Min | FloatOp::Max => simple!(consumer, |[a, b]| {
            from_single(extreme(op, single(a).into(), single(b).into()) as f32)
        }),
        _ => narrow(op, Format::of(Type::F32), mode, consumer),
    }
}

fn narrow<C: Consumer>(op: FloatOp, format: Format, mode: Mode, consumer: C) -> C::Output {
    use FloatOp::*;
    macro_rules! widened {
        (|$($arg:ident),*| $value:expr) => {
            simple!(consumer, |[$($arg),*]| {
                $(let $arg = format.widen($arg, mode.flush);)*
                format.narrow($value, mode)
            })
        };
    }
    // Products of these formats are exact in f64. Quotients and roots are not, but never come
    // near enough to a narrow value or a tie for the first rounding to matter.
    match op {
        Add | Sub => widened!(|a, b| sum(a, if op == Sub { -b } else { b }, mode)),
        Mul => widened!(|a, b| a * b),
        Fma => widened!(|a, b, c| sum(a * b, c, mode)),
        Div | DivApprox => widened!(|a, b| {
            let reciprocal_underflows =
                (op == DivApprox) & (b.abs() > 1.0 / f64::from(f32::MIN_POSITIVE));
            a / if reciprocal_underflows {
                b * f64::INFINITY
            } else {
                b
            }
        }),
        Rcp => widened!(|a| 1.0 / a),
        Sqrt | Rsqrt => widened!(|a| if op == Sqrt { a.sqrt() } else { 1.0 / a.sqrt() }),
        Abs | Neg => widened!(|a| if op == Abs { a.abs() } else { -a }),
        Min | Max | MinNan | MaxNan => widened!(|a, b| extreme(op, a, b)),
        Ex2 => widened!(|a| exp2(a)),
        CopySign => simple!(consumer, |[a, b]| a & format.sign | b & !format.sign),
        Lg2 | Sin | Cos | Tanh => {
            let function: fn(f64) -> f64 = match op {
                Lg2 => f64::log2,
                Sin => f64::sin,
                Cos => f64::cos,
                _ => f64::tanh,
            };
            consumer
                .costly(move |[a, ..]| format.narrow(function(format.widen(a, mode.flush)), mode))
        }
        Test(class) => consumer.costly(move |[a, ..]| class.holds(single(a).classify())),
    }
}

fn nearest_double<C: Consumer>(op: FloatOp, mode: Mode, consumer: C) -> C::Output {
    use FloatOp::*;
    match op {
        Add => simple!(consumer, |[a, b]| from_double(
            double(a) + double(b),
            [b, a]
        )),
        Sub => simple!(consumer, |[a, b]| from_double(
            double(a) - double(b),
            [b, a]
        )),
        Mul => simple!(consumer, |[a, b]| from_double(
            double(a) * double(b),
            [b, a]
        )),
        Div => simple!(consumer, |[a, b]| from_double(
            double(a) / double(b),
            [a, b]
        )),
        Fma => simple!(consumer, |[a, b, c]| {
            from_double(double(a).mul_add(double(b), double(c)), [b, c, a])
        }),
        Neg => simple!(consumer, |[a]| from_double(-double(a), [a])),
        Abs => simple!(consumer, |[a]| from_double(double(a).abs(), [a])),
        CopySign => simple!(consumer, |[a, b]| a & SIGN | b & !SIGN),
        Min | Max => simple!(consumer, |[a, b]| from_double(
            extreme(op, double(a), double(b)),
            [b, a]
        )),
        Rcp | Rsqrt if mode.flush => consumer.costly(move |[a, ..]| coarse(op, a)),
        Test(class) => consumer.costly(move |[a, ..]| class.holds(double(a).classify())),
        _ => consumer.costly(move |[a, ..]| from_double(root_or_reciprocal(op, double(a)), [a])),
    }
}

fn root_or_reciprocal(op: FloatOp, value: f64) -> f64 {
    match op {
        FloatOp::Sqrt => value.sqrt(),
        FloatOp::Rsqrt => value.sqrt().recip(),
        _ => value.recip(),
    }
}

/// `rcp.approx.ftz.f64` and `rsqrt.approx.ftz.f64`, which work on the upper 32 bits alone.
fn coarse(op: FloatOp, bits: u64) -> u64 {
    let upper = |bits: u64| {
        bits & if double(bits).is_subnormal() {
            SIGN
        } else {
            u64::MAX << 32
        }
    };
    let value = root_or_reciprocal(op, double(upper(bits)));
    if value.is_nan() {
        0x7fff_ffff << 32
    } else {
        upper(value.to_bits())
    }
}

fn directed_double(op: FloatOp, mode: Mode, [a, b, c, _]: [u64; 4]) -> u64 {
    let round = match mode.rounding {
        Some(Rounding::Up) => Round::TowardPositive,
        Some(Rounding::Down) => Round::TowardNegative,
        _ => Round::TowardZero,
    };
    let [x, y, z, one] = [a, b, c, 1f64.to_bits()].map(|bits| Double::from_bits(bits.into()));
    let (result, nans) = match op {
        FloatOp::Add => (x.add_r(y, round), [b, a, 0]),
        FloatOp::Sub => (x.sub_r(y, round), [b, a, 0]),
        FloatOp::Mul => (x.mul_r(y, round), [b, a, 0]),
        FloatOp::Fma => (x.mul_add_r(y, z, round), [b, c, a]),
        FloatOp::Div => (x.div_r(y, round), [a, b, 0]),
        FloatOp::Rcp => (one.div_r(x, round), [a, 0, 0]),
        _ => return from_double(directed_root(double(a), round), [a]),
    };
    from_double(double(result.value.to_bits() as u64), nans)
}

fn directed_root(value: f64, round: Round) -> f64 {
    let root = value.sqrt();
    // Scaling keeps the residual of a tiny value from underflowing.
    let scale = if value < 1.0 { 2f64.powi(128) } else { 1.0 };
    let excess = (root * scale).mul_add(root * scale, -value * scale * scale);
    match round {
        Round::TowardPositive if excess < 0.0 => root.next_up(),
        Round::TowardNegative | Round::TowardZero if excess > 0.0 => root.next_down(),
        _ => root,
    }
}

/// The minimum or maximum, with -0 below +0.
#[inline(always)]
fn extreme(op: FloatOp, a: f64, b: f64) -> f64 {
    let wants_less = matches!(op, FloatOp::Min | FloatOp::MinNan);
    let keeps_nan = matches!(op, FloatOp::MinNan | FloatOp::MaxNan);
    let less = (a < b) | (a == b) & a.is_sign_negative();
    let unordered = a.is_nan() | b.is_nan();
    let first = if unordered {
        a.is_nan() == keeps_nan
    } else {
        less == wants_less
    };
    if first { a } else { b }
}

/// 2 to the power of `x`, to 32 bits over the range of `f32`. Unlike the library's, it vectorizes.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    let x = x.clamp(-300.0, 300.0);
    let whole = whole_bits(x);
    let y = (x - small_float(whole)) * std::f64::consts::LN_2;
    // Written out, since a loop here keeps the loop over lanes from being vectorized.
    let term = |n: f64, rest: f64| 1.0 + rest * (y * (1.0 / n));
    let tail = term(5.0, term(6.0, term(7.0, term(8.0, 1.0))));
    let series = term(1.0, term(2.0, term(3.0, term(4.0, tail))));
    series * double(whole.wrapping_add(1023) << 52)
}

impl Class {
    fn holds(self, category: std::num::FpCategory) -> u64 {
        use std::num::FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};
        u64::from(match self {
            Self::Finite => !matches!(category, Infinite | Nan),
            Self::Infinite => category == Infinite,
            Self::Number => category != Nan,
            Self::NotANumber => category == Nan,
            Self::Normal => matches!(category, Normal | Zero),
            Self::Subnormal => category == Subnormal,
        })
    }
}
