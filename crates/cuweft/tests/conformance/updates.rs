//! Changing an executable, node by node and as a whole.

use cuweft::{
    Graph, HostCall, NodeKind, NodeParams, Ops, Reason, Result, Shape, Strided, Updated, View,
};

use crate::fixture::{Counter, Fixture, check, refusal, refused};

fn copy(to: &View<i32>, from: &View<i32>) -> NodeParams {
    NodeParams::Copy {
        to: to.as_bytes(),
        from: from.as_bytes(),
        strided: None,
    }
}

fn increments(f: &Fixture, x: &View<i32>, count: usize) -> Result<Graph> {
    let (graph, path) = f.graph();
    (0..count).try_for_each(|_| f.add(&path, x, 1).map(drop))?;
    Ok(graph)
}

#[test]
fn a_kernel_takes_new_arguments_shape_and_function_and_the_source_stays() -> Result<()> {
    check(|f| {
        let (x, y) = (
            f.device.buffer_from(&[1.0f32; 4])?,
            f.device.buffer_from(&[2.0f32; 4])?,
        );
        let graph = Graph::new();
        let node = graph.push(f.block("saxpy", 4, (&y, 2.0f32, &x, 4u32))?)?;
        let mut exec = f.run(&graph)?;
        assert_eq!(y.read()?, [4.0; 4]);

        assert_eq!(
            exec.set_node(&node, f.block("saxpy", 4, (&y, 3.0f32, &x, 4u32))?)?,
            Updated::InPlace { nodes: 1 }
        );
        f.launch(&mut exec)?;
        assert_eq!(y.read()?, [7.0; 4]);
        let NodeParams::Kernel(call) = exec.node_params(&node)? else {
            panic!("not a kernel")
        };
        assert_eq!(call.args()[1].as_bytes(), 3.0f32.to_ne_bytes());

        exec.set_node(
            &node,
            NodeParams::Kernel(f.call("negate_floats", Shape::new(2, 1), (&y,))?),
        )?;
        f.launch(&mut exec)?;
        f.run(&graph)?;
        assert_eq!(y.read()?, [-5.0, -5.0, 9.0, 9.0]);
        Ok(())
    })
}

#[test]
fn copies_are_retargeted_in_every_direction() -> Result<()> {
    check(|f| {
        let make = |pinned: bool, value| {
            let buffer = if pinned {
                f.device.pinned_buffer(3)
            } else {
                f.device.buffer(3)
            }?;
            buffer.write(&[value; 3]).map(|()| buffer)
        };
        for (to_pinned, from_pinned) in [(false, false), (false, true), (true, false)] {
            let graph = Graph::new();
            let (old_to, to, from) = (
                make(to_pinned, 0)?,
                make(to_pinned, 0)?,
                make(from_pinned, 2)?,
            );
            let node = graph.copy(&old_to, &*make(from_pinned, 1)?)?;
            let mut exec = f.exec(&graph)?;
            refused(
                exec.set_node(&node, copy(&to.slice(..1)?, &from)),
                &["needs 12 bytes", "has 4"],
            );
            let updated = exec.set_node(&node, copy(&to, &from.slice(1..)?))?;
            assert!(
                f.level != cuweft::Level::None || updated == Updated::InPlace { nodes: 1 },
                "{updated:?}"
            );
            f.launch(&mut exec)?;
            assert_eq!([old_to.read()?, to.read()?], [[0; 3], [2, 2, 0]]);
        }
        Ok(())
    })
}

#[test]
fn a_fill_is_retargeted_after_its_graph_is_dropped() -> Result<()> {
    check(|f| {
        let (words, other) = (f.device.buffer::<u32>(1024)?, f.device.buffer::<u32>(4)?);
        let graph = Graph::new();
        let node = graph.fill(&words.as_bytes(), 0x01)?;
        let mut exec = f.exec(&graph)?;
        drop(graph);
        f.launch(&mut exec)?;
        assert_eq!(words.read()?, [0x0101_0101; 1024]);

        let fill = |to: View<u8>| NodeParams::Fill {
            to,
            element: 0x0fu8.into(),
            rows: None,
        };
        refused(
            exec.set_node(&Graph::new().empty()?, fill(words.as_bytes())),
            &["not in this executable"],
        );
        exec.set_node(&node, fill(words.as_bytes()))?;
        f.launch(&mut exec)?;
        assert_eq!(words.read()?, [0x0f0f_0f0f; 1024]);
        exec.set_node(&node, fill(other.as_bytes().slice(..5)?))?;
        f.launch(&mut exec)?;
        assert_eq!(other.read()?, [0x0f0f_0f0f, 0x0f, 0, 0]);
        Ok(())
    })
}

