//! Which threads reach a point in the code.

use smallvec::SmallVec;

use super::linear::{AXES, BLOCK, GLOBAL, Interval, Linear, THREAD, Unknown};
use crate::analysis::values::Agreement;

/// Bounds on unknowns that hold for every thread that gets there.
#[derive(Clone, Debug, Default)]
pub(super) struct Region {
    bounds: SmallVec<[(Unknown, Interval); 4]>,
    /// Whether some threads within the bounds may not get there.
    pub partial: bool,
}

impl Region {
    pub(super) fn bound(&self, unknown: Unknown) -> Option<Interval> {
        (self.bounds.iter().find(|bound| bound.0 == unknown)).map(|bound| bound.1)
    }

    pub(super) fn set(&mut self, unknown: Unknown, interval: Interval) {
        self.bounds.retain(|bound| bound.0 != unknown);
        self.bounds.push((unknown, interval));
    }

    pub(super) fn join(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        let (Some(a), Some(b)) = (&a, &b) else {
            return a.or(b);
        };
        let common = |&(unknown, bound): &(Unknown, Interval)| {
            Some((unknown, bound.hull(b.bound(unknown)?)))
        };
        Some(Self {
            bounds: a.bounds.iter().filter_map(common).collect(),
            partial: true,
        })
    }
}

/// Indexes [`Facts::tests`].
pub(super) type TestId = usize;

#[derive(Clone, Debug)]
pub(super) enum Test {
    Known(bool),
    Open,
    AtMostZero(Linear),
    Zero(Linear),
    Not(TestId),
    Both(TestId, TestId),
    Either(TestId, TestId),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Range {
    /// The values that it is taken to have.
    pub assumed: Interval,
    /// Wider than `assumed` for a loop's counter, so that branches show how far it really goes.
    pub possible: Interval,
    pub agreement: Agreement,
}

/// The unknowns and predicates of one evaluation.
pub(super) struct Facts {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub ranges: Vec<Range>,
    pub tests: Vec<(Test, Agreement)>,
}

/// How far into a tree of `and` and `or` a branch is followed.
const MAX_TEST_DEPTH: u32 = 8;

impl Facts {
    pub(super) fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        let mut facts = Self {
            grid,
            block,
            ranges: Vec::new(),
            tests: Vec::new(),
        };
        let mut axis = |size: u64, agreement| facts.unknown(Interval::new(0, size - 1), agreement);
        for (d, threads) in block.into_iter().enumerate() {
            let is_per_warp = d > 0 && block[0].is_multiple_of(32);
            axis(
                threads.into(),
                if is_per_warp {
                    Agreement::Warp
                } else {
                    Agreement::Thread
                },
            );
        }
        for blocks in grid {
            axis(blocks.into(), Agreement::Block);
        }
        for d in 0..3 {
            axis(u64::from(grid[d]) * u64::from(block[d]), Agreement::Thread);
        }
        facts
    }

    pub(super) fn unknown(&mut self, assumed: Interval, agreement: Agreement) -> Unknown {
        self.ranges.push(Range {
            assumed,
            possible: assumed,
            agreement,
        });
        self.ranges.len() - 1
    }

    pub(super) fn agreement(&self, form: &Linear) -> Agreement {
        (form
            .terms
            .iter()
            .map(|term| self.ranges[term.0].agreement)
            .max())
        .unwrap_or_default()
    }

    /// The agreement on `form / 32`: a warp's lanes are 32 consecutive values of `%tid.x`.
    pub(super) fn agreement_on_warps(&self, form: &Linear) -> Agreement {
        let rest = form.clone().plus_term(THREAD, -1);
        let is_aligned = self.block[0].is_multiple_of(32)
            && rest
                .common_factor(rest.constant.unsigned_abs())
                .is_multiple_of(32);
        match is_aligned {
            true => self.agreement(&rest).max(Agreement::Warp),
            false => self.agreement(form),
        }
    }

    fn own_interval(&self, unknown: Unknown, region: &Region) -> Interval {
        let assumed = self.ranges[unknown].assumed;
        region
            .bound(unknown)
            .map_or(assumed, |bound| bound.meet(assumed))
    }

