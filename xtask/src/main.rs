//! Maintenance tasks, run as `cargo xtask TASK`. Each task has a file of its own.

#[cfg(feature = "bindings")]
mod bindings;
mod bundle;
#[cfg(feature = "corpus")]
mod corpus;
mod ptx;
mod tools;

/// Without its feature, the task runs itself again with it.
#[cfg(not(feature = "bindings"))]
mod bindings {
    pub(crate) fn run() -> anyhow::Result<()> {
        crate::tools::rerun_with(&["--features=bindings"])
    }
}

#[cfg(not(feature = "corpus"))]
mod corpus {
    pub(crate) fn run(_: &crate::CorpusOptions) -> anyhow::Result<()> {
        crate::tools::rerun_with(&["--features=corpus", "--release"])
    }
}

use clap::Parser;

/// Maintenance tasks for cuweft.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Regenerate the driver and NVRTC declarations from the CUDA 13.0 headers
    Bindings,
    /// Gather the tests, the solver and the benchmarks for a machine with a GPU and no Rust
    Bundle(bundle::Options),
    /// Try the parser and the CPU back end on PTX from real compilers
    Corpus(CorpusOptions),
    /// Regenerate the PTX that is checked in beside each CUDA C++ file
    Ptx(ptx::Options),
}

#[derive(clap::Args)]
struct CorpusOptions {
    step: CorpusStep,
    /// Where the corpus is kept
    #[arg(long, default_value = "target/corpus")]
    folder: std::path::PathBuf,
    /// Only the files with this in their name
    #[arg(long, default_value = "")]
    only: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CorpusStep {
    /// Compile it with nvcc, and with Triton in the Python that PYTHON names
    Build,
    /// Parse and print each file, and compare the machine code of both texts
    Print,
    /// Find a valid launch of each kernel on the CPU, in checking mode
    Run,
    /// Repeat those launches on the CPU and on a GPU of compute capability 9.0
    Compare,
    /// Merge those launches, and chains of elementwise kernels, and compare with level none
    Optimize,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bindings => bindings::run(),
        Task::Bundle(options) => bundle::run(&options),
        Task::Corpus(options) => corpus::run(&options),
        Task::Ptx(options) => ptx::run(&options),
    }
}
