//! Hints for the second-level cache: what an early kernel fetches while it waits, and which stores
//! the cache should hold on to.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuweft_ptx::compose::{CACHE_LINE, Prefetch};
use rustc_hash::FxHashSet;

use super::record::Record;
use crate::Pass;
use crate::schedule::{Schedule, Task};
use crate::survey::Survey;
use crate::survey::unit::{StoreId, Touch, Unit};

/// A view no larger than this is fetched whole even if little of it may be read.
const SMALL_BYTES: u64 = 256 << 10;

const MAX_PREFETCHES: usize = 12;

/// The temporaries that the cache is asked to keep, where other data would crowd them out: those
/// that are read most often, as far as they fit. An H100 gains less from being asked for more.
pub(super) fn retained(schedule: &Schedule, survey: &Survey<'_>) -> Vec<StoreId> {
    let cache_bytes = survey.machine.cache_bytes;
    if !survey.runs(Pass::Warm)
        || survey.machine.architecture < 80
        || survey.lasting_bytes() <= cache_bytes
    {
        return Vec::new();
    }
    let bytes = |id: StoreId| {
        survey.stores[&id]
            .buffer
            .as_ref()
            .map_or(0, |buffer| buffer.bytes)
    };
    // A small one is read again before the cache can forget it.
    let is_fit = |id: StoreId| {
        let store = &survey.stores[&id];
        store.home.is_some() && !store.is_on_host() && bytes(id) >= cache_bytes / 16
    };
    // For each, the stages in bodies that read it, and the other stages that do.
    let mut readers = BTreeMap::<StoreId, [u32; 2]>::new();
    for item in &schedule.items {
        item.task.for_each_stage(|stage| {
            let touches = (stage.members()).flat_map(|member| {
                survey
                    .unit(member.node)
                    .touches
                    .iter()
                    .zip(&member.treatments)
            });
            let loads =
                touches.filter(|(touch, treatment)| touch.reads() && treatment.reaches_memory());
            let stores: FxHashSet<_> = loads
                .map(|(touch, _)| touch.store)
                .filter(|&id| is_fit(id))
                .collect();
            let is_outside = !matches!(item.task, Task::Conditional(..));
            (stores.into_iter())
                .for_each(|id| readers.entry(id).or_default()[usize::from(is_outside)] += 1);
        });
    }
    let mut stores: Vec<_> = readers.keys().copied().collect();
    stores.sort_by_key(|id| Reverse(readers[id]));
    let mut room = cache_bytes / 5;
    stores.retain(|&id| {
        room.checked_sub(bytes(id))
            .map(|left| room = left)
            .is_some()
    });
    stores
}

/// The second-level cache is coherent, so fetching early is right whoever writes the memory.
pub(super) fn prefetches(record: &Record, survey: &Survey<'_>) -> Vec<Prefetch> {
    let mut prefetches = Vec::new();
    let mut budget = survey.machine.cache_bytes / 12;
    let mut fetched = FxHashSet::default();
    for (node, places) in &record.members {
        let unit = survey.unit(*node);
        let call = &unit.code().call;
        for (index, reference) in call.references.iter().enumerate() {
            let through = unit.touches.iter().filter(|touch| touch.reference == index);
            let Some((bytes, store)) = through
                .filter_map(|touch| Some((worth_fetching(unit, touch, survey)?, touch.store)))
                .max()
            else {
                continue;
            };
            let Some(pointer) = call.place_of(reference.at, places) else {
                continue;
            };
            if prefetches.len() < MAX_PREFETCHES && budget > 0 && fetched.insert((store, bytes)) {
                let bytes = bytes.min(budget);
                budget -= bytes;
                prefetches.push(Prefetch {
                    pointer,
                    lines: bytes.div_ceil(CACHE_LINE) as u32,
                });
            }
        }
    }
    prefetches
}

/// How many bytes from the touch's pointer on.
fn worth_fetching(unit: &Unit<'_>, touch: &Touch, survey: &Survey<'_>) -> Option<u64> {
    let bytes = touch.range.end.checked_sub(touch.origin?)?;
    let extent = unit.access(touch).extent.as_ref();
    let is_streamed = extent.is_some_and(|extent| extent.end <= (bytes + SMALL_BYTES) as i64);
    (touch.reads()
        && (is_streamed || bytes <= SMALL_BYTES)
        && survey.stores[&touch.store].is_lasting())
    .then_some(bytes)
}
