#[path = "../../tests/conformance/planning.rs"]
mod planning;

use cuweft::{Device, Level};

use super::{Solver, System, TOLERANCE, solve};

const CLEAN: &str = "%%MatrixMarket matrix coordinate real symmetric
% A comment.
3 3 5
1 1 4.0
2 1 -1.0
2 2 5.0
3 2 -2.0
3 3 6.0
";

fn general(size_and_entries: &str) -> String {
    format!("%%MatrixMarket matrix coordinate real general\n{size_and_entries}")
}

fn outcome(text: &str) -> anyhow::Result<(u32, f64)> {
    let report = solve(&System::parse(text)?, None)?;
    Ok((report.iterations, report.relative_residual))
}

#[track_caller]
fn assert_refused(text: &str, cause: &str) {
    let message = format!("{:#}", outcome(text).expect_err(cause));
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

/// The same method in plain Rust.
fn iterations_on_the_host(system: &System) -> u32 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let (mut r, mut p, mut rz) = (system.b.clone(), vec![0.0; system.rows()], 1.0);
    let converged = (1..).find(|_| {
        let z = r.iter().zip(&system.inverse_diagonal).map(|(r, d)| r * d);
        let z: Vec<f64> = z.collect();
        let beta = dot(&r, &z) / rz;
        rz = dot(&r, &z);
        p.iter_mut().zip(z).for_each(|(p, z)| *p = z + beta * *p);
        let q: Vec<f64> = system.times(&p).collect();
        let alpha = rz / dot(&p, &q);
        r.iter_mut().zip(q).for_each(|(r, q)| *r -= alpha * q);
        dot(&r, &r).sqrt() <= TOLERANCE * system.b_norm()
    });
    converged.unwrap()
}

#[test]
fn poisson_converges_as_it_does_on_the_host() -> anyhow::Result<()> {
    let system = System::poisson(23)?;
    let report = solve(&system, None)?;
    assert_eq!(report.rows, 529);
    assert_eq!(report.iterations, iterations_on_the_host(&system));
    assert!(report.relative_residual <= TOLERANCE);
    assert!(report.nodes_planned < report.nodes_written);

    let json = serde_json::to_value(&report)?;
    assert_eq!(json["device"] == "cuda", Device::best()?.is_gpu());
    for key in [
        "rows",
        "iterations",
        "relative_residual",
        "nodes_written",
        "nodes_planned",
    ] {
        assert!(json[key].is_number(), "{key}");
    }
    Ok(())
}

#[test]
fn a_badly_scaled_matrix_gives_ones_with_the_same_bits_at_every_level() -> anyhow::Result<()> {
    // Rows of uneven length, and a diagonal that spans two orders of magnitude.
    let (n, mut entries) = (700, Vec::new());
    for i in 1..=n {
        entries.push(format!("{i} {i} {}", 20 + (i * i * 37) % 2000));
        let neighbours = (1..i).filter(|j| (i * 31 + j * 17) % 101 == 0);
        entries.extend(neighbours.map(|j| format!("{i} {j} -1.{}", j % 7)));
    }
    let banner = CLEAN.lines().next().unwrap();
    let text = format!(
        "{banner}\n{n} {n} {}\n{}",
        entries.len(),
        entries.join("\n")
    );

    // The other tests keep the first CPU device's own plans.
    let best = Device::best()?;
    let device = planning::as_for_a_gpu(if best.is_gpu() { best } else { Device::cpu(1) })?;
    let solver = Solver::build(&device, &System::parse(&text)?)?;
    let written = solver.run(&device, Level::None, 100)?;
    assert!(written.x.iter().all(|x| (x - 1.0).abs() < 1e-5));
    for level in [Level::Basic, Level::Balanced, Level::Aggressive] {
        assert_eq!(solver.run(&device, level, 100)?.x, written.x, "{level}");
    }
    Ok(())
}

