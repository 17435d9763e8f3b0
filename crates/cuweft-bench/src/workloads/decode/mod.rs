//! One token of a Llama in bf16 with random weights, from the embedding to the logits. The token
//! and its position change with each run, and reach the kernels through device memory.

mod reference;

use half::bf16;

use super::{Case, Sizes, ensure_close, noise};
use crate::program::Argument::{Float, In, Int, Out};
use crate::program::{Argument, Array, Inputs, Program, Role, Shape, THREADS, Workload};

static PTX: &str = include_str!("../../../kernels/decode.ptx");
const HEAD: usize = 64;
const WARP: usize = 32;
const EPSILON: f32 = 1e-5;
const ROPE_BASE: f64 = 100_000.0;

#[derive(Clone, Copy)]
struct Config {
    name: &'static str,
    layers: usize,
    heads: usize,
    cached_heads: usize,
    intermediate: usize,
    vocabulary: usize,
    /// The cache's length. Positions cycle through its second half.
    context: usize,
}

const SMOLLM2_135M: Config = Config {
    name: "135M",
    layers: 30,
    heads: 9,
    cached_heads: 3,
    intermediate: 1536,
    vocabulary: 49152,
    context: 256,
};

const TINY: Config = Config {
    name: "2 layers of 128",
    layers: 2,
    heads: 2,
    cached_heads: 1,
    intermediate: 192,
    vocabulary: 100,
    context: 16,
};

const LONG: Config = Config {
    name: "4 layers of 576, context 2K",
    layers: 4,
    vocabulary: 4096,
    context: 2048,
    ..SMOLLM2_135M
};

const BROAD: Config = Config {
    name: "2 layers of 2048",
    layers: 2,
    heads: 32,
    cached_heads: 8,
    intermediate: 8192,
    vocabulary: 4096,
    context: 256,
};

impl Config {
    fn hidden(self) -> usize {
        self.heads * HEAD
    }

    fn cached(self) -> usize {
        self.cached_heads * HEAD
    }

    /// The token and the position of a run.
    fn step(self, run: usize) -> [usize; 2] {
        let half = self.context / 2;
        [(7919 * run + 42) % self.vocabulary, half + run % half]
    }
}

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let configs: &[Config] = match sizes {
        Sizes::Standard => &[SMOLLM2_135M],
        Sizes::Sweep => &[TINY, LONG, BROAD],
        Sizes::Small => &[TINY],
    };
    let case = |&config: &Config| Case::new("decode", config.name.into(), move || build(config));
    configs.iter().map(case).collect()
}

struct Layer {
    attention_norm: Array,
    query: Array,
    key: Array,
    value: Array,
    projection: Array,
    keys: Array,
    values: Array,
    feed_norm: Array,
    gate: Array,
    up: Array,
    down: Array,
}

struct Model {
    config: Config,
    /// Also the output matrix.
    embeddings: Array,
    layers: Vec<Layer>,
    final_norm: Array,
}

fn random(p: &mut Program, role: Role, len: usize, centre: f32, spread: f32) -> Array {
    let values = noise(p.arrays.len(), len).into_iter();
    let values: Vec<bf16> = (values.map(|value| bf16::from_f32(centre + spread * value))).collect();
    p.array(role, &values)
}

impl Model {
    fn new(p: &mut Program, config: Config) -> Self {
        let (hidden, cached, intermediate) =
            (config.hidden(), config.cached(), config.intermediate);
        let matrix = |p: &mut Program, rows: usize, columns: usize| {
            let unit_gain = (3.0 / columns as f32).sqrt();
            random(p, Role::Constant, rows * columns, 0.0, unit_gain)
        };
        let norm = |p: &mut Program| random(p, Role::Constant, hidden, 1.0, 0.2);
        let cache = |p: &mut Program| random(p, Role::Output, config.context * cached, 0.0, 2.0);
        let layer = |_| Layer {
            attention_norm: norm(p),
            query: matrix(p, hidden, hidden),
            key: matrix(p, cached, hidden),
            value: matrix(p, cached, hidden),
            projection: matrix(p, hidden, hidden),
            keys: cache(p),
            values: cache(p),
            feed_norm: norm(p),
            gate: matrix(p, intermediate, hidden),
            up: matrix(p, intermediate, hidden),
            down: matrix(p, hidden, intermediate),
        };
        Self {
            config,
            layers: (0..config.layers).map(layer).collect(),
            embeddings: matrix(p, config.vocabulary, hidden),
            final_norm: norm(p),
        }
    }
}

/// The angle by which rotary embedding turns a pair of a head.
fn angle(position: usize, pair: usize) -> f64 {
    position as f64 * ROPE_BASE.powf(-2.0 * pair as f64 / HEAD as f64)
}

