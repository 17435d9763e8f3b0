//! Parsing, printing and decoding, from the outside.

mod syntax;