#[test]
fn files_as_people_save_them_read_like_a_clean_one() -> anyhow::Result<()> {
    let clean = System::parse(CLEAN)?;
    assert_eq!(clean.b, [0.75, 0.5, 1.0]);
    let spellings = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n \t\n"),
        CLEAN.replace(' ', " \t "),
        CLEAN.replace("2 2", "% Another comment.\n  2 2"),
        CLEAN.replace("real", "integer").replace(".0", ""),
        CLEAN.replace(".0", ".0D+00"),
        CLEAN.to_uppercase(),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}\n{CLEAN}"),
        general("3 3 8\n3 3 6\n1 1 3\n1 1 1\n1 2 -1\n2 1 -1\n2 2 5\n2 3 -2\n3 2 -2"),
    ];
    for text in spellings {
        assert_eq!(System::parse(&text)?, clean, "{text:?}");
    }
    let dense = "%%MatrixMarket matrix array real symmetric\n3 3\n4\n-1\n0\n5\n-2\n6\n";
    assert_eq!(System::parse(dense)?.b, clean.b);
    Ok(())
}

#[test]
fn extreme_but_solvable_matrices_are_solved() -> anyhow::Result<()> {
    assert_eq!(outcome(&general("1 1 1\n1 1 3"))?.0, 1);
    assert_eq!(outcome(&general("2 2 2\n1 1 -3\n2 2 -7"))?.0, 1);
    for exponent in ["e-310", "e-200", "e200", "e307"] {
        assert_eq!(outcome(&CLEAN.replace(".0", exponent))?.0, 3, "{exponent}");
    }
    Ok(())
}

#[test]
fn a_damaged_file_is_refused_with_the_cause() {
    assert_refused("", "empty");
    assert_refused("1,2\n3,4\n", "must start with");
    assert_refused(&general(""), "truncated");
    assert_refused(&CLEAN.replace("3 3 6.0\n", ""), "truncated");
    assert_refused(&CLEAN.replace("3 3 6.0\n", "3 3"), "truncated");
    assert_refused(&CLEAN.replace("real", "complex"), "needs real");
    assert_refused(&CLEAN.replace("real", "pattern"), "needs real");
    assert_refused(&CLEAN.replace("symm", "skew-symm"), "needs general");
    assert_refused(&CLEAN.replace("5.0", "NaN"), "line 6: `nan`");
    assert_refused(&CLEAN.replace("5.0", "1e999"), "line 6: `1e999`");
    assert_refused(&CLEAN.replace("5.0", "5,5"), "line 6: `5,5`");
    assert_refused(&CLEAN.replace("2 2 5.0", "2 2.5"), "line 6");
    assert_refused(&CLEAN.replace("3 2 -2.0", "4 2 -2.0"), "line 7");
    assert_refused(&CLEAN.replace("3 2 -2.0", "3 0 -2.0"), "line 7");
}

#[test]
fn a_huge_declared_size_is_refused_without_allocating_it() {
    assert_refused(&general("2000000000 2000000000 1\n1 1 1"), "zero on its");
    assert_refused(&general("2 2 2000000000\n1 1 1"), "truncated");
    assert_refused(&general("99999999999999999999 1 1\n1 1 1"), "line 2");
}

#[test]
fn a_matrix_that_the_method_cannot_take_is_refused_with_the_cause() {
    assert_refused(&general("0 0 0"), "no rows");
    assert_refused(&general("2 3 2\n1 1 1\n2 2 1"), "not square");
    assert_refused(&CLEAN.replace("3 3 5", "3 4 5"), "not square");
    assert_refused(&CLEAN.replace("5.0", "0"), "diagonal, in row 2");
    assert_refused(&CLEAN.replace("3 3 6.0", "3 1 6.0"), "diagonal, in row 3");
    let two_by_two =
        |upper, lower| general(&format!("2 2 4\n1 1 1\n2 2 1\n1 2 {upper}\n2 1 {lower}"));
    assert_refused(&two_by_two("0.5", "0.50000000001"), "not symmetric");
    assert!(outcome(&two_by_two("0.5", "0.5000000000001")).is_ok());
    assert_refused(&two_by_two("-1", "-1"), "singular");
    assert_refused(&CLEAN.replace("-2.0", "-20.0"), "indefinite");
    assert_refused(&general("2 2 2\n1 1 1\n2 2 -1"), "indefinite");
}

#[test]
fn the_loop_stops_at_the_limit_and_says_so() -> anyhow::Result<()> {
    let message = solve(&System::poisson(10)?, Some(7))
        .unwrap_err()
        .to_string();
    let expected = "no convergence: it reached the limit on iterations. After iteration 7 ";
    assert!(message.starts_with(expected), "{message}");
    Ok(())
}
