//! What every test starts from.

#[path = "../conformance/planning.rs"]
mod planning;

use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cuweft::diagnose::{Mode, Profile};
use cuweft::{
    Buffer, Device, Exec, ExecOptions, Graph, IntoArgs, Level, Module, Node, Ops, Path, Result,
    Shape, Stream, View,
};

pub(crate) const LEVELS: [Level; 2] = [Level::None, Level::Balanced];

pub(crate) const HOSTILE: &str = "a \"b\" \\N <i>&amp;</i>\n\"]; injected [x=\"\u{1b}";

pub(crate) struct Fixture {
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    module: Module,
    _alone: MutexGuard<'static, ()>,
}

impl Fixture {
    /// Tests take turns, since an endless loop or a held host node can hold up a whole GPU.
    pub(crate) fn new() -> Result<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        let _alone = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let device = planning::as_for_a_gpu(Device::best()?)?;
        Ok(Self {
            stream: device.stream()?,
            module: device.load_ptx(include_str!("kernels.ptx"))?,
            device,
            _alone,
        })
    }

    pub(crate) fn module(&self) -> &Module {
        &self.module
    }

    pub(crate) fn ints(&self, name: &str, values: &[i32]) -> Result<Buffer<i32>> {
        Ok(self.device.buffer_from(values)?.named(name))
    }

    pub(crate) fn graph(&self, name: &str) -> Result<(Graph, Path)> {
        let graph = Graph::named(name)?;
        let path = graph.path(&self.device);
        Ok((graph, path))
    }

    /// A kernel on one block.
    #[track_caller]
    pub(crate) fn run(
        &self,
        on: &impl Ops,
        kernel: &str,
        threads: usize,
        args: impl IntoArgs,
    ) -> Result<Node> {
        // SAFETY: each thread is given an element. The tests that break this do so within a buffer,
        // or in a process of their own.
        unsafe { on.launch(&self.module.kernel(kernel)?, Shape::new(1, threads), args) }
    }

    #[track_caller]
    pub(crate) fn add(&self, on: &impl Ops, x: &View<i32>, amount: i32) -> Result<Node> {
        self.run(on, "add", x.len(), (x, amount))
    }

    #[track_caller]
    pub(crate) fn affine(
        &self,
        on: &impl Ops,
        [to, from]: [&View<i32>; 2],
        factor: i32,
        amount: i32,
    ) -> Result<Node> {
        self.run(on, "affine", to.len(), (to, from, factor, amount))
    }

    /// A loop that adds one to `x` in each of its passes.
    pub(crate) fn repeat(&self, path: &Path, passes: i32, x: &View<i32>) -> Result<Node> {
        let left = path.alloc_filled(1, passes)?;
        path.while_nonzero(&left, |body| {
            self.add(body, x, 1)?.label("step");
            self.add(body, &left, -1)
        })
    }

    pub(crate) fn exec(&self, graph: &Graph, level: Level, mode: Mode) -> Result<Exec> {
        let options = ExecOptions {
            mode,
            ..ExecOptions::at(level)
        };
        graph.instantiate_with(&self.device, &options)
    }

    pub(crate) fn launch(&self, exec: &mut Exec) -> Result<()> {
        exec.launch(&self.stream)?.wait()
    }

    pub(crate) fn profile(&self, graph: &Graph, level: Level) -> Result<Profile> {
        let mut exec = self.exec(graph, level, Mode::Profile)?;
        exec.launch(&self.stream)?;
        exec.profile()
    }
}

/// Asserts that a call fails with a message that has all these words in it.
#[track_caller]
pub(crate) fn refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let message = result.expect_err("an error").to_string();
    let has_all = words.iter().all(|word| message.contains(word));
    assert!(has_all, "expected {words:?} in: {message}");
}
