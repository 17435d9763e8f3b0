//! Keeps what a lane's members pass to each other on the chip: in registers within a run, and in
//! shared memory within a block. Stores that nothing else reads are then dropped.

use cuweft_ir::NodeId;
use cuweft_ptx::compose::Home;
use cuweft_ptx::footprint::{Access, Pattern, Use};
use rustc_hash::{FxHashMap, FxHashSet};

use super::fuse::SHARED_ALIGNMENT;
use super::seating::{Reach, Seated};
use crate::schedule::{Lane, Member, Size, Treatment};
use crate::survey::kernels::low_bits;
use crate::survey::unit::{StoreId, Touch, contains};
use crate::survey::{Store, Survey};

/// The most shared memory that a team or a prologue gives to stand for global memory.
pub(crate) const MAX_HOME_BYTES: u64 = 16 << 10;

/// One touch of one member.
pub(crate) struct Visit<'a> {
    /// The member's place in the list that was searched, and the touch's in its unit.
    pub at: (usize, usize),
    pub node: NodeId,
    pub touch: &'a Touch,
    pub access: &'a Access,
    pub seated: Seated,
}

/// The members' touches, store by store in the order of first use.
pub(crate) fn visits<'a, 'b>(
    members: impl Iterator<Item = &'b Member>,
    survey: &'a Survey<'_>,
) -> Vec<(StoreId, Vec<Visit<'a>>)> {
    let mut places = FxHashMap::default();
    let mut found = Vec::new();
    for (place, member) in members.enumerate() {
        let touches = survey.unit(member.node).touches.iter().enumerate();
        for (index, touch) in touches.filter(|(_, touch)| survey.stores[&touch.store].changes) {
            let next = places.len();
            found.push((
                *places.entry(touch.store).or_insert(next),
                (place, index),
                member,
            ));
        }
    }
    found.sort_unstable_by_key(|&(list, at, _)| (list, at));
    let visit = |&(_, at, member): &(_, (usize, usize), &Member)| {
        let unit = survey.unit(member.node);
        let touch = &unit.touches[at.1];
        Visit {
            at,
            node: member.node,
            touch,
            access: unit.access(touch),
            seated: Seated::new(unit, touch, member.seating),
        }
    };
    let of_store = |found: &[_]| {
        let visits: Vec<_> = found.iter().map(visit).collect();
        (visits[0].touch.store, visits)
    };
    found.chunk_by(|a, b| a.0 == b.0).map(of_store).collect()
}

/// Whether a temporary holds nothing, on entry to these nodes, that anything could have put there.
fn starts_undefined(store: &Store, nodes: &FxHashSet<NodeId>, survey: &Survey<'_>) -> bool {
    let is_here = |writer: &NodeId| {
        nodes.contains(writer) && store.home == Some(survey.written.body_of(*writer))
    };
    store.is_private() && store.writers.iter().all(is_here)
}

pub(crate) fn forward(lane: &mut Lane, survey: &Survey<'_>) {
    lane.slots = vec![Vec::new(); lane.runs().count()];
    if lane.members.len() == 1 {
        return;
    }
    for (run, slots) in lane
        .members
        .chunk_by_mut(Member::shares_run)
        .zip(&mut lane.slots)
    {
        let nodes = run.iter().map(|member| member.node).collect();
        for (store, visits) in visits(run.iter(), survey) {
            let registers = Registers {
                survey,
                store: &survey.stores[&store],
                visits: &visits,
                nodes: &nodes,
            };
            for ((member, touch), treatment) in registers.treatments(slots) {
                run[member].treatments[touch] = treatment;
            }
        }
    }
    keep_in_shared_memory(lane, survey);
}

/// One run's uses of one store.
struct Registers<'a> {
    survey: &'a Survey<'a>,
    store: &'a Store,
    visits: &'a [Visit<'a>],
    nodes: &'a FxHashSet<NodeId>,
}

/// Equal for accesses that give each thread the same bytes, in the same pieces.
type Slot = (i64, u32, u32, [[i64; 3]; 3]);

fn slot(visit: &Visit<'_>) -> Option<Slot> {
    let pattern = visit
        .seated
        .pattern
        .as_ref()
        .filter(|pattern| pattern.others.is_empty())?;
    Some((
        visit.seated.origin + pattern.offset,
        pattern.bytes,
        visit.access.element_bytes,
        strides(pattern),
    ))
}

fn strides(pattern: &Pattern) -> [[i64; 3]; 3] {
    pattern
        .axes
        .map(|axis| [axis.thread.stride, axis.block.stride, axis.global.stride])
}

