//! Benchmarks of cuweft beside graphs built by direct driver calls. docs/benchmarks.md has the
//! method and the figures.

mod compare;
mod costs;
mod cublas;
mod direct;
mod heap;
mod instantiation;
mod interpreter;
mod library;
mod loops;
mod measure;
mod program;
mod report;
mod table;
mod workloads;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use cuweft::{Device, ExecOptions, Level, Pass, PlanFor};
use rayon::prelude::*;

use compare::{Bench, Way};
use direct::gpu::Gpu;
use library::Session;
use program::Workload;
use report::{Row, Timings};
use workloads::{Case, Sizes};

/// Times cuweft beside graphs built by direct driver calls, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// Only these: `solve`, or `chain:1M` for the sizes whose name holds that text [default: all]
    #[arg(value_name = "WORKLOAD[:SIZE]")]
    filters: Vec<String>,
    /// Also run the solver on this Matrix Market file; may be repeated
    #[arg(long, value_name = "FILE")]
    matrix: Vec<PathBuf>,
    /// Leave out the sweep over other sizes
    #[arg(long)]
    no_sweep: bool,
    /// Run only small sizes, as on the CPU
    #[arg(long)]
    small: bool,
    /// Run a GPU's sizes even on the CPU
    #[arg(long, conflicts_with = "small")]
    large: bool,
    /// Measure the host's costs instead: building, updating and planning large graphs
    #[arg(long, conflicts_with_all = ["filters", "matrix", "json"])]
    costs: bool,
    /// Time one loop of tiny kernels in each of its forms instead
    #[arg(long, conflicts_with_all = ["filters", "matrix", "json", "costs", "plan"])]
    loops: bool,
    /// Time instantiation instead, in several processes, with empty caches and with warm ones
    #[arg(long, conflicts_with_all = ["json", "costs", "loops", "plan", "no_sweep", "seconds"])]
    instantiation: bool,
    /// Measure the CPU back end instead: its interpreter, checker and parser
    #[arg(long, exclusive = true)]
    interpreter: bool,
    /// The optimization level
    #[arg(long, default_value_t)]
    level: Level,
    /// Switch off these passes
    #[arg(long, value_name = "PASS", value_delimiter = ',')]
    without: Vec<Pass>,
    /// Also time cuweft at level none
    #[arg(long)]
    unoptimized: bool,
    /// Also time the steps on a stream. Between such runs, graphs of many nodes are slower
    #[arg(long)]
    stream: bool,
    /// Print what the optimizer did with each case, on standard error
    #[arg(long)]
    explain: bool,
    /// Run nothing: print each case's plan for a GPU, at its full size even on the CPU
    #[arg(long, conflicts_with_all = ["costs", "json"])]
    plan: bool,
    /// With --plan, write the generated PTX into this folder
    #[arg(long, value_name = "FOLDER", requires = "plan")]
    save_ptx: Option<PathBuf>,
    /// About how long to time each case. On a GPU, a noisy one may take 40 times as long
    #[arg(long, default_value = "0.15", value_parser = seconds)]
    seconds: Duration,
    /// Print a JSON list with an object for each case
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn main() -> ExitCode {
    let outcome = run(&Options::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(options: &Options) -> Result<()> {
    if options.interpreter {
        return interpreter::print();
    }
    if options.instantiation {
        return instantiation::print();
    }
    let mut bench = options.bench()?;
    let suites: &[Sizes] = match (options.small, options.no_sweep) {
        (true, _) => &[Sizes::Small],
        (false, true) => &[Sizes::Standard],
        (false, false) => &[Sizes::Standard, Sizes::Sweep],
    };
    eprintln!("Device: {}", bench.session.device);
    if options.plan {
        return options.print_plans(&bench, suites);
    }
    if bench.gpu.is_none() {
        eprintln!("Without a GPU there is no baseline, so gains are over level none.");
    }
    let is_small = options.small || bench.gpu.is_none() && !options.large;
    if options.loops {
        return loops::print(&bench, if is_small { 20 } else { 1000 });
    }
    match (options.costs, is_small) {
        (true, true) => {
            costs::print_host_costs(&bench, &[100, 1000])?;
            costs::print_planning(&bench, &[1000, 10_000])
        }
        (true, false) => {
            costs::print_host_costs(&bench, &[100, 1000, 100_000])?;
            costs::print_planning(&bench, &[10_000, 100_000])
        }
        (false, true) => options.compare(&mut bench, &[Sizes::Small]),
        (false, false) => options.compare(&mut bench, suites),
    }
}

impl Options {
    fn bench(&self) -> Result<Bench> {
        let device = Device::best()?;
        let mut options = ExecOptions::at(self.level);
        options.optimizer.disabled.clone_from(&self.without);
        if self.plan || self.costs || self.loops {
            options.optimizer.plan_for = PlanFor::Gpu(device.info().architecture);
        }
        Ok(Bench {
            gpu: Gpu::of(&device)?,
            session: Session::new(device)?,
            options,
            budget: self.seconds,
            extra: Vec::new(),
        })
    }

    fn compare(&self, bench: &mut Bench, suites: &[Sizes]) -> Result<()> {
        let (mut rows, mut failures) = (Vec::new(), 0);
        for (sizes, cases) in self.select(bench, suites)? {
            let eager = self.stream.then_some(Way::Eager);
            let unoptimized = self.unoptimized.then_some(Way::Unoptimized);
            bench.extra = eager.into_iter().chain(unoptimized).collect();
            let table = (!self.json).then(|| Timings::start(bench, sizes));
            // Data and host references take most of the time, so all cores make them beforehand.
            let workloads: Vec<_> = cases.par_iter().map(|case| (case.build)()).collect();
            for (case, workload) in cases.into_iter().zip(workloads) {
                let row = self.run_case(bench, sizes, case, workload);
                failures += usize::from(!row.as_ref().is_some_and(|row| row.comparison.identical));
                table
                    .iter()
                    .zip(&row)
                    .for_each(|(table, row)| table.add(row));
                rows.extend(row);
            }
        }
        if self.json {
            let objects: Vec<_> = rows.iter().map(Row::to_json).collect();
            println!("{}", serde_json::to_string_pretty(&objects)?);
        } else if bench.gpu.is_some() {
            report::print_instantiation(&rows);
            report::print_summary(&rows);
        }
        ensure!(failures == 0, "{failures} of the cases failed");
        Ok(())
    }

    /// A failure is printed, so that the other cases still run.
    fn run_case(
        &self,
        bench: &Bench,
        sizes: Sizes,
        case: Case,
        workload: Result<Workload>,
    ) -> Option<Row> {
        let outcome = workload.and_then(|workload| bench.compare(&workload));
        let comparison = outcome
            .inspect_err(|error| eprintln!("{case} failed: {error:#}"))
            .ok()?;
        if self.explain {
            eprintln!("{case}\n{}", comparison.explanation);
        }
        Some(Row {
            case,
            sizes,
            comparison,
        })
    }

    fn print_plans(&self, bench: &Bench, suites: &[Sizes]) -> Result<()> {
        for case in self
            .select(bench, suites)?
            .into_iter()
            .flat_map(|(_, cases)| cases)
        {
            let workload = (case.build)()?;
            let planned = bench.plan(&workload, &bench.options)?;
            let (exec, time) = (&planned.exec, planned.instantiation);
            println!("{case}, planned in {time:.1?}\n{}", exec.explain());
            if let Some(folder) = &self.save_ptx {
                let stem = case
                    .to_string()
                    .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                fs::create_dir_all(folder)?;
                for (index, ptx) in exec.generated_ptx().into_iter().enumerate() {
                    fs::write(folder.join(format!("{stem}.{index}.ptx")), ptx)?;
                }
            }
        }
        Ok(())
    }

    /// The cases that pass the filters, leaving out suites that have none.
    fn select(&self, bench: &Bench, suites: &[Sizes]) -> Result<Vec<(Sizes, Vec<Case>)>> {
        let cases = |&sizes: &Sizes| {
            (
                sizes,
                workloads::cases(sizes, &self.matrix, &bench.session.device),
            )
        };
        let mut suites: Vec<_> = suites.iter().map(cases).collect();
        let all = || suites.iter().flat_map(|(_, cases)| cases);
        for filter in &self.filters {
            let names = all().map(Case::to_string);
            ensure!(
                all().any(|case| case.matches(filter)),
                "`{filter}` matches none of these cases:\n{}",
                names.collect::<Vec<_>>().join("\n")
            );
        }
        let wanted = |case: &Case| {
            self.filters.is_empty() || self.filters.iter().any(|filter| case.matches(filter))
        };
        suites
            .iter_mut()
            .for_each(|(_, cases)| cases.retain(wanted));
        suites.retain(|(_, cases)| !cases.is_empty());
        Ok(suites)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selected(filters: &[&str], sizes: Sizes) -> Result<(Options, Bench, Vec<Case>)> {
        let options =
            Options::try_parse_from([&["cuweft-bench", "--seconds=0"], filters].concat())?;
        let bench = options.bench()?;
        let (_, cases) = options.select(&bench, &[sizes])?.remove(0);
        Ok((options, bench, cases))
    }

    #[test]
    fn filters_pick_whole_workloads_or_sizes_and_a_typo_is_refused() -> Result<()> {
        let (.., cases) = selected(&["solve", "chain:1M"], Sizes::Standard)?;
        let names: Vec<_> = cases.iter().map(Case::to_string).collect();
        assert_eq!(
            names,
            ["chain:1M", "solve:Poisson 64²", "solve:Poisson 128²"]
        );
        let typo = selected(&["solve", "chian"], Sizes::Standard).err();
        assert!(
            typo.unwrap()
                .to_string()
                .starts_with("`chian` matches none")
        );
        Ok(())
    }

    #[test]
    fn every_form_of_a_loop_gives_the_same_bits() -> Result<()> {
        loops::print(&selected(&["--loops"], Sizes::Small)?.1, 20)
    }

    #[test]
    fn a_row_of_the_sweep_has_a_baseline_only_on_a_gpu() -> Result<()> {
        let (options, bench, mut cases) = selected(&["request:16 bytes"], Sizes::Sweep)?;
        let workload = (cases[0].build)();
        let row = options.run_case(&bench, Sizes::Sweep, cases.remove(0), workload);
        let json = row.unwrap().to_json();
        assert_eq!(json["workload"], "sweep");
        assert_eq!(json["size"], "request 16 bytes");
        assert_eq!(json["identical"], true);
        assert!(json["cuweft_us"].as_f64() > Some(0.0));
        assert_eq!(json["baseline_us"].is_number(), bench.gpu.is_some());
        Ok(())
    }
}
