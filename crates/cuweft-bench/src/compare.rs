//! Runs one case in every way, checks the results, and times the ways against each other.

use std::time::Duration;

use anyhow::{Context, Result};
use cuweft::{ExecOptions, Level};

use crate::direct::gpu::Gpu;
use crate::direct::{Direct, Edges};
use crate::library::{Eager, Planned, Session, Written};
use crate::measure::{Runner, Timing, interleave};
use crate::program::{Outputs, Step, Workload};

/// A way to run a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Way {
    Eager,
    Serial,
    Exact,
    Unoptimized,
    Optimized,
}

/// What every comparison shares.
pub(crate) struct Bench {
    pub(crate) session: Session,
    /// For the baselines; `None` on the CPU.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) options: ExecOptions,
    pub(crate) budget: Duration,
    /// The ways to time beside cuweft and the baselines.
    pub(crate) extra: Vec<Way>,
}

pub(crate) struct Comparison {
    timings: Vec<(Way, Timing)>,
    /// Whether every way gave the same bits, after the first run and after the last.
    pub(crate) identical: bool,
    pub(crate) nodes_direct: usize,
    pub(crate) nodes_written: usize,
    pub(crate) nodes_planned: usize,
    pub(crate) arena_bytes: u64,
    pub(crate) instantiation: Duration,
    pub(crate) direct_instantiation: Option<Duration>,
    pub(crate) explanation: String,
}

impl Comparison {
    pub(crate) fn timing(&self, way: Way) -> Option<Timing> {
        let found = self.timings.iter().find(|(other, _)| *other == way);
        found.map(|&(_, timing)| timing)
    }

    pub(crate) fn optimized(&self) -> Timing {
        self.timing(Way::Optimized).expect("it is always timed")
    }

    /// The faster of the hand-built graphs.
    pub(crate) fn baseline(&self) -> Option<Timing> {
        let direct = [Way::Serial, Way::Exact].map(|way| self.timing(way));
        (direct.into_iter().flatten()).min_by(|a, b| a.median_us.total_cmp(&b.median_us))
    }

    /// How many times as fast as the baseline, or without one, as level none.
    pub(crate) fn gain(&self) -> f64 {
        let other = self.baseline().or(self.timing(Way::Unoptimized));
        other.expect("one of them is timed").median_us / self.optimized().median_us
    }
}

impl Bench {
    /// The plainest way comes first, so that the host reference judges the workload itself.
    pub(crate) fn ways(&self) -> Vec<Way> {
        let mut ways = match self.gpu {
            Some(_) => vec![Way::Serial, Way::Exact, Way::Optimized],
            None => vec![Way::Unoptimized, Way::Optimized],
        };
        ways.extend(&self.extra);
        ways.sort_unstable();
        ways.dedup();
        ways
    }

    pub(crate) fn compare(&self, workload: &Workload) -> Result<Comparison> {
        let (program, ways) = (&workload.program, self.ways());
        let direct = |edges| (self.gpu.as_ref()).map(|gpu| Direct::new(gpu, program, edges));
        let mut serial = direct(Edges::Serial).transpose()?;
        let mut exact = direct(Edges::Exact).transpose()?;
        let mut optimized = self.plan(workload, &self.options)?;
        let mut unoptimized = (ways.contains(&Way::Unoptimized))
            .then(|| self.plan(workload, &ExecOptions::at(Level::None)))
            .transpose()?;
        let mut eager = (ways.contains(&Way::Eager))
            .then(|| Eager::new(&self.session, program))
            .transpose()?;
        let runners: [Option<&mut dyn Runner>; 5] = [
            eager.as_mut().map(|runner| runner as _),
            serial.as_mut().map(|runner| runner as _),
            exact.as_mut().map(|runner| runner as _),
            unoptimized.as_mut().map(|runner| runner as _),
            Some(&mut optimized),
        ];
        let mut runners: Vec<_> = runners.into_iter().flatten().collect();

        for (way, runner) in ways.iter().zip(&mut runners) {
            (runner.run(&(workload.inputs)(0))).with_context(|| format!("{way:?}"))?;
        }
        let (first, identical_at_first) = outputs(&ways, &runners)?;
        (workload.check)(&first)?;
        // Only against a baseline is there a verdict for noise to spoil.
        let longest = self
            .budget
            .saturating_mul(if self.gpu.is_some() { 40 } else { 1 });
        let timings = interleave(&mut runners, &workload.inputs, self.budget, longest)?;
        let (_, identical_at_last) = outputs(&ways, &runners)?;

        let exec = &optimized.exec;
        Ok(Comparison {
            timings: ways.into_iter().zip(timings).collect(),
            identical: identical_at_first && identical_at_last,
            nodes_direct: program.steps.iter().map(Step::nodes).sum(),
            nodes_written: exec.nodes_written(),
            nodes_planned: exec.nodes_planned(),
            arena_bytes: exec.arena_bytes(),
            instantiation: optimized.instantiation,
            direct_instantiation: serial.map(|serial| serial.instantiation),
            explanation: exec.explain(),
        })
    }

    pub(crate) fn plan<'a>(
        &'a self,
        workload: &'a Workload,
        options: &ExecOptions,
    ) -> Result<Planned<'a>> {
        Written::new(&self.session, &workload.program, &(workload.inputs)(0))?.instantiate(options)
    }
}

/// The first way's outputs, and whether all the others have the same. It names those that differ.
fn outputs(ways: &[Way], runners: &[&mut dyn Runner]) -> Result<(Outputs, bool)> {
    let (first, mut identical) = (runners[0].outputs()?, true);
    for (way, runner) in ways.iter().zip(runners).skip(1) {
        if runner.outputs()? != first {
            eprintln!("{way:?} and {:?} give different bits", ways[0]);
            identical = false;
        }
    }
    Ok((first, identical))
}

#[cfg(test)]
mod tests {
    use cuweft::{Device, PlanFor};

    use super::*;
    use crate::workloads::{Sizes, cases};

    #[test]
    fn every_workload_matches_its_reference_with_the_same_bits_in_every_way() -> Result<()> {
        let device = Device::best()?;
        let machines = [PlanFor::Gpu(device.info().architecture), PlanFor::Cpu];
        let mut bench = Bench {
            gpu: Gpu::of(&device)?,
            session: Session::new(device)?,
            options: ExecOptions::default(),
            budget: Duration::ZERO,
            extra: vec![Way::Eager, Way::Unoptimized],
        };
        for case in cases(Sizes::Small, &[], &bench.session.device) {
            let workload = (case.build)()?;
            for machine in machines {
                bench.options.optimizer.plan_for = machine;
                let comparison = bench.compare(&workload).context(case.workload)?;
                assert!(comparison.identical, "{} for {machine:?}", case.workload);
                assert_eq!(comparison.baseline().is_some(), bench.gpu.is_some());
            }
        }
        Ok(())
    }
}