#[test]
fn events_and_callbacks_are_swapped_in_place() -> Result<()> {
    check(|f| {
        let (x, other) = (f.ints(&[0])?, f.device.stream()?);
        let (old_calls, new_calls) = (Counter::default(), Counter::default());
        let [start, old_end, end, ready] =
            [(); 4].map(|()| f.device.timing_event().expect("an event"));
        let (graph, path) = f.graph();
        let wait = path.wait_event(&f.device.event()?)?;
        let host = path.host(old_calls.raiser())?;
        let record = path.record_event(&old_end)?;
        f.add(&path, &x, 1)?;
        let mut exec = f.exec(&graph)?;
        let edit = (exec
            .edit()
            .set_node(&wait, NodeParams::WaitEvent(ready.clone()))?)
        .set_node(&host, NodeParams::Host(HostCall::new(new_calls.raiser())))?
        .set_node(&record, NodeParams::RecordEvent(end.clone()))?;
        assert_eq!(edit.apply_in_place()?, Updated::InPlace { nodes: 3 });

        other.record_event(&start)?;
        f.delay(&other)?;
        other.record_event(&ready)?;
        f.launch(&mut exec)?;
        assert!(ready.has_happened()?);
        assert_eq!((old_calls.get(), new_calls.get()), (0, 1));
        assert!(end.since(&start)? >= ready.since(&start)? && old_end.since(&start).is_err());
        Ok(())
    })
}

#[test]
fn a_child_takes_a_graph_of_the_same_structure() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0, 0])?;
        let graph = Graph::new();
        let node = graph.embed(&increments(f, &x.slice(..1)?, 2)?)?;
        let mut exec = f.run(&graph)?;
        exec.set_node(&node, NodeParams::Child(increments(f, &x.slice(1..)?, 2)?))?;
        let longer = exec.set_node(&node, NodeParams::Child(increments(f, &x, 3)?));
        assert_eq!(refusal(longer).reason, Reason::TopologyChanged);
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [2, 2]);
        Ok(())
    })
}

#[test]
fn a_twin_graph_is_applied_in_place_and_both_address_the_executable() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0, 0])?;
        let (graph, twin) = (
            increments(f, &x.slice(..1)?, 2)?,
            increments(f, &x.slice(1..)?, 2)?,
        );
        let mut exec = f.run(&graph)?;
        assert_eq!(x.read()?, [2, 0]);
        assert_eq!(exec.update_in_place(&twin)?, Updated::InPlace { nodes: 2 });
        assert_eq!(exec.update_in_place(&twin)?, Updated::InPlace { nodes: 0 });
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [2, 2]);
        exec.set_enabled(&twin.nodes()?[1], false)?;
        assert!(!exec.is_enabled(&graph.nodes()?[1])?);
        Ok(())
    })
}

#[test]
fn a_twin_with_its_own_temporaries_conditions_and_output_is_applied_in_place() -> Result<()> {
    check(|f| {
        let build = |step| {
            let (graph, path) = f.graph();
            let (left, again) = (path.alloc_filled(1, 3)?, graph.condition(Some(1))?);
            let total = path.alloc_filled(1, 0)?;
            path.while_nonzero(&again, |body| {
                f.add(body, &total, step)?;
                body.push(f.single("count_down", (&again, &left))?)
            })?;
            Ok::<_, cuweft::Error>((graph, total))
        };
        let ((graph, _total), (twin, total)) = (build(1)?, build(5)?);
        let mut exec = f.run(&graph)?;
        let updated = exec.update(&twin)?;
        assert!(
            f.level != cuweft::Level::None || updated == Updated::InPlace { nodes: 1 },
            "{updated:?}"
        );
        f.launch(&mut exec)?;
        assert_eq!(exec.take_output(&total)?.read()?, [15]);
        Ok(())
    })
}

#[test]
fn a_strict_update_gives_the_reason_and_leaves_the_executable_as_it_was() -> Result<()> {
    check(|f| {
        let (x, y, pinned) = (
            f.ints(&[0])?,
            f.ints(&[0])?,
            f.device.pinned_buffer::<i32>(1)?,
        );
        let pair = |second: NodeParams, linked: bool| {
            let graph = Graph::new();
            let first = f.add(&graph, &x, 1)?.label("first");
            graph.add(second, linked.then_some(first))?.label("second");
            Ok::<_, cuweft::Error>(graph)
        };
        let urgent = NodeParams::Kernel(f.call("add", Shape::new(1, 1).priority(-1), (&y, 1))?);
        let side = cuweft::Side {
            origin: [0; 3],
            pitch: 4,
            rows: 1,
        };
        let strided = Some(Strided {
            extent: [4, 1, 1],
            to: side,
            from: side,
        });
        let cases = [
            (
                f.single("add", (&y, 1))?,
                pair(urgent, true)?,
                Reason::AttributesChanged,
            ),
            (
                copy(&y, &x),
                pair(NodeParams::Empty, true)?,
                Reason::NodeKindChanged,
            ),
            (
                copy(&y, &x),
                pair(copy(&pinned, &x), true)?,
                Reason::ParametersChanged,
            ),
            (
                copy(&y, &x),
                pair(
                    NodeParams::Copy {
                        to: y.as_bytes(),
                        from: x.as_bytes(),
                        strided,
                    },
                    true,
                )?,
                Reason::ParametersChanged,
            ),
            (
                copy(&y, &x),
                pair(copy(&y, &pinned), false)?,
                Reason::TopologyChanged,
            ),
        ];
        for (count, (second, newer, reason)) in (1..).zip(cases) {
            let mut exec = f.exec(&pair(second, true)?)?;
            let refusal = refusal(exec.update_in_place(&newer));
            assert_eq!(refusal.reason, reason);
            assert_eq!(
                refusal.node.and_then(|node| node.label).as_deref(),
                Some("second")
            );
            drop(newer);
            f.launch(&mut exec)?;
            assert_eq!(
                [x.read()?, y.read()?, pinned.read()?],
                [[count], [count], [0]]
            );
        }
        Ok(())
    })
}

