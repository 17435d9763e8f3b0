//! Literals and constant integer expressions.

use winnow::combinator::{alt, not, opt};
use winnow::stream::AsChar;
use winnow::token::{one_of, take_while};
use winnow::{Parser, ascii::digit0, ascii::digit1};

use super::token::{Input, Parsed, Problem, eat, expect, nested, peek, token};
use crate::syntax::Literal;

/// A number or a constant expression.
pub(super) fn constant(input: &mut Input<'_>) -> Parsed<Literal> {
    binary(input, 0)
}

pub(super) fn integer<T: TryFrom<i64>>(input: &mut Input<'_>) -> Parsed<T> {
    in_range(input, constant)
}

/// An integer that is not part of an expression, as in `%r<4>`.
pub(super) fn plain_integer<T: TryFrom<i64>>(input: &mut Input<'_>) -> Parsed<T> {
    in_range(input, literal)
}

fn in_range<T: TryFrom<i64>>(
    input: &mut Input<'_>,
    parser: fn(&mut Input<'_>) -> Parsed<Literal>,
) -> Parsed<T> {
    let start = input.input;
    if let Literal::Int(value) = parser(input)?
        && let Ok(value) = T::try_from(value)
    {
        return Ok(value);
    }
    input.input = start;
    Err(Problem::Expected("an integer in range"))
}

/// The `+4`, `+-4` or `-4` after a name, or 0.
pub(super) fn offset(input: &mut Input<'_>) -> Parsed<i64> {
    if matches!(peek(input), b'+' | b'-') {
        integer(input)
    } else {
        Ok(0)
    }
}

type Operator = (&'static str, u8, fn(i64, i64) -> Option<i64>);

const OPERATORS: [Operator; 10] = [
    ("*", 6, |a, b| Some(a.wrapping_mul(b))),
    ("/", 6, i64::checked_div),
    ("%", 6, |a, b| {
        (a as u64).checked_rem(b as u64).map(|r| r as i64)
    }),
    ("+", 5, |a, b| Some(a.wrapping_add(b))),
    ("-", 5, |a, b| Some(a.wrapping_sub(b))),
    ("<<", 4, |a, b| a.checked_shl(b.try_into().ok()?)),
    // Shifting a negative number depends on a signedness that literals here do not keep.
    (">>", 4, |a, b| {
        a.checked_shr(b.try_into().ok()?).filter(|_| a >= 0)
    }),
    ("&", 3, |a, b| Some(a & b)),
    ("^", 2, |a, b| Some(a ^ b)),
    ("|", 1, |a, b| Some(a | b)),
];

fn binary(input: &mut Input<'_>, weakest: u8) -> Parsed<Literal> {
    let mut left = unary(input)?;
    while let Literal::Int(a) = left
        && let Some(&(symbol, strength, apply)) = OPERATORS.iter().find(|o| input.starts_with(o.0))
        && strength >= weakest
    {
        token(input, symbol);
        let value = match binary(input, strength + 1)? {
            Literal::Int(b) => apply(a, b),
            Literal::F32(_) | Literal::F64(_) => None,
        };
        left = Literal::Int(value.ok_or(Problem::Expected("an expression with an integer value"))?);
    }
    Ok(left)
}

fn unary(input: &mut Input<'_>) -> Parsed<Literal> {
    if peek(input).is_ascii_digit() {
        literal(input)
    } else if eat(input, '-') {
        Ok(match nested(input, unary)? {
            Literal::Int(value) => Literal::Int(value.wrapping_neg()),
            Literal::F32(bits) => Literal::F32(bits ^ 1 << 31),
            Literal::F64(bits) => Literal::F64(bits ^ 1 << 63),
        })
    } else if eat(input, '+') {
        nested(input, unary)
    } else if eat(input, '~') {
        nested(input, |input| in_range(input, unary)).map(|value: i64| Literal::Int(!value))
    } else if eat(input, '(') {
        let value = nested(input, constant)?;
        expect(input, ')').map(|()| value)
    } else {
        literal(input)
    }
}

fn literal(input: &mut Input<'_>) -> Parsed<Literal> {
    let start = input.input;
    let exponent = || (one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1);
    let fraction = alt((('.', digit0, opt(exponent())).void(), exponent().void()));
    let value = match token(input, (digit0, fraction, not(one_of(AsChar::is_alpha)))) {
        Some(text) => text
            .parse()
            .ok()
            .map(|value: f64| Literal::F64(value.to_bits())),
        None => token(input, take_while(1.., AsChar::is_alphanum)).and_then(prefixed),
    };
    value.ok_or_else(|| {
        input.input = start;
        Problem::Expected("a number")
    })
}

fn prefixed(text: &str) -> Option<Literal> {
    let int = |digits: &str, radix| {
        let digits = digits.strip_suffix('U').unwrap_or(digits);
        u64::from_str_radix(digits, radix)
            .ok()
            .map(|value| Literal::Int(value as i64))
    };
    match text.as_bytes() {
        [b'0', b'f' | b'F', digits @ ..] if digits.len() == 8 => {
            u32::from_str_radix(&text[2..], 16).ok().map(Literal::F32)
        }
        [b'0', b'd' | b'D', digits @ ..] if digits.len() == 16 => {
            u64::from_str_radix(&text[2..], 16).ok().map(Literal::F64)
        }
        [b'0', b'x' | b'X', ..] => int(&text[2..], 16),
        [b'0', b'b' | b'B', ..] => int(&text[2..], 2),
        [b'0', ..] => int(text, 8),
        _ => int(text, 10),
    }
}
