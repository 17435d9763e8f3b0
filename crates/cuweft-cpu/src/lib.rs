//! The CPU back end of cuweft.
//!
//! A [`Module`] lowers each kernel to a program over *rows*: a register of one warp is a row of 32
//! values, and an instruction runs over all the rows of a block under a mask. That lets the compiler
//! vectorize it and makes barriers and shuffles natural. Indices, addresses and bounds tests need no
//! rows at all, since they follow patterns from thread to thread. Blocks run in parallel.

/// Compiles a function for each family of vector instructions, and picks one at run time.
macro_rules! vectorized {
    ($function:item) => {
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl+fma+bmi1+bmi2+popcnt",
            "x86_64+avx2+fma+bmi1+bmi2+popcnt",
        ))]
        $function
    };
}

mod check;
mod compute;
mod device;
mod fault;
mod lanes;
pub mod memory;
mod module;
mod pattern;
mod program;
mod run;
mod shuffle;
mod threads;

pub use device::{Checking, Checks, device};
pub use fault::{Cause, Fault, Site, Use};
pub use module::{Kernel, LoadError, Module};
pub use run::Launch;
