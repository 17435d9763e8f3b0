//! If, if-else, while and switch.

use cuweft::{ConditionalKind, Graph, NodeParams, Ops, Result, Shape, Test};

use crate::fixture::{Counter, check, refused};

#[test]
fn nothing_runs_under_a_false_condition_or_a_switch_out_of_range() -> Result<()> {
    check(|f| {
        let counter = f.ints(&[0])?;
        let (graph, path) = f.graph();
        path.while_nonzero(&graph.condition(Some(0))?, |body| f.add(body, &counter, 1))?;
        path.if_nonzero(&graph.condition(Some(0))?, |body| f.add(body, &counter, 10))?;
        path.switch(&graph.condition(Some(99))?, 3, |_, body| {
            f.add(body, &counter, 100)
        })?;
        f.run(&graph)?;
        assert_eq!(counter.read()?, [0]);
        Ok(())
    })
}

#[test]
fn a_switch_runs_the_body_that_a_kernel_picks() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let (graph, path) = f.graph();
        let (which, choice) = (graph.param("which", 0u32), graph.condition(None)?);
        path.fill(&x, 42)?;
        path.push(f.single("set_condition", (&choice, &which))?)?;
        path.switch(&choice, 4, |index, body| match index {
            0 => f.affine(body, &x, -1, 0).map(drop),
            1 => f.affine(body, &x, 2, 0).map(drop),
            2 => body.push(f.single("square", (&x,))?).map(drop),
            _ => Ok(()),
        })?;
        let mut exec = f.exec(&graph)?;
        for (index, expected) in (0..).zip([-42, 84, 1764, 42, 42]) {
            exec.set(&which, index)?;
            f.launch(&mut exec)?;
            assert_eq!(x.read()?, [expected]);
        }
        Ok(())
    })
}

