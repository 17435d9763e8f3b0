//! Merges the corpus's kernels, unmodified, on the best device, and compares with level none.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cuweft::{Arg, Buffer, Device, Exec, ExecOptions, Graph, Level, Ops, PlanFor, Shape};

use super::Verdict;
use super::run::Subject;

const ELEMENTS: usize = 20_480;

fn as_for_a_gpu(device: &Device, level: Level) -> ExecOptions {
    let mut options = ExecOptions::at(level);
    options.optimizer.plan_for = PlanFor::Gpu(device.info().architecture);
    options
}

/// Runs each kernel's valid launch twice over in one graph, which the optimizer should pack.
pub(super) fn twins(file: &Path) -> Result<Vec<Verdict>> {
    let seeds = fs::read_to_string(file.with_extension("json"))
        .context("run `cargo xtask corpus run` first")?;
    let seeds: BTreeMap<String, u64> = serde_json::from_str(&seeds)?;
    let (subject, device) = (Subject::read(file)?, Device::best()?);
    let (module, stream) = (
        device.load_ptx(&fs::read_to_string(file)?)?,
        device.stream()?,
    );
    let compare = |(name, &seed): (&String, &u64)| {
        let signature = subject.signature(
            subject
                .module
                .kernel(name)
                .context("the seeds are out of date")?,
        );
        let kernel = module.kernel(name)?;
        let run = |level| -> Result<_> {
            let graph = Graph::new();
            let push = |stream: &_| {
                (0..2)
                    .map(|_| signature.push(&kernel, stream, seed))
                    .collect::<Result<Vec<_>, _>>()
            };
            let guesses = graph.path(&device).capture(push)?;
            let mut exec = graph.instantiate_with(&device, &as_for_a_gpu(&device, level))?;
            exec.launch(&stream)?.wait()?;
            Ok(([guesses[0].read()?, guesses[1].read()?], exec))
        };
        let expected = match run(Level::None) {
            Ok((expected, _)) => expected,
            Err(error) => {
                return Ok(Verdict::new(file, name, "did not run as written").because(error));
            }
        };
        let (actual, exec) = run(Level::Balanced)?;
        Ok(match expected[0] == expected[1] {
            true => verdict(file, name, &exec, actual == expected),
            false => Verdict::new(file, name, "differs from run to run as written"),
        })
    };
    seeds.iter().map(compare).collect()
}

fn verdict(file: &Path, name: &str, exec: &Exec, is_identical: bool) -> Verdict {
    let (verdict, report) = (|outcome| Verdict::new(file, name, outcome), exec.explain());
    match exec.nodes_planned() {
        _ if !is_identical => verdict("gave other bits").because(report).failure(),
        _ if report.contains("refused") => verdict("generated code was refused")
            .because(report)
            .failure(),
        1 => verdict("merged, with the same bits"),
        _ => verdict("not merged, with the same bits"),
    }
}

/// One kernel of a chain: its file, its name, and its arguments from its input and output.
type Link = (&'static str, &'static str, fn(Arg, Arg) -> Vec<Arg>);

/// The length, and the layout of a contiguous tensor, that candle's kernels start with.
fn candle(rest: impl IntoIterator<Item = Arg>) -> Vec<Arg> {
    [ELEMENTS as u64, 1, 0]
        .map(Arg::from)
        .into_iter()
        .chain(rest)
        .collect()
}

fn unary(x: Arg, out: Arg) -> Vec<Arg> {
    candle([x, out])
}

fn binary(x: Arg, out: Arg) -> Vec<Arg> {
    candle([x.clone(), x, out])
}

fn affine(x: Arg, out: Arg) -> Vec<Arg> {
    candle([x, out, 0.75f32.into(), 0.1f32.into()])
}

fn triton(x: Arg, out: Arg) -> Vec<Arg> {
    vec![out, x, (ELEMENTS as u32).into(), 0u64.into(), 0u64.into()]
}

const CANDLE: &[Link] = &[
    ("candle-affine", "affine_f32", affine),
    ("candle-binary", "bmul_f32", binary),
    ("candle-binary", "badd_f32", binary),
    ("candle-unary", "ugelu_f32", unary),
    ("candle-cast", "cast_f32_bf16", unary),
    ("candle-unary", "usilu_bf16", unary),
    ("candle-binary", "bmul_bf16", binary),
    ("candle-binary", "badd_bf16", binary),
    ("candle-cast", "cast_bf16_f32", unary),
    ("candle-cast", "cast_f32_f16", unary),
    ("candle-binary", "bmul_f16", binary),
    ("candle-binary", "badd_f16", binary),
    ("candle-cast", "cast_f16_f32", unary),
    ("candle-unary", "usin_f32", unary),
];

/// Each chain must become one kernel.
pub(super) fn chains(folder: &Path) -> Result<Vec<Verdict>> {
    let (of_candle, of_triton) = (
        Shape::linear(ELEMENTS, 1024),
        Shape::new(ELEMENTS / 512, 128),
    );
    let mut verdicts = vec![chain(folder, CANDLE, &of_candle)?];
    for file in ["triton-gelu-fp32", "triton-gelu-fp16", "triton-gelu-bf16"] {
        verdicts.push(chain(
            folder,
            &[(file, "gelu", triton as _); 4],
            &of_triton,
        )?);
    }
    Ok(verdicts)
}

fn chain(folder: &Path, links: &[Link], shape: &Shape) -> Result<Verdict> {
    let (device, graph) = (Device::best()?, Graph::new());
    let (stream, path) = (device.stream()?, graph.path(&device));
    // Each half of each word is a small number too, as a 16-bit float of either kind.
    let words: Vec<_> = (0..ELEMENTS as u32)
        .map(|i| i.wrapping_mul(2_654_435_761) & 0x83ff_83ff | 0x3c00_3c00)
        .collect();
    let (first, last) = (device.buffer_from(&words)?, device.buffer::<u32>(ELEMENTS)?);
    let between = (1..links.len())
        .map(|_| path.alloc(ELEMENTS))
        .collect::<Result<Vec<Buffer<u32>>, _>>()?;
    let buffers: Vec<_> = [&first]
        .into_iter()
        .chain(&between)
        .chain([&last])
        .collect();
    let mut modules = BTreeMap::new();
    for ((file, name, arguments), ends) in links.iter().zip(buffers.windows(2)) {
        if !modules.contains_key(file) {
            modules.insert(
                file,
                device.load_ptx(&fs::read_to_string(
                    folder.join(file).with_extension("ptx"),
                )?)?,
            );
        }
        // SAFETY: every buffer holds that many elements of the widest type.
        unsafe {
            path.launch(
                &modules[file].kernel(name)?,
                shape.clone(),
                arguments(ends[0].into(), ends[1].into()),
            )
        }?;
    }
    between
        .into_iter()
        .try_for_each(|buffer| path.free(buffer).map(drop))?;
    let run = |level| -> Result<_> {
        let mut exec = graph.instantiate_with(&device, &as_for_a_gpu(&device, level))?;
        stream.fill(&last, 0)?;
        exec.launch(&stream)?.wait()?;
        Ok((last.read()?, exec))
    };
    let ((expected, _), (actual, exec)) = (run(Level::None)?, run(Level::Balanced)?);
    let mut verdict = verdict(Path::new(links[0].0), "chain", &exec, actual == expected);
    verdict.is_failure |= exec.nodes_planned() > 1;
    Ok(verdict.because(exec.explain()))
}
