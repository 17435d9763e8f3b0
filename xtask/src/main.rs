//! Maintenance tasks, run as `cargo xtask TASK`. Each task has a file of its own.

mod ptx;
mod tools;

use clap::Parser;

/// Maintenance tasks for cuweft.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Regenerate the PTX that is checked in beside each CUDA C++ file
    Ptx(ptx::Options),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Ptx(options) => ptx::run(&options),
    }
}
