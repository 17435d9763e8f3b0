//! Modules from cubins and fatbins, which nvcc makes here for the GPU at hand.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use cuweft::{Device, KernelCall, Module, NodeParams, Ops, Result, Shape};

use crate::fixture::{check, refused};

fn assemble(device: &Device, form: &str) -> Vec<u8> {
    let source = env::temp_dir().join(format!("cuweft-{}-{form}.ptx", std::process::id()));
    let image = source.with_extension(form);
    fs::write(&source, include_str!("../../kernels/basic.ptx")).unwrap();
    let nvcc =
        env::var_os("CUDA_HOME").map_or("nvcc".into(), |home| PathBuf::from(home).join("bin/nvcc"));
    let flags = [
        format!("-{form}"),
        format!("-arch=sm_{}", device.info().architecture),
    ];
    assert!(
        Command::new(nvcc)
            .args(flags)
            .arg(&source)
            .arg("-o")
            .arg(&image)
            .status()
            .expect("nvcc")
            .success()
    );
    let bytes = fs::read(&image).unwrap();
    [source, image]
        .iter()
        .try_for_each(fs::remove_file)
        .unwrap();
    bytes
}

fn layout(module: &Module, kernel: &str) -> Result<Vec<(u32, u32)>> {
    Ok((module.kernel(kernel)?.facts().arguments.iter())
        .map(|slot| (slot.offset, slot.bytes))
        .collect())
}

fn runs_with_its_variables(form: &str) -> Result<()> {
    // Read from an odd address, as `include_bytes!` may give it.
    let image = [vec![0], assemble(&Device::best()?, form)].concat();
    check(|f| {
        // SAFETY: nvcc has just written the image.
        let module = unsafe { f.device.load_binary(&image[1..]) }?;
        let (tally_weight, (graph, path)) = (module.kernel("tally_weight")?, f.graph());
        for name in ["saxpy", "sum_span", "descend"] {
            assert_eq!(layout(&module, name)?, layout(&f.module, name)?);
        }
        module
            .variable::<i32>("weights")?
            .write(&[10, 20, 30, 40])?;
        let call = |args| {
            // SAFETY: the kernel reads one of four weights.
            NodeParams::Kernel(unsafe { KernelCall::new(&tally_weight, Shape::new(1, 1), args) })
        };
        path.push(call(vec![1u32.into()]))?;
        path.push(call(vec![3u32.into()]))?;
        refused(
            path.push(call(vec![1u64.into()])),
            &["tally_weight", "argument 1"],
        );
        refused(module.kernel("absent"), &["no kernel named \"absent\""]);
        f.run(&graph)?;
        assert_eq!(module.variable::<i32>("tally")?.read()?, [60]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_cubin_runs_with_its_variables() -> Result<()> {
    runs_with_its_variables("cubin")
}

#[test]
#[ignore = "needs a GPU"]
fn a_fatbin_runs_with_its_variables() -> Result<()> {
    runs_with_its_variables("fatbin")
}

#[test]
#[ignore = "needs a GPU"]
fn code_that_the_driver_refuses_says_why() -> Result<()> {
    check(|f| {
        // SAFETY: the bytes never reach the driver.
        refused(
            unsafe { f.device.load_binary(b".version 8.0") },
            &["neither a cubin nor a fatbin"],
        );
        let ptx = |version, body| {
            format!(
                ".version {version} // café\n.target sm_75\n.address_size 64\n.entry k() {{\n{body}\n}}"
            )
        };
        f.device.load_ptx(&ptx("7.0", "ret;"))?.kernel("k")?;
        refused(
            f.device.load_ptx(&ptx("7.0", "mov.u32 %undeclared, 1;")),
            &["line 5", "undeclared"],
        );
        refused(
            f.device.load_ptx(&ptx("99.0", "ret;")),
            &["CUDA_ERROR_UNSUPPORTED_PTX_VERSION"],
        );
        Ok(())
    })
}
