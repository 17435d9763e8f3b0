//! What each pass takes, and the switches that stop it.

use anyhow::Result;
use cuweft::{Arg, Checking, Checks, Device, ExecOptions, Level, Ops, Pass, PlanFor, Shape};

use crate::fixture::{
    Fixture, Operands, PTX, assert_planned, assert_says, count_in_code, fusing, without,
};

/// x → t0 → t1 → t2 → out, by four calls of `step`.
fn chain(n: usize, step: impl Fn(&Fixture, usize, Operands) -> Result<()>) -> Result<Fixture> {
    let f = Fixture::new()?;
    let (x, y, out) = (f.noise(n)?, f.noise(n)?, f.noise(n)?);
    f.with_temporaries(n, |[t0, t1, t2]| {
        let views = [x, t0, t1, t2, out];
        (0..4).try_for_each(|index| {
            step(
                &f,
                index,
                Operands::new(&views[index + 1], &views[index], &y),
            )
        })
    })?;
    Ok(f)
}

fn plain_chain() -> Result<Fixture> {
    chain(1000, |f, index, operands| {
        f.in_blocks_of(128, ["axpy", "squash", "halved", "sine"][index], operands)
            .map(drop)
    })
}

#[track_caller]
fn assert_one_kernel_without_temporaries(f: &Fixture) -> Result<()> {
    let exec = f.checked(&fusing())?;
    assert_planned(&exec, 1);
    assert_eq!(exec.arena_bytes(), 0, "{}", exec.explain());
    Ok(())
}

#[test]
fn a_chain_becomes_one_kernel_named_after_its_members() -> Result<()> {
    let f = plain_chain()?;
    assert_one_kernel_without_temporaries(&f)?;
    let exec = f.exec(&ExecOptions::default())?;
    assert_eq!(
        count_in_code(&exec, ".entry cuweft__axpy__squash__halved__sine"),
        1
    );
    assert_eq!(count_in_code(&exec, "st.global"), 1);
    Ok(())
}

#[test]
fn differing_block_sizes_fuse() -> Result<()> {
    let step = |f: &Fixture, index, operands| {
        f.in_blocks_of([256, 50, 1024, 64][index], "block_size", operands)
            .map(drop)
    };
    assert_one_kernel_without_temporaries(&chain(3000, step)?)
}

#[test]
fn vector_accesses_and_two_dimensional_grids_fuse() -> Result<()> {
    let forms = [
        ("quads", Shape::linear(250, 64)),
        ("tiled", Shape::new((3, 4), (16, 8))),
    ];
    forms.into_iter().try_for_each(|(kernel, shape)| {
        let step = |f: &Fixture, _, operands| {
            Ok(f.call(
                f,
                kernel,
                shape.clone(),
                Operands {
                    k: 40i32.into(),
                    ..operands
                }
                .args(1000),
            )
            .map(drop)?)
        };
        assert_one_kernel_without_temporaries(&chain(1000, step)?)
    })
}

#[test]
fn by_value_structs_fuse() -> Result<()> {
    let step = |f: &Fixture, _, operands: Operands| {
        let fields = Arg::from_bytes(&[0; 24])
            .with_field(0, 1000i32)?
            .with_field(4, operands.a)?;
        let whole = fields
            .with_field(8, operands.x)?
            .with_field(16, operands.out)?;
        Ok(f.call(f, "by_value", Shape::linear(1000, 128), vec![whole])
            .map(drop)?)
    };
    assert_one_kernel_without_temporaries(&chain(1000, step)?)
}

#[test]
fn grid_stride_loops_with_null_layouts_fuse() -> Result<()> {
    let step = |blocks: usize| {
        move |f: &Fixture, _, operands: Operands| {
            let args = vec![
                operands.out.into(),
                operands.x,
                0u64.into(),
                operands.a,
                3000u64.into(),
            ];
            Ok(f.call(f, "framework", Shape::new(blocks, 1024), args)
                .map(drop)?)
        }
    };
    assert_one_kernel_without_temporaries(&chain(3000, step(3))?)?;
    assert_planned(&chain(3000, step(2))?.checked(&fusing())?, 1);
    Ok(())
}

