//! Building, listing and editing a graph node by node.

use std::collections::HashSet;

use cuweft::{Edge, Graph, HostCall, Node, NodeKind, NodeParams, Ops, Result};

use crate::fixture::{Counter, check, refused};

#[test]
fn graphs_nodes_and_conditions_compare_by_identity() -> Result<()> {
    let (graph, other) = (Graph::new(), Graph::new());
    assert!(graph.is_empty());
    assert_ne!(graph.id(), other.id());
    assert_eq!(
        HashSet::from([graph.clone(), graph.clone(), other.clone()]).len(),
        2
    );

    let (node, twin) = (graph.empty()?, other.empty()?);
    assert_eq!(node.id(), twin.id());
    assert_eq!(
        HashSet::from([node.clone(), graph.nodes()?[0].clone(), twin]).len(),
        2
    );
    assert_eq!(
        (node.graph()?, node.kind()?, node.is_valid()),
        (graph.clone(), NodeKind::Empty, true)
    );

    let condition = graph.condition(Some(1))?;
    assert_eq!(
        HashSet::from([condition.clone(), condition, graph.condition(Some(1))?]).len(),
        2
    );
    Ok(())
}

#[test]
fn every_kind_is_a_root_on_a_graph_and_a_successor_on_a_node() -> Result<()> {
    fn one_of_each(f: &crate::fixture::Fixture, on: &impl Ops) -> Result<Vec<Node>> {
        let ints = || f.ints(&[0]);
        let (temporary, event) = (on.alloc::<u8>(8)?, f.device.event()?);
        let word = f.device.buffer::<u32>(1)?.as_bytes();
        Ok(vec![
            on.empty()?,
            f.add(on, &*ints()?, 1)?,
            on.copy(&*ints()?, &*ints()?)?,
            on.fill(&*ints()?, 1)?,
            on.host(|| {})?,
            on.embed(&Graph::new())?,
            on.if_nonzero(&ints()?, |_| Ok(()))?,
            on.record_event(&event)?,
            on.wait_event(&f.device.event()?)?,
            on.memory_ops([cuweft::MemoryOp::Write { word, value: 1 }])?,
            temporary.node(),
        ])
    }
    use NodeKind::*;
    let kinds = [
        Empty,
        Kernel,
        Copy,
        Fill,
        Host,
        Child,
        Conditional,
        RecordEvent,
        WaitEvent,
        MemoryOps,
        Alloc,
    ];
    check(|f| {
        let (graph, _) = f.graph();
        let roots = one_of_each(f, &graph)?;
        let successors = one_of_each(f, &roots[0])?;
        for ((root, successor), kind) in roots.iter().zip(&successors).zip(kinds) {
            assert_eq!(
                (root.kind()?, successor.kind()?, root.params()?.kind()),
                (kind, kind, kind)
            );
            assert_eq!(root.predecessors()?, []);
            assert_eq!(successor.predecessors()?, roots[..1]);
        }
        assert_eq!(graph.roots()?.len(), kinds.len());
        f.run(&graph).map(drop)
    })
}

/// ```text
/// a1 - a2 - a3
///             \
///              join - result
///             /
///     b1 - b2
/// ```
#[test]
fn two_arms_join_and_can_be_cut_short() -> Result<()> {
    check(|f| {
        let (a, b, result) = (f.ints(&[0])?, f.ints(&[0])?, f.ints(&[0])?);
        let graph = Graph::new();
        let a2 = f.affine(&f.affine(&graph, &a, 2, 1)?, &a, 3, 2)?;
        let a3 = f.affine(&a2, &a, 5, 3)?;
        let b2 = f.affine(&f.affine(&graph, &b, 2, 7)?, &b, 3, 1)?;
        let join = graph.join([&a3, &b2])?;
        let last = join.push(f.single("combine", (&result, &a, &b))?)?;
        assert_eq!((graph.nodes()?.len(), graph.edges()?.len()), (7, 6));
        f.run(&graph)?;
        assert_eq!(
            [a.read()?, b.read()?, result.read()?],
            [[28], [22], [1_835_030]]
        );

        assert!(a3.remove());
        assert_eq!(a2.successors()?, []);
        graph.add_edges([(&a2, &last)])?;
        a.write(&[0])?;
        b.write(&[0])?;
        f.run(&graph)?;
        assert_eq!([a.read()?, result.read()?], [[5], [327_702]]);
        Ok(())
    })
}

