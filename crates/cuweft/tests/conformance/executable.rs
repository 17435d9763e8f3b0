//! Launching, uploading, switching and inspecting.

use cuweft::{ExecOptions, Graph, NodeKind, NodeParams, Ops, Result, Rows};

use crate::fixture::{check, check_alone, gate, refused};

#[test]
fn an_upload_runs_nothing_and_launches_repeat() -> Result<()> {
    check(|f| {
        let (graph, x) = (Graph::new(), f.ints(&[0])?);
        f.add(&graph, &x, 1)?;
        let options = ExecOptions {
            upload: Some(f.stream.clone()),
            ..f.options()
        };
        let mut exec = graph.instantiate_with(&f.device, &options)?;
        exec.upload(&f.stream)?;
        f.stream.synchronize()?;
        assert_eq!(x.read()?, [0]);
        (0..200).try_for_each(|_| exec.launch(&f.stream).map(drop))?;
        assert_eq!(x.read()?, [200]);
        Ok(())
    })
}

#[test]
fn options_are_off_by_default_and_read_back_without_the_upload() -> Result<()> {
    check(|f| {
        let graph = Graph::new();
        let plain = graph.instantiate(&f.device)?;
        let flags = |options: &ExecOptions| {
            [
                options.auto_free,
                options.device_launch,
                options.node_priorities,
                options.upload.is_some(),
            ]
        };
        assert_eq!(flags(plain.options()), [false; 4]);

        let options = ExecOptions {
            auto_free: true,
            node_priorities: true,
            upload: Some(f.stream.clone()),
            ..f.options()
        };
        let flagged = graph.instantiate_with(&f.device, &options)?;
        assert_eq!(flags(flagged.options()), [true, false, true, false]);
        assert_ne!(flagged.id(), plain.id());
        let both = ExecOptions {
            device_launch: true,
            ..options
        };
        refused(
            graph.instantiate_with(&f.device, &both),
            &["auto_free", "device_launch"],
        );
        Ok(())
    })
}

#[test]
fn a_disabled_node_acts_as_an_empty_one() -> Result<()> {
    check(|f| {
        let (x, y) = (f.ints(&[0])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        let nodes = [
            path.fill(&x, 5)?,
            f.affine(&path, &x, 2, 0)?,
            f.add(&path, &x, 1)?,
            path.copy(&y, &x)?,
        ];
        let mut exec = f.exec(&graph)?;
        let cases = [
            (None, [11, 11]),
            (Some(0), [3, 3]),
            (Some(1), [6, 6]),
            (Some(2), [10, 10]),
            (Some(3), [11, -1]),
            (None, [11, 11]),
        ];
        for (disabled, expected) in cases {
            x.write(&[1])?;
            y.write(&[-1])?;
            let node = disabled.map(|index: usize| &nodes[index]);
            for node in node.iter().chain(&node) {
                exec.set_enabled(node, false)?;
            }
            for other in &nodes {
                assert_eq!(exec.is_enabled(other)?, Some(other) != node);
            }
            f.launch(&mut exec)?;
            assert_eq!([x.read()?[0], y.read()?[0]], expected);
            for node in node.iter().chain(&node) {
                exec.set_enabled(node, true)?;
            }
        }
        Ok(())
    })
}

#[test]
fn nodes_in_bodies_and_children_can_be_switched_and_edited() -> Result<()> {
    check(|f| {
        let (x, left) = (f.ints(&[0])?, f.ints(&[0])?);
        let child = Graph::new();
        f.add(&child, &x, 1000)?;
        let (graph, path) = f.graph();
        path.fill(&left, 3)?;
        let repeat = path.while_nonzero(&left, |body| {
            f.add(body, &x, 1)?;
            f.add(body, &left, -1)
        })?;
        let embedded = path.embed(&child)?;
        let mut exec = f.exec(&graph)?;
        exec.set_node(&repeat.bodies()?[0].nodes()?[0], f.single("add", (&x, 7))?)?;
        exec.set_enabled(&embedded.bodies()?[0].nodes()?[0], false)?;
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [21]);
        refused(
            exec.set_enabled(&repeat, false),
            &["conditional node", "cannot be switched"],
        );
        Ok(())
    })
}