#[test]
fn predicated_tile_kernels_fuse() -> Result<()> {
    let module = Fixture::new()?
        .device
        .load_ptx(include_str!("../kernels/predicated.ptx"))?;
    let kernel = module.kernel("tile_product")?;
    let step = |f: &Fixture, _, operands: Operands| {
        let args = (operands.out, operands.x, operands.y, 2048i32, 0u64, 0u64);
        // SAFETY: each view has 2,048 elements, and the hidden pointers are unused.
        Ok(unsafe { f.launch(&kernel, Shape::new(4, 128), args) }.map(drop)?)
    };
    assert_one_kernel_without_temporaries(&chain(2048, step)?)
}

#[test]
fn a_pointwise_consumer_moves_to_the_block_or_thread_that_made_its_input() -> Result<()> {
    let producers = [
        ("warp_means", Shape::linear(32 * 640, 256)),
        ("tiled", Shape::new((3, 2), (16, 8))),
    ];
    producers.into_iter().try_for_each(|(kernel, shape)| {
        let step = |f: &Fixture, index, operands: Operands| match index {
            0 => Ok(f
                .call(
                    f,
                    kernel,
                    shape.clone(),
                    Operands {
                        k: 40i32.into(),
                        ..operands
                    }
                    .args(640),
                )
                .map(drop)?),
            _ => f.in_blocks_of(256, "axpy", operands).map(drop),
        };
        assert_one_kernel_without_temporaries(&chain(640, step)?)
    })
}

#[test]
fn a_large_kernel_that_nothing_waits_for_joins_the_next_one_to_use_its_input() -> Result<()> {
    const N: usize = 1 << 21;
    let f = Fixture::new()?;
    let (x, p, scale) = (f.noise(N)?, f.noise(N)?, f.noise(2)?);
    f.in_blocks_of(1024, "sum", Operands::new(&x, &x, &p))?;
    f.in_blocks_of(1, "squash", Operands::new(&scale, &scale, &scale))?;
    f.call(
        &f,
        "means",
        Shape::new(1, 32),
        Operands::new(&scale.slice(..1)?, &scale.slice(1..)?, &p).args(1),
    )?;
    f.in_blocks_of(1024, "scaled_by", Operands::new(&p, &p, &scale))?;
    assert_says(&f.checked(&fusing())?, "n0 sum, n3 scaled_by");
    Ok(())
}

#[test]
fn independent_kernels_share_a_launch_and_their_code() -> Result<()> {
    let f = Fixture::new()?;
    for index in 0..24 {
        let n = 600 + 10 * index;
        f.map(
            ["axpy", "mirrored"][index % 2],
            &f.noise(n)?,
            &f.noise(n)?,
            &f.noise(n)?,
        )?;
    }
    let exec = f.checked(&ExecOptions::default())?;
    assert_planned(&exec, 1);
    assert!(count_in_code(&exec, "st.global") <= 4);
    assert_planned(&f.checked(&fusing())?, 24);
    Ok(())
}

#[test]
fn a_one_block_producer_is_repeated_in_each_block_of_its_consumer() -> Result<()> {
    let f = Fixture::new()?;
    let (x, out) = (f.noise(40_000)?, f.noise(40_000)?);
    f.with_temporaries(1, |[mean]| {
        f.call(
            &f,
            "means",
            Shape::new(1, 64),
            Operands::new(&mean, &x, &x).args(200),
        )?;
        f.in_blocks_of(256, "scaled_by", Operands::new(&out, &x, &mean))
            .map(drop)
    })?;
    let exec = f.checked(&ExecOptions::default())?;
    assert_says(&exec, "repeated in every block");
    assert_eq!((exec.nodes_planned(), exec.arena_bytes()), (1, 0));
    Ok(())
}

#[test]
fn a_repeated_pattern_of_stages_becomes_a_loop_in_the_code() -> Result<()> {
    let f = Fixture::new()?;
    let views = [f.noise(1024)?, f.noise(1024)?];
    (0..40).try_for_each(|step| {
        f.map("rotated", &views[step % 2], &views[1 - step % 2], &views[0])
            .map(drop)
    })?;
    let exec = f.checked(&ExecOptions::default())?;
    assert_planned(&exec, 1);
    assert_eq!(count_in_code(&exec, "st.global"), 2);
    Ok(())
}

