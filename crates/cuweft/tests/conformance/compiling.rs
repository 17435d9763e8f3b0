//! Modules from CUDA C++.

use cuweft::{Ops, Result, Shape};

use crate::fixture::{check, refused};

const SOURCE: &str = r#"
extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);
__constant__ int step = STEP;
extern "C" __global__ void climb(unsigned long long more, int* x) {
  *x += step;
  cudaGraphSetConditional(more, *x < 20);
}"#;

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_compiles_a_kernel_that_drives_a_loop() -> Result<()> {
    check(|f| {
        let module = f.device.compile("climb.cu", SOURCE, &["-DSTEP=7"])?;
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let (climb, more) = (module.kernel("climb")?, graph.condition(Some(1))?);
        // SAFETY: the kernel touches one integer.
        path.while_nonzero(&more, |body| unsafe {
            body.launch(&climb, Shape::new(1, 1), (&more, &x))
        })?;
        let mut exec = f.run(&graph)?;
        assert_eq!(x.read()?, [21]);
        module.variable::<i32>("step")?.write(&[100])?;
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [121]);
        Ok(())
    })
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn toolkit_errors_name_the_line_and_a_target_can_be_chosen() -> Result<()> {
    check(|f| {
        refused(
            f.device.compile("climb.cu", SOURCE, &[]),
            &["climb.cu(3)", "STEP"],
        );
        let source = "#if __CUDA_ARCH__ != 750\n#error wrong target\n#endif\nextern \"C\" __global__ void k() {}";
        f.device
            .compile("target.cu", source, &["-arch=compute_75"])?
            .kernel("k")
            .map(drop)
    })
}