#[test]
fn a_new_edge_is_reported_with_both_of_its_ends() -> Result<()> {
    check(|f| {
        let graph = Graph::new();
        let (from, to) = (graph.fill(&*f.ints(&[0])?, 1)?, graph.empty()?);
        let mut exec = f.exec(&graph)?;
        graph.add_edges([(&from, &to)])?;
        let refusal = refusal(exec.update_in_place(&graph));
        let kinds = [refusal.node, refusal.from].map(|node| node.map(|node| node.kind));
        assert_eq!(kinds, [Some(NodeKind::Empty), Some(NodeKind::Fill)]);
        Ok(())
    })
}

#[test]
fn reasons_have_the_drivers_numbers() {
    use Reason::*;
    let reasons = [
        Other,
        TopologyChanged,
        NodeKindChanged,
        FunctionChanged,
        ParametersChanged,
        NotSupported,
        UnsupportedFunctionChange,
        AttributesChanged,
    ];
    assert_eq!(
        reasons.map(|reason| reason as u32),
        [1, 2, 3, 4, 5, 6, 7, 8]
    );
}

#[test]
fn another_structure_is_instantiated_behind_the_launches_in_flight() -> Result<()> {
    check(|f| {
        let (x, other) = (f.ints(&[0])?, f.device.stream()?);
        let mut exec = f.exec(&increments(f, &x, 2)?)?;
        let longer = increments(f, &x, 3)?;
        assert_eq!(
            refusal(exec.update_in_place(&longer)).reason,
            Reason::TopologyChanged
        );
        f.affine(&longer.nodes()?[2], &x, 10, 0)?;

        f.delay(&f.stream)?;
        exec.launch(&f.stream)?;
        let Updated::Reinstantiated(why) = exec.update(&longer)? else {
            panic!("updated in place")
        };
        assert_eq!(why.reason, Reason::TopologyChanged);
        exec.launch(&other)?;
        assert_eq!(x.read()?, [50]);
        Ok(())
    })
}

#[test]
fn disabled_nodes_stay_disabled_through_every_kind_of_update() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let build = |amounts: &[i32]| {
            let (graph, path) = f.graph();
            f.add(&path, &x, 1000)?.label("off");
            amounts
                .iter()
                .try_for_each(|&amount| f.add(&path, &x, amount).map(drop))
                .map(|()| graph)
        };
        let graph = build(&[1])?;
        let mut exec = f.exec(&graph)?;
        exec.set_enabled(&graph.nodes()?[0], false)?;
        let (twin, longer) = (build(&[2])?, build(&[1, 2])?);
        f.add(&graph.nodes()?[1], &x, 3)?;
        for (newer, expected) in [(&twin, 2), (&graph, 4), (&longer, 3)] {
            x.write(&[0])?;
            exec.update(newer)?;
            f.launch(&mut exec)?;
            assert_eq!(x.read()?, [expected]);
        }
        Ok(())
    })
}

#[test]
fn an_update_that_breaks_a_rule_leaves_the_executable_as_it_was() -> Result<()> {
    check(|f| {
        let (x, y) = (f.ints(&[0])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        let first = f.add(&path, &x, 1)?;
        let scratch = path.alloc_filled(1, 7)?;
        let last = path.copy(&y, &scratch)?;
        let early = f.single("add", (&scratch, 1))?;
        path.free(scratch)?;
        let mut exec = f.exec(&graph)?;

        let edit = exec
            .edit()
            .set_enabled(&last, false)?
            .set_node(&first, early)?;
        refused(edit.apply(), &["no edges order it after", "alloc node"]);
        graph.add_edges([(&last, &first)])?;
        refused(exec.update(&graph), &["depends on itself"]);
        f.launch(&mut exec)?;
        assert_eq!([x.read()?, y.read()?], [[1], [7]]);
        Ok(())
    })
}
