//! The speed of the CPU back end. docs/cpu.md has the figures.

use std::hint::black_box;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use cuweft::{Device, ExecOptions, Graph, Level, Ops, Shape};
use cuweft_cpu::memory::{self, Allocation};
use cuweft_cpu::{Kernel, Launch, Module};

use crate::measure::{Timing, timed};
use crate::table::{Table, figure};

const ELEMENTWISE: &str = include_str!("../kernels/elementwise.ptx");
const SOLVER: &str = include_str!("../../cuweft/examples/solve/cg.ptx");
const DECODE: &str = include_str!("../kernels/decode.ptx");

const SIDE: usize = 1024;
const ELEMENTS: usize = SIDE * SIDE;
const THREADS: u32 = 256;
const SAMPLES: usize = 9;

/// Fills the output, which it gets as 64-bit words for their alignment.
type PlainLoop = Box<dyn Fn(&mut [u64])>;

/// A kernel with a thread per element, and a plain loop that gives the same result.
struct Case {
    name: &'static str,
    kernel: Kernel,
    /// The first is the output.
    buffers: Vec<Allocation>,
    /// The arguments between the buffers and the length.
    scalars: &'static [f32],
    plain: PlainLoop,
}

pub(crate) fn print() -> Result<()> {
    let titles = [
        "Kernel, 1M threads",
        "One core, ms",
        "Instructions a second, billions",
        "Gain from a second core",
        "Checking mode, times slower",
        "Plain Rust loop, ms",
    ];
    let table = Table::start("The interpreter", 1, &titles);
    for case in cases()? {
        table.row(
            [case.name.to_owned()]
                .into_iter()
                .chain(case.measure()?.map(figure)),
        );
    }
    println!(
        "\nA node of 256 threads in a graph: {} µs",
        figure(tiny_node_us()?)
    );
    let parsing = median_us(|| Ok(black_box(cuweft_ptx::parse(DECODE)).map(drop)?))?;
    println!("Parsing: {} MB/s", figure(DECODE.len() as f64 / parsing));
    Ok(())
}

fn median_us(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let samples = (0..SAMPLES).map(|_| timed(&mut work).map(|((), time)| time));
    Ok(Timing::of(samples.collect::<Result<_>>()?).median_us)
}

impl Case {
    fn measure(&self) -> Result<[f64; 5]> {
        let mut parameters: Vec<u8> = self
            .buffers
            .iter()
            .flat_map(|b| b.address().to_ne_bytes())
            .collect();
        parameters.extend(cast_slice::<_, u8>(self.scalars));
        parameters.extend(bytes_of(&(ELEMENTS as u32)));
        let launch = Launch::new(
            [ELEMENTS as u32 / THREADS, 1, 1],
            [THREADS, 1, 1],
            &parameters,
        );
        let instructions = self.kernel.launch(&launch)? as f64;
        let [mut result, mut expected] = [(); 2].map(|()| vec![0u64; self.buffers[0].size() / 8]);
        memory::read(self.buffers[0].address(), cast_slice_mut(&mut result))?;
        (self.plain)(&mut expected);
        ensure!(
            result == expected,
            "{} differs from its plain loop",
            self.name
        );

        let time = |max_helpers, checked| {
            median_us(|| {
                Ok(self
                    .kernel
                    .launch(&Launch {
                        max_helpers,
                        checked,
                        ..launch
                    })
                    .map(drop)?)
            })
        };
        let (one, two, checked) = (time(0, false)?, time(1, false)?, time(0, true)?);
        let plain = median_us(|| {
            (self.plain)(black_box(&mut expected));
            Ok(())
        })?;
        Ok([
            one / 1e3,
            instructions / one / 1e3,
            one / two,
            checked / one,
            plain / 1e3,
        ])
    }
}

fn upload<T: Pod>(values: &[T]) -> Result<Allocation> {
    let buffer = Allocation::new(size_of_val(values), "data")?;
    memory::write(buffer.address(), cast_slice(values))?;
    Ok(buffer)
}

fn store<T: Pod>(out: &mut [u64], values: impl Iterator<Item = T>) {
    cast_slice_mut(out)
        .iter_mut()
        .zip(values)
        .for_each(|(out, value)| *out = value);
}

