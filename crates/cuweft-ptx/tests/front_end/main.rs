//! Parsing, printing and decoding, from the outside.

mod decode;
mod footprint;
mod syntax;
