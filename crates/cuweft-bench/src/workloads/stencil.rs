//! Jacobi steps on a square grid. Each step needs its neighbours' results, so none can fuse.

use super::{Case, Sizes, expecting, noise, widen};
use crate::program::Argument::{In, Int, Out};
use crate::program::{Program, Role, Shape, Workload};

static PTX: &str = include_str!("../../kernels/stencil.ptx");

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let grids: &[(usize, usize)] = match sizes {
        Sizes::Standard => &[(128, 256), (2048, 256)],
        Sizes::Sweep => &[(8, 256), (32, 256), (500, 256), (1024, 64), (4096, 16)],
        Sizes::Small => &[(40, 8)],
    };
    let case = |&(width, steps)| {
        let size = format!("{width}², {steps} steps");
        Case::new("stencil", size, move || build(width, steps))
    };
    grids.iter().map(case).collect()
}

/// Each run goes on from the last, and an even number of steps ends in the grid it started from.
fn build(width: usize, steps: usize) -> Workload {
    let mut p = Program::default();
    let start = noise(0, width * width);
    let grids = [(); 2].map(|()| p.array(Role::Output, &start));
    let shape = Shape::covering([width, width], [32, 8]);
    for step in 0..steps {
        let (from, to) = (grids[step % 2], grids[1 - step % 2]);
        p.launch(PTX, "jacobi", shape, &[Out(to), In(from), Int(width)]);
    }
    expecting(p, grids[0], widen(&reference(&start, width, steps)), 1e-5)
}

fn reference(start: &[f32], width: usize, steps: usize) -> Vec<f32> {
    let (mut now, mut next) = (start.to_vec(), start.to_vec());
    for _ in 0..steps {
        for y in 1..width - 1 {
            let row = |y: usize| &now[y * width..][..width];
            let (above, here, below) = (row(y - 1), row(y), row(y + 1));
            let out = &mut next[y * width..][..width];
            for x in 1..width - 1 {
                out[x] = (above[x] + below[x] + here[x - 1] + here[x + 1]) / 4.0;
            }
        }
        std::mem::swap(&mut now, &mut next);
    }
    now
}
