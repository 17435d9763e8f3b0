//! Edge detection on a frame, and a histogram of the result: 2D grids, bytes and atomics.

use anyhow::ensure;

use super::{Case, Sizes, ensure_close};
use crate::program::Argument::{Float, In, Int, Out};
use crate::program::{Argument, Program, Shape, THREADS, Workload};

static PTX: &str = include_str!("../../kernels/image.ptx");
const GAIN: f32 = 4.0;

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let widths: &[usize] = match sizes {
        Sizes::Standard => &[512],
        Sizes::Sweep => &[30, 2048],
        Sizes::Small => &[30],
    };
    let case = |&width| Case::new("image", format!("{width}²"), move || build(width));
    widths.iter().map(case).collect()
}

fn build(width: usize) -> Workload {
    let n = width * width;
    let mut random = fastrand::Rng::with_seed(1);
    let colours: Vec<[u8; 4]> = (0..n).map(|_| random.u32(..).to_le_bytes()).collect();
    let mut p = Program::default();
    let (frame, edges, bins) = (
        p.constant(&colours),
        p.output::<u8>(n),
        p.output::<u32>(256),
    );
    let filter_into = |p: &mut Program, out, kernel, operands: &[Argument]| {
        let arguments = [&[Out(out)], operands, &[Int(width)]].concat();
        p.launch(
            PTX,
            kernel,
            Shape::covering([width; 2], [32, 8]),
            &arguments,
        );
    };
    let mut filter = |kernel, operands: &[Argument]| {
        let out = p.temporary::<f32>(n);
        filter_into(&mut p, out, kernel, operands);
        In(out)
    };

    let grey = filter("luminance", &[In(frame)]);
    let smooth = filter("blur", &[grey, Int(1), Int(0)]);
    let smooth = filter("blur", &[smooth, Int(0), Int(1)]);
    let across = filter("slope", &[smooth, Int(1), Int(0)]);
    let down = filter("slope", &[smooth, Int(0), Int(1)]);
    let strength = filter("magnitude", &[across, down]);
    filter_into(&mut p, edges, "quantize", &[strength, Float(GAIN)]);
    p.zero(bins);
    let shape = Shape::blocks(n.div_ceil(8 * THREADS), THREADS);
    p.launch(PTX, "histogram", shape, &[Out(bins), In(edges), Int(n)]);

    let expected = reference(&colours, width);
    Workload::new(p, move |outputs| {
        let levels = outputs.get::<u8>(edges);
        let mut counts = [0; 256];
        levels
            .iter()
            .for_each(|&level| counts[usize::from(level)] += 1);
        ensure!(outputs.get::<u32>(bins) == counts, "the histogram is wrong");
        let levels: Vec<f32> = levels.into_iter().map(f32::from).collect();
        ensure_close("the edges", &levels, &expected, 1e-3)
    })
}

fn reference(colours: &[[u8; 4]], width: usize) -> Vec<f64> {
    // Applies taps, centred on each pixel, along one axis.
    let convolve = |image: &[f64], axis: usize, taps: &[f64]| -> Vec<f64> {
        let at = |index: usize| {
            let terms = taps.iter().enumerate().map(|(tap, weight)| {
                let mut place = [index % width, index / width];
                place[axis] = (place[axis] + tap)
                    .saturating_sub(taps.len() / 2)
                    .min(width - 1);
                weight * image[place[1] * width + place[0]]
            });
            terms.sum()
        };
        (0..image.len()).map(at).collect()
    };
    let grey = colours.iter().map(|colour| colour.map(f64::from));
    let grey: Vec<f64> = (grey.map(|[r, g, b, _]| 0.299 * r + 0.587 * g + 0.114 * b)).collect();
    let binomial = [1.0, 4.0, 6.0, 4.0, 1.0].map(|weight| weight / 16.0);
    let smooth = convolve(&convolve(&grey, 0, &binomial), 1, &binomial);
    let [across, down] = [0, 1].map(|axis| convolve(&smooth, axis, &[-1.0, 0.0, 1.0]));
    let level = |(a, b): (f64, f64)| (f64::from(GAIN) * a.hypot(b)).min(255.0).round();
    across.into_iter().zip(down).map(level).collect()
}
