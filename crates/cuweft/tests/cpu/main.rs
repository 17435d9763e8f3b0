//! Running real kernels without a GPU: the checker, and answers recorded on one.

mod checker;
mod instructions;
