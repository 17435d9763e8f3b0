//! Tokens. Each parser here also skips the blanks and comments that follow its token.

use winnow::combinator::{alt, delimited, opt, preceded, repeat};
use winnow::error::EmptyError;
use winnow::prelude::*;
use winnow::stream::{Stateful, Stream};
use winnow::token::{any, none_of, one_of, take_till, take_until, take_while};

use super::MAX_NESTING;
use crate::syntax::{Name, SourceLocation};

pub(super) type Input<'a> = Stateful<&'a str, State<'a>>;
pub(super) type Parsed<T> = Result<T, Problem>;

#[derive(Debug)]
pub(super) struct State<'a> {
    /// The text from the point up to which `line` has been counted.
    uncounted: &'a str,
    line: u32,
    depth: u32,
    pub(super) source: Option<SourceLocation>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Problem {
    Expected(&'static str),
    Missing(char),
    TooDeep,
    TooLarge,
}

pub(super) fn input(text: &str) -> Input<'_> {
    let state = State {
        uncounted: text,
        line: 1,
        depth: 0,
        source: None,
    };
    let mut input = Input { input: text, state };
    blanks(&mut input);
    input
}

/// The line of the next token.
pub(super) fn line(input: &mut Input<'_>) -> u32 {
    let state = &mut input.state;
    let passed = &state.uncounted.as_bytes()[..state.uncounted.len() - input.input.len()];
    state.line += passed.iter().filter(|&&byte| byte == b'\n').count() as u32;
    state.uncounted = input.input;
    state.line
}

#[inline]
fn blanks(input: &mut Input<'_>) {
    loop {
        input.input = input.input.trim_ascii_start();
        if peek(input) != b'/' || !matches!(opt(comment).parse_next(&mut input.input), Ok(Some(())))
        {
            return;
        }
    }
}

fn comment(text: &mut &str) -> Result<(), EmptyError> {
    alt((
        ("//", take_till(0.., '\n')).void(),
        ("/*", take_until(0.., "*/"), "*/").void(),
    ))
    .parse_next(text)
}

/// Consumes and returns the text that `pattern` matches, if it does.
#[inline]
pub(super) fn token<'a, O>(
    input: &mut Input<'a>,
    pattern: impl Parser<&'a str, O, EmptyError>,
) -> Option<&'a str> {
    let text = opt(pattern.take()).parse_next(&mut input.input).ok()??;
    blanks(input);
    Some(text)
}

/// The next byte, or 0 at the end.
#[inline]
pub(super) fn peek(input: &Input<'_>) -> u8 {
    input.as_bytes().first().copied().unwrap_or(0)
}

/// Consumes the ASCII character `symbol` if it is next.
#[inline]
pub(super) fn eat(input: &mut Input<'_>, symbol: char) -> bool {
    let found = peek(input) == symbol as u8;
    if found {
        input.next_slice(1);
        blanks(input);
    }
    found
}

pub(super) fn expect(input: &mut Input<'_>, symbol: char) -> Parsed<()> {
    eat(input, symbol)
        .then_some(())
        .ok_or(Problem::Missing(symbol))
}

#[inline]
fn continues_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

#[inline]
pub(super) fn starts_name(byte: u8) -> bool {
    byte.is_ascii_alphabetic() || matches!(byte, b'_' | b'$' | b'%')
}

/// An identifier with any dotted suffixes: `%tid.x`, `ld.shared::cta.u32`.
pub(super) fn dotted<'a>(input: &mut Input<'a>, what: &'static str) -> Parsed<&'a str> {
    let part = || take_while(0.., |c| continues_name(c) || c == '.');
    let qualifiers = repeat::<_, _, (), _, _>(0.., ("::", part()).void());
    let first = one_of(|c: char| c.is_ascii() && starts_name(c as u8));
    token(input, (first, part(), qualifiers)).ok_or(Problem::Expected(what))
}

pub(super) fn name(input: &mut Input<'_>) -> Parsed<Name> {
    dotted(input, "a name").map(Name::new)
}

/// Consumes the next `.keyword` if `accept` knows it.
pub(super) fn keyword<'a, T>(
    input: &mut Input<'a>,
    accept: impl FnOnce(&'a str) -> Option<T>,
) -> Option<T> {
    let mut rest = input.input;
    let word: Result<_, EmptyError> =
        preceded('.', take_while(1.., continues_name)).parse_next(&mut rest);
    let value = accept(word.ok()?)?;
    input.input = rest;
    blanks(input);
    Some(value)
}

pub(super) fn eat_keyword(input: &mut Input<'_>, wanted: &str) -> bool {
    keyword(input, |word| (word == wanted).then_some(())).is_some()
}

fn quoted(text: &mut &str) -> Result<(), EmptyError> {
    let character = alt((('\\', any).void(), none_of(['"', '\n']).void()));
    delimited('"', repeat(0.., character), '"').parse_next(text)
}

/// The text between double quotes, escapes left as they are.
pub(super) fn string<'a>(input: &mut Input<'a>) -> Parsed<&'a str> {
    let text = token(input, quoted).ok_or(Problem::Expected("a string"))?;
    Ok(&text[1..text.len() - 1])
}

/// The text before the next `end` outside strings and comments, less its comments and carriage
/// returns. `end` is consumed.
pub(super) fn text_until(input: &mut Input<'_>, end: char) -> Parsed<String> {
    let mut text = String::new();
    while !eat(input, end) {
        let plain = take_till(1.., [end, '"', '/']).void();
        let piece = token(input, alt((quoted, plain))).ok_or(Problem::Missing(end))?;
        text.extend(piece.split('\r'));
        if input.starts_with(|c| c != end) && !text.ends_with(|c: char| c.is_ascii_whitespace()) {
            text.push(' ');
        }
    }
    text.truncate(text.trim_ascii_end().len());
    Ok(text)
}

/// Runs `parser` one level deeper, so that no input can exhaust the stack.
pub(super) fn nested<'a, T>(
    input: &mut Input<'a>,
    parser: impl FnOnce(&mut Input<'a>) -> Parsed<T>,
) -> Parsed<T> {
    if input.state.depth == MAX_NESTING {
        return Err(Problem::TooDeep);
    }
    input.state.depth += 1;
    let result = parser(input);
    input.state.depth -= 1;
    result
}

/// Comma-separated items, perhaps none, and then `close`.
pub(super) fn list<'a, T>(
    input: &mut Input<'a>,
    close: char,
    mut item: impl FnMut(&mut Input<'a>) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    let mut items = Vec::new();
    if eat(input, close) {
        return Ok(items);
    }
    loop {
        items.push(nested(input, &mut item)?);
        if !eat(input, ',') {
            return expect(input, close).map(|()| items);
        }
    }
}
