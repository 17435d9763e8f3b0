//! Turns a schedule into a graph, generating and loading its kernels.

mod kernel;
mod lanes;
mod prefetch;
pub(crate) mod record;
pub(crate) mod resident;

use std::sync::Arc;

use cuweft_ir::{BodyId, Buffer, Edge, Fill, Graph, Kernel, Node, NodeId, Op};
use cuweft_ptx::compose::{Place, Recipe};
use rustc_hash::FxHashMap;

use crate::Devices;
use crate::passes::arena::Placement;
use crate::passes::overlap::overlap;
use crate::schedule::{Schedule, Task};
use crate::survey::{Role, Survey};
use lanes::Flags;

/// Where a written node went.
#[derive(Clone)]
pub(crate) struct Destination {
    pub planned: NodeId,
    /// If it is part of a generated kernel, the place of each of its parameters there.
    pub places: Option<Vec<Place>>,
}

/// A written node, with the [places](Destination::places) of its parameters.
type Origin = (NodeId, Option<Vec<Place>>);

pub(crate) struct Lowered {
    pub graph: Graph,
    pub destinations: Vec<Option<Destination>>,
    /// The written nodes of each kernel that the device refused, and why it did.
    pub refusals: Vec<(Vec<NodeId>, String)>,
}

struct Builder<'a> {
    survey: &'a Survey<'a>,
    devices: &'a dyn Devices,
    placement: &'a mut Placement,
    flags: Flags,
    prefetches: bool,
    kernels: FxHashMap<Recipe, Result<Kernel, String>>,
    /// The last of the nodes that come before all others.
    prelude: Option<NodeId>,
    lowered: Lowered,
}

pub(crate) fn lower(
    survey: &Survey<'_>,
    schedule: &mut Schedule,
    placement: &mut Placement,
    devices: &dyn Devices,
) -> Lowered {
    let mut graph = Graph::default();
    graph.attachments.clone_from(&survey.written.attachments);
    let mut builder = Builder {
        survey,
        devices,
        placement,
        flags: Flags::default(),
        prefetches: prefetch::outgrows_cache(survey),
        kernels: FxHashMap::default(),
        prelude: None,
        lowered: Lowered {
            graph,
            destinations: vec![None; survey.written.node_slots()],
            refusals: Vec::new(),
        },
    };
    builder.allocate_outputs();
    builder.make_flags(schedule);
    let roots = builder.body(schedule, BodyId::ROOT, BodyId::ROOT);
    for root in roots {
        builder
            .prelude
            .into_iter()
            .for_each(|last| builder.lowered.graph.add_edge(Edge::full(last), root));
    }
    builder.lowered
}

