//! The checking mode: races, and reads of memory that holds no value.
//!
//! A race is a pair of accesses that nothing orders, so it is found whichever of them ran first.
//! Within a launch, each word of memory remembers its last write and two of its readers
//! ([`shadow`]), and [`clocks`] says whether those came before the present access. What a launch
//! touched is then summed up as a [`Trace`], to be compared with the nodes that no path orders.

mod clocks;
mod shadow;
mod trace;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Use;
use crate::lanes::{LANES, Row, bits};
use crate::memory::{Region, Storage};
use crate::run::BlockId;
pub(crate) use clocks::Clocks;
use clocks::Viewpoint;
pub(crate) use shadow::MAX_INSTRUCTIONS;
use shadow::{Cell, Shadow, Stamp};
pub(crate) use trace::{Actor, Trace};

/// Watches one launch, whose blocks then run on one host thread.
#[derive(Default)]
pub(crate) struct Checker {
    pub(crate) clocks: Clocks,
    /// By the region's address.
    global: FxHashMap<u64, (Arc<Region>, Shadow)>,
    /// By the cluster's number.
    shared: FxHashMap<u64, Shadow>,
}

/// The memory that an access goes to.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Global(&'a Arc<Region>),
    Shared,
    /// Shared memory that a GPU reserves. Cooperative groups update it without initializing it.
    Reserved,
    /// Local memory and parameters, on which threads cannot race.
    Private,
}

/// The lanes of one warp at one access.
pub(crate) struct Visit<'a> {
    pub(crate) block: BlockId,
    pub(crate) pc: usize,
    pub(crate) warp: usize,
    pub(crate) lanes: u32,
    /// Where each lane's bytes lie in the target's storage.
    pub(crate) positions: &'a Row,
    pub(crate) bytes: usize,
    pub(crate) kind: Use,
    /// Atomic, volatile, or with a stated memory order. Two such accesses do not race.
    pub(crate) is_strong: bool,
    /// The lanes that stored what was there already. Writes of the same value do not race.
    pub(crate) unchanged: u32,
}

/// What is wrong with a lane's access.
pub(crate) enum Finding {
    Undefined,
    Race(Use, Actor),
}

impl Checker {
    pub(crate) fn finish_cluster(&mut self, cluster: u64) {
        self.shared.remove(&cluster);
        self.clocks.finish(cluster);
    }

    /// Checks and records an access. An error comes with its lane.
    pub(crate) fn visit(
        &mut self,
        target: Target<'_>,
        visit: &Visit<'_>,
    ) -> Result<(), (usize, Finding)> {
        let (shadow, region) = match target {
            Target::Private => return Ok(()),
            Target::Shared | Target::Reserved => {
                (self.shared.entry(visit.block.cluster).or_default(), None)
            }
            Target::Global(region) => {
                let entry = self.global.entry(region.extent.address);
                (
                    &mut entry
                        .or_insert_with(|| (Arc::clone(region), Shadow::default()))
                        .1,
                    Some(&**region),
                )
            }
        };
        let view = self.clocks.viewpoint(visit.block, visit.warp);
        let mut memory = Watched {
            shadow,
            origin: region.map_or(0, |region| region.offset),
            storage: region
                .map(|region| &*region.storage)
                .filter(|storage| storage.may_be_undefined()),
            starts_undefined: matches!(target, Target::Shared),
        };
        let first = Stamp::new(view.epoch, visit.pc, visit.is_strong, visit.warp * LANES);
        if memory.whole_warp(visit, first, &view).is_none() {
            for lane in bits(visit.lanes) {
                memory
                    .lane(visit, lane, first.plus_threads(lane), &view)
                    .map_err(|finding| (lane, finding))?;
            }
        }
        if visit.is_strong {
            let memory = region.map_or(!visit.block.cluster, |region| region.storage.id);
            let words = bits(visit.lanes).map(|lane| (memory, visit.positions[lane]));
            self.clocks.communicate(visit.block, visit.kind, words);
        }
        Ok(())
    }

    /// What the launch did to global memory.
    pub(crate) fn into_trace(self) -> Trace {
        let mut trace = Trace::default();
        for (region, shadow) in self.global.into_values() {
            trace.add_shadow(&region, &shadow, &self.clocks);
        }
        trace
    }
}

