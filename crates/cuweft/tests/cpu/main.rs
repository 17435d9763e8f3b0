//! Running real kernels without a GPU: the checker, and answers recorded on one.

mod builtins;
mod checker;
mod fuzz;
mod instructions;
