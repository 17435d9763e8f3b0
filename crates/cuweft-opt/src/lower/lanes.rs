//! Turns a stage into its part of a recipe, and gathers its arguments.

use cuweft_ir::{Buffer, Reference, Target};
use cuweft_ptx::compose::{
    self, Bound, Code, Edit, Family, Place, Prologue, Run, Seat, Supply, Window,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::record::{Record, no_address};
use super::table::Table;
use super::turn::Turn;
use crate::passes::fuse::SHARED_ALIGNMENT;
use crate::passes::warm;
use crate::schedule::{Lane, Member, Stage, Treatment};
use crate::survey::unit::{StoreId, Touch, Unit};
use crate::survey::{Survey, store_of};

/// The memory that holds each condition whose conditional has gone into a kernel.
pub(crate) type Flags = FxHashMap<StoreId, Buffer>;

pub(super) struct Lowering<'a> {
    pub survey: &'a Survey<'a>,
    pub flags: &'a Flags,
    pub turn: Option<&'a Turn>,
    pub table: &'a Table,
    /// The stores that the cache is asked to keep.
    pub retained: &'a [StoreId],
    /// The stores that the kernel writes, if it is one stage that runs alone. Otherwise it may meet
    /// the writes of any unit, and temporaries may share memory.
    pub written: Option<FxHashSet<StoreId>>,
}

/// A lane's arguments so far.
#[derive(Default)]
struct Arguments {
    record: Record,
    /// The pointers to elided temporaries, by what they hold.
    no_addresses: FxHashMap<[u8; 8], Place>,
    last_limit: Option<(u64, Place)>,
    shared_offset: u32,
}

