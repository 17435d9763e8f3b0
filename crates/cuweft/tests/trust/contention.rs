//! Many threads build, capture, update, launch and drop at once.

use std::any::Any;
use std::sync::Mutex;
use std::thread;

use cuweft::{Buffer, Device, Graph, Level, Node, Ops, Param, Result, View};
use fastrand::Rng;

use crate::fixture::{Counter, Fixture, refused};

const THREADS: u64 = 16;

/// What the threads share.
struct Commons {
    device: Device,
    /// Every launch adds one to it.
    launches: Buffer<i32>,
    /// Every thread edits it, and instantiates it as it finds it.
    graph: Graph,
    /// Handles of every kind, which some thread will drop at some time.
    litter: Mutex<Vec<Box<dyn Any + Send>>>,
    closures_made: Counter,
    closures_dropped: Counter,
}

impl Commons {
    fn discard(&self, random: &mut Rng, handle: impl Any + Send) {
        let mut litter = self.litter.lock().unwrap();
        litter.push(Box::new(handle));
        let place = random.usize(..litter.len().max(32));
        let dropped = (place < litter.len()).then(|| litter.swap_remove(place));
        drop(litter);
        drop(dropped);
    }
}

/// Adds `3 * amount + 1` to `x`, by way of a loop and a temporary. Returns the node that adds 1.
fn step(f: &Fixture, on: &impl Ops, x: &View<i32>, amount: &Param<i32>) -> Result<Node> {
    let left = on.alloc_filled(1, 3)?;
    on.while_nonzero(&left, |body| {
        body.push(f.single("add", (x, amount))?)?;
        f.add(body, &left, -1)
    })?;
    on.free(left)?;
    f.add(on, x, 1)
}

/// One graph's life. Returns how many launches it made.
fn round(commons: &Commons, random: &mut Rng) -> Result<i32> {
    let level = [Level::None, Level::default()][random.usize(..2)];
    let f = Fixture::on(&commons.device, level)?;
    let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
    let amount = graph.param("amount", 0);
    let last = match random.bool() {
        true => step(&f, &path, &x, &amount)?,
        false => path.capture(|stream| step(&f, stream, &x, &amount))?,
    };
    commons.closures_made.raise();
    path.host(commons.closures_dropped.holder())?;
    f.add(&path, &commons.launches, 1)?;
    let mut exec = f.exec(&graph)?;
    commons.discard(random, path);

    let (streams, launches) = ([f.stream.clone(), f.device.stream()?], random.i32(1..6));
    let (mut expected, mut per_pass, mut at_the_end) = (0, 0, 1);
    for _ in 0..launches {
        match random.u8(..4) {
            0 => {
                per_pass = random.i32(1..100);
                exec.set(&amount, per_pass)?;
            }
            1 => {
                at_the_end = random.i32(1..100);
                exec.set_node(&last, f.single("add", (&x, at_the_end))?)?;
            }
            2 => {
                graph.empty()?;
                exec.update(&graph)?;
                at_the_end = 1;
            }
            _ => {}
        }
        let launch = exec.launch(&streams[random.usize(..2)])?;
        commons.discard(random, launch);
        expected += 3 * per_pass + at_the_end;
    }
    commons.discard(random, exec);
    commons.discard(random, (graph, last));
    commons.discard(random, streams);
    assert_eq!(x.read()?, [expected]);

    let guest = commons.graph.fill(&x, 0)?;
    f.exec(&commons.graph.duplicate("a copy")?)?;
    guest.remove();
    commons.discard(random, x);
    commons.discard(random, f);
    Ok(launches)
}

/// Runs `work` on all the threads at once, each with dice of its own.
fn on_each_thread<T: Send>(work: impl Fn(&mut Rng) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|seed| scope.spawn(move || work(&mut Rng::with_seed(seed))))
            .collect();
        (threads.into_iter().map(|thread| thread.join().unwrap())).collect()
    })
}

fn contend(rounds: usize) -> Result<()> {
    let device = crate::fixture::planning::as_for_a_gpu(Device::best()?)?;
    let commons = Commons {
        launches: device.buffer(1)?,
        device,
        graph: Graph::new(),
        litter: Mutex::default(),
        closures_made: Counter::default(),
        closures_dropped: Counter::default(),
    };
    let work = |random: &mut Rng| (0..rounds).map(|_| round(&commons, random)).sum();
    let launches: i32 = on_each_thread::<i32>(work)?.iter().sum();
    assert_eq!(commons.launches.read()?, [launches]);
    drop(commons.litter);
    commons.device.synchronize()?;
    assert_eq!(commons.closures_dropped.get(), commons.closures_made.get());
    eprintln!(
        "{THREADS} threads, {} graphs, {launches} launches",
        commons.closures_made.get()
    );
    Ok(())
}

/// Makes an output, and ends it in one of the ways there are.
fn use_an_output(f: &Fixture, random: &mut Rng) -> Result<()> {
    let (value, (graph, path)) = (random.i32(..), f.graph());
    let made = path.alloc_filled(3, value)?;
    let mut exec = f.run(&graph)?;
    f.launch(&mut exec)?;
    let output = exec.take_output(&made)?;
    let _kept = random.bool().then_some(exec);
    assert_eq!(output.read()?, [value; 3]);
    match random.u8(..3) {
        0 => drop(output),
        1 => drop(f.stream.free(output)?),
        _ => {
            let (second, path) = f.graph();
            path.free(output)?;
            f.run(&second)?;
        }
    }
    Ok(())
}

fn trim_among_outputs(rounds: usize) -> Result<()> {
    let device = Device::best()?;
    let work = |random: &mut Rng| {
        let f = Fixture::on(&device, Level::None)?;
        (0..rounds).try_for_each(|_| match random.u8(..128) {
            0 if device.is_gpu() => {
                // Running out of memory disturbs the driver as a trim does, and takes far longer.
                refused(device.buffer::<u8>(1 << 42), &["OUT_OF_MEMORY"]);
                Ok(())
            }
            1..16 => device.trim_graph_memory(),
            16..32 => (device.graph_memory()).and(device.reset_graph_memory_peaks()),
            _ => use_an_output(&f, random),
        })
    };
    on_each_thread(work).map(drop)
}

#[test]
fn outputs_stay_whole_while_other_threads_trim_or_run_out_of_memory() -> Result<()> {
    trim_among_outputs(100)
}

#[test]
#[ignore = "takes long"]
fn full_trimming_among_outputs() -> Result<()> {
    trim_among_outputs(2000)
}

#[test]
fn sixteen_threads_lose_nothing_and_leak_nothing() -> Result<()> {
    contend(6)
}

#[test]
#[ignore = "takes long"]
fn full_sixteen_threads() -> Result<()> {
    contend(100)
}
