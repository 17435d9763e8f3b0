//! What every test starts from.

#[path = "planning.rs"]
pub(crate) mod planning;

use std::fmt::{Debug, Display};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, mpsc};
use std::time::Duration;

use cuweft::{
    Buffer, Device, Error, Exec, ExecOptions, Graph, IntoArgs, KernelCall, Level, Module, Node,
    NodeParams, Ops, Path, Refusal, Result, Shape, Stream, View,
};

/// A device with the test kernels and a stream, and the level that executables are made at.
pub(crate) struct Fixture {
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    pub(crate) module: Module,
    pub(crate) level: Level,
}

/// Counters and exposed addresses belong to the whole process, so their tests run alone.
static PROCESS: RwLock<()> = RwLock::new(());

fn at_each_level(test: impl Fn(&Fixture) -> Result<()>) -> Result<()> {
    [Level::None, Level::default()]
        .into_iter()
        .try_for_each(|level| {
            println!("at level {level}");
            let fixture = Fixture::on(&Device::best()?, level)?;
            test(&fixture)?;
            fixture.stream.synchronize()
        })
}

/// Runs a test unoptimized, then optimized.
pub(crate) fn check(test: impl Fn(&Fixture) -> Result<()>) -> Result<()> {
    let _shared = PROCESS.read().unwrap_or_else(PoisonError::into_inner);
    at_each_level(test)
}

/// As [`check`], while no other test runs.
pub(crate) fn check_alone(test: impl Fn(&Fixture) -> Result<()>) -> Result<()> {
    let _alone = PROCESS.write().unwrap_or_else(PoisonError::into_inner);
    at_each_level(test)
}

impl Fixture {
    pub(crate) fn on(device: &Device, level: Level) -> Result<Self> {
        let module = device.load_ptx(include_str!("../kernels/basic.ptx"))?;
        Ok(Self {
            device: planning::as_for_a_gpu(device.clone())?,
            stream: device.stream()?,
            module,
            level,
        })
    }

    pub(crate) fn options(&self) -> ExecOptions {
        ExecOptions::at(self.level)
    }

    pub(crate) fn ints(&self, values: &[i32]) -> Result<Buffer<i32>> {
        self.device.buffer_from(values)
    }

    pub(crate) fn graph(&self) -> (Graph, Path) {
        let graph = Graph::new();
        let path = graph.path(&self.device);
        (graph, path)
    }

    pub(crate) fn exec(&self, graph: &Graph) -> Result<Exec> {
        graph.instantiate_with(&self.device, &self.options())
    }

    pub(crate) fn launch(&self, exec: &mut Exec) -> Result<()> {
        exec.launch(&self.stream)?.wait()
    }

    /// Instantiates a graph and runs it once.
    pub(crate) fn run(&self, graph: &Graph) -> Result<Exec> {
        let mut exec = self.exec(graph)?;
        self.launch(&mut exec)?;
        Ok(exec)
    }

    pub(crate) fn call(
        &self,
        kernel: &str,
        shape: Shape,
        args: impl IntoArgs,
    ) -> Result<KernelCall> {
        // SAFETY: each test gives a kernel an element for every thread, or a length to keep within.
        Ok(unsafe { KernelCall::new(&self.module.kernel(kernel)?, shape, args) })
    }

    /// A kernel on one thread.
    pub(crate) fn single(&self, kernel: &str, args: impl IntoArgs) -> Result<NodeParams> {
        Ok(NodeParams::Kernel(self.call(
            kernel,
            Shape::new(1, 1),
            args,
        )?))
    }

    /// A kernel on one block of `threads`.
    pub(crate) fn block(
        &self,
        kernel: &str,
        threads: usize,
        args: impl IntoArgs,
    ) -> Result<NodeParams> {
        Ok(NodeParams::Kernel(self.call(
            kernel,
            Shape::new(1, threads),
            args,
        )?))
    }

    /// As [`block`](Self::block), by the call that packs launches where it can.
    #[track_caller]
    fn for_each(
        &self,
        on: &impl Ops,
        kernel: &str,
        threads: usize,
        args: impl IntoArgs,
    ) -> Result<Node> {
        // SAFETY: the callers give a thread to each element.
        unsafe { on.launch(&self.module.kernel(kernel)?, Shape::new(1, threads), args) }
    }

    /// Adds `amount` to every element.
    #[track_caller]
    pub(crate) fn add(&self, on: &impl Ops, x: &View<i32>, amount: i32) -> Result<Node> {
        self.for_each(on, "add", x.len(), (x, amount))
    }

    /// Sets every element to `x * factor + amount`.
    #[track_caller]
    pub(crate) fn affine(
        &self,
        on: &impl Ops,
        x: &View<i32>,
        factor: i32,
        amount: i32,
    ) -> Result<Node> {
        self.for_each(on, "affine", x.len(), (x, factor, amount))
    }

    /// Keeps the device busy for a millisecond or so, so that unordered work would overtake.
    pub(crate) fn delay(&self, on: &impl Ops) -> Result<Node> {
        let rounds: u32 = if self.device.is_gpu() { 200_000 } else { 2_000 };
        on.push(self.single("churn", (&self.device.buffer::<u32>(1)?, rounds))?)
    }
}

/// Asserts that a call fails with a message that has all these words in it.
#[track_caller]
pub(crate) fn refused<T: Debug, E: Display>(result: Result<T, E>, words: &[&str]) {
    let message = match result {
        Ok(value) => panic!("expected an error with {words:?}, got {value:?}"),
        Err(error) => error.to_string(),
    };
    assert!(
        words.iter().all(|word| message.contains(word)),
        "expected {words:?} in: {message}"
    );
}

#[track_caller]
pub(crate) fn refusal<T: Debug>(result: Result<T>) -> Refusal {
    match result {
        Err(Error::Refused(refusal)) => *refusal,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// A count that host nodes and destructors can raise.
#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<AtomicUsize>);

/// Raises a counter when dropped.
pub(crate) struct DropGuard(Counter);

impl Counter {
    pub(crate) fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub(crate) fn raise(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    /// A closure that raises it.
    pub(crate) fn raiser(&self) -> impl FnMut() + Send + use<> {
        let counter = self.clone();
        move || counter.raise()
    }

    pub(crate) fn guard(&self) -> DropGuard {
        DropGuard(self.clone())
    }

    /// A closure that raises it when the closure is dropped.
    pub(crate) fn holder(&self) -> impl FnMut() + Send + use<> {
        let guard = self.guard();
        move || _ = &guard
    }
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        self.0.raise();
    }
}

/// Holds later work until the returned value is dropped. A GPU may run all host nodes on one
/// thread, so a test that uses this runs alone.
pub(crate) fn gate(on: &impl Ops) -> Result<mpsc::Sender<()>> {
    let (open, opened) = mpsc::channel();
    // A wait that wrongly includes the gate fails the test rather than hanging it.
    on.host(move || {
        assert_eq!(
            opened.recv_timeout(Duration::from_secs(15)),
            Err(mpsc::RecvTimeoutError::Disconnected)
        )
    })?;
    Ok(open)
}