#[test]
fn a_device_byte_drives_an_if_else() -> Result<()> {
    check(|f| {
        let (byte, x) = (f.device.buffer::<u8>(1)?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        let odd = graph.condition(None)?;
        path.push(f.single("set_if_odd", (&odd, &byte))?)?;
        path.if_else(&odd, |body| body.fill(&x, 1), |body| body.fill(&x, 2))?;
        let mut exec = f.exec(&graph)?;
        for (value, expected) in [(7, 1), (8, 2), (255, 1)] {
            byte.write(&[value])?;
            f.launch(&mut exec)?;
            assert_eq!(x.read()?, [expected]);
        }
        Ok(())
    })
}

#[test]
fn a_new_condition_starts_true_so_a_countdown_makes_ten_passes_in_every_launch() -> Result<()> {
    check(|f| {
        let (left, passes) = (f.ints(&[0])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        path.fill(&left, 10)?;
        path.while_nonzero(Test::NewCondition, |body| {
            let again = body
                .graph()
                .tested_condition()
                .expect("the loop tests a condition");
            assert_eq!(again.default_value(), Some(1));
            f.add(body, &passes, 1)?;
            body.push(f.single("count_down", (&again, &left))?)
        })?;
        let mut exec = f.run(&graph)?;
        assert_eq!(passes.read()?, [10]);
        f.launch(&mut exec)?;
        assert_eq!(passes.read()?, [20]);
        Ok(())
    })
}

#[test]
fn an_inner_default_applies_on_every_pass_of_the_outer_loop() -> Result<()> {
    check(|f| {
        let (outer_left, total) = (f.ints(&[3])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        path.while_nonzero(&outer_left, |outer| {
            let (left, again) = (outer.alloc_filled(1, 4)?, outer.graph().condition(Some(1))?);
            outer.while_nonzero(&again, |inner| {
                f.add(inner, &total, 1)?;
                inner.push(f.single("count_down", (&again, &left))?)
            })?;
            f.add(outer, &outer_left, -1)
        })?;
        f.run(&graph)?;
        assert_eq!(total.read()?, [12]);
        Ok(())
    })
}

#[test]
fn a_nested_body_can_end_the_loop_around_it() -> Result<()> {
    check(|f| {
        let (patience, passes) = (f.ints(&[5])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        let again = graph.condition(Some(1))?;
        path.while_nonzero(&again, |body| {
            f.add(body, &passes, 1)?;
            f.add(body, &patience, -1)?;
            body.if_else(
                &patience,
                |_| Ok(()),
                |done| done.push(f.single("set_condition", (&again, 0u32))?),
            )
        })?;
        f.run(&graph)?;
        assert_eq!(passes.read()?, [5]);
        Ok(())
    })
}

#[test]
fn values_of_every_width_are_tested_whole() -> Result<()> {
    check(|f| {
        let hits = f.ints(&[0])?;
        let (graph, path) = f.graph();
        let high_bits_only = f.device.buffer_from(&[1u64 << 32])?;
        path.if_nonzero(&f.device.buffer_from(&[0u8, 1])?, |body| {
            f.add(body, &hits, 1)
        })?;
        path.if_nonzero(&f.device.buffer_from(&[0x100u16])?, |body| {
            f.add(body, &hits, 10)
        })?;
        path.if_nonzero(&high_bits_only, |body| f.add(body, &hits, 100))?;
        path.switch(&high_bits_only, 2, |_, body| f.add(body, &hits, 1000))?;
        path.switch(&f.ints(&[-1])?, 2, |_, body| f.add(body, &hits, 10_000))?;
        f.run(&graph)?;
        assert_eq!(hits.read()?, [110]);
        Ok(())
    })
}

#[test]
fn a_loop_makes_exactly_as_many_passes_as_its_value_says() -> Result<()> {
    check(|f| {
        let (left, passes) = (f.ints(&[0])?, f.ints(&[0])?);
        let (graph, path) = f.graph();
        path.fill(&passes, 0)?;
        path.while_nonzero(&left, |body| {
            f.add(body, &passes, 1).and(f.add(body, &left, -1))
        })?;
        let mut exec = f.exec(&graph)?;
        for count in [0, 1, 2, 7, 8, 9, 33] {
            left.write(&[count])?;
            f.launch(&mut exec)?;
            assert_eq!(passes.read()?, [count]);
        }
        Ok(())
    })
}

#[test]
fn a_conditional_reads_back_with_its_kind_condition_and_bodies() -> Result<()> {
    check(|f| {
        let (graph, _) = f.graph();
        let condition = graph.condition(Some(2))?;
        let params = NodeParams::Conditional {
            kind: ConditionalKind::Switch,
            test: (&condition).into(),
            bodies: 3,
        };
        let node = graph.push(params)?;
        let NodeParams::Conditional { kind, test, bodies } = node.params()? else {
            panic!("not a conditional")
        };
        assert_eq!(
            (kind, test, bodies),
            (ConditionalKind::Switch, Test::Condition(condition), 3)
        );

        let x = f.ints(&[0])?;
        for (body, value) in node.bodies()?.iter().zip([10, 11, 12]) {
            assert_eq!(body.owner(), Some(node.clone()));
            body.fill(&x, value)?;
        }
        f.run(&graph)?;
        assert_eq!(x.read()?, [12]);
        f.run(&node.bodies()?[1])?;
        assert_eq!(x.read()?, [11]);
        Ok(())
    })
}

#[test]
fn a_body_keeps_its_ancestors_alive() -> Result<()> {
    check(|f| {
        let grandchild = Graph::new();
        grandchild.empty()?;
        let child = Graph::new();
        child.embed(&grandchild)?;
        let (graph, path) = f.graph();
        let body = path
            .if_nonzero(Test::NewCondition, |_| Ok(()))?
            .bodies()?
            .remove(0);
        let nested = path.embed(&child)?.bodies()?[0].nodes()?[0]
            .bodies()?
            .remove(0);
        drop((graph, path, child, grandchild));

        body.empty()?;
        assert_eq!((body.len(), nested.nodes()?.len()), (1, 1));
        Ok(())
    })
}

#[test]
fn removing_a_node_invalidates_its_bodies_and_releases_their_callbacks() -> Result<()> {
    check(|f| {
        let drops = Counter::default();
        let child = Graph::new();
        child.host(drops.holder())?;
        let (_graph, path) = f.graph();
        let nodes = [
            path.embed_moved(&child)?,
            path.if_nonzero(Test::NewCondition, |body| body.empty())?,
        ];
        assert_eq!(drops.get(), 0);
        for node in nodes {
            let body = node.bodies()?.remove(0);
            let inner = body.nodes()?.remove(0);
            node.remove();
            assert!(!body.is_valid() && !inner.is_valid());
            refused(body.empty(), &["removed"]);
        }
        assert_eq!(drops.get(), 1);
        Ok(())
    })
}

#[test]
fn a_body_that_fails_to_build_leaves_no_trace() -> Result<()> {
    check(|f| {
        let x = f.ints(&[0])?;
        let (graph, path) = f.graph();
        let first = f.add(&path, &x, 1)?;
        let failed = path.while_nonzero(&x, |body| f.add(body, &x, 100).and(body.host(|| {})));
        refused(failed, &["host node", "body of a conditional"]);
        assert_eq!(
            (graph.nodes()?, path.frontier()),
            (vec![first.clone()], vec![first])
        );
        f.affine(&path, &x, 3, 0)?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [3]);
        Ok(())
    })
}

#[test]
fn work_given_to_the_outer_path_or_stream_inside_a_body_is_refused() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        refused(
            path.if_nonzero(&x, |_| path.fill(&x, 1)),
            &["give it to the body"],
        );
        refused(
            f.stream.if_nonzero(&x, |_| f.stream.fill(&x, 1)),
            &["give it to the body"],
        );
        let nested = f.stream.capture(|stream| {
            stream.if_nonzero(&x, |body| body.if_nonzero(&x, |_| stream.fill(&x, 1)))
        });
        refused(nested, &["give it to the body"]);
        f.add(&path, &x, 5)?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [5]);
        Ok(())
    })
}

