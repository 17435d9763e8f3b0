//! A seeded generator of graphs, and of updates and options for them.

use anyhow::Result;
use cuweft::{
    Arg, Buffer, Exec, ExecOptions, Level, Node, Ops, Param, Pass, Path, PlanFor, Shape, View,
    ViewParam,
};

use crate::fixture::{Fixture, Operands};

const SMALL: &[usize] = &[1, 8, 60, 128, 256, 256, 1000, 1024, 1536, 4096, 5000];
/// Too slow to run on the CPU. They lie on both sides of half a GPU, a whole one, and a large copy.
pub(crate) const LARGE: &[usize] = &[20_000, 50_000, 100_000, 200_000, 300_000, 1 << 20];

/// How far into its buffer a view may start.
const SLACK: usize = 8;

const POINTWISE: &[&str] = &[
    "axpy",
    "product",
    "sum",
    "squash",
    "sine",
    "fast_ratio",
    "residue",
    "one",
    "block_size",
    "halved",
    "masked",
    "striding",
    "quads",
    "adaptive",
    "shorts",
    "tiled",
    "observed",
];
const CROSSING: &[&str] = &[
    "rotated",
    "neighbour",
    "scaled_by",
    "scaled_by",
    "gathered",
    "read_only",
    "mirrored",
    "leaves_early",
    "means",
    "means",
    "warp_means",
    "centred",
    "counted",
];

/// SplitMix64.
pub(crate) struct Random(u64);

impl Random {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % count as u64) as usize
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub(crate) fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

/// The buffers that one path may use.
#[derive(Clone)]
struct Pool {
    writable: Vec<View<f32>>,
    readable: Vec<View<f32>>,
    /// Whether another path runs beside it, so that a parameter's view may be out of bounds for it.
    is_forked: bool,
}

#[derive(Clone)]
pub(crate) enum Update {
    Factor(f32),
    Distance(i32),
    Start(u32),
    Source(View<f32>),
    Enable(Node, bool),
}

pub(crate) struct Program<'a> {
    f: &'a Fixture,
    pub random: Random,
    len: usize,
    threads: u32,
    lasting: Vec<View<f32>>,
    /// The buffer written last, which the next kernel is likely to read.
    latest: View<f32>,
    factor: Param<f32>,
    distance: Param<i32>,
    start: Param<u32>,
    source: ViewParam<f32>,
    /// Nodes without which no memory is left undefined.
    optional: Vec<Node>,
}

impl<'a> Program<'a> {
    pub(crate) fn build(f: &'a Fixture, seed: u64) -> Result<Self> {
        let is_large = f.device.is_gpu() && Random(!seed).one_in(8);
        Self::with_lengths(f, seed, if is_large { LARGE } else { SMALL })
    }

    pub(crate) fn with_lengths(f: &'a Fixture, seed: u64, lengths: &[usize]) -> Result<Self> {
        let mut random = Random(seed);
        let len = random.pick(lengths);
        let mut lasting = (0..4)
            .map(|_| f.noise(len + SLACK))
            .collect::<Result<Vec<_>>>()?;
        if random.one_in(4) {
            lasting.push(f.observe(f.device.pinned_buffer(len + SLACK)?)?);
        }
        let mut program = Self {
            f,
            len,
            threads: random.pick(&[32, 64, 128, 256, 256]),
            random,
            latest: lasting[0].clone(),
            factor: f.graph.param("factor", 0.75),
            distance: f.graph.param("distance", 0),
            start: f.graph.param("start", 0),
            source: f.graph.view_param("source", &lasting[1].slice(..len)?),
            optional: Vec::new(),
            lasting,
        };
        let pool = Pool {
            writable: program.lasting.clone(),
            readable: program.lasting.clone(),
            is_forked: false,
        };
        program.body(&f.path, pool, 0)?;
        Ok(program)
    }

    fn body(&mut self, path: &Path, mut pool: Pool, depth: usize) -> cuweft::Result<()> {
        let mut temporaries: Vec<Buffer<f32>> = Vec::new();
        for _ in 0..2 + self.random.below(if depth == 0 { 14 } else { 5 }) {
            match self.random.below(20) {
                0..=4 => {
                    let temporary = path.alloc(self.len + self.random.pick(&[0, 0, SLACK]))?;
                    self.define(path, &pool, &temporary.view())?;
                    pool.writable.push(temporary.view());
                    pool.readable.push(temporary.view());
                    temporaries.push(temporary);
                }
                5 if !temporaries.is_empty() => {
                    let temporary = temporaries.swap_remove(self.random.below(temporaries.len()));
                    pool.writable.retain(|view| *view != temporary.view());
                    pool.readable.retain(|view| *view != temporary.view());
                    path.free(temporary)?;
                }
                6 if depth < 2 => self.conditional(path, &pool, depth + 1)?,
                7 if depth < 2 && pool.writable.len() > 1 => self.fork(path, &pool, depth + 1)?,
                _ => {
                    let out = self.random.pick(&pool.writable);
                    let node = self.operation(path, &pool, &out)?;
                    self.optional.extend(node);
                }
            }
        }
        temporaries
            .into_iter()
            .try_for_each(|temporary| path.free(temporary).map(drop))
    }

