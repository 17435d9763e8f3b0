//! Integer instructions on linear forms.

use rustc_hash::FxHashMap;

use super::KNOWN_ALIGNMENT;
use super::linear::{Interval, Linear, THREAD, Unknown};
use super::region::{Facts, Region};
use crate::Type;
use crate::analysis::values::{Agreement, Operator};

pub(super) struct Arithmetic {
    pub facts: Facts,
    /// The unknown quotient of each dividend and divisor. The remainder is the unknown after it.
    quotients: FxHashMap<(Linear, i64), Unknown>,
    divisions: FxHashMap<Unknown, (Linear, i64)>,
    /// What stands for a form that may have wrapped, so that reading it twice gives one unknown.
    wrapped: FxHashMap<(Linear, Type), Unknown>,
}

impl Arithmetic {
    pub(super) fn new(facts: Facts) -> Self {
        Self {
            facts,
            quotients: FxHashMap::default(),
            divisions: FxHashMap::default(),
            wrapped: FxHashMap::default(),
        }
    }

    pub(super) fn within(&mut self, range: Interval, agreement: Agreement) -> Linear {
        match i64::try_from(range.low) {
            Ok(only) if range.low == range.high => Linear::constant(only),
            _ => Linear::unknown(self.facts.unknown(range, agreement)),
        }
    }

    pub(super) fn any(&mut self, ty: Type, agreement: Agreement) -> Linear {
        self.within(Interval::of_type(ty), agreement)
    }

    /// A form that equals the register's value as a number of this type, not merely modulo its size.
    pub(super) fn exact(&mut self, form: &Linear, ty: Type, region: &Region) -> Linear {
        let (range, allowed) = (self.facts.range(form, region), Interval::of_type(ty));
        let modulus = allowed.high - allowed.low + 1;
        let shift = -(range.low - allowed.low).div_euclid(modulus) * modulus;
        if form.pointer.is_none()
            && allowed.holds(range.plus(Interval::new(shift, shift)))
            && let Ok(constant) = i64::try_from(shift + i128::from(form.constant))
        {
            return Linear {
                constant,
                ..form.clone()
            };
        }
        let agreement = self.facts.agreement(form);
        let unknown = self.wrapped.entry((form.clone(), ty));
        Linear::unknown(*unknown.or_insert_with(|| self.facts.unknown(allowed, agreement)))
    }

    pub(super) fn apply(
        &mut self,
        operator: Operator,
        ty: Type,
        a: &Linear,
        b: &Linear,
        region: &Region,
    ) -> Linear {
        let result = match (operator, a.pointer, b.pointer) {
            (Operator::Add, _, None) => Some(self.sum(a, b, 1)),
            (Operator::Add, None, _) => Some(self.sum(b, a, 1)),
            (Operator::Subtract, _, None) => Some(self.sum(a, b, -1)),
            (Operator::Subtract, first, second) if first == second => Some(Linear {
                pointer: None,
                ..self.sum(a, b, -1)
            }),
            (_, None, None) => self.on_numbers(operator, ty, a, b, region),
            _ => None,
        };
        result.unwrap_or_else(|| self.any(ty, self.facts.agreement(a).max(self.facts.agreement(b))))
    }

    fn on_numbers(
        &mut self,
        operator: Operator,
        ty: Type,
        a: &Linear,
        b: &Linear,
        region: &Region,
    ) -> Option<Linear> {
        let shift =
            || (b.as_constant().map(|bits| bits as u32)).filter(|&bits| bits < ty.bits().min(63));
        match operator {
            Operator::Add | Operator::Subtract => None,
            Operator::Multiply => self.product(ty, a, b, region),
            Operator::ShiftLeft => Some(a.times(1 << shift()?)),
            Operator::ShiftRight => {
                let (divisor, a) = (1 << shift()?, self.exact(a, ty, region));
                Some(self.divide(&a, divisor, region).0)
            }
            Operator::Divide | Operator::Remainder => self.division(operator, ty, a, b, region),
            Operator::And => match (a.as_constant(), b.as_constant()) {
                (_, Some(mask)) => self.masked(a, mask, ty, region),
                (Some(mask), _) => self.masked(b, mask, ty, region),
                _ => None,
            },
            Operator::Or => self
                .union(a, b, ty, region)
                .or_else(|| self.union(b, a, ty, region))
                .or_else(|| self.low_union(a, b)),
            Operator::Min | Operator::Max => Some(self.extreme(operator, ty, a, b, region)),
        }
    }

