//! Reads PTX text into the syntax tree.
//!
//! The grammar needs one token of lookahead, so nothing backtracks: a parser that fails leaves the
//! input at the offending character, which gives the error its line and column.

mod body;
mod declaration;
mod number;
mod token;

use crate::syntax::Module;
use token::{Input, Problem};

/// The longest text that [`parse`] reads.
pub const MAX_TEXT_BYTES: usize = 256 << 20;
/// How deeply braces, brackets and parentheses may nest.
pub const MAX_NESTING: u32 = 100;
/// The largest variable that may be declared.
pub const MAX_VARIABLE_BYTES: u64 = 1 << 36;

/// Why and where text is not PTX.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct ParseError {
    /// The line, from 1.
    pub line: u32,
    /// The character within the line, from 1.
    pub column: u32,
    /// What is wrong there.
    pub message: String,
}

/// Parses a PTX module. A byte-order mark, CRLF line ends and trailing NULs are accepted.
///
/// # Errors
///
/// Fails on bad syntax and beyond [`MAX_TEXT_BYTES`], [`MAX_NESTING`] or [`MAX_VARIABLE_BYTES`].
/// Unknown instructions are no error here.
pub fn parse(text: &str) -> Result<Module, ParseError> {
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\0');
    if text.len() > MAX_TEXT_BYTES {
        let message = format!(
            "the text has {} bytes; the limit is {MAX_TEXT_BYTES}",
            text.len()
        );
        return Err(ParseError {
            line: 1,
            column: 1,
            message,
        });
    }
    let mut input = token::input(text);
    let digest = twox_hash::XxHash3_128::oneshot(text.as_bytes());
    declaration::module(&mut input, digest).map_err(|problem| locate(text, &input, problem))
}

fn locate(text: &str, input: &Input<'_>, problem: Problem) -> ParseError {
    let (before, rest) = text.split_at(text.len() - input.len());
    let found = match rest.split_whitespace().next() {
        Some(word) => format!("{:?}", word.chars().take(24).collect::<String>()),
        None => "the end of the text".to_owned(),
    };
    let message = match problem {
        Problem::Expected(what) => format!("expected {what}, found {found}"),
        Problem::Missing(symbol) => format!("expected `{symbol}`, found {found}"),
        Problem::TooDeep => format!("nested more than {MAX_NESTING} deep"),
        Problem::TooLarge => format!("the variable is larger than {MAX_VARIABLE_BYTES} bytes"),
    };
    ParseError {
        line: before.matches('\n').count() as u32 + 1,
        column: before.chars().rev().take_while(|&c| c != '\n').count() as u32 + 1,
        message,
    }
}
