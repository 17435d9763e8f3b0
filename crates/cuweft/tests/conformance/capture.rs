//! Recording a stream's work.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuweft::{CaptureMode, Error, Graph, NodeKind, NodeParams, Ops, Result, Stream};

use crate::fixture::{Counter, check, refused};

const MODES: [CaptureMode; 3] = [
    CaptureMode::Global,
    CaptureMode::ThreadLocal,
    CaptureMode::Relaxed,
];

#[test]
fn a_capture_runs_nothing_until_it_is_launched() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let capture = f.device.begin_capture(CaptureMode::default())?;
        assert_eq!(
            (capture.mode(), capture.is_capturing()),
            (CaptureMode::Relaxed, true)
        );
        f.add(&*capture, &x, 1)?;
        let stream = Stream::clone(&capture);
        let graph = capture.end()?;
        assert!(graph.is_captured() && !stream.is_capturing());
        assert_eq!(x.read()?, [0]);

        let mut exec = f.run(&graph)?;
        assert_eq!(x.read()?, [1]);
        (0..3).try_for_each(|_| f.launch(&mut exec))?;
        assert_eq!(x.read()?, [4]);
        Ok(())
    })
}

#[test]
fn an_unfinished_capture_cannot_begin_again_be_instantiated_or_update() -> Result<()> {
    check(|f| {
        let mut exec = f.exec(&Graph::new())?;
        let capture = f.stream.begin_capture(CaptureMode::default())?;
        refused(
            f.stream.begin_capture(CaptureMode::default()),
            &["already in a capture"],
        );
        refused(f.exec(capture.graph()), &["still being captured"]);
        refused(exec.update(capture.graph()), &["still being captured"]);
        refused(
            Graph::new().embed(capture.graph()),
            &["still being captured"],
        );
        assert!(capture.end()?.is_empty());
        Ok(())
    })
}

#[test]
fn only_a_relaxed_capture_may_end_on_another_thread() -> Result<()> {
    check(|f| {
        for mode in MODES {
            let capture = f.stream.begin_capture(mode)?;
            let ended = std::thread::spawn(|| capture.end())
                .join()
                .expect("no panic");
            assert_eq!(ended.is_ok(), mode == CaptureMode::Relaxed);
            assert!(!f.stream.is_capturing());
        }
        Ok(())
    })
}

#[test]
fn branches_run_side_by_side_and_close_when_joined() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0, 0, 0])?;
        let capture = f.stream.begin_capture(CaptureMode::default())?;
        refused(capture.split(1), &["at least two"]);
        refused(
            Stream::join(std::slice::from_ref(&capture)),
            &["at least two"],
        );
        f.add(&*capture, &x, 1)?;
        let branches = capture.split(3)?;
        assert_eq!(branches[0], *capture);
        assert_eq!(
            branches
                .iter()
                .map(Stream::must_be_joined)
                .collect::<Vec<_>>(),
            [false, true, true]
        );
        for (index, branch) in branches.iter().enumerate() {
            f.affine(branch, &x.window(index, 1)?, index as i32 + 2, 0)?;
        }
        let joined = Stream::join(&[
            branches[2].clone(),
            branches[0].clone(),
            branches[1].clone(),
        ])?;
        assert_eq!(joined, *capture);
        refused(f.add(&branches[1], &x, 1), &["closed"]);
        assert_eq!(f.add(&joined, &x, 10)?.predecessors()?.len(), 3);

        f.run(&capture.end()?)?;
        assert_eq!(x.read()?, [12, 13, 14]);
        Ok(())
    })
}

#[test]
fn a_branch_that_is_not_joined_is_named() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let captured = f
            .stream
            .capture(|stream| Ok(f.add(&stream.split(2)?[1], &x, 1)?.label("stray")));
        refused(captured, &["stray", "not joined"]);
        Ok(())
    })
}

#[test]
fn events_draw_another_stream_in_and_become_edges() -> Result<()> {
    check(|f| {
        let (x, other) = (f.ints(&[0])?, f.device.stream()?);
        let (forked, joined, external) = (f.device.event()?, f.device.event()?, f.device.event()?);
        let graph = f.stream.capture(|stream| {
            f.add(stream, &x, 1)?;
            stream.record_event(&forked)?;
            other.wait_event(&forked)?;
            assert!(other.must_be_joined());
            f.affine(&other, &x, 5, 0)?;
            other.record_event(&joined)?;
            stream.wait_event(&joined)?;
            stream.push(NodeParams::RecordEvent(external.clone()))
        })?;
        let kinds = graph
            .nodes()?
            .iter()
            .map(|node| node.kind())
            .collect::<Result<Vec<_>>>()?;
        assert_eq!(
            kinds,
            [NodeKind::Kernel, NodeKind::Kernel, NodeKind::RecordEvent]
        );
        f.run(&graph)?;
        f.add(&other, &x, 2)?;
        assert_eq!(x.read()?, [7]);
        Ok(())
    })
}

#[test]
fn conditionals_callbacks_and_children_can_be_captured() -> Result<()> {
    check(|f| {
        let (x, left, calls) = (f.ints(&[0])?, f.ints(&[3])?, Counter::default());
        let child = f.stream.capture(|stream| f.add(stream, &x, 10_000))?;
        let capture = f.stream.begin_capture(CaptureMode::default())?;
        let condition = |default| capture.graph().condition(Some(default));
        let add = |amount| {
            let x = &x;
            move |body: &cuweft::Path| body.capture(|stream| f.add(stream, x, amount))
        };
        capture.if_nonzero(&condition(1)?, add(1))?;
        capture.if_else(&condition(0)?, add(-1), add(10))?;
        capture.switch(&condition(1)?, 2, |index, body| {
            add(100 * index as i32)(body)
        })?;
        capture.while_nonzero(&left, |body| add(1000)(body).and(f.add(body, &left, -1)))?;
        capture.host(calls.raiser())?;
        capture.embed(&child)?;
        f.run(&capture.end()?)?;
        assert_eq!((x.read()?, calls.get()), (vec![13_111], 1));
        Ok(())
    })
}

