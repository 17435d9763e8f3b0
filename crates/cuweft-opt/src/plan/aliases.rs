//! Tracks which views share bytes, as views move to other buffers.
//!
//! Views that came from one buffer and moved by one distance form a class, within which all that was
//! proved still holds. A plan survives if no class overlaps another that either of them writes.

use std::ops::Range;

use cuweft_ir::View;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::survey::unit::{StoreId, hull, overlap};

/// The buffer that its views were in when the graph was planned, and how far they have moved.
type ClassId = (StoreId, u64);

#[derive(Default)]
struct Class {
    views: usize,
    written: usize,
    /// Holds every view that has been in it since it was last empty.
    bytes: Range<u64>,
}

/// One view of one node.
#[derive(Clone, Copy)]
pub(super) struct Usage<'a> {
    pub planned: &'a View,
    pub now: &'a View,
    pub is_written: bool,
    /// Whether the plan lets it be any part of its buffer.
    pub slides: bool,
}

impl Usage<'_> {
    fn class(&self) -> ClassId {
        (
            self.planned.buffer.id(),
            if self.slides {
                0
            } else {
                self.now.offset.wrapping_sub(self.planned.offset)
            },
        )
    }
}

#[derive(Default)]
pub(super) struct Aliases {
    classes: FxHashMap<StoreId, FxHashMap<ClassId, Class>>,
    /// Buffers whose contents travel on the chip, so that their views must stay together.
    pub tied: FxHashSet<StoreId>,
    /// How many classes each original buffer has been split into.
    splits: FxHashMap<StoreId, usize>,
}

impl Aliases {
    pub(super) fn add(&mut self, usage: Usage<'_>) {
        let class = self
            .classes
            .entry(usage.now.buffer.id())
            .or_default()
            .entry(usage.class())
            .or_default();
        let bytes = if usage.slides {
            0..u64::MAX
        } else {
            usage.now.offset..usage.now.end()
        };
        if class.views == 0 {
            class.bytes = bytes.clone();
            *self.splits.entry(usage.planned.buffer.id()).or_default() += 1;
        }
        class.bytes = hull(&class.bytes, &bytes);
        class.views += 1;
        class.written += usize::from(usage.is_written);
    }

    pub(super) fn remove(&mut self, usage: Usage<'_>) {
        let Some(classes) = self.classes.get_mut(&usage.now.buffer.id()) else {
            return;
        };
        let class = classes.entry(usage.class()).or_default();
        class.views -= 1;
        class.written -= usize::from(usage.is_written);
        if class.views == 0 {
            classes.remove(&usage.class());
            *self.splits.entry(usage.planned.buffer.id()).or_default() -= 1;
        }
        if classes.is_empty() {
            self.classes.remove(&usage.now.buffer.id());
        }
    }

    /// Why the plan cannot stand with this view where it now is.
    pub(super) fn objection(&self, usage: Usage<'_>) -> Option<String> {
        let (classes, origin) = (&self.classes[&usage.now.buffer.id()], &usage.planned.buffer);
        let own = &classes[&usage.class()];
        let collides = |(id, other): (&ClassId, &Class)| {
            *id != usage.class()
                && own.written + other.written > 0
                && overlap(&own.bytes, &other.bytes)
        };
        if classes.iter().any(collides) {
            return Some(format!(
                "{} may now share bytes with a view that it did not before",
                usage.now
            ));
        }
        (self.tied.contains(&origin.id()) && self.splits[&origin.id()] > 1).then(|| {
            format!(
                "merged kernels passed values through {origin}, and its views did not move together"
            )
        })
    }
}
