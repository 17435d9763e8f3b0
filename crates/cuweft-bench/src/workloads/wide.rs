//! 256 independent kernels of four kinds, each on arrays of its own.

use super::{Case, Sizes, count, ensure_close};
use crate::program::Argument::{Float, In};
use crate::program::{Array, Program, Workload};

const KERNELS: usize = 256;

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let ranges: &[(usize, usize)] = match sizes {
        Sizes::Standard => &[(1 << 10, 1 << 10), (1 << 10, 1 << 14), (1 << 14, 1 << 14)],
        Sizes::Sweep => &[(1, 100), (1 << 15, 1 << 15), (1 << 17, 1 << 17)],
        Sizes::Small => &[(10, 300)],
    };
    let case = |&(shortest, longest)| {
        let size = if shortest == longest {
            count(longest)
        } else {
            format!("{} to {}", count(shortest), count(longest))
        };
        Case::new("wide", size, move || build(shortest, longest))
    };
    ranges.iter().map(case).collect()
}

fn build(shortest: usize, longest: usize) -> Workload {
    let mut p = Program::default();
    let mut random = fastrand::Rng::with_seed(1);
    let results: Vec<_> = (0..KERNELS)
        .map(|index| add_kernel(&mut p, index % 4, random.usize(shortest..=longest)))
        .collect();

    Workload::new(p, move |outputs| {
        (results.iter()).try_for_each(|(out, expected)| {
            ensure_close("a result", &outputs.get(*out), expected, 1e-5)
        })
    })
}

/// Adds a kernel, and returns its output with what that should hold.
fn add_kernel(p: &mut Program, kind: usize, n: usize) -> (Array, Vec<f64>) {
    let (x, out) = (p.noise(n), p.output::<f32>(n));
    let y = if kind < 2 { p.noise(n) } else { x };
    let (kernel, operands, reference): (_, &[_], fn(f64, f64) -> f64) = match kind {
        0 => ("axpy", &[In(x), In(y), Float(0.5)], |x, y| 0.5 * x + y),
        1 => ("multiply", &[In(x), In(y)], |x, y| x * y),
        2 => ("sigmoid", &[In(x)], |x, _| 1.0 / (1.0 + (-x).exp())),
        _ => ("clamp", &[In(x), Float(-0.5), Float(0.5)], |x, _| {
            x.clamp(-0.5, 0.5)
        }),
    };
    p.map_into(out, kernel, operands);
    (out, p.on_host(x, y, reference))
}
