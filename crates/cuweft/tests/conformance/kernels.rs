//! Kernel nodes: arguments, attributes, edge kinds and module variables.

use cuweft::{
    Arg, CachePreference, ClusterPolicy, Edge, EdgeKind, ExecOptions, Graph, KernelCall,
    NodeParams, Ops, Result, Shape,
};

use crate::fixture::{Fixture, check, check_alone, refused};

fn check_hopper(test: impl Fn(&Fixture) -> Result<()>) -> Result<()> {
    check(|f| {
        let module = f.device.load_ptx(include_str!("../kernels/hopper.ptx"))?;
        test(&Fixture {
            device: f.device.clone(),
            stream: f.stream.clone(),
            module,
            level: f.level,
        })
    })
}

fn call_of(node: &cuweft::Node) -> Result<KernelCall> {
    match node.params()? {
        NodeParams::Kernel(call) => Ok(call),
        other => panic!("not a kernel: {other:?}"),
    }
}

#[test]
fn a_kernel_node_reads_back_as_it_was_given() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0; 24])?, Graph::new());
        let shape = Shape::new((2, 3), [4, 1, 1]).shared_bytes(128);
        // SAFETY: never launched.
        let call = call_of(&unsafe { graph.launch(&f.module.kernel("add")?, &shape, (&x, 7)) }?)?;
        assert_eq!(
            (call.kernel(), call.shape()),
            (f.module.kernel("add")?, shape.clone())
        );
        assert_eq!(
            (shape.grid(), shape.block(), shape.dynamic_shared_bytes()),
            ([2, 3, 1], [4, 1, 1], 128)
        );
        assert_eq!(call.args()[0].as_view(), Some(x.as_bytes()));
        assert_eq!(call.args()[1].as_bytes(), 7i32.to_ne_bytes());
        Ok(())
    })
}

#[test]
fn dynamic_shared_memory_may_pass_the_default_limit() -> Result<()> {
    check(|f| {
        let (x, sum) = (
            f.device.buffer_from(&[0.5f64; 100])?,
            f.device.buffer::<f64>(1)?,
        );
        let with = |bytes: u32| {
            f.call(
                "sum_doubles",
                Shape::new(1, 64).shared_bytes(bytes),
                (&sum, &x, 100u32),
            )
            .map(NodeParams::Kernel)
        };
        let graph = Graph::new();
        refused(
            graph.push(with(f.device.info().max_shared_bytes + 1)?),
            &["dynamic shared memory"],
        );
        graph.push(with(60_000)?)?;
        f.run(&graph)?;
        assert_eq!(sum.read()?, [50.0]);
        Ok(())
    })
}

#[test]
fn an_empty_grid_is_a_no_op() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0])?, Graph::new());
        let nothing = || {
            f.call("add", Shape::linear(0, 32), (&x, 100))
                .map(NodeParams::Kernel)
        };
        f.add(&f.add(&graph, &x, 1)?.push(nothing()?)?, &x, 1)?;
        f.stream.push(nothing()?)?;
        f.run(&graph)?;
        assert_eq!((graph.len(), x.read()?), (3, vec![2]));
        Ok(())
    })
}

#[test]
fn hints_change_no_result_and_are_copied_between_nodes() -> Result<()> {
    check(|f| {
        let (x, graph) = (f.ints(&[0])?, Graph::new());
        let hinted = Shape::new(1, 1)
            .priority(-1)
            .cache(CachePreference::L1)
            .persist(&x, 50);
        let first = graph.push(NodeParams::Kernel(f.call(
            "add",
            hinted.clone(),
            (&x, 1),
        )?))?;
        let second = f.add(&first, &x, 10)?;
        // SAFETY: these attributes do not change what the kernel touches.
        second.set_params(NodeParams::Kernel(unsafe {
            call_of(&second)?.with_attributes_of(&call_of(&first)?)
        }))?;
        assert_eq!(call_of(&second)?.shape().attributes(), hinted.attributes());
        let mut exec = graph.instantiate_with(
            &f.device,
            &ExecOptions {
                node_priorities: true,
                ..f.options()
            },
        )?;
        f.launch(&mut exec)?;
        f.stream.push(first.params()?)?;
        assert_eq!(x.read()?, [12]);
        Ok(())
    })
}

#[test]
fn blocks_form_clusters() -> Result<()> {
    check_hopper(|f| {
        let (ranks, graph) = (f.device.buffer::<u32>(8)?, Graph::new());
        let clustered = |blocks| {
            let shape = Shape::new(8, 1)
                .cluster([blocks, 1, 1])
                .cluster_policy(ClusterPolicy::Spread);
            f.call("report_cluster_rank", shape, (&ranks,))
                .map(NodeParams::Kernel)
        };
        refused(graph.push(clustered(3)?), &["does not divide"]);
        let node = graph.push(clustered(4)?)?;
        let mut exec = f.run(&graph)?;
        assert_eq!(ranks.read()?, [0, 1, 2, 3, 0, 1, 2, 3]);
        exec.set_node(&node, clustered(2)?)?;
        f.launch(&mut exec)?;
        assert_eq!(ranks.read()?, [0, 1, 0, 1, 0, 1, 0, 1]);
        Ok(())
    })
}