impl Builder<'_> {
    fn add_to_prelude(&mut self, node: Arc<Node>) -> NodeId {
        let inputs: Vec<_> = self.prelude.map(Edge::full).into_iter().collect();
        *self
            .prelude
            .insert(self.lowered.graph.add(BodyId::ROOT, node, &inputs))
    }

    fn initialize(&mut self, scratch: &Buffer, value: u32, for_node: NodeId) {
        let fill = Fill {
            to: scratch.whole(),
            element: value.to_le_bytes()[..].into(),
            rows: None,
        };
        self.add_to_prelude(Arc::new(Node::at(
            Op::Fill(fill),
            self.survey.written[for_node].site,
        )));
    }

    /// Graph buffers that outlive the launch keep their alloc nodes.
    fn allocate_outputs(&mut self) {
        for (id, node) in self.survey.written.nodes() {
            if let Op::Alloc(buffer) = &node.op
                && buffer.placed().is_none()
                && self.survey.stores[&buffer.id()].home.is_none()
            {
                let planned = self.add_to_prelude(Arc::clone(self.survey.written.shared(id)));
                self.lowered.destinations[id.index()] = Some(Destination {
                    planned,
                    places: None,
                });
            }
        }
    }

    fn make_flags(&mut self, schedule: &Schedule) {
        let mut absorbed = Vec::new();
        for item in &schedule.items {
            item.task.walk(&mut |task| {
                if let Task::Resident(..) = task {
                    absorbed.extend(task.conditionals());
                }
            });
        }
        for node in absorbed {
            let condition = resident::conditional(node, self.survey).1;
            let flag = self.placement.scratch("a condition");
            // As with the driver, once for each launch; inside a loop a kernel resets it too.
            if let Some(default) = condition.default {
                self.initialize(&flag, default, node);
            }
            self.flags.insert(condition.id(), flag);
        }
    }

    /// Returns the nodes that follow no other.
    fn body(&mut self, schedule: &mut Schedule, written: BodyId, planned: BodyId) -> Vec<NodeId> {
        let conditions = self.survey.written.body(written).conditions.iter();
        let remaining = conditions.filter(|condition| !self.flags.contains_key(&condition.id()));
        self.lowered.graph.body_mut(planned).conditions = remaining.cloned().collect();
        let early = overlap(schedule, self.survey);
        let (mut ids, mut roots) = (Vec::new(), Vec::new());
        for (item, is_early) in schedule.items.iter_mut().zip(early) {
            let (node, members) = self.node(&mut item.task, is_early);
            let inputs: Vec<_> = item.inputs.iter().map(|input| input.edge(&ids)).collect();
            let id = self.lowered.graph.add(planned, node, &inputs);
            for (member, places) in members {
                self.lowered.destinations[member.index()] = Some(Destination {
                    planned: id,
                    places,
                });
            }
            roots.extend(inputs.is_empty().then_some(id));
            ids.push(id);
        }
        roots
    }

    /// The planned node, and the written ones whose work it does.
    fn node(&mut self, task: &mut Task, is_early: bool) -> (Arc<Node>, Vec<Origin>) {
        let written = self.survey.written;
        if let Some(only) = self.unchanged(task, is_early) {
            *task = Task::Kept(only);
        }
        match task {
            Task::Kept(id) => (Arc::clone(written.shared(*id)), vec![(*id, None)]),
            Task::Join => (Arc::new(Node::new(Op::Empty)), Vec::new()),
            Task::Conditional(id, bodies) => {
                let mut node = written[*id].clone();
                for (inner, body) in bodies.iter_mut().zip(node.op.bodies_mut()) {
                    let planned = self.lowered.graph.add_body();
                    self.body(inner, std::mem::replace(body, planned), planned);
                }
                (Arc::new(node), vec![(*id, None)])
            }
            Task::Stage(_) | Task::Resident(..) => {
                let (launch, members) = self.generate(task, is_early);
                let mut origins: Vec<_> = members
                    .into_iter()
                    .map(|(id, places)| (id, Some(places)))
                    .collect();
                origins.extend(
                    task.conditionals()
                        .into_iter()
                        .map(|id| (id, Some(Vec::new()))),
                );
                let op = launch.map(Op::Kernel).unwrap_or_else(|error| {
                    self.lowered
                        .refusals
                        .push((origins.iter().map(|origin| origin.0).collect(), error));
                    Op::Empty
                });
                let first = &written[origins[0].0];
                let label = first.label.clone().filter(|_| origins.len() == 1);
                (
                    Arc::new(Node {
                        label,
                        ..Node::at(op, first.site)
                    }),
                    origins,
                )
            }
        }
    }

    /// The one unit of a stage that no pass has changed.
    fn unchanged(&self, task: &Task, is_early: bool) -> Option<NodeId> {
        let Task::Stage(stage) = task else {
            return None;
        };
        let node = stage.lanes[0].members[0].node;
        let Role::Unit(unit) = &self.survey.roles[node.index()] else {
            return None;
        };
        let is_transfer = !matches!(self.survey.written[node].op, Op::Kernel(_));
        let gains = |store| {
            self.flags.contains_key(store) || is_transfer && self.survey.stores[store].is_on_host()
        };
        let is_coarse = crate::passes::coarsen::geometry(stage, self.survey)
            .blocks
            .is_none();
        (stage.members().count() == 1
            && !is_early
            && !is_coarse
            && !unit.touches.iter().any(|touch| gains(&touch.store)))
        .then_some(node)
    }
}
