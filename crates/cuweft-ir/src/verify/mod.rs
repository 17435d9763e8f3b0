//! The rules that a graph must keep.
//!
//! Three levels, each checked as early as it can be:
//!
//! 1. [`op`]: an op on its own. Shapes, sizes, bounds, overlaps, alignment, devices.
//! 2. [`placement`] and [`edge`]: an op in its body, an edge between its ends.
//! 3. [`Verified::new`]: the whole graph. No cycle; one node tests each condition; every use of a
//!    graph buffer lies between its alloc and its free; one back end runs everything.
//!
//! Not checked here: what a kernel does with its memory, and so races. Those need footprints.

mod lifetimes;
mod ops;
mod problem;

use std::ops::Deref;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{
    Addresses, BodyId, Condition, Conditional, ConditionalKind, DeviceKind, EdgeKind, Graph,
    MemoryKind, Node, NodeId, Op, OpKind, Order, Pack,
};

pub use lifetimes::{Lifetime, Lifetimes};
pub use ops::{MAX_FILL_ELEMENT_BYTES, MAX_MEMORY_OPS, launch_limits, op, packable};
pub use problem::{Invalid, Problem};

/// How deep bodies may nest.
pub const MAX_DEPTH: usize = 128;

/// The most bodies that a switch may have.
pub const MAX_SWITCH_BODIES: usize = 65_536;

/// Checks that `op` may stand in `body`.
#[inline]
pub fn placement(graph: &Graph, body: BodyId, op: &Op) -> Result<(), Problem> {
    match op {
        Op::Kernel(launch) if body == BodyId::ROOT && launch.conditions().next().is_none() => {
            Ok(())
        }
        _ => in_scope(graph, body, op),
    }
}

fn in_scope(graph: &Graph, body: BodyId, op: &Op) -> Result<(), Problem> {
    let mut undeclared = false;
    op.for_each_condition(|condition| {
        let outer = graph.owners(body).map(|owner| graph.body_of(owner));
        let mut scopes = std::iter::once(body).chain(outer);
        // From the back, since a condition is mostly used right after it is declared.
        undeclared |= !scopes.any(|scope| {
            graph
                .body(scope)
                .conditions
                .iter()
                .rfind(|declared| *declared == condition)
                .is_some()
        });
    });
    if undeclared {
        return Err(Problem::ForeignCondition);
    }
    if matches!(op, Op::Child(_) | Op::Conditional(_)) && graph.owners(body).count() >= MAX_DEPTH {
        return Err(Problem::TooDeep);
    }
    graph
        .owners(body)
        .try_for_each(|owner| match &graph[owner].op {
            Op::Conditional(conditional) => in_conditional_body(op, conditional),
            _ => Ok(()),
        })
}

fn in_conditional_body(op: &Op, conditional: &Conditional) -> Result<(), Problem> {
    match op {
        Op::Empty | Op::Kernel(_) | Op::Child(_) | Op::Conditional(_) | Op::Alloc(_) => {}
        Op::Free(buffer) if buffer.is_graph_buffer() => {}
        Op::Foreign(foreign) if foreign.fits_in_body => {}
        Op::Copy(_) | Op::Fill(_) => {
            if let Some(buffer) = host_driven_memory(op) {
                return Err(Problem::MemoryNotAllowedInBody { buffer });
            }
        }
        Op::Free(_)
        | Op::Host(_)
        | Op::RecordEvent(_)
        | Op::WaitEvent(_)
        | Op::SignalSemaphores(_)
        | Op::WaitSemaphores(_)
        | Op::MemoryOps(_)
        | Op::Foreign(_) => return Err(Problem::NotAllowedInBody),
    }
    match op.device() {
        Some(device) if device != conditional.device => Err(Problem::BodyOnTwoDevices {
            body: conditional.device,
            node: device,
        }),
        _ => Ok(()),
    }
}

/// A buffer of the op's that is managed or an array, which a device cannot start a transfer on.
fn host_driven_memory(op: &Op) -> Option<String> {
    let mut found = None;
    op.for_each_view(|view, _| {
        if matches!(view.buffer.kind, MemoryKind::Managed | MemoryKind::Array) {
            found = Some(view.buffer.to_string());
        }
    });
    found
}

/// Checks that an edge of this kind may join nodes of these kinds.
pub fn edge(from: OpKind, kind: EdgeKind, to: OpKind) -> Result<(), Problem> {
    let allowed = match kind {
        EdgeKind::Full => true,
        EdgeKind::LaunchOrder | EdgeKind::Programmatic | EdgeKind::ProgrammaticAtStart => {
            from == OpKind::Kernel && to == OpKind::Kernel
        }
    };
    allowed
        .then_some(())
        .ok_or(Problem::EdgeNeedsKernels { kind, from, to })
}

/// Checks that a conditional of this kind may have this many bodies.
pub fn body_count(kind: ConditionalKind, bodies: usize) -> Result<(), Problem> {
    let most = match kind {
        ConditionalKind::If => 2,
        ConditionalKind::While => 1,
        ConditionalKind::Switch => MAX_SWITCH_BODIES,
    };
    ops::in_range("the number of bodies", bodies as u64, 1..=most as u64)
}

