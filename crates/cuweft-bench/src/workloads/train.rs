//! One training step of a two-layer perceptron: forward, loss, backward, and Adam with a rate
//! that changes every step.

use anyhow::Result;

use super::{Case, Sizes, ensure_close, noise, widen};
use crate::program::Argument::{Changing, Float, In, Int, Out};
use crate::program::{Argument, Array, Inputs, Outputs, Program, Role, Shape, Workload};

static PTX: &str = include_str!("../../kernels/train.ptx");
const TILE: usize = 16;
const BETAS: [f32; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;

/// The network maps `outer` features through `hidden` back to `outer`.
#[derive(Clone, Copy)]
struct Dimensions {
    outer: usize,
    hidden: usize,
    batch: usize,
}

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let shapes: &[[usize; 3]] = match sizes {
        Sizes::Standard | Sizes::Small => &[[64, 32, 32]],
        Sizes::Sweep => &[[6, 3, 2], [200, 100, 50], [512, 256, 256], [2048, 1024, 16]],
    };
    let case = |&[outer, hidden, batch]: &[usize; 3]| {
        let size = format!("{outer}-{hidden}-{outer}, batch {batch}");
        let dimensions = Dimensions {
            outer,
            hidden,
            batch,
        };
        Case::new("train", size, move || build(dimensions))
    };
    shapes.iter().map(case).collect()
}

/// A decaying learning rate, times Adam's bias corrections.
fn rate(run: usize) -> f32 {
    let step = run as f32 + 1.0;
    let [first, second] = BETAS.map(|beta| 1.0 - beta.powf(step));
    1e-3 / (1.0 + step / 100.0) * second.sqrt() / first
}

/// A trained tensor with its gradient and Adam's moments.
#[derive(Clone, Copy)]
struct Tensor {
    len: usize,
    values: Array,
    gradient: Array,
    mean: Array,
    variance: Array,
}

impl Tensor {
    fn new(p: &mut Program, len: usize, fan_in: usize) -> Self {
        let mut values = noise(p.arrays.len(), len);
        let bound = (fan_in as f32).sqrt().recip();
        values.iter_mut().for_each(|value| *value *= bound);
        Self {
            len,
            values: p.array(Role::Output, &values),
            gradient: p.temporary::<f32>(len),
            mean: p.array(Role::Output, &vec![0f32; len]),
            variance: p.array(Role::Output, &vec![0f32; len]),
        }
    }

    fn update(self, p: &mut Program) {
        let state = [self.values, self.mean, self.variance].map(Out);
        let settings = [BETAS[0], BETAS[1], EPSILON].map(Float);
        let step = [In(self.gradient), Changing(0)];
        let arguments = [&state[..], &step, &settings, &[Int(self.len)]].concat();
        p.launch(PTX, "adam", Shape::elements(self.len), &arguments);
    }

    /// The moments show the gradient's size, which Adam's first step all but hides.
    fn check(self, outputs: &Outputs, start: &[f64], gradient: &[f64]) -> Result<()> {
        let [first, second] = BETAS.map(|beta| 1.0 - f64::from(beta));
        let mean: Vec<f64> = gradient.iter().map(|g| first * g).collect();
        let variance: Vec<f64> = gradient.iter().map(|g| second * g * g).collect();
        let step =
            |i: usize| f64::from(rate(0)) * mean[i] / (variance[i].sqrt() + f64::from(EPSILON));
        let values: Vec<f64> = (0..self.len).map(|i| start[i] - step(i)).collect();
        ensure_close("Adam's mean", &outputs.get(self.mean), &mean, 1e-4)?;
        ensure_close("its variance", &outputs.get(self.variance), &variance, 1e-4)?;
        ensure_close("a tensor", &outputs.get(self.values), &values, 1e-4)
    }
}

/// Launches a kernel that writes an `m` by `n` product over `k`.
fn product(p: &mut Program, kernel: &str, arrays: &[Argument], [m, n, k]: [usize; 3]) {
    let arguments = [arrays, &[Int(m), Int(n), Int(k)]].concat();
    p.launch(PTX, kernel, Shape::covering([n, m], [TILE; 2]), &arguments);
}

#[derive(Clone, Copy)]
struct Layer {
    weights: Tensor,
    bias: Tensor,
    inputs: usize,
    outputs: usize,
}

impl Layer {
    fn new(p: &mut Program, inputs: usize, outputs: usize) -> Self {
        Self {
            weights: Tensor::new(p, outputs * inputs, inputs),
            bias: Tensor::new(p, outputs, inputs),
            inputs,
            outputs,
        }
    }

