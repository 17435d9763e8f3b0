//! A bitonic sort, a kernel to a pass: in place, with stores that depend on the data.

use anyhow::ensure;

use super::{Case, Sizes, count};
use crate::program::Argument::{Int, Out};
use crate::program::{Program, Shape, Workload};

static PTX: &str = include_str!("../../kernels/sort.ptx");

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let lengths: &[usize] = match sizes {
        Sizes::Standard => &[1 << 14],
        Sizes::Sweep => &[1 << 8, 1 << 21],
        Sizes::Small => &[1 << 10],
    };
    let case = |&n| Case::new("sort", format!("{} keys", count(n)), move || build(n));
    lengths.iter().map(case).collect()
}

fn build(n: usize) -> Workload {
    let mut random = fastrand::Rng::with_seed(1);
    let mut expected: Vec<u32> = (0..n).map(|_| random.u32(..)).collect();
    let mut p = Program::default();
    let (unsorted, keys) = (p.constant(&expected), p.output::<u32>(n));
    p.copy(keys, unsorted);
    for stage in 1..=n.ilog2() {
        for pass in (0..stage).rev() {
            let arguments = [Out(keys), Int(1 << stage), Int(1 << pass), Int(n / 2)];
            p.launch(PTX, "exchange", Shape::elements(n / 2), &arguments);
        }
    }

    expected.sort_unstable();
    Workload::new(p, move |outputs| {
        ensure!(
            outputs.get::<u32>(keys) == expected,
            "the keys are not sorted"
        );
        Ok(())
    })
}
