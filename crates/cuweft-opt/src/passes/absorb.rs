//! Absorb: runs a line of small stages, and the conditionals among them, as one resident kernel.
//!
//! Its blocks wait for each other at a barrier where the graph had an edge, so nothing need be known
//! of who touches what. The price is that it has few blocks: one, one cluster, or one to each
//! multiprocessor. The cheapest choice for each stretch of a line is found by dynamic programming.

use cuweft_ir::{BodyId, Condition, ConditionalKind, EdgeKind, NodeId, Op, Test};

use crate::cost::{self, Machine, Room};
use crate::schedule::{Input, Item, Schedule, Scope, Size, Stage, Task, likeness};
use crate::survey::{Role, Survey};

/// The longest pattern of stages that becomes a loop in the generated code.
pub(crate) const MAX_PERIOD: usize = 8;

/// How often a while body is taken to run.
const PASSES: f32 = 16.0;

/// The ways to run a task: as a node of its own, or in each scope.
const WAYS: [Option<Scope>; 4] = [
    None,
    Some(Scope::Block),
    Some(Scope::Cluster),
    Some(Scope::Grid),
];

/// A task's time in each of the [`WAYS`], with the edge or barrier before it.
type Times = [f32; 4];

const NEVER: f32 = f32::INFINITY;

impl Scope {
    /// The most blocks that it has; zero if the device lacks it.
    pub(crate) fn blocks(self, machine: &Machine) -> u32 {
        match (self, machine.architecture) {
            (Self::Block, _) => 1,
            // Only the large chips are sure to have sixteen multiprocessors that can form a cluster.
            (Self::Cluster, 90..110) if machine.multiprocessors >= 114 => 16,
            (Self::Cluster, 90..) if machine.multiprocessors >= 32 => 8,
            (Self::Grid, 70..) => machine.multiprocessors,
            (Self::Cluster | Self::Grid, _) => 0,
        }
    }

    /// The time of a barrier, of a load and of starting.
    fn costs(self) -> [f32; 3] {
        match self {
            Self::Block => [cost::BLOCK_BARRIER, cost::NEAR_LOAD, 0.0],
            Self::Cluster => [cost::CLUSTER_BARRIER, cost::LOAD, cost::CLUSTER_LAUNCH],
            Self::Grid => [cost::GRID_BARRIER, cost::LOAD, cost::GRID_LAUNCH],
        }
    }
}

pub(crate) fn absorb(survey: &Survey<'_>, schedule: &mut Schedule, body: BodyId) {
    let times: Vec<_> = schedule
        .items
        .iter()
        .map(|item| times(&item.task, survey, body))
        .collect();
    let continues = continues(schedule);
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
            (Some(_), Some(Task::Resident(_, tasks)))
                if extends && filling.take(&item.task, survey) =>
            {
                tasks.push(item.task)
            }
            (scope, _) => {
                if let Some(scope) = scope {
                    filling = Filling::default();
                    filling.take(&item.task, survey);
                    item.task = Task::Resident(scope, vec![item.task]);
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
            Task::Resident(_, tasks) if matches!(tasks[..], [Task::Stage(_)]) => {
                item.task = tasks.remove(0)
            }
            Task::Conditional(node, bodies) => {
                let ids = survey.written[*node].op.bodies();
                bodies
                    .iter_mut()
                    .zip(ids)
                    .for_each(|(inner, &id)| absorb(survey, inner, id));
            }
            Task::Kept(_) | Task::Join | Task::Stage(_) | Task::Resident(..) => {}
        }
    }
    schedule.items = items;
}

/// For each item, whether it follows only the one before, and nothing else does.
fn continues(schedule: &Schedule) -> Vec<bool> {
    let mut followers = vec![0; schedule.items.len()];
    schedule
        .items
        .iter()
        .flat_map(|item| &item.inputs)
        .for_each(|input| followers[input.from] += 1);
    let continues = |(index, item): (usize, &Item)| matches!(item.inputs[..], [Input { from, kind: EdgeKind::Full }] if from + 1 == index && followers[from] == 1);
    schedule.items.iter().enumerate().map(continues).collect()
}

