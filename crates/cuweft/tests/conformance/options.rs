//! The optimizer's options, and the environment variables that override choices.

use std::process::Command;

use cuweft::{
    Device, Exec, ExecOptions, Graph, Level, Node, OptimizerOptions, Pass, PlanFor, Result,
};

use crate::fixture::{Fixture, check};

/// Runs six dependent kernels with some options, and checks the result.
fn run_chain(f: &Fixture, optimizer: OptimizerOptions) -> Result<(Exec, Vec<Node>)> {
    let (x, (graph, path)) = (f.ints(&[0; 64])?, f.graph());
    let nodes = (0..6)
        .map(|_| f.affine(&path, &x, 2, 1))
        .collect::<Result<_>>()?;
    let mut exec = graph.instantiate_with(
        &f.device,
        &ExecOptions {
            optimizer,
            ..f.options()
        },
    )?;
    f.launch(&mut exec)?;
    assert_eq!(x.read()?, [63; 64]);
    Ok((exec, nodes))
}

#[test]
fn levels_and_limits_decide_how_much_is_fused() -> Result<()> {
    let default = OptimizerOptions::default;
    assert_eq!(default().level, Level::Balanced);
    assert!(Pass::ALL.into_iter().all(|pass| default().runs(pass)));
    let at = |level| OptimizerOptions { level, ..default() };
    let cases = [
        (at(Level::None), 6),
        (at(Level::Basic), 6),
        (at(Level::Balanced), 1),
        (at(Level::Aggressive), 1),
        (
            OptimizerOptions {
                disabled: vec![Pass::Fuse, Pass::Absorb],
                ..default()
            },
            6,
        ),
        (
            OptimizerOptions {
                max_nodes: Some(5),
                ..default()
            },
            6,
        ),
        (
            OptimizerOptions {
                max_fused: Some(2),
                ..default()
            },
            3,
        ),
        (
            OptimizerOptions {
                min_benefit: 1.0,
                disabled: vec![Pass::Absorb],
                ..default()
            },
            6,
        ),
    ];
    check(|f| {
        cases.iter().try_for_each(|(options, planned)| {
            let (exec, _) = run_chain(f, options.clone())?;
            assert_eq!(
                exec.nodes_planned(),
                *planned,
                "{options:?}: {}",
                exec.explain()
            );
            Ok(())
        })
    })
}

#[test]
fn a_fused_node_lists_the_nodes_that_it_was_merged_with() -> Result<()> {
    check(|f| {
        let (exec, nodes) = run_chain(f, f.options().optimizer)?;
        let others = nodes[1..]
            .iter()
            .map(Node::describe)
            .collect::<Result<Vec<_>>>()?;
        let expected = if f.level == Level::None {
            Vec::new()
        } else {
            others
        };
        assert_eq!(exec.snapshot(&nodes)?.nodes[0].merged_with, expected);
        Ok(())
    })
}

#[test]
fn an_older_target_gets_no_overlap() -> Result<()> {
    check(|f| {
        for architecture in [75, 80, 89, 90] {
            let disabled = vec![Pass::Fuse, Pass::Absorb];
            let (exec, _) = run_chain(
                f,
                OptimizerOptions {
                    plan_for: PlanFor::Gpu(architecture),
                    disabled,
                    ..Default::default()
                },
            )?;
            let overlaps = exec
                .plan_to_dot(Default::default())
                .contains("programmatic");
            assert_eq!(overlaps, architecture == 90);
        }
        Ok(())
    })
}

/// The environment is set for a second process, which runs only this test and reports.
#[test]
fn the_environment_forces_the_device_and_caps_the_level() {
    const IN_CHILD: &str = "CUWEFT_TEST_REPORT_CHOICES";
    if std::env::var_os(IN_CHILD).is_some() {
        let exec = Device::best().and_then(|device| Graph::new().instantiate(&device));
        let choices =
            exec.map(|exec| format!("{} {}", exec.device().id(), exec.options().optimizer.level));
        return println!("{}", choices.unwrap_or_else(|error| error.to_string()));
    }
    let cases = [
        ("cpu", "", "cpu:0 balanced"),
        ("CPU:2", "none", "cpu:2 none"),
        ("cpu", "aggressive", "cpu:0 balanced"),
        (
            "cuda",
            "",
            Device::why_no_gpu().unwrap_or("cuda:0 balanced"),
        ),
        ("gpu", "", "CUWEFT_DEVICE: \"gpu\" is not cpu, cuda"),
        (
            "cpu",
            "fast",
            "CUWEFT_OPT: \"fast\" is not one of none, basic",
        ),
    ];
    for (device, level, expected) in cases {
        let child = Command::new(std::env::current_exe().expect("this program"))
            .args(["--nocapture", "the_environment_forces"])
            .envs([
                (IN_CHILD, "1"),
                ("CUWEFT_DEVICE", device),
                ("CUWEFT_OPT", level),
            ])
            .output();
        let printed = String::from_utf8(child.expect("it starts").stdout).expect("text");
        assert!(
            printed.contains(expected),
            "expected {expected:?} in: {printed}"
        );
    }
}
