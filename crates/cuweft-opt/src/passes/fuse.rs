//! Fuse: puts a unit in the lane of the units that it depends on, if each of its blocks needs only
//! what the same block of theirs did.
//!
//! Every lane has a level, above those of all other lanes that it depends on. A unit may join only
//! the highest lanes among its inputs, which merges them; those share a level and so cannot depend
//! on each other. No cycle can arise, and none has to be looked for.

use std::ops::Range;

use cuweft_ir::NodeId;
use cuweft_ptx::analysis::Cooperation;
use cuweft_ptx::compose::Seat;
use rustc_hash::FxHashMap;

use super::relax::Dependences;
use super::seating::{Reach, Seated};
use crate::Pass;
use crate::cost::{self, Demand};
use crate::plan::report::{Apart, Separation};
use crate::schedule::{Lane, MAX_THREADS, Member, Seating, Size, Treatment};
use crate::survey::Survey;
use crate::survey::unit::{StoreId, Touch, Unit, overlap};

/// The most distinct touches of a lane that one touch is compared with.
const MAX_CONFLICTS: usize = 96;

/// A member's touch, for later units to be checked against.
struct Entry {
    node: NodeId,
    phase: u32,
    writes: bool,
    range: Range<u64>,
    seated: Seated,
}

/// A lane, or a unit that stays as it is.
#[derive(Default)]
pub(crate) struct Group {
    pub level: u32,
    pub units: Vec<usize>,
    /// Without members if the unit stays.
    pub lane: Lane,
    /// Whether a unit outside it depends on it.
    is_followed: bool,
    entries: FxHashMap<StoreId, Vec<Entry>>,
}

/// How a unit would join some lanes.
struct Joining {
    seating: Seating,
    phase: u32,
    team: u32,
    blocks: u32,
    demand: Demand,
    time: f32,
}

struct Fuser<'a> {
    survey: &'a Survey<'a>,
    groups: Vec<Group>,
    group_of: Vec<usize>,
}

/// The groups of a region, some of them emptied by merging.
pub(crate) fn fuse(
    survey: &Survey<'_>,
    region: &Dependences,
    separations: &mut Vec<Separation>,
) -> Vec<Group> {
    let mut fuser = Fuser {
        survey,
        groups: Vec::new(),
        group_of: Vec::new(),
    };
    for (index, inputs) in region.inputs.iter().enumerate() {
        fuser.place(&region.units, index, inputs, separations);
    }
    for group in &mut fuser.groups {
        let order = |member: &Member| {
            (
                member.phase,
                member.seating.seat,
                survey.position(member.node),
            )
        };
        group.lane.members.sort_unstable_by_key(order);
        group.entries = FxHashMap::default();
    }
    fuser.groups
}

fn lane_of(unit: &Unit<'_>, survey: &Survey<'_>) -> Lane {
    let demand = Demand::of(unit, survey);
    let Some(traced) = unit.traced.as_ref().filter(|_| unit.stays.is_none()) else {
        let shape = unit.traced.as_ref().map(|traced| traced.shape());
        let blocks = shape.map_or(survey.machine.multiprocessors, |shape| {
            shape.blocks().min(1 << 30) as u32
        });
        return Lane {
            team: shape.map_or(32, |shape| shape.threads_per_block() as u32),
            blocks,
            demand,
            ..Lane::default()
        };
    };
    let (code, seating) = (&traced.call.known.code, Seating::natural(traced));
    let (threads, is_alone) = (
        traced.shape().threads_per_block() as u32,
        traced.must_end_kernel(),
    );
    let shared = code.shared_layout(traced.shape().shared_bytes);
    Lane {
        members: vec![Member {
            node: unit.node,
            phase: 0,
            seating,
            treatments: vec![Treatment::Memory; unit.touches.len()],
        }],
        team: if is_alone {
            threads
        } else {
            threads.next_multiple_of(32)
        },
        is_rigid: traced.cooperation() == Cooperation::Barriers,
        is_alone: is_alone || shared.alignment > SHARED_ALIGNMENT,
        blocks: seating.blocks(traced),
        demand,
        size: Size {
            members: 1,
            lines: traced.footprint.length,
            // With room for padding, and for the number of its threads.
            argument_bytes: code
                .parameters()
                .map(|(parameter, align)| parameter.size + align.saturating_sub(4) as usize)
                .sum::<usize>()
                + 8,
            shared_bytes: (shared.bytes as u32).next_multiple_of(SHARED_ALIGNMENT),
        },
        ..Lane::default()
    }
}