    /// Uses `dividend = divisor × quotient + remainder` wherever that shortens the sum.
    fn sum(&self, a: &Linear, b: &Linear, sign: i64) -> Linear {
        let mut sum = a.clone().plus(b, sign);
        for (quotient, factor) in sum.terms.clone() {
            if let Some((dividend, divisor)) = self.divisions.get(&quotient)
                && factor % divisor == 0
            {
                let zero = dividend
                    .clone()
                    .plus_term(quotient, -divisor)
                    .plus_term(quotient + 1, -1);
                let shorter = sum.clone().plus(&zero, factor / divisor);
                if shorter.terms.len() < sum.terms.len() || shorter.factor(quotient + 1) == 0 {
                    sum = shorter;
                }
            }
        }
        sum
    }

    fn product(&mut self, ty: Type, a: &Linear, b: &Linear, region: &Region) -> Option<Linear> {
        // The shortest constant with the same low bits keeps the form from wrapping.
        let narrow = |factor: i64| factor << (64 - ty.bits()) >> (64 - ty.bits());
        match (a.as_constant(), b.as_constant()) {
            (_, Some(factor)) => Some(a.times(narrow(factor))),
            (Some(factor), _) => Some(b.times(narrow(factor))),
            _ => {
                let (first, second) = (self.facts.range(a, region), self.facts.range(b, region));
                let range = first.times(second.low).hull(first.times(second.high));
                let agreement = self.facts.agreement(a).max(self.facts.agreement(b));
                Interval::of_type(Type::S64)
                    .holds(range)
                    .then(|| self.within(range, agreement))
            }
        }
    }

    fn division(
        &mut self,
        operator: Operator,
        ty: Type,
        a: &Linear,
        b: &Linear,
        region: &Region,
    ) -> Option<Linear> {
        let (a, b) = (self.exact(a, ty, region), self.exact(b, ty, region));
        let (dividend, divisor) = (self.facts.range(&a, region), self.facts.range(&b, region));
        if dividend.low < 0 || divisor.low < 1 {
            return None;
        }
        let agreement = self.facts.agreement(&a).max(self.facts.agreement(&b));
        Some(match (operator, b.as_constant()) {
            (Operator::Divide, Some(divisor)) => self.divide(&a, divisor, region).0,
            (Operator::Divide, None) => {
                self.within(Interval::new(0, dividend.high / divisor.low), agreement)
            }
            (_, Some(divisor)) => self.divide(&a, divisor, region).1,
            (_, None) => self.within(Interval::new(0, divisor.high - 1), agreement),
        })
    }

