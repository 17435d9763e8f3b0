//! Which bytes each thread of one launch reads and writes.
//!
//! Addresses are evaluated as linear forms over a thread's coordinates. Each [`Access`] bounds what
//! an instruction *may* touch, and says when every thread within its bounds *must* touch it. Where
//! an address is not linear, it lies somewhere behind the pointer arguments that it comes from.

mod arithmetic;
mod evaluate;
mod linear;
mod loops;
mod pattern;
mod region;

use std::ops::Range;
use std::sync::Arc;

pub use pattern::{Axis, Pattern, Span, Sweep};

use crate::analysis::values::{Agreement, Site};
use crate::analysis::{Analysis, MAX_POINTERS, Pointers, Work, origin};
use evaluate::{Evaluation, Value};
use linear::GLOBAL;
use loops::Assumptions;
use region::Region;

/// A kernel that learns no more of a pointer than its address modulo this does not leak it.
pub const KNOWN_ALIGNMENT: i64 = 16;

/// How often assumptions about loops are widened before all are given up.
const MAX_ROUNDS: usize = 96;

/// A bound on a loop that is higher than this comes from the width of a register, not from data.
const MAX_KNOWN_REPEATS: i128 = 1 << 20;

/// The passes that a loop of unknown length counts for in [`Footprint::work`].
const GUESSED_PASSES: f32 = 2.0;

/// One launch, as far as its footprint depends on it.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// Blocks along x, y and z; none is zero.
    pub grid: [u32; 3],
    /// Threads per block along x, y and z; none is zero.
    pub block: [u32; 3],
    /// The packed arguments.
    pub arguments: &'a [u8],
    /// The offsets of the argument words that are pointers, none of them null. The handle of a
    /// condition counts as a pointer to its value.
    pub pointers: &'a [u32],
    /// Each pointer's address modulo [`KNOWN_ALIGNMENT`], where that is known. It may be short.
    pub low_bits: &'a [Option<u8>],
    /// The argument bytes for any value of which the footprint must hold.
    pub changing: &'a [Range<usize>],
}

/// What an instruction does to the bytes at its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    /// It loads them.
    Read,
    /// It stores them.
    Write,
    /// It changes them atomically.
    Update,
}

/// One instruction's use of the memory behind one pointer argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// Identifies the instruction to the [composer](crate::compose). One that may use several
    /// pointers has an access for each.
    pub site: u32,
    /// The pointer's place in [`Inputs::pointers`].
    pub pointer: usize,
    /// What it does.
    pub usage: Use,
    /// The size of each of its elements.
    pub element_bytes: u32,
    /// Where, from the pointer; `None` is anywhere.
    pub pattern: Option<Arc<Pattern>>,
    /// The [extent](Pattern::extent) of that, which every launch asks for.
    pub extent: Option<Range<i64>>,
    /// Whether it uses this pointer and no other.
    pub is_sole: bool,
    /// Whether registers or shared memory could stand in for the memory without changing any bits.
    pub is_forwardable: bool,
    /// Whether it adds to a 32-bit integer atomically, and ignores what that held.
    pub is_count: bool,
}

/// A branch that goes the same way in every thread that matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decision {
    pub(crate) line: u32,
    pub(crate) taken: bool,
}

/// What one launch does.
#[derive(Clone, Debug, PartialEq)]
pub struct Footprint {
    /// The accesses that some thread may make.
    pub accesses: Vec<Access>,
    /// Whether it may touch its module's variables.
    pub touches_variables: bool,
    /// Whether it may touch memory that is behind none of its pointer arguments.
    pub touches_elsewhere: bool,
    /// The pointers whose value it may store, or act on other than as an address.
    pub leaks: Pointers,
    /// Whether a thread may skip a barrier or warp operation that its neighbours wait at. Only
    /// leaving the kernel releases them then.
    pub diverges: bool,
    /// In a one-dimensional launch whose threads do not cooperate, those from this one on do nothing.
    pub busy_threads: Option<u64>,
    /// The branches that the busy threads agree on.
    pub decisions: Vec<Decision>,
    /// The statements that are left of the code then.
    pub length: usize,
    /// What the busiest thread does.
    pub work: Work,
    /// Whether a loop's length depends on data, so that `work` is a guess.
    pub is_open_ended: bool,
}

impl Analysis {
    /// What one launch does.
    pub fn footprint(&self, inputs: &Inputs<'_>) -> Footprint {
        let mut assumed = Assumptions::hopeful(self);
        for _ in 0..MAX_ROUNDS {
            let mut evaluation = Evaluation::run(self, inputs, &assumed);
            let revised = evaluation.revised();
            if revised == assumed {
                return evaluation.footprint();
            }
            assumed = revised;
        }
        Evaluation::run(self, inputs, &Assumptions::safe(self)).footprint()
    }
}

