//! What an early kernel fetches while it waits.

use cuweft_ptx::compose::{CACHE_LINE, Prefetch};
use rustc_hash::FxHashSet;

use super::record::Record;
use crate::survey::unit::{Touch, Unit};
use crate::survey::{Store, Survey};

/// A view no larger than this is fetched whole even if little of it may be read.
const SMALL_BYTES: u64 = 256 << 10;

const MAX_PREFETCHES: usize = 12;

/// Whether the graph uses so much memory that the cache forgets it between launches.
pub(super) fn outgrows_cache(survey: &Survey<'_>) -> bool {
    let lasting = survey.stores.values().filter(|store| is_lasting(store));
    lasting
        .filter_map(|store| store.buffer.as_ref())
        .map(|buffer| buffer.bytes)
        .sum::<u64>()
        > survey.machine.cache_bytes / 2
}

/// A temporary was written a moment ago, so the cache has it.
fn is_lasting(store: &Store) -> bool {
    store.home.is_none() && !store.is_on_host()
}

/// The second-level cache is coherent, so fetching early is right whoever writes the memory.
pub(super) fn prefetches(record: &Record, survey: &Survey<'_>) -> Vec<Prefetch> {
    let mut prefetches = Vec::new();
    let mut budget = survey.machine.cache_bytes / 6;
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
    let is_streamed = unit.pattern(touch).is_some_and(|pattern| {
        u64::try_from(pattern.extent().end).is_ok_and(|end| end <= touch.range.end + SMALL_BYTES)
    });
    (touch.reads()
        && is_lasting(&survey.stores[&touch.store])
        && (is_streamed || bytes <= SMALL_BYTES))
        .then_some(bytes)
}