#[test]
fn a_removed_node_is_invalid_unlisted_and_cannot_be_linked() -> Result<()> {
    let graph = Graph::new();
    let kept = graph.empty()?;
    let gone = kept.empty()?;
    assert!(gone.remove());
    assert!(!gone.remove());
    assert!(!gone.is_valid());
    assert_eq!(graph.nodes()?, std::slice::from_ref(&kept));
    assert_eq!(graph.edges()?, []);
    refused(graph.add_edges([(&kept, &gone)]), &["n1", "removed"]);
    refused(gone.empty(), &["removed"]);
    Ok(())
}

#[test]
fn neighbours_can_be_queried_added_removed_and_replaced() -> Result<()> {
    let graph = Graph::new();
    let [a, b, c, d] = [
        graph.empty()?,
        graph.empty()?,
        graph.empty()?,
        graph.empty()?,
    ];
    graph.add_edges([(&a, &d), (&b, &d), (&a, &d)])?;
    assert_eq!(d.predecessors()?, [a.clone(), b.clone()]);
    d.set_predecessors([&b, &c])?;
    assert_eq!(d.predecessors()?, [b.clone(), c.clone()]);
    assert_eq!(a.successors()?, []);
    a.set_successors([&b, &c])?;
    graph.remove_edges([(&b, &d), (&a, &d)])?;
    assert_eq!(
        graph.edges()?,
        [(&a, &b), (&a, &c), (&c, &d)].map(Edge::from)
    );
    a.set_successors(Vec::<Node>::new())?;
    assert_eq!(graph.edges()?, [Edge::from((&c, &d))]);
    Ok(())
}

#[test]
fn a_batch_with_one_bad_edge_changes_nothing() -> Result<()> {
    let (graph, other) = (Graph::named("ours")?, Graph::named("theirs")?);
    let (a, b, stranger) = (
        graph.empty()?,
        graph.empty()?,
        other.empty()?.label("stranger"),
    );
    let c = a.empty()?;
    refused(
        graph.add_edges([(&a, &b), (&b, &b)]),
        &["depends on itself"],
    );
    refused(
        graph.add_edges([(&a, &b), (&a, &stranger)]),
        &["stranger", "ours", "theirs"],
    );
    refused(c.set_predecessors([&b, &c]), &["depends on itself"]);
    assert_eq!(graph.edges()?, [Edge::from((&a, &c))]);
    Ok(())
}

#[test]
fn a_graph_with_graph_buffers_can_lose_nodes() -> Result<()> {
    check(|f| {
        let out = f.ints(&[0])?;
        let (graph, path) = f.graph();
        let scratch = path.alloc_filled(1, 5)?;
        let (before, spoiler) = (scratch.node(), f.add(&path, &scratch, 100)?);
        let after = path.copy(&out, &scratch)?;
        path.free(scratch)?;
        spoiler.remove();
        after.set_predecessors([before])?;
        f.run(&graph)?;
        assert_eq!(out.read()?, [5]);
        Ok(())
    })
}

#[test]
fn an_embedded_copy_is_readable_and_editable_apart_from_its_source() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let child = Graph::new();
        f.add(&child, &x, 1)?;
        let graph = Graph::new();
        let NodeParams::Child(copy) = graph.embed(&child)?.params()? else {
            panic!("not a child")
        };
        f.affine(&copy.nodes()?[0], &x, 10, 0)?;
        f.add(&child.nodes()?[0], &x, 5)?;
        assert_eq!((copy.len(), child.len(), graph.len()), (2, 2, 1));
        f.run(&graph)?;
        assert_eq!(x.read()?, [10]);
        Ok(())
    })
}

#[test]
fn a_moved_child_leaves_its_source_empty() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let (child, inner) = f.graph();
        inner.push(f.single("store", (&x, 42))?)?;
        let output = inner.alloc_from(&[7u8])?;
        let (graph, path) = f.graph();
        path.embed_moved(&child)?;
        assert!(child.is_empty());
        let mut exec = f.run(&graph)?;
        assert_eq!(x.read()?, [42]);
        assert_eq!(exec.take_output(&output)?.read()?, [7]);
        refused(graph.embed_moved(&graph), &["into itself"]);
        Ok(())
    })
}

#[test]
fn a_graph_with_a_loop_and_temporaries_embeds_twice_duplicates_and_instantiates_many_times()
-> Result<()> {
    check(|f| {
        let total = f.ints(&[0])?;
        let (three, path) = f.graph();
        let (left, again) = (path.alloc_filled(1, 3)?, three.condition(Some(1))?);
        path.while_nonzero(&again, |body| {
            f.add(body, &total, 1)?;
            body.push(f.single("count_down", (&again, &left))?)
        })?;
        path.free(left)?;

        let (six, path) = f.graph();
        path.embed(&three)?;
        path.embed(&three)?;
        let mut execs = [
            f.exec(&six)?,
            f.exec(&six)?,
            f.exec(&six.duplicate("copy")?)?,
            f.exec(&three)?,
        ];
        execs.iter_mut().try_for_each(|exec| f.launch(exec))?;
        assert_eq!(total.read()?, [21]);
        Ok(())
    })
}

