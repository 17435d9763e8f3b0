//! Graphs that kernels launch.

use cuweft::{DeviceGraph, ExecOptions, Graph, Ops, Result};

use super::gpu_only;
use crate::fixture::{Fixture, check, check_alone, refused};

fn for_kernels(f: &Fixture, graph: &Graph) -> Result<DeviceGraph> {
    let options = ExecOptions {
        device_launch: true,
        ..f.options()
    };
    graph
        .instantiate_with(&f.device, &options)?
        .into_device_graph(&f.stream)
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_tail_launches_an_increment_in_each_of_five_launches() -> Result<()> {
    check_alone(|f| {
        let (x, (inner, path)) = (f.ints(&[0])?, f.graph());
        f.delay(&path)?;
        f.add(&path, &x, 1)?;
        let (outer, path) = f.graph();
        path.push(gpu_only(f, "tail_launch", 1, (&for_kernels(f, &inner)?,))?)?;
        let mut exec = f.exec(&outer)?;
        drop((inner, outer, path));
        for _ in 0..5 {
            exec.launch(&f.stream)?;
        }
        drop(exec);
        // No wait: the read is ordered behind the graph that the kernel launched.
        assert_eq!(x.read()?, [5]);
        Ok(())
    })
}

/// fill ─┬─ add ──┬─ (empty) ─ (empty copy) ─ copy
///       └─ delay ┘
#[test]
#[ignore = "needs a GPU"]
fn a_device_graph_keeps_its_order_across_nodes_without_work() -> Result<()> {
    check_alone(|f| {
        let (x, y, (inner, path)) = (f.ints(&[0])?, f.ints(&[0])?, f.graph());
        let filled = path.fill(&x, 40)?;
        let joined = inner.join([f.add(&f.delay(&filled)?, &x, 2)?, f.delay(&filled)?])?;
        joined.copy(&y, &x.slice(..0)?)?.copy(&y, &x)?;
        let (outer, path) = f.graph();
        path.push(gpu_only(
            f,
            "fire_and_forget",
            1,
            (&for_kernels(f, &inner)?,),
        )?)?;
        f.run(&outer)?;
        assert_eq!(y.read()?, [42]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn only_an_executable_made_for_it_is_handed_to_kernels() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        f.add(&path, &f.ints(&[0])?.view(), 1)?;
        refused(
            f.exec(&graph)?.into_device_graph(&f.stream),
            &["device_launch"],
        );
        let (producer, producing) = f.graph();
        let made = producing.alloc_filled::<i32>(1, 0)?;
        f.add(&path, &f.run(&producer)?.take_output(&made)?.view(), 1)?;
        refused(for_kernels(f, &graph), &["is an output"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_can_launch_a_graph_without_work() -> Result<()> {
    check_alone(|f| {
        let (x, (outer, path)) = (f.ints(&[0])?, f.graph());
        path.push(gpu_only(
            f,
            "tail_launch",
            1,
            (&for_kernels(f, &Graph::new())?,),
        )?)?;
        f.add(&path, &x, 1)?;
        f.run(&outer)?;
        assert_eq!(x.read()?, [1]);
        Ok(())
    })
}
