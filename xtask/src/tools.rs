//! Finding and running the programs that the tasks use.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The root of the workspace.
pub(crate) fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies inside the workspace")
}

/// The CUDA toolkit's folder: `CUDA_HOME`, or else the parent of the folder on `PATH` that holds nvcc.
pub(crate) fn cuda_home() -> Result<PathBuf> {
    if let Some(home) = env::var_os("CUDA_HOME") {
        return Ok(home.into());
    }
    let nvcc = format!("nvcc{}", env::consts::EXE_SUFFIX);
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find(|folder| folder.join(&nvcc).is_file())
        .and_then(|folder| folder.parent().map(Path::to_owned))
        .context("the CUDA toolkit was not found: set CUDA_HOME or put nvcc on PATH")
}

/// A command that runs one of the CUDA toolkit's programs.
pub(crate) fn cuda_tool(name: &str) -> Result<Command> {
    Ok(Command::new(cuda_home()?.join("bin").join(name)))
}

/// Runs a command and returns what it printed. A failure carries the command's diagnostics.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed ({}):\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    String::from_utf8(output.stdout).with_context(|| format!("{program} did not print text"))
}

/// Builds xtask with these cargo options, and runs it with the present arguments.
#[cfg(not(all(feature = "bindings", feature = "corpus")))]
pub(crate) fn rerun_with(options: &[&str]) -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["run", "--package=xtask"]).args(options);
    let status = cargo.arg("--").args(env::args_os().skip(1)).status()?;
    ensure!(status.success(), "the task failed");
    Ok(())
}
