//! Gathers stripped binaries and a script that runs them, for a machine with a GPU and no Rust.
//!
//! Tests are built unoptimized, as `cargo test` builds them, with those of cudarc added. That makes
//! them large, so they travel compressed, as the load tests do. Only what gets timed is built for release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::{output, workspace};

const LIMIT_MIB: u64 = 64;

/// The packages whose tests can use a GPU. The others' run the same on any machine.
const PACKAGES: [&str; 3] = ["cuweft", "cuweft-cuda", "cuweft-bench"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Tests,
    Solve,
    Bench,
    /// The load tests at their full size, and the `serve` example
    Load,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to put in the `bundle` folder
    #[arg(default_values = ["tests", "solve", "bench", "load"])]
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
            let file = match part {
                Part::Tests => {
                    let name = format!("tests/{}.{}", binary.package, binary.target);
                    compress(&strip(&binary.path, bundle.join(name))?)?
                }
                Part::Load => compress(&strip(&binary.path, bundle.join(binary.target))?)?,
                Part::Solve | Part::Bench => strip(&binary.path, bundle.join(binary.target))?,
            };
            bytes += fs::metadata(file)?.len();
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
        Part::Tests => "test --workspace --no-run --features cuweft/test-cudarc",
        Part::Solve => "build --workspace --release --example solve",
        Part::Bench => "build --workspace --release --bin cuweft-bench",
        Part::Load => "build --workspace --release --test trust --example serve",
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
        let wanted =
            binary(&message).filter(|_| is_test == (part == Part::Tests) || part == Part::Load);
        let wanted = wanted.filter(|binary| part != Part::Load || binary.package == "cuweft");
        binaries.extend(wanted.filter(|binary| PACKAGES.contains(&&*binary.package)));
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

fn strip(from: &Path, to: PathBuf) -> Result<PathBuf> {
    output(Command::new("strip").arg("-o").arg(&to).arg(from))?;
    Ok(to)
}

fn compress(file: &Path) -> Result<PathBuf> {
    output(Command::new("gzip").arg(file))?;
    Ok(file.with_added_extension("gz"))
}
