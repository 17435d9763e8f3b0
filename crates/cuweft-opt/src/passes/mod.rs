//! The rewrites, one to a file, and the order in which they run.

pub(crate) mod absorb;
pub(crate) mod arena;
pub(crate) mod coarsen;
pub(crate) mod copies;
mod forward;
pub(crate) mod fuse;
pub(crate) mod mirror;
pub(crate) mod overlap;
mod pack;
mod regions;
mod relax;
mod repeat;
mod seating;
pub(crate) mod table;
mod unroll;
pub(crate) mod warm;

use cuweft_ir::{BodyId, NodeId, Op};

use crate::plan::report::Separation;
use crate::schedule::{Input, Item, Schedule, Task};
use crate::survey::{Role, Survey};
use crate::{Pass, cost};
use pack::Packed;

/// The most edges between two neighbouring parts before an empty node joins them.
const MAX_EDGES: usize = 64;

pub(crate) struct Planned {
    pub schedule: Schedule,
    pub placement: arena::Placement,
    pub separations: Vec<Separation>,
    /// Units that are alone between walls, so that nothing rests on their footprints.
    pub solitary: Vec<NodeId>,
}

/// Runs a pass inside a span that names it.
fn traced<R>(name: &'static str, pass: impl FnOnce() -> R) -> R {
    tracing::trace_span!("pass", name).in_scope(pass)
}

pub(crate) fn run(survey: &mut Survey<'_>) -> Planned {
    if survey.runs(Pass::Relax) {
        traced("dead work", || relax::remove_dead_work(survey));
    }
    let budget = arena::Budget::of(survey);
    let mut planner = Planner {
        survey,
        spare_bytes: budget.spare(),
        separations: Vec::new(),
        solitary: Vec::new(),
    };
    let mut schedule = planner.body(BodyId::ROOT);
    let placement = traced("arena", || arena::place(survey, &mut schedule, budget));
    if survey.runs(Pass::Absorb) {
        traced("absorb", || {
            absorb::absorb(survey, &mut schedule);
            mirror::mirror(survey, &mut schedule);
        });
    }
    if survey.runs(Pass::Unroll) {
        traced("unroll", || unroll::unroll(survey, &mut schedule));
    }
    Planned {
        schedule,
        placement,
        separations: planner.separations,
        solitary: planner.solitary,
    }
}

struct Planner<'a> {
    survey: &'a Survey<'a>,
    spare_bytes: u64,
    separations: Vec<Separation>,
    solitary: Vec<NodeId>,
}

impl Planner<'_> {
    fn body(&mut self, body: BodyId) -> Schedule {
        let mut items: Vec<Item> = Vec::new();
        // For each part, the items that whatever follows it must follow.
        let mut ends: Vec<Vec<usize>> = Vec::new();
        for part in regions::divide(self.survey, body) {
            let mut entry: Vec<_> = (part.inputs.iter())
                .flat_map(|input| {
                    ends[input.from]
                        .iter()
                        .map(|&from| Input { from, ..*input })
                })
                .collect();
            entry.sort_unstable();
            entry.dedup();
            let own = self.part(&part.nodes);
            let starts = own.iter().filter(|item| item.inputs.is_empty()).count();
            if starts != 1 && entry.len() > 1 && entry.len() * starts.max(1) > MAX_EDGES {
                let inputs = std::mem::replace(&mut entry, vec![Input::full(items.len())]);
                items.push(Item {
                    task: Task::Join,
                    inputs,
                });
            }
            let first = items.len();
            let mut is_last = vec![true; own.len()];
            for mut item in own {
                for input in &mut item.inputs {
                    is_last[input.from] = false;
                    input.from += first;
                }
                if item.inputs.is_empty() {
                    item.inputs.clone_from(&entry);
                }
                items.push(item);
            }
            ends.push(match starts {
                0 => entry.iter().map(|input| input.from).collect(),
                _ => (first..)
                    .zip(is_last)
                    .filter_map(|(item, is_last)| is_last.then_some(item))
                    .collect(),
            });
        }
        Schedule {
            items,
            unrolled: None,
        }
    }

    fn part(&mut self, nodes: &[NodeId]) -> Vec<Item> {
        let survey = self.survey;
        let task = match (
            &survey.roles[nodes[0].index()],
            &survey.written[nodes[0]].op,
        ) {
            (Role::Wall(_), Op::Conditional(conditional)) => Task::Conditional(
                nodes[0],
                conditional
                    .bodies
                    .iter()
                    .map(|&body| self.body(body))
                    .collect(),
            ),
            (Role::Wall(_), _) => Task::Kept(nodes[0]),
            (Role::Unit(_) | Role::Dead(_) | Role::Nothing, _) => return self.region(nodes),
        };
        vec![Item {
            task,
            inputs: Vec::new(),
        }]
    }

    fn region(&mut self, nodes: &[NodeId]) -> Vec<Item> {
        let survey = self.survey;
        let region = traced("relax", || relax::dependences(survey, nodes));
        if let [only] = region.units[..] {
            self.solitary.push(only);
        }
        let mut groups = traced("fuse", || {
            fuse::fuse(survey, &region, &mut self.separations)
        });
        traced("forward", || {
            (groups.iter_mut()).for_each(|group| forward::forward(&mut group.lane, survey));
        });
        let packed = traced("pack", || {
            pack::pack(survey, &region, groups, self.spare_bytes)
        });
        let (packed, mut inputs) = in_order(packed, &region);
        if runs_better_in_line(&packed, &inputs, region.is_chain, survey) {
            inputs = (0..packed.len())
                .map(|task| task.checked_sub(1).into_iter().collect())
                .collect();
        }
        let item = |(packed, inputs): (Packed, Vec<usize>)| Item {
            task: packed.task,
            inputs: inputs.into_iter().map(Input::full).collect(),
        };
        let items = packed.into_iter().zip(inputs).map(item).collect();

        if survey.runs(Pass::Absorb) {
            traced("repeat", || repeat::repeat(items, survey))
        } else {
            items
        }
    }
}

