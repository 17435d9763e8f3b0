//! Absorb, for a cheap one-block producer: every block of the next stage repeats it, and keeps the
//! results in its own shared memory. The first block also stores those that are read elsewhere.

use cuweft_ptx::compose::{Home, Seat};
use rustc_hash::FxHashSet;

use super::forward::{MAX_HOME_BYTES, Visit, home_offsets, is_self_contained, visits, window};
use super::seating::{Reach, Seated};
use crate::cost;
use crate::schedule::{Item, Lane, MAX_THREADS, Member, Size, Stage, Task, Treatment, continues};
use crate::survey::unit::Touch;
use crate::survey::{MAX_SHARED_BYTES, Survey};

/// The most that every block may read again, and the longest that it may take.
const MAX_BYTES: f32 = 48e3;
const MAX_TIME: f32 = 3.0;

/// Makes each stage that only the next one follows a prologue of that, where it can and should be.
pub(crate) fn repeat(items: Vec<Item>, survey: &Survey<'_>) -> Vec<Item> {
    let continues = continues(&items);
    let (mut kept, mut places) = (Vec::<Item>::new(), Vec::new());
    for (mut item, continues) in items.into_iter().zip(continues) {
        item.inputs
            .iter_mut()
            .for_each(|input| input.from = places[input.from]);
        if continues
            && let (
                Some(Item {
                    task: Task::Stage(producer),
                    inputs,
                }),
                Task::Stage(consumer),
            ) = (kept.last(), &mut item.task)
            && let Some(repetition) = Repetition::of(producer, consumer, survey)
        {
            repetition.apply(consumer);
            item.inputs.clone_from(inputs);
            kept.pop();
        }
        places.push(kept.len());
        kept.push(item);
    }
    kept
}

/// What a producer and a consumer become when the first is the second's prologue.
struct Repetition {
    prologue: Lane,
    /// By member, counted through the producer and then the consumer, and by touch.
    treatments: Vec<((usize, usize), Treatment)>,
    home_bytes: u32,
}

impl Repetition {
    fn of(producer: &Stage, consumer: &Stage, survey: &Survey<'_>) -> Option<Self> {
        let ([lane], None, None) = (&producer.lanes[..], &producer.prologue, &consumer.prologue)
        else {
            return None;
        };
        let lane = &in_one_block(lane, survey).filter(|squeezed| {
            is_worthwhile(lane, squeezed, consumer, survey)
                && producer.can_share_blocks(1, survey)
                && consumer.can_share_blocks(1, survey)
                && (squeezed.members.iter()).all(|member| gives_one_result(member, survey))
        })?;
        let producers: FxHashSet<_> = lane.members.iter().map(|member| member.node).collect();
        let everyone: FxHashSet<_> = producers
            .iter()
            .copied()
            .chain(consumer.members().map(|member| member.node))
            .collect();
        let mut repetition = Self {
            prologue: lane.clone(),
            treatments: Vec::new(),
            home_bytes: 0,
        };
        for (id, mut visits) in visits(lane.members.iter().chain(consumer.members()), survey) {
            let (store, is_produced) = (&survey.stores[&id], |visit: &Visit<'_>| {
                visit.at.0 < lane.members.len()
            });
            let produced: Vec<_> = visits
                .iter()
                .filter(|visit| is_produced(visit))
                .map(|visit| visit.touch)
                .collect();
            let mut consumed = visits
                .iter()
                .filter(|visit| !is_produced(visit) && visit.touch.writes());
            if consumed.any(|visit| produced.iter().any(|touch| touch.overlaps(visit.touch))) {
                return None;
            }
            visits.retain(|visit| {
                produced
                    .iter()
                    .any(|touch| touch.writes() && touch.overlaps(visit.touch))
            });
            if !visits.is_empty() {
                let is_read_elsewhere = !store.is_private()
                    || store
                        .readers
                        .iter()
                        .any(|reader| !everyone.contains(reader));
                if !is_self_contained(store, &visits, &producers, survey) {
                    return None;
                }
                repetition.give_home(&visits, is_read_elsewhere)?;
            }
        }
        let own_shared_bytes = lane.size.shared_bytes - lane.home_bytes + repetition.home_bytes;
        let fits = own_shared_bytes + consumer.shared_bytes() <= MAX_SHARED_BYTES;
        (fits
            && (producer.size(survey) + consumer.size(survey))
                .excess(survey)
                .is_none())
        .then_some(repetition)
    }

    fn give_home(&mut self, visits: &[Visit<'_>], is_read_elsewhere: bool) -> Option<()> {
        let (start, bytes, _) = window(visits, 1)
            .filter(|window| u64::from(self.home_bytes) + window.1 <= MAX_HOME_BYTES)?;
        for (visit, offset) in visits
            .iter()
            .zip(home_offsets(visits, start, self.home_bytes)?)
        {
            let publish = visit.touch.writes() && is_read_elsewhere;
            self.treatments.push((
                visit.at,
                Treatment::Shared {
                    home: Home::Prologue(offset),
                    publish,
                },
            ));
        }
        self.home_bytes += bytes as u32;
        Some(())
    }

    fn apply(self, consumer: &mut Stage) {
        let mut prologue = self.prologue;
        prologue
            .members
            .iter_mut()
            .for_each(|member| member.treatments.fill(Treatment::Memory));
        prologue.slots = vec![Vec::new(); prologue.runs().count()];
        let shared_bytes = prologue.size.shared_bytes - prologue.home_bytes + self.home_bytes;
        (prologue.size, prologue.home_bytes) = (
            Size {
                shared_bytes,
                ..prologue.size
            },
            self.home_bytes,
        );
        let lanes = std::iter::once(&mut prologue).chain(&mut consumer.lanes);
        let mut members: Vec<_> = lanes.flat_map(|lane| &mut lane.members).collect();
        for ((member, touch), treatment) in self.treatments {
            members[member].treatments[touch] = treatment;
        }
        consumer.prologue = Some(prologue);
    }
}

