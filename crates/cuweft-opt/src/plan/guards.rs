//! Checks that a changed unit still does what its plan took it to do.

use std::ops::Range;
use std::sync::Arc;

use cuweft_ir::{Launch, Node, Op, Target, View};
use cuweft_ptx::compose::Place;
use cuweft_ptx::footprint::Footprint;

use super::aliases::Usage;
use super::history::{Slack, views};
use crate::Options;
use crate::lower::record::no_address;
use crate::passes::copies;
use crate::survey::kernels::{Call, low_bits};
use crate::survey::unit::Unit;

pub(super) struct Guard {
    /// The node as it was planned, and as it is now but for values that steer nothing.
    pub planned: Arc<Node>,
    pub now: Arc<Node>,
    pub written: Written,
}

/// The references that a unit writes through.
pub(super) type Written = smallvec::SmallVec<[usize; 4]>;

pub(super) fn written_by(unit: &Unit<'_>) -> Written {
    let writes = unit.touches.iter().filter(|touch| touch.writes());
    let mut written: Written = writes.map(|touch| touch.reference).collect();
    written.dedup();
    written
}

impl Guard {
    pub(super) fn new(node: &Arc<Node>, written: Written) -> Self {
        Self {
            planned: Arc::clone(node),
            now: Arc::clone(node),
            written,
        }
    }

    /// The views of `op` that could alias others. Graph buffers never move.
    pub(super) fn usages<'a>(
        &'a self,
        op: &'a Op,
        slack: &'a Slack,
    ) -> impl Iterator<Item = Usage<'a>> {
        let pairs = views(&self.planned.op).into_iter().zip(views(op));
        pairs
            .filter(|(planned, _)| !planned.1.buffer.is_graph_buffer())
            .map(|((index, planned), (_, now))| Usage {
                planned,
                now,
                is_written: self.written.contains(&index),
                slides: slack.views.contains(&index),
            })
    }

    /// Whether `new` differs from the node as it is now only in values that steer nothing.
    pub(super) fn is_untroubled_by(&self, new: &Node) -> bool {
        new.enabled
            && matches!((&self.now.op, &new.op), (Op::Kernel(old), Op::Kernel(new)) if does_the_same(old, new))
    }

    /// What no longer holds for `new`, aliases aside.
    pub(super) fn check(
        &self,
        new: &Node,
        slack: &Slack,
        options: &Options,
    ) -> Result<(), &'static str> {
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(otherwise);
        let old = &*self.planned;
        require(
            new.enabled == old.enabled,
            "it was planned to run every time",
        )?;
        let tests_alignment = matches!(&old.op, Op::Kernel(launch) if Call::of(launch).is_ok_and(|call| call.known.tests_alignment));
        let (old_views, new_views) = (views(&old.op), views(&new.op));
        require(old_views.len() == new_views.len(), "its views changed")?;
        for ((index, old), (_, new)) in old_views.into_iter().zip(new_views) {
            require(
                is_like(old, new, slack.views.contains(&index)),
                "one of its views changed in length or kind",
            )?;
            let keeps_alignment = slack.views.contains(&index) || low_bits(old) == low_bits(new);
            require(
                keeps_alignment || !tests_alignment,
                "it tests the alignment of a view, and that changed",
            )?;
        }
        match (&old.op, &new.op) {
            (Op::Kernel(old), Op::Kernel(new)) => {
                require(
                    old.kernel == new.kernel && old.attributes == new.attributes,
                    "its kernel changed",
                )?;
                require(old.shape == new.shape, "its launch shape changed")?;
                require(have_like_references(old, new), "its views changed")?;
                require(
                    keeps_footprint(old, new, slack),
                    "an integer argument changed which bytes it touches",
                )
            }
            (Op::Copy(before), Op::Copy(after)) => {
                require(before.strided == after.strided, "its extent changed")
            }
            (Op::Fill(before), Op::Fill(after)) => {
                require(before.rows == after.rows, "its extent changed")
            }
            _ => Err("its kind changed"),
        }?;
        let kernel_of = |op| {
            copies::as_kernel(op, options)
                .ok()
                .map(|call| std::ptr::from_ref(call.known))
        };
        require(
            matches!(old.op, Op::Kernel(_)) || kernel_of(&old.op) == kernel_of(&new.op),
            "it no longer fits the kernel that did its work",
        )
    }
}

fn keeps_footprint(old: &Launch, new: &Launch, slack: &Slack) -> bool {
    let (None, Ok(before), Ok(after)) = (&old.attributes.footprint, Call::of(old), Call::of(new))
    else {
        return false;
    };
    if steer_alike(old, new) {
        return true;
    }
    let (before, after) = (before.footprint(slack), after.footprint(slack));
    Footprint {
        work: before.work,
        is_open_ended: before.is_open_ended,
        ..Footprint::clone(&after)
    } == *before
}

fn steer_alike(old: &Launch, new: &Launch) -> bool {
    let is_same =
        |bytes: &Range<usize>| old.arguments.get(bytes.clone()) == new.arguments.get(bytes.clone());
    Call::of(new)
        .ok()
        .is_none_or(|call| call.known.steering.iter().all(is_same))
}

/// Whether two launches differ at most in values that no known address or branch depends on.
pub(crate) fn does_the_same(old: &Launch, new: &Launch) -> bool {
    (&old.kernel, old.shape, &old.references, &old.attributes)
        == (&new.kernel, new.shape, &new.references, &new.attributes)
        && steer_alike(old, new)
}

fn is_like(old: &View, new: &View, slides: bool) -> bool {
    let kind = |view: &View| (view.buffer.kind, view.buffer.device, view.bytes == 0);
    match (
        old.buffer.is_graph_buffer() || new.buffer.is_graph_buffer(),
        slides,
    ) {
        _ if kind(old) != kind(new) => false,
        (true, true) => old.buffer == new.buffer,
        (true, false) => old == new,
        (false, true) => true,
        (false, false) => old.bytes == new.bytes,
    }
}

fn have_like_references(old: &Launch, new: &Launch) -> bool {
    let is_like = |(old, new): (&cuweft_ir::Reference, &cuweft_ir::Reference)| match (
        &old.target,
        &new.target,
    ) {
        (Target::View(_), Target::View(_)) => old.at == new.at,
        _ => old == new,
    };
    old.references.len() == new.references.len()
        && old.references.iter().zip(&new.references).all(is_like)
}

/// Gives a generated launch the current arguments of one of its members.
pub(super) fn patch(launch: &mut Launch, member: &Op, places: &[Place], options: &Options) {
    let call = match member {
        Op::Kernel(written) => Call::of(written).ok(),
        transfer => copies::as_kernel(transfer, options).ok(),
    };
    let call = call.expect("the guard has found the same kernel");
    let mut references = call.references.iter().peekable();
    for ((parameter, _), &place) in call.known.code.parameters().zip(places) {
        let (start, end) = (parameter.offset, parameter.offset + parameter.size);
        launch.arguments[place as usize..][..parameter.size]
            .copy_from_slice(&call.arguments[start..end]);
        while let Some(reference) = references.next_if(|reference| (reference.at as usize) < end) {
            let at = place + reference.at - start as u32;
            match (
                launch
                    .references
                    .binary_search_by_key(&at, |known| known.at),
                &reference.target,
            ) {
                (Ok(found), Target::View(_))
                    if launch.references[found].target != reference.target =>
                {
                    launch.references[found].target = reference.target.clone();
                }
                (Ok(_), _) => {}
                (Err(_), _) => launch.arguments[at as usize..][..8]
                    .copy_from_slice(&no_address(&reference.target)),
            }
        }
    }
}
