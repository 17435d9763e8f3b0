//! The workloads, one to a file, each with its sizes and its host reference.

mod chain;
mod decode;
mod image;
mod ode;
mod opaque;
mod physics;
mod rebind;
mod request;
mod solve;
mod sort;
mod stencil;
mod train;
mod wide;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use cuweft::Device;

use crate::program::{Argument, Array, Program, Shape, THREADS, Workload};

pub(crate) static ELEMENTWISE: &str = include_str!("../../kernels/elementwise.ptx");

/// The workloads whose gains make up the overall mean.
pub(crate) const HEADLINE: [&str; 7] = [
    "chain", "wide", "solve", "decode", "train", "physics", "request",
];

/// Which sizes to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sizes {
    /// Those that the figures are quoted for.
    Standard,
    /// Others, from tiny to memory-bound.
    Sweep,
    /// Small enough for the CPU back end.
    Small,
}

/// A workload at one size, not yet built.
pub(crate) struct Case {
    pub(crate) workload: &'static str,
    pub(crate) size: String,
    pub(crate) build: Box<dyn Fn() -> Result<Workload> + Sync>,
}

impl Case {
    /// Whether a filter of the form `WORKLOAD` or `WORKLOAD:PART OF SIZE` picks it.
    pub(crate) fn matches(&self, filter: &str) -> bool {
        let (workload, size) = filter.split_once(':').unwrap_or((filter, ""));
        workload == self.workload && self.size.contains(size)
    }

    fn new(
        workload: &'static str,
        size: String,
        build: impl Fn() -> Workload + Sync + 'static,
    ) -> Self {
        Self {
            workload,
            size,
            build: Box::new(move || Ok(build())),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.workload, self.size)
    }
}

/// Every workload at the given sizes. The solver also runs on each of `matrices`.
pub(crate) fn cases(sizes: Sizes, matrices: &[PathBuf], device: &Device) -> Vec<Case> {
    let cases = [
        chain::cases(sizes),
        wide::cases(sizes),
        solve::cases(sizes, matrices),
        decode::cases(sizes),
        train::cases(sizes),
        physics::cases(sizes),
        request::cases(sizes),
        stencil::cases(sizes),
        rebind::cases(sizes),
        opaque::cases(sizes, device),
        image::cases(sizes),
        ode::cases(sizes),
        sort::cases(sizes),
    ];
    cases.into_iter().flatten().collect()
}

/// About this many kernels, in rounds of elementwise work, a reduction and an exchange between
/// blocks. It is for timing the planner, and is never run.
pub(crate) fn long_program(kernels: usize) -> Program {
    use Argument::{Float, In, Int};
    let (mut p, n) = (Program::default(), 4096);
    let (start, bias, out) = (p.noise(n), p.noise(n), p.output::<f32>(n));
    let last = (0..kernels / 5).fold(start, |x, _| {
        let shifted = p.map(n, "add", &[In(x), In(bias)]);
        let odds = p.map(n, "exponential", &[In(shifted)]);
        let total = p.temporary::<f32>(1);
        p.reduce(total, ELEMENTWISE, "sum", &[In(odds)], n);
        let scores = p.map(n, "divide", &[In(odds), In(total)]);
        p.map(n, "blend", &[In(scores), Float(0.5), Int(n / 3)])
    });
    p.copy(out, last);
    p
}

/// A count as the tables print it: 1K is 1,024.
fn count(n: usize) -> String {
    match n.trailing_zeros() {
        20.. => format!("{}M", n >> 20),
        10.. => format!("{}K", n >> 10),
        _ => n.to_string(),
    }
}

/// The same `n` values from -1 to 1 for the same seed.
fn noise(seed: usize, n: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..n).map(|_| random.f32() * 2.0 - 1.0).collect()
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// Fails unless ‖actual − expected‖ ≤ tolerance · ‖expected‖. A NaN never passes.
fn ensure_close(what: &str, actual: &[f32], expected: &[f64], tolerance: f64) -> Result<()> {
    ensure!(actual.len() == expected.len(), "{what}: wrong length");
    let pairs = actual.iter().zip(expected);
    let error: f64 = pairs.map(|(&a, e)| (f64::from(a) - e).powi(2)).sum();
    let relative = (error / expected.iter().map(|e| e * e).sum::<f64>()).sqrt();
    ensure!(
        relative <= tolerance,
        "{what} differs from the host reference by {relative:.1e}, and {tolerance:.0e} is allowed"
    );
    Ok(())
}

/// A workload with one result in f32.
fn expecting(program: Program, result: Array, expected: Vec<f64>, tolerance: f64) -> Workload {
    Workload::new(program, move |outputs| {
        ensure_close("the result", &outputs.get(result), &expected, tolerance)
    })
}

impl Program {
    /// `function` of each pair of elements that two f32 arrays start with.
    fn on_host(&self, x: Array, y: Array, function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        let pairs = self
            .contents::<f32>(x)
            .into_iter()
            .zip(self.contents::<f32>(y));
        pairs.map(|(x, y)| function(x.into(), y.into())).collect()
    }

    /// A constant array of noise, different for each array.
    fn noise(&mut self, n: usize) -> Array {
        self.constant(&noise(self.arrays.len(), n))
    }

    /// Launches an elementwise kernel whose parameters are `out`, the operands and the length.
    fn map_into(&mut self, out: Array, kernel: &str, operands: &[Argument]) {
        let n = self.arrays[out.0].bytes / size_of::<f32>();
        let arguments = [&[Argument::Out(out)], operands, &[Argument::Int(n)]].concat();
        self.launch(ELEMENTWISE, kernel, Shape::elements(n), &arguments);
    }

    /// [`Self::map_into`] a new temporary.
    fn map(&mut self, n: usize, kernel: &str, operands: &[Argument]) -> Array {
        let out = self.temporary::<f32>(n);
        self.map_into(out, kernel, operands);
        out
    }

    /// Reduces `n` elements into `out` with a kernel that leaves one share per block: at once if a
    /// block is enough, and otherwise by way of `sum`.
    fn reduce(&mut self, out: Array, ptx: &'static str, kernel: &str, from: &[Argument], n: usize) {
        let blocks = n.div_ceil(16 * THREADS).min(1024);
        let shares = match blocks {
            1 => out,
            _ => self.temporary::<f32>(blocks),
        };
        let arguments = [&[Argument::Out(shares)], from, &[Argument::Int(n)]].concat();
        self.launch(ptx, kernel, Shape::blocks(blocks, THREADS), &arguments);
        if blocks > 1 {
            self.reduce(out, ELEMENTWISE, "sum", &[Argument::In(shares)], blocks);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closeness_is_relative_and_refuses_nan() {
        assert!(ensure_close("x", &[1000.1], &[1000.0], 1e-3).is_ok());
        assert!(ensure_close("x", &[0.0011], &[0.001], 1e-3).is_err());
        assert!(ensure_close("x", &[f32::NAN], &[1.0], 1e-3).is_err());
    }
}
