//! Overlap: starts a generated kernel while those before it finish.
//!
//! Every thread of such a kernel fetches what it can, and waits for its predecessors before any
//! other access. It lets its successors start just before or after that. By the time one kernel ends,
//! all before it have ended, so a programmatic edge orders memory as a full one does. A predecessor
//! that is left as it was lets it start when its last block leaves, which still saves part of the edge.

use cuweft_ir::{EdgeKind, NodeId, Op};

use super::coarsen;
use crate::Pass;
use crate::schedule::{Schedule, Scope, Stage, Task};
use crate::survey::{Role, Survey};

/// Turns the edges that gain from it into programmatic ones, and returns which items have any.
pub(crate) fn overlap(schedule: &mut Schedule, survey: &Survey<'_>) -> Vec<bool> {
    let is_on = survey.runs(Pass::Overlap) && survey.machine.architecture >= 90;
    let can: Vec<_> = schedule
        .items
        .iter()
        .map(|item| is_on && can_overlap(&item.task, survey))
        .collect();
    let can_lead: Vec<_> = schedule
        .items
        .iter()
        .map(|item| can_lead(&item.task, survey))
        .collect();
    let mut is_early = vec![false; can.len()];
    for (index, item) in schedule.items.iter_mut().enumerate() {
        if can[index]
            && item
                .inputs
                .iter()
                .all(|input| can[input.from] || can_lead[input.from])
        {
            for input in &mut item.inputs {
                input.kind = EdgeKind::Programmatic;
                is_early[index] = true;
                is_early[input.from] |= can[input.from];
            }
        }
    }
    is_early
}

/// Waiting blocks hold on to their threads, which a kernel that fills the device cannot spare.
pub(crate) fn leaves_room(stage: &Stage, survey: &Survey<'_>) -> bool {
    let capacity = survey
        .machine
        .room(stage.threads(&survey.machine))
        .capacity();
    coarsen::geometry(stage, survey)
        .blocks
        .is_some_and(|blocks| blocks <= capacity / 2)
}

fn can_overlap(task: &Task, survey: &Survey<'_>) -> bool {
    match task {
        Task::Stage(stage) => leaves_room(stage, survey),
        Task::Resident(scope, ..) => !matches!(scope, Scope::Grid(_)),
        Task::Kept(_) | Task::Join | Task::Conditional(..) => false,
    }
}

/// Whether it is a kernel, of which all is known but perhaps its code.
fn can_lead(task: &Task, survey: &Survey<'_>) -> bool {
    let is_kernel = |node: NodeId| matches!(survey.written[node].op, Op::Kernel(_));
    match task {
        // A lone copy or fill may be lowered as it was written.
        Task::Stage(stage) => {
            stage.members().count() > 1 || is_kernel(stage.lanes[0].members[0].node)
        }
        Task::Kept(node) => matches!(survey.roles[node.index()], Role::Unit(_)) && is_kernel(*node),
        Task::Join | Task::Conditional(..) | Task::Resident(..) => false,
    }
}
