//! Each mistake is an error before anything runs, and names its node and line.

use cuweft::{Graph, NodeParams, Ops, Path, Result, Rows, Shape, Test};

use crate::fixture::{check, refused};

/// The line that calls this, as errors print it.
#[track_caller]
fn here() -> String {
    format!("bad_input.rs:{}:", std::panic::Location::caller().line())
}

#[test]
fn a_wrong_argument_names_the_kernel_and_the_argument() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0])?, Graph::new());
        let (short, wide) = (f.single("add", (&x,))?, f.single("add", (&x, 1u64))?);
        refused(
            graph.push(short),
            &["kernel add takes 2 arguments", "1 were", "bad_input.rs:"],
        );
        refused(
            f.stream.push(wide),
            &["argument 2 of kernel add", "4 bytes", "u64", "has 8"],
        );
        let floats = f.device.buffer::<f32>(1)?;
        refused(
            graph.push(f.single("saxpy", (&floats, 2, &floats, 1))?),
            &["argument 2 of kernel saxpy is a float", "i32"],
        );
        let rate = graph.param("rate", 1.0f32);
        refused(
            graph.push(f.single("add", (&x, &rate))?),
            &["argument 2 of kernel add is an integer", "f32"],
        );
        refused(
            f.module.kernel("floats"),
            &["no kernel named \"floats\"", "has [\"square_floats\""],
        );
        refused(floats.slice(..2), &["(1 f32, made at", "bad_input.rs"]);
        assert!(graph.is_empty());
        Ok(())
    })
}

#[test]
fn bad_ptx_gives_its_line() -> Result<()> {
    check(|f| {
        let head = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry k() {\n";
        refused(
            f.device.load_ptx(&format!("{head}ret\n?;\n}}")),
            &["line 6"],
        );
        let saved_on_windows = format!(
            "\u{feff}// é\r\n{}ret;\r\n}}\r\n\0",
            head.replace('\n', "\r\n")
        );
        f.device.load_ptx(&saved_on_windows)?.kernel("k").map(drop)
    })
}

#[test]
fn impossible_shapes_sizes_and_ranges_are_refused() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0; 4])?.named("x"), Graph::new());
        let launch = |shape| graph.push(NodeParams::Kernel(f.call("add", shape, (&x, 1))?));
        refused(
            launch(Shape::new(1, 1025)),
            &["threads in a block", "1025", "1024"],
        );
        refused(launch(Shape::linear(4, 0)), &["threads in a block is 0"]);
        refused(launch(Shape::new((1, 65_536), 1)), &["grid's y"]);
        refused(launch(Shape::new(-1, 1)), &["grid's x"]);
        refused(
            x.slice(2..5),
            &["3 elements from element 2", "the 4", "\"x\""],
        );
        refused(x.slice(5..), &["from element 5"]);
        refused(
            x.as_bytes().slice(1..5)?.cast::<u32>(),
            &["not a multiple of 4"],
        );
        refused(x.write(&[1]), &["4 elements", "has 1"]);
        refused(
            graph.copy(&x.slice(..1)?, &*f.ints(&[0; 2])?),
            &["needs 8 bytes", "\"x\"", "has 4"],
        );
        refused(graph.copy(&x.slice(1..)?, &x.slice(..3)?), &["overlap"]);
        refused(f.device.buffer::<u64>(usize::MAX), &["limit"]);
        refused(f.device.buffer::<u8>(1 << 47), &["memory"]);
        assert!(graph.is_empty());
        Ok(())
    })
}

#[test]
fn nonsense_nodes_are_refused() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        let (null, ordinary) = (f.ints(&[])?, f.ints(&[0])?);
        refused(
            graph.push(NodeParams::Free(null.as_bytes())),
            &["graph buffer or output"],
        );
        refused(path.free(ordinary), &["graph buffer or output"]);
        let rows = Rows {
            width: 1,
            height: 1,
            pitch: 3,
        };
        refused(
            graph.fill_rows(&*f.device.buffer(1)?, [0u8; 3], rows),
            &["3 bytes", "1, 2 or 4"],
        );
        refused(path.alloc_filled(1, [0u8; 4096]), &["4096", "4000"]);
        refused(
            path.switch(Test::NewCondition, 0, |_, _| Ok(())),
            &["bodies is 0"],
        );
        refused(
            path.if_nonzero(&f.ints(&[])?, |_| Ok(())),
            &["tested value has 0 bytes"],
        );
        let foreign = Graph::new().condition(None)?;
        refused(
            path.if_nonzero(&foreign, |_| Ok(())),
            &["not made by this body"],
        );
        refused(
            path.push(f.single("set_condition", (&foreign, 1u32))?),
            &["not made by this body"],
        );
        let (device_memory, pinned) = (f.ints(&[0])?, f.device.pinned_buffer::<u8>(2)?);
        refused(
            graph.host_with(device_memory.reads(), |_| {}),
            &["pinned or managed"],
        );
        refused(
            graph.host_with((pinned.reads(), pinned.slice(1..)?.writes()), |_| {}),
            &["overlap"],
        );
        assert!(graph.is_empty() && path.frontier().is_empty());
        Ok(())
    })
}

#[test]
fn a_condition_serves_exactly_one_node() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        let condition = graph.condition(None)?;
        path.push(f.single("set_condition", (&condition, 1u32))?)?
            .label("setter");
        refused(f.exec(&graph), &["setter", "no conditional node tests"]);
        path.if_nonzero(&condition, |_| Ok(()))?.label("first");
        let second = path.if_nonzero(&condition, |_| Ok(()))?.label("second");
        refused(f.exec(&graph), &["second", "already tested by", "first"]);
        second.remove();
        f.run(&graph).map(drop)
    })
}

