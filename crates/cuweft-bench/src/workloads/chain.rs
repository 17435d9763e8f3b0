//! Sixteen mixed elementwise kernels, each writing a new temporary.

use super::{Case, Sizes, count, expecting};
use crate::program::Argument::{Float, In};
use crate::program::{Program, Workload};

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let lengths: &[usize] = match sizes {
        Sizes::Standard => &[1 << 10, 1 << 20, 1 << 24],
        Sizes::Sweep => &[1, 100, 1 << 14, 100_003, 1 << 18, 1 << 22],
        Sizes::Small => &[1000],
    };
    let case = |&n| Case::new("chain", count(n), move || build(n));
    lengths.iter().map(case).collect()
}

fn build(n: usize) -> Workload {
    let mut p = Program::default();
    let (x, y, out) = (p.noise(n), p.noise(n), p.output::<f32>(n));
    let t = p.map(n, "affine", &[In(x), Float(1.5), Float(0.25)]);
    let t = p.map(n, "multiply", &[In(t), In(y)]);
    let mixed = p.map(n, "add", &[In(t), In(x)]);
    let t = p.map(n, "sigmoid", &[In(mixed)]);
    let t = p.map(n, "multiply", &[In(t), In(mixed)]);
    let t = p.map(n, "axpy", &[In(y), In(t), Float(0.5)]);
    let t = p.map(n, "hyperbolic_tangent", &[In(t)]);
    let gap = p.map(n, "subtract", &[In(t), In(x)]);
    let t = p.map(n, "square", &[In(gap)]);
    let t = p.map(n, "affine", &[In(t), Float(0.75), Float(0.01)]);
    let t = p.map(n, "square_root", &[In(t)]);
    let t = p.map(n, "maximum", &[In(t), In(y)]);
    let t = p.map(n, "axpy", &[In(gap), In(t), Float(-0.8)]);
    let t = p.map(n, "relu", &[In(t)]);
    let t = p.map(n, "clamp", &[In(t), Float(0.05), Float(2.0)]);
    p.map_into(out, "add", &[In(t), In(y)]);

    let expected = p.on_host(x, y, reference);
    expecting(p, out, expected, 1e-5)
}

fn reference(x: f64, y: f64) -> f64 {
    let mixed = (1.5 * x + 0.25) * y + x;
    let gap = (0.5 * y + mixed / (1.0 + (-mixed).exp())).tanh() - x;
    let size = (0.75 * gap * gap + 0.01).sqrt().max(y);
    (size - 0.8 * gap).clamp(0.05, 2.0) + y
}
