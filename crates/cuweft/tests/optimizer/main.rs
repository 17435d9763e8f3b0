//! The optimizer, through the public API, on the best device: what it merges, what it must leave
//! alone, and that the bits never change.

mod fixture;
mod hazards;
mod loops;
mod passes;
#[path = "../conformance/process.rs"]
mod process;
mod random;
mod random_program;
mod stored;
mod toolkit;
mod updates;
