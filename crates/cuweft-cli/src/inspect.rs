//! `cuweft inspect`

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cuweft_cuda::nvrtc::Nvrtc;
use cuweft_ptx::analysis::Analysis;
use cuweft_ptx::{Function, MAX_TEXT_BYTES, Module, Variable};
use serde_json::{Value, json};

use crate::usage::{self, Usage};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// PTX, or CUDA C++ if its name ends in .cu or .cuh
    file: PathBuf,
    /// Print a JSON list with an object for each kernel
    #[arg(long)]
    json: bool,
    /// Options for NVRTC, such as -DSIZE=4 or -Iinclude
    #[arg(last = true, value_name = "NVRTC_OPTION")]
    compiler_options: Vec<String>,
}

/// What is known of one kernel.
struct Findings<'a> {
    kernel: &'a Function,
    usage: Option<Vec<Usage>>,
    /// Why the optimizer leaves it alone.
    not_rewritable: Option<String>,
    /// Why the CPU refuses it.
    not_on_cpu: Option<String>,
}

pub(crate) fn report(options: &Options) -> Result<String> {
    let module = Arc::new(read(options).with_context(|| options.file.display().to_string())?);
    let on_cpu = cuweft_cpu::Module::load(Arc::clone(&module));
    let examine = |kernel| {
        let analysis = Analysis::of(&module, kernel);
        let obstacle = analysis.as_ref().map_or_else(Some, Analysis::obstacle);
        Findings {
            kernel,
            usage: analysis
                .as_ref()
                .ok()
                .and_then(|analysis| usage::of(kernel, analysis)),
            not_rewritable: obstacle.map(ToString::to_string),
            not_on_cpu: match &on_cpu {
                Ok(loaded) => loaded
                    .kernel(&kernel.name)
                    .err()
                    .map(|error| error.to_string()),
                Err(error) => Some(error.to_string()),
            },
        }
    };
    let findings = module.kernels().map(examine);
    if options.json {
        let list: Vec<_> = findings.map(|findings| findings.to_json()).collect();
        return Ok(serde_json::to_string_pretty(&list)? + "\n");
    }
    let sections: Vec<_> = findings.map(|findings| findings.to_text()).collect();
    Ok(if sections.is_empty() {
        "The file defines no kernel.\n".to_owned()
    } else {
        sections.join("\n")
    })
}

fn read(options: &Options) -> Result<Module> {
    let mut bytes = Vec::new();
    File::open(&options.file)?
        .take(MAX_TEXT_BYTES as u64 + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() > MAX_TEXT_BYTES {
        bail!("the file is larger than the limit of {MAX_TEXT_BYTES} bytes");
    }
    let text = String::from_utf8_lossy(&bytes);
    let extension = options
        .file
        .extension()
        .map(|extension| extension.to_ascii_lowercase());
    if extension.is_some_and(|extension| extension == "cu" || extension == "cuh") {
        let ptx = compile(&options.file, &text, &options.compiler_options)?;
        return Ok(cuweft_ptx::parse(&ptx)?);
    }
    Ok(cuweft_ptx::parse(&text)?)
}

/// Compiles for the architecture that the CPU device has, unless `options` name another.
fn compile(file: &Path, source: &str, options: &[String]) -> Result<String> {
    let folder = std::path::absolute(file)?.with_file_name("");
    let include = format!("--include-path={}", folder.display());
    let options: Vec<_> = options
        .iter()
        .map(String::as_str)
        .chain([include.as_str()])
        .collect();
    let architecture = cuweft::Device::cpu(0).info().architecture;
    Ok(Nvrtc::system()?.compile(&file.to_string_lossy(), source, architecture, &options)?)
}

fn type_of(param: &Variable) -> String {
    if param.dims.is_empty() {
        param.ty.to_string()
    } else {
        format!("{} bytes", param.size())
    }
}

impl Findings<'_> {
    fn usage(&self, index: usize) -> Option<Usage> {
        self.usage.as_ref().map(|usage| usage[index])
    }

    fn to_text(&self) -> String {
        let mut lines = vec![self.kernel.name.to_string()];
        for (index, param) in self.kernel.params.iter().enumerate() {
            let usage = match self.usage(index).map(|usage| (usage.reads, usage.writes)) {
                Some((true, true)) => "reads and writes",
                Some((true, false)) => "reads",
                Some((false, true)) => "writes",
                Some((false, false)) | None => "",
            };
            lines.push(
                format!("  parameter {:<3}{:10}{usage}", index + 1, type_of(param))
                    .trim_end()
                    .to_owned(),
            );
        }
        if self.usage.is_none() {
            lines.push("  accesses     unknown: it may read and write any memory".to_owned());
        }
        let verdict = |reason: &Option<String>| {
            reason
                .as_ref()
                .map_or("yes".to_owned(), |why| format!("no: {why}"))
        };
        lines.push(format!("  rewritable   {}", verdict(&self.not_rewritable)));
        lines.push(format!("  runs on CPU  {}\n", verdict(&self.not_on_cpu)));
        lines.join("\n")
    }

    fn to_json(&self) -> Value {
        let parameter = |(index, parameter): (usize, cuweft_ptx::Parameter)| {
            json!({
                "name": parameter.name.as_str(),
                "type": type_of(&self.kernel.params[index]),
                "offset": parameter.offset,
                "size": parameter.size,
                "reads": self.usage(index).map(|usage| usage.reads),
                "writes": self.usage(index).map(|usage| usage.writes),
            })
        };
        let reasons = [
            ("not rewritable", &self.not_rewritable),
            ("not on the CPU", &self.not_on_cpu),
        ];
        let reasons: Vec<_> = reasons
            .iter()
            .filter_map(|(what, why)| Some(format!("{what}: {}", why.as_ref()?)))
            .collect();
        json!({
            "kernel": self.kernel.name.as_str(),
            "parameters": self.kernel.parameters().into_iter().enumerate().map(parameter).collect::<Value>(),
            "rewritable": self.not_rewritable.is_none(),
            "runs_on_cpu": self.not_on_cpu.is_none(),
            "reason": (!reasons.is_empty()).then(|| reasons.join("; ")),
        })
    }
}
