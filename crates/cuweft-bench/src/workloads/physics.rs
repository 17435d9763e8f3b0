//! One frame of many small worlds, each a swinging rope: three substeps, each with a contact stage
//! that is skipped while nothing touches the floor, and a solver that stops once all worlds agree.

use anyhow::ensure;

use super::{Case, Sizes, count, ensure_close, noise};
use crate::program::Argument::{Float, In, Int, Out};
use crate::program::{Argument, Array, Program, Shape, Workload};

static PTX: &str = include_str!("../../kernels/physics.ptx");
const PARTICLES: usize = 8;
const SUBSTEPS: usize = 3;
const DT: f32 = 1.0 / 180.0;
const GRAVITY: f32 = 9.81;
const LINK: f32 = 0.1;
/// Out of the ropes' reach.
const FLOOR: f32 = -1.0;
const FRICTION: f32 = 0.5;
/// How much of a link's stretch each end takes back in one iteration.
const SHARE: f32 = 0.4;
/// 1% of a link.
const TOLERANCE: f32 = 1e-3;
const ITERATION_LIMIT: usize = 50;

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let counts: &[usize] = match sizes {
        Sizes::Standard => &[4096],
        Sizes::Sweep => &[1, 100, 1 << 15, 1 << 18],
        Sizes::Small => &[50],
    };
    let case = |&worlds| {
        let size = match worlds {
            1 => "1 world".into(),
            _ => format!("{} worlds", count(worlds)),
        };
        Case::new("physics", size, move || build(worlds))
    };
    counts.iter().map(case).collect()
}

#[derive(Clone, Copy)]
struct State {
    positions: Array,
    velocities: Array,
}

/// Each run steps from the same state to the same next one.
fn build(worlds: usize) -> Workload {
    let n = worlds * PARTICLES;
    let mut p = Program::default();
    let start = State {
        positions: p.constant(&ropes(n)),
        velocities: p.noise(2 * n),
    };
    let counters = [(); SUBSTEPS].map(|()| p.output::<u32>(2));
    let mut state = start;
    for (index, progress) in counters.into_iter().enumerate() {
        let [positions, velocities] = [(); 2].map(|()| match index + 1 {
            SUBSTEPS => p.output::<[f32; 2]>(n),
            _ => p.temporary::<[f32; 2]>(n),
        });
        let next = State {
            positions,
            velocities,
        };
        substep(&mut p, worlds, state, next, progress);
        state = next;
    }

    let [mut x, mut v] = [start.positions, start.velocities].map(|array| {
        let vectors = p.contents::<[f32; 2]>(array).into_iter();
        vectors
            .map(|vector| vector.map(f64::from))
            .collect::<Vec<_>>()
    });
    let iterations = [(); SUBSTEPS].map(|()| reference_substep(&mut x, &mut v));
    Workload::new(p, move |outputs| {
        for (progress, expected) in counters.into_iter().zip(iterations) {
            let actual = outputs.get::<u32>(progress)[1] as usize;
            ensure!(
                actual == expected && actual < ITERATION_LIMIT,
                "the solver took {actual} iterations, and the host reference {expected}"
            );
        }
        let [positions, velocities] = [state.positions, state.velocities].map(|a| outputs.get(a));
        ensure_close("the positions", &positions, x.as_flattened(), 1e-5)?;
        ensure_close("the velocities", &velocities, v.as_flattened(), 1e-3)
    })
}

/// Ropes whose links hang at random angles.
fn ropes(particles: usize) -> Vec<[f32; 2]> {
    let angles = noise(1000, particles);
    let ropes = angles.chunks(PARTICLES).flat_map(|rope| {
        rope.iter().scan([0.0; 2], |end, angle| {
            *end = [end[0] + LINK * angle.sin(), end[1] - LINK * angle.cos()];
            Some(*end)
        })
    });
    ropes.collect()
}

fn substep(p: &mut Program, worlds: usize, from: State, to: State, progress: Array) {
    let n = worlds * PARTICLES;
    let each = |p: &mut Program, kernel, arguments: &[Argument]| {
        let arguments = [arguments, &[Int(n)]].concat();
        p.launch(PTX, kernel, Shape::elements(n), &arguments);
    };
    let (x, old, dt, floor) = (to.positions, from.positions, Float(DT), Float(FLOOR));
    let [v, stretches] = [n; 2].map(|len| p.temporary::<[f32; 2]>(len));
    let contacts = p.temporary::<u32>(1);

    let forces = [Out(v), In(from.velocities), Float(GRAVITY), dt];
    each(p, "accelerate", &forces);
    each(p, "advance", &[Out(x), In(old), In(v), dt]);
    p.zero(contacts);
    each(p, "count_contacts", &[Out(contacts), In(x), floor]);
    p.run_if(contacts, |p| {
        let friction = [Out(x), In(old), floor, Float(FRICTION)];
        each(p, "apply_friction", &friction);
        each(p, "lift_to_floor", &[Out(x), floor]);
    });
    p.zero(progress);
    p.repeat(|p, running| {
        each(p, "measure_links", &[Out(stretches), In(x), Float(LINK)]);
        each(p, "relax_links", &[Out(x), In(stretches), Float(SHARE)]);
        let test = [Out(progress), In(stretches), Float(TOLERANCE), Int(worlds)];
        p.launch(PTX, "count_unsolved", Shape::elements(worlds), &test);
        let decision = [Out(running), Out(progress), Int(ITERATION_LIMIT)];
        p.launch(PTX, "decide", Shape::blocks(1, 1), &decision);
    });
    each(
        p,
        "differentiate",
        &[Out(to.velocities), In(x), In(old), dt],
    );
}

/// Returns the solver's iterations.
fn reference_substep(x: &mut [[f64; 2]], v: &mut Vec<[f64; 2]>) -> usize {
    let dt = f64::from(DT);
    let old = x.to_vec();
    for (x, v) in x.iter_mut().zip(&*v) {
        x[0] += dt * v[0];
        x[1] += dt * (v[1] - f64::from(GRAVITY) * dt);
    }
    let solved = (1..ITERATION_LIMIT).find(|_| {
        let worst = x.chunks_mut(PARTICLES).map(relax).fold(0.0, f64::max);
        worst <= f64::from(TOLERANCE)
    });
    let moves = x.iter().zip(old);
    *v = (moves.map(|(x, old)| [0, 1].map(|axis| (x[axis] - old[axis]) / dt))).collect();
    solved.unwrap_or(ITERATION_LIMIT)
}

/// One iteration on one rope. Returns the worst stretch that it found.
fn relax(rope: &mut [[f64; 2]]) -> f64 {
    let (mut start, mut worst) = ([0.0; 2], 0f64);
    for i in 0..PARTICLES {
        let link = [0, 1].map(|axis| rope[i][axis] - start[axis]);
        let length = (link[0] * link[0] + link[1] * link[1]).sqrt();
        let stretch = length - f64::from(LINK);
        (start, worst) = (rope[i], worst.max(stretch.abs()));
        for axis in [0, 1] {
            let pull = f64::from(SHARE) * stretch * link[axis] / length;
            rope[i][axis] -= pull;
            if i > 0 {
                rope[i - 1][axis] += pull;
            }
        }
    }
    worst
}
