//! Sums of multiples of unknowns, and the ranges that they take.

use smallvec::SmallVec;

/// An unknown integer. The first [`AXES`] are a thread's coordinates.
pub(super) type Unknown = usize;

pub(super) const THREAD: Unknown = 0;
pub(super) const BLOCK: Unknown = 3;
/// `block * threads per block + thread`. It replaces that sum when a form is [merged](Linear::merged).
pub(super) const GLOBAL: Unknown = 6;
pub(super) const AXES: usize = 9;

/// The integers from `low` to `high`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    pub(super) fn new(low: impl Into<i128>, high: impl Into<i128>) -> Self {
        Self {
            low: low.into(),
            high: high.into(),
        }
    }

    pub(super) fn of_type(ty: crate::Type) -> Self {
        let low = if ty.is_signed() {
            -1i128 << (ty.bits().min(64) - 1)
        } else {
            0
        };
        Self::new(low, low + (1 << ty.bits().min(64)) - 1)
    }

    pub(super) fn is_empty(self) -> bool {
        self.low > self.high
    }

    pub(super) fn holds(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub(super) fn meet(self, other: Self) -> Self {
        Self::new(self.low.max(other.low), self.high.min(other.high))
    }

    pub(super) fn hull(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self::new(
            self.low.saturating_add(other.low),
            self.high.saturating_add(other.high),
        )
    }

    pub(super) fn times(self, factor: i128) -> Self {
        // Far past any 64-bit value, and far enough from overflow to be summed.
        const HUGE: i128 = 1 << 100;
        let [a, b] = [self.low, self.high].map(|end| end.saturating_mul(factor).clamp(-HUGE, HUGE));
        Self::new(a.min(b), a.max(b))
    }

    pub(super) fn divided(self, divisor: i128) -> Self {
        Self::new(self.low.div_euclid(divisor), self.high.div_euclid(divisor))
    }
}

/// `pointer + constant + Σ factor × unknown`. A register of `n` bits holds this modulo 2ⁿ.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Linear {
    /// The place of a pointer argument.
    pub pointer: Option<usize>,
    pub constant: i64,
    /// By rising unknown, without zero factors.
    pub terms: SmallVec<[(Unknown, i64); 4]>,
}

impl Linear {
    pub(super) fn constant(constant: i64) -> Self {
        Self {
            constant,
            ..Self::default()
        }
    }

    pub(super) fn unknown(unknown: Unknown) -> Self {
        Self::default().plus_term(unknown, 1)
    }

    pub(super) fn as_constant(&self) -> Option<i64> {
        (self.pointer.is_none() && self.terms.is_empty()).then_some(self.constant)
    }

    pub(super) fn factor(&self, unknown: Unknown) -> i64 {
        (self.terms.iter().find(|term| term.0 == unknown)).map_or(0, |term| term.1)
    }

    pub(super) fn plus_constant(mut self, constant: i64) -> Self {
        self.constant = self.constant.wrapping_add(constant);
        self
    }

    pub(super) fn plus_term(mut self, unknown: Unknown, factor: i64) -> Self {
        match self.terms.binary_search_by_key(&unknown, |term| term.0) {
            Ok(place) => self.terms[place].1 = self.terms[place].1.wrapping_add(factor),
            Err(place) => self.terms.insert(place, (unknown, factor)),
        }
        self.terms.retain(|term| term.1 != 0);
        self
    }

    /// `self + times × other`, leaving out the pointer of `other`.
    pub(super) fn plus(self, other: &Self, times: i64) -> Self {
        let start = self.plus_constant(other.constant.wrapping_mul(times));
        (other.terms.iter()).fold(start, |sum, &(unknown, factor)| {
            sum.plus_term(unknown, factor.wrapping_mul(times))
        })
    }

    pub(super) fn times(&self, factor: i64) -> Self {
        Self::default().plus(self, factor)
    }

    /// The same sum in terms of global coordinates, wherever it can be.
    pub(super) fn merged(&self, grid: [u32; 3], block: [u32; 3]) -> Self {
        let mut merged = self.clone();
        for d in 0..3 {
            let (of_thread, of_block) = (self.factor(THREAD + d), self.factor(BLOCK + d));
            let stride = match (grid[d], block[d]) {
                (1, _) => of_thread,
                (_, 1) => of_block,
                (_, threads) if of_thread.checked_mul(threads.into()) == Some(of_block) => {
                    of_thread
                }
                _ => continue,
            };
            merged
                .terms
                .retain(|term| term.0 != THREAD + d && term.0 != BLOCK + d);
            merged = merged.plus_term(GLOBAL + d, stride);
        }
        merged
    }

    /// The largest number that divides `start` and every factor.
    pub(super) fn common_factor(&self, start: u64) -> u64 {
        (self.terms.iter()).fold(start, |common, term| gcd(common, term.1.unsigned_abs()))
    }
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
