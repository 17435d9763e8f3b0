//! Repeats each kernel's launch on the CPU and on a GPU, and compares every byte of its buffers.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cuweft::Device;
use cuweft_ptx::code::{Op, Symbol};
use cuweft_ptx::semantics::{AtomicOp, Operation};
use cuweft_ptx::{Function, Module};

use super::Verdict;
use super::run::Subject;

pub(super) fn with_gpu(file: &Path) -> Result<Vec<Verdict>> {
    let seeds = fs::read_to_string(file.with_extension("json"))
        .context("run `cargo xtask corpus run` first")?;
    let seeds: BTreeMap<String, u64> = serde_json::from_str(&seeds)?;
    if seeds.is_empty() {
        return Ok(Vec::new());
    }
    let (subject, cpu, gpu) = (Subject::read(file)?, Device::cpu(0), Device::cuda(0)?);
    let on_cpu = (cpu.load_ptx(&subject.module.to_string())?, cpu.stream()?);
    // SAFETY: ptxas wrote the file.
    let on_gpu = (
        unsafe { gpu.load_binary(&fs::read(file.with_extension("cubin"))?) }?,
        gpu.stream()?,
    );
    let compare = |(name, &seed): (&String, &u64)| {
        let source = subject
            .module
            .kernel(name)
            .context("the seeds are out of date")?;
        let signature = subject.signature(source);
        let run = |(module, stream): &(cuweft::Module, _)| {
            signature.launch(&module.kernel(name)?, stream, seed)
        };
        let ([_, ours], [_, theirs]) = (run(&on_cpu)?, run(&on_gpu).with_context(|| name.clone())?);
        let is_exact = !is_approximate(&subject.module, source, &mut Vec::new());
        let mut different = ours
            .iter()
            .zip(&theirs)
            .enumerate()
            .filter(|(_, (a, b))| a != b)
            .peekable();
        let verdict = |outcome| Verdict::new(file, name, outcome);
        if different.peek().is_none() {
            return Ok(verdict("identical"));
        }
        Ok(
            match different.find(|(_, (a, b))| is_exact || !are_close(**a, **b)) {
                None => verdict("close, with approximate instructions or floating-point atomics"),
                Some((i, _)) if uses_order_of_atomics(source) => {
                    verdict("different, as the order of its atomics allows")
                        .because(format!("word {i}"))
                }
                Some((i, (a, b))) => verdict("different")
                    .because(format!("word {i}: CPU {a:016x}, GPU {b:016x}"))
                    .failure(),
            },
        )
    };
    seeds.iter().map(compare).collect()
}

/// Whether the ISA allows `function`, or one that it names, more than one answer.
fn is_approximate<'a>(module: &'a Module, function: &'a Function, seen: &mut Vec<&'a str>) -> bool {
    if seen.contains(&function.name.as_str()) {
        return false;
    }
    seen.push(&function.name);
    let code = cuweft_ptx::decode(function);
    let is_named = |f: &&Function| {
        f.body.is_some()
            && code
                .symbols
                .iter()
                .any(|symbol| matches!(symbol, Symbol::Module(name) if *name == f.name))
    };
    code.steps.iter().any(|step| match step.op {
        Op::Compute {
            operation: Operation::Float(_, _, mode),
            ..
        } => mode.approximate,
        Op::Atomic {
            op: AtomicOp::Apply(Operation::Float(..)),
            ..
        } => true,
        _ => false,
    }) || module
        .functions()
        .filter(is_named)
        .any(|callee| is_approximate(module, callee, seen))
}

/// Whether `kernel` acts on what an atomic returns, as one that claims slots in a list does.
fn uses_order_of_atomics(kernel: &Function) -> bool {
    let code = cuweft_ptx::decode(kernel);
    let mut tainted = vec![false; code.registers.len()];
    code.steps.iter().any(|step| {
        let mut inputs = step
            .op
            .inputs()
            .into_iter()
            .filter_map(|value| value.register());
        let is_tainted = inputs.any(|register| tainted[register.0 as usize]);
        for register in step.op.outputs() {
            tainted[register.0 as usize] |= is_tainted || matches!(step.op, Op::Atomic { .. });
        }
        is_tainted && matches!(step.op, Op::Store { .. })
    })
}

/// Whether two words are close as `f64`, as `f32` or as 16-bit floats.
fn are_close(a: u64, b: u64) -> bool {
    let near = |a: f64, b: f64, tolerance: f64| {
        a.to_bits() == b.to_bits() || (a - b).abs() <= tolerance * a.abs().max(1.0)
    };
    let single = |word: u64, shift: u32| f64::from(f32::from_bits((word >> shift) as u32));
    a.abs_diff(b) <= 16
        || [0, 32]
            .into_iter()
            .all(|shift| near(single(a, shift), single(b, shift), 1e-5))
        || [0, 16, 32, 48]
            .into_iter()
            .all(|shift| ((a >> shift) as u16).abs_diff((b >> shift) as u16) <= 1)
}
