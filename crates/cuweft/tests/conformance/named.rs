//! Names, user data, state flags, statistics and the registry.

use std::time::{Duration, SystemTime};

use cuweft::{Graph, Level, NodeKind, NodeParams, Ops, Registry, Result, Shape, Updated};

use crate::fixture::{Counter, check, refused};

#[test]
fn a_graph_has_an_id_a_name_and_a_creation_time() -> Result<()> {
    let before = SystemTime::now();
    let graph = Graph::new();
    assert!((before..=SystemTime::now()).contains(&graph.created()));
    assert_eq!(graph.name(), graph.id().to_string());
    assert_ne!(Graph::named("same")?, Graph::named("same")?);
    refused(Graph::named(" \t"), &["blank"]);
    Ok(())
}

#[test]
fn flags_follow_what_has_been_done() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let (graph, path) = f.graph();
        f.add(&path, &x, 1)?;
        f.add(&path, &x, 2)?;
        assert_eq!(
            [
                graph.is_built(),
                graph.is_captured(),
                graph.is_optimized(),
                graph.is_empty()
            ],
            [false; 4]
        );
        let level = f.exec(&graph)?.options().optimizer.level;
        assert_eq!(
            [graph.is_built(), graph.is_optimized()],
            [true, level >= Level::Balanced]
        );
        Ok(())
    })
}

#[test]
fn nodes_are_added_found_and_removed_by_name() -> Result<()> {
    let graph = Graph::new();
    let first = graph.add_named("first", NodeParams::Empty, &[])?;
    let second = graph.add_named("second", NodeParams::Child(Graph::new()), &[&first])?;
    second.set_user_data(42u8)?;
    refused(
        graph.add_named("first", NodeParams::Empty, &[]),
        &["already", "first"],
    );
    assert_eq!(graph.len(), 2);

    let found = graph.find("second")?.expect("it was added");
    assert_eq!(
        (found.name().as_deref(), found.kind()?),
        (Some("second"), NodeKind::Child)
    );
    assert_eq!(
        (found.predecessors()?, found.bodies()?.len()),
        (vec![first], 1)
    );
    assert_eq!(
        (found.user_data::<u8>().as_deref(), found.user_data::<i8>()),
        (Some(&42), None)
    );
    assert_eq!(graph.find("third")?, None);
    refused(graph.find(""), &["blank"]);
    refused(graph.remove(" "), &["blank"]);
    refused(graph.add_named("", NodeParams::Empty, &[]), &["blank"]);

    let copy = graph.duplicate("copy")?;
    assert!(graph.remove("first")? && !graph.remove("first")?);
    assert_eq!(second.predecessors()?, []);
    graph.add_named("first", NodeParams::Empty, &[])?;
    let copied = copy.find("second")?.expect("it was copied");
    assert_eq!(
        (
            copied.predecessors()?.len(),
            copied.user_data::<u8>().as_deref()
        ),
        (1, Some(&42))
    );
    Ok(())
}

#[test]
fn clearing_releases_user_data() -> Result<()> {
    let (graph, drops) = (Graph::new(), Counter::default());
    let node = graph.add_named("node", NodeParams::Empty, &[])?;
    node.set_user_data(drops.guard())?;
    graph.clear()?;
    assert_eq!(
        (
            drops.get(),
            graph.len(),
            graph.find("node")?,
            node.is_valid()
        ),
        (1, 0, None, false)
    );
    Ok(())
}

#[test]
fn threads_add_find_and_remove_at_once() -> Result<()> {
    let graph = Graph::new();
    let churn = |thread| {
        (0..200).try_for_each(|index| {
            let name = format!("{thread}.{index}");
            let node = graph.add_named(&name, NodeParams::Empty, &[])?;
            assert_eq!(graph.find(&name)?.as_ref(), Some(&node));
            assert!(graph.nodes()?.contains(&node));
            assert!(index % 2 == 0 || graph.remove(&name)?);
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || churn(thread)));
        threads
            .into_iter()
            .try_for_each(|thread| -> Result<()> { thread.join().expect("no panic") })
    })?;
    assert_eq!(graph.len(), 400);
    Ok(())
}

#[test]
fn a_disposed_graph_refuses_everything_and_its_executable_runs_on() -> Result<()> {
    check(|f| {
        let (graph, x, drops) = (Graph::named("gone")?, f.ints(&[0])?, Counter::default());
        let node = f.add(&graph, &x, 1)?;
        node.set_user_data(drops.guard())?;
        let mut exec = f.exec(&graph)?;
        graph.dispose();
        graph.dispose();
        assert_eq!(
            (drops.get(), graph.is_valid(), node.is_valid()),
            (1, false, false)
        );
        refused(graph.empty(), &["gone", "disposed"]);
        refused(graph.find("x"), &["disposed"]);
        refused(graph.remove("x"), &["disposed"]);
        refused(graph.clear(), &["disposed"]);
        f.launch(&mut exec)?;
        assert_eq!(x.read()?, [1]);
        Ok(())
    })
}

