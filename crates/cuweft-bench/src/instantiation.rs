//! Times instantiation with empty caches and with warm ones, each in a process of its own.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::table::{Table, figure, optional};

/// The processes for each warm figure, of which the median is shown.
const REPEATS: usize = 3;

/// Runs this program again with its own arguments, and returns the objects for its cases.
fn run_again(driver_cache: &Path, plans: &OsStr) -> Result<Vec<Value>> {
    let arguments = std::env::args_os().skip(1);
    let output = Command::new(std::env::current_exe()?)
        .args(arguments.filter(|argument| argument != "--instantiation"))
        .args(["--json", "--no-sweep", "--seconds=0"])
        .env("CUDA_CACHE_PATH", driver_cache)
        .env("CUWEFT_PLANS", plans)
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "a run failed:\n{errors}");
    serde_json::from_slice(&output.stdout).context("reading the results of a run")
}

fn median(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let mut values: Vec<_> = values.collect::<Option<_>>()?;
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

pub(crate) fn print() -> Result<()> {
    let caches = tempfile::tempdir()?;
    let [driver_cache, plans] = ["driver", "plans"].map(|name| caches.path().join(name));
    let run = |plans: &OsStr| run_again(&driver_cache, plans);
    let cold = run(plans.as_ref())?;
    let compiled = run("off".as_ref())?;
    let warm = (0..REPEATS).map(|_| run(plans.as_ref()));
    let warm = warm.collect::<Result<Vec<_>>>()?;
    let titles = [
        "Workload   ",
        "Size                       ",
        "Cold, ms",
        "Compiled, ms",
        "Warm, ms",
        "Direct, ms",
        "Ratio",
        "Arena, KiB",
    ];
    let table = Table::start("Instantiation", 2, &titles);
    for (case, (cold, compiled)) in cold.iter().zip(&compiled).enumerate() {
        let of_warm = |field| median(warm.iter().map(|run| run[case][field].as_f64()));
        let (own, direct) = (of_warm("instantiate_ms"), of_warm("direct_instantiate_ms"));
        let [first, second] = [cold, compiled].map(|run| run["instantiate_ms"].as_f64());
        let ratio = own.zip(direct).map(|(own, direct)| own / direct);
        let names = ["workload", "size"].map(|field| optional(cold[field].as_str(), str::to_owned));
        let figures = [first, second, own, direct, ratio].map(|value| optional(value, figure));
        let arena = optional(cold["arena_bytes"].as_u64(), |bytes| {
            bytes.div_ceil(1024).to_string()
        });
        table.row(names.into_iter().chain(figures).chain([arena]));
    }
    Ok(())
}
