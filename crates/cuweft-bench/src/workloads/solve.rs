//! The `solve` example's conjugate gradients, from x = 0 to convergence.

#[path = "../../../cuweft/examples/solve/matrix/mod.rs"]
mod matrix;

use std::path::PathBuf;

use anyhow::ensure;
use matrix::System;

use super::{Case, Sizes};
use crate::program::Argument::{Double, In, Int, Out};
use crate::program::{Argument, Program, Shape, THREADS, Workload};

static PTX: &str = include_str!("../../../cuweft/examples/solve/cg.ptx");
const TOLERANCE: f64 = 1e-8;

pub(super) fn cases(sizes: Sizes, matrices: &[PathBuf]) -> Vec<Case> {
    let grids: &[(&str, usize)] = match sizes {
        Sizes::Standard => &[("solve", 64), ("solve", 128), ("solve-large", 1024)],
        Sizes::Sweep => &[("solve", 2), ("solve", 16), ("solve", 256), ("solve", 500)],
        Sizes::Small => &[("solve", 18)],
    };
    let matrices = matrices.iter().filter(|_| sizes != Sizes::Sweep);
    let files = matrices.cloned().map(|path| Case {
        workload: "solve",
        size: path.file_stem().unwrap_or_default().display().to_string(),
        build: Box::new(move || System::read(&path).map(build)),
    });
    let poisson = grids.iter().map(|&(workload, width)| Case {
        workload,
        size: format!("Poisson {width}²"),
        build: Box::new(move || System::poisson(width).map(build)),
    });
    files.chain(poisson).collect()
}

fn build(system: System) -> Workload {
    let n = system.rows();
    let blocks = n.div_ceil(THREADS);
    let rows = |program: &mut Program, kernel, arguments: &[Argument]| {
        let arguments = [arguments, &[Int(n)]].concat();
        program.launch(PTX, kernel, Shape::elements(n), &arguments);
    };
    let scalar = |program: &mut Program, kernel, arguments: &[Argument]| {
        program.launch(PTX, kernel, Shape::blocks(1, THREADS), arguments);
    };

    let mut cg = Program::default();
    let (starts, columns) = (
        cg.constant(&system.row_starts),
        cg.constant(&system.columns),
    );
    let [values, jacobi, b] =
        [&system.values, &system.inverse_diagonal, &system.b].map(|array| cg.constant(array));
    let (x, iterations) = (cg.output::<f64>(n), cg.output::<u32>(1));
    let [r, z, p, q] = [n; 4].map(|len| cg.temporary::<f64>(len));
    let [pq_sums, rz_sums, rr_sums] = [blocks; 3].map(|len| cg.temporary::<f64>(len));
    let [alpha, beta, rz] = [1; 3].map(|len| cg.temporary::<f64>(len));

    cg.zero(x);
    cg.zero(iterations);
    cg.copy(r, b);
    rows(&mut cg, "multiply", &[Out(z), In(jacobi), In(r)]);
    cg.copy(p, z);
    rows(&mut cg, "dot", &[Out(rz_sums), In(r), In(z)]);
    scalar(&mut cg, "sum", &[Out(rz), In(rz_sums), Int(blocks)]);
    cg.repeat(|cg, running| {
        let blocks = Int(blocks);
        let product = [Out(q), In(starts), In(columns), In(values), In(p)];
        rows(cg, "spmv", &product);
        rows(cg, "dot", &[Out(pq_sums), In(p), In(q)]);
        scalar(
            cg,
            "step_length",
            &[Out(alpha), In(rz), In(pq_sums), blocks],
        );
        rows(cg, "add_scaled", &[Out(x), In(alpha), In(p)]);
        rows(cg, "subtract_scaled", &[Out(r), In(alpha), In(q)]);
        rows(cg, "multiply", &[Out(z), In(jacobi), In(r)]);
        rows(cg, "dot", &[Out(rz_sums), In(r), In(z)]);
        rows(cg, "dot", &[Out(rr_sums), In(r), In(r)]);
        let weight = [Out(beta), Out(rz), In(rz_sums), blocks];
        scalar(cg, "direction_weight", &weight);
        rows(cg, "scale_and_add", &[Out(p), In(beta), In(z)]);
        let state = [
            Out(running),
            Out(iterations),
            In(alpha),
            In(rr_sums),
            blocks,
        ];
        let goal = [Double(system.b_norm()), Double(TOLERANCE), Int(10 * n)];
        scalar(cg, "check", &[&state[..], &goal].concat());
    });

    Workload::new(cg, move |outputs| {
        let residual = system.relative_residual(&outputs.get(x));
        let iterations = outputs.get::<u32>(iterations)[0];
        ensure!(
            residual <= 1.01 * TOLERANCE,
            "the true residual is {residual:.1e} after {iterations} iterations"
        );
        Ok(())
    })
}