    /// The quotient rounded down, and the remainder.
    fn divide(&mut self, form: &Linear, divisor: i64, region: &Region) -> (Linear, Linear) {
        let mut whole = Linear::constant(form.constant.div_euclid(divisor));
        let mut rest = Linear::constant(form.constant.rem_euclid(divisor));
        for &(unknown, factor) in &form.terms {
            match factor % divisor {
                0 => whole = whole.plus_term(unknown, factor / divisor),
                _ => rest = rest.plus_term(unknown, factor),
            }
        }
        for (whole, rest) in [(&whole, &rest), (&Linear::default(), form)] {
            let quotients = self.facts.range(rest, region).divided(divisor.into());
            if let Ok(only) = i64::try_from(quotients.low)
                && quotients.low == quotients.high
            {
                let remainder = rest.clone().plus_constant(only.wrapping_mul(-divisor));
                return (whole.clone().plus_constant(only), remainder);
            }
        }
        let common = rest.common_factor(divisor.unsigned_abs()) as i64;
        let mut reduced = Linear::constant(rest.constant / common);
        reduced.terms = rest
            .terms
            .iter()
            .map(|&(unknown, factor)| (unknown, factor / common))
            .collect();
        let quotient = self.quotient(reduced, divisor / common);
        let remainder = Linear::constant(rest.constant % common).plus_term(quotient + 1, common);
        (whole.plus_term(quotient, 1), remainder)
    }

    fn quotient(&mut self, dividend: Linear, divisor: i64) -> Unknown {
        let key = (dividend, divisor);
        if let Some(&known) = self.quotients.get(&key) {
            return known;
        }
        let agreement = self.facts.agreement(&key.0);
        let coarse = if divisor % 32 == 0 {
            self.facts.agreement_on_warps(&key.0)
        } else {
            agreement
        };
        let range = self
            .facts
            .range(&key.0, &Region::default())
            .divided(divisor.into());
        let quotient = self.facts.unknown(range, coarse);
        self.facts.unknown(Interval::new(0, divisor - 1), agreement);
        self.divisions.insert(quotient, key.clone());
        self.quotients.insert(key, quotient);
        quotient
    }

    /// Carries bounds on `%tid.x` modulo something over to `%tid.x`: a thread that is not the first of
    /// its group of eight is not the first of its block either.
    pub(super) fn tighten(&self, region: &mut Region) {
        let thread = Linear::unknown(THREAD);
        for (&quotient, (_, divisor)) in self
            .divisions
            .iter()
            .filter(|division| division.1.0 == thread)
        {
            let Some(remainder) = region.bound(quotient + 1) else {
                continue;
            };
            let threads = self.facts.interval(THREAD, region);
            let groups = threads.divided((*divisor).into()).times((*divisor).into());
            region.set(THREAD, threads.meet(groups.plus(remainder)));
        }
    }

    /// `form & mask`, where the mask is one run of ones.
    fn masked(&mut self, form: &Linear, mask: i64, ty: Type, region: &Region) -> Option<Linear> {
        let mask = (mask as u64) << (64 - ty.bits()) >> (64 - ty.bits());
        if let Some(value) = form.as_constant().or((mask == 0).then_some(0)) {
            return Some(Linear::constant(value & mask as i64));
        }
        let (low, high) = (mask.trailing_zeros(), 64 - mask.leading_zeros());
        if mask.count_ones() != high - low || low > 61 || (62..ty.bits()).contains(&high) {
            return Some(self.within(Interval::new(0, mask), self.facts.agreement(form)));
        }
        let below = match high == ty.bits() {
            true => form.clone(),
            false => self.divide(form, 1 << high, region).1,
        };
        Some(self.divide(&below, 1 << low, region).0.times(1 << low))
    }

    /// `a | b`, where `a` has none of the bits that `b` may have.
    fn union(&mut self, a: &Linear, b: &Linear, ty: Type, region: &Region) -> Option<Linear> {
        if let (Some(a), Some(b)) = (a.as_constant(), b.as_constant()) {
            return Some(Linear::constant(a | b));
        }
        let range = self.facts.range(b, region);
        let high = u64::try_from(range.high)
            .ok()
            .filter(|&high| range.low >= 0 && high < 1 << 61)?;
        let lowest = b
            .common_factor(b.constant.unsigned_abs())
            .trailing_zeros()
            .min(61);
        let mask = ((high + 1).next_power_of_two() - 1) >> lowest << lowest;
        if self.masked(a, mask as i64, ty, region)?.as_constant() == Some(0) {
            return Some(self.sum(a, b, 1));
        }
        let other = self.facts.range(a, region);
        let agreement = self.facts.agreement(a).max(self.facts.agreement(b));
        (other.low >= 0 && other.high <= range.high).then(|| {
            self.within(
                Interval::new(0, (high + 1).next_power_of_two() - 1),
                agreement,
            )
        })
    }

