//! Reading Matrix Market text.
//!
//! nalgebra-sparse parses it. That parser takes only a strict spelling, and panics on or misreads
//! some damaged lines, so each line is first checked and respelled.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nalgebra_sparse::CooMatrix;
use nalgebra_sparse::io::{MatrixMarketErrorKind, load_coo_from_matrix_market_str};

pub(super) fn parse(text: &str) -> Result<CooMatrix<f64>> {
    load_coo_from_matrix_market_str(&respell(text)?).map_err(|error| {
        let cause = match error.kind() {
            MatrixMarketErrorKind::EntryMismatch => "the file is truncated, or its size is wrong",
            MatrixMarketErrorKind::NonSquare => "the matrix is not square",
            MatrixMarketErrorKind::NotLowerTriangle => {
                "a symmetric file may list only the lower triangle (indices here count from 0)"
            }
            _ => "the file is not valid Matrix Market",
        };
        anyhow!("{cause}: {}", error.message().trim())
    })
}

fn respell(text: &str) -> Result<String> {
    let text = text.trim_start_matches('\u{feff}').to_ascii_lowercase();
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = (text.lines().map(str::trim).zip(1u64..)).filter(|(line, _)| !line.is_empty());
    let (first, _) = lines.next().context("the file is empty")?;
    let (mut strict, is_sparse) = banner(first)?;

    let mut lines = lines.filter(|(line, _)| !line.starts_with('%'));
    let (line, number) = (lines.next()).context("the file is truncated before its size line")?;
    let size = size(line, is_sparse).with_context(|| format!("line {number}"))?;
    size.iter()
        .try_for_each(|count| write!(strict, "{count} "))?;

    let bounds = if is_sparse { &size[..2] } else { &[] };
    for (line, number) in lines {
        entry(&mut strict, line, bounds).with_context(|| format!("line {number}"))?;
    }
    Ok(strict)
}

/// The banner for reading real numbers, and whether entries carry their indices.
fn banner(line: &str) -> Result<(String, bool)> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let ["%%matrixmarket", "matrix", format, field, symmetry] = fields[..] else {
        bail!(
            "the file must start with a line like `%%MatrixMarket matrix coordinate real general`"
        );
    };
    for (word, allowed) in [
        (format, ["coordinate", "array"].as_slice()),
        (field, &["real", "integer"]),
        (symmetry, &["general", "symmetric"]),
    ] {
        ensure!(
            allowed.contains(&word),
            "the first line says {word:?}, and the solver needs {}",
            allowed.join(" or ")
        );
    }
    let banner = format!("%%matrixmarket matrix {format} real {symmetry}\n");
    Ok((banner, format != "array"))
}

fn size(line: &str, is_sparse: bool) -> Result<Vec<i32>> {
    let counts = fields(line, if is_sparse { 3 } else { 2 })?.into_iter();
    counts.map(|count| integer(count, 0, i32::MAX)).collect()
}

/// Appends an entry that has an index for each of `bounds`.
fn entry(strict: &mut String, line: &str, bounds: &[i32]) -> Result<()> {
    let fields = fields(line, bounds.len() + 1)?;
    strict.push('\n');
    for (index, &bound) in fields.iter().zip(bounds) {
        write!(strict, "{} ", integer(index, 1, bound)?)?;
    }
    let text = fields[bounds.len()];
    // Fortran writes 1.0D+00.
    let value = text.replace('d', "e");
    ensure!(
        value.parse().is_ok_and(f64::is_finite),
        "`{text}` is not a finite number"
    );
    strict.push_str(&value);
    Ok(())
}

fn fields(line: &str, expected: usize) -> Result<Vec<&str>> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    ensure!(
        fields.len() == expected,
        "expected {expected} numbers but found {}; is the file truncated or damaged?",
        fields.len()
    );
    Ok(fields)
}

fn integer(text: &str, least: i32, most: i32) -> Result<i32> {
    let value = text.parse().ok().filter(|n| (least..=most).contains(n));
    value.with_context(|| format!("`{text}` is not a whole number from {least} to {most}"))
}
