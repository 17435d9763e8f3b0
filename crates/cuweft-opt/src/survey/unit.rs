//! A node whose every access is known.

use std::ops::Range;
use std::sync::Arc;

use cuweft_ir::{Launch, NodeId, Op, Shape, Target, View};
use cuweft_ptx::analysis::Cooperation;
use cuweft_ptx::footprint::{Access, Footprint, Pattern, Use};
use smallvec::SmallVec;

use super::kernels::Call;
use crate::plan::history::{Slack, promised_views};

/// The id of a buffer or a condition.
pub(crate) type StoreId = u64;

/// Bytes that a unit may use.
#[derive(Clone, Debug)]
pub(crate) struct Touch {
    pub store: StoreId,
    pub range: Range<u64>,
    pub usage: Use,
    /// The reference that it goes through, or for a copy or a fill the view.
    pub reference: usize,
    /// Where that points within the store; `None` if that may change.
    pub origin: Option<u64>,
    /// Its place in the footprint, if the unit has one.
    pub access: usize,
}

impl Touch {
    pub(crate) fn writes(&self) -> bool {
        self.usage != Use::Read
    }

    pub(crate) fn reads(&self) -> bool {
        self.usage != Use::Write
    }

    pub(crate) fn overlaps(&self, other: &Touch) -> bool {
        self.store == other.store && overlap(&self.range, &other.range)
    }
}

pub(crate) fn overlap<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

pub(crate) fn contains(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

pub(crate) fn hull(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

/// A call with its footprint.
pub(crate) struct Traced<'a> {
    pub call: Call<'a>,
    pub footprint: Arc<Footprint>,
}

pub(crate) struct Unit<'a> {
    pub node: NodeId,
    pub touches: Vec<Touch>,
    /// `None` for a copy or a fill that stays one, and for a kernel with a promised footprint.
    pub traced: Option<Traced<'a>>,
    /// Why its code cannot go into a generated kernel.
    pub stays: Option<&'static str>,
}

impl<'a> Unit<'a> {
    pub(crate) fn of_call(node: NodeId, call: Call<'a>, slack: &Slack) -> Self {
        let footprint = call.footprint(slack);
        let pointers: SmallVec<[_; 8]> = call.pointers().map(|(index, _)| index).collect();
        let touch = |(index, access): (usize, &Access)| {
            let reference = pointers[access.pointer];
            let (store, range, origin) = match &call.references[reference].target {
                Target::Condition(condition) => (condition.id(), 0..4, Some(0)),
                Target::View(view) if !slack.views.contains(&reference) => (
                    view.buffer.id(),
                    reach(&call, view, access, slack),
                    Some(view.offset),
                ),
                Target::View(view) | Target::Object { view, .. } => {
                    (view.buffer.id(), 0..u64::MAX, None)
                }
            };
            Touch {
                store,
                range,
                usage: access.usage,
                reference,
                origin,
                access: index,
            }
        };
        let touches = footprint.accesses.iter().enumerate().map(touch).collect();
        Self {
            node,
            touches,
            traced: Some(Traced { call, footprint }),
            stays: None,
        }
    }

    pub(crate) fn of_transfer(node: NodeId, op: &Op, stays: &'static str) -> Self {
        let mut touches = Vec::new();
        op.for_each_view(|view, access| {
            touches.push(Touch {
                store: view.buffer.id(),
                range: view.offset..view.end(),
                usage: if access == cuweft_ir::Access::Read {
                    Use::Read
                } else {
                    Use::Write
                },
                reference: touches.len(),
                origin: Some(view.offset),
                access: 0,
            });
        });
        Self {
            node,
            touches,
            traced: None,
            stays: Some(stays),
        }
    }

    /// A kernel known only by its promised footprint, in which what may be written may be read.
    pub(crate) fn of_promise(node: NodeId, launch: &Launch) -> Self {
        let touch = |(reference, view, access): (usize, &View, cuweft_ir::Access)| Touch {
            store: view.buffer.id(),
            range: view.offset..view.end(),
            usage: match access {
                cuweft_ir::Access::Read => Use::Read,
                cuweft_ir::Access::Write => Use::Update,
            },
            reference,
            origin: Some(view.offset),
            access: 0,
        };
        Self {
            node,
            touches: promised_views(launch).map(touch).collect(),
            traced: None,
            stays: Some("it is known only by the footprint that was promised for it"),
        }
    }

    /// Its code, for a unit that is in a lane.
    pub(crate) fn code(&self) -> &Traced<'a> {
        self.traced
            .as_ref()
            .expect("only units with code join lanes")
    }

    pub(crate) fn access(&self, touch: &Touch) -> &Access {
        &self.code().footprint.accesses[touch.access]
    }

    /// The touch's pattern, from the start of its store.
    #[inline]
    pub(crate) fn pattern(&self, touch: &Touch) -> Option<Pattern> {
        let access = &self.traced.as_ref()?.footprint.accesses[touch.access];
        let origin = i64::try_from(touch.origin?).ok()?;
        access.pattern.as_ref().map(|own| own.shifted(origin))
    }
}

impl Traced<'_> {
    pub(crate) fn shape(&self) -> Shape {
        self.call.shape
    }

    pub(crate) fn cooperation(&self) -> Cooperation {
        self.call.known.code.cooperation()
    }

    pub(crate) fn is_flat(&self) -> bool {
        self.shape().grid[1..] == [1, 1] && self.shape().block[1..] == [1, 1]
    }

    /// The threads that do anything.
    pub(crate) fn threads(&self) -> u64 {
        let all = self
            .shape()
            .blocks()
            .saturating_mul(self.shape().threads_per_block());
        self.footprint.busy_threads.unwrap_or(all)
    }

    /// Whether its threads must leave the kernel when they finish, to release their neighbours.
    pub(crate) fn must_end_kernel(&self) -> bool {
        let has_partial_warp = !self.shape().threads_per_block().is_multiple_of(32);
        self.footprint.diverges || self.cooperation() != Cooperation::None && has_partial_warp
    }
}

/// A launch keeps within the views that it was given, so within their hull in each buffer.
fn reach(call: &Call<'_>, view: &View, access: &Access, slack: &Slack) -> Range<u64> {
    let mut allowed = view.offset..view.end();
    for (index, reference) in call.references.iter().enumerate() {
        if let Target::View(other) = &reference.target
            && other.buffer == view.buffer
        {
            let moves = slack.views.contains(&index);
            allowed = hull(
                &allowed,
                &if moves {
                    0..u64::MAX
                } else {
                    other.offset..other.end()
                },
            );
        }
    }
    let place = |offset| {
        view.offset
            .saturating_add_signed(offset)
            .clamp(allowed.start, allowed.end)
    };
    access.extent.as_ref().map_or(allowed.clone(), |extent| {
        place(extent.start)..place(extent.end)
    })
}