#[test]
fn small_copies_and_fills_join_their_neighbours() -> Result<()> {
    let f = Fixture::new()?;
    let [request, reply] = [
        f.observe(f.device.pinned_buffer(200)?)?,
        f.observe(f.device.pinned_buffer(200)?)?,
    ];
    f.with_temporaries(200, |[x, y]| {
        f.copy(&x, &request)?;
        f.fill(&y, 2.0)?;
        f.map("product", &x, &x, &y)?;
        Ok(f.copy(&reply, &x).map(drop)?)
    })?;
    assert_one_kernel_without_temporaries(&f)?;
    assert_planned(&f.checked(&without(&[Pass::Copies]))?, 4);
    Ok(())
}

#[test]
fn the_cpu_plans_for_itself_unless_it_is_told_otherwise() -> Result<()> {
    let cpu = Device::cpu(1);
    let f = Fixture::with_module(&cpu, &cpu.load_ptx(PTX)?)?;
    let [x, y, z] = [f.noise(256)?, f.noise(256)?, f.noise(256)?];
    f.copy(&y, &x)?;
    for _ in 0..2 {
        f.in_blocks_of(128, "axpy", Operands::new(&z, &y, &z))?;
    }
    for (checking, plan_for, nodes) in [
        (Checking::Off, PlanFor::Device, 2),
        (Checking::Off, PlanFor::Gpu(90), 1),
        (Checking::GpuPlan, PlanFor::Device, 1),
        (Checking::AsPlanned, PlanFor::Device, 1),
        (Checking::AsPlanned, PlanFor::Cpu, 2),
    ] {
        cpu.set_checks(Checks {
            checking,
            step_limit: None,
        })?;
        let mut options = ExecOptions::default();
        options.optimizer.plan_for = plan_for;
        let exec = f.checked(&options)?;
        assert_eq!(exec.nodes_planned(), nodes, "{checking:?}, {plan_for:?}");
        assert_eq!(exec.explain().contains("is for the CPU"), nodes == 2);
        let analysis = f.graph.analyze(&cpu, &options.optimizer)?;
        assert_eq!(analysis.fusion_opportunities, 3 - nodes, "{checking:?}");
    }
    Ok(())
}

#[test]
fn kernels_overlap_only_from_hopper_on() -> Result<()> {
    let f = chain(1000, |f, _, operands| {
        f.in_blocks_of(128, "rotated", operands).map(drop)
    })?;
    for (architecture, waits) in [
        (90, f.device.info().architecture >= 90),
        (89, false),
        (75, false),
    ] {
        let mut options = fusing();
        options.optimizer.plan_for = PlanFor::Gpu(architecture);
        assert_eq!(
            count_in_code(&f.checked(&options)?, "griddepcontrol.wait") > 0,
            waits
        );
    }
    assert!(
        f.checked(&without(&[Pass::Absorb, Pass::Overlap]))?
            .generated_ptx()
            .is_empty()
    );
    Ok(())
}

#[test]
fn a_kernel_does_not_overlap_a_transfer_that_stays_one() -> Result<()> {
    // As a kernel, it would fill more than half of a GPU.
    const LEN: usize = 200_000;
    for is_fill in [true, false] {
        let f = Fixture::new()?;
        let (x, y, out) = (f.noise(LEN)?, f.noise(LEN)?, f.noise(256)?);
        match is_fill {
            true => f.fill(&x, 2.0)?,
            false => f.copy(&x, &y)?,
        };
        f.map("rotated", &out, &x.slice(LEN - 256..)?, &out)?;
        assert_planned(&f.checked(&ExecOptions::default())?, 2);
    }
    Ok(())
}

#[test]
fn a_huge_grid_of_brief_blocks_gets_fewer() -> Result<()> {
    let f = Fixture::new()?;
    let (x, out) = (f.noise(500_000)?, f.noise(500_000)?);
    f.in_blocks_of(32, "block_size", Operands::new(&out, &x, &x))?;
    let exec = f.checked(&ExecOptions::default())?;
    assert_says(&exec, "a generated kernel of");
    assert!(!exec.explain().contains("15625 ×"));
    assert!(
        f.exec(&without(&[Pass::Coarsen]))?
            .generated_ptx()
            .is_empty()
    );
    Ok(())
}