/// The memory of one access.
struct Watched<'a> {
    shadow: &'a mut Shadow,
    /// The position in the storage at which the shadow starts.
    origin: usize,
    /// Global memory, if some of it may hold no value.
    storage: Option<&'a Storage>,
    /// Whether it holds no value until this launch writes it.
    starts_undefined: bool,
}

impl Watched<'_> {
    /// The commonest access in one step: a whole warp, consecutive words, and nothing to report.
    fn whole_warp(&mut self, visit: &Visit<'_>, first: Stamp, view: &Viewpoint<'_>) -> Option<()> {
        // The positions of absent lanes are arbitrary.
        (visit.lanes == u32::MAX && visit.positions.rises_by(visit.bytes.trailing_zeros()))
            .then_some(())?;
        let start = visit.positions[0] as usize;
        let range = start..start + LANES * visit.bytes;
        let cell = self.shadow.warp_cell(start - self.origin, visit.bytes)?;
        let has_gaps = self
            .storage
            .is_some_and(|storage| storage.has_undefined(range.clone()));
        if visit.kind != Use::Write && (has_gaps || self.starts_undefined && cell.write.is_none()) {
            return None;
        }
        record(cell, visit.kind, first, visit.unchanged == u32::MAX, view).ok()?;
        self.define(visit.kind, range);
        Some(())
    }

    #[inline(always)]
    fn lane(
        &mut self,
        visit: &Visit<'_>,
        lane: usize,
        now: Stamp,
        view: &Viewpoint<'_>,
    ) -> Result<(), Finding> {
        let start = visit.positions[lane] as usize;
        let range = start..start + visit.bytes;
        let cells = self.shadow.cells(start - self.origin, visit.bytes);
        let is_undefined = || {
            self.storage
                .is_some_and(|storage| storage.is_undefined(range.clone()))
                || self.starts_undefined && cells.iter().all(|cell| cell.write.is_none())
        };
        if visit.kind != Use::Write && is_undefined() {
            return Err(Finding::Undefined);
        }
        for cell in cells {
            let outcome = record(
                cell,
                visit.kind,
                now,
                visit.unchanged >> lane & 1 == 1,
                view,
            );
            outcome.map_err(|(kind, other)| Finding::Race(kind, view.actor(other)))?;
        }
        self.define(visit.kind, range);
        Ok(())
    }

    #[inline(always)]
    fn define(&self, kind: Use, range: Range<usize>) {
        if let Some(storage) = self.storage.filter(|_| kind != Use::Read) {
            storage.define(range);
        }
    }
}

/// Notes an access in `cell`, or leaves it alone and returns the earlier access that it races with.
#[inline(always)]
fn record(
    cell: &mut Cell,
    kind: Use,
    now: Stamp,
    is_unchanged: bool,
    view: &Viewpoint<'_>,
) -> Result<(), (Use, Stamp)> {
    match kind {
        Use::Read => read(cell, now, view),
        Use::Write | Use::Update => write(cell, now, is_unchanged, view),
    }
}

#[inline(always)]
fn races(earlier: Stamp, now: Stamp, view: &Viewpoint<'_>) -> bool {
    !(earlier.is_none() || earlier.is_strong() && now.is_strong() || view.sees(earlier, now))
}

#[inline(always)]
fn read(cell: &mut Cell, now: Stamp, view: &Viewpoint<'_>) -> Result<(), (Use, Stamp)> {
    if races(cell.write, now, view) {
        return Err((Use::Write, cell.write));
    }
    // Keeping two reads that do not order each other leaves one for any writer to race with.
    let [first, _] = cell.reads;
    let supersedes = first.is_none() || view.sees(first, now);
    cell.reads[usize::from(!supersedes)] = now;
    Ok(())
}

#[inline(always)]
fn write(
    cell: &mut Cell,
    now: Stamp,
    is_unchanged: bool,
    view: &Viewpoint<'_>,
) -> Result<(), (Use, Stamp)> {
    if !is_unchanged && races(cell.write, now, view) {
        return Err((Use::Write, cell.write));
    }
    if let Some(&read) = cell.reads.iter().find(|&&read| races(read, now, view)) {
        return Err((Use::Read, read));
    }
    cell.write = now;
    Ok(())
}
