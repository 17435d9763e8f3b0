//! One small request: features come from pinned memory, and their softmax scores go back to it.

use super::{Case, ELEMENTWISE, Sizes, count, expecting, noise, widen};
use crate::program::Argument::{Float, In};
use crate::program::{Inputs, Program, Role, Workload};

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let lengths: &[usize] = match sizes {
        Sizes::Standard | Sizes::Small => &[256],
        Sizes::Sweep => &[4, 1 << 12, 1 << 14, 1 << 16, 1 << 20],
    };
    let case = |&n: &usize| {
        let size = format!("{} bytes", count(n * size_of::<f32>()));
        Case::new("request", size, move || build(n))
    };
    lengths.iter().map(case).collect()
}

fn features(run: usize, n: usize) -> Vec<f32> {
    noise(1000 + run, n)
}

fn build(n: usize) -> Workload {
    let mut p = Program::default();
    let request = p.poisoned::<f32>(Role::Request, n);
    let reply = p.poisoned::<f32>(Role::Reply, n);
    let model = [(); 4].map(|()| p.noise(n));
    let [means, scales, weights, biases] = model;
    let (x, total) = (p.temporary::<f32>(n), p.temporary::<f32>(1));

    p.copy(x, request);
    let t = p.map(n, "subtract", &[In(x), In(means)]);
    let t = p.map(n, "multiply", &[In(t), In(scales)]);
    let t = p.map(n, "clamp", &[In(t), Float(-1.0), Float(1.0)]);
    let t = p.map(n, "multiply", &[In(t), In(weights)]);
    let t = p.map(n, "add", &[In(t), In(biases)]);
    let odds = p.map(n, "exponential", &[In(t)]);
    p.reduce(total, ELEMENTWISE, "sum", &[In(odds)], n);
    let scores = p.map(n, "divide", &[In(odds), In(total)]);
    p.copy(reply, scores);

    let [means, scales, weights, biases] = model.map(|array| widen(&p.contents(array)));
    let x = widen(&features(0, n));
    let standard = |i: usize| ((x[i] - means[i]) * scales[i]).clamp(-1.0, 1.0);
    let odds = (0..n).map(|i| (standard(i) * weights[i] + biases[i]).exp());
    let total: f64 = odds.clone().sum();
    let expected: Vec<f64> = odds.map(|odds| odds / total).collect();
    expecting(p, reply, expected, 1e-5).with_inputs(move |run| Inputs {
        request: bytemuck::cast_slice(&features(run, n)).to_vec(),
        ..Inputs::default()
    })
}
