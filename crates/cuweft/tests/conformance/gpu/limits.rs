//! The driver takes the extremes of what the rules allow.

use cuweft::{
    EdgeKind, KernelCall, MemoryOp, NodeParams, Ops, Path, Result, Rows, Shape, Side, Strided, View,
};

use crate::fixture::{Fixture, check, check_alone};

#[test]
#[ignore = "needs a GPU"]
fn copies_and_fills_pass_four_gigabytes() -> Result<()> {
    const BYTES: usize = (4 << 30) + 5;
    check_alone(|f| {
        let (from, to) = (f.device.buffer::<u8>(BYTES)?, f.device.buffer::<u8>(BYTES)?);
        let (graph, path) = f.graph();
        path.fill(&from, 7)?;
        path.copy(&to, &from)?;
        f.run(&graph)?;
        assert_eq!(to.slice(BYTES - 2..)?.read()?, [7, 7]);
        f.stream.fill(&from, 8)?;
        f.stream.copy(&to, &from)?;
        assert_eq!(to.slice(BYTES - 2..)?.read()?, [8, 8]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn boxes_have_more_rows_and_slices_than_a_grid() -> Result<()> {
    const MANY: u64 = 70_000;
    fn odd_bytes(
        on: &impl Ops,
        to: &View<u8>,
        from: &View<u8>,
        [rows, slices]: [u64; 2],
    ) -> Result<()> {
        on.fill_rows(
            from,
            9,
            Rows {
                width: 1,
                height: MANY,
                pitch: 2,
            },
        )?;
        let side = |x| Side {
            origin: [x, 0, 0],
            pitch: 2,
            rows,
        };
        on.copy_strided(
            to,
            from,
            Strided {
                extent: [1, rows, slices],
                to: side(1),
                from: side(0),
            },
        )
        .map(drop)
    }
    check(|f| {
        for sides in [[MANY, 1], [1, MANY]] {
            let [from, eager, built] =
                [(); 3].map(|()| f.device.buffer::<u8>(2 * MANY as usize).unwrap());
            let (graph, path) = f.graph();
            odd_bytes(&path, &built, &from, sides)?;
            f.run(&graph)?;
            odd_bytes(&f.stream, &eager, &from, sides)?;
            assert!(
                [built.read()?, eager.read()?]
                    .iter()
                    .all(|bytes| *bytes == [0, 9].repeat(MANY as usize)),
                "{sides:?}"
            );
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn conditionals_nest_as_deep_as_is_allowed() -> Result<()> {
    fn nest(f: &Fixture, path: &Path, x: &View<i32>, depth: usize) -> Result<()> {
        f.add(path, x, 1)?;
        if depth > 0 {
            path.if_nonzero(x, |body| nest(f, body, x, depth - 1))?;
        }
        Ok(())
    }
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        nest(f, &path, &x, 128)?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [129]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_switch_has_thousands_of_bodies() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[4095])?, f.graph());
        path.switch(&x, 4096, |index, body| f.add(body, &x, index as i32))?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [8190]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn large_clusters_and_cooperative_grids_survive_updates_in_a_body_with_programmatic_edges()
-> Result<()> {
    check(|f| {
        let hopper = f
            .device
            .load_ptx(include_str!("../../kernels/hopper.ptx"))?;
        let [first, second, seen, posted] = [(); 4].map(|()| f.device.buffer::<u32>(32).unwrap());
        let (x, (graph, path)) = (f.ints(&[1])?, f.graph());
        let (ranks, rotated) = (
            graph.view_param("ranks", &first),
            graph.view_param("rotated", &first),
        );
        let add = |body: &Path| {
            let early = Shape::new(1, 1)
                .start_on(EdgeKind::Programmatic)
                .priority(i32::MIN);
            // SAFETY: the kernel waits, then touches one integer.
            body.push(NodeParams::Kernel(unsafe {
                KernelCall::new(&hopper.kernel("add_after_wait")?, early, (&x, 1))
            }))
        };
        // SAFETY: each view has an element for every block.
        path.if_nonzero(&x, |body| unsafe {
            body.launch(
                &hopper.kernel("report_cluster_rank")?,
                Shape::new(32, 1).cluster([16, 1, 1]),
                (&ranks,),
            )?;
            add(body)?;
            body.launch(
                &hopper.kernel("rotate_across_grid")?,
                Shape::new(32, 1).cooperative(),
                (&rotated, &posted),
            )?;
            add(body)
        })?;
        let mut exec = f.exec(&graph)?;
        let updated = exec
            .edit()
            .set(&ranks, &second)?
            .set(&rotated, &seen)?
            .apply()?;
        println!("{updated:?}");
        f.launch(&mut exec)?;
        assert_eq!(
            second.read()?,
            (0..32).map(|block| block % 16).collect::<Vec<_>>()
        );
        assert_eq!(
            seen.read()?,
            (1..33).map(|block| block % 32).collect::<Vec<_>>()
        );
        assert_eq!((first.read()?, x.read()?), (vec![0; 32], vec![3]));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_full_batch_of_memory_operations_writes_a_module_variable() -> Result<()> {
    check(|f| {
        let (tally, (graph, path)) = (f.module.variable::<u32>("tally")?, f.graph());
        path.memory_ops((1..=255).map(|value| MemoryOp::Write {
            word: tally.as_bytes(),
            value,
        }))?;
        f.run(&graph)?;
        assert_eq!(tally.read()?, [255]);
        Ok(())
    })
}