/// Whole numbers, so that no order of summing and no fused operation changes a result.
fn numbers<T: From<u8>>(seed: u64) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..ELEMENTS).map(|_| rng.u8(1..).into()).collect()
}

fn cases() -> Result<[Case; 4]> {
    let load = |ptx| anyhow::Ok(Module::load(Arc::new(cuweft_ptx::parse(ptx)?))?);
    let (elementwise, solver) = (load(ELEMENTWISE)?, load(SOLVER)?);
    let [x, y] = [1, 2].map(numbers::<f32>);
    let roots = x.clone();
    let [u, v] = [3, 4].map(numbers::<f64>);
    Ok([
        Case {
            name: "axpy, f32",
            kernel: elementwise.kernel("axpy")?,
            buffers: vec![upload(&x)?, upload(&x)?, upload(&y)?],
            scalars: &[3.0],
            plain: Box::new(move |out| store(out, x.iter().zip(&y).map(|(x, y)| 3.0 * x + y))),
        },
        Case {
            name: "square root, f32",
            kernel: elementwise.kernel("square_root")?,
            buffers: vec![upload(&roots)?, upload(&roots)?],
            scalars: &[],
            plain: Box::new(move |out| store(out, roots.iter().map(|x| x.sqrt()))),
        },
        Case {
            name: "dot product, f64",
            kernel: solver.kernel("dot")?,
            buffers: vec![
                upload(&u[..ELEMENTS / THREADS as usize])?,
                upload(&u)?,
                upload(&v)?,
            ],
            scalars: &[],
            plain: Box::new(move |out| {
                let blocks = u.chunks(THREADS as usize).zip(v.chunks(THREADS as usize));
                store(
                    out,
                    blocks.map(|(u, v)| u.iter().zip(v).map(|(u, v)| u * v).sum::<f64>()),
                )
            }),
        },
        sparse_product(solver.kernel("spmv")?)?,
    ])
}

/// Rows of one to nine entries near the diagonal, so that the threads of a warp diverge.
fn sparse_product(kernel: Kernel) -> Result<Case> {
    let mut rng = fastrand::Rng::with_seed(5);
    let (mut starts, mut columns) = (vec![0u32], Vec::new());
    for row in 0..ELEMENTS {
        columns
            .extend((0..rng.usize(1..10)).map(|_| ((row + rng.usize(..SIDE)) % ELEMENTS) as u32));
        starts.push(columns.len() as u32);
    }
    let values: Vec<f64> = columns.iter().map(|_| rng.u8(..).into()).collect();
    let x = numbers::<f64>(6);
    Ok(Case {
        name: "sparse product, f64",
        kernel,
        buffers: vec![
            upload(&x)?,
            upload(&starts)?,
            upload(&columns)?,
            upload(&values)?,
            upload(&x)?,
        ],
        scalars: &[],
        plain: Box::new(move |out| {
            let term = |k: u32| values[k as usize] * x[columns[k as usize] as usize];
            store(
                out,
                starts
                    .windows(2)
                    .map(|row| (row[0]..row[1]).map(term).sum::<f64>()),
            )
        }),
    })
}

/// The time for each node of an unoptimized chain.
fn tiny_node_us() -> Result<f64> {
    const NODES: usize = 1000;
    let device = Device::cpu(0);
    let axpy = device.load_ptx(ELEMENTWISE)?.kernel("axpy")?;
    let [x, y] = [
        device.buffer::<f32>(THREADS as usize)?,
        device.buffer(THREADS as usize)?,
    ];
    let graph = Graph::new();
    let path = graph.path(&device);
    for _ in 0..NODES {
        // SAFETY: axpy touches as many elements of each buffer as it is told.
        unsafe { path.launch(&axpy, Shape::new(1, THREADS), (&y, &x, &y, 3f32, THREADS)) }?;
    }
    let (mut exec, stream) = (
        graph.instantiate_with(&device, &ExecOptions::at(Level::None))?,
        device.stream()?,
    );
    // One launch is so short that a moment's noise would cover most of the samples.
    const LAUNCHES: usize = 50;
    let replay = || (0..LAUNCHES).try_for_each(|_| Ok(exec.launch(&stream)?.wait()?));
    Ok(median_us(replay)? / (LAUNCHES * NODES) as f64)
}
