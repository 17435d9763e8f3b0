//! Builds small graphs and compares their results with and without the optimizer.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Result, ensure};
use cuweft::{
    Arg, Buffer, Checking, Checks, Detail, Device, Exec, ExecOptions, Graph, Level, Module, Node,
    Ops, Pass, Path, Shape, Stream, View,
};

pub(crate) const PTX: &str = include_str!("../kernels/optimizer.ptx");

/// A graph under construction. It launches on its path.
pub(crate) struct Fixture {
    pub device: Device,
    pub stream: Stream,
    pub module: Module,
    pub graph: Graph,
    pub path: Path,
    /// Every buffer that outlasts a launch, with its first contents.
    buffers: RefCell<Vec<(View<f32>, Vec<f32>)>>,
}

impl Deref for Fixture {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

/// The best device. On the CPU, races and reads of undefined memory in a plan are errors.
pub(crate) fn device() -> Result<Device> {
    let device = Device::best()?;
    if !device.is_gpu() {
        device.set_checks(Checks {
            checking: Checking::AsPlanned,
            ..device.checks()
        })?;
    }
    Ok(device)
}

/// The default options without these passes.
pub(crate) fn without(passes: &[Pass]) -> ExecOptions {
    let mut options = ExecOptions::default();
    options.optimizer.disabled = passes.to_vec();
    options
}

/// The options under which kernels merge only by fusing.
pub(crate) fn fusing() -> ExecOptions {
    without(&[Pass::Pack, Pass::Absorb])
}

/// The operands of a kernel of the common signature.
#[derive(Clone)]
pub(crate) struct Operands {
    pub out: View<f32>,
    pub x: Arg,
    pub y: Arg,
    pub a: Arg,
    pub k: Arg,
}

impl Operands {
    pub(crate) fn new(out: &View<f32>, x: &View<f32>, y: &View<f32>) -> Self {
        Self {
            out: out.clone(),
            x: x.into(),
            y: y.into(),
            a: 0.375f32.into(),
            k: 3i32.into(),
        }
    }

    pub(crate) fn args(self, n: usize) -> Vec<Arg> {
        vec![
            self.out.into(),
            self.x,
            self.y,
            self.a,
            self.k,
            (n as i32).into(),
        ]
    }
}

impl Fixture {
    pub(crate) fn new() -> Result<Self> {
        let device = device()?;
        Self::with_module(&device, &device.load_ptx(PTX)?)
    }

    pub(crate) fn with_module(device: &Device, module: &Module) -> Result<Self> {
        let graph = Graph::new();
        Ok(Self {
            device: device.clone(),
            stream: device.stream()?,
            module: module.clone(),
            path: graph.path(device),
            graph,
            buffers: RefCell::default(),
        })
    }

    /// A buffer of numbers between -1 and 1, which is part of every comparison.
    pub(crate) fn noise(&self, len: usize) -> Result<View<f32>> {
        self.observe(self.device.buffer(len)?)
    }

    pub(crate) fn observe(&self, buffer: Buffer<f32>) -> Result<View<f32>> {
        let mut buffers = self.buffers.borrow_mut();
        let seed = buffers.len() as u32 * 7919 + 1;
        let hashed = |i: u32| {
            (i + seed)
                .wrapping_mul(2_654_435_761)
                .rotate_left(13)
                .wrapping_mul(0x85eb_ca6b)
        };
        let values = (0..buffer.len() as u32).map(|i| hashed(i) as i32 as f32 / 2f32.powi(31));
        buffers.push((buffer.view(), values.collect()));
        Ok(buffer.view())
    }

    pub(crate) fn call(
        &self,
        path: &Path,
        kernel: &str,
        shape: Shape,
        args: Vec<Arg>,
    ) -> cuweft::Result<Node> {
        // SAFETY: every test gives its kernels views of the lengths that it tells them.
        unsafe { path.launch(&self.module.kernel(kernel)?, shape, args) }
    }