/// The tasks as near to their written order as their dependences allow, each with its inputs.
fn in_order(packed: Vec<Packed>, region: &relax::Dependences) -> (Vec<Packed>, Vec<Vec<usize>>) {
    let inputs_in = |packed: &[Packed]| -> Vec<Vec<usize>> {
        let mut task_of = vec![0; region.units.len()];
        for (task, packed) in packed.iter().enumerate() {
            packed.units.iter().for_each(|&unit| task_of[unit] = task);
        }
        let of_task = |(task, packed): (usize, &Packed)| {
            let units = packed.units.iter().flat_map(|&unit| &region.inputs[unit]);
            let mut inputs: Vec<_> = units
                .map(|&unit| task_of[unit])
                .filter(|&input| input != task)
                .collect();
            inputs.sort_unstable();
            inputs.dedup();
            inputs
        };
        packed.iter().enumerate().map(of_task).collect()
    };
    let order = regions::topological(&inputs_in(&packed), |task| {
        packed[task].units.iter().min().copied()
    });
    let mut unsorted: Vec<_> = packed.into_iter().map(Some).collect();
    let sorted: Vec<_> = order
        .into_iter()
        .filter_map(|task| unsorted[task].take())
        .collect();
    let inputs = relax::without_implied(inputs_in(&sorted));
    (sorted, inputs)
}

/// Branches cost the driver more than a line does, and only a line can overlap or be absorbed.
/// Where the estimates are close or unsure, the graph keeps the form that it was written in.
fn runs_better_in_line(
    packed: &[Packed],
    inputs: &[Vec<usize>],
    is_chain: bool,
    survey: &Survey<'_>,
) -> bool {
    if inputs
        .iter()
        .enumerate()
        .skip(1)
        .all(|(task, inputs)| inputs.contains(&(task - 1)))
    {
        return true;
    }
    if !survey.runs(Pass::Relax) {
        return false;
    }
    if !is_chain && packed.iter().any(|packed| packed.demand.is_open_ended) {
        return false;
    }
    let mut finishes: Vec<f32> = Vec::new();
    for (packed, inputs) in packed.iter().zip(inputs) {
        finishes.push(
            inputs
                .iter()
                .map(|&input| finishes[input])
                .fold(0.0, f32::max)
                + cost::EDGE
                + packed.time,
        );
    }
    let busy: f32 = packed
        .iter()
        .map(|packed| {
            packed
                .demand
                .throughput_time(survey.machine.multiprocessors)
                .max(cost::EARLY_EDGE)
        })
        .sum();
    let in_branches = finishes.into_iter().fold(busy, f32::max) + cost::FORK_AND_JOIN;
    let in_line: f32 = packed
        .iter()
        .map(|packed| packed.time + cost::EARLY_EDGE)
        .sum();
    in_line < in_branches * if is_chain { 1.05 } else { 0.9 }
}
