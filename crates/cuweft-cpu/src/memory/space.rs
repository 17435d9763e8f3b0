//! Which allocation lies at which address.
//!
//! Addresses are made up, not the host's. Allocations lie gigabytes apart and an address comes round
//! again only after millions of others, so an overrun or a stale pointer meets no other buffer and
//! can be traced to its own.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use super::storage::Storage;
use super::{AccessError, Place, Violation};

const FIRST: u64 = 1 << 44;
const END: u64 = 1 << 56;
const GAP: u64 = 1 << 32;
const FREED_REMEMBERED: usize = 4096;

static SPACE: RwLock<AddressSpace> = RwLock::new(AddressSpace {
    live: BTreeMap::new(),
    freed: VecDeque::new(),
    next: FIRST,
});

/// An allocation's memory, which a running kernel keeps alive.
#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) extent: Extent,
    pub(crate) storage: Arc<Storage>,
    /// Where it starts in the storage, which the graph buffers of an arena share.
    pub(crate) offset: usize,
}

impl Region {
    /// Where an address within it lies in the storage.
    pub(crate) fn position(&self, address: u64) -> usize {
        self.offset + (address - self.extent.address) as usize
    }
}

/// What reports call some memory. Its user may name it after it is made.
#[derive(Debug)]
pub(crate) struct Label {
    first: Box<str>,
    pub(super) given: OnceLock<Box<str>>,
}

/// How reports write a name, as opposed to a description.
pub(crate) fn quoted(name: &str) -> String {
    format!("`{name}`")
}

impl Label {
    pub(crate) fn new(what: &str) -> Arc<Self> {
        Arc::new(Self {
            first: what.into(),
            given: OnceLock::new(),
        })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.given.get().unwrap_or(&self.first))
    }
}

/// A named range of addresses.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    pub(crate) name: Arc<Label>,
    pub(crate) address: u64,
    pub(crate) len: u64,
}

impl Extent {
    #[inline]
    pub(crate) fn holds(&self, address: u64, len: u64) -> bool {
        let offset = address.wrapping_sub(self.address);
        offset <= self.len && len <= self.len - offset
    }

    /// How far outside `address` lies.
    pub(crate) fn distance(&self, address: u64) -> u64 {
        address.abs_diff(address.clamp(self.address, self.address + self.len))
    }

    pub(crate) fn place(&self, address: u64) -> Place {
        let offset = address.wrapping_sub(self.address) as i64;
        Place {
            buffer: self.name.to_string(),
            size: self.len,
            offset,
        }
    }
}

struct AddressSpace {
    live: BTreeMap<u64, Arc<Region>>,
    freed: VecDeque<Extent>,
    next: u64,
}

impl AddressSpace {
    fn at_or_before(&self, address: u64) -> Option<&Arc<Region>> {
        self.live
            .range(..=address)
            .next_back()
            .map(|(_, region)| region)
    }

    /// The next free range. The host's memory runs out long before the addresses do.
    fn reserve(&mut self, len: u64) -> u64 {
        let span = |len: u64| len.next_multiple_of(GAP) + GAP;
        loop {
            let start = if self.next + span(len) > END {
                FIRST
            } else {
                self.next
            };
            let before = self.at_or_before(start + span(len) - 1);
            let taken = before.map_or(0, |r| r.extent.address + span(r.extent.len));
            if taken <= start {
                self.next = start + span(len);
                return start;
            }
            self.next = taken;
        }
    }

    fn explain(&self, address: u64, bytes: u64) -> AccessError {
        let near = |extent: &&Extent| extent.distance(address) < GAP / 2;
        let live = self
            .at_or_before(address.saturating_add(GAP / 2))
            .map(|r| &r.extent);
        let (violation, extent) = match (live.filter(near), self.freed.iter().rev().find(near)) {
            (Some(extent), _) => (Violation::OutOfBounds, Some(extent)),
            (None, Some(extent)) => (Violation::AfterFree, Some(extent)),
            (None, None) => (Violation::OutOfBounds, None),
        };
        AccessError {
            violation,
            address,
            bytes,
            place: extent.map(|e| e.place(address)),
        }
    }
}

pub(super) fn insert(name: &str, storage: Arc<Storage>, offset: usize, len: u64) -> Arc<Region> {
    let mut space = SPACE.write();
    let address = space.reserve(len);
    let region = Arc::new(Region {
        extent: Extent {
            name: Label::new(name),
            address,
            len,
        },
        storage,
        offset,
    });
    space.live.insert(address, Arc::clone(&region));
    region
}

pub(super) fn remove(extent: &Extent) {
    let mut space = SPACE.write();
    space.live.remove(&extent.address);
    if space.freed.len() == FREED_REMEMBERED {
        space.freed.pop_front();
    }
    space.freed.push_back(extent.clone());
}

/// The allocation that holds all of the range.
pub(crate) fn find(address: u64, bytes: u64) -> Result<Arc<Region>, AccessError> {
    let space = SPACE.read();
    let region = space
        .at_or_before(address)
        .filter(|r| r.extent.holds(address, bytes));
    region.cloned().ok_or_else(|| space.explain(address, bytes))
}
