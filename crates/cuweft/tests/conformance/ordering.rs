//! The host, and streams, wait for the work that conflicts with them and for nothing else.

use cuweft::{Graph, Ops, Result};

use crate::fixture::{check, check_alone, gate, refused};

#[test]
fn a_pinned_input_is_not_overwritten_while_a_launch_reads_it() -> Result<()> {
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
            match value % 2 {
                0 => input.write(&[value])?,
                _ => input.borrow_host_mut()?[0] = value,
            }
            exec.launch(&f.stream)?;
        }
        assert_eq!(total.read()?, [5050]);
        Ok(())
    })
}

#[test]
fn conflicting_work_on_different_streams_runs_in_the_order_submitted() -> Result<()> {
    check(|f| {
        let (x, seen) = (f.ints(&[0])?, f.ints(&[0])?);
        let streams = [f.device.stream()?, f.device.stream()?, f.device.stream()?];
        let (slow, path) = f.graph();
        f.delay(&path)?;
        f.affine(&path, &x, 2, 1)?;
        let (reader, path) = f.graph();
        f.delay(&path)?;
        path.push(f.single("accumulate", (&seen, &x))?)?;
        let (mut slow, mut reader) = (f.exec(&slow)?, f.exec(&reader)?);

        let (mut expected_x, mut expected_seen) = (0, 0);
        for (step, stream) in [0, 1, 2, 0, 0, 1, 1, 2, 1, 0, 2, 2, 0, 1]
            .into_iter()
            .zip(streams.iter().cycle())
        {
            match step {
                0 => (_, expected_x) = (slow.launch(stream)?, expected_x * 2 + 1),
                1 => (_, expected_seen) = (reader.launch(stream)?, expected_seen + expected_x),
                _ => (_, expected_x) = (f.affine(stream, &x, 3, 0)?, expected_x * 3),
            }
        }
        assert_eq!([x.read()?, seen.read()?], [[expected_x], [expected_seen]]);
        Ok(())
    })
}

#[test]
fn readers_do_not_wait_for_each_other() -> Result<()> {
    check_alone(|f| {
        let (weights, a, b) = (f.ints(&[5])?, f.ints(&[0])?, f.ints(&[0])?);
        let (first, second, other) = (Graph::new(), Graph::new(), f.device.stream()?);
        first.push(f.single("offset", (&a, &weights, 1))?)?;
        second.push(f.single("offset", (&b, &weights, 2))?)?;
        let (mut first, mut second) = (f.exec(&first)?, f.exec(&second)?);
        let closed = gate(&f.stream)?;
        first.launch(&f.stream)?;
        second.launch(&other)?;
        assert_eq!([b.read()?, weights.read()?], [[7], [5]]);
        drop(closed);
        assert_eq!(a.read()?, [6]);
        Ok(())
    })
}

#[test]
fn a_buffer_that_a_parameter_has_left_is_free_while_later_launches_run() -> Result<()> {
    check_alone(|f| {
        let (old, new, graph) = (f.ints(&[0])?, f.ints(&[0])?, Graph::new());
        let target = graph.view_param("target", &old);
        f.add(&graph, &target, 1)?;
        let mut exec = f.exec(&graph)?;
        f.delay(&f.stream)?;
        exec.launch(&f.stream)?;
        exec.set(&target, &new)?;
        let closed = gate(&f.stream)?;
        exec.launch(&f.stream)?;
        assert_eq!(old.read()?, [1]);
        drop(closed);
        assert_eq!(new.read()?, [1]);
        Ok(())
    })
}

#[test]
fn work_that_conflicts_with_a_host_borrow_is_refused() -> Result<()> {
    check(|f| {
        let (x, y) = (f.device.pinned_buffer::<i32>(1)?.named("x"), f.ints(&[0])?);
        let graph = Graph::new();
        f.add(&graph, &x, 1)?;
        let mut exec = f.run(&graph)?;

        let reading = x.borrow_host()?;
        refused(exec.launch(&f.stream), &["\"x\"", "borrowed"]);
        refused(x.write(&[0]), &["borrowed"]);
        refused(x.borrow_host_mut(), &["borrowed"]);
        f.stream.copy(&y, &x)?;
        assert_eq!([&*reading, &*x.borrow_host()?, &y.read()?], [[1]; 3]);
        drop(reading);

        let writing = x.borrow_host_mut()?;
        refused(f.stream.copy(&y, &x), &["borrowed"]);
        refused(x.read(), &["borrowed"]);
        drop(writing);
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [2]);
        refused(y.borrow_host(), &["pinned or managed"]);
        Ok(())
    })
}

#[test]
fn a_buffer_reached_only_through_its_address_is_ordered_too() -> Result<()> {
    check_alone(|f| {
        let (x, graph) = (f.ints(&[0])?, Graph::new());
        let table = f.device.buffer_from(&[x.address()?])?;
        f.delay(&graph)?
            .push(f.single("add_through", (&table, 1))?)?;
        let (mut exec, other) = (f.exec(&graph)?, f.device.stream()?);
        for round in 1..=3 {
            exec.launch(&f.stream)?;
            f.affine(&other, &x, 10, 0)?;
            exec.launch(&f.stream)?;
            assert_eq!(x.read()?, [[11, 121, 1221][round - 1]]);
        }
        Ok(())
    })
}

#[test]
fn threads_that_share_a_buffer_lose_no_update() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0])?, Graph::new());
        f.add(&graph, &x, 1)?;
        let work = || {
            let (mut exec, stream) = (f.exec(&graph)?, f.device.stream()?);
            (0..50).try_for_each(|round| {
                exec.launch(&stream)?;
                f.add(&stream, &x, 1)?;
                x.read().map(|x| assert!(x[0] >= 2 * round + 2))
            })
        };
        std::thread::scope(|scope| {
            let threads = [(); 4].map(|()| scope.spawn(work));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("no panic"))
        })?;
        assert_eq!(x.read()?, [400]);
        Ok(())
    })
}