fn build(config: Config) -> Workload {
    let mut p = Program::default();
    let model = Model::new(&mut p, config);
    let angles = (0..config.context).flat_map(|at| (0..HEAD / 2).map(move |pair| angle(at, pair)));
    let turns: Vec<[f32; 2]> = angles.map(|a| [a.cos() as f32, a.sin() as f32]).collect();
    let request = p.poisoned::<u32>(Role::Request, 2);
    let logits = p.output::<bf16>(config.vocabulary);
    let mut pass = Pass {
        config,
        turns: p.constant(&turns),
        step: p.temporary::<u32>(2),
        p,
    };

    pass.p.copy(pass.step, request);
    let lookup = [In(model.embeddings), In(pass.step)];
    let mut x = pass.map(config.hidden(), "embed", &lookup);
    for layer in &model.layers {
        x = pass.attend(layer, x);
        x = pass.feed_forward(layer, x);
    }
    let x = pass.norm(x, model.final_norm);
    pass.matvec_into(logits, model.embeddings, x);

    let expected = reference::logits(&pass.p, &model, config.step(0));
    let workload = Workload::new(pass.p, move |outputs| {
        let actual = outputs.get(logits).into_iter().map(bf16::to_f32);
        // The kernels round every activation to eight bits, and the reference rounds none.
        ensure_close("the logits", &actual.collect::<Vec<_>>(), &expected, 5e-2)
    });
    workload.with_inputs(move |run| Inputs {
        request: bytemuck::cast_slice(&config.step(run).map(|value| value as u32)).to_vec(),
        ..Inputs::default()
    })
}

/// Writes the forward pass. As in an eager framework, each operation makes a new array.
struct Pass {
    p: Program,
    config: Config,
    turns: Array,
    step: Array,
}

impl Pass {
    fn attend(&mut self, layer: &Layer, x: Array) -> Array {
        let config = self.config;
        let (hidden, cached) = (config.hidden(), config.cached());
        let h = self.norm(x, layer.attention_norm);
        let query = self.matvec(hidden, layer.query, h);
        let key = self.matvec(cached, layer.key, h);
        let value = self.matvec(cached, layer.value, h);
        self.each(hidden / 2, "rope", query, &[In(self.turns), In(self.step)]);
        self.each(cached / 2, "rope", key, &[In(self.turns), In(self.step)]);
        self.each(cached, "append", layer.keys, &[In(key), In(self.step)]);
        self.each(cached, "append", layer.values, &[In(value), In(self.step)]);

        let mixed = self.p.temporary::<bf16>(hidden);
        let sources = [query, layer.keys, layer.values, self.step].map(In);
        let layout = [Int(config.heads / config.cached_heads), Int(cached)];
        let arguments = [&[Out(mixed)][..], &sources, &layout].concat();
        let shape = Shape::blocks(config.heads, THREADS);
        self.p.launch(PTX, "attention", shape, &arguments);
        let update = self.matvec(hidden, layer.projection, mixed);
        self.map(hidden, "add_bf16", &[In(x), In(update)])
    }

    fn feed_forward(&mut self, layer: &Layer, x: Array) -> Array {
        let (hidden, intermediate) = (self.config.hidden(), self.config.intermediate);
        let h = self.norm(x, layer.feed_norm);
        let gate = self.matvec(intermediate, layer.gate, h);
        let gate = self.map(intermediate, "silu_bf16", &[In(gate)]);
        let up = self.matvec(intermediate, layer.up, h);
        let gated = self.map(intermediate, "multiply_bf16", &[In(gate), In(up)]);
        let update = self.matvec(hidden, layer.down, gated);
        self.map(hidden, "add_bf16", &[In(x), In(update)])
    }

    fn norm(&mut self, x: Array, weights: Array) -> Array {
        let n = self.config.hidden();
        let out = self.p.temporary::<bf16>(n);
        let arguments = [Out(out), In(x), In(weights), Float(EPSILON), Int(n)];
        let shape = Shape::blocks(1, n.min(1024));
        self.p.launch(PTX, "rms_norm", shape, &arguments);
        out
    }

    fn matvec(&mut self, rows: usize, weights: Array, x: Array) -> Array {
        let out = self.p.temporary::<bf16>(rows);
        self.matvec_into(out, weights, x);
        out
    }

    fn matvec_into(&mut self, out: Array, weights: Array, x: Array) {
        let [rows, columns] =
            [out, x].map(|array| self.p.arrays[array.0].bytes / size_of::<bf16>());
        let arguments = [Out(out), In(weights), In(x), Int(rows), Int(columns)];
        let shape = Shape::elements(rows * WARP);
        self.p.launch(PTX, "matvec", shape, &arguments);
    }

    fn map(&mut self, n: usize, kernel: &str, operands: &[Argument]) -> Array {
        let out = self.p.temporary::<bf16>(n);
        self.each(n, kernel, out, operands);
        out
    }

    fn each(&mut self, n: usize, kernel: &str, out: Array, operands: &[Argument]) {
        let arguments = [&[Out(out)], operands, &[Int(n)]].concat();
        self.p.launch(PTX, kernel, Shape::elements(n), &arguments);
    }
}