/// Whether no thread's access may share a byte with any thread's other access.
fn are_disjoint(a: &Visit<'_>, b: &Visit<'_>) -> bool {
    let within_threads =
        |((first, first_bytes, _, strides), (second, second_bytes, _, same)): (Slot, Slot)| {
            let is_apart = first + i64::from(first_bytes) <= second
                || second + i64::from(second_bytes) <= first;
            strides == same && is_apart && a.seated.reach(&b.seated) == Reach::Thread
        };
    !a.touch.overlaps(b.touch) || slot(a).zip(slot(b)).is_some_and(within_threads)
}

impl Registers<'_> {
    fn treatments(&self, slots: &mut Vec<(u32, u32)>) -> Vec<((usize, usize), Treatment)> {
        let mut keys: Vec<Slot> = self
            .visits
            .iter()
            .filter(|visit| visit.touch.writes())
            .filter_map(slot)
            .collect();
        keys.sort_unstable();
        keys.dedup();
        let mut treatments = Vec::new();
        for key in keys {
            let (own, foreign): (Vec<_>, Vec<_>) = self
                .visits
                .iter()
                .partition(|visit| slot(visit) == Some(key));
            let Some(served) = self.served(&own, &foreign) else {
                continue;
            };
            let number = slots.len() as u32;
            slots.extend((!served.is_empty()).then_some((key.2, key.1 / key.2)));
            treatments.extend(served.iter().map(|&at| {
                (
                    at,
                    Treatment::Register {
                        slot: number,
                        publish: false,
                    },
                )
            }));
            for store in own.iter().filter(|visit| visit.touch.writes()) {
                let publish = self.is_read(store, &own, &served);
                treatments.push((
                    store.at,
                    match (served.is_empty(), publish) {
                        (true, true) => Treatment::Memory,
                        (true, false) => Treatment::Drop,
                        (false, _) => Treatment::Register {
                            slot: number,
                            publish,
                        },
                    },
                ));
            }
        }
        treatments
    }

    /// The loads that a register can serve; `None` if a register cannot follow the memory.
    fn served(
        &self,
        own: &[&Visit<'_>],
        foreign: &[&Visit<'_>],
    ) -> Option<FxHashSet<(usize, usize)>> {
        let mut stores: Vec<_> = own.iter().filter(|visit| visit.touch.writes()).collect();
        let all_plain = stores.iter().all(|store| store.access.is_forwardable);
        // Stores that are alike answer every question alike, and the first covers most.
        stores.dedup_by(|later, earlier| later.seated == earlier.seated);
        let is_clear = |other: &&Visit<'_>| {
            !other.touch.writes() || own.iter().all(|visit| are_disjoint(visit, other))
        };
        let is_undefined = starts_undefined(self.store, self.nodes, self.survey);
        let can_serve = |load: &&&Visit<'_>| {
            let is_covered = stores
                .iter()
                .any(|store| store.at.0 < load.at.0 && store.seated.covers(&load.seated));
            let is_own = stores
                .iter()
                .all(|store| store.seated.reach(&load.seated) == Reach::Thread);
            load.touch.usage == Use::Read
                && load.access.is_forwardable
                && is_own
                && (is_covered || is_undefined)
        };
        (all_plain && foreign.iter().all(is_clear))
            .then(|| own.iter().filter(can_serve).map(|load| load.at).collect())
    }

    /// Whether what a store puts in memory may be read from there.
    fn is_read(
        &self,
        store: &Visit<'_>,
        own: &[&Visit<'_>],
        served: &FxHashSet<(usize, usize)>,
    ) -> bool {
        let overwrites = |later: &&&Visit<'_>| {
            later.at.0 > store.at.0
                && later.touch.writes()
                && later.seated.covers(&store.seated)
                && later.seated.reach(&store.seated) == Reach::Thread
        };
        let overwritten_in = own.iter().find(overwrites).map(|later| later.at.0);
        let meanwhile = store.at.0..=overwritten_in.unwrap_or(usize::MAX);
        // In a loop, an earlier member reads what the last pass left.
        let survives = overwritten_in.is_none()
            && self.store.home != Some(self.survey.written.body_of(store.node));
        let is_read_here = self.visits.iter().any(|load| {
            load.touch.reads()
                && (survives || meanwhile.contains(&load.at.0))
                && !served.contains(&load.at)
                && !are_disjoint(load, store)
        });
        let is_read_later = || {
            self.survey.is_read_later(self.store, store.node, |reader| {
                self.nodes.contains(&reader)
            })
        };
        is_read_here || overwritten_in.is_none() && is_read_later()
    }
}

