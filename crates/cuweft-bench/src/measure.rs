//! Timing several ways of doing the same work, in turns, so that drift falls on all of them alike.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::program::{Inputs, Outputs};

/// One way to run a program, with memory of its own.
pub(crate) trait Runner {
    /// Hands over the inputs, launches, waits, and reads the reply if there is one.
    fn run(&mut self, inputs: &Inputs) -> Result<()>;

    fn outputs(&self) -> Result<Outputs>;
}

/// The median of some samples, and the distance between their quartiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Timing {
    pub(crate) median_us: f64,
    pub(crate) spread_us: f64,
}

impl Timing {
    pub(crate) fn of(mut samples: Vec<Duration>) -> Self {
        samples.sort_unstable();
        let quartile = |which: usize| samples[which * samples.len() / 4].as_nanos() as f64 / 1e3;
        Self {
            median_us: quartile(2),
            spread_us: quartile(3) - quartile(1),
        }
    }
}

/// How much longer than `baseline_us` a run may take before it counts as slower.
pub(crate) fn tolerance_us(baseline_us: f64) -> f64 {
    (0.02 * baseline_us).max(1.0)
}

/// Whether the median's standard error is within a quarter of the tolerance.
fn is_settled(samples: &[Duration]) -> bool {
    let timing = Timing::of(samples.to_vec());
    // For normal noise, that error is about the distance between the quartiles over √n.
    let error_us = timing.spread_us / (samples.len() as f64).sqrt();
    error_us <= tolerance_us(timing.median_us) / 4.0
}

pub(crate) fn timed<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<(T, Duration), E> {
    let start = Instant::now();
    let result = work()?;
    Ok((result, start.elapsed()))
}

/// Times runs 1 and up for about `budget`, and up to `longest` while noise could pass for a loss.
/// Every runner makes the same runs, so their outputs can be compared afterwards.
///
/// Each runner takes a turn of several runs, the first of which only refills the caches that the
/// others emptied. Runs too long for that to matter, or to be afforded, go one to a turn.
pub(crate) fn interleave(
    runners: &mut [&mut dyn Runner],
    inputs: &dyn Fn(usize) -> Inputs,
    budget: Duration,
    longest: Duration,
) -> Result<Vec<Timing>> {
    const ROUNDS: u32 = 8;
    const LONGEST_TURN: usize = 16;
    let fewest_rounds = if budget.is_zero() { 1 } else { 3 };

    let start = Instant::now();
    let count = runners.len();
    let mut samples = vec![Vec::<Duration>::new(); count];
    let (mut runs, mut rounds) = (1..2, 0);
    while rounds < fewest_rounds
        || start.elapsed() < budget
        || start.elapsed() < longest && !samples.iter().all(|samples| is_settled(samples))
    {
        let turn: Vec<Inputs> = runs.clone().map(inputs).collect();
        let round = Instant::now();
        for index in (rounds % count..count).chain(0..rounds % count) {
            for (place, inputs) in turn.iter().enumerate() {
                let ((), time) = timed(|| runners[index].run(inputs))?;
                if place > 0 || turn.len() == 1 {
                    samples[index].push(time);
                }
            }
        }
        let affordable = (budget / ROUNDS).div_duration_f64(round.elapsed()) * turn.len() as f64;
        runs = runs.end..runs.end + (affordable as usize).clamp(1, LONGEST_TURN);
        rounds += 1;
    }
    Ok(samples.into_iter().map(Timing::of).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timing_ignores_outliers() {
        let samples = [900, 12, 10, 1, 11].map(Duration::from_micros);
        let expected = Timing {
            median_us: 11.0,
            spread_us: 2.0,
        };
        assert_eq!(Timing::of(samples.into()), expected);
    }

    #[test]
    fn a_wide_spread_takes_many_samples_to_settle() {
        let samples = |micros: [u64; 3], times| micros.map(Duration::from_micros).repeat(times);
        assert!(is_settled(&samples([995, 1000, 1005], 15)));
        assert!(!is_settled(&samples([920, 1000, 1080], 15)));
        assert!(is_settled(&samples([920, 1000, 1080], 400)));
        assert!(is_settled(&samples([7, 7, 8], 15)));
    }
}