/// Checks that a graph may be launched from a kernel.
pub fn device_launchable(graph: &Graph) -> Result<(), Invalid> {
    let mut first_device = None;
    for (id, node) in graph.nodes() {
        let device = node.op.device();
        first_device = first_device.or(device);
        let allowed = match &node.op {
            Op::Empty | Op::Kernel(_) | Op::Fill(_) => true,
            copy @ Op::Copy(_) => host_driven_memory(copy).is_none(),
            _ => false,
        };
        if !allowed || device.is_some_and(|device| Some(device) != first_device) {
            return Err(Problem::NotDeviceLaunchable.at(graph.name_of(id)));
        }
    }
    Ok(())
}

/// A graph without child nodes that keeps every whole-graph rule, and its order.
#[derive(Clone)]
pub struct Verified {
    graph: Graph,
    order: Order,
}

impl Deref for Verified {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Verified {
    /// Checks a graph whose ops have each passed [`op`], to run on one back end.
    pub fn new(graph: Graph, back_end: DeviceKind) -> Result<Self, Invalid> {
        Self::placed(graph, back_end, &Addresses::default())
    }

    /// Checks a plan, in which graph buffers that have an address need no alloc or free node.
    pub fn placed(
        graph: Graph,
        back_end: DeviceKind,
        addresses: &Addresses,
    ) -> Result<Self, Invalid> {
        let order = Order::of(&graph).map_err(|cycle| {
            let through = cycle[1..]
                .iter()
                .take(8)
                .map(|&id| graph.name_of(id))
                .collect();
            Problem::Cycle { through }.at(graph.name_of(cycle[0]))
        })?;
        let verified = Self { graph, order };
        let mut with_conditions = Vec::new();
        let mut has_lifetimes =
            (verified.packs().flat_map(Pack::views)).any(|view| view.buffer.is_graph_buffer());
        for (id, node) in verified.lone_nodes() {
            placement(&verified, verified.body_of(id), &node.op)
                .and_then(|()| on_back_end(&node.op, back_end))
                .map_err(|problem| problem.at(verified.name_of(id)))?;
            node.op
                .for_each_condition(|condition| with_conditions.push((id, condition)));
            node.op
                .for_each_view(|view, _| has_lifetimes |= view.buffer.is_graph_buffer());
            has_lifetimes |= matches!(node.op, Op::Alloc(_) | Op::Free(_));
        }
        verified.check_packs(back_end)?;
        verified.check_edges()?;
        verified.check_conditions(&with_conditions)?;
        if has_lifetimes {
            Lifetimes::of(&verified, addresses)?.check(&verified)?;
        }
        Ok(verified)
    }

    fn check_packs(&self, back_end: DeviceKind) -> Result<(), Invalid> {
        let strays = |pack: &&Pack| pack.kernels().iter().any(|it| it.device().kind != back_end);
        let suspects = self.packs().filter(strays).flat_map(Pack::launches);
        suspects.map(|launch| launch.id()).try_for_each(|id| {
            on_back_end(&self[id].op, back_end).map_err(|problem| problem.at(self.name_of(id)))
        })
    }

    fn check_edges(&self) -> Result<(), Invalid> {
        self.early_edges().try_for_each(|(input, to)| {
            edge(self[input.from].op.kind(), input.kind, self[to].op.kind())
                .map_err(|problem| problem.at(self.name_of(to)))
        })
    }

    /// Checks that each condition has one node that tests it, on the device that sets it.
    fn check_conditions(&self, uses: &[(NodeId, &Condition)]) -> Result<(), Invalid> {
        let is_tester = |id: NodeId| matches!(self[id].op, Op::Conditional(_));
        let mut testers = FxHashMap::default();
        for &(id, condition) in uses.iter().filter(|(id, _)| is_tester(*id)) {
            if let Some(other) = testers.insert(condition, id) {
                let other = Box::new(self.name_of(other));
                return Err(Problem::ConditionTestedTwice { other }.at(self.name_of(id)));
            }
        }
        for &(id, condition) in uses {
            let problem = match testers.get(condition) {
                None => Problem::ConditionNeverTested,
                Some(&tester) if self[tester].op.device() != self[id].op.device() => {
                    Problem::ConditionOnOtherDevice
                }
                Some(_) => continue,
            };
            return Err(problem.at(self.name_of(id)));
        }
        Ok(())
    }

    /// The order of its bodies.
    pub fn order(&self) -> &Order {
        &self.order
    }

    /// Puts another node in a node's place and returns the old one. The caller has checked the new
    /// op, which is of the same kind and has no other bodies, conditions or graph buffers.
    pub fn replace(&mut self, id: NodeId, node: Arc<Node>) -> Arc<Node> {
        self.graph.replace(id, node)
    }
}

/// Checks that everything that the op refers to belongs to one back end.
#[inline]
pub fn on_back_end(op: &Op, back_end: DeviceKind) -> Result<(), Problem> {
    let device = match op {
        Op::WaitEvent(event) => Some(event.device),
        _ => op.device(),
    };
    let mut stray = device.filter(|device| device.kind != back_end);
    if matches!(op, Op::Host(_)) {
        op.for_each_view(|view, _| {
            if view.buffer.device.kind != back_end {
                stray = Some(view.buffer.device);
            }
        });
    }
    stray.map_or(Ok(()), |device| Err(Problem::OtherBackEnd { device }))
}
