//! Turns a schedule into a graph, generating and loading its kernels.

mod cache;
mod hazards;
mod kernel;
mod lanes;
pub(crate) mod record;
pub(crate) mod resident;
pub(crate) mod table;
mod turn;

use std::collections::BTreeMap;
use std::sync::Arc;

use cuweft_ir::{BodyId, Buffer, Edge, Fill, Graph, Kernel, Node, NodeId, Op};
use cuweft_ptx::compose::Place;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::passes::arena::Placement;
use crate::passes::overlap::overlap;
use crate::passes::warm;
use crate::schedule::{Schedule, Task};
use crate::survey::unit::StoreId;
use crate::survey::{Role, Survey};
use crate::{Devices, parallel};
use hazards::Hazards;
use kernel::{Order, Pending, Recipes};
use lanes::Flags;
use table::{Table, Tabled};
use turn::Turn;

/// Where a written node went.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Destination {
    pub planned: NodeId,
    /// If it is part of a generated kernel, the place of each of its parameters there.
    pub places: Option<Vec<Place>>,
}

/// None for a node that was dropped, and one for each pass of an unrolled loop.
pub(crate) type Destinations = SmallVec<[Destination; 1]>;

/// A kernel that was made for a plan.
pub(crate) struct Generated {
    pub kernel: Kernel,
    pub ptx: Arc<str>,
    /// The threads in each of its blocks.
    pub threads: u32,
}

impl Generated {
    /// How many of its blocks one multiprocessor holds.
    pub(crate) fn resident(&self, devices: &dyn Devices) -> u32 {
        devices.blocks_per_multiprocessor(&self.kernel, self.threads, 0)
    }
}

pub(crate) struct Lowered {
    pub graph: Graph,
    /// In the order of first use.
    pub generated: Vec<Generated>,
    /// For each generated kernel's node and each fill, the written node that it is blamed on.
    pub blamed: FxHashMap<NodeId, NodeId>,
    pub destinations: Vec<Destinations>,
    pub tabled: Tabled,
    /// The written nodes of each kernel that the device refused, and why it did.
    pub refusals: Vec<(Vec<NodeId>, String)>,
}

/// A planned node that waits for its kernel, with the written nodes whose work it does.
type Waiting = (NodeId, Pending, Vec<NodeId>);

struct Builder<'a> {
    survey: &'a Survey<'a>,
    placement: &'a mut Placement,
    hazards: Hazards,
    flags: Flags,
    /// In an unrolled loop, the pass that is being lowered.
    turn: Option<Turn>,
    table: Table,
    retained: Vec<StoreId>,
    recipes: Recipes<'a>,
    pending: Vec<Waiting>,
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
    let loaded = Mutex::new(BTreeMap::new());
    let compile = |(place, name, recipe): Order| {
        let ptx = tracing::trace_span!("compose", name).in_scope(|| recipe.ptx(&name).into());
        let generated = (devices.compile(devices.main(), &name, &ptx)).map(|kernel| Generated {
            kernel,
            ptx,
            threads: recipe.threads,
        });
        loaded.lock().insert(place, generated);
    };
    let (mut lowered, waiting) = parallel::with_helpers(compile, |compile| {
        build(survey, schedule, placement, compile)
    });
    let loaded = loaded.into_inner();
    for (id, pending, origins) in waiting {
        let generated = loaded[&pending.recipe].as_ref().map_err(String::clone);
        match generated.and_then(|one| pending.launch(&one.kernel, devices, &survey.machine)) {
            Ok(launch) => lowered.graph.node_mut(id).op = Op::Kernel(launch),
            Err(error) => lowered.refusals.push((origins, error)),
        }
    }
    lowered.generated = loaded.into_values().flatten().collect();
    lowered
}

/// An empty node that saves edges.
pub(crate) fn join() -> Node {
    Node::new(Op::Empty)
}

/// A node that does the work of `members` written ones, and is blamed on `first`.
pub(crate) fn stand_in(op: Op, first: &Node, members: usize) -> Node {
    Node {
        label: first.label.clone().filter(|_| members == 1),
        ..Node::at(op, first.site)
    }
}

