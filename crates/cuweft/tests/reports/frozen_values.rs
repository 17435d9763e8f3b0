//! A value that should change between replays is frozen, or changes too early.

use std::mem::offset_of;

use cuweft::{Arg, Ops, Result, View, ViewParam};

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
            let (mut state, (graph, path)) = ([f.ints(&[0])?, f.ints(&[0])?], f.graph());
            let sides: [ViewParam<i32>; 2] = [
                graph.view_param("current", &state[0]),
                graph.view_param("next", &state[1]),
            ];
            (0..steps)
                .try_for_each(|done| step(f, &path, &sides[1 - done % 2], &sides[done % 2]))?;
            let mut exec = f.exec(&graph)?;
            for _ in 0..12 / steps {
                exec.edit()
                    .set(&sides[0], &state[0])?
                    .set(&sides[1], &state[1])?
                    .apply()?;
                exec.launch(&f.stream)?;
                state.rotate_left(steps % 2);
            }
            assert_eq!(state[0].read()?, [12], "{steps} steps a replay");
        }
        Ok(())
    })
}

#[test]
fn state_is_carried_between_an_odd_number_of_loop_passes() -> Result<()> {
    check(|f| {
        let (current, left, (graph, path)) = (f.ints(&[0])?, f.ints(&[3])?, f.graph());
        path.while_nonzero(&left, |body| {
            let next = body.alloc::<i32>(1)?;
            step(f, body, &next, &current)?;
            body.copy(&current, &next)?;
            f.add(body, &left, -1)
        })?;
        f.run(&graph)?;
        assert_eq!(current.read()?, [3]);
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