#[test]
fn the_basic_level_drops_dead_work_and_shares_memory_but_rewrites_no_kernel() -> Result<()> {
    let f = Fixture::new()?;
    let x = f.noise(1024)?;
    for _ in 0..3 {
        f.with_temporaries(1024, |[used, unused]| {
            f.map("rotated", &used, &x, &x)?;
            f.map("axpy", &unused, &used, &x)?;
            f.map("rotated", &x, &used, &used).map(drop)
        })?;
    }
    let mut options = ExecOptions::at(Level::Basic);
    let exec = f.checked(&options)?;
    assert_says(&exec, "axpy: nothing reads what it writes");
    assert_eq!(
        (
            exec.nodes_planned(),
            exec.arena_bytes(),
            exec.generated_ptx().len()
        ),
        (6, 4096, 0)
    );
    options.optimizer.disabled = vec![Pass::Relax, Pass::Arena];
    let exec = f.checked(&options)?;
    assert_eq!((exec.nodes_planned(), exec.arena_bytes()), (9, 6 * 4096));
    Ok(())
}

#[test]
fn temporaries_of_independent_work_keep_to_the_budget() -> Result<()> {
    const N: usize = 1 << 20;
    let f = Fixture::new()?;
    let x = f.device.buffer::<f32>(N)?;
    for _ in 0..40 {
        let mean = f.noise(1)?;
        f.with_temporaries(N, |[t]| {
            f.map("axpy", &t, &x, &x)?;
            Ok(f.call(
                &f,
                "means",
                Shape::new(1, 1024),
                Operands::new(&mean, &t, &t).args(N),
            )
            .map(drop)?)
        })?;
    }
    let exec = f.exec(&ExecOptions::default())?;
    assert!(exec.arena_bytes() <= 64 << 20, "{}", exec.explain());
    Ok(())
}

#[test]
fn options_limit_nodes_fusion_and_benefit() -> Result<()> {
    let f = plain_chain()?;
    let with = |change: fn(&mut cuweft::OptimizerOptions)| {
        let mut options = fusing();
        change(&mut options.optimizer);
        f.checked(&options)
    };
    assert_planned(&with(|options| options.max_fused = Some(2))?, 2);
    assert_planned(&with(|options| options.min_benefit = 0.2)?, 1);
    assert_says(
        &with(|options| options.min_benefit = 0.99)?,
        "not expected to be enough faster",
    );
    assert_says(
        &with(|options| options.disabled.push(Pass::Fuse))?,
        "Fuse is switched off",
    );
    assert_says(
        &with(|options| options.max_nodes = Some(3))?,
        "more nodes than the options allow",
    );
    Ok(())
}

#[test]
fn a_block_that_would_load_in_turn_fetches_its_inputs_together() -> Result<()> {
    let f = Fixture::new()?;
    let (x, y, z) = (f.noise(3001)?, f.noise(3001)?, f.noise(3001)?);
    f.call(
        &f,
        "centred",
        Shape::new(1, 64),
        Operands::new(&y, &x, &x).args(3001),
    )?;
    f.map("gathered", &z, &y, &x)?;
    let loads = |options| anyhow::Ok(count_in_code(&f.checked(&options)?, "ld.global.u8"));
    assert!(loads(ExecOptions::default())? > 0);
    assert_eq!(loads(without(&[Pass::Warm]))?, 0);
    Ok(())
}

#[test]
fn the_cache_is_asked_to_keep_a_temporary_only_where_other_data_would_crowd_it_out() -> Result<()> {
    for (caches, hints) in [(0.5, 0), (1.5, 1)] {
        let f = Fixture::new()?;
        let floats = f.device.info().l2_bytes as usize / 4;
        let lasting = f.device.buffer::<f32>((floats as f64 * caches) as usize)?;
        let (x, n) = (lasting.slice(..floats / 8)?, floats / 8);
        f.with_temporaries(n, |[t]| {
            f.map("product", &t, &x, &x)?;
            f.map("rotated", &x, &t, &t).map(drop)
        })?;
        assert_eq!(count_in_code(&f.exec(&fusing())?, "evict_last"), hints);
    }
    Ok(())
}