impl Evaluation<'_> {
    fn footprint(mut self) -> Footprint {
        let (values, pointers) = (&self.analysis.values, self.inputs.pointers);
        let origins = origin::origins(values, &pointers[..pointers.len().min(MAX_POINTERS)]);
        let (work, is_open_ended) = self.work();
        let mut footprint = Footprint {
            accesses: Vec::new(),
            touches_variables: false,
            touches_elsewhere: pointers.len() > MAX_POINTERS,
            leaks: origin::leaks(values, &origins),
            diverges: self.diverges(),
            busy_threads: None,
            decisions: Vec::new(),
            length: 0,
            work,
            is_open_ended,
        };
        let mut busy = 0;
        for site in &values.sites {
            if let Some(region) = self.region_of(site) {
                busy = busy.max(self.facts().interval(GLOBAL, &region).high + 1);
                self.record(site, &region, origins[site.address], &mut footprint);
            }
        }
        let is_flat = self.inputs.grid[1..] == [1, 1] && self.inputs.block[1..] == [1, 1];
        if is_flat && self.analysis.cooperation() == crate::analysis::Cooperation::None {
            footprint.busy_threads = Some(busy as u64);
        }
        footprint.decisions = self.decisions(footprint.busy_threads);
        footprint.length = self
            .analysis
            .live_lines(&footprint.decisions)
            .iter()
            .map(Range::len)
            .sum();
        footprint
    }

    fn region_of(&mut self, site: &Site) -> Option<Region> {
        let region = self.regions[site.block].clone()?;
        let mut region = match site.guard.map(|guard| self.test(guard)) {
            Some(test) => self.facts().assume(test, true, &region)?,
            None => region,
        };
        self.arithmetic.tighten(&mut region);
        self.facts().has_threads(&region).then_some(region)
    }

    fn record(
        &self,
        site: &Site,
        region: &Region,
        origin: origin::Origin,
        footprint: &mut Footprint,
    ) {
        let access = |pointer, pattern: Option<Pattern>, is_sole| Access {
            site: site.line as u32,
            pointer,
            usage: site.usage,
            element_bytes: site.element_bytes,
            extent: pattern.as_ref().map(Pattern::extent),
            pattern: pattern.map(Arc::new),
            is_sole,
            is_forwardable: site.forwardable && is_sole,
            is_count: site.usage == Use::Update && self.analysis.counts.contains(&site.line),
        };
        if let Value::Number(address) = &self.values[site.address]
            && let Some(pointer) = address.pointer.filter(|_| !origin.is_bent)
        {
            let pattern = Pattern::of(
                address,
                site.element_bytes * site.lanes,
                self.facts(),
                region,
            );
            return footprint.accesses.push(access(pointer, pattern, true));
        }
        let pointers: Vec<_> = (0..self.inputs.pointers.len())
            .filter(|&i| origin.pointers.contains(i))
            .collect();
        let is_sole = pointers.len() == 1 && !origin.private && !origin.variables;
        footprint.accesses.extend(
            pointers
                .into_iter()
                .map(|pointer| access(pointer, None, is_sole)),
        );
        footprint.touches_variables |= origin.variables;
        footprint.touches_elsewhere |= !origin.anchored;
    }

    fn diverges(&self) -> bool {
        self.analysis.values.meetings.iter().any(|meeting| {
            let on_guard = meeting
                .guard
                .map_or(Agreement::Block, |guard| self.agreement(guard));
            self.regions[meeting.block].is_some()
                && self.assumed.entering[meeting.block].max(on_guard) > meeting.of
        })
    }

    fn decisions(&self, busy_threads: Option<u64>) -> Vec<Decision> {
        let is_idle = |exit: &Option<Region>| match (exit, busy_threads) {
            (Some(region), Some(busy)) => self.facts().interval(GLOBAL, region).low >= busy.into(),
            (exit, _) => exit.is_none(),
        };
        let blocks = self.analysis.flow.blocks.iter().zip(&self.exits);
        let branches =
            blocks.filter(|(block, _)| block.successors.len() == 2 && !self.analysis.fragile);
        let decide =
            |(block, [taken, skipped]): (&crate::analysis::flow::Block, &[Option<Region>; 2])| {
                let line = block.lines.end as u32 - 1;
                (is_idle(taken) != is_idle(skipped)).then(|| Decision {
                    line,
                    taken: is_idle(skipped),
                })
            };
        branches.filter_map(decide).collect()
    }

    fn work(&self) -> (Work, bool) {
        let (mut work, mut is_open_ended) = (Work::default(), false);
        for block in (0..self.regions.len()).filter(|&block| self.regions[block].is_some()) {
            let passes = self.analysis.flow.loops_around(block).map(|header| {
                let repeats = self.assumed.repeats[header];
                is_open_ended |= repeats > MAX_KNOWN_REPEATS;
                if repeats > MAX_KNOWN_REPEATS {
                    GUESSED_PASSES
                } else {
                    repeats as f32 + 1.0
                }
            });
            work.add(self.analysis.work[block], passes.product());
        }
        (work, is_open_ended)
    }
}
