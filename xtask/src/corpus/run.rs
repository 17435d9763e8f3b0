//! Runs every kernel on the CPU, and keeps a valid launch of each for the comparison.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use cuweft::{Checking, Checks, Device, DeviceError, Error};
use cuweft_ptx::syntax::{Item, Statement};

use super::inputs::Signature;
use super::{Verdict, build};

const ATTEMPTS: u64 = 400;
/// The search stops after this many valid launches that wrote something.
const ENOUGH: usize = 6;

/// A file of the corpus, with its floating-point operations kept apart.
pub(super) struct Subject {
    pub(super) module: cuweft_ptx::Module,
    codes: Vec<cuweft_ptx::code::Code>,
}

impl Subject {
    pub(super) fn read(file: &Path) -> Result<Self> {
        let mut module = cuweft_ptx::parse(&fs::read_to_string(file)?)?;
        for item in &mut module.items {
            if let Item::Function(function) = item {
                forbid_contraction(function.body.as_deref_mut().unwrap_or_default());
            }
        }
        let codes = module.functions().map(cuweft_ptx::decode).collect();
        Ok(Self { module, codes })
    }

    pub(super) fn signature(&self, kernel: &cuweft_ptx::Function) -> Signature {
        Signature::of(kernel).within(&self.codes)
    }
}

/// The ISA lets a GPU fuse a bare `mul` and `add`. Stating their rounding leaves one right answer.
fn forbid_contraction(body: &mut [Statement]) {
    for statement in body {
        match statement {
            Statement::Scope(inner) => forbid_contraction(inner),
            Statement::Instruction(i) if matches!(i.opcode.as_str(), "add" | "sub" | "mul") => {
                let is_float = i
                    .modifiers
                    .iter()
                    .filter_map(|m| cuweft_ptx::Type::from_keyword(m))
                    .any(|ty| ty.is_float());
                if is_float
                    && !["rn", "rz", "rm", "rp"]
                        .iter()
                        .any(|rounding| i.has(rounding))
                {
                    i.modifiers.insert(0, "rn".into());
                }
            }
            _ => {}
        }
    }
}

/// Leaves the seed of each kernel's launch, and the machine code, beside the file.
pub(super) fn search(file: &Path) -> Result<Vec<Verdict>> {
    let device = Device::cpu(0);
    device.set_checks(Checks {
        checking: Checking::AsWritten,
        step_limit: Some(300_000),
    })?;
    let subject = Subject::read(file)?;
    let text = subject.module.to_string();
    let (loaded, stream) = (device.load_ptx(&text)?, device.stream()?);
    let (mut seeds, mut verdicts) = (BTreeMap::new(), Vec::new());
    for source in subject.module.kernels() {
        let (kernel, signature) = (loaded.kernel(&source.name)?, subject.signature(source));
        let verdict = |outcome| Verdict::new(file, &source.name, outcome);
        verdicts.push(
            match best_seed(|seed| signature.launch(&kernel, &stream, seed)) {
                Ok(seed) => {
                    seeds.insert(source.name.as_str(), seed);
                    verdict("ran with no report from the checker")
                }
                Err(Some(Error::Device(DeviceError::Unsupported(why)))) => {
                    verdict("refused").because(why)
                }
                Err(Some(fault)) => verdict("no valid launch found").because(fault),
                Err(None) => verdict("no valid launch found").because("it wrote nothing"),
            },
        );
    }
    fs::write(file.with_extension("json"), serde_json::to_string(&seeds)?)?;
    let cubin = file.with_extension("cubin");
    let modified = |path: &Path| {
        path.metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
    };
    if !seeds.is_empty() && modified(&cubin) < modified(file) {
        build::assemble(&text, &cubin)?;
    }
    Ok(verdicts)
}

/// The seed whose launch changes the most words, or else the last fault.
fn best_seed(launch: impl Fn(u64) -> cuweft::Result<[Vec<u64>; 2]>) -> Result<u64, Option<Error>> {
    let (mut valid, mut fault) = (Vec::new(), None);
    for seed in 0..ATTEMPTS {
        match launch(seed) {
            Ok([before, after]) => {
                let changed = before
                    .iter()
                    .zip(&after)
                    .filter(|(old, new)| old != new && **new != 0)
                    .count();
                valid.extend((changed > 0).then_some((changed, seed)));
            }
            Err(error @ Error::Device(DeviceError::Unsupported(_))) => return Err(Some(error)),
            // Some kernels are only a message and a trap on this architecture.
            Err(error) if seed == 0 && error.to_string().ends_with(": trap") => {
                return Err(Some(error));
            }
            Err(error) => fault = Some(error),
        }
        if valid.len() == ENOUGH {
            break;
        }
    }
    valid.into_iter().max().map(|(_, seed)| seed).ok_or(fault)
}
