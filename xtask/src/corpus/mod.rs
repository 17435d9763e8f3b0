//! A corpus of PTX from real compilers, to try the parser and the CPU back end on.
//!
//! Most of it is outside code, so it is built on demand and never committed.

mod build;
mod compare;
mod inputs;
mod optimize;
mod run;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use crate::CorpusOptions;
use crate::CorpusStep as Step;

pub(crate) fn run(options: &CorpusOptions) -> Result<()> {
    let folder = &options.folder;
    let each = |step: fn(&Path) -> Result<Vec<Verdict>>| {
        let files = files(folder, "ptx", &options.only)?;
        ensure!(
            !files.is_empty(),
            "{} holds no such PTX: run `cargo xtask corpus build`",
            folder.display()
        );
        let in_file = |file: &PathBuf| step(file).with_context(|| file.display().to_string());
        report(
            files
                .par_iter()
                .map(in_file)
                .collect::<Result<Vec<_>>>()?
                .concat(),
        )
    };
    match options.step {
        Step::Build => build::all(folder, &options.only),
        Step::Print => each(build::print_back),
        Step::Run => each(run::search),
        Step::Compare => each(compare::with_gpu),
        Step::Optimize => each(optimize::twins).and(report(optimize::chains(folder)?)),
    }
}

/// What became of one kernel or file.
#[derive(Clone)]
struct Verdict {
    subject: String,
    outcome: &'static str,
    /// Present when the outcome needs explaining.
    detail: Option<String>,
    is_failure: bool,
}

impl Verdict {
    fn new(file: &Path, kernel: &str, outcome: &'static str) -> Self {
        let subject = format!("{} {kernel}", stem(file));
        Self {
            subject,
            outcome,
            detail: None,
            is_failure: false,
        }
    }

    fn because(self, detail: impl ToString) -> Self {
        Self {
            detail: Some(detail.to_string()),
            ..self
        }
    }

    fn failure(self) -> Self {
        Self {
            is_failure: true,
            ..self
        }
    }
}

fn report(mut verdicts: Vec<Verdict>) -> Result<()> {
    verdicts.sort_by_key(|verdict| verdict.outcome);
    for Verdict {
        subject,
        outcome,
        detail,
        ..
    } in &verdicts
    {
        detail
            .iter()
            .for_each(|detail| println!("{outcome}: {subject}: {detail}"));
    }
    for alike in verdicts.chunk_by(|a, b| a.outcome == b.outcome) {
        println!("{:6} {}", alike.len(), alike[0].outcome);
    }
    let failures = verdicts.iter().filter(|verdict| verdict.is_failure).count();
    ensure!(failures == 0, "{failures} failed");
    Ok(())
}

fn stem(file: &Path) -> String {
    file.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The files in `folder` and below with this extension and `only` in their name.
fn files(folder: &Path, extension: &str, only: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path, extension, only)?);
        } else if path.extension().is_some_and(|e| e == extension) && stem(&path).contains(only) {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
