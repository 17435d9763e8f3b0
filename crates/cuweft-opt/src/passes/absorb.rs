//! Absorb: runs a line of small stages, and the conditionals among them, as one resident kernel.
//!
//! Its blocks wait for each other at a barrier where the graph had an edge, so nothing need be known
//! of who touches what. The price is that it has few blocks: one, one cluster, or one to each
//! multiprocessor. The cheapest choice for each stretch of a line is found by dynamic programming.

use cuweft_ir::{BodyId, Condition, ConditionalKind, NodeId, Op, Test};
use rustc_hash::FxHashMap;

use super::{overlap, table};
use crate::cost::{self, Machine, Room};
use crate::schedule::{
    Item, MAX_THREADS, Member, Schedule, Scope, Size, Stage, Task, continues, likeness,
};
use crate::survey::{Role, Survey};

/// The longest pattern of stages that becomes a loop in the generated code.
pub(crate) const MAX_PERIOD: usize = 8;

/// How often a while body is taken to run.
const PASSES: f32 = 16.0;

/// The ways to run a task: as a node of its own, or in each scope.
const WAYS: [Option<Scope>; 5] = [
    None,
    Some(Scope::Block),
    Some(Scope::Cluster),
    Some(Scope::Grid(1)),
    Some(Scope::Grid(2)),
];

/// A task's time in each of the [`WAYS`], with the edge or barrier before it.
type Times = [f32; WAYS.len()];

const NEVER: f32 = f32::INFINITY;

impl Scope {
    /// The most blocks that it has; zero if the device lacks it.
    pub(crate) fn blocks(self, machine: &Machine) -> u32 {
        match (self, machine.architecture) {
            (Self::Block, _) => 1,
            // Only the large chips are sure to have sixteen multiprocessors that can form a cluster.
            (Self::Cluster, 90..110) if machine.multiprocessors >= 114 => 16,
            (Self::Cluster, 90..) if machine.multiprocessors >= 32 => 8,
            (Self::Grid(each), 70..)
                if each * MAX_THREADS <= machine.threads_per_multiprocessor =>
            {
                each * machine.multiprocessors
            }
            (Self::Cluster | Self::Grid(_), _) => 0,
        }
    }

    /// The blocks on each multiprocessor.
    pub(crate) fn resident(self) -> u32 {
        match self {
            Self::Block | Self::Cluster => 1,
            Self::Grid(each) => each,
        }
    }

    /// The time of a barrier, of a load and of starting.
    fn costs(self) -> [f32; 3] {
        match self {
            Self::Block => [cost::BLOCK_BARRIER, cost::NEAR_LOAD, 0.0],
            Self::Cluster => [cost::CLUSTER_BARRIER, cost::LOAD, cost::CLUSTER_LAUNCH],
            Self::Grid(each) => [
                cost::GRID_BARRIER * (each as f32).sqrt(),
                cost::LOAD,
                cost::GRID_LAUNCH,
            ],
        }
    }
}

#[derive(Default)]
struct Known {
    /// The times of the conditionals that have been looked at, so that nesting costs no more.
    times: FxHashMap<NodeId, Times>,
    /// For each node, how many of its bindings the table would serve if nothing were absorbed.
    tabled: FxHashMap<NodeId, usize>,
}

pub(crate) fn absorb(survey: &Survey<'_>, schedule: &mut Schedule) {
    let mut known = Known::default();
    for entry in table::entries(schedule, survey) {
        *known.tabled.entry(entry.node).or_default() += 1;
    }
    absorb_in(survey, schedule, BodyId::ROOT, &mut known);
}

fn absorb_in(survey: &Survey<'_>, schedule: &mut Schedule, body: BodyId, known: &mut Known) {
    let allowed = if body == BodyId::ROOT {
        std::convert::identity
    } else {
        inside_a_body
    };
    let times: Vec<_> = schedule
        .items
        .iter()
        .map(|item| allowed(times(&item.task, survey, known)))
        .collect();
    let continues = continues(&schedule.items);
    let (_, ways) = cheapest(&times, &continues);
    let mut items: Vec<Item> = Vec::new();
    let mut places = Vec::new();
    let mut filling = Filling::default();
    for (index, mut item) in std::mem::take(&mut schedule.items).into_iter().enumerate() {
        let extends = continues[index] && ways[index] == ways[index - 1];
        match (
            WAYS[ways[index]],
            items.last_mut().map(|last| &mut last.task),
        ) {
            (Some(_), Some(Task::Resident(_, tasks, _)))
                if extends && filling.take(&item.task, survey) =>
            {
                tasks.push(item.task)
            }
            (scope, _) => {
                if let Some(scope) = scope {
                    filling = Filling::default();
                    filling.take(&item.task, survey);
                    item.task = Task::Resident(scope, vec![item.task], None);
                }
                item.inputs
                    .iter_mut()
                    .for_each(|input| input.from = places[input.from]);
                item.inputs.sort_unstable();
                item.inputs.dedup();
                items.push(item);
            }
        }
        places.push(items.len() - 1);
    }
    for item in &mut items {
        match &mut item.task {
            Task::Resident(_, tasks, _) if matches!(tasks[..], [Task::Stage(_)]) => {
                item.task = tasks.remove(0)
            }
            Task::Conditional(node, bodies) => {
                let ids = survey.written[*node].op.bodies();
                bodies
                    .iter_mut()
                    .zip(ids)
                    .for_each(|(inner, &id)| absorb_in(survey, inner, id, known));
            }
            Task::Kept(_) | Task::Join | Task::Stage(_) | Task::Resident(..) => {}
        }
    }
    schedule.items = items;
}

