//! A graph as it will run.

mod aliases;
mod free_arguments;
pub(crate) mod guards;
pub(crate) mod history;
mod refresh;
pub(crate) mod report;
mod stored;

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use cuweft_ir::verify::{Invalid, Verified};
use cuweft_ir::{Addresses, Arena, BodyId, DeviceKind, EdgeKind, Graph, Kernel, Node, NodeId, Op};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::lower::table::Tabled;
use crate::lower::{Destination, Destinations, Generated, Lowered, lower};
use crate::passes::{self, Planned, arena};
use crate::races::Watch;
use crate::schedule::Treatment;
use crate::survey::unit::StoreId;
use crate::survey::{Role, Survey, Why};
use crate::{Devices, Level, Options};
use aliases::Aliases;
use guards::Guard;
use history::History;
use report::Report;

pub use free_arguments::ArgumentPlace;
pub use refresh::Stale;

/// A graph as it will run.
pub struct Plan {
    graph: Verified,
    arenas: Vec<Arena>,
    generated: Vec<Generated>,
    /// For each generated kernel's node and each fill, the written node that it is blamed on.
    blamed: FxHashMap<NodeId, NodeId>,
    options: Options,
    history: History,
    /// By written node. This and the next are empty unless it is rewritten.
    destinations: Vec<Destinations>,
    holds: Vec<Hold>,
    tabled: Tabled,
    /// By planned node, if it is rewritten.
    origins: Vec<SmallVec<[NodeId; 4]>>,
    aliases: Aliases,
    watch: Watch,
    /// `Err` says why no pass ran.
    report: Result<Report, &'static str>,
    /// Where it was read from, if it was not made.
    file: Option<PathBuf>,
}

/// How much of a written node the plan rests on.
enum Hold {
    /// Nothing: its planned node follows it.
    Nothing,
    /// Its footprint.
    Footprint(Box<Guard>),
    /// All of it, since it is gone.
    Everything(Arc<Node>),
}

impl Hold {
    fn footprint(node: &Arc<Node>, written: guards::Written) -> Self {
        Self::Footprint(Box::new(Guard::new(node, written)))
    }
}

impl Plan {
    /// Plans a graph. `previous` is the plan that has gone stale, for a graph with the same ids.
    ///
    /// Pinned graph buffers, and those without a free node, keep their memory nodes or their
    /// address. Every other graph buffer inside a conditional goes into an arena at every level.
    pub fn new(
        written: &Verified,
        options: &Options,
        devices: &dyn Devices,
        previous: Option<&Plan>,
    ) -> Result<Self, Invalid> {
        let _span = tracing::debug_span!("plan", level = %options.level).entered();
        if let Some(why) = reason_to_leave(written, options) {
            return Ok(Self::as_written(written, options, why));
        }
        let mut history = previous
            .map(|previous| previous.history_up_to(written))
            .unwrap_or_default();
        history.read_bindings(written);
        let device = devices.info(devices.main());
        loop {
            let mut survey = Survey::new(written, options, &device, &history);
            let mut planned = passes::run(&mut survey);
            let lowered = lower(
                &survey,
                &mut planned.schedule,
                &mut planned.placement,
                devices,
            );
            if lowered.refusals.is_empty() {
                return Self::assemble(&survey, planned, lowered);
            }
            for (nodes, error) in lowered.refusals {
                nodes
                    .into_iter()
                    .for_each(|node| history.wall_off(node, Why::Refused(error.clone())));
            }
        }
    }

    fn as_written(written: &Verified, options: &Options, why: &'static str) -> Self {
        let in_a_body = written
            .lone_nodes()
            .filter_map(|(id, node)| match &node.op {
                Op::Alloc(buffer)
                    if written.body_of(id) != BodyId::ROOT && buffer.placed().is_none() =>
                {
                    Some(arena::alone(buffer))
                }
                _ => None,
            });
        Self {
            graph: written.clone(),
            arenas: in_a_body.collect(),
            generated: Vec::new(),
            blamed: FxHashMap::default(),
            options: options.clone(),
            history: History::default(),
            destinations: Vec::new(),
            holds: Vec::new(),
            origins: Vec::new(),
            tabled: Tabled::default(),
            aliases: Aliases::default(),
            watch: Watch::default(),
            report: Err(why),
            file: None,
        }
    }

