//! Gathers stripped binaries and a script that runs them, for a machine with a GPU and no Rust.
//!
//! Tests are built as `cargo test` builds them, so after a test run they cost nothing. Only what
//! gets timed is built for release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::{output, workspace};

const LIMIT_MIB: u64 = 64;

/// Packages whose tests start cargo or a program that cargo built.
const NEED_CARGO: [&str; 2] = ["xtask", "cuweft-cli"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Tests,
    Solve,
    Bench,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to put in the `bundle` folder
    #[arg(default_values = ["tests", "solve", "bench"])]
    parts: Vec<Part>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let bundle = workspace().join("bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    fs::create_dir_all(bundle.join("tests"))?;
    fs::copy(
        workspace().join("xtask/src/bundle.sh"),
        bundle.join("run.sh"),
    )?;

    let mut bytes = 0;
    for &part in &options.parts {
        for binary in build(part)? {
            let destination = match part {
                Part::Tests => format!("tests/{}.{}", binary.package, binary.target),
                Part::Solve | Part::Bench => binary.target,
            };
            bytes += strip(&binary.path, &bundle.join(destination))?;
        }
    }
    let mib = bytes.div_ceil(1 << 20);
    ensure!(
        mib < LIMIT_MIB,
        "the bundle takes {mib} MiB, and must stay under {LIMIT_MIB}; name fewer parts"
    );
    println!("wrote {} ({mib} MiB)", bundle.display());
    Ok(())
}

struct Binary {
    package: String,
    target: String,
    path: PathBuf,
}

fn build(part: Part) -> Result<Vec<Binary>> {
    // `--workspace` gives the dependencies the same features each time, so they are built once.
    let arguments = match part {
        Part::Tests => "test --workspace --no-run",
        Part::Solve => "build --workspace --release --example solve",
        Part::Bench => "build --workspace --release --bin cuweft-bench",
    };
    let messages = output(
        Command::new(env!("CARGO"))
            .current_dir(workspace())
            .args(arguments.split(' '))
            .arg("--message-format=json-render-diagnostics")
            .stderr(Stdio::inherit()),
    )?;
    let mut binaries = Vec::new();
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line).context("cargo's output is not JSON")?;
        let is_test = message["profile"]["test"] == true;
        let wanted = binary(&message).filter(|_| is_test == (part == Part::Tests));
        binaries.extend(wanted.filter(|binary| !NEED_CARGO.contains(&&*binary.package)));
    }
    Ok(binaries)
}

/// The executable that one of cargo's messages announces.
fn binary(message: &Value) -> Option<Binary> {
    let folder = Path::new(message["manifest_path"].as_str()?).parent()?;
    Some(Binary {
        package: folder.file_name()?.to_str()?.to_owned(),
        target: message["target"]["name"].as_str()?.to_owned(),
        path: message["executable"].as_str()?.into(),
    })
}

/// Returns the copy's size.
fn strip(from: &Path, to: &Path) -> Result<u64> {
    output(Command::new("strip").arg("-o").arg(to).arg(from))?;
    Ok(fs::metadata(to)?.len())
}