#[test]
fn a_list_of_kernel_calls_runs_in_order() -> Result<()> {
    check(|f| {
        let x = f.ints(&[1])?;
        let step =
            |factor: i32, amount: i32| f.call("affine", Shape::new(1, 1), (&x, factor, amount));
        let graph = Graph::from_kernels(
            "steps",
            [
                ("one", step(2, 1)?),
                ("two", step(10, 0)?),
                ("three", step(1, 4)?),
            ],
        )?;
        assert_eq!(
            (graph.edges()?.len(), graph.find("two")?.is_some()),
            (2, true)
        );
        f.run(&graph)?;
        assert_eq!(x.read()?, [34]);
        Ok(())
    })
}

#[test]
fn timed_launches_and_statistics_add_up() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        f.delay(&path)?;
        let mut exec = f.run(&graph)?;
        let times = [exec.launch_timed(&f.stream)?, exec.launch_timed(&f.stream)?];
        assert_eq!(times.map(|timed| timed.launches), [2, 3]);
        assert!(
            times
                .iter()
                .all(|timed| !timed.device.is_zero() && !timed.wall.is_zero())
        );
        exec.update(&graph)?;
        assert!(exec.update_in_place(&Graph::new()).is_err());

        let statistics = graph.statistics();
        let counts = [
            statistics.instantiations,
            statistics.launches,
            statistics.updates,
            statistics.errors,
        ];
        assert_eq!(counts, [1, 3, 1, 1]);
        assert_eq!(statistics.total_time, times[0].device + times[1].device);
        assert_eq!(
            statistics.mean_time(),
            Some(statistics.total_time.div_f64(2.0))
        );
        assert_eq!(statistics.last_time, Some(times[1].device));
        assert!(statistics.last_launch >= Some(graph.created()));
        assert_eq!(
            graph
                .duplicate("copy")?
                .statistics()
                .duplicate_of
                .as_deref(),
            Some(graph.name())
        );
        Ok(())
    })
}

#[test]
fn a_registry_keeps_graphs_and_executables_by_name() -> Result<()> {
    check(|f| {
        let (x, registry) = (f.ints(&[0])?, Registry::new(&f.device, f.options()));
        let node = f.add(&registry.create("step")?, &x, 1)?;
        registry.capture("double", |stream| f.affine(stream, &x, 2, 0))?;
        registry.duplicate("double", "double again")?;
        refused(registry.create("step"), &["already", "step"]);
        for name in ["step", "step", "double", "double again"] {
            registry.launch(name, &f.stream)?;
        }
        assert_eq!(
            (x.read()?, registry.get("step")?.statistics().instantiations),
            (vec![8], 1)
        );

        node.set_params(f.single("add", (&x, 100))?)?;
        assert_eq!(registry.update("step")?, Updated::InPlace { nodes: 1 });
        assert!(registry.get("step")?.to_dot()?.contains("kernel add"));
        assert_eq!(
            [
                registry.evict_idle(Duration::MAX),
                registry.evict_idle(Duration::ZERO)
            ],
            [0, 3]
        );
        registry.launch("step", &f.stream)?;
        assert_eq!(
            (x.read()?, registry.get("step")?.statistics().instantiations),
            (vec![108], 2)
        );

        assert!(registry.remove("step") && !registry.remove("step"));
        refused(registry.launch("step", &f.stream), &["no graph", "step"]);
        Ok(())
    })
}

/// ```text
/// fill - add - add
/// add
/// ```
#[test]
fn a_registry_refuses_to_lend_an_executable_to_the_thread_that_has_it() -> Result<()> {
    check(|f| {
        let registry = Registry::new(&f.device, f.options());
        registry.create("step")?.empty()?;
        registry.with_exec("step", |_| {
            refused(registry.launch("step", &f.stream), &["step", "with_exec"]);
            assert_eq!(registry.evict_idle(Duration::ZERO), 0);
            Ok(())
        })?;
        registry.launch("step", &f.stream)?.wait()
    })
}

#[test]
fn an_analysis_counts_nodes_depth_opportunities_and_memory() -> Result<()> {
    check(|f| {
        let (x, y, graph) = (f.ints(&[0; 8])?, f.ints(&[0; 4])?, Graph::new());
        f.add(&f.add(&graph.fill(&x, 1)?, &x, 1)?, &x, 2)?;
        f.add(&graph, &y, 1)?;
        let analysis = graph.analyze(&f.device, &Default::default())?;
        assert_eq!(
            [
                analysis.nodes,
                analysis.edges,
                analysis.critical_path,
                analysis.parallel_opportunities
            ],
            [4, 2, 3, 1]
        );
        assert_eq!(
            analysis.kinds,
            [(NodeKind::Kernel, 3), (NodeKind::Fill, 1)].into()
        );
        assert_eq!(
            (analysis.fusion_opportunities, analysis.memory_bytes),
            (3, 48)
        );
        Ok(())
    })
}
