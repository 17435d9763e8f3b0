//! PTX parsing, analysis and rewriting for cuweft.
//!
//! [`parse`] reads text into a [`Module`] whose instructions are still generic (guard, opcode,
//! modifiers, operands), so any valid PTX survives a trip through `Display`. [`decode`] turns one
//! function into typed [`code`], and [`semantics`] says what that code computes.
//!
//! For the optimizer, [`analysis`] reads a kernel once, [`footprint`] says what one launch of it
//! touches, and [`compose`] builds one kernel out of many.

#![forbid(unsafe_code)]

pub mod analysis;
pub mod code;
pub mod compose;
mod decode;
pub mod footprint;
mod interface;
mod parse;
mod print;
pub mod semantics;
pub mod syntax;
mod types;

pub use code::Unsupported;
pub use decode::decode;
pub use interface::Parameter;
pub use parse::{MAX_NESTING, MAX_TEXT_BYTES, MAX_VARIABLE_BYTES, ParseError, parse};
pub use syntax::{Function, Module, Name, Variable, Version};
pub use types::{Space, Type};