#[test]
fn a_captured_body_takes_explicit_nodes_too() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let graph = f.stream.capture(|stream| {
            stream.if_nonzero(cuweft::Test::NewCondition, |body| {
                body.capture(|inner| f.add(inner, &x, 1))
            })
        })?;
        let body = graph.nodes()?[0].bodies()?.remove(0);
        f.add(&body.nodes()?[0], &x, 1)?;
        assert_eq!(body.len(), 2);
        f.run(&graph)?;
        assert_eq!(x.read()?, [2]);
        Ok(())
    })
}

#[test]
fn a_capture_that_is_dropped_fails_or_panics_leaves_the_stream_usable() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let capture = f.stream.begin_capture(CaptureMode::Global)?;
        f.add(&*capture, &x, 100)?;
        drop(capture);
        let failed = f.stream.capture(|stream| {
            f.add(stream, &x, 100)
                .and(Err::<(), _>(Error::other("mine")))
        });
        refused(failed, &["mine"]);
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            f.stream
                .capture::<()>(|stream| panic!("after {:?}", f.add(stream, &x, 100)))
        }));
        assert!(panicked.is_err());
        f.add(&f.stream, &x, 1)?;
        assert_eq!(x.read()?, [1]);
        Ok(())
    })
}

#[test]
fn a_call_that_a_replay_would_miss_spoils_the_capture() -> Result<()> {
    check(|f| {
        let (x, event) = (f.ints(&[1])?.named("x"), f.device.event()?);
        let mut exec = f.exec(&Graph::new())?;
        let calls: [(&mut dyn FnMut() -> Result<()>, &str); 5] = [
            (&mut || x.read().map(drop), "the host read buffer \"x\""),
            (&mut || x.write(&[9]), "the host wrote buffer \"x\""),
            (&mut || f.stream.synchronize(), "waited for"),
            (&mut || exec.launch(&f.stream).map(drop), "an executable"),
            (&mut || event.synchronize(), "an event"),
        ];
        for (call, cause) in calls {
            let capture = f.stream.begin_capture(CaptureMode::default())?;
            f.add(&*capture, &x, 1)?;
            capture.record_event(&event)?;
            refused(call(), &[cause, "conformance/capture.rs"]);
            refused(f.add(&*capture, &x, 1), &[cause]);
            refused(capture.end(), &[cause]);
        }
        assert_eq!(x.read()?, [1]);
        f.run(&f.stream.capture(|stream| f.add(stream, &x, 1))?)?;
        assert_eq!(x.read()?, [2]);
        Ok(())
    })
}

#[test]
fn allocations_in_a_capture_become_memory_nodes_in_every_mode() -> Result<()> {
    check(|f| {
        for mode in MODES {
            let x = f.ints(&[0; 4])?;
            let capture = f.stream.begin_capture(mode)?;
            let scratch = capture.alloc::<i32>(4)?;
            assert_eq!(scratch.node().kind()?, NodeKind::Alloc);
            capture.copy(&scratch, &x)?;
            (0..3).try_for_each(|_| f.add(&*capture, &scratch, 1).map(drop))?;
            capture.copy(&x, &scratch)?;
            assert_eq!(capture.free(scratch)?.kind()?, NodeKind::Free);
            let mut exec = f.run(&capture.end()?)?;
            assert_eq!(x.read()?, [3; 4]);
            f.launch(&mut exec)?;
            assert_eq!(x.read()?, [6; 4]);
        }
        Ok(())
    })
}

#[test]
fn a_path_goes_on_after_captured_stream_code() -> Result<()> {
    check(|f| {
        let (x, failures) = (f.ints(&[0])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        path.push(f.single("store", (&x, 42))?)?;
        path.capture(|stream| {
            stream
                .push(f.single("expect", (&failures, &x, 42))?)
                .and(f.add(stream, &x, 1))
        })?;
        refused(
            path.capture(|stream| f.add(stream, &x, 100).and(stream.synchronize())),
            &["waited for"],
        );
        f.add(&path, &x, 1)?;
        path.push(f.single("expect", (&failures, &x, 44))?)?;
        assert_eq!((graph.len(), x.read()?), (5, vec![0]));
        f.run(&graph)?;
        assert_eq!([x.read()?, failures.read()?], [[44], [0]]);
        Ok(())
    })
}

#[test]
fn a_path_follows_every_end_of_what_it_captured() -> Result<()> {
    check(|f| {
        let (_graph, path) = f.graph();
        path.capture(|stream| {
            let branches = stream.split(2)?;
            branches
                .iter()
                .try_for_each(|branch| branch.empty().map(drop))?;
            Stream::join(&branches)
        })?;
        assert_eq!(path.frontier().len(), 2);
        Ok(())
    })
}

#[test]
fn capturing_does_not_disturb_other_threads() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        std::thread::scope(|scope| {
            let bystander = scope.spawn(|| {
                let stream = f.device.stream()?;
                (0..50).try_for_each(|_| {
                    let y = f.ints(&[1])?;
                    f.add(&stream, &y, 1)?;
                    y.read().map(|y| assert_eq!(y, [2]))
                })
            });
            for _ in 0..50 {
                let capture = f.stream.begin_capture(CaptureMode::Global)?;
                f.add(&*capture, &x, 1)?;
                f.run(&capture.end()?)?;
            }
            bystander.join().expect("no panic")
        })?;
        assert_eq!(x.read()?, [50]);
        Ok(())
    })
}
