//! Puts a cache of executables under load, and reports its latency and memory.
//!
//! `cargo run --release --example serve [-- --replays COUNT]`

mod memory;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Parser;
use cuweft::{
    Buckets, Buffer, CacheOptions, Device, ExecCache, Graph, Kernel, Ops, Param, Path, Result,
    Shape, Staging, Stream, View,
};

const LAYERS: i32 = 4;
const SHAPES: usize = 32;
const LARGEST_BATCH: usize = 256;
/// The results of this many requests are kept, each in a row that a parameter selects.
const ROWS: usize = 16;
/// Memory is sampled after each of this many parts of the replays.
const SAMPLES: usize = 5;

/// Measures a cache's memory over many shapes, then its latency while another thread builds graphs.
#[derive(Parser)]
struct Options {
    /// How many requests to serve
    #[arg(long, value_name = "COUNT", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    replays: u32,
    /// Build no graphs meanwhile
    #[arg(long)]
    alone: bool,
}

fn main() -> anyhow::Result<()> {
    let (options, device) = (Options::parse(), Device::best()?);
    let model = Model(
        device
            .load_ptx(include_str!("serve.ptx"))?
            .kernel("layer")?,
    );
    println!("{} ({})\n", device.info().name, device.id());
    many_shapes(&device, &model)?;

    let is_over = AtomicBool::new(options.alone);
    std::thread::scope(|scope| {
        let builder = scope.spawn(|| build_graphs(&device, &model, &is_over));
        let served = serve(&device, &model, options.replays as usize);
        is_over.store(true, Ordering::Relaxed);
        let built = builder.join().expect("the builder does not panic")?;
        println!("graphs built, launched and dropped meanwhile: {built}");
        served
    })
}

fn mib(bytes: u64) -> String {
    format!("{:.2}", bytes as f64 / f64::from(1 << 20))
}

struct Model(Kernel);

impl Model {
    /// Writes `layers` steps from `input` to `output`, through a temporary each. Over equal inputs,
    /// each step adds the parameter that this returns.
    fn write(
        &self,
        path: &Path,
        layers: i32,
        output: &View<i32>,
        input: &View<i32>,
    ) -> Result<Param<i32>> {
        let (amount, n) = (path.graph().param("amount", 1), input.len());
        assert_eq!(output.len(), n);
        let layer = |to: &View<i32>, from: &View<i32>| {
            // SAFETY: both views have n elements.
            unsafe {
                path.launch(
                    &self.0,
                    Shape::linear(n, 256),
                    (to, from, &amount, n as u32),
                )
            }
        };
        let mut current = input.clone();
        for _ in 1..layers {
            let next = path.alloc::<i32>(n)?;
            layer(&next, &current)?;
            current = next.view();
        }
        layer(output, &current)?;
        Ok(amount)
    }
}

/// Runs shapes of 1 to `SHAPES` units, smallest first, so that the arena has to keep growing.
fn many_shapes(device: &Device, model: &Model) -> anyhow::Result<()> {
    let unit = if device.is_gpu() { 4 << 20 } else { 4 << 10 };
    let (input, output) = (device.buffer(SHAPES * unit)?, device.buffer(SHAPES * unit)?);
    let write = |path: &Path, units: usize| {
        let n = units * unit;
        model.write(path, LAYERS, &output.slice(..n)?, &input.slice(..n)?)
    };
    let options = CacheOptions::default();
    let planned = |units| {
        let path = Graph::new().path(device);
        write(&path, units).and_then(|_| path.graph().arena_bytes(device, &options.exec))
    };
    let (largest, apart) = (
        planned(SHAPES)?,
        (1..=SHAPES).map(planned).sum::<Result<u64>>()?,
    );

    let (stream, before) = (device.stream()?, memory::in_use(device)?);
    let mut cache = ExecCache::new(device, options.clone())?;
    device.reset_graph_memory_peaks()?;
    for (amount, units) in (1..).zip((1..=SHAPES).chain(1..=SHAPES)) {
        let entry = cache.get_or_build(units, |path| write(path, units))?;
        entry.exec.set(&entry.handles, amount)?;
        entry.exec.launch(&stream)?;
        let last = output.window(units * unit - 1, 1)?.read()?;
        ensure!(last == [LAYERS * amount], "shape {units} gave {last:?}");
    }
    let (peak, taken) = (
        device.graph_memory()?.used_peak,
        memory::in_use(device)?.saturating_sub(before),
    );
    println!("{SHAPES} shapes");
    for (what, bytes) in [
        ("temporaries of the largest", largest),
        ("an arena for each would take", apart),
        ("the cache's arena, at its peak", peak),
        ("all that the device gave", taken),
    ] {
        println!(
            "  {what:32}{:>10} MiB {:6.2}x",
            mib(bytes),
            bytes as f64 / largest as f64
        );
    }
    Ok(())
}

