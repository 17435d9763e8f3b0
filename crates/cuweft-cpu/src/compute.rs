//! Applies an operation to all the threads in a mask.

use cuweft_ptx::semantics::Consumer;

use crate::lanes::{LANES, Row, Rows, bits};
use crate::threads::Mask;

/// A destination followed by up to four arguments.
pub(crate) type Operands = [Rows; 5];

pub(crate) trait Compute: Send + Sync {
    fn apply(&self, file: &mut [Row], threads: &Mask, operands: &Operands);

    /// The result in one thread, of an operation that has no fourth argument.
    fn once(&self, a: u64, b: u64, c: u64) -> u64;
}

/// Makes a [`Compute`] of an operation.
pub(crate) struct AcrossLanes;

impl Consumer for AcrossLanes {
    type Output = Box<dyn Compute>;

    fn simple<const N: usize>(
        self,
        function: impl Fn([u64; N]) -> u64 + Copy + Send + Sync + 'static,
    ) -> Self::Output {
        Box::new(ByRow(function))
    }

    fn costly(self, function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Self::Output {
        Box::new(ByLane(function))
    }
}

struct ByRow<const N: usize, F: Fn([u64; N]) -> u64>(F);

impl<const N: usize, F: Fn([u64; N]) -> u64 + Copy + Send + Sync> Compute for ByRow<N, F> {
    fn apply(&self, file: &mut [Row], threads: &Mask, operands: &Operands) {
        whole_rows(self.0, file, threads, operands);
    }

    fn once(&self, a: u64, b: u64, c: u64) -> u64 {
        self.0(std::array::from_fn(|i| [a, b, c, 0][i]))
    }
}

vectorized! {
    fn whole_rows<const N: usize, F: Fn([u64; N]) -> u64 + Copy>(
        function: F,
        file: &mut [Row],
        threads: &Mask,
        operands: &Operands,
    ) {
        for (warp, lanes) in threads.warps() {
            let args: [&Row; N] = std::array::from_fn(|i| &file[operands[i + 1].of(warp)]);
            let mut result = Row::default();
            for lane in 0..LANES {
                result[lane] = function(std::array::from_fn(|i| args[i][lane]));
            }
            file[operands[0].of(warp)].blend(&result, lanes);
        }
    }
}

struct ByLane<F>(F);

impl<F: Fn([u64; 4]) -> u64 + Send + Sync> Compute for ByLane<F> {
    fn apply(&self, file: &mut [Row], threads: &Mask, operands: &Operands) {
        for (warp, lanes) in threads.warps() {
            let [dst, a, b, c, d] = operands.map(|rows| rows.of(warp));
            for i in bits(lanes) {
                file[dst][i] = self.0([file[a][i], file[b][i], file[c][i], file[d][i]]);
            }
        }
    }

    fn once(&self, a: u64, b: u64, c: u64) -> u64 {
        self.0([a, b, c, 0])
    }
}