    fn forward(self, p: &mut Program, x: Array, batch: usize) -> Array {
        let y = p.temporary::<f32>(batch * self.outputs);
        let arrays = [Out(y), In(x), In(self.weights.values), In(self.bias.values)];
        product(p, "linear", &arrays, [batch, self.outputs, self.inputs]);
        y
    }

    fn find_gradients(self, p: &mut Program, x: Array, dy: Array, batch: usize) {
        let arrays = [Out(self.weights.gradient), In(dy), In(x)];
        let extents = [self.outputs, self.inputs, batch];
        product(p, "transposed_matmul", &arrays, extents);
        let shape = Shape::covering([self.outputs, TILE], [TILE; 2]);
        let sums = [
            Out(self.bias.gradient),
            In(dy),
            Int(batch),
            Int(self.outputs),
        ];
        p.launch(PTX, "column_sums", shape, &sums);
    }
}

fn build(dimensions: Dimensions) -> Workload {
    let Dimensions {
        outer,
        hidden,
        batch,
    } = dimensions;
    let (wide, narrow) = (batch * outer, batch * hidden);
    let mut p = Program::default();
    let (x, target, loss) = (p.noise(wide), p.noise(wide), p.output::<f32>(1));
    let first = Layer::new(&mut p, outer, hidden);
    let second = Layer::new(&mut p, hidden, outer);
    let tensors = [first.weights, first.bias, second.weights, second.bias];
    let [dy, dh, dz] = [wide, narrow, narrow].map(|len| p.temporary::<f32>(len));

    let z = first.forward(&mut p, x, batch);
    let h = p.map(narrow, "relu", &[In(z)]);
    let y = second.forward(&mut p, h, batch);
    p.reduce(loss, PTX, "squared_error", &[In(y), In(target)], wide);
    let error = [Out(dy), In(y), In(target), Int(wide)];
    p.launch(PTX, "squared_error_backward", Shape::elements(wide), &error);
    let back = [Out(dh), In(dy), In(second.weights.values)];
    product(&mut p, "matmul", &back, [batch, hidden, outer]);
    second.find_gradients(&mut p, h, dy, batch);
    let gate = [Out(dz), In(dh), In(h), Int(narrow)];
    p.launch(PTX, "relu_backward", Shape::elements(narrow), &gate);
    first.find_gradients(&mut p, x, dz, batch);
    tensors.iter().for_each(|tensor| tensor.update(&mut p));

    let read = |array| widen(&p.contents(array));
    let values = tensors.map(|tensor| read(tensor.values));
    let (expected, gradients) = reference(dimensions, &values, &read(x), &read(target));
    let workload = Workload::new(p, move |outputs| {
        ensure_close("the loss", &outputs.get(loss), &[expected], 1e-5)?;
        (0..tensors.len()).try_for_each(|i| tensors[i].check(outputs, &values[i], &gradients[i]))
    });
    workload.with_inputs(|run| Inputs {
        changing: vec![rate(run)],
        ..Inputs::default()
    })
}

/// The loss and each tensor's gradient, a sample at a time.
fn reference(
    Dimensions { outer, hidden, .. }: Dimensions,
    tensors: &[Vec<f64>; 4],
    samples: &[f64],
    targets: &[f64],
) -> (f64, [Vec<f64>; 4]) {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let add_scaled = |sum: &mut [f64], scale: f64, x: &[f64]| {
        sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += scale * x);
    };
    let [w1, b1, w2, b2] = tensors;
    let [mut dw1, mut db1, mut dw2, mut db2] = tensors.each_ref().map(|t| vec![0.0; t.len()]);
    let (mut loss, count) = (0.0, targets.len() as f64);
    for (x, target) in samples.chunks(outer).zip(targets.chunks(outer)) {
        let units = w1.chunks(outer).zip(b1);
        let h: Vec<f64> = units.map(|(w, b)| (dot(w, x) + b).max(0.0)).collect();
        let mut dh = vec![0.0; hidden];
        for (i, w) in w2.chunks(hidden).enumerate() {
            let error = dot(w, &h) + b2[i] - target[i];
            let slope = 2.0 * error / count;
            loss += error * error / count;
            db2[i] += slope;
            add_scaled(&mut dw2[i * hidden..], slope, &h);
            add_scaled(&mut dh, slope, w);
        }
        for j in (0..hidden).filter(|&j| h[j] > 0.0) {
            db1[j] += dh[j];
            add_scaled(&mut dw1[j * outer..], dh[j], x);
        }
    }
    (loss, [dw1, db1, dw2, db2])
}