    /// Writes all of a new temporary.
    fn define(&mut self, path: &Path, pool: &Pool, temporary: &View<f32>) -> cuweft::Result<()> {
        let n = temporary.len();
        let long_enough: Vec<_> = pool
            .readable
            .iter()
            .filter(|view| view.len() >= n)
            .cloned()
            .collect();
        let x = Some(self.input(pool))
            .filter(|view| view.len() >= n)
            .or(long_enough.first().cloned());
        match x.filter(|_| !self.random.one_in(6)) {
            Some(x) => {
                let kernel = self.random.pick(&[
                    "axpy",
                    "product",
                    "squash",
                    "striding",
                    "rotated",
                    "mirrored",
                    "warp_means",
                    "centred",
                    "scaled_by",
                ]);
                let y = self.random.pick(&long_enough);
                let operands = Operands::new(temporary, &x.slice(..n)?, &y.slice(..n)?);
                self.launch(path, kernel, operands, n)?
            }
            None => path.fill(temporary, 0.25)?,
        };
        self.latest = temporary.clone();
        Ok(())
    }

    fn input(&mut self, pool: &Pool) -> View<f32> {
        match pool.readable.contains(&self.latest) && !self.random.one_in(4) {
            true => self.latest.clone(),
            false => self.random.pick(&pool.readable),
        }
    }

    /// A kernel, copy or fill that writes part of `whole`, if the dice give one without a race.
    fn operation(
        &mut self,
        path: &Path,
        pool: &Pool,
        whole: &View<f32>,
    ) -> cuweft::Result<Option<Node>> {
        let n = if self.random.one_in(6) {
            1 + self.random.below(self.len)
        } else {
            self.len
        };
        let buffers = [
            whole.clone(),
            self.input(pool),
            self.random.pick(&pool.readable),
        ];
        let starts = buffers.each_ref().map(|buffer| {
            self.random
                .pick(&[0, 0, 0, 0, 0, 0, 0, 1, 4, SLACK])
                .min(buffer.len() - n)
        });
        let views = (0..3)
            .map(|i| buffers[i].slice(starts[i]..starts[i] + n))
            .collect::<Result<Vec<_>, _>>()?;
        let is_apart = |i: usize| buffers[i] != *whole || starts[i].abs_diff(starts[0]) >= n;
        let is_pointwise = self.random.below(5) < 3;
        if !(1..3).all(|i| is_apart(i) || is_pointwise && starts[i] == starts[0]) {
            return Ok(None);
        }
        self.latest = whole.clone();
        let mut operands = Operands::new(&views[0], &views[1], &views[2]);
        let mut kernel = self
            .random
            .pick(if is_pointwise { POINTWISE } else { CROSSING });
        if kernel == "quads" && starts.iter().any(|start| start % 4 != 0)
            || kernel == "counted" && whole.kind() != cuweft::MemoryKind::Device
        {
            kernel = "axpy";
        }
        match self.random.below(14) {
            0 => return path.fill(&views[0], -0.5).map(Some),
            1 if is_apart(1) => return path.copy(&views[0], &views[1]).map(Some),
            2 => operands.a = (&self.factor).into(),
            3 if kernel == "rotated" => operands.k = (&self.distance).into(),
            4 if is_pointwise && starts[0] == 0 && !pool.is_forked => {
                operands.x = (&self.source).into()
            }
            5 if buffers[1] != *whole && buffers[1].len() >= n + SLACK => {
                operands.x = buffers[1].window(&self.start, n)?.into()
            }
            _ => {}
        }
        self.launch(path, kernel, operands, n).map(Some)
    }

    fn launch(
        &mut self,
        path: &Path,
        kernel: &str,
        mut operands: Operands,
        n: usize,
    ) -> cuweft::Result<Node> {
        let is_cooperative = matches!(kernel, "leaves_early" | "means" | "warp_means" | "centred");
        let other =
            self.random
                .pick(&[32, 96, 128, 512, 1024, if is_cooperative { 64 } else { 50 }]);
        let threads = if self.random.one_in(4) {
            other
        } else {
            self.threads
        };
        let blocks = n.div_ceil(threads as usize);
        let shape = match kernel {
            "striding" | "means" => {
                Shape::new(self.random.pick(&[1, 1, 3, blocks]).min(blocks), threads)
            }
            "centred" => Shape::new(1, threads),
            "quads" => Shape::linear((n / 4).max(1), threads),
            "adaptive" => Shape::linear(n.div_ceil(4), threads),
            "shorts" => Shape::linear(2 * n, threads),
            "warp_means" => Shape::linear(32 * n, threads),
            "mirrored" => Shape::linear(n, threads).shared_bytes(4 * threads),
            "tiled" => {
                let width = self.random.pick(&[4, 20, 32]).max(n / 4096);
                operands.k = (width as i32).into();
                Shape::new(
                    (width.div_ceil(16), (n / width).div_ceil(8).max(1)),
                    (16, 8),
                )
            }
            _ => Shape::linear(n, threads),
        };
        self.f.call(path, kernel, shape, operands.args(n))
    }