impl Lowering<'_> {
    pub(super) fn stage(
        &self,
        stage: &Stage,
        teams: u32,
        blocks: Option<u32>,
    ) -> (compose::Stage, Record) {
        let mut record = Record::default();
        let multiprocessors = (self.survey.machine.multiprocessors).min(blocks.unwrap_or(u32::MAX));
        let warmed = |lane: &Lane, own: &Record| {
            let budget = warm::budget(stage, lane, multiprocessors, self.survey);
            warm::windows(lane, own, budget, self.survey)
        };
        let prologue = stage.prologue.as_ref().map(|lane| {
            let (runs, own) = self.lane(lane, false);
            let family = Family {
                lane: runs,
                warmed: warmed(lane, &own),
                records: record.put_all([own]),
                blocks: 1,
            };
            Prologue {
                team: lane.team,
                shared_bytes: lane.size.shared_bytes,
                family,
            }
        });
        let mut families = self.families(stage, warmed, &mut record);
        let work: u32 = families
            .iter()
            .map(|family| family.blocks * family.records.count)
            .sum();
        let supply = match blocks.map(|blocks| work.cmp(&(blocks * teams))) {
            Some(std::cmp::Ordering::Equal) => Supply::Exact,
            Some(std::cmp::Ordering::Less) => Supply::Short(work),
            Some(std::cmp::Ordering::Greater) | None => Supply::Surplus(work),
        };
        if stage.lanes.len() == 1 {
            families[0].blocks = 0;
        }
        let shared_bytes = stage.shared_bytes();
        (
            compose::Stage {
                team: stage.team,
                teams,
                supply,
                shared_bytes,
                prologue,
                families,
            },
            record,
        )
    }

    fn families(
        &self,
        stage: &Stage,
        warmed: impl Fn(&Lane, &Record) -> Vec<Window>,
        record: &mut Record,
    ) -> Vec<Family> {
        let mut families: FxHashMap<_, (usize, Vec<Record>)> = FxHashMap::default();
        for lane in &stage.lanes {
            let (runs, own) = self.lane(lane, stage.lanes.len() > 1);
            let code = (runs, warmed(lane, &own), lane.padded_blocks, own.form());
            let next = families.len();
            let (_, copies) = families.entry(code).or_insert((next, Vec::new()));
            copies.push(own);
        }
        let mut families = Vec::from_iter(families);
        families.sort_unstable_by_key(|(_, (place, _))| *place);
        let family = |((lane, warmed, blocks, _), (_, copies)): (_, (_, Vec<_>))| Family {
            lane,
            warmed,
            blocks,
            records: record.put_all(copies),
        };
        families.into_iter().map(family).collect()
    }

    /// A lane that `shares_code` with others takes the number of its threads as an argument.
    fn lane(&self, lane: &Lane, shares_code: bool) -> (Vec<Run>, Record) {
        let mut arguments = Arguments {
            shared_offset: lane.home_bytes,
            ..Arguments::default()
        };
        let mut phase = lane.members[0].phase;
        let mut runs = Vec::new();
        for (members, slots) in lane.runs().zip(&lane.slots) {
            let mut member = |member| {
                let bound = self.bound(member, lane, shares_code, &mut arguments);
                self.member(member, bound, &mut arguments)
            };
            runs.push(Run {
                after_barrier: std::mem::replace(&mut phase, members[0].phase) != members[0].phase,
                seat: members[0].seating.seat,
                slots: slots.clone(),
                members: members.iter().map(&mut member).collect(),
            });
        }
        (runs, arguments.record)
    }

    fn bound(
        &self,
        member: &Member,
        lane: &Lane,
        shares_code: bool,
        arguments: &mut Arguments,
    ) -> Bound {
        let traced = self.survey.unit(member.node).code();
        let blocks = member.seating.blocks(traced);
        match (
            member.seating.leader,
            member.seating.seat,
            traced.footprint.busy_threads,
        ) {
            (Some(leader), ..) => Bound::Following(leader),
            (_, Seat::Spread(per_block), Some(busy))
                if shares_code || busy < u64::from(per_block) * u64::from(lane.blocks) =>
            {
                let known = arguments
                    .last_limit
                    .filter(|limit| limit.0 == busy)
                    .map(|limit| limit.1);
                let place =
                    known.unwrap_or_else(|| arguments.record.put(&(busy as u32).to_le_bytes(), 4));
                arguments.last_limit = Some((busy, place));
                Bound::Threads(place)
            }
            _ if blocks < lane.blocks => Bound::Blocks(blocks),
            _ => Bound::None,
        }
    }

    fn member(&self, member: &Member, bound: Bound, arguments: &mut Arguments) -> compose::Member {
        let unit = self.survey.unit(member.node);
        let traced = unit.code();
        let (code, shape) = (&traced.call.known.code, traced.shape());
        let (parameters, pointers) = self.arguments(member, arguments);
        arguments
            .record
            .members
            .push((member.node, parameters.clone()));
        let edit = |(touch, treatment): (&Touch, &Treatment)| {
            let edit = (treatment.edit(pointers[touch.reference]))
                .or_else(|| self.edit_in_memory(unit, touch, &mut arguments.record));
            Some((unit.access(touch).site, edit?))
        };
        let mut edits: Vec<_> = unit
            .touches
            .iter()
            .zip(&member.treatments)
            .filter_map(edit)
            .collect();
        edits.sort_unstable_by_key(|edit| edit.0);
        let cells = self.table.cells_of(member.node).iter();
        let tabled = cells
            .map(|cell| {
                (
                    cell.0.parameter,
                    arguments.record.put_reference(self.table.target(cell)),
                )
            })
            .collect();
        let shared_bytes = (code.shared_layout(shape.shared_bytes).bytes as u32)
            .next_multiple_of(SHARED_ALIGNMENT);
        arguments.shared_offset += shared_bytes;
        compose::Member {
            code: Code(code.clone()),
            // Code that never asks for its grid serves every size.
            grid: if traced.is_flat() && !code.reads_grid() {
                [0, 1, 1]
            } else {
                shape.grid
            },
            block: shape.block,
            bound,
            parameters,
            tabled,
            shared_offset: arguments.shared_offset - shared_bytes,
            decisions: traced.footprint.decisions.clone(),
            edits,
            retained: (unit.touches.iter())
                .filter(|touch| touch.writes() && self.retained.contains(&touch.store))
                .map(|touch| unit.access(touch).site)
                .collect(),
        }
    }

    fn edit_in_memory(&self, unit: &Unit<'_>, touch: &Touch, record: &mut Record) -> Option<Edit> {
        match touch.writes() {
            true if self.flags.contains_key(&touch.store) => Some(Edit::StoreCondition),
            true => self.turn?.relay(touch.store, record),
            false => (unit.access(touch).is_sole && self.is_steady(touch.store))
                .then_some(Edit::ReadOnly),
        }
    }

    /// Whether nothing writes a store while the kernel runs or waits to.
    fn is_steady(&self, id: StoreId) -> bool {
        let store = &self.survey.stores[&id];
        match &self.written {
            Some(written) => !written.contains(&id),
            None => !store.changes && store.home.is_none(),
        }
    }

    /// The place of each parameter, and of each reference.
    fn arguments(&self, member: &Member, arguments: &mut Arguments) -> (Vec<Place>, Vec<Place>) {
        let call = &self.survey.unit(member.node).code().call;
        let mut parameters = Vec::with_capacity(call.known.code.parameters().count());
        let mut pointers = Vec::with_capacity(call.references.len());
        arguments.record.references.reserve(call.references.len());
        arguments.record.bytes.reserve(call.arguments.len());
        for (parameter, alignment) in call.known.code.parameters() {
            let bytes = parameter.offset..parameter.offset + parameter.size;
            let inside = call
                .references
                .iter()
                .enumerate()
                .filter(|(_, reference)| bytes.contains(&(reference.at as usize)));
            let inside: SmallVec<[_; 4]> = inside
                .map(|(index, reference)| (reference, member.needs_address(index, self.survey)))
                .collect();
            let record = &mut arguments.record;
            let place = match inside[..] {
                [(reference, false)] if parameter.size == 8 => *arguments
                    .no_addresses
                    .entry(no_address(&reference.target))
                    .or_insert_with_key(|word| record.put(word, 8)),
                _ => record.put(&call.arguments[bytes.clone()], alignment as usize),
            };
            for (reference, is_needed) in inside {
                let at = place + reference.at - parameter.offset as u32;
                match is_needed {
                    true => record.references.push(Reference {
                        at,
                        target: self.target(&reference.target),
                    }),
                    false => record.bytes[at as usize..][..8]
                        .copy_from_slice(&no_address(&reference.target)),
                }
                pointers.push(at);
            }
            parameters.push(place);
        }
        (parameters, pointers)
    }

    fn target(&self, written: &Target) -> Target {
        self.flags
            .get(&store_of(written))
            .map_or_else(|| written.clone(), |flag| Target::View(flag.whole()))
    }
}
