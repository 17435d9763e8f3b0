//! Compiles each `.cu` file to the `.ptx` beside it, so that users need no toolkit.
//!
//! nvcc stamps its own PTX version on its output, and older drivers refuse that whatever the code
//! uses. The stamp is therefore lowered to the oldest version under which ptxas accepts the code.
//!
//! A source line such as `// nvcc: -arch=sm_80 --use_fast_math` adds flags for that file.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use crate::tools::{cuda_tool, output, workspace};

/// The oldest target that CUDA 13 compiles for.
const DEFAULT_TARGET: &str = "-arch=sm_75";

/// PTX versions from the first that knows the default target to the last that a 12.4 driver takes.
const VERSIONS: [&str; 17] = [
    "6.3", "6.4", "6.5", "7.0", "7.1", "7.2", "7.3", "7.4", "7.5", "7.6", "7.7", "7.8", "8.0",
    "8.1", "8.2", "8.3", "8.4",
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Write nothing, and fail if a PTX file is out of date
    #[arg(long)]
    check: bool,
    /// The sources to compile [default: every .cu file that git does not ignore]
    sources: Vec<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let sources = match options.sources.as_slice() {
        [] => all_sources()?,
        chosen => chosen.to_vec(),
    };
    let scratch = workspace().join("target/xtask-ptx");
    fs::create_dir_all(&scratch)?;
    let mut stale = Vec::new();
    for source in sources {
        let ptx = generate(&source, &scratch).with_context(|| source.display().to_string())?;
        let destination = source.with_extension("ptx");
        if fs::read_to_string(&destination).is_ok_and(|old| old == ptx) {
            continue;
        }
        if options.check {
            stale.push(destination.display().to_string());
        } else {
            fs::write(&destination, ptx)?;
            println!("wrote {}", destination.display());
        }
    }
    ensure!(
        stale.is_empty(),
        "out of date; run `cargo xtask ptx`:\n{}",
        stale.join("\n")
    );
    Ok(())
}

fn all_sources() -> Result<Vec<PathBuf>> {
    let listing = output(Command::new("git").current_dir(workspace()).args([
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
        "*.cu",
        ":!xtask/corpus",
    ]))?;
    let paths = listing.split_terminator('\0');
    Ok(paths
        .map(|path| workspace().join(path))
        .filter(|path| path.exists())
        .collect())
}

fn generate(source: &Path, scratch: &Path) -> Result<String> {
    let source = source.canonicalize()?;
    let (folder, name) = source
        .parent()
        .zip(source.file_name())
        .context("not a file")?;
    let ptx_file = scratch.join("kernel.ptx");
    // A bare file name and a fixed seed keep the checkout's location out of strings and symbols.
    output(
        cuda_tool("nvcc")?
            .current_dir(folder)
            .args(["-ptx", "-O3", "-std=c++17", "-frandom-seed=1"])
            .args(flags(&fs::read_to_string(&source)?))
            .arg(name)
            .arg("-o")
            .arg(&ptx_file),
    )?;
    let ptx = lowest_version(&fs::read_to_string(&ptx_file)?, &ptx_file)?;
    ensure!(
        !ptx.contains(&*folder.to_string_lossy()),
        "the PTX names this machine's folder {}",
        folder.display()
    );
    Ok(ptx)
}

/// The flags that a source asks for, with the default target unless it names its own.
fn flags(source: &str) -> Vec<&str> {
    let mut flags: Vec<&str> = source
        .lines()
        .filter_map(|line| line.strip_prefix("// nvcc:"))
        .flat_map(str::split_whitespace)
        .collect();
    if !flags.iter().any(|flag| flag.starts_with("-arch")) {
        flags.push(DEFAULT_TARGET);
    }
    flags
}

fn lowest_version(ptx: &str, ptx_file: &Path) -> Result<String> {
    let stamp = format!(".version {}", directive(ptx, ".version")?);
    let target = directive(ptx, ".target")?;
    let mut refusal = anyhow!("no version was tried");
    for version in VERSIONS {
        let lowered = ptx.replacen(&stamp, &format!(".version {version}"), 1);
        fs::write(ptx_file, &lowered)?;
        let cubin = ptx_file.with_extension("cubin");
        let mut ptxas = cuda_tool("ptxas")?;
        ptxas.args(["-O0", "-arch", target]).arg(ptx_file);
        match output(ptxas.arg("-o").arg(cubin)) {
            Ok(_) => return Ok(lowered),
            Err(error) => refusal = error,
        }
    }
    Err(refusal.context("ptxas accepts no PTX version that a 12.4 driver takes"))
}

/// The first operand of a module-level directive.
fn directive<'a>(ptx: &'a str, name: &str) -> Result<&'a str> {
    ptx.lines()
        .find_map(|line| line.strip_prefix(name)?.trim().split(',').next())
        .with_context(|| format!("nvcc's output has no {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_adds_flags_and_can_replace_the_target() {
        assert_eq!(flags("// A kernel.\n"), [DEFAULT_TARGET]);
        assert_eq!(flags("// nvcc: -G\n"), ["-G", DEFAULT_TARGET]);
        assert_eq!(flags("// nvcc: -arch=sm_90 -G\n"), ["-arch=sm_90", "-G"]);
    }
}
