//! Compiling the corpus, and checking that printing it changes no machine code.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::{Verdict, files, stem};
use crate::tools::{cuda_tool, output, workspace};

const CANDLE_MANIFEST: &str = r#"
[package]
name = "fetch"
edition = "2024"
[lib]
path = "none.rs"
[dependencies]
candle-kernels = "=0.11.1"
[workspace]
"#;

/// How our own sources are compiled.
const FLAVOURS: [(&str, &str); 4] = [
    ("plain", "-O3"),
    ("debug", "-G"),
    ("lines", "-lineinfo"),
    ("fast", "--use_fast_math"),
];

pub(super) fn all(folder: &Path, only: &str) -> Result<()> {
    fs::create_dir_all(folder)?;
    let own = workspace().join("xtask/corpus");
    let mut jobs = Vec::new();
    for source in files(&own, "cu", "")? {
        jobs.extend(
            FLAVOURS
                .map(|(name, flag)| (format!("{}-{name}", stem(&source)), source.clone(), flag)),
        );
    }
    for source in files(&candle_sources(folder)?, "cu", "")? {
        jobs.push((format!("candle-{}", stem(&source)), source, "-O3"));
    }
    jobs.retain(|(name, ..)| name.contains(only));
    jobs.par_iter().try_for_each(|(name, source, flag)| {
        let mut nvcc = cuda_tool("nvcc")?;
        nvcc.args([
            "-ptx",
            "-arch=sm_90",
            "-std=c++17",
            "--expt-relaxed-constexpr",
            flag,
        ]);
        output(
            nvcc.arg(source)
                .arg("-o")
                .arg(folder.join(format!("{name}.ptx"))),
        )
        .map(drop)
    })?;
    if "triton".contains(only) {
        let mut python = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
        output(
            python
                .arg("-B")
                .arg(own.join("triton_kernels.py"))
                .arg(folder),
        )
        .context("PYTHON must name a Python that has triton 3.9")?;
    }
    Ok(())
}

fn candle_sources(folder: &Path) -> Result<PathBuf> {
    let manifest = folder.join("Cargo.toml");
    fs::write(&manifest, CANDLE_MANIFEST)?;
    let mut cargo = Command::new(env!("CARGO"));
    let metadata = output(
        cargo
            .args(["metadata", "--format-version=1", "--manifest-path"])
            .arg(manifest),
    )?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let candle = packages.find(|package| package["name"] == "candle-kernels");
    let manifest = candle.and_then(|package| package["manifest_path"].as_str());
    Ok(Path::new(manifest.context("cargo did not fetch candle-kernels")?).with_file_name("src"))
}

/// Assembles `ptx` into `cubin`.
pub(super) fn assemble(ptx: &str, cubin: &Path) -> Result<()> {
    let source = cubin.with_added_extension("in");
    fs::write(&source, ptx)?;
    output(
        cuda_tool("ptxas")?
            .arg("-arch=sm_90a")
            .arg(&source)
            .arg("-o")
            .arg(cubin),
    )?;
    Ok(fs::remove_file(source)?)
}

pub(super) fn print_back(file: &Path) -> Result<Vec<Verdict>> {
    let machine_code = |ptx: &str, extension| {
        let cubin = file.with_extension(extension);
        assemble(ptx, &cubin)?;
        let listing = output(
            cuda_tool("nvdisasm")?
                .args(["--print-code", "-hex"])
                .arg(&cubin),
        )?;
        fs::remove_file(&cubin)?;
        anyhow::Ok(listing)
    };
    let text = fs::read_to_string(file)?;
    let module = cuweft_ptx::parse(&text)?;
    let (original, printed) = rayon::join(
        || machine_code(&text, "original"),
        || machine_code(&module.to_string(), "printed"),
    );
    let is_same = original? == printed?;
    let verdict = |kernel: &cuweft_ptx::Function| match is_same {
        true => Verdict::new(
            file,
            &kernel.name,
            "parsed, and printed to the same machine code",
        ),
        false => Verdict::new(file, &kernel.name, "printed")
            .because("its file's machine code differs")
            .failure(),
    };
    Ok(module.kernels().map(verdict).collect())
}
