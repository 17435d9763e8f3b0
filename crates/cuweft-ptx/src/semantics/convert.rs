//! `cvt` between scalars.

use super::float::{double, from_double, single};
use super::format::{Format, clamp, round, to_odd};
use super::{Consumer, Mode, Rounding, Width};
use crate::types::Type;

pub(super) fn build<C: Consumer>(to: Type, from: Type, mode: Mode, consumer: C) -> C::Output {
    let (target, source) = (Width::of(to), Width::of(from));
    match (to.is_float(), from.is_float()) {
        (false, false) if mode.saturate => {
            consumer.costly(move |[a, ..]| target.saturate(source.number(a)))
        }
        (false, false) => simple!(consumer, |[a]| target.extend(source.extend(a))),
        (false, true) => {
            let read = reader(from, mode);
            let nan = if from == Type::F64 || to.bits() == 64 {
                1 << (to.bits() - 1)
            } else {
                0
            };
            consumer.costly(move |[a, ..]| match round(read(a), mode.rounding) {
                value if value.is_nan() => target.extend(nan),
                value if value.abs() < 1e18 => target.saturate((value as i64).into()),
                value => target.saturate(value as i128),
            })
        }
        (true, false) => from_integer(to, from, mode, consumer),
        (true, true) => between_floats(to, from, mode, consumer),
    }
}

/// Reads a value of `ty`. In a conversion, `.ftz` concerns `f32` alone.
fn reader(ty: Type, mode: Mode) -> impl Fn(u64) -> f64 + Copy {
    let (format, flush) = (Format::of(ty), mode.flush && ty == Type::F32);
    move |bits| {
        if ty == Type::F64 {
            double(bits)
        } else {
            format.widen(bits, flush)
        }
    }
}

fn from_integer<C: Consumer>(to: Type, from: Type, mode: Mode, consumer: C) -> C::Output {
    let (source, format) = (Width::of(from), Format::of(to));
    if from.bits() <= 32 && to != Type::F64 {
        return simple!(consumer, |[a]| format
            .narrow(source.extend(a) as i64 as f64, mode));
    }
    consumer.costly(move |[a, ..]| {
        let number = source.number(a);
        let nearest = if number < 0 {
            number as i64 as f64
        } else {
            number as u64 as f64
        };
        let error = if from.bits() <= 32 {
            0
        } else {
            (number - nearest as i128) as i64
        };
        if to != Type::F64 {
            return format.narrow(to_odd(nearest, error as f64), mode);
        }
        let value = match mode.rounding {
            Some(Rounding::Up) if error > 0 => nearest.next_up(),
            Some(Rounding::Down) if error < 0 => nearest.next_down(),
            Some(Rounding::Zero) if error > 0 && number < 0 => nearest.next_up(),
            Some(Rounding::Zero) if error < 0 && number > 0 => nearest.next_down(),
            _ => nearest,
        };
        clamp(value, mode).to_bits()
    })
}

fn between_floats<C: Consumer>(to: Type, from: Type, mode: Mode, consumer: C) -> C::Output {
    let (target, source, read) = (Format::of(to), Format::of(from), reader(from, mode));
    // An H100 flushes nothing on the way to `f16`.
    let flush = mode.flush && from == Type::F32 && to != Type::F16;
    let result = Mode {
        flush: mode.flush && to == Type::F32,
        ..mode
    };
    let whole = move |value| {
        if mode.integral {
            round(value, mode.rounding)
        } else {
            value
        }
    };
    let is_plain = !(mode.flush || mode.saturate);
    match (to, from) {
        (Type::F32, Type::BF16) if is_plain => simple!(consumer, |[a]| (a & 0xffff) << 16),
        (Type::F64, _) => consumer.costly(move |[a, ..]| {
            let nan = match from {
                Type::F64 => a,
                _ => source.widen_nan(if flush { source.nan() } else { a }),
            };
            from_double(clamp(whole(read(a)), mode), [nan])
        }),
        (_, Type::F64) => consumer.costly(move |[a, ..]| {
            let keeps_nan = double(a).is_nan() && !mode.saturate;
            if keeps_nan {
                target.narrow_nan(a)
            } else {
                target.narrow(double(a), result)
            }
        }),
        (Type::TF32, _) => consumer.costly(move |[a, ..]| {
            // An H100 does `.rna` in integer steps, which cut a NaN short like any other value.
            let is_cut = single(a).is_nan() && mode.rounding == Some(Rounding::NearestAway);
            let cut = (a as u32 >> 13).wrapping_sub(mode.finite.into());
            (if is_cut {
                cut.into()
            } else {
                target.narrow(read(a), result)
            }) << 13
        }),
        _ => simple!(consumer, |[a]| target
            .narrow(whole(source.widen(a, flush)), result)),
    }
}