    fn assemble(survey: &Survey<'_>, planned: Planned, lowered: Lowered) -> Result<Self, Invalid> {
        let _span = tracing::trace_span!("guard").entered();
        let Lowered {
            graph,
            generated,
            blamed,
            destinations,
            tabled,
            refusals: _,
        } = lowered;
        let holds = holds(survey, &planned, &graph, &destinations);
        let aliases = aliases(
            survey.written,
            survey.history,
            &holds,
            tied(survey, &planned),
        );
        let report = Ok(Report::new(survey, &planned.schedule, planned.separations));
        let mut arenas = planned.placement.0;
        arenas.retain(|arena| !arena.offsets.is_empty());
        Ok(Self {
            origins: origins(survey.written, &destinations, graph.node_slots()),
            graph: verified(graph, survey.machine.device.kind, &arenas)?,
            arenas,
            generated,
            blamed,
            options: survey.options.clone(),
            history: survey.history.clone(),
            destinations,
            holds,
            tabled,
            aliases,
            watch: Watch::default(),
            report,
            file: None,
        })
    }

    /// Its history, with the changes that led to `written`.
    fn history_up_to(&self, written: &Verified) -> History {
        let mut history = self.history.clone();
        for (id, node) in written.nodes() {
            match self.hold(id) {
                Hold::Footprint(guard) => history.learn(id, &guard.planned, node),
                Hold::Everything(planned) if planned.op.kind().can_be_disabled() => {
                    history.learn(id, planned, node)
                }
                Hold::Everything(_) | Hold::Nothing => {}
            }
        }
        history
    }

    /// The graph to lower.
    pub fn graph(&self) -> &Verified {
        &self.graph
    }

    /// The memory for its graph buffers.
    pub fn arenas(&self) -> &[Arena] {
        &self.arenas
    }

    /// The module of a kernel, if that was generated for this plan.
    pub fn ptx_of(&self, kernel: &Kernel) -> Option<&str> {
        let own = self.generated.iter().find(|own| own.kernel == *kernel);
        own.map(|own| &*own.ptx)
    }

    /// Whether the passes ran, so that its nodes have other ids than the written ones.
    pub fn is_rewritten(&self) -> bool {
        self.report.is_ok()
    }

    /// The planned nodes that do a written node's work; none if it was dropped.
    pub fn destinations(&self, written: NodeId) -> Vec<NodeId> {
        (self.destinations_of(written).iter().map(|to| to.planned)).collect()
    }

    fn destinations_of(&self, written: NodeId) -> Cow<'_, [Destination]> {
        match self.destinations.get(written.index()) {
            Some(destinations) => Cow::Borrowed(destinations),
            None if self.is_rewritten() || self.graph.kind(written).is_none() => Cow::default(),
            None => Cow::Owned(vec![Destination {
                planned: written,
                places: None,
            }]),
        }
    }

    fn hold(&self, written: NodeId) -> &Hold {
        self.holds.get(written.index()).unwrap_or(&Hold::Nothing)
    }

    /// The written nodes whose work a planned node does.
    pub fn origins(&self, planned: NodeId) -> Vec<NodeId> {
        match self.is_rewritten() {
            true => self.origins[planned.index()].to_vec(),
            false => vec![planned],
        }
    }
}

/// Why no pass may run.
fn reason_to_leave(written: &Verified, options: &Options) -> Option<&'static str> {
    if options.level == Level::None {
        return Some("the optimizer's level is none");
    }
    (options.max_nodes.is_some_and(|most| written.len() > most))
        .then_some("it has more nodes than the options allow")
}