    /// Launches a thread for each element of `out`, in blocks of `threads`.
    pub(crate) fn in_blocks_of(
        &self,
        threads: u32,
        kernel: &str,
        operands: Operands,
    ) -> Result<Node> {
        let n = operands.out.len();
        let shape = Shape::linear(n, threads).shared_bytes(if kernel == "mirrored" {
            4 * threads
        } else {
            0
        });
        Ok(self.call(&self.path, kernel, shape, operands.args(n))?)
    }

    pub(crate) fn map(
        &self,
        kernel: &str,
        out: &View<f32>,
        x: &View<f32>,
        y: &View<f32>,
    ) -> Result<Node> {
        self.in_blocks_of(128, kernel, Operands::new(out, x, y))
    }

    /// Runs `build` with temporaries of `len` elements, and frees them.
    pub(crate) fn with_temporaries<const N: usize>(
        &self,
        len: usize,
        build: impl FnOnce([View<f32>; N]) -> Result<()>,
    ) -> Result<()> {
        let buffers = (0..N)
            .map(|_| self.alloc::<f32>(len))
            .collect::<Result<Vec<_>, _>>()?;
        build(std::array::from_fn(|index| buffers[index].view()))?;
        buffers
            .into_iter()
            .try_for_each(|buffer| Ok(self.free(buffer).map(drop)?))
    }

    pub(crate) fn exec(&self, options: &ExecOptions) -> Result<Exec> {
        Ok(self.graph.instantiate_with(&self.device, options)?)
    }

    /// The bits of every buffer after one launch from their first contents.
    pub(crate) fn results(&self, exec: &mut Exec) -> Result<Vec<Vec<u32>>> {
        let buffers = self.buffers.borrow();
        buffers
            .iter()
            .try_for_each(|(view, first)| view.write(first))?;
        exec.launch(&self.stream)?.wait()?;
        buffers
            .iter()
            .map(|(view, _)| Ok(view.cast::<u32>()?.read()?))
            .collect()
    }

    /// The executable for `options`, once it has given the bits of the graph as written.
    pub(crate) fn checked(&self, options: &ExecOptions) -> Result<Exec> {
        let mut exec = self.exec(options)?;
        self.compare(&mut exec, &mut self.exec(&ExecOptions::at(Level::None))?)?;
        Ok(exec)
    }

    pub(crate) fn compare(&self, exec: &mut Exec, as_written: &mut Exec) -> Result<()> {
        let expected = self.results(as_written)?;
        same_bits(&self.results(exec), &expected, exec)
    }
}

pub(crate) fn same_bits(
    actual: &Result<Vec<Vec<u32>>>,
    expected: &[Vec<u32>],
    exec: &Exec,
) -> Result<()> {
    let actual = actual
        .as_ref()
        .map_err(|error| anyhow::anyhow!("{error:#}\n{}", exec.explain()))?;
    for (buffer, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let differing = actual.iter().zip(expected).position(|(a, b)| a != b);
        ensure!(
            differing.is_none(),
            "buffer {buffer} differs at {differing:?}\n{}\n{}",
            exec.explain(),
            exec.plan_to_dot(Detail::default())
        );
    }
    ensure!(!exec.explain().contains("refused"), "{}", exec.explain());
    Ok(())
}

/// Checks that the report has this text.
#[track_caller]
pub(crate) fn assert_says(exec: &Exec, text: &str) {
    assert!(
        exec.explain().contains(text),
        "{text:?} is missing from:\n{}",
        exec.explain()
    );
}

#[track_caller]
pub(crate) fn assert_planned(exec: &Exec, nodes: usize) {
    assert_eq!(exec.nodes_planned(), nodes, "{}", exec.explain());
}

/// How often the generated code has this text.
pub(crate) fn count_in_code(exec: &Exec, text: &str) -> usize {
    exec.generated_ptx()
        .iter()
        .map(|ptx| ptx.matches(text).count())
        .sum()
}
