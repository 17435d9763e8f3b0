//! What the assembler makes of generated code. The CPU never contracts a multiplication and an
//! addition, so only the machine code shows whether fusing has changed the rounding.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use cuweft::{ExecOptions, Ops, Shape};

use crate::fixture::{Fixture, Operands, PTX, assert_planned, device, fusing};
use crate::random_program::Program;

fn run(tool: &str, arguments: &[&str]) -> Result<String> {
    let program = std::env::var_os("CUDA_HOME").map_or(tool.into(), |home| {
        PathBuf::from(home).join("bin").join(tool)
    });
    let output = Command::new(program)
        .args(arguments)
        .output()
        .with_context(|| format!("cannot run {tool}"))?;
    ensure!(
        output.status.success(),
        "{tool}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Assembles PTX for sm_90, and gives the cubin's path to `inspect`.
fn assembled<T>(ptx: &str, options: &[&str], inspect: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let stem = std::env::temp_dir().join(format!(
        "cuweft-{}-{}",
        std::process::id(),
        NEXT.fetch_add(1, Ordering::Relaxed)
    ));
    let [source, cubin] =
        ["ptx", "cubin"].map(|extension| format!("{}.{extension}", stem.display()));
    std::fs::write(&source, ptx)?;
    run(
        "ptxas",
        &[&["-arch=sm_90", &source, "-o", &cubin], options].concat(),
    )?;
    let found = inspect(&cubin);
    [source, cubin].iter().try_for_each(std::fs::remove_file)?;
    found
}

/// How many of each rounding instruction the machine code has.
fn roundings(ptx: &str, options: &[&str], counts: &mut BTreeMap<&str, usize>) -> Result<()> {
    let listing = assembled(ptx, options, |cubin| run("nvdisasm", &["-c", cubin]))?;
    for opcode in ["FMUL", "FADD", "FFMA", "MUFU"] {
        *counts.entry(opcode).or_default() += listing.matches(&format!(" {opcode}")).count();
    }
    Ok(())
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_finds_the_same_roundings_in_a_fused_kernel_as_in_its_members() -> Result<()> {
    let chains: [&[&str]; 6] = [
        &["product", "sum"],
        &["product", "residue", "sum"],
        &["fast_ratio", "sum"],
        &["fast_ratio", "residue"],
        &["one", "fast_ratio"],
        &["axpy", "product", "squash", "product", "sum"],
    ];
    for kernels in chains {
        let f = Fixture::new()?;
        let (x, out) = (f.noise(1000)?, f.noise(1000)?);
        let mut written = BTreeMap::new();
        f.with_temporaries(1000, |[t]| {
            kernels.iter().enumerate().try_for_each(|(index, kernel)| {
                let (from, to) = (
                    if index == 0 { &x } else { &t },
                    if index + 1 == kernels.len() { &out } else { &t },
                );
                f.in_blocks_of(128, kernel, Operands::new(to, from, &f.noise(1000)?))?;
                roundings(PTX, &["--entry", kernel], &mut written)
            })
        })?;
        let exec = f.checked(&fusing())?;
        assert_planned(&exec, 1);
        let mut fused = BTreeMap::new();
        roundings(&exec.generated_ptx()[0], &[], &mut fused)?;
        assert_eq!(fused, written, "{kernels:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_finds_no_contraction_where_a_dead_store_prevented_one() -> Result<()> {
    let f = Fixture::new()?;
    let module = f
        .device
        .load_ptx(include_str!("../kernels/predicated.ptx"))?;
    let (kernel, x) = (module.kernel("stored_product")?, f.noise(128)?);
    f.with_temporaries(128, |[unread]| {
        // SAFETY: both views have an element for each thread.
        unsafe { f.launch(&kernel, Shape::new(1, 128), (&unread, &x)) }?;
        f.map("product", &x, &x, &x).map(drop)
    })?;
    let (exec, mut counts) = (f.checked(&fusing())?, BTreeMap::new());
    assert_planned(&exec, 1);
    roundings(&exec.generated_ptx()[0], &[], &mut counts)?;
    assert_eq!((counts["FMUL"], counts["FADD"], counts["FFMA"]), (2, 1, 0));
    Ok(())
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_assembles_the_code_generated_for_random_graphs() -> Result<()> {
    let device = device()?;
    let module = device.load_ptx(PTX)?;
    let mut kernels = 0;
    for seed in 0..30 {
        let f = Fixture::with_module(&device, &module)?;
        Program::build(&f, seed)?;
        for ptx in f.exec(&ExecOptions::default())?.generated_ptx() {
            assembled(&ptx, &[], |_| Ok(())).with_context(|| format!("with seed {seed}"))?;
            kernels += 1;
        }
    }
    assert!(kernels >= 30);
    Ok(())
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_keeps_the_loads_that_only_warm_the_cache() -> Result<()> {
    let f = Fixture::new()?;
    let (x, y, z) = (f.noise(3000)?, f.noise(3000)?, f.noise(3000)?);
    f.map("gathered", &y, &x, &x)?;
    f.map("gathered", &z, &y, &x)?;
    let mut kept = 0;
    for ptx in f.exec(&fusing())?.generated_ptx() {
        let listing = assembled(&ptx, &[], |cubin| run("nvdisasm", &["-c", cubin]))?;
        let loads = listing.matches("LDG.E.U8").count();
        assert_eq!(loads, ptx.matches("ld.global.u8").count());
        kept += loads;
    }
    assert!(kept > 0);
    Ok(())
}
