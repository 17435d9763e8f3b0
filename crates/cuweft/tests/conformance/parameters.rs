//! Named parameters.

use std::mem::offset_of;

use cuweft::{Arg, Graph, Level, NodeParams, Ops, Result, Shape, Updated};

use crate::fixture::{check, check_alone, refused};

#[test]
fn each_launch_in_flight_uses_the_value_set_when_it_was_submitted() -> Result<()> {
    #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
    #[repr(C)]
    struct Descent {
        weight: u64,
        rate: f32,
        gradient: f32,
    }
    check(|f| {
        let weights = f.device.buffer_from(&[10.0f32; 50])?;
        let (graph, path) = f.graph();
        let rate = graph.param("rate", 0.0f32);
        f.delay(&path)?;
        for index in 0..50 {
            let step = Arg::from(Descent {
                weight: 0,
                rate: 0.0,
                gradient: 1.0,
            })
            .with_field(offset_of!(Descent, rate), &rate)?
            .with_field(offset_of!(Descent, weight), weights.window(index, 1)?)?;
            path.push(f.single("descend", (step,))?)?;
        }
        let mut exec = f.exec(&graph)?;
        for value in [1.0, 0.5, 0.25] {
            assert_eq!(exec.set(&rate, value)?, Updated::InPlace { nodes: 50 });
            exec.launch(&f.stream)?;
        }
        assert_eq!(weights.read()?, [8.25; 50]);
        Ok(())
    })
}

#[test]
fn a_view_offset_moves_without_instantiating_again() -> Result<()> {
    check(|f| {
        let (table, out) = (
            f.ints(&[10, 11, 20, 21, 30, 31])?.named("table"),
            f.ints(&[0, 0])?,
        );
        let graph = Graph::new();
        let row = graph.param("row", 0usize);
        graph
            .copy(&out, &table.window(row.times(2), 2)?)?
            .label("lookup");
        let mut exec = f.exec(&graph)?;
        for (index, expected) in [[10, 11], [20, 21], [30, 31]].into_iter().enumerate() {
            exec.set(&row, index)?;
            f.launch(&mut exec)?;
            assert_eq!(out.read()?, expected);
        }
        refused(exec.set(&row, 3), &["lookup", "from element 6", "table"]);
        refused(exec.set(&row, usize::MAX), &["lookup", "do not fit"]);
        f.launch(&mut exec)?;
        assert_eq!(
            (out.read()?, graph.statistics().instantiations),
            (vec![30, 31], 1)
        );
        Ok(())
    })
}

#[test]
fn one_length_drives_a_span_a_grid_and_an_argument() -> Result<()> {
    check(|f| {
        let (ones, total) = (f.ints(&[1; 100])?, f.ints(&[0])?);
        let (x, y) = (
            f.device.buffer_from(&[1.0f32; 100])?,
            f.device.buffer::<f32>(100)?,
        );
        let graph = Graph::new();
        let n = graph.param_in("n", 100u32, 0..=100)?;
        graph.push(f.single("sum_span", (&total, ones.window(0, &n)?.span()))?)?;
        graph.push(NodeParams::Kernel(f.call(
            "saxpy",
            Shape::linear(&n, 32),
            (&y, 1.0f32, &x, &n),
        )?))?;
        let mut exec = f.exec(&graph)?;
        for len in [100, 33, 0, 64] {
            y.write(&[0.0; 100])?;
            exec.set(&n, len)?;
            f.launch(&mut exec)?;
            assert_eq!(
                (total.read()?[0], y.read()?.iter().sum::<f32>()),
                (len as i32, len as f32)
            );
        }
        refused(exec.set(&n, 101), &["\"n\"", "101", "0..=100"]);
        refused(graph.param_in("m", 5, 0..=4), &["\"m\"", "5"]);
        Ok(())
    })
}

#[test]
fn every_side_of_a_shape_can_follow_a_parameter() -> Result<()> {
    check(|f| {
        let seen = f.device.buffer::<u32>(6)?;
        let graph = Graph::new();
        let side = graph.param("side", 1u32);
        let shape =
            Shape::new((2, &side, side.times(2)), (&side, 1, &side)).shared_bytes(side.times(64));
        graph.push(NodeParams::Kernel(f.call(
            "report_shape",
            shape,
            (&seen,),
        )?))?;
        let mut exec = f.exec(&graph)?;
        exec.set(&side, 3)?;
        refused(exec.set(&side, 33), &["threads in a block", "1089"]);
        f.launch(&mut exec)?;
        assert_eq!(seen.read()?, [2, 3, 6, 3, 1, 3]);
        Ok(())
    })
}

#[test]
fn two_buffers_swap_between_launches() -> Result<()> {
    check(|f| {
        let mut buffers = [f.ints(&[0; 4])?, f.ints(&[0; 4])?];
        let graph = Graph::new();
        let (next, current) = (
            graph.view_param("next", &buffers[0]),
            graph.view_param("current", &buffers[1]),
        );
        graph.push(f.block("offset", 4, (&next, &current, 1))?)?;
        let mut exec = f.exec(&graph)?;
        for _ in 0..11 {
            exec.launch(&f.stream)?;
            buffers.swap(0, 1);
            exec.edit()
                .set(&next, &buffers[0])?
                .set(&current, &buffers[1])?
                .apply()?;
        }
        assert_eq!([buffers[0].read()?, buffers[1].read()?], [[10; 4], [11; 4]]);
        refused(
            exec.set(&next, buffers[0].slice(1..)?),
            &["\"next\"", "3 elements", "4"],
        );
        Ok(())
    })
}

