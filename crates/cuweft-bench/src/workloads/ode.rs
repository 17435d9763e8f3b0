//! Runge-Kutta steps for an ensemble of Lorenz systems: grid-stride loops and vector loads.

use super::{Case, Sizes, count, expecting, noise};
use crate::program::Argument::{Float, In, Int, Out};
use crate::program::{Argument, Program, Shape, THREADS, Workload};

static PTX: &str = include_str!("../../kernels/ode.ptx");
const STEPS: usize = 8;
const DT: f32 = 0.01;
const SIGMA: f32 = 10.0;
const BETA: f32 = 8.0 / 3.0;
const MOST_BLOCKS: usize = 1024;

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let counts: &[usize] = match sizes {
        Sizes::Standard => &[10_000],
        Sizes::Sweep => &[10, 1_000_000],
        Sizes::Small => &[300],
    };
    let case = |&n| Case::new("ode", format!("{} systems", count(n)), move || build(n));
    counts.iter().map(case).collect()
}

fn build(n: usize) -> Workload {
    let system = |r: &[f32]| [10.0 * r[0], 10.0 * r[1], 25.0 + 10.0 * r[2], 28.0 + r[3]];
    let start: Vec<[f32; 4]> = noise(0, 4 * n).chunks(4).map(system).collect();
    let mut p = Program::default();
    let (mut state, end) = (p.constant(&start), p.output::<[f32; 4]>(n));
    let shape = Shape::blocks(n.div_ceil(THREADS).min(MOST_BLOCKS), THREADS);
    let mut apply = |out: Option<_>, kernel, operands: &[Argument]| {
        let out = out.unwrap_or_else(|| p.temporary::<[f32; 4]>(n));
        p.launch(
            PTX,
            kernel,
            shape,
            &[&[Out(out)], operands, &[Int(n)]].concat(),
        );
        out
    };

    for step in 1..=STEPS {
        let (mut probe, mut operands) = (state, vec![In(state)]);
        for reach in [Some(DT / 2.0), Some(DT / 2.0), Some(DT), None] {
            let rate = apply(None, "lorenz", &[In(probe), Float(SIGMA), Float(BETA)]);
            operands.push(In(rate));
            if let Some(dt) = reach {
                probe = apply(None, "euler", &[In(state), In(rate), Float(dt)]);
            }
        }
        operands.push(Float(DT));
        state = apply((step == STEPS).then_some(end), "combine", &operands);
    }

    let solve =
        |start: [f32; 4]| (0..STEPS).fold(start.map(f64::from), |state, _| reference_step(state));
    expecting(p, end, start.into_iter().flat_map(solve).collect(), 1e-5)
}

fn reference_step(state: [f64; 4]) -> [f64; 4] {
    let [dt, sigma, beta] = [DT, SIGMA, BETA].map(f64::from);
    let rate_after = |time: f64, rate: [f64; 4]| {
        let [x, y, z, rho] = std::array::from_fn(|i| state[i] + time * rate[i]);
        [sigma * (y - x), x * (rho - z) - y, x * y - beta * z, 0.0]
    };
    let k1 = rate_after(0.0, [0.0; 4]);
    let k2 = rate_after(dt / 2.0, k1);
    let k3 = rate_after(dt / 2.0, k2);
    let k4 = rate_after(dt, k3);
    std::array::from_fn(|i| state[i] + dt * (k1[i] + 2.0 * (k2[i] + k3[i]) + k4[i]) / 6.0)
}
