//! Every instruction form in `forms.txt`, against the answers of an H100 in `h100.txt`.
//!
//! An exact line is recorded as one hash over all its forms and tries; an approximate one as a few
//! of its values. After changing the forms, run the GPU test with `CUWEFT_RECORD` set to the file
//! to write. It also says where the CPU differs.

mod operands;

use std::collections::HashMap;
use std::fmt::Write;

use cuweft::{Buffer, Device, Ops, Shape, Stream};
use operands::{TRIES, column, format_of, mix};

/// The tries recorded for an approximate form: the edge cases and as many random ones.
fn samples() -> impl Iterator<Item = usize> {
    (0..32).chain(TRIES - 32..TRIES)
}

struct Line {
    kinds: Vec<&'static str>,
    /// In units of the last place, and absolute.
    tolerance: Option<(u64, f64)>,
    pattern: &'static str,
}

fn lines() -> impl Iterator<Item = Line> {
    let lines = include_str!("forms.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    lines
        .filter_map(|line| line.split_once(" : "))
        .map(|(head, pattern)| {
            let (kinds, tolerance) = head.split_once('~').unwrap_or((head, ""));
            let parse =
                |(ulps, absolute): (&str, &str)| (ulps.parse().unwrap(), absolute.parse().unwrap());
            Line {
                kinds: kinds.split_whitespace().collect(),
                tolerance: tolerance.split_once(' ').map(parse),
                pattern,
            }
        })
}

fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('<') else {
        return vec![pattern.to_owned()];
    };
    let (choices, after) = rest.split_once('>').unwrap();
    choices
        .split(',')
        .flat_map(|choice| expand(&format!("{before}{choice}{after}")))
        .collect()
}

/// A module with a kernel `k0`, `k1`... for each of `forms`.
fn module_of(forms: &[String]) -> String {
    let kernel = |(i, form): (usize, &String)| {
        include_str!("kernel.ptx.in")
            .replace("NAME", &format!("k{i}"))
            .replace("FORM", form)
    };
    let kernels: String = forms.iter().enumerate().map(kernel).collect();
    format!(".version 8.4\n.target sm_90\n.address_size 64\n{kernels}")
}

/// A module for each form.
pub(crate) fn single_forms() -> Vec<String> {
    lines()
        .flat_map(|line| expand(line.pattern))
        .map(|form| module_of(&[form]))
        .collect()
}

impl Line {
    fn kind(&self, position: usize) -> &'static str {
        self.kinds.get(position).unwrap_or(&"i32")
    }

    fn agree(&self, a: u64, b: u64) -> bool {
        let Some((ulps, absolute)) = self.tolerance else {
            return a == b;
        };
        let (exponent_bits, fraction_bits) = format_of(self.kinds[0]);
        let sign = 1 << (exponent_bits + fraction_bits);
        let [a_is_nan, b_is_nan] = [a, b].map(|bits| bits & !sign > sign - (1 << fraction_bits));
        let gap = f32::from_bits(a as u32) - f32::from_bits(b as u32);
        a_is_nan == b_is_nan
            && (a_is_nan
                || a.abs_diff(b) <= ulps
                || absolute > 0.0 && f64::from(gap.abs()) <= absolute)
    }

    /// What is kept of its forms' answers.
    fn digest(&self, answers: &[Vec<u64>]) -> Vec<u64> {
        match self.tolerance {
            None => vec![
                answers
                    .iter()
                    .flatten()
                    .fold(0, |hash, &answer| mix(hash ^ answer)),
            ],
            Some(_) => answers
                .iter()
                .flat_map(|form| samples().map(|i| form[i]))
                .collect(),
        }
    }
}

struct Runner {
    stream: Stream,
    columns: HashMap<(&'static str, usize), Buffer<u64>>,
}

impl Runner {
    fn new(device: &Device) -> Self {
        Self {
            stream: device.stream().unwrap(),
            columns: HashMap::new(),
        }
    }

    /// For each form of the line, its answer to each try.
    fn answers(&mut self, line: &Line) -> cuweft::Result<Vec<Vec<u64>>> {
        let (device, forms) = (self.stream.device(), expand(line.pattern));
        let (module, out) = (
            device.load_ptx(&module_of(&forms))?,
            device.buffer::<u64>(TRIES)?,
        );
        let [a, b, c] = [0, 1, 2].map(|position| {
            let make = || {
                device
                    .buffer_from(&column(line.kind(position), position))
                    .unwrap()
            };
            self.columns
                .entry((line.kind(position), position))
                .or_insert_with(make)
                .view()
        });
        let run = |i| {
            let (kernel, shape) = (module.kernel(&format!("k{i}"))?, Shape::linear(TRIES, 256));
            // SAFETY: each thread touches its own element of the four buffers.
            unsafe { self.stream.launch(&kernel, shape, (&out, &a, &b, &c)) }?;
            self.stream.synchronize()?;
            out.read()
        };
        (0..forms.len()).map(run).collect()
    }
}

#[test]
fn every_form_gives_the_recorded_answers() {
    let mut runner = Runner::new(&Device::cpu(0));
    let recording: Vec<_> = include_str!("h100.txt").lines().collect();
    assert_eq!(
        recording.len(),
        lines().count(),
        "the forms have changed: record them again"
    );
    let differs = |(line, recorded): &(Line, &str)| {
        let recorded = recorded
            .split(' ')
            .map(|word| u64::from_str_radix(word, 16).unwrap());
        let digest = line.digest(&runner.answers(line).unwrap());
        digest.len() != recorded.clone().count()
            || !digest.iter().zip(recorded).all(|(&a, b)| line.agree(a, b))
    };
    let wrong: Vec<_> = lines()
        .zip(recording)
        .filter(differs)
        .map(|(line, _)| line.pattern)
        .collect();
    assert!(
        wrong.is_empty(),
        "these differ from the recording: {wrong:#?}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn every_form_agrees_with_the_gpu() {
    let [mut cpu, mut gpu] =
        [Device::cpu(0), Device::cuda(0).unwrap()].map(|device| Runner::new(&device));
    let (mut recording, mut differences, mut forms) = (String::new(), String::new(), 0);
    for line in lines() {
        let (ours, theirs) = (cpu.answers(&line).unwrap(), gpu.answers(&line).unwrap());
        let words: Vec<_> = line
            .digest(&theirs)
            .iter()
            .map(|word| format!("{word:x}"))
            .collect();
        writeln!(recording, "{}", words.join(" ")).unwrap();
        for (form, (ours, theirs)) in expand(line.pattern).iter().zip(ours.iter().zip(&theirs)) {
            let wrong: Vec<_> = (0..TRIES)
                .filter(|&i| !line.agree(ours[i], theirs[i]))
                .collect();
            for &i in wrong.iter().step_by(wrong.len().div_ceil(3).max(1)) {
                let args: Vec<_> = (0..line.kinds.len())
                    .map(|at| column(line.kind(at), at)[i])
                    .collect();
                let (count, cpu, gpu) = (wrong.len(), ours[i], theirs[i]);
                writeln!(
                    differences,
                    "{form} ({count} wrong) {args:x?}: CPU {cpu:x}, GPU {gpu:x}"
                )
                .unwrap();
            }
            forms += 1;
        }
    }
    if let Some(path) = std::env::var_os("CUWEFT_RECORD") {
        std::fs::write(path, recording).unwrap();
    }
    println!("{forms} forms, {TRIES} tries each");
    assert!(differences.is_empty(), "{differences}");
}