#[test]
fn unordered_conditionals_run_launch_after_launch() -> Result<()> {
    check(|f| {
        let (picks, (graph, start)) = (f.ints(&[0, 0])?, f.graph());
        for _ in 0..2 {
            let (path, left, again) = (start.fork(), f.ints(&[0])?, graph.condition(Some(1))?);
            path.fill(&left, 5)?;
            path.while_nonzero(&again, |body| {
                body.push(f.single("count_down", (&again, &left))?)
            })?;
        }
        let (first, second) = (picks.slice(..1)?, picks.slice(1..)?);
        graph.switch(&f.ints(&[1])?, 3, |index, body| {
            f.add(body, &first, index as i32)
        })?;
        graph.if_nonzero(Test::NewCondition, |body| f.add(body, &second, 1))?;
        let mut exec = f.exec(&graph)?;
        let launches = if f.device.is_gpu() { 5_000 } else { 20 };
        (0..launches).try_for_each(|_| f.launch(&mut exec))?;
        assert_eq!(picks.read()?, [launches; 2]);
        Ok(())
    })
}

/// Handed to driver 580 as written, the first seven fault; the last two are just long enough not to.
/// Writes to host memory beside them delay the end of their kernels the most. Some fault only while
/// another process uses the GPU, so run several copies of this test at once after a change.
#[test]
fn loops_with_the_shortest_bodies_run_beside_other_kernels() -> Result<()> {
    check(|f| {
        let (other, noise) = (f.device.stream()?, f.device.pinned_buffer::<i32>(1 << 16)?);
        let threads = Shape::linear(if f.device.is_gpu() { noise.len() } else { 256 }, 256);
        let (large, copied) = (f.device.buffer::<u8>(1 << 17)?, f.ints(&[0, 0])?);
        for form in 0..9 {
            println!("form {form}");
            let ((graph, path), left, beside) = (f.graph(), f.ints(&[0])?, f.ints(&[0])?);
            let again = graph.condition(Some(1))?;
            let count_down = || f.single("count_down", (&again, &left));
            let mut switched_off = None;
            path.fill(&left, 200)?;
            path.while_nonzero(&again, |body| {
                if form >= 7 {
                    f.add(body, &beside, 1)?;
                    f.add(body, &beside, 1)?;
                }
                match form {
                    0 => {}
                    1 => drop(body.push(NodeParams::Empty)?),
                    2 => drop(f.add(&body.fork(), &beside, 1)?),
                    3 | 7 => {
                        let always = graph.condition(Some(1))?;
                        return body.if_nonzero(&always, |inner| inner.push(count_down()?));
                    }
                    4 => switched_off = Some(body.fill(&large, 1)?),
                    5 => switched_off = Some(body.copy(&copied.slice(..1)?, &copied.slice(1..)?)?),
                    _ => switched_off = Some(f.add(body, &beside, 1)?),
                }
                body.push(count_down()?)
            })?;
            let mut exec = f.exec(&graph)?;
            if let Some(node) = switched_off {
                exec.set_enabled(&node, false)?;
            }
            for _ in 0..if f.device.is_gpu() { 50 } else { 1 } {
                let launch = exec.launch(&f.stream)?;
                while !launch.is_done()? {
                    other.push(NodeParams::Kernel(f.call(
                        "store",
                        threads.clone(),
                        (&noise, 1),
                    )?))?;
                }
            }
            assert_eq!(left.read()?, [0], "form {form}");
        }
        Ok(())
    })
}