#[test]
fn a_cooperative_grid_synchronizes_and_must_fit_the_device() -> Result<()> {
    check_hopper(|f| {
        let (seen, posted, graph) = (
            f.device.buffer::<u32>(4)?,
            f.device.buffer::<u32>(4)?,
            Graph::new(),
        );
        let grid = |blocks: u32| {
            f.call(
                "rotate_across_grid",
                Shape::new(blocks, 32).cooperative(),
                (&seen, &posted),
            )
        };
        let most = f
            .module
            .kernel("rotate_across_grid")?
            .resident_blocks(32, 0)?;
        refused(
            graph.push(NodeParams::Kernel(grid(most + 1)?)),
            &["cooperative", &most.to_string()],
        );
        graph.push(NodeParams::Kernel(grid(4)?))?;
        f.run(&graph)?;
        assert_eq!(seen.read()?, [1, 2, 3, 0]);
        Ok(())
    })
}

#[test]
fn thirty_two_thousand_bytes_of_arguments_launch_and_update() -> Result<()> {
    check_hopper(|f| {
        let (value, graph) = (f.ints(&[0])?, Graph::new());
        let look_up = |factor| {
            let table: Vec<i32> = (0..8000).map(|index| index * factor).collect();
            f.single(
                "look_up",
                (
                    &value,
                    7999u32,
                    Arg::from_bytes(bytemuck::cast_slice(&table)),
                ),
            )
        };
        let node = graph.push(look_up(1)?)?;
        let mut exec = f.run(&graph)?;
        assert_eq!(value.read()?, [7999]);
        exec.set_node(&node, look_up(2)?)?;
        f.launch(&mut exec)?;
        assert_eq!(value.read()?, [15_998]);
        Ok(())
    })
}

#[test]
fn a_captured_programmatic_launch_becomes_a_programmatic_edge() -> Result<()> {
    check_hopper(|f| {
        let x = f.ints(&[0])?;
        let early = Shape::new(1, 1).start_on(EdgeKind::Programmatic);
        let increment = || {
            f.call("add_after_wait", early.clone(), (&x, 1))
                .map(NodeParams::Kernel)
        };
        let graph = f.stream.capture(|stream| {
            stream.fill(&x, 0)?;
            stream.push(increment()?)?;
            stream.push(increment()?)
        })?;
        let kinds: Vec<_> = graph.edges()?.iter().map(|edge| edge.kind).collect();
        assert_eq!(kinds, [EdgeKind::Full, EdgeKind::Programmatic]);
        f.run(&graph)?;
        assert_eq!(x.read()?, [2]);
        Ok(())
    })
}

#[test]
fn edges_of_every_kind_are_added_read_and_removed() -> Result<()> {
    check_hopper(|f| {
        for kind in [
            EdgeKind::Programmatic,
            EdgeKind::ProgrammaticAtStart,
            EdgeKind::LaunchOrder,
        ] {
            let (x, graph) = (f.ints(&[0, 0])?, Graph::new());
            let increment =
                |index: usize| graph.push(f.single("add_after_wait", (x.window(index, 1)?, 1))?);
            let edge = Edge {
                from: increment(0)?,
                to: increment(1)?,
                kind,
            };
            let to_empty = Edge {
                to: graph.empty()?,
                ..edge.clone()
            };
            // SAFETY: the two kernels touch different elements.
            let (added, misplaced) = unsafe {
                (
                    graph.add_edges_of_any_kind([edge.clone()]),
                    graph.add_edges_of_any_kind([to_empty]),
                )
            };
            added?;
            refused(misplaced, &["joins two kernels"]);
            assert_eq!(graph.edges()?, std::slice::from_ref(&edge));
            f.run(&graph)?;
            assert_eq!(x.read()?, [1, 1]);
            graph.remove_edges([edge])?;
            assert_eq!(graph.edges()?, []);
        }
        Ok(())
    })
}

#[test]
fn a_fan_of_programmatic_edges_may_be_wider_than_the_gpus_lanes() -> Result<()> {
    const WIDTH: usize = 600;
    check_hopper(|f| {
        let (x, graph) = (f.ints(&[0; 1 + WIDTH])?, Graph::new());
        let increment =
            |index: usize| graph.push(f.single("add_after_wait", (x.window(index, 1)?, 1))?);
        let root = increment(0)?;
        for index in 1..=WIDTH {
            let edge = Edge {
                from: root.clone(),
                to: increment(index)?,
                kind: EdgeKind::Programmatic,
            };
            // SAFETY: the kernels touch different elements.
            unsafe { graph.add_edges_of_any_kind([edge]) }?;
        }
        f.run(&graph)?;
        assert_eq!(x.read()?, [1; 1 + WIDTH]);
        Ok(())
    })
}