/// Every piece of a generated kernel's shared memory starts at a multiple of this.
pub(crate) const SHARED_ALIGNMENT: u32 = 16;

fn remember(entries: &mut FxHashMap<StoreId, Vec<Entry>>, member: &Member, survey: &Survey<'_>) {
    let unit = survey.unit(member.node);
    for touch in survey.contested(unit) {
        let entry = Entry {
            node: unit.node,
            phase: member.phase,
            writes: touch.writes(),
            range: touch.range.clone(),
            seated: Seated::new(unit, touch, member.seating),
        };
        // Entries are large, and most stores get only one.
        let known = entries
            .entry(touch.store)
            .or_insert_with(|| Vec::with_capacity(1));
        let is_same = |other: &Entry| {
            (other.writes, &other.range, &other.seated)
                == (entry.writes, &entry.range, &entry.seated)
        };
        known.retain(|other| !is_same(other) || other.phase > entry.phase);
        known.push(entry);
    }
}

/// The unit that it is about, if one in particular, and the reason.
type Refusal = (Option<NodeId>, Apart);

impl Fuser<'_> {
    fn place(
        &mut self,
        units: &[NodeId],
        index: usize,
        inputs: &[usize],
        separations: &mut Vec<Separation>,
    ) {
        let unit = self.survey.unit(units[index]);
        let mut followed: Vec<_> = inputs.iter().map(|&input| self.group_of[input]).collect();
        followed.sort_unstable();
        followed.dedup();
        let top = followed.iter().map(|&group| self.groups[group].level).max();
        let (highest, lower): (Vec<_>, Vec<_>) = followed
            .iter()
            .partition(|&&group| Some(self.groups[group].level) == top);
        let own = Group {
            level: top.map_or(0, |level| level + 1),
            units: vec![index],
            lane: lane_of(unit, self.survey),
            ..Group::default()
        };
        match top.map(|_| self.best_joining(unit, &own.lane, &highest)) {
            Some(Ok(joining)) => self.join(own, &highest, &joining),
            Some(Err((from, why))) => {
                let nearest = inputs
                    .iter()
                    .filter(|&&input| highest.contains(&self.group_of[input]))
                    .max();
                let from = from.or(nearest.map(|&input| units[input]));
                separations.extend(from.map(|from| Separation {
                    node: unit.node,
                    from,
                    why,
                }));
                self.start_above(unit, own, &lower);
            }
            None => self.start_above(unit, own, &[]),
        }
        for group in followed
            .into_iter()
            .filter(|&group| group != self.group_of[index])
        {
            self.groups[group].is_followed = true;
        }
    }

    /// Starts a lane at the unit's own level. A lower lane that nothing else follows is lifted into
    /// it if memory would otherwise carry their common bytes twice.
    fn start_above(&mut self, unit: &Unit<'_>, mut own: Group, lower: &[usize]) {
        let outgrows_cache =
            |lane: &Lane| lane.demand.bytes > (self.survey.machine.cache_bytes / 4) as f32;
        let mut liftable = lower.iter().filter(|&&group| {
            !self.groups[group].is_followed && outgrows_cache(&self.groups[group].lane)
        });
        if let Some((group, joining)) = liftable
            .find_map(|&group| Some((group, self.best_joining(unit, &own.lane, &[group]).ok()?)))
        {
            self.groups[group].level = own.level;
            return self.join(own, &[group], &joining);
        }
        if let Some(member) = own.lane.members.first() {
            remember(&mut own.entries, member, self.survey);
        }
        self.group_of.push(self.groups.len());
        self.groups.push(own);
    }

    fn best_joining(
        &self,
        unit: &Unit<'_>,
        own: &Lane,
        groups: &[usize],
    ) -> Result<Joining, Refusal> {
        let because = |reason: &'static str| (None, Apart::Because(reason.into()));
        let lanes = || {
            groups
                .iter()
                .map(|&group| &self.groups[group].lane)
                .chain([own])
        };
        if !self.survey.runs(Pass::Fuse) {
            return Err(because("Fuse is switched off"));
        } else if lanes().any(|lane| lane.members.is_empty()) {
            return Err(because("one of them stays as written"));
        } else if lanes().any(|lane| lane.is_alone) {
            return Err(because(
                "in one of them, some threads finish while others wait at a barrier or in a warp operation",
            ));
        } else if let Some(limit) = lanes()
            .fold(Size::default(), |all, lane| all + lane.size)
            .excess(self.survey)
        {
            return Err(because(limit));
        }
        let is_crowded = |touch: &Touch| self.conflicts(touch, groups).nth(MAX_CONFLICTS).is_some();
        if unit.touches.iter().any(is_crowded) {
            return Err(because(
                "they use one buffer in too many different ways to compare",
            ));
        }
        let mut attempts = self
            .seatings(unit, groups)
            .into_iter()
            .map(|seating| self.joining(unit, own, groups, seating));
        let first = attempts.next().expect("a unit has its natural seating");
        attempts.fold(first, |best, next| match (&best, &next) {
            (Ok(old), Ok(new)) if (new.phase, new.time) < (old.phase, old.time) => next,
            (Err(_), Ok(_)) => next,
            _ => best,
        })
    }

    fn conflicts<'a>(
        &'a self,
        touch: &'a Touch,
        groups: &'a [usize],
    ) -> impl Iterator<Item = &'a Entry> {
        let entries = groups
            .iter()
            .filter_map(|&group| self.groups[group].entries.get(&touch.store))
            .flatten();
        entries
            .filter(|entry| (entry.writes || touch.writes()) && overlap(&entry.range, &touch.range))
    }

    /// The ways worth trying to deal out the unit's threads, its own first.
    fn seatings(&self, unit: &Unit<'_>, groups: &[usize]) -> Vec<Seating> {
        const MAX_TRIED: usize = 6;
        let natural = Seating::natural(unit.code());
        let mut seatings = vec![natural];
        let Some(threads) = unit.code().footprint.busy_threads else {
            return seatings;
        };
        let spread = |per_block: i64| {
            let per_block = u32::try_from(per_block)
                .ok()
                .filter(|count| (1..=1 << 16).contains(count))?;
            Some(Seating {
                seat: Seat::Spread(per_block),
                ..natural
            })
        };
        for touch in &unit.touches {
            let own_stride = unit
                .access(touch)
                .pattern
                .as_ref()
                .map_or(0, |pattern| pattern.axes[0].global.stride);
            for entry in self.conflicts(touch, groups) {
                let same_seat = match entry.seated.seating.seat {
                    Seat::Spread(per_block) => spread(per_block.into()),
                    Seat::Whole => Seating::following(&entry.seated, threads),
                };
                let by_bytes = entry
                    .seated
                    .by_block()
                    .and_then(|sweep| spread(sweep.owners[0].stride.checked_div(own_stride)?));
                let one_block =
                    spread((threads as i64).max(32)).filter(|_| entry.seated.blocks == 1);
                for seating in [same_seat, by_bytes, one_block].into_iter().flatten() {
                    seatings.extend(
                        (!seatings.contains(&seating) && seatings.len() < MAX_TRIED)
                            .then_some(seating),
                    );
                }
            }
        }
        seatings
    }

    fn joining(
        &self,
        unit: &Unit<'_>,
        own: &Lane,
        groups: &[usize],
        seating: Seating,
    ) -> Result<Joining, Refusal> {
        let mut phase = 0;
        let mut is_thread_local = true;
        for touch in &unit.touches {
            let seated = std::cell::LazyCell::new(|| Seated::new(unit, touch, seating));
            for entry in self.conflicts(touch, groups) {
                let reach = entry.seated.reach(&seated);
                if reach == Reach::Grid {
                    let is_exact = entry.seated.pattern.is_some() && seated.pattern.is_some();
                    return Err((
                        Some(entry.node),
                        Apart::Crosses {
                            reference: touch.reference,
                            is_exact,
                        },
                    ));
                }
                is_thread_local &= reach == Reach::Thread;
                phase = phase.max(entry.phase + u32::from(reach == Reach::Block));
            }
        }
        let lanes = || groups.iter().map(|&group| &self.groups[group].lane);
        let blocks = lanes()
            .map(|lane| lane.blocks)
            .fold(seating.blocks(unit.code()), u32::max);
        let team = team(lanes(), own, unit, seating, blocks).ok_or((
            None,
            Apart::Because("they use barriers in blocks of different sizes".into()),
        ))?;
        let is_in_place = || {
            let has_its_shape = |lane: &Lane| (lane.blocks, lane.team) == (own.blocks, own.team);
            is_thread_local
                && seating == Seating::natural(unit.code())
                && lanes().all(has_its_shape)
        };
        if self.survey.machine.is_interpreter && !is_in_place() {
            let reason = "on the CPU, only kernels of one shape gain, in which each thread needs only its own results";
            return Err((None, Apart::Because(reason.into())));
        }
        let turns = match seating.seat {
            Seat::Spread(per_block) => unit
                .code()
                .threads()
                .min(per_block.into())
                .div_ceil(team.into())
                .max(1) as u32,
            Seat::Whole => 1,
        };
        // A thread's loads overlap those of the code before it, and some become registers.
        let overlapped = if is_thread_local {
            own.demand.loads.min(1.0) * 0.75
        } else {
            0.0
        };
        let added = Demand {
            loads: own.demand.loads - overlapped,
            ..own.demand
        }
        .in_turns(turns);
        let demand = lanes().fold(added, |all, lane| all.then(lane.demand));
        let machine = &self.survey.machine;
        let time = demand.time(blocks, machine.room(team)) + cost::BLOCK_BARRIER * phase as f32;
        let earlier = lanes().fold(Demand::default(), |all, lane| all.beside(lane.demand));
        let earlier_time = lanes()
            .map(|lane| lane.time(machine))
            .fold(earlier.throughput_time(machine.multiprocessors), f32::max);
        let apart = earlier_time
            + cost::EARLY_EDGE
            + own.time(machine)
            + cost::BLOCK_BARRIER * phase.saturating_sub(1) as f32;
        // Squeezing a grid into one block looks cheap one kernel at a time, and then traps its successors.
        let is_squeezed = turns > 1 && (blocks == 1 && own.blocks > 1 || own.demand.is_open_ended);
        if is_squeezed || f64::from(1.0 - time / apart) < self.survey.options.min_benefit {
            return Err((
                None,
                Apart::Because("one kernel is not expected to be enough faster".into()),
            ));
        }
        Ok(Joining {
            seating,
            phase,
            team,
            blocks,
            demand,
            time,
        })
    }

    fn join(&mut self, mut own: Group, groups: &[usize], joining: &Joining) {
        let largest = groups
            .iter()
            .copied()
            .max_by_key(|&group| self.groups[group].units.len());
        let into = largest.expect("a unit joins the lanes of its inputs");
        (own.lane.members[0].phase, own.lane.members[0].seating) = (joining.phase, joining.seating);
        let member = own.lane.members[0].clone();
        self.group_of.push(into);
        let others: Vec<_> = (groups.iter().filter(|&&group| group != into))
            .map(|&group| std::mem::take(&mut self.groups[group]))
            .collect();
        let group = &mut self.groups[into];
        for other in others.into_iter().chain([own]) {
            other
                .units
                .iter()
                .for_each(|&unit| self.group_of[unit] = into);
            group.units.extend(other.units);
            group.lane.members.extend(other.lane.members);
            group.lane.size = group.lane.size + other.lane.size;
            group.lane.is_rigid |= other.lane.is_rigid;
            group.is_followed |= other.is_followed;
            for (store, entries) in other.entries {
                group.entries.entry(store).or_default().extend(entries);
            }
        }
        (group.lane.team, group.lane.blocks, group.lane.demand) =
            (joining.team, joining.blocks, joining.demand);
        remember(&mut group.entries, &member, self.survey);
    }
}

/// The threads per block that suit all of the lanes and the unit, if any number does.
fn team<'a>(
    lanes: impl Iterator<Item = &'a Lane> + Clone,
    own: &'a Lane,
    unit: &Unit<'_>,
    seating: Seating,
    blocks: u32,
) -> Option<u32> {
    let is_free = unit.code().footprint.busy_threads.is_some();
    let needed = lanes
        .clone()
        .map(|lane| lane.team)
        .fold(if is_free { 32 } else { own.team }, u32::max);
    let mut rigid = lanes.chain([own]).filter(|lane| lane.is_rigid).peekable();
    if rigid.peek().is_some() {
        return rigid.all(|lane| lane.team == needed).then_some(needed);
    }
    Some(match seating.seat {
        Seat::Spread(per_block) if is_free && (blocks == 1 || per_block <= own.team) => {
            let busy = unit.code().threads().min(per_block.into()) as u32;
            needed.max(busy.next_multiple_of(32).min(MAX_THREADS))
        }
        Seat::Spread(_) | Seat::Whole => needed,
    })
}
