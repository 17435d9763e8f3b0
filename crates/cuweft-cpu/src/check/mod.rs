//! The checking mode: races, and reads of memory that holds no value.
//!
//! A race is a pair of accesses that nothing orders, so it is found whichever of them ran first.
//! Within a launch, each word of memory remembers its last write and two of its readers
//! ([`shadow`]), and [`clocks`] says whether those came before the present access. What a launch
//! touched is then summed up as a [`Trace`], to be compared with the nodes that no path orders.

mod clocks;
mod shadow;
mod trace;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Use;
use crate::lanes::{LANES, Row, bits};
use crate::memory::Region;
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
        let origin = region.map_or(0, |region| region.offset);
        let view = self.clocks.viewpoint(visit.block, visit.warp);
        let first = Stamp::new(view.epoch, visit.pc, visit.is_strong, visit.warp * LANES);
        let tracked = region
            .map(|region| &region.storage)
            .filter(|storage| storage.may_be_undefined());
        for lane in bits(visit.lanes) {
            let position = visit.positions[lane] as usize;
            let cells = shadow.cells(position - origin, visit.bytes);
            let range = position..position + visit.bytes;
            let is_undefined = || match region {
                Some(_) => tracked.is_some_and(|storage| storage.is_undefined(range.clone())),
                None if matches!(target, Target::Reserved) => false,
                None => cells.iter().all(|cell| cell.write.is_none()),
            };
            if visit.kind != Use::Write && is_undefined() {
                return Err((lane, Finding::Undefined));
            }
            let stamp = first.plus_threads(lane);
            for cell in cells {
                let outcome = match visit.kind {
                    Use::Read => read(cell, stamp, &view),
                    Use::Write | Use::Update => {
                        write(cell, stamp, visit.unchanged >> lane & 1 == 1, &view)
                    }
                };
                outcome.map_err(|(kind, other)| (lane, Finding::Race(kind, view.actor(other))))?;
            }
            if let Some(storage) = tracked.filter(|_| visit.kind != Use::Read) {
                storage.define(range);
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