#[test]
fn a_snapshot_is_a_printable_copy_in_the_order_asked_for() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let (fill, kernel) = (path.fill(&x, 1)?.label("clear"), f.add(&path, &x, 1)?);
        let mut exec = f.exec(&graph)?;
        exec.set_enabled(&fill, false)?;
        let snapshot = exec.snapshot([&kernel, &fill])?;
        let expected = (exec.id(), exec.options().clone());
        drop((exec, graph, path, fill, kernel));

        let states: Vec<_> = snapshot
            .nodes
            .iter()
            .map(|node| (node.node.kind, node.enabled))
            .collect();
        assert_eq!(states, [(NodeKind::Kernel, true), (NodeKind::Fill, false)]);
        assert_eq!((snapshot.enabled(), snapshot.disabled()), (1, 1));
        assert_eq!((snapshot.exec, snapshot.options.clone()), expected);
        let text = snapshot.to_string();
        assert!(
            text.contains("2 nodes, 1 enabled, 1 disabled")
                && text.contains("1: fill node n0 \"clear\""),
            "{text}"
        );
        Ok(())
    })
}

#[test]
fn a_launch_can_be_polled_and_waited_for_ahead_of_later_work() -> Result<()> {
    check_alone(|f| {
        let (graph, x) = (Graph::new(), f.ints(&[0])?);
        f.add(&graph, &x, 1)?;
        let mut exec = f.exec(&graph)?;
        let first = exec.launch(&f.stream)?;
        let closed = gate(&f.stream)?;
        let second = exec.launch(&f.stream)?;
        first.wait()?;
        assert!(!second.is_done()? && !f.stream.is_idle()?);
        drop(closed);
        while !second.is_done()? {
            std::thread::yield_now();
        }
        assert_eq!(x.read()?, [2]);
        Ok(())
    })
}

/// delay ─ add ─ (a fill or copy that is off) ─ offset, which reads what the add wrote
#[test]
fn the_order_through_a_node_that_is_off_holds_at_every_size() -> Result<()> {
    const LARGE: usize = 9 << 20;
    check(|f| {
        let (large, pinned, source) = (
            f.device.buffer::<u8>(LARGE)?,
            f.device.pinned_buffer::<u8>(600)?,
            f.device.buffer_from(&[9u8; 4])?,
        );
        let fill = |to: cuweft::View<u8>, rows| NodeParams::Fill {
            to,
            element: 9u8.into(),
            rows,
        };
        let linear = |bytes| large.slice(..bytes).map(|to| fill(to, None));
        let rows = |pitch| {
            fill(
                large.view(),
                Some(Rows {
                    width: 4,
                    height: 2,
                    pitch,
                }),
            )
        };
        let copy = |to| NodeParams::Copy {
            to,
            from: source.view(),
            strided: None,
        };
        let mut cases = vec![
            rows(8),
            rows(1 << 20),
            fill(pinned.slice(..4)?, None),
            copy(large.view()),
            copy(pinned.view()),
        ];
        for bytes in [1, 4, 512, 1024, 64 << 10, (64 << 10) + 1, LARGE] {
            cases.push(linear(bytes)?);
        }
        let written =
            || Ok::<_, cuweft::Error>(large.slice(..1)?.read()? == [9] || pinned.read()?[0] == 9);
        let last = cases.len() - 1;
        // The last two are resized while they are off; the one before them fills a graph buffer.
        let plain = cases.iter().cloned().map(|case| (Some(case), None));
        let resized = [
            (linear(4)?, cases[last].clone()),
            (cases[last].clone(), linear(4)?),
        ];
        for (case, resized) in plain
            .chain([(None, None)])
            .chain(resized.map(|(old, new)| (Some(old), Some(new))))
        {
            let (x, y, (graph, path)) = (f.ints(&[0])?, f.ints(&[0])?, f.graph());
            let temporary = path.alloc::<u8>(4)?;
            f.delay(&path)?;
            f.add(&path, &x, 1)?;
            let node = path.push(case.clone().unwrap_or_else(|| fill(temporary.view(), None)))?;
            path.push(f.single("offset", (&y, &x, 0))?)?;
            path.free(temporary)?;
            let mut exec = f.exec(&graph)?;
            exec.set_enabled(&node, false)?;
            resized
                .map(|params| exec.set_node(&node, params))
                .transpose()?;
            for launches in 1..=4 {
                f.launch(&mut exec)?;
                assert_eq!((y.read()?, written()?), (vec![launches], false), "{case:?}");
            }
            exec.set_enabled(&node, true)?;
            f.launch(&mut exec)?;
            assert_eq!(
                (y.read()?, written()?),
                (vec![5], case.is_some()),
                "{case:?}"
            );
            large.slice(..1)?.write(&[0])?;
            pinned.write(&[0; 600])?;
        }
        Ok(())
    })
}
