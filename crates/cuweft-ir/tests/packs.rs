//! A packed launch acts as a node of its own.

use std::panic::Location;
use std::sync::OnceLock;

use cuweft_ir::{
    ArgumentSlot, BodyId, Buffer, DeviceId, DeviceKind, Edge, Graph, Kernel, KernelFacts,
    KernelInfo, MemoryKind, Module, ModuleInfo, Node, NodeId, Op, Placed, PlainLaunch, Shape,
    Storage, View,
};

/// More than two packs hold.
const LAUNCHES: usize = 300;

const DEVICE: DeviceId = DeviceId {
    kind: DeviceKind::Cpu,
    ordinal: 0,
};

/// A kernel that takes a pointer and a byte.
fn kernel() -> Kernel {
    kernel_with([(0, 8), (8, 1)])
}

/// `slots` has the offset and size of each argument.
fn kernel_with(slots: impl IntoIterator<Item = (u32, u32)>) -> Kernel {
    let slot = |(offset, bytes)| ArgumentSlot {
        offset,
        bytes,
        number: None,
    };
    Kernel::new(KernelInfo {
        name: "step".into(),
        facts: KernelFacts {
            arguments: slots.into_iter().map(slot).collect(),
            ..KernelFacts::default()
        },
        native: Box::new(()),
        analysis: OnceLock::new(),
        module: Module::new(ModuleInfo {
            device: DEVICE,
            ptx: None,
            native: Box::new(()),
        }),
    })
}

fn view() -> View {
    let placed = Placed {
        address: 256,
        native: Box::new(()),
    };
    Buffer::with_storage(DEVICE, MemoryKind::Device, 16, Storage::Fixed(placed)).whole()
}

fn launch<'a>(kernel: &'a Kernel, view: &'a View, number: usize) -> PlainLaunch<'a> {
    let shape = Shape {
        grid: [number as u32 + 1, 1, 1],
        block: [1; 3],
        shared_bytes: 0,
    };
    let mut launch = PlainLaunch::new(kernel, shape, Location::caller());
    launch.views.push((0, view));
    launch.arguments[8] = number as u8;
    launch
}

/// A chain with a launch on each view.
fn chain(views: &[View]) -> (Graph, Vec<NodeId>) {
    let (mut graph, kernel, mut last) = (Graph::default(), kernel(), None);
    let add = |(number, view)| {
        let id = graph.add_packed(&launch(&kernel, view, number), last.as_slice());
        last.insert(Edge::full(id)).from
    };
    let ids = views.iter().enumerate().map(add).collect();
    (graph, ids)
}

#[test]
fn launches_read_back_whether_their_kernels_and_views_repeat_soon_late_or_never() {
    let kernels: Vec<_> = (0..11).map(|_| kernel()).collect();
    let whole = view();
    let parts = (0..3).map(|start| whole.part(start, 4).unwrap());
    let views: Vec<_> = parts.chain((0..LAUNCHES).map(|_| view())).collect();
    let (mut graph, mut expected) = (Graph::default(), Vec::new());
    for number in 0..LAUNCHES {
        let view = &views[if number % 2 == 0 { number % 3 } else { number }];
        let launch = launch(&kernels[number * number % 11], view, number);
        expected.push((graph.add_packed(&launch, &[]), launch.to_node().op));
        if number % 40 == 0 {
            let id = graph.add(BodyId::ROOT, Node::new(Op::Empty), &[]);
            expected.push((id, Op::Empty));
        }
    }
    assert_eq!(graph.lone_nodes().count(), LAUNCHES.div_ceil(40));
    let found: Vec<_> = (graph.nodes().map(|(id, node)| (id, node.op.clone()))).collect();
    assert_eq!(found, expected);
}

#[test]
fn launches_with_as_many_views_or_bytes_as_can_be_packed_read_back() {
    let slots = (0..12).map(|word| (8 * word, 8));
    let (kernel, mut graph) = (kernel_with(slots), Graph::default());
    let mut add = |number| {
        let pointers = if number < LAUNCHES / 3 { 8 } else { 1 };
        let views: Vec<_> = (0..pointers).map(|_| view()).collect();
        let mut launch = launch(&kernel, &views[0], 0);
        launch.views.extend((8..).step_by(8).zip(&views[1..]));
        launch.arguments[95] = number as u8;
        (graph.add_packed(&launch, &[]), launch.to_node().op)
    };
    let expected: Vec<_> = (0..LAUNCHES).map(&mut add).collect();
    assert!(expected.iter().all(|(id, op)| graph[*id].op == *op));
}

#[test]
fn a_launch_that_is_removed_or_replaced_lets_go_of_its_buffer() {
    let views: Vec<_> = (0..LAUNCHES).map(|_| view()).collect();
    let (mut graph, ids) = chain(&views);
    let (removed, replaced, last) = (3, 170, LAUNCHES - 1);
    graph.remove(ids[removed]);
    graph.replace(ids[replaced], Node::new(Op::Empty).into());
    graph.remove(ids[last]);
    let released = (0..LAUNCHES).filter(|&number| !views[number].buffer.is_shared());
    assert_eq!(released.collect::<Vec<_>>(), [removed, replaced, last]);
}

#[test]
fn a_snapshot_keeps_its_labels_and_nodes_while_the_graph_goes_on() {
    let views: Vec<_> = (0..LAUNCHES).map(|_| view()).collect();
    let (mut graph, ids) = chain(&views);
    let (first, last) = (ids[0], ids[LAUNCHES - 1]);
    assert_eq!(graph[last].label, None);
    graph.set_label(last, "before".into());
    let snapshot = graph.snapshot();

    let added = graph.add_packed(&launch(&kernel(), &views[0], 0), &[Edge::full(last)]);
    for id in [first, last, added] {
        graph.set_label(id, "after".into());
        assert_eq!(graph[id].label.as_deref(), Some("after"));
    }
    let labels = [first, last].map(|id| snapshot[id].label.as_deref());
    assert_eq!(labels, [None, Some("before")]);
    assert_eq!(
        (snapshot.len(), snapshot.outputs(last)),
        (LAUNCHES, &[][..])
    );
}
