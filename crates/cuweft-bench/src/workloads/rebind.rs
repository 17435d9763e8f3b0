//! A new argument for each of many kernels that cannot fuse, and then a replay.

use super::{Case, Sizes, count, expecting, noise, widen};
use crate::program::Argument::{Changing, In, Int};
use crate::program::{Inputs, Program, Workload};

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let shapes: &[(usize, usize)] = match sizes {
        Sizes::Standard => &[(1000, 1 << 14)],
        Sizes::Sweep => &[(2, 1 << 14), (30, 1 << 14), (1000, 100), (30, 1 << 21)],
        Sizes::Small => &[(10, 600)],
    };
    let case = |&(kernels, n)| {
        let size = format!("{kernels} kernels, {}", count(n));
        Case::new("rebind", size, move || build(kernels, n))
    };
    shapes.iter().map(case).collect()
}

/// Weights near 1 keep a thousand blends from flattening the data.
fn weights(run: usize, kernels: usize) -> Vec<f32> {
    let near_one = |value: f32| 0.99 + 0.01 * value;
    noise(run, kernels).into_iter().map(near_one).collect()
}

fn build(kernels: usize, n: usize) -> Workload {
    let mut p = Program::default();
    let (start, out, shift) = (p.noise(n), p.output::<f32>(n), n / 3);
    let operands = |x, kernel| [In(x), Changing(kernel), Int(shift)];
    let last = (0..kernels - 1).fold(start, |x, kernel| p.map(n, "blend", &operands(x, kernel)));
    p.map_into(out, "blend", &operands(last, kernels - 1));

    let mut x = widen(&p.contents(start));
    for weight in widen(&weights(0, kernels)) {
        let pairs = x.iter().zip(x[shift..].iter().chain(&x));
        x = pairs.map(|(a, b)| b + weight * (a - b)).collect();
    }
    expecting(p, out, x, 1e-4).with_inputs(move |run| Inputs {
        changing: weights(run, kernels),
        ..Inputs::default()
    })
}