#[test]
fn a_cycle_names_its_nodes_and_can_be_undone() -> Result<()> {
    check(|f| {
        let graph = Graph::new();
        let (egg, line) = (graph.empty()?.label("egg"), here());
        let hen = egg.empty()?.label("chick").empty()?.label("hen");
        graph.add_edges([(&hen, &egg)])?;
        refused(
            f.exec(&graph),
            &["depends on itself", "egg", "chick", "hen", &line],
        );
        graph.remove_edges([(&hen, &egg)])?;
        f.run(&graph).map(drop)
    })
}

#[test]
fn a_graph_buffer_is_used_only_between_its_alloc_and_its_free() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        let scratch = path.alloc::<i32>(1)?.named("scratch");
        let (view, beside) = (scratch.view(), path.fork());
        path.free(scratch)?.label("release");
        let try_node = |node: cuweft::Node, words: &[&str]| {
            refused(f.exec(&graph), words);
            node.remove();
        };
        try_node(
            graph.fill(&view, 1)?.label("root"),
            &["root", "\"scratch\"", "no edges order it"],
        );
        try_node(
            beside.fill(&view, 1)?.label("beside"),
            &["beside", "before", "release", "bad_input.rs:"],
        );
        let nested = path.fork().if_nonzero(Test::NewCondition, |body| {
            Ok(body.fill(&view, 1)?.label("nested"))
        })?;
        try_node(nested, &["nested", "before", "release"]);
        let again = path
            .fork()
            .push(NodeParams::Free(view.as_bytes()))?
            .label("again");
        try_node(again, &["again", "already freed by", "release"]);
        try_node(
            path.fork().push(NodeParams::Alloc(view.as_bytes()))?,
            &["already allocated"],
        );
        f.run(&graph)?;

        let other = Graph::new();
        other.fill(&view, 1)?;
        refused(f.exec(&other), &["\"scratch\"", "no node here allocates"]);
        refused(
            f.stream.fill(&view, 1),
            &["\"scratch\"", "no node here allocates"],
        );
        Ok(())
    })
}

#[test]
fn a_temporary_of_a_body_does_not_escape_it() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        let mut escaped = None;
        path.if_nonzero(Test::NewCondition, |body| {
            body.alloc::<i32>(1).map(|buffer| escaped = Some(buffer))
        })?;
        let escaped = escaped.expect("the body was built");
        refused(f.run(&graph)?.take_output(&escaped), &["not an output"]);
        path.fill(&escaped, 1)?.label("outside");
        refused(f.exec(&graph), &["outside", "outside the body of"]);
        Ok(())
    })
}

#[test]
fn a_body_refuses_what_the_device_cannot_run_there_even_inside_a_child() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        let body = path
            .if_nonzero(Test::NewCondition, |_| Ok(()))?
            .bodies()?
            .remove(0);
        refused(
            body.record_event(&f.device.event()?),
            &[
                "event record node",
                "body of a conditional",
                "bad_input.rs:",
            ],
        );
        refused(
            body.fill(&*f.device.managed_buffer::<u8>(1)?, 0),
            &["neither device nor pinned"],
        );
        let child = Graph::new();
        child.host(|| {})?.label("callback");
        refused(
            body.embed_moved(&child),
            &["callback", "body of a conditional"],
        );
        assert_eq!((body.len(), child.len()), (0, 1));
        f.run(&graph).map(drop)
    })
}

#[test]
fn a_provable_race_names_both_nodes() -> Result<()> {
    check(|f| {
        let (x, y) = (
            f.device.pinned_buffer::<i32>(8)?.named("x"),
            f.ints(&[0; 8])?,
        );
        let racers = [
            f.block("add", 4, (x.slice(3..)?, 1))?,
            NodeParams::Copy {
                to: y.as_bytes(),
                from: x.as_bytes(),
                strided: None,
            },
            NodeParams::Host(cuweft::HostCall::with_views(x.reads(), |_| {})),
        ];
        for racer in racers {
            let graph = Graph::new();
            let writer = graph.fill(&x.slice(..4)?, 1)?.label("writer");
            let racer = graph.push(racer)?.label("racer");
            refused(
                f.exec(&graph),
                &["writer", "racer", "races", "\"x\"", "bad_input.rs"],
            );
            graph.add_edges([(&writer, &racer)])?;
            f.run(&graph)?;
        }
        Ok(())
    })
}

#[test]
fn an_update_cannot_give_two_unordered_closures_one_slice() -> Result<()> {
    check(|f| {
        let (a, b, graph) = (
            f.device.pinned_buffer::<u8>(1)?,
            f.device.pinned_buffer::<u8>(1)?,
            Graph::new(),
        );
        let target = graph.view_param("target", &b);
        graph.host_with(a.writes(), |a| a[0] += 1)?;
        graph.host_with(target.writes(), |b| b[0] += 10)?;
        let mut exec = f.exec(&graph)?;
        refused(exec.set(&target, &a), &["races"]);
        f.launch(&mut exec)?;
        assert_eq!([a.read()?, b.read()?], [[1], [10]]);
        Ok(())
    })
}

#[test]
fn nesting_works_up_to_its_limit_and_is_refused_past_it() -> Result<()> {
    fn nest(path: &Path, depth: usize, innermost: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        match depth {
            0 => innermost(path),
            _ => nest(
                &path.embed(&Graph::new())?.bodies()?[0].path(&path.device()?),
                depth - 1,
                innermost,
            ),
        }
    }
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        nest(&path, 128, &|path| f.add(path, &x, 1).map(drop))?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [1]);
        refused(nest(&path, 129, &|_| Ok(())), &["at most 128 deep"]);
        refused(Graph::new().embed(&graph), &["at most 128 deep"]);
        Ok(())
    })
}