    /// `a | b`, where the low bits of both are constant, as when alignments are tested together.
    fn low_union(&mut self, a: &Linear, b: &Linear) -> Option<Linear> {
        let is_known = |form: &Linear| form.common_factor(0).is_multiple_of(KNOWN_ALIGNMENT as u64);
        let agreement = self.facts.agreement(a).max(self.facts.agreement(b));
        (is_known(a) && is_known(b)).then(|| {
            let high = self.within(Interval::new(0, (1i64 << 60) - 1), agreement);
            Linear::constant((a.constant | b.constant) & (KNOWN_ALIGNMENT - 1))
                .plus(&high, KNOWN_ALIGNMENT)
        })
    }

    fn extreme(
        &mut self,
        operator: Operator,
        ty: Type,
        a: &Linear,
        b: &Linear,
        region: &Region,
    ) -> Linear {
        let (a, b) = (self.exact(a, ty, region), self.exact(b, ty, region));
        let wants_low = operator == Operator::Min;
        if let Some(difference) = difference(&a, &b) {
            let range = self.facts.range(&difference, region);
            if range.high <= 0 || range.low >= 0 {
                return if (range.high <= 0) == wants_low { a } else { b };
            }
        }
        let (first, second) = (self.facts.range(&a, region), self.facts.range(&b, region));
        let pick = if wants_low { i128::min } else { i128::max };
        let range = Interval::new(pick(first.low, second.low), pick(first.high, second.high));
        self.within(
            range,
            self.facts.agreement(&a).max(self.facts.agreement(&b)),
        )
    }

    /// A form for a value that is any one of `choices`. What they agree on stays exact.
    pub(super) fn any_of(
        &mut self,
        choices: &[(&Linear, &Region)],
        ty: Type,
        chooser: Agreement,
    ) -> Linear {
        let first = choices[0].0;
        let agreement =
            (choices.iter().map(|choice| self.facts.agreement(choice.0))).fold(chooser, Ord::max);
        let mut common = first.clone();
        common.terms.retain(|term| {
            choices
                .iter()
                .all(|choice| choice.0.factor(term.0) == term.1)
        });
        let rests: Vec<_> = (choices.iter())
            .map(|&(form, region)| (form.clone().plus(&common, -1), region))
            .collect();
        let stride = (rests.iter()).fold(0, |stride, (rest, _)| {
            rest.common_factor(super::linear::gcd(stride, rest.constant.unsigned_abs()))
        });
        let range = (rests
            .iter()
            .map(|(rest, region)| self.facts.range(rest, region)))
        .reduce(Interval::hull);
        match range {
            _ if choices
                .iter()
                .any(|choice| choice.0.pointer != first.pointer) =>
            {
                self.any(ty, agreement)
            }
            _ if stride == 0 => common,
            Some(range) if Interval::of_type(Type::S64).holds(range) && stride < 1 << 62 => {
                let steps = self.within(range.divided(stride.into()), agreement);
                common.plus(&steps, stride as i64)
            }
            _ => self.any(ty, agreement),
        }
    }
}

/// `a - b` over the integers; `None` if its numbers might not fit.
pub(super) fn difference(a: &Linear, b: &Linear) -> Option<Linear> {
    let is_small = |form: &Linear| {
        (form.terms.iter().map(|term| term.1).chain([form.constant]))
            .all(|n| n.unsigned_abs() < 1 << 61)
    };
    (is_small(a) && is_small(b)).then(|| Linear {
        pointer: None,
        ..a.clone().plus(b, -1)
    })
}
