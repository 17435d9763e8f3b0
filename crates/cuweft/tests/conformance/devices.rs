//! Choosing a device, several devices in one graph, and what only the CPU device does.

use cuweft::{AllocOptions, Device, DeviceKind, ExecOptions, Graph, Ops, Reason, Result};

use crate::fixture::{Fixture, check, refusal, refused};

fn check_on_two_cpus(test: impl Fn(&Fixture, &Fixture) -> Result<()>) -> Result<()> {
    check(|f| {
        test(
            &Fixture::on(&Device::cpu(1), f.level)?,
            &Fixture::on(&Device::cpu(2), f.level)?,
        )
    })
}

#[test]
fn a_missing_gpu_is_an_error_with_a_reason() {
    assert_eq!(Device::why_no_gpu().is_none(), Device::cuda(0).is_ok());
    assert!(Device::cuda(999).is_err_and(|error| !error.to_string().is_empty()));
    assert_eq!(
        (
            Device::cpu(3).id().kind,
            Device::cpu(3).to_string().as_str()
        ),
        (DeviceKind::Cpu, "cpu:3 (CPU)")
    );
    assert!(Device::cpu(3) == Device::cpu(3) && Device::cpu(3) != Device::cpu(4));
}

#[test]
fn one_graph_holds_paths_on_two_devices() -> Result<()> {
    check_on_two_cpus(|a, b| {
        let (graph, here) = a.graph();
        let shared = here.alloc_with::<i32>(
            2,
            &AllocOptions {
                peers: vec![b.device.clone()],
                ..AllocOptions::default()
            },
        )?;
        here.fill(&shared, 1)?;
        let there = here.fork_on(&b.device);
        b.add(&there, &shared, 10)?;
        let private = there.alloc::<i32>(2)?;
        assert_eq!(
            (private.device(), shared.peers()),
            (b.device.clone(), vec![b.device.clone()])
        );
        there.copy(&private, &shared)?;
        b.affine(&there, &private, 2, 0)?;
        here.wait_for(&there)?;
        let out = a.ints(&[0, 0])?;
        here.copy(&out, &private)?;
        drop((shared, private));
        a.run(&graph)?;
        assert_eq!(out.read()?, [22, 22]);
        Ok(())
    })
}

#[test]
fn work_stays_on_the_device_that_can_reach_it() -> Result<()> {
    check_on_two_cpus(|a, b| {
        let (x, y, (graph, path)) = (a.ints(&[1])?.named("x"), b.ints(&[1])?, a.graph());
        refused(
            b.add(&graph, &x, 1),
            &["\"x\"", "cpu:1", "cpu:2 cannot reach"],
        );
        refused(b.add(&a.stream, &y, 1), &["cpu:2", "must be on cpu:1"]);
        refused(
            path.if_nonzero(&x, |body| b.add(body, &y, 1)),
            &["runs on cpu:2", "conditional"],
        );
        let node = a.add(&graph, &x, 1)?;
        let mut exec = a.exec(&graph)?;
        refused(exec.launch(&b.stream), &["stream", "cpu:2"]);
        let moved = exec
            .edit()
            .set_node(&node, b.single("add", (&y, 1))?)?
            .apply_in_place();
        assert_eq!(refusal(moved).reason, Reason::UnsupportedFunctionChange);
        Ok(())
    })
}

#[test]
fn a_stray_access_on_the_cpu_is_an_error_that_names_the_node_and_spares_the_device() -> Result<()> {
    check_on_two_cpus(|f, _| {
        let (x, graph) = (f.ints(&[0; 4])?, Graph::new());
        graph
            .push(f.block("add", 5, (&x, 1))?)?
            .label("one too many");
        refused(f.run(&graph), &["one too many", "devices.rs"]);
        x.write(&[1; 4])?;
        f.add(&f.stream, &x, 1)?;
        assert_eq!(x.read()?, [2; 4]);
        Ok(())
    })
}

#[test]
fn the_cpu_refuses_device_launch_by_name() {
    let options = ExecOptions {
        device_launch: true,
        ..ExecOptions::default()
    };
    refused(
        Graph::new().instantiate_with(&Device::cpu(1), &options),
        &["from a kernel", "needs a GPU"],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_and_cpu_work_do_not_mix_in_one_graph() -> Result<()> {
    let (gpu, cpu, graph) = (Device::cuda(0)?, Device::cpu(1), Graph::new());
    let (there, here) = (gpu.buffer::<u8>(1)?, cpu.buffer::<u8>(1)?);
    refused(graph.copy(&there, &here), &["another back end"]);
    graph.fill(&here, 1)?;
    refused(graph.instantiate(&gpu), &["cpu:1", "another back end"]);
    Ok(())
}