/// Graph buffers that are pinned or in an arena need no memory nodes.
fn verified(graph: Graph, back_end: DeviceKind, arenas: &[Arena]) -> Result<Verified, Invalid> {
    let mut addresses = Addresses::default();
    for (buffer, _) in arenas.iter().flat_map(|arena| &arena.offsets) {
        addresses.insert(buffer, 0);
    }
    for (_, node) in graph.nodes() {
        node.op.for_each_view(|view, _| {
            if view.buffer.is_graph_buffer() && view.buffer.placed().is_some() {
                addresses.insert(&view.buffer, 0);
            }
        });
    }
    Verified::placed(graph, back_end, &addresses)
}

fn origins(
    written: &Verified,
    destinations: &[Destinations],
    planned_slots: usize,
) -> Vec<SmallVec<[NodeId; 4]>> {
    let mut origins = vec![SmallVec::new(); planned_slots];
    for (id, _) in written.nodes() {
        destinations[id.index()]
            .iter()
            .for_each(|to| origins[to.planned.index()].push(id));
    }
    origins
}

fn holds(
    survey: &Survey<'_>,
    planned: &Planned,
    graph: &Graph,
    destinations: &[Destinations],
) -> Vec<Hold> {
    let is_kept = |id: NodeId| {
        destinations[id.index()]
            .first()
            .is_some_and(|to| to.places.is_none())
    };
    let mut holds: Vec<_> = destinations.iter().map(|_| Hold::Nothing).collect();
    for (id, node) in survey.written.nodes() {
        holds[id.index()] = match &survey.roles[id.index()] {
            Role::Unit(unit) | Role::Dead(unit) => {
                Hold::footprint(survey.written.shared(id), guards::written_by(unit))
            }
            Role::Wall(_) if is_kept(id) && node.op.bodies().is_empty() => Hold::Nothing,
            Role::Wall(_) | Role::Nothing => {
                Hold::Everything(Arc::clone(survey.written.shared(id)))
            }
        };
    }
    // A kernel that starts early takes it that the one before writes only what it did when planned.
    let leads = |id: NodeId| {
        let from = destinations[id.index()][0].planned;
        let is_early = |&to: &NodeId| {
            graph
                .edge(from, to)
                .is_some_and(|kind| kind != EdgeKind::Full)
        };
        graph.outputs(from).iter().any(is_early)
    };
    for &id in planned
        .solitary
        .iter()
        .filter(|&&id| is_kept(id) && !leads(id))
    {
        let op = &survey.written[id].op;
        let mut is_private = history::views(op)
            .iter()
            .any(|view| view.1.buffer.is_graph_buffer());
        op.for_each_condition(|_| is_private = true);
        if !is_private {
            holds[id.index()] = Hold::Nothing;
        }
    }
    holds
}

fn aliases(
    written: &Verified,
    history: &History,
    holds: &[Hold],
    tied: FxHashSet<StoreId>,
) -> Aliases {
    let mut aliases = Aliases::default();
    aliases.tied = tied;
    for (id, node) in written.nodes() {
        if let Hold::Footprint(guard) = &holds[id.index()] {
            (guard.usages(&node.op, history.slack(id))).for_each(|usage| aliases.add(usage));
        }
    }
    aliases
}

/// The lasting stores whose contents travel on the chip.
fn tied(survey: &Survey<'_>, planned: &Planned) -> FxHashSet<StoreId> {
    let mut tied = FxHashSet::default();
    for item in &planned.schedule.items {
        item.task.for_each_stage(|stage| {
            let touches = stage.members().flat_map(|member| {
                survey
                    .unit(member.node)
                    .touches
                    .iter()
                    .zip(&member.treatments)
            });
            let on_chip = touches.filter(|(touch, treatment)| {
                **treatment != Treatment::Memory && survey.stores[&touch.store].home.is_none()
            });
            tied.extend(on_chip.map(|(touch, _)| touch.store));
        });
    }
    tied
}