fn build(
    survey: &Survey<'_>,
    schedule: &mut Schedule,
    placement: &mut Placement,
    compile: &mut dyn FnMut(Order),
) -> (Lowered, Vec<Waiting>) {
    let _span = tracing::trace_span!("generate").entered();
    let mut graph = Graph::default();
    graph.attachments.clone_from(&survey.written.attachments);
    let mut builder = Builder {
        survey,
        hazards: Hazards::new(placement),
        retained: cache::retained(schedule, survey),
        table: Table::default(),
        placement,
        flags: Flags::default(),
        turn: None,
        recipes: Recipes {
            places: FxHashMap::default(),
            compile,
        },
        pending: Vec::new(),
        prelude: None,
        lowered: Lowered {
            graph,
            generated: Vec::new(),
            blamed: FxHashMap::default(),
            destinations: vec![Destinations::new(); survey.written.node_slots()],
            tabled: Tabled::default(),
            refusals: Vec::new(),
        },
    };
    builder.allocate_outputs();
    builder.make_flags(schedule);
    builder.make_table(schedule);
    let roots = builder.body(schedule, BodyId::ROOT, BodyId::ROOT);
    for root in roots {
        builder
            .prelude
            .into_iter()
            .for_each(|last| builder.lowered.graph.add_edge(Edge::full(last), root));
    }
    (builder.lowered, builder.pending)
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
        self.add_helper(Op::Fill(fill), for_node);
    }

    /// Adds to the prelude a node that serves a written one.
    fn add_helper(&mut self, op: Op, for_node: NodeId) -> NodeId {
        let site = self.survey.written[for_node].site;
        let planned = self.add_to_prelude(Arc::new(Node::at(op, site)));
        self.lowered.blamed.insert(planned, for_node);
        planned
    }

    /// Graph buffers that outlive the launch keep their alloc nodes.
    fn allocate_outputs(&mut self) {
        for (id, node) in self.survey.written.nodes() {
            if let Op::Alloc(buffer) = &node.op
                && buffer.placed().is_none()
                && self.survey.stores[&buffer.id()].home.is_none()
            {
                let planned = self.add_to_prelude(Arc::clone(self.survey.written.shared(id)));
                self.lowered.destinations[id.index()].push(Destination {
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
            let flag = self.placement.scratch("a condition", 4);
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
        let first = (schedule.unrolled).map(|unrolled| Turn::first(unrolled, self.placement));
        let period = schedule.one_pass().len();
        for (item, is_early) in schedule.items.iter_mut().zip(early) {
            self.turn = (first.as_ref()).map(|first| first.later((ids.len() / period) as u32));
            let inputs: Vec<_> = item.inputs.iter().map(|input| input.edge(&ids)).collect();
            let id = self.add(&mut item.task, is_early, planned, &inputs);
            roots.extend(inputs.is_empty().then_some(id));
            ids.push(id);
        }
        roots
    }

    fn add(&mut self, task: &mut Task, is_early: bool, body: BodyId, inputs: &[Edge]) -> NodeId {
        let written = self.survey.written;
        if let Some(only) = self.unchanged(task, is_early, body) {
            *task = Task::Kept(only);
        }
        let (origin, node) = match task {
            Task::Kept(id) => (*id, Arc::clone(written.shared(*id))),
            Task::Conditional(id, bodies) => {
                let mut node = written[*id].clone();
                for (inner, body) in bodies.iter_mut().zip(node.op.bodies_mut()) {
                    let planned = self.lowered.graph.add_body();
                    self.body(inner, std::mem::replace(body, planned), planned);
                }
                (*id, Arc::new(node))
            }
            Task::Join => return self.lowered.graph.add(body, join(), inputs),
            Task::Stage(_) | Task::Resident(..) => {
                return self.add_generated(task, is_early, body, inputs);
            }
        };
        let planned = self.lowered.graph.add(body, node, inputs);
        self.lowered.destinations[origin.index()].push(Destination {
            planned,
            places: None,
        });
        planned
    }

    /// The node is empty until its kernel has been compiled.
    fn add_generated(
        &mut self,
        task: &Task,
        is_early: bool,
        body: BodyId,
        inputs: &[Edge],
    ) -> NodeId {
        let mut pending = self.generate(task, is_early);
        let mut members = std::mem::take(&mut pending.record.members);
        members.extend(task.conditionals().into_iter().map(|id| (id, Vec::new())));
        let first = members[0].0;
        let node = stand_in(Op::Empty, &self.survey.written[first], members.len());
        let planned = self.lowered.graph.add(body, node, inputs);
        self.lowered.blamed.insert(planned, first);
        self.pending.push((
            planned,
            pending,
            members.iter().map(|member| member.0).collect(),
        ));
        for (id, places) in members {
            self.lowered.destinations[id.index()].push(Destination {
                planned,
                places: Some(places),
            });
        }
        planned
    }

    /// The one unit of a stage that no pass has changed.
    fn unchanged(&self, task: &Task, is_early: bool, body: BodyId) -> Option<NodeId> {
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
        // Warming alone is worth compiling for only where the kernel may run many times.
        let is_warmed = body != BodyId::ROOT && warm::is_much_faster(stage, self.survey);
        (stage.members().count() == 1
            && !is_warmed
            && self.table.cells_of(node).is_empty()
            && !is_early
            && self.turn.is_none()
            && !is_coarse
            && !unit.touches.iter().any(|touch| gains(&touch.store)))
        .then_some(node)
    }
}
