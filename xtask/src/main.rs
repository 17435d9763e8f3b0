//! Maintenance tasks, run as `cargo xtask TASK`. Each task has a file of its own.

#[cfg(feature = "bindings")]
mod bindings;
mod bundle;
mod ptx;
mod tools;

/// Without its feature, the task runs itself again with it.
#[cfg(not(feature = "bindings"))]
mod bindings {
    pub(crate) fn run() -> anyhow::Result<()> {
        let mut cargo = std::process::Command::new(env!("CARGO"));
        cargo.args("run --package xtask --features bindings -- bindings".split(' '));
        crate::tools::output(&mut cargo).map(drop)
    }
}

use clap::Parser;

/// Maintenance tasks for cuweft.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Regenerate the driver and NVRTC declarations from the CUDA 13.0 headers
    Bindings,
    /// Gather the tests, the solver and the benchmarks for a machine with a GPU and no Rust
    Bundle(bundle::Options),
    /// Regenerate the PTX that is checked in beside each CUDA C++ file
    Ptx(ptx::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bindings => bindings::run(),
        Task::Bundle(options) => bundle::run(&options),
        Task::Ptx(options) => ptx::run(&options),
    }
}