    fn conditional(&mut self, path: &Path, pool: &Pool, depth: usize) -> cuweft::Result<()> {
        let (f, single) = (self.f, || Shape::new(1, 1));
        let (kind, passes) = (self.random.below(4), self.random.pick(&[0, 1, 2, 3, 9]));
        let progress = path.alloc_filled::<u32>(2, 1)?;
        let value = path.alloc_filled::<u32>(1, passes + u32::from(kind == 1))?;
        if kind >= 2 {
            let args: Vec<Arg> = vec![
                (&value).into(),
                self.input(pool).into(),
                (kind as u32).into(),
            ];
            f.call(path, "choose", single(), args)?;
        }
        match kind {
            0 => path.while_nonzero(&value, |body| {
                self.body(body, pool.clone(), depth)?;
                self.review(body, pool, &progress)?;
                f.call(body, "count_down", single(), vec![(&value).into()])
            }),
            1 => {
                let again = path.graph().condition(Some(1))?;
                path.while_nonzero(&again, |body| {
                    f.call(
                        body,
                        "count_and_set",
                        single(),
                        vec![(&again).into(), (&value).into()],
                    )?;
                    self.body(body, pool.clone(), depth)
                })
            }
            2 => path.if_nonzero(&value, |body| {
                self.review(body, pool, &progress)?;
                self.body(body, pool.clone(), depth)
            }),
            _ => path.switch(&value, 2, |_, body| self.body(body, pool.clone(), depth)),
        }?;
        self.review(path, pool, &progress)?;
        path.free(progress)?;
        path.free(value).map(drop)
    }

    /// Perhaps counts some elements, and perhaps has one thread act on the count.
    fn review(&mut self, path: &Path, pool: &Pool, progress: &View<u32>) -> cuweft::Result<()> {
        if self.random.one_in(2) {
            let (x, n) = (self.input(pool), self.len);
            let args = vec![progress.into(), x.into(), 0f32.into(), (n as i32).into()];
            (self.f).call(path, "count_above", Shape::linear(n, self.threads), args)?;
        }
        if self.random.one_in(2) {
            let out = self.random.pick(&pool.writable).slice(..1)?;
            let args = vec![out.into(), progress.into()];
            self.f.call(path, "review", Shape::new(1, 1), args)?;
        }
        Ok(())
    }

    /// Two paths that write different buffers, and read none that the other writes.
    fn fork(&mut self, path: &Path, pool: &Pool, depth: usize) -> cuweft::Result<()> {
        let (left, right) = pool
            .writable
            .split_at(1 + self.random.below(pool.writable.len() - 1));
        let side = |own: &[View<f32>], other: &[View<f32>]| Pool {
            writable: own.to_vec(),
            readable: pool
                .readable
                .iter()
                .filter(|view| !other.contains(view))
                .cloned()
                .collect(),
            is_forked: true,
        };
        let branch = path.fork();
        self.body(path, side(left, right), depth)?;
        self.body(&branch, side(right, left), depth)?;
        path.wait_for(&branch)
    }

    pub(crate) fn update(&mut self) -> Result<Update> {
        Ok(match self.random.below(6) {
            0 => Update::Factor(self.random.pick(&[-0.5, 0.125])),
            1 => Update::Distance(self.random.pick(&[0, 1, 300])),
            2 => Update::Start(self.random.pick(&[0, 4, 8])),
            3 if !self.optional.is_empty() => {
                Update::Enable(self.random.pick(&self.optional), self.random.one_in(3))
            }
            _ => Update::Source(self.random.pick(&self.lasting).slice(..self.len)?),
        })
    }

    pub(crate) fn apply(&self, update: &Update, exec: &mut Exec) -> cuweft::Result<()> {
        match update {
            Update::Factor(value) => exec.set(&self.factor, *value),
            Update::Distance(value) => exec.set(&self.distance, *value),
            Update::Start(value) => exec.set(&self.start, *value),
            Update::Source(view) => exec.set(&self.source, view),
            Update::Enable(node, enabled) => exec.set_enabled(node, *enabled),
        }
        .map(drop)
    }

    /// Each level, and the default one without some of its passes and for the CPU.
    pub(crate) fn options(&mut self) -> Vec<ExecOptions> {
        let mut options = [
            Level::Basic,
            Level::Balanced,
            Level::Aggressive,
            self.random.pick(&[Level::Balanced, Level::Aggressive]),
            Level::Balanced,
        ]
        .map(ExecOptions::at);
        options[3].optimizer.disabled = Pass::ALL
            .into_iter()
            .filter(|_| self.random.one_in(4))
            .collect();
        let machines = [PlanFor::Device, PlanFor::Device, PlanFor::Gpu(80)];
        options[3].optimizer.plan_for = self.random.pick(&machines);
        options[4].optimizer.plan_for = PlanFor::Cpu;
        options.into()
    }
}