/// Whether shared memory can stand for the bytes that `visits` use: all that is read there, one of
/// the `producers` wrote first.
pub(crate) fn is_self_contained(
    store: &Store,
    visits: &[Visit<'_>],
    producers: &FxHashSet<NodeId>,
    survey: &Survey<'_>,
) -> bool {
    let is_aligned = store
        .buffer
        .as_ref()
        .is_some_and(|buffer| low_bits(&buffer.whole()) == 0);
    let is_covered = |load: &Visit<'_>| {
        visits.iter().any(|earlier| {
            let fills = earlier.touch.writes()
                && earlier
                    .seated
                    .pattern
                    .as_deref()
                    .is_some_and(Pattern::fills_extent);
            let is_before =
                !producers.contains(&load.node) || survey.precedes(earlier.node, load.node);
            fills && contains(&earlier.touch.range, &load.touch.range) && is_before
        })
    };
    let is_undefined = starts_undefined(store, producers, survey);
    let is_served = |visit: &Visit<'_>| match visit.touch.usage {
        Use::Read => is_undefined || is_covered(visit),
        Use::Write => true,
        Use::Update => false,
    };
    // A kernel that looks at its pointer may choose accesses that suit only that address.
    !store.escapes
        && is_aligned
        && visits
            .iter()
            .all(|visit| visit.access.is_sole && is_served(visit))
}

/// Serves from shared memory the loads of what the same block stored, where no register does.
fn keep_in_shared_memory(lane: &mut Lane, survey: &Survey<'_>) {
    let nodes = lane.members.iter().map(|member| member.node).collect();
    for (id, visits) in visits(lane.members.iter(), survey) {
        let store = &survey.stores[&id];
        let is_untreated = |visit: &Visit<'_>| {
            lane.members[visit.at.0].treatments[visit.at.1] == Treatment::Memory
        };
        if visits.iter().all(is_untreated)
            && visits.iter().any(|visit| visit.touch.reads())
            && is_self_contained(store, &visits, &nodes, survey)
            && let Some((start, bytes, per_block)) = window(&visits, lane.blocks)
            && u64::from(lane.home_bytes) + bytes <= MAX_HOME_BYTES / 4
            && let size = (lane.size
                + Size {
                    shared_bytes: bytes as u32,
                    ..Size::default()
                })
            && size.excess(survey).is_none()
            && let Some(offsets) = home_offsets(&visits, start, lane.home_bytes)
        {
            let is_read_elsewhere =
                !store.is_private() || store.readers.iter().any(|reader| !nodes.contains(reader));
            for (visit, offset) in visits.iter().zip(offsets) {
                let (home, publish) = (
                    Home::Team { offset, per_block },
                    visit.touch.writes() && is_read_elsewhere,
                );
                lane.members[visit.at.0].treatments[visit.at.1] =
                    Treatment::Shared { home, publish };
            }
            (lane.size, lane.home_bytes) = (size, lane.home_bytes + bytes as u32);
        }
    }
}

/// Where the bytes that the first block uses start, their aligned size, and how far they move with
/// each block; `None` unless each block keeps to its own.
pub(crate) fn window(visits: &[Visit<'_>], blocks: u32) -> Option<(i64, u64, u32)> {
    let mut steps = Vec::new();
    let mut extent = |visit: &Visit<'_>| {
        if blocks == 1 {
            return Some((
                i64::try_from(visit.touch.range.start).ok()?,
                i64::try_from(visit.touch.range.end).ok()?,
            ));
        }
        let sweep = visit
            .seated
            .by_block()
            .filter(|_| visit.seated.seating.grid[1..] == [1, 1])?;
        steps.push(
            Some(sweep.owners[0].stride).filter(|stride| stride % i64::from(sweep.bytes) == 0)?,
        );
        let first = sweep.extent_of_first_owner();
        Some((first.start, first.end))
    };
    let extents = visits.iter().map(&mut extent).collect::<Option<Vec<_>>>()?;
    let (start, end) = extents
        .into_iter()
        .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
    let step = steps.first().copied().unwrap_or(end - start);
    let keeps_apart = end - start <= step && steps.iter().all(|&other| other == step);
    let start = start - start.rem_euclid(SHARED_ALIGNMENT.into());
    let bytes = (end - start)
        .unsigned_abs()
        .next_multiple_of(SHARED_ALIGNMENT.into());
    keeps_apart.then_some((
        start,
        bytes,
        if blocks == 1 {
            0
        } else {
            u32::try_from(step).ok()?
        },
    ))
}

/// For each visit, where its pointer's target lies if byte `start` of the store lies at `home`.
pub(crate) fn home_offsets(visits: &[Visit<'_>], start: i64, home: u32) -> Option<Vec<i32>> {
    let offset = |visit: &Visit<'_>| {
        i32::try_from(i64::try_from(visit.touch.origin?).ok()? - start + i64::from(home)).ok()
    };
    visits.iter().map(offset).collect()
}
