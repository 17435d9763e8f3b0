//! The linear system: reading or making its matrix, and checking that conjugate gradients apply.

mod market;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nalgebra_sparse::{CooMatrix, CsrMatrix};

/// How far an entry may differ from its mirror image, relative to their size and the diagonal's.
const ASYMMETRY: f64 = 1e-12;

/// A x = b for a symmetric A in compressed sparse rows, where b = A·1.
#[derive(Debug, PartialEq)]
pub(crate) struct System {
    pub(crate) row_starts: Vec<i32>,
    pub(crate) columns: Vec<i32>,
    pub(crate) values: Vec<f64>,
    /// The Jacobi preconditioner.
    pub(crate) inverse_diagonal: Vec<f64>,
    pub(crate) b: Vec<f64>,
}

impl System {
    /// The five-point Laplacian on a square grid.
    pub(crate) fn poisson(width: usize) -> Result<Self> {
        let n = width * width;
        let mut matrix = CooMatrix::new(n, n);
        for i in 0..n {
            matrix.push(i, i, 4.0);
            let left = (i % width > 0).then(|| i - 1);
            for j in left.into_iter().chain(i.checked_sub(width)) {
                matrix.push(i, j, -1.0);
                matrix.push(j, i, -1.0);
            }
        }
        Self::new(&matrix)
    }

    /// Reads a Matrix Market file.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&String::from_utf8_lossy(&std::fs::read(path)?));
        read().with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        Self::new(&market::parse(text)?)
    }

    fn new(entries: &CooMatrix<f64>) -> Result<Self> {
        let (rows, columns, count) = (entries.nrows(), entries.ncols(), entries.nnz());
        ensure!(
            rows == columns,
            "the matrix is not square: it has {rows} rows and {columns} columns"
        );
        ensure!(rows > 0, "the matrix has no rows");
        // This comes before any work by row, so that a huge declared size costs nothing.
        ensure!(
            count >= rows,
            "the matrix has a zero on its diagonal: it has {rows} rows and only {count} entries"
        );
        ensure!(
            i32::try_from(count).is_ok(),
            "the matrix has {count} entries, and the kernels take at most {}",
            i32::MAX
        );
        let mut matrix = CsrMatrix::from(entries);
        check_symmetry(&matrix, &diagonal(&matrix)?)?;
        normalize(matrix.values_mut());

        let b: Vec<f64> = (matrix.row_iter().map(|row| row.values().iter().sum())).collect();
        ensure!(
            b.iter().any(|&sum| sum != 0.0),
            "the matrix is singular: each of its rows sums to zero"
        );
        let narrow = |indices: &[usize]| indices.iter().map(|&index| index as i32).collect();
        Ok(Self {
            row_starts: narrow(matrix.row_offsets()),
            columns: narrow(matrix.col_indices()),
            values: matrix.values().to_vec(),
            inverse_diagonal: diagonal(&matrix)?.into_iter().map(f64::recip).collect(),
            b,
        })
    }

    pub(crate) fn rows(&self) -> usize {
        self.b.len()
    }

    pub(crate) fn b_norm(&self) -> f64 {
        norm(self.b.iter().copied())
    }

    /// A x, computed on the host.
    pub(crate) fn times(&self, x: &[f64]) -> impl Iterator<Item = f64> {
        self.row_starts.windows(2).map(|row| {
            let entries = row[0] as usize..row[1] as usize;
            (entries.map(|k| self.values[k] * x[self.columns[k] as usize])).sum()
        })
    }

    /// ‖b − A x‖ / ‖b‖
    pub(crate) fn relative_residual(&self, x: &[f64]) -> f64 {
        norm(self.times(x).zip(&self.b).map(|(ax, b)| b - ax)) / self.b_norm()
    }
}

fn norm(vector: impl Iterator<Item = f64>) -> f64 {
    vector.map(|value| value * value).sum::<f64>().sqrt()
}

fn diagonal(matrix: &CsrMatrix<f64>) -> Result<Vec<f64>> {
    let entries = (0..matrix.nrows()).map(|i| match matrix.index_entry(i, i).into_value() {
        0.0 => bail!("the matrix has a zero on its diagonal, in row {}", i + 1),
        value => Ok(value),
    });
    entries.collect()
}

fn check_symmetry(matrix: &CsrMatrix<f64>, diagonal: &[f64]) -> Result<()> {
    for (i, j, &value) in matrix.triplet_iter() {
        let mirror = matrix.index_entry(j, i).into_value();
        let scale = (diagonal[i].abs().sqrt() * diagonal[j].abs().sqrt()).max(value.abs());
        let (i, j) = (i + 1, j + 1);
        ensure!(
            value.is_finite(),
            "the entries at ({i}, {j}) add up to {value}"
        );
        ensure!(
            (value - mirror).abs() <= ASYMMETRY * scale,
            "the matrix is not symmetric: entry ({i}, {j}) is {value:?} but ({j}, {i}) is {mirror:?}"
        );
    }
    Ok(())
}

/// Brings the largest entry near 1, so that squares neither overflow nor vanish. Dividing by a
/// power of two changes neither the solution nor any rounding.
fn normalize(values: &mut [f64]) {
    let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
    let scale = largest.log2().floor().min(1023.0).exp2();
    values.iter_mut().for_each(|value| *value /= scale);
}
