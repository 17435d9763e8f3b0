//! Owners are dropped in awkward orders; the work still runs, and nothing leaks.

use std::sync::{Arc, Mutex};

use cuweft::{Buffer, Error, Exec, Graph, HostCall, NodeParams, Ops, Result};

use crate::fixture::{Counter, Fixture, check, check_alone, gate, refused};

/// Takes over freed memory, so that a dangling use shows.
fn canaries(f: &Fixture) -> Result<Vec<Buffer<i32>>> {
    (0..8).map(|_| f.ints(&[77; 4])).collect()
}

#[test]
fn an_executable_keeps_its_buffers_and_module_through_embedding_and_update() -> Result<()> {
    check(|f| {
        let y = f.ints(&[0; 4])?;
        let build = |values: &[i32]| {
            let own = Fixture::on(&f.device, f.level)?;
            let (child, parent) = (Graph::new(), Graph::new());
            child.push(own.block("offset", 4, (&y, &own.ints(values)?, 1))?)?;
            parent.embed(&child).map(|_| parent)
        };
        let mut exec = f.exec(&build(&[1, 2, 3, 4])?)?;
        let mut birds = canaries(f)?;
        f.launch(&mut exec)?;
        assert_eq!(y.read()?, [2, 3, 4, 5]);
        exec.update(&build(&[5, 6, 7, 8])?)?;
        birds.extend(canaries(f)?);
        std::mem::forget(exec.launch(&f.stream)?);
        assert_eq!(y.read()?, [6, 7, 8, 9]);
        birds
            .iter()
            .try_for_each(|bird| bird.read().map(|bird| assert_eq!(bird, [77; 4])))
    })
}

#[test]
fn launches_in_flight_keep_what_an_update_or_a_drop_lets_go() -> Result<()> {
    check_alone(|f| {
        let (total, graph) = (f.ints(&[0; 4])?, Graph::new());
        let node = graph.push(f.block("accumulate", 4, (&total, &f.ints(&[1; 4])?))?)?;
        let mut exec = f.exec(&graph)?;
        node.set_params(f.block("add", 4, (&total, 0))?)?;
        let (next, eager) = (
            f.block("accumulate", 4, (&total, &f.ints(&[10; 4])?))?,
            f.ints(&[100; 4])?,
        );

        let closed = gate(&f.stream)?;
        exec.launch(&f.stream)?;
        exec.set_node(&node, next)?;
        exec.launch(&f.stream)?;
        f.stream.push(f.block("accumulate", 4, (&total, &eager))?)?;
        drop((exec, graph, node, eager));
        let _birds = canaries(f)?;
        drop(closed);
        assert_eq!(total.read()?, [111; 4]);
        Ok(())
    })
}

#[test]
fn two_executables_and_their_buffer_live_in_one_struct() -> Result<()> {
    struct Model {
        x: Buffer<i32>,
        steps: [Exec; 2],
    }
    check(|f| {
        let (x, add, double) = (f.ints(&[1])?, Graph::new(), Graph::new());
        f.add(&add, &x, 1).and(f.affine(&double, &x, 2, 0))?;
        let mut model = Model {
            steps: [f.exec(&add)?, f.exec(&double)?],
            x,
        };
        let stream = f.stream.clone();
        let work = move || {
            model
                .steps
                .iter_mut()
                .try_for_each(|step| step.launch(&stream).map(drop))
                .and(model.x.read())
        };
        assert_eq!(std::thread::spawn(work).join().expect("no panic")?, [4]);
        Ok(())
    })
}

#[test]
fn a_callback_and_an_attachment_are_dropped_once_after_the_last_launch() -> Result<()> {
    check_alone(|f| {
        let (calls, drops, graph) = (Counter::default(), Counter::default(), Graph::new());
        let (mut count, mut hold) = (calls.raiser(), drops.holder());
        graph.host(move || _ = (count(), hold()))?;
        graph.attach(drops.guard());
        let mut exec = f.exec(&graph)?;
        let closed = gate(&f.stream)?;
        (0..5).try_for_each(|_| exec.launch(&f.stream).map(drop))?;
        drop((exec, graph));
        assert_eq!((calls.get(), drops.get()), (0, 0));
        drop(closed);
        f.stream.synchronize()?;
        assert_eq!((calls.get(), drops.get()), (5, 2));
        Ok(())
    })
}

#[test]
fn a_replaced_callback_is_released() -> Result<()> {
    check(|f| {
        let (drops, graph) = (Counter::default(), Graph::new());
        let node = graph.host(|| {})?;
        let mut exec = f.exec(&graph)?;
        for _ in 0..10 {
            exec.set_node(&node, NodeParams::Host(HostCall::new(drops.holder())))?;
            exec.launch(&f.stream)?;
        }
        f.stream.synchronize()?;
        assert_eq!(drops.get(), 9);
        Ok(())
    })
}

#[test]
fn a_stream_that_is_never_waited_for_still_releases_finished_work() -> Result<()> {
    check(|f| {
        let (drops, event) = (Counter::default(), f.device.event()?);
        for _ in 0..10 {
            f.stream.host(drops.holder())?;
            f.stream.record_event(&event)?;
            event.synchronize()?;
        }
        assert!(drops.get() >= 5, "{} of 10 released", drops.get());
        Ok(())
    })
}

#[test]
fn a_panic_in_a_callback_comes_back_from_the_wait_once() -> Result<()> {
    check(|f| {
        let (calls, graph) = (Counter::default(), Graph::new());
        let counter = calls.clone();
        let fail_on_third = move || {
            counter.raise();
            assert!(counter.get() != 3, "third time unlucky");
        };
        graph.host(fail_on_third)?.label("fragile");
        let mut exec = f.exec(&graph)?;
        let launches = (0..5)
            .map(|_| exec.launch(&f.stream))
            .collect::<Result<Vec<_>>>()?;
        drop(exec);
        let last = launches.into_iter().next_back().expect("five launches");
        refused(
            last.wait(),
            &["fragile", "ownership.rs", "third time unlucky"],
        );
        assert_eq!(calls.get(), 5);
        f.stream.synchronize()?;

        let x = f.device.pinned_buffer::<u8>(1)?;
        f.device
            .stream()?
            .host_with(x.writes(), |_| panic!("on a stream that is gone"))?;
        refused(x.read(), &["on a stream that is gone"]);
        Ok(())
    })
}

#[test]
fn a_callback_cannot_block_and_may_drop_anything() -> Result<()> {
    check(|f| {
        let (x, drops, outcomes) = (
            f.ints(&[0])?,
            Counter::default(),
            Arc::new(Mutex::new(Vec::new())),
        );
        let graph = Graph::new();
        f.add(&graph, &x, 1)?;
        graph.attach(drops.guard());
        let mut owned = Some((x, f.run(&graph)?, f.device.stream()?, f.device.event()?));
        drop(graph);
        let (seen, stream) = (Arc::clone(&outcomes), f.stream.clone());
        f.stream.host(move || {
            let (x, mut exec, other, event) = owned.take().expect("one call");
            let calls = [
                x.read().map(drop),
                stream.synchronize(),
                event.synchronize(),
                exec.launch(&other).map(drop),
                x.device().buffer::<u8>(1).map(drop),
            ];
            seen.lock()
                .expect("no panic")
                .extend(calls.map(|call| matches!(call, Err(Error::InCallback))));
        })?;
        f.stream.synchronize()?;
        assert_eq!(*outcomes.lock().expect("no panic"), [true; 5]);
        // Another thread's wait may have taken the postponed drops, and still be at them.
        while drops.get() == 0 {
            std::thread::yield_now();
        }
        Ok(())
    })
}
