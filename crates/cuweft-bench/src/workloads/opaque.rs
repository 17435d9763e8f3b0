//! Work that the optimizer can do nothing with, and must not slow down.

use cuweft::Device;

use super::{Case, Sizes, count, ensure_close, expecting, noise, widen};
use crate::cublas::WORKSPACE_BYTES;
use crate::program::Argument::{Float, In};
use crate::program::{Gemm, Program, Step, Workload};

pub(super) fn cases(sizes: Sizes, device: &Device) -> Vec<Case> {
    let lengths: &[usize] = match sizes {
        Sizes::Standard => &[1 << 24],
        Sizes::Sweep => &[1, 1 << 20],
        Sizes::Small => &[1000],
    };
    let case = |&n| {
        let size = format!("one kernel, {}", count(n));
        Case::new("opaque", size, move || one_kernel(n))
    };
    let width = match sizes {
        Sizes::Standard => 512,
        Sizes::Sweep => 2048,
        Sizes::Small => 64,
    };
    let library = || {
        Case::new("opaque", format!("cuBLAS, {width}²"), move || {
            layers(width)
        })
    };
    lengths
        .iter()
        .map(case)
        .chain(device.is_gpu().then(library))
        .collect()
}

/// Matrix products by cuBLAS, each followed by a kernel of ours.
fn layers(width: usize) -> Workload {
    const LAYERS: usize = 4;
    let n = width * width;
    let mut p = Program::default();
    let gain = (3.0 / width as f32).sqrt();
    let weights: Vec<f32> = noise(1000, n).iter().map(|value| gain * value).collect();
    let (start, matrix, out) = (p.noise(n), p.constant(&weights), p.output::<f32>(n));
    let workspace = p.temporary::<u8>(WORKSPACE_BYTES);
    let mut x = start;
    for layer in 1..=LAYERS {
        let product = p.temporary::<f32>(n);
        let arrays = [product, workspace, x, matrix];
        p.steps.push(Step::Gemm(Gemm { width, arrays }));
        x = if layer == LAYERS {
            out
        } else {
            p.temporary::<f32>(n)
        };
        p.map_into(x, "hyperbolic_tangent", &[In(product)]);
    }

    // Rows are independent, and the reference follows the last.
    let (weights, mut row) = (widen(&weights), widen(&p.contents(start)[n - width..]));
    for _ in 0..LAYERS {
        let column = |j: usize| {
            (0..width)
                .map(|i| row[i] * weights[i * width + j])
                .sum::<f64>()
        };
        row = (0..width).map(|j| column(j).tanh()).collect();
    }
    Workload::new(p, move |outputs| {
        ensure_close("the last row", &outputs.get(out)[n - width..], &row, 1e-4)
    })
}

fn one_kernel(n: usize) -> Workload {
    let mut p = Program::default();
    let (x, y, out) = (p.noise(n), p.noise(n), p.output::<f32>(n));
    p.map_into(out, "axpy", &[In(x), In(y), Float(0.5)]);
    let expected = p.on_host(x, y, |x, y| x / 2.0 + y);
    expecting(p, out, expected, 1e-6)
}