    /// Empty only where nothing gets there.
    pub(super) fn interval(&self, unknown: Unknown, region: &Region) -> Interval {
        let own = self.own_interval(unknown, region);
        if unknown >= AXES {
            return own;
        }
        let d = unknown % 3;
        let [thread, block, global] =
            [THREAD, BLOCK, GLOBAL].map(|axis| self.own_interval(axis + d, region));
        let threads = i128::from(self.block[d]);
        own.meet(match unknown - d {
            THREAD => global.plus(block.times(-threads)),
            BLOCK => global.divided(threads),
            _ => block.times(threads).plus(thread),
        })
    }

    /// The values that `form` takes, its pointer aside.
    pub(super) fn range(&self, form: &Linear, region: &Region) -> Interval {
        let start = Interval::new(form.constant, form.constant);
        (form.merged(self.grid, self.block).terms.iter()).fold(start, |sum, &(unknown, factor)| {
            sum.plus(self.interval(unknown, region).times(factor.into()))
        })
    }

    /// The part of `region` in which `test` is `truth`; `None` if there is none.
    pub(super) fn assume(&self, test: TestId, truth: bool, region: &Region) -> Option<Region> {
        self.assume_within(test, truth, region.clone(), MAX_TEST_DEPTH)
    }

    fn assume_within(
        &self,
        test: TestId,
        truth: bool,
        region: Region,
        depth: u32,
    ) -> Option<Region> {
        let partial = |region| {
            Some(Region {
                partial: true,
                ..region
            })
        };
        let inner = |test, region| self.assume_within(test, truth, region, depth - 1);
        match (&self.tests[test].0, truth) {
            (Test::Known(known), _) => (*known == truth).then_some(region),
            (Test::AtMostZero(form), true) => self.at_most_zero(form, region),
            (Test::AtMostZero(form), false) => {
                self.at_most_zero(&form.times(-1).plus_constant(1), region)
            }
            (Test::Zero(form), true) => {
                self.at_most_zero(&form.times(-1), self.at_most_zero(form, region)?)
            }
            (Test::Zero(form), false) => {
                let side =
                    |sign| self.at_most_zero(&form.times(sign).plus_constant(1), region.clone());
                Region::join(side(1), side(-1))
            }
            (Test::Open, _) => partial(region),
            _ if depth == 0 => partial(region),
            (Test::Not(test), _) => self.assume_within(*test, !truth, region, depth - 1),
            (Test::Both(a, b), true) | (Test::Either(a, b), false) => inner(*b, inner(*a, region)?),
            (Test::Both(a, b), false) | (Test::Either(a, b), true) => {
                Region::join(inner(*a, region.clone()), inner(*b, region))
            }
        }
    }

    pub(super) fn at_most_zero(&self, form: &Linear, mut region: Region) -> Option<Region> {
        let range = self.range(form, &region);
        if range.low > 0 {
            return None;
        }
        let merged = form.merged(self.grid, self.block);
        let is_one_axis = matches!(merged.terms[..], [(unknown, _)] if unknown < AXES);
        region.partial |= range.high > 0 && !is_one_axis;
        let before = region.clone();
        for &(unknown, factor) in &merged.terms {
            let factor = i128::from(factor);
            let others_low = range.low - self.interval(unknown, &before).times(factor).low;
            let limit = (-others_low).div_euclid(factor.abs());
            let mut bound = before
                .bound(unknown)
                .unwrap_or(self.ranges[unknown].possible);
            match factor > 0 {
                true => bound.high = bound.high.min(limit),
                false => bound.low = bound.low.max(-limit),
            }
            if bound != self.ranges[unknown].possible && range.low > i128::from(i64::MIN) * 16 {
                region.set(unknown, bound);
            }
        }
        self.has_threads(&region).then_some(region)
    }

    pub(super) fn has_threads(&self, region: &Region) -> bool {
        let mut unknowns = (0..AXES).chain(region.bounds.iter().map(|bound| bound.0));
        !unknowns.any(|unknown| self.interval(unknown, region).is_empty())
    }
}