/// The least total time, and each item's way to it.
fn cheapest(times: &[Times], continues: &[bool]) -> (f32, Vec<usize>) {
    let best = |totals: &Times| {
        (0..WAYS.len())
            .min_by(|&a, &b| totals[a].total_cmp(&totals[b]))
            .unwrap_or(0)
    };
    let mut totals = [0.0; WAYS.len()];
    let mut before = Vec::with_capacity(times.len());
    for (own, &continues) in times.iter().zip(continues) {
        let (previous, mut came_from) = (totals, [best(&totals); WAYS.len()]);
        for (way, scope) in WAYS.into_iter().enumerate() {
            let start = scope
                .map(Scope::costs)
                .map_or(0.0, |[barrier, _, launch]| cost::EDGE + launch - barrier);
            let afresh = previous[came_from[way]] + start;
            if continues && previous[way] < afresh {
                came_from[way] = way;
            }
            totals[way] = own[way]
                + if continues {
                    afresh.min(previous[way])
                } else {
                    afresh
                };
        }
        before.push(came_from);
    }
    let mut way = best(&totals);
    let total = totals[way];
    let step_back = |came_from: &[usize; WAYS.len()]| {
        let earlier = came_from[way];
        std::mem::replace(&mut way, earlier)
    };
    let mut ways: Vec<_> = before.iter().rev().map(step_back).collect();
    ways.reverse();
    (total, ways)
}

fn times(task: &Task, survey: &Survey<'_>, known: &mut Known) -> Times {
    let only_apart = |time| WAYS.map(|way| way.map_or(time, |_| NEVER));
    match task {
        Task::Stage(stage) => WAYS.map(|way| match way {
            None => time_apart(stage, survey, known),
            Some(scope) => time_in(stage, scope, survey).unwrap_or(NEVER),
        }),
        Task::Conditional(node, _) if let Some(&times) = known.times.get(node) => times,
        Task::Conditional(node, bodies) => {
            let times = conditional_times(task, *node, bodies, survey, known);
            *known.times.entry(*node).or_insert(times)
        }
        Task::Kept(_) | Task::Resident(..) => only_apart(cost::EDGE),
        Task::Join => only_apart(0.0),
    }
}

/// The driver refuses cooperative launches in a body under some of its settings.
fn inside_a_body(times: Times) -> Times {
    std::array::from_fn(|way| {
        if matches!(WAYS[way], Some(Scope::Grid(_))) {
            NEVER
        } else {
            times[way]
        }
    })
}

/// A node that follows parameters is taken to be updated before each launch. A resident kernel
/// takes all of its members' arguments in one update.
fn time_apart(stage: &Stage, survey: &Survey<'_>, known: &Known) -> f32 {
    let is_updated = |member: &Member| {
        survey.written.body_of(member.node) == BodyId::ROOT
            && survey.written[member.node].bindings.len()
                > *known.tabled.get(&member.node).unwrap_or(&0)
    };
    let update = if stage.members().any(is_updated) {
        cost::UPDATE
    } else {
        0.0
    };
    let edge = if overlap::leaves_room(stage, survey) {
        cost::EARLY_EDGE
    } else {
        cost::EDGE
    };
    edge + update + stage.time(&survey.machine)
}

fn time_in(stage: &Stage, scope: Scope, survey: &Survey<'_>) -> Option<f32> {
    let machine = &survey.machine;
    let most = Some(scope.blocks(machine)).filter(|&blocks| blocks > 0)?;
    let [barrier, load, _] = scope.costs();
    let room = Room {
        multiprocessors: most / scope.resident(),
        resident: stage.teams_in(most) * scope.resident(),
        load,
    };
    let (blocks, demand) = (stage.blocks(), stage.demand());
    // Work of unknown length must get as much of the device as it would have had alone.
    let alone = machine.room(stage.team);
    let is_uncrowded =
        room.resident * stage.team <= 256 || room.multiprocessors == alone.multiprocessors;
    let has_its_share =
        is_uncrowded && (blocks <= room.capacity() || room.capacity() >= alone.capacity());
    let dealt_out = if blocks > room.capacity() {
        cost::FIXED_SHARES
    } else {
        1.0
    };
    let prologue = stage
        .prologue
        .as_ref()
        .map_or(0.0, |lane| lane.demand.time(1, room));
    ((has_its_share || !demand.is_open_ended) && stage.can_share_blocks(scope.resident(), survey))
        .then(|| barrier + prologue + demand.time(blocks, room) * dealt_out)
}

