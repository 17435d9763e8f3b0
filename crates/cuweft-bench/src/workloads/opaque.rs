//! Work that the optimizer can do nothing with, and must not slow down.

use super::{Case, Sizes, count, expecting};
use crate::program::Argument::{Float, In};
use crate::program::{Program, Workload};

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let lengths: &[usize] = match sizes {
        Sizes::Standard => &[1 << 24],
        Sizes::Sweep => &[1, 1 << 20],
        Sizes::Small => &[1000],
    };
    let case = |&n| {
        let size = format!("one kernel, {}", count(n));
        Case::new("opaque", size, move || one_kernel(n))
    };
    lengths.iter().map(case).collect()
}

fn one_kernel(n: usize) -> Workload {
    let mut p = Program::default();
    let (x, y, out) = (p.noise(n), p.noise(n), p.output::<f32>(n));
    p.map_into(out, "axpy", &[In(x), In(y), Float(0.5)]);
    let expected = p.on_host(x, y, |x, y| x / 2.0 + y);
    expecting(p, out, expected, 1e-6)
}