/// The lane as one block. Threads that do not cooperate can be dealt out in any way.
fn in_one_block(lane: &Lane, survey: &Survey<'_>) -> Option<Lane> {
    if lane.blocks == 1 {
        return Some(lane.clone());
    }
    let busy = |member: &Member| {
        survey
            .unit(member.node)
            .code()
            .footprint
            .busy_threads
            .filter(|_| member.seating.leader.is_none())
    };
    let threads = lane
        .members
        .iter()
        .try_fold(0, |most, member| Some(busy(member)?.max(most)))? as u32;
    let turns = threads.div_ceil(MAX_THREADS);
    let team = threads.div_ceil(turns).next_multiple_of(32);
    let mut squeezed = Lane {
        team,
        blocks: 1,
        padded_blocks: 1,
        demand: lane.demand.in_turns(turns),
        ..lane.clone()
    };
    squeezed
        .members
        .iter_mut()
        .for_each(|member| member.seating.seat = Seat::Spread(team * turns));
    Some(squeezed)
}

fn is_worthwhile(written: &Lane, lane: &Lane, consumer: &Stage, survey: &Survey<'_>) -> bool {
    let machine = &survey.machine;
    // Every resident block repeats it, and blocks that stay resident cannot even out their work.
    let fills_device =
        consumer.blocks() > consumer.teams_within(MAX_THREADS) * machine.multiprocessors;
    let repeated = if fills_device {
        lane.demand.throughput_time(1)
    } else {
        0.0
    };
    let added = lane.time(machine) - written.time(machine) + repeated;
    let is_steady = !fills_device
        || consumer.time(machine) < 20.0 * cost::EDGE && !consumer.demand().is_open_ended;
    let is_cheap = !lane.demand.is_open_ended
        && lane.demand.bytes <= MAX_BYTES
        && lane.time(machine) <= MAX_TIME;
    is_steady && is_cheap && added < cost::EARLY_EDGE * 0.75
}

/// Whether blocks that each run a member are sure to agree on what it writes.
pub(super) fn gives_one_result(member: &Member, survey: &Survey<'_>) -> bool {
    let unit = survey.unit(member.node);
    let is_settled = |touch: &Touch| {
        let seated = touch
            .writes()
            .then(|| Seated::new(unit, touch, member.seating));
        let is_contested = seated.is_some_and(|seated| seated.reach(&seated) != Reach::Thread);
        !is_contested && !survey.stores[&touch.store].is_on_host()
    };
    !unit.code().call.known.code.may_vary() && unit.touches.iter().all(is_settled)
}
