//! The `cuweft` command. docs/command.md describes it.

#![forbid(unsafe_code)]

mod doctor;
mod inspect;
mod usage;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;

/// Checks a machine for CUDA graphs, and inspects kernels.
#[derive(Parser)]
#[command(name = "cuweft", version)]
enum Command {
    /// Show the driver, the devices and NVRTC, what they allow, and how to get what is missing
    Doctor,
    /// List a file's kernels: parameters, what they read and write, and where they can run
    Inspect(inspect::Options),
}

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Doctor => Ok(doctor::report()),
        Command::Inspect(options) => inspect::report(&options),
    };
    let outcome = report.and_then(|text| match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    });
    let outcome = outcome.inspect_err(|error| eprintln!("error: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
