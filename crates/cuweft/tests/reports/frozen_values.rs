//! A value that should change between replays is frozen, or changes too early.

use std::mem::offset_of;

use cuweft::{Arg, Graph, NodeParams, Ops, Result, Shape, Test, View};

use crate::fixture::{Fixture, check, refused};
use crate::repeats;

#[test]
fn a_decode_position_moves_a_view_and_is_bounds_checked() -> Result<()> {
    check(|f| {
        let (table, out, (graph, path)) = (f.ints(&[10, 20, 30, 40])?, f.ints(&[0])?, f.graph());
        let position = graph.param("position", 0u32);
        path.push(f.single("offset", (&out, table.window(&position, 1)?, 0))?)?;
        let mut exec = f.exec(&graph)?;
        for (at, expected) in (0..).zip([10, 20, 30, 40]) {
            exec.set(&position, at)?;
            exec.launch(&f.stream)?;
            assert_eq!(out.read()?, [expected]);
        }
        assert!(exec.set(&position, 4).is_err());
        assert_eq!(graph.statistics().instantiations, 1);
        Ok(())
    })
}

#[test]
fn each_queued_step_of_fifty_nodes_has_its_own_learning_rate() -> Result<()> {
    #[derive(Clone, Copy, bytemuck::NoUninit)]
    #[repr(C)]
    struct Descent {
        weight: u64,
        rate: f32,
        gradient: f32,
    }
    check(|f| {
        let (weights, (graph, path)) = (f.device.buffer_from(&[10.0f32; 50])?, f.graph());
        let rate = graph.param("rate", 0.0f32);
        for index in 0..weights.len() {
            let step = Arg::from(Descent {
                weight: 0,
                rate: 0.0,
                gradient: 1.0,
            })
            .with_field(offset_of!(Descent, weight), weights.window(index, 1)?)?
            .with_field(offset_of!(Descent, rate), &rate)?;
            path.push(f.single("descend", (step,))?)?;
        }
        let mut exec = f.exec(&graph)?;
        f.delay(&f.stream)?;
        for value in [1.0, 0.5, 0.25] {
            exec.set(&rate, value)?;
            exec.launch(&f.stream)?;
        }
        assert_eq!(weights.read()?, [8.25; 50]);
        Ok(())
    })
}

fn step(f: &Fixture, on: &impl Ops, next: &View<i32>, current: &View<i32>) -> Result<()> {
    on.push(f.single("offset", (next, current, 1))?).map(drop)
}

#[test]
fn ping_pong_buffers_swap_between_replays_of_any_number_of_steps() -> Result<()> {
    check(|f| {
        for steps in 1..=3 {
            let (graph, path) = f.graph();
            let current = graph.view_param("current", &f.ints(&[0])?.view());
            let next = graph.view_param("next", &f.ints(&[0])?.view());
            let sides = [&current, &next];
            (0..steps).try_for_each(|done| step(f, &path, sides[1 - done % 2], sides[done % 2]))?;
            let mut exec = f.exec(&graph)?;
            f.delay(&f.stream)?;
            for _ in 0..12 / steps {
                exec.launch(&f.stream)?;
                if steps % 2 == 1 {
                    exec.swap(&current, &next)?;
                }
            }
            assert_eq!(exec.view(&current)?.read()?, [12], "{steps} steps a replay");
            assert_eq!(graph.statistics().instantiations, 1);
        }
        Ok(())
    })
}

#[test]
fn a_swap_follows_the_earlier_changes_of_its_edit_and_needs_equal_lengths() -> Result<()> {
    check(|f| {
        let ([a, b, c], (graph, path)) = ([1, 2, 3].map(|x| f.ints(&[x]).unwrap()), f.graph());
        let (to, from) = (graph.view_param("to", &a), graph.view_param("from", &b));
        let long = graph.view_param("long", &f.ints(&[0; 2])?.view());
        step(f, &path, &to, &from)?;
        let mut exec = f.exec(&graph)?;
        exec.edit().set(&to, &c)?.swap(&to, &from)?.apply()?;
        refused(exec.swap(&to, &long), &["has 2 elements", "must have 1"]);
        refused(exec.view(&Graph::new().view_param("other", &a)), &["other"]);
        exec.launch(&f.stream)?;
        assert_eq!([a.read()?, b.read()?, c.read()?], [[1], [4], [3]]);
        Ok(())
    })
}

#[test]
fn buffers_of_one_block_or_many_swap_between_any_number_of_loop_passes() -> Result<()> {
    check(|f| {
        for n in [256, 4096] {
            let (current, next) = (f.device.buffer::<i32>(n)?, f.device.buffer::<i32>(n)?);
            let (left, (graph, path)) = (f.ints(&[0])?, f.graph());
            path.while_swapping(&left, &current, &next, |body, from, to| {
                let step = f.call("offset", Shape::linear(n, 256), (to, from, 1))?;
                body.push(NodeParams::Kernel(step))?;
                f.add(body, &left, -1)
            })?;
            let mut exec = f.exec(&graph)?;
            for passes in 0..=5 {
                f.stream.fill(&current, 0)?;
                f.stream.fill(&next, -1)?;
                f.stream.fill(&left, passes)?;
                exec.launch(&f.stream)?;
                let state = (current.read()?, next.read()?);
                assert!(
                    state == (vec![passes; n], vec![passes - 1; n]),
                    "{passes} passes over {n}"
                );
            }
        }
        Ok(())
    })
}