fn conditional_times(
    task: &Task,
    node: NodeId,
    bodies: &[Schedule],
    survey: &Survey<'_>,
    known: &mut Known,
) -> Times {
    let Op::Conditional(conditional) = &survey.written[node].op else {
        unreachable!("{node} owns the bodies")
    };
    let mut pass = [0f32; WAYS.len()];
    for body in bodies {
        let inner: Vec<_> = body
            .items
            .iter()
            .map(|item| times(&item.task, survey, known))
            .collect();
        let as_nodes: Vec<_> = inner.iter().copied().map(inside_a_body).collect();
        let continues = continues(&body.items);
        let apart = cost::CONDITIONAL + cheapest(&as_nodes, &continues).0;
        let is_line = continues.iter().skip(1).all(|&continues| continues);
        for (way, scope) in WAYS.into_iter().enumerate() {
            let absorbed =
                |scope: Scope| inner.iter().map(|times| times[way]).sum::<f32>() + scope.costs()[1];
            // Nobody knows how often it runs, so every single pass must gain.
            let gaining = |time| if is_line && time < apart { time } else { NEVER };
            pass[way] = pass[way].max(scope.map(absorbed).map_or(apart, gaining));
        }
    }
    let passes = if conditional.kind == ConditionalKind::While {
        PASSES
    } else {
        1.0
    };
    let can_move = pass[1..].iter().any(|time| time.is_finite())
        && conditional.device == survey.machine.device
        && survey.history.slack(node).wall.is_none()
        && matches!(&conditional.test, Test::Condition(condition) if is_set_by_units(condition, survey))
        && !(conditional.kind == ConditionalKind::While && reads_host_memory(task, survey))
        && Filling::default().take(task, survey);
    std::array::from_fn(|way| {
        if way == 0 || can_move {
            pass[way] * passes
        } else {
            NEVER
        }
    })
}

/// A loop may be polling such memory, and only the start of a kernel is sure to see it afresh.
pub(crate) fn reads_host_memory(task: &Task, survey: &Survey<'_>) -> bool {
    let mut reads = false;
    task.for_each_stage(|stage| {
        let mut touches = stage
            .members()
            .flat_map(|member| &survey.unit(member.node).touches);
        reads |= touches.any(|touch| touch.reads() && survey.stores[&touch.store].is_on_host());
    });
    reads
}

/// Whether every setter of a condition can be made to store it in memory instead.
pub(crate) fn is_set_by_units(condition: &Condition, survey: &Survey<'_>) -> bool {
    let store = &survey.stores[&condition.id()];
    let has_value = condition.default.is_some() || !store.writers.is_empty();
    let is_rewritable = |setter: &NodeId| match &survey.roles[setter.index()] {
        Role::Unit(unit) if unit.stays.is_none() => unit
            .touches
            .iter()
            .filter(|touch| touch.store == condition.id())
            .all(|touch| unit.access(touch).is_sole),
        Role::Unit(_) | Role::Wall(_) | Role::Dead(_) | Role::Nothing => false,
    };
    has_value
        && !store.escapes
        && store.readers.is_empty()
        && store.writers.iter().all(is_rewritable)
}

/// The size of a resident kernel as it takes on tasks.
#[derive(Default)]
struct Filling {
    size: Size,
    likenesses: Vec<u64>,
}

impl Filling {
    /// Adds the task, and returns whether all still fit. Stages that keep up a pattern share code.
    fn take(&mut self, task: &Task, survey: &Survey<'_>) -> bool {
        task.walk(&mut |inner| {
            // For the pointer to a condition, and for padding.
            self.size.argument_bytes += 8;
            let Task::Stage(stage) = inner else {
                return self.size.argument_bytes += 24;
            };
            let mix = |all: u64, lane| all.rotate_left(7) ^ likeness(lane, survey);
            self.likenesses
                .push(stage.all_lanes().fold(stage.blocks().into(), mix));
            let repeats = |period: usize| {
                let recent = self
                    .likenesses
                    .len()
                    .checked_sub(3 * period)
                    .map(|start| &self.likenesses[start..]);
                recent.is_some_and(|recent| recent[period..] == recent[..2 * period])
            };
            let size = stage.size(survey);
            self.size = self.size
                + Size {
                    lines: if (1..=MAX_PERIOD).any(repeats) {
                        0
                    } else {
                        size.lines
                    },
                    ..size
                };
        });
        self.size.excess(survey).is_none()
    }
}
