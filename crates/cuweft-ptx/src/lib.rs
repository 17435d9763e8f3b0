//! PTX parsing, analysis and rewriting for cuweft.
//!
//! [`parse`] reads text into a [`Module`] whose instructions are still generic (guard, opcode,
//! modifiers, operands), so any valid PTX survives a trip through `Display`.

#![forbid(unsafe_code)]

mod interface;
mod parse;
mod print;
pub mod syntax;
mod types;

pub use interface::Parameter;
pub use parse::{MAX_NESTING, MAX_TEXT_BYTES, MAX_VARIABLE_BYTES, ParseError, parse};
pub use syntax::{Function, Module, Name, Variable, Version};
pub use types::{Space, Type};