#[test]
fn children_keep_the_order_of_their_neighbours() -> Result<()> {
    check(|f| {
        let (x, y) = (f.ints(&[0])?, f.ints(&[0])?);
        let child = Graph::new();
        f.affine(&child, &x, 2, 0)?;
        f.affine(&child, &y, 3, 0)?;
        let outer = Graph::new();
        outer.embed(&child)?.embed(&Graph::new())?.embed(&child)?;

        let graph = Graph::new();
        let before = [f.add(&f.delay(&graph)?, &x, 1)?, f.add(&graph, &y, 1)?];
        f.add(&graph.add(NodeParams::Child(outer), before)?, &x, 10)?;
        f.run(&graph)?;
        assert_eq!([x.read()?, y.read()?], [[14], [9]]);
        Ok(())
    })
}

#[test]
fn an_edited_node_affects_only_later_executables() -> Result<()> {
    check(|f| {
        let (x, source) = (f.ints(&[0, 0, 0, 0])?, f.ints(&[30, 31])?);
        let [first, second, third, fourth] =
            [0, 1, 2, 3].map(|index| x.window(index, 1).expect("in bounds"));
        let (old_calls, new_calls) = (Counter::default(), Counter::default());
        let child_with = |value| {
            let child = Graph::new();
            child.fill(&fourth, value).map(|_| child)
        };
        let (graph, path) = f.graph();
        let kernel = path.push(f.single("store", (&first, 10))?)?.label("kept");
        let fill = path.fill(&second, 20)?;
        let copy = path.copy(&third, &source.slice(..1)?)?;
        let child = path.embed(&child_with(40)?)?;
        let host = path.host(old_calls.raiser())?;
        let (old_event, new_event) = (f.device.timing_event()?, f.device.timing_event()?);
        let record = path.record_event(&old_event)?;
        let mut earlier = f.exec(&graph)?;

        let NodeParams::Kernel(call) = kernel.params()? else {
            panic!("not a kernel")
        };
        // SAFETY: the same one element.
        kernel.set_params(NodeParams::Kernel(unsafe { call.with_args((&first, 11)) }))?;
        let NodeParams::Fill { to, rows, .. } = fill.params()? else {
            panic!("not a fill")
        };
        fill.set_params(NodeParams::Fill {
            to,
            rows,
            element: 21.into(),
        })?;
        let from = source.slice(1..)?.as_bytes();
        copy.set_params(NodeParams::Copy {
            to: third.as_bytes(),
            from,
            strided: None,
        })?;
        child.set_params(NodeParams::Child(child_with(41)?))?;
        host.set_params(NodeParams::Host(HostCall::new(new_calls.raiser())))?;
        record.set_params(NodeParams::RecordEvent(new_event.clone()))?;
        refused(
            fill.set_params(NodeParams::Empty),
            &["fill node", "cannot become"],
        );
        assert_eq!(kernel.describe()?.label.as_deref(), Some("kept"));

        f.launch(&mut earlier)?;
        assert_eq!(
            (x.read()?, old_calls.get(), new_calls.get()),
            (vec![10, 20, 30, 40], 1, 0)
        );
        assert!(new_event.since(&old_event).is_err());
        f.run(&graph)?;
        assert_eq!(
            (x.read()?, old_calls.get(), new_calls.get()),
            (vec![11, 21, 31, 41], 1, 1)
        );
        new_event.since(&old_event).map(drop)
    })
}

#[test]
fn a_snapshot_counts_everything_and_lists_the_first_few() -> Result<()> {
    let graph = Graph::new();
    for _ in 0..70 {
        graph.empty()?.empty()?;
    }
    let snapshot = graph.snapshot()?;
    assert_eq!(
        (
            snapshot.node_count,
            snapshot.root_count,
            snapshot.edge_count
        ),
        (140, 70, 70)
    );
    assert_eq!(
        [
            snapshot.nodes.len(),
            snapshot.roots.len(),
            snapshot.edges.len()
        ],
        [64; 3]
    );
    assert_eq!(graph.snapshot_up_to(2)?.edges.len(), 2);
    Ok(())
}

#[test]
fn an_empty_graph_launches() -> Result<()> {
    check(|f| {
        assert_eq!(f.run(&Graph::new())?.nodes_written(), 0);
        Ok(())
    })
}
