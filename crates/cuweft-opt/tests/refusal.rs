//! A device that refuses generated code gets the graph as it was written.

use std::sync::Arc;

use cuweft_ir::verify::Verified;
use cuweft_ir::{
    BodyId, Buffer, Condition, ConditionInfo, Conditional, ConditionalKind, DeviceId, DeviceInfo,
    DeviceKind, Edge, Fill, Graph, Kernel, MemoryKind, Node, Op, Placed, Storage, Test,
};
use cuweft_opt::{Devices, Options, Plan};

struct WithoutCompiler;

impl Devices for WithoutCompiler {
    fn main(&self) -> DeviceId {
        DeviceId {
            kind: DeviceKind::Cpu,
            ordinal: 0,
        }
    }

    fn info(&self, id: DeviceId) -> DeviceInfo {
        DeviceInfo {
            id,
            name: "a device without a compiler".into(),
            architecture: 90,
            driver_version: None,
            multiprocessors: 132,
            threads_per_multiprocessor: 2048,
            max_shared_bytes: 48 << 10,
            l2_bytes: 50 << 20,
        }
    }

    fn compile(&self, _: DeviceId, _: &str, _: &Arc<str>) -> Result<Kernel, String> {
        Err("the PTX compiler is switched off".into())
    }

    fn blocks_per_multiprocessor(&self, _: &Kernel, _: u32, _: u32) -> u32 {
        unreachable!("no kernel was loaded")
    }
}

#[test]
fn a_refused_conditional_is_not_absorbed_again() {
    let mut graph = Graph::default();
    let condition = Condition::new(ConditionInfo { default: Some(1) });
    graph
        .body_mut(BodyId::ROOT)
        .conditions
        .push(condition.clone());
    let conditional = Conditional {
        kind: ConditionalKind::If,
        test: Test::Condition(condition),
        device: WithoutCompiler.main(),
        bodies: vec![graph.add_body()],
    };
    graph.add(BodyId::ROOT, Node::new(Op::Conditional(conditional)), &[]);
    let written = Verified::new(graph, DeviceKind::Cpu).expect("a valid graph");
    let plan = Plan::new(&written, &Options::default(), &WithoutCompiler, None).expect("a plan");
    assert!(
        plan.explain(&written)
            .contains("conditional: the device refused")
    );
}

#[test]
fn refused_kernels_leave_their_nodes_as_written_and_the_report_says_so() {
    let mut graph = Graph::default();
    let mut inputs = Vec::new();
    for value in 1..=3 {
        let storage = Storage::Fixed(Placed {
            address: u64::from(value) << 20,
            native: Box::new(()),
        });
        let to =
            Buffer::with_storage(WithoutCompiler.main(), MemoryKind::Device, 1024, storage).whole();
        let fill = Fill {
            to,
            element: [value][..].into(),
            rows: None,
        };
        inputs = vec![Edge::full(graph.add(
            BodyId::ROOT,
            Node::new(Op::Fill(fill)),
            &inputs,
        ))];
    }
    let written = Verified::new(graph, DeviceKind::Cpu).expect("a valid graph");
    let plan = Plan::new(&written, &Options::default(), &WithoutCompiler, None).expect("a plan");
    let ops = |graph: &Graph| {
        graph
            .nodes()
            .map(|(id, node)| (node.op.clone(), graph.inputs(id).to_vec()))
            .collect::<Vec<_>>()
    };
    assert_eq!(ops(plan.graph()), ops(&written));
    assert_eq!(
        plan.explain(&written)
            .matches("the PTX compiler is switched off")
            .count(),
        3
    );
}