#[test]
fn a_swapping_loop_refuses_what_it_cannot_swap() -> Result<()> {
    check(|f| {
        let (x, left, (graph, path)) = (f.ints(&[0; 4])?, f.ints(&[0])?, f.graph());
        let swapping = |test: Test, len| {
            path.while_swapping(test, &x.slice(..2)?, &x.window(2, len)?, |body, _, _| {
                body.empty()
            })
        };
        refused(swapping((&left).into(), 1), &["2 and 1 elements"]);
        refused(swapping((&x).into(), 2), &["within the views"]);
        refused(swapping(Test::NewCondition, 2), &["not a condition"]);
        assert!(graph.is_empty());
        Ok(())
    })
}

#[test]
fn every_node_of_a_swapping_loop_gives_the_callers_line() -> Result<()> {
    check(|f| {
        let (a, b, left, (graph, path)) = (f.ints(&[0])?, f.ints(&[0])?, f.ints(&[0])?, f.graph());
        path.while_swapping(&left, &a, &b, |body, from, to| body.copy(to, from))?;
        let picture = graph.to_dot_with(cuweft::Detail::VERBOSE)?;
        let lines = ["swap.rs:", "frozen_values.rs:"].map(|file| picture.matches(file).count());
        assert_eq!(lines, [0, 9], "{picture}");
        Ok(())
    })
}

#[test]
fn padding_rows_of_a_bucket_stay_out_of_a_smaller_batch() -> Result<()> {
    check(|f| {
        let (bucket, total, (graph, path)) = (f.ints(&[0; 8])?, f.ints(&[-1])?, f.graph());
        let rows = graph.param("rows", 8usize);
        path.push(f.single("sum_span", (&total, bucket.window(0, &rows)?.span()))?)?;
        let mut exec = f.exec(&graph)?;
        for (batch, sum) in [(&[1, 2, 3, 4, 5, 6, 7, 8][..], 36), (&[1; 5], 5), (&[], 0)] {
            bucket.slice(..batch.len())?.write(batch)?;
            exec.set(&rows, batch.len())?;
            exec.launch(&f.stream)?;
            assert_eq!(total.read()?, [sum]);
        }
        refused(exec.set(&rows, 9), &["9", "8"]);
        Ok(())
    })
}

#[test]
fn a_pinned_input_is_rewritten_only_after_the_replay_that_reads_it() -> Result<()> {
    check(|f| {
        let (input, staged, total) = (
            f.device.pinned_buffer::<i32>(1)?,
            f.ints(&[0])?,
            f.ints(&[0])?,
        );
        let (graph, path) = f.graph();
        f.delay(&path)?;
        path.copy(&staged, &input)?;
        path.push(f.single("accumulate", (&total, &staged))?)?;
        let mut exec = f.exec(&graph)?;
        for value in 1..=100 {
            input.write(&[value])?;
            exec.launch(&f.stream)?;
        }
        assert_eq!(total.read()?, [5050]);
        Ok(())
    })
}

#[test]
fn a_graph_that_keeps_changing_in_one_way_soon_stops_being_planned_again() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0; 16])?;
        let recorded = |len: usize| {
            let (graph, path) = f.graph();
            (0..2).try_for_each(|_| f.add(&path, &x.slice(..len)?, 1).map(drop))?;
            Ok::<_, cuweft::Error>(graph)
        };
        let first = recorded(1)?;
        let mut exec = f.exec(&first)?;
        for len in 2..=9 {
            exec.update(&recorded(len)?)?;
            exec.launch(&f.stream)?;
        }
        assert_eq!(x.read()?[..10], [16, 16, 14, 12, 10, 8, 6, 4, 2, 0]);
        assert!(
            first.statistics().instantiations <= 3,
            "{:?}",
            first.statistics()
        );
        Ok(())
    })
}

#[test]
fn a_copy_whose_length_keeps_changing_does_not_keep_instantiating() -> Result<()> {
    check(|f| {
        let (x, to, from, (graph, path)) = (
            f.ints(&[0])?,
            f.ints(&[0; 1024])?,
            f.ints(&[5; 1024])?,
            f.graph(),
        );
        let len = graph.param("len", 0u32);
        (0..100).try_for_each(|_| f.add(&path, &x, 1).map(drop))?;
        path.copy(&to, &from.window(0, &len)?)?;
        let (mut exec, replays) = (f.exec(&graph)?, repeats(f, 1000));
        for replay in 0..replays {
            exec.set(&len, replay.cast_unsigned() % 2 * 1024)?;
            exec.launch(&f.stream)?;
        }
        assert_eq!(
            (x.read()?, to.read()?),
            (vec![100 * replays], vec![5; 1024])
        );
        let statistics = graph.statistics();
        assert!(
            statistics.instantiations <= 2 && statistics.updates == replays as u64,
            "{statistics:?}"
        );
        Ok(())
    })
}