#[test]
fn module_variables_are_views_that_kernels_share() -> Result<()> {
    check_alone(|f| {
        let (graph, path) = f.graph();
        f.delay(&path)?;
        path.push(f.single("tally_weight", (1u32,))?)?;
        path.push(f.single("tally_weight", (3u32,))?)?;
        let mut exec = f.exec(&graph)?;
        exec.launch(&f.stream)?;
        let (tally, weights) = (
            f.module.variable::<i32>("tally")?,
            f.module.variable::<i32>("weights")?,
        );
        assert_eq!(
            (tally.read()?, weights.read()?),
            (vec![6], vec![1, 2, 3, 4])
        );

        f.device.stream()?.fill(&weights, 10)?;
        exec.launch(&f.stream)?;
        assert_eq!(tally.read()?, [26]);
        refused(
            f.module.variable::<i32>("missing"),
            &["no variable", "missing"],
        );
        refused(
            f.module.variable::<[i32; 3]>("weights"),
            &["16 bytes", "whole number"],
        );
        Ok(())
    })
}

#[test]
fn a_cpp_kernel_is_found_by_its_plain_name_unless_that_is_ambiguous() -> Result<()> {
    check(|f| {
        let entries = [
            "_Z4stepv",
            "_Z5stepsv",
            "_Z4loadIfEvv",
            "_Z4loadIdEvv",
            "_Z3sumv",
            "sum",
        ];
        let entries = entries.map(|name| format!(".visible .entry {name}() {{ ret; }}\n"));
        let header = ".version 7.0\n.target sm_70\n.address_size 64\n";
        let module = f
            .device
            .load_ptx(&(header.to_owned() + &entries.concat()))?;
        let [plain, mangled, sum] = module.kernels(["step", "_Z4stepv", "sum"])?;
        assert_eq!((plain.name(), sum.name()), ("_Z4stepv", "sum"));
        assert_eq!(plain, mangled);
        refused(module.kernel("load"), &["_Z4loadIfEvv", "_Z4loadIdEvv"]);
        let error = module.kernels(["step", "ste"]).unwrap_err();
        assert!(format!("{error:?}").starts_with("there is no kernel named \"ste\""));
        Ok(())
    })
}

#[test]
fn arguments_arrive_whatever_their_total_size() -> Result<()> {
    const KERNELS: &str = ".version 7.0 .target sm_70 .address_size 64
        .visible .entry nothing() { ret; }
        .visible .entry last_byte(.param .u64 out, .param .align 1 .b8 bytes[SIZE]) {
            .reg .u64 p; .reg .u32 last;
            ld.param.u64 p, [out]; ld.param.u8 last, [bytes+LAST]; st.global.u32 [p], last;
        }";
    check(|f| {
        let sizes = [1usize, 3, 24, 25, 88, 89, 200];
        let (out, (graph, path)) = (f.ints(&[0; 7])?, f.graph());
        for (place, size) in sizes.into_iter().enumerate() {
            let ptx = KERNELS.replace("SIZE", &size.to_string());
            let module = (f.device).load_ptx(&ptx.replace("LAST", &(size - 1).to_string()))?;
            let bytes = Arg::from_bytes(&Vec::from_iter(1..=size as u8));
            // SAFETY: the one thread stores one element.
            unsafe {
                path.launch(&module.kernel("nothing")?, Shape::new(1, 1), ())?;
                path.launch(
                    &module.kernel("last_byte")?,
                    Shape::new(1, 1),
                    (out.window(place, 1)?, bytes),
                )?;
            }
        }
        f.run(&graph)?;
        assert_eq!(out.read()?, sizes.map(|size| size as i32));
        Ok(())
    })
}

#[test]
fn arguments_arrive_whatever_their_alignment() -> Result<()> {
    const KERNEL: &str = ".version 7.0 .target sm_70 .address_size 64
        .visible .entry first_byte(.param .u64 out, .param .align ALIGN .b8 bytes[32]) {
            .reg .u64 p; .reg .u32 first;
            ld.param.u64 p, [out]; ld.param.u8 first, [bytes]; st.global.u32 [p], first;
        }";
    check(|f| {
        let alignments = [8u8, 16, 32, 64];
        let (out, (graph, path)) = (f.ints(&[0; 4])?, f.graph());
        for (place, alignment) in alignments.into_iter().enumerate() {
            let module = (f.device).load_ptx(&KERNEL.replace("ALIGN", &alignment.to_string()))?;
            let args = (out.window(place, 1)?, [alignment; 32]);
            // SAFETY: the one thread stores one element.
            unsafe { path.launch(&module.kernel("first_byte")?, Shape::new(1, 1), args) }?;
        }
        f.run(&graph)?;
        assert_eq!(out.read()?, alignments.map(i32::from));
        Ok(())
    })
}