#[test]
fn a_copy_that_is_empty_every_other_launch_instantiates_at_most_twice() -> Result<()> {
    check(|f| {
        let (x, to, from) = (f.ints(&[0])?, f.ints(&[0; 256])?, f.ints(&[7; 256])?);
        let (graph, path) = f.graph();
        let len = graph.param("len", 0u32);
        (0..20).try_for_each(|_| f.add(&path, &x, 1).map(drop))?;
        path.copy(&to, &from.window(0, &len)?)?;
        let mut exec = f.exec(&graph)?;
        for round in 0..50 {
            to.write(&[0; 256])?;
            exec.set(&len, round % 2 * 256)?;
            f.launch(&mut exec)?;
            assert_eq!(to.read()?, [round as i32 % 2 * 7; 256]);
        }
        assert_eq!(x.read()?, [1000]);
        let most = if f.level == Level::None { 2 } else { 3 };
        assert!(
            graph.statistics().instantiations <= most,
            "{:?}",
            graph.statistics()
        );
        Ok(())
    })
}

#[test]
fn parameters_survive_reading_back_embedding_and_updates() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0, 0])?;
        let child = Graph::new();
        let (amount, index) = (child.param("amount", 1), child.param("index", 0u32));
        let node = child.push(f.single("add", (x.window(&index, 1)?, &amount))?)?;
        node.set_params(node.params()?)?;
        let (graph, path) = f.graph();
        path.embed(&child)?;
        let mut exec = f.exec(&graph)?;
        exec.edit().set(&amount, 5)?.set(&index, 1)?.apply()?;

        assert_eq!(exec.update(&graph)?, Updated::InPlace { nodes: 0 });
        path.embed(&child)?;
        exec.update(&graph)?;
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [0, 10]);
        refused(
            exec.set(&Graph::new().param("stranger", 0), 1),
            &["stranger", "neither declares nor uses"],
        );
        Ok(())
    })
}

#[test]
fn a_tested_value_and_a_wide_fill_follow_parameters() -> Result<()> {
    check(|f| {
        let (yes, no, x) = (f.ints(&[1])?, f.ints(&[0])?, f.device.buffer::<f64>(3)?);
        let (graph, path) = f.graph();
        let (flag, level) = (graph.view_param("flag", &no), graph.param("level", 1.5f64));
        path.if_nonzero(&flag, |body| body.fill(&x, &level))?;
        let mut exec = f.run(&graph)?;
        assert_eq!(x.read()?, [0.0; 3]);
        exec.set(&level, -2.25)?;
        exec.set(&flag, &yes)?;
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [-2.25; 3]);
        Ok(())
    })
}

#[test]
fn a_field_must_fit_its_struct_and_not_overlap_another() -> Result<()> {
    let rate = Graph::new().param("rate", 1.0f32);
    refused(
        Arg::from([0u32; 2]).with_field(6, &rate),
        &["offset 6", "past the end"],
    );
    refused(
        Arg::from([0u32; 2])
            .with_field(4, &rate)?
            .with_field(0, 0u64),
        &["overlaps"],
    );
    Ok(())
}

#[test]
fn a_plain_value_stays_set_through_every_other_change() -> Result<()> {
    check_alone(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let (amount, scratch) = (graph.param("amount", 1), path.alloc::<i32>(1)?);
        path.fill(&x, 0)?;
        let follower = path.push(f.single("add", (&x, &amount))?)?;
        let other = f.add(&path, &x, 100)?;
        let mut exec = f.exec(&graph)?;
        type Change<'a> = &'a dyn Fn(&mut cuweft::Exec) -> Result<()>;
        let changes: [(Change<'_>, i32); 6] = [
            (&|_| Ok(()), 100),
            (
                &|exec| exec.set_node(&other, f.single("add", (&x, 200))?).map(drop),
                200,
            ),
            (&|exec| exec.set_enabled(&other, false).map(drop), 0),
            (&|exec| exec.update(&graph).map(drop), 0),
            (&|_| scratch.address().map(drop), 0),
            (
                &|exec| f.add(&path, &x, 300).and(exec.update(&graph)).map(drop),
                300,
            ),
        ];
        for (value, (change, rest)) in (2..).zip(changes) {
            exec.set(&amount, 99)?;
            exec.set(&amount, value)?;
            let NodeParams::Kernel(call) = exec.node_params(&follower)? else {
                panic!("not a kernel")
            };
            assert_eq!(call.args()[1].as_bytes(), i32::to_ne_bytes(value));
            change(&mut exec)?;
            f.launch(&mut exec)?;
            assert_eq!(x.read()?, [value + rest]);
        }
        Ok(())
    })
}