struct Server<'a> {
    model: &'a Model,
    buckets: Buckets,
    cache: ExecCache<usize, (Param<i32>, Param<usize>)>,
    stream: Stream,
    staging: Staging,
    input: Buffer<i32>,
    results: Buffer<i32>,
}

impl Server<'_> {
    fn answer(&mut self, batch: &[i32], amount: i32, row: usize) -> Result<Vec<i32>> {
        let bucket = self.buckets.fit(batch.len())?;
        let input = self.input.slice(..bucket)?;
        let entry = self.cache.get_or_build(bucket, |path| {
            let row = path.graph().param("row", 0usize);
            let output = self.results.window(row.times(LARGEST_BATCH), bucket)?;
            Ok((self.model.write(path, LAYERS, &output, &input)?, row))
        })?;
        let (amounts, rows) = &entry.handles;
        self.staging.send_padded(&input, batch, i32::MIN)?;
        entry
            .exec
            .edit()
            .set(amounts, amount)?
            .set(rows, row)?
            .apply()?;
        entry.exec.launch(&self.stream)?;
        let output = self.results.window(row * LARGEST_BATCH, batch.len())?;
        self.staging.receive(&output)?.wait()
    }

    /// Answers a random request, checks the answer, and returns how long it took.
    fn time_request(
        &mut self,
        size: usize,
        random: &mut fastrand::Rng,
    ) -> anyhow::Result<Duration> {
        let (value, amount, row) = (
            random.i32(0..1000),
            random.i32(0..1000),
            random.usize(..ROWS),
        );
        let (batch, began) = (vec![value; size], Instant::now());
        let answer = self.answer(&batch, amount, row)?;
        let took = began.elapsed();
        ensure!(
            answer == vec![value + LAYERS * amount; size],
            "a wrong answer: {answer:?}"
        );
        Ok(took)
    }
}

fn serve(device: &Device, model: &Model, replays: usize) -> anyhow::Result<()> {
    let (stream, mut random) = (device.stream()?, fastrand::Rng::with_seed(0));
    let mut server = Server {
        model,
        buckets: Buckets::powers_of_two(LARGEST_BATCH),
        cache: ExecCache::new(device, CacheOptions::default())?,
        staging: Staging::new(&stream, 4)?,
        stream,
        input: device.buffer(LARGEST_BATCH)?,
        results: device.buffer(ROWS * LARGEST_BATCH)?,
    };
    for size in (1..=LARGEST_BATCH).rev() {
        server.time_request(size, &mut random)?;
    }
    // Not zeros, whose pages would join the resident set only as they are written.
    let mut times = vec![Duration::MAX; replays];
    let mut served = 0;
    println!("\n{:>10}{:>12}{:>12}", "replays", "host MiB", "device MiB");
    for part in times.chunks_mut(replays.div_ceil(SAMPLES)) {
        for time in &mut *part {
            *time = server.time_request(random.usize(1..=LARGEST_BATCH), &mut random)?;
        }
        served += part.len();
        let host = memory::resident().map_or("unknown".into(), mib);
        println!("{served:>10}{host:>12}{:>12}", mib(memory::in_use(device)?));
    }
    times.sort_unstable();
    let [p50, p99, p999] = [500, 990, 999].map(|permille| times[replays * permille / 1000]);
    println!("\nfrom request to answer: p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p999:.1?}");
    println!(
        "instantiations: {}",
        server.cache.statistics().execs.instantiations
    );
    Ok(())
}

/// Builds, instantiates, launches and drops graphs of many shapes, and returns how many.
fn build_graphs(device: &Device, model: &Model, is_over: &AtomicBool) -> anyhow::Result<u64> {
    let (stream, mut random, mut built) = (device.stream()?, fastrand::Rng::with_seed(1), 0);
    while !is_over.load(Ordering::Relaxed) {
        let (n, layers) = (256 * random.usize(1..=8), random.i32(1..=8));
        let (input, output, graph) = (device.buffer(n)?, device.buffer(n)?, Graph::new());
        model.write(&graph.path(device), layers, &output, &input)?;
        graph.instantiate(device)?.launch(&stream)?;
        ensure!(
            output.read()? == vec![layers; n],
            "a wrong result in the builder"
        );
        built += 1;
    }
    Ok(built)
}
