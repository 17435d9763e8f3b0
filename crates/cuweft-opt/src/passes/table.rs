//! Table: many kernels that follow parameters read them from memory, where one kernel has put them.
//!
//! One update of that kernel then serves them all. Its arguments travel with each launch, as any
//! kernel's do, so launches in flight keep the values that they were given.

use std::ops::Range;

use cuweft_ir::{Binding, NodeId, Op, Value};
use serde::{Deserialize, Serialize};

use crate::Pass;
use crate::schedule::{Schedule, Size, Stage, Task};
use crate::survey::Survey;

/// With fewer kernels to update, the one more to run costs too much of what it saves.
const MIN_KERNELS: usize = 8;

/// A scalar parameter of a written kernel.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub node: NodeId,
    /// Its number, and its place among the kernel's argument bytes.
    pub parameter: usize,
    pub bytes: Range<usize>,
}

/// The entries of the table; none if it would not pay.
pub(crate) fn entries(schedule: &Schedule, survey: &Survey<'_>) -> Vec<Entry> {
    let (mut all, mut kernels) = (Vec::new(), 0);
    let fits = |size: Size, entries: usize| {
        let argument_bytes = size.argument_bytes + 16 * entries;
        Size {
            argument_bytes,
            ..size
        }
        .excess(survey)
        .is_none()
    };
    for item in schedule.items.iter().filter(|_| survey.runs(Pass::Table)) {
        if let Task::Stage(stage) = &item.task
            && let own = followers(stage, survey)
            && !own.is_empty()
            && fits(stage.size(survey), own.len())
            && fits(Size::default(), (all.len() + own.len()).div_ceil(2))
        {
            all.extend(own);
            kernels += 1;
        }
    }
    if kernels < MIN_KERNELS {
        Vec::new()
    } else {
        all
    }
}

fn followers(stage: &Stage, survey: &Survey<'_>) -> Vec<Entry> {
    let entry = |node: NodeId, binding: &Binding| {
        let (Binding::Bytes { at, parameter }, Op::Kernel(_)) = (binding, &survey.written[node].op)
        else {
            return None;
        };
        let Value::Bytes(value) = &parameter.default else {
            return None;
        };
        let code = &survey.unit(node).code().call.known.code;
        let mut places = code
            .parameters()
            .map(|(parameter, _)| (parameter.offset, parameter.size));
        let parameter = places.position(|place| place == (*at as usize, value.len()))?;
        (value.len() <= 8 && code.only_loads(parameter)).then(|| Entry {
            node,
            parameter,
            bytes: *at as usize..*at as usize + value.len(),
        })
    };
    let of_node = |node| {
        (survey.written[node].bindings.iter()).filter_map(move |binding| entry(node, binding))
    };
    stage
        .members()
        .flat_map(|member| of_node(member.node))
        .collect()
}