/// The least total time, and each item's way to it.
fn cheapest(times: &[Times], continues: &[bool]) -> (f32, Vec<usize>) {
    let best = |totals: &Times| {
        (0..WAYS.len())
            .min_by(|&a, &b| totals[a].total_cmp(&totals[b]))
            .unwrap_or(0)
    };
    let mut totals = [0.0; 4];
    let mut before = Vec::with_capacity(times.len());
    for (own, &continues) in times.iter().zip(continues) {
        let (previous, mut came_from) = (totals, [best(&totals); 4]);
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
    let step_back = |came_from: &[usize; 4]| {
        let earlier = came_from[way];
        std::mem::replace(&mut way, earlier)
    };
    let mut ways: Vec<_> = before.iter().rev().map(step_back).collect();
    ways.reverse();
    (total, ways)
}

fn times(task: &Task, survey: &Survey<'_>, body: BodyId) -> Times {
    let mut times = match task {
        Task::Stage(stage) => WAYS.map(|way| match way {
            None => cost::EARLY_EDGE + stage.time(&survey.machine),
            Some(scope) => time_in(stage, scope, survey).unwrap_or(NEVER),
        }),
        Task::Conditional(node, bodies) => conditional_times(task, *node, bodies, survey),
        Task::Kept(_) | Task::Resident(..) => [cost::EDGE, NEVER, NEVER, NEVER],
        Task::Join => [0.0, NEVER, NEVER, NEVER],
    };
    // The driver refuses cooperative launches in a body under some of its settings.
    if body != BodyId::ROOT {
        times[3] = NEVER;
    }
    times
}

fn time_in(stage: &Stage, scope: Scope, survey: &Survey<'_>) -> Option<f32> {
    let machine = &survey.machine;
    let multiprocessors = Some(scope.blocks(machine)).filter(|&blocks| blocks > 0)?;
    let [barrier, load, _] = scope.costs();
    let room = Room {
        multiprocessors,
        resident: stage.teams_in(multiprocessors),
        load,
    };
    let (blocks, demand) = (stage.blocks(), stage.demand());

    // Work of unknown length must get as much of the device as it would have had alone.
    let has_its_share = room.resident * stage.team <= 256
        || room.resident <= blocks.div_ceil(machine.multiprocessors);
    let is_foreseeable = !demand.is_open_ended || has_its_share && blocks <= room.capacity();
    let prologue = stage
        .prologue
        .as_ref()
        .map_or(0.0, |lane| lane.demand.time(1, room));
    (is_foreseeable && stage.can_share_blocks(survey))
        .then(|| barrier + prologue + demand.time(blocks, room))
}

fn conditional_times(task: &Task, node: NodeId, bodies: &[Schedule], survey: &Survey<'_>) -> Times {
    let Op::Conditional(conditional) = &survey.written[node].op else {
        unreachable!("{node} owns the bodies")
    };
    let mut pass = [0f32; 4];
    let mut loses = [false; 4];
    for body in bodies {
        let inner: Vec<_> = body
            .items
            .iter()
            .map(|item| times(&item.task, survey, BodyId::ROOT))
            .collect();
        let as_nodes: Vec<_> = inner
            .iter()
            .map(|&[apart, block, cluster, _]| [apart, block, cluster, NEVER])
            .collect();
        let apart = cost::CONDITIONAL + cheapest(&as_nodes, &continues(body)).0;
        let is_line = continues(body).iter().skip(1).all(|&continues| continues);
        for (way, scope) in WAYS.into_iter().enumerate() {
            let time = scope.map_or(apart, |scope| {
                inner.iter().map(|times| times[way]).sum::<f32>() + scope.costs()[1]
            });
            pass[way] = pass[way].max(time);
            loses[way] |= scope.is_some() && (time >= apart || !is_line);
        }
    }
    let passes = if conditional.kind == ConditionalKind::While {
        PASSES
    } else {
        1.0
    };
    let can_move = conditional.device == survey.machine.device
        && matches!(&conditional.test, Test::Condition(condition) if is_set_by_units(condition, survey))
        && Filling::default().take(task, survey);
    std::array::from_fn(|way| {
        if way > 0 && (loses[way] || !can_move) {
            NEVER
        } else {
            pass[way] * passes
        }
    })
}

/// Whether every setter of a condition can be made to store it in memory instead.
fn is_set_by_units(condition: &Condition, survey: &Survey<'_>) -> bool {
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
