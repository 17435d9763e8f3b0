//! Proves what loops do by induction.
//!
//! An evaluation assumes how often each loop goes round, by how much each value that it carries
//! steps, and which branches split a warp or block. It starts from the most hopeful guess. Whatever
//! the evaluation then contradicts is widened, until nothing is.

use rustc_hash::FxHashMap;

use super::evaluate::{Evaluation, Value};
use super::linear::{Interval, Linear, Unknown};
use super::region::{Region, Test};
use crate::Type;
use crate::analysis::Analysis;
use crate::analysis::values::{Agreement, Kind, ValueId};

/// More passes than a loop has time for.
pub(super) const ENDLESS: i128 = 1 << 44;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    By(i64),
    Irregular(Agreement),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Assumptions {
    /// For each header, the most times that a thread jumps back to it.
    pub repeats: Vec<i128>,
    /// For each block, which threads agree on whether they run it.
    pub entering: Vec<Agreement>,
    /// For each block, which threads agree on that and on where they go next.
    pub leaving: Vec<Agreement>,
    steps: FxHashMap<ValueId, Step>,
}

impl Assumptions {
    pub(super) fn hopeful(analysis: &Analysis) -> Self {
        let blocks = analysis.flow.blocks.len();
        Self {
            repeats: vec![0; blocks],
            entering: vec![Agreement::Block; blocks],
            leaving: vec![Agreement::Block; blocks],
            steps: FxHashMap::default(),
        }
    }

    /// Assumptions that nothing can contradict.
    pub(super) fn safe(analysis: &Analysis) -> Self {
        let blocks = analysis.flow.blocks.len();
        let irregular = |id| (id, Step::Irregular(Agreement::Thread));
        Self {
            repeats: vec![ENDLESS; blocks],
            entering: vec![Agreement::Thread; blocks],
            leaving: vec![Agreement::Thread; blocks],
            steps: (0..analysis.values.nodes.len()).map(irregular).collect(),
        }
    }
}

impl Evaluation<'_> {
    pub(super) fn open_loop(&mut self, header: usize, region: &mut Region) {
        let repeats = self.assumed.repeats[header];
        let agreement = self.agreement_on_repeating(header);
        let counter = self
            .arithmetic
            .facts
            .unknown(Interval::new(0, repeats), agreement);
        self.arithmetic.facts.ranges[counter].possible.high = ENDLESS;
        self.counters[header] = Some(counter);
        region.partial |= repeats > 0;
    }

    fn agreement_on_repeating(&self, header: usize) -> Agreement {
        let latches = self.analysis.flow.latches(header);
        latches
            .map(|latch| self.assumed.leaving[latch])
            .max()
            .unwrap_or_default()
    }

    pub(super) fn carried(
        &mut self,
        id: ValueId,
        ty: Type,
        entering: Value,
        counter: Unknown,
    ) -> Value {
        match (self.assumed.steps.get(&id), entering) {
            (Some(&Step::Irregular(agreement)), _) if ty.is_integer() => {
                Value::Number(self.arithmetic.any(ty, agreement))
            }
            (Some(&Step::Irregular(agreement)), _) => Value::Opaque(agreement),
            (Some(&Step::By(step)), Value::Number(start)) => {
                Value::Number(start.plus_term(counter, step))
            }
            (_, entering) => entering,
        }
    }

    /// The assumptions, widened to cover what this evaluation found.
    pub(super) fn revised(&mut self) -> Assumptions {
        let mut revised = self.assumed.clone();
        let flow = &self.analysis.flow;
        for (index, block) in flow.blocks.iter().enumerate() {
            for &controller in &block.controllers {
                revised.entering[index] = revised.entering[index].max(revised.leaving[controller]);
            }
            let is_open = self.exits[index].iter().all(Option::is_some);
            let branch = self.analysis.values.blocks[index]
                .branch
                .filter(|_| is_open);
            let on_branch = branch
                .map(|branch| self.agreement(branch))
                .unwrap_or_default();
            revised.leaving[index] = revised.leaving[index]
                .max(revised.entering[index])
                .max(on_branch);
        }
        for header in 0..flow.blocks.len() {
            let Some(counter) = self.counters[header] else {
                continue;
            };
            for latch in flow.latches(header) {
                if let Some(region) = self.edge(latch, header) {
                    let last = region.bound(counter).map_or(ENDLESS, |bound| bound.high);
                    let repeats = (last + 1).min(self.countdown(latch, header).unwrap_or(ENDLESS));
                    revised.repeats[header] = revised.repeats[header].max(repeats.min(ENDLESS));
                    self.revise_steps(header, latch, &mut revised);
                }
            }
        }
        revised
    }

    fn revise_steps(&self, header: usize, latch: usize, revised: &mut Assumptions) {
        let (values, flow) = (&self.analysis.values, &self.analysis.flow);
        let predecessors = &flow.blocks[header].predecessors;
        let side = predecessors
            .iter()
            .position(|&from| from == latch)
            .unwrap_or_default();
        for id in values.blocks[header]
            .nodes
            .clone()
            .filter(|&id| self.analysis.steering[id])
        {
            let (Kind::Merge(ty), inputs) = (values.nodes[id].kind, &values.nodes[id].inputs)
            else {
                break;
            };
            let step = match (&self.values[id], &self.values[inputs[side]]) {
                (Value::Number(now), Value::Number(next))
                    if now.pointer == next.pointer && ty.is_integer() =>
                {
                    let step = Linear::default().plus(next, 1).plus(now, -1).as_constant();
                    step.map(|step| step << (64 - ty.bits()) >> (64 - ty.bits()))
                }
                _ => None,
            };
            let paths = predecessors.iter().map(|&from| self.assumed.leaving[from]);
            let agreement = (inputs
                .iter()
                .map(|&input| self.agreement(input))
                .chain(paths)
                .max())
            .unwrap_or_default();
            let widened = match (revised.steps.get(&id), step) {
                (Some(&Step::Irregular(before)), _) => Step::Irregular(before.max(agreement)),
                (Some(&Step::By(before)), Some(step)) if before == step => Step::By(step),
                (None, Some(step)) => Step::By(step),
                _ => Step::Irregular(agreement),
            };
            revised.steps.insert(id, widened);
            if !self.assumed.steps.contains_key(&id) {
                // The counter means nothing until the steps are known.
                revised.repeats[header] = self.assumed.repeats[header].max(1);
            }
        }
    }

    /// The repeats of a loop that goes on until a value, moving steadily towards zero, gets there.
    fn countdown(&mut self, latch: usize, header: usize) -> Option<i128> {
        let flow = &self.analysis.flow;
        let counter = self.counters[header].filter(|_| flow.latches(header).count() == 1)?;
        let mut test = self.test(self.analysis.values.blocks[latch].branch?);
        let mut repeats_on = flow.blocks[latch].successors[0] == header;
        while let Test::Not(inner) = self.facts().tests[test].0 {
            (test, repeats_on) = (inner, !repeats_on);
        }
        let Test::Zero(form) = &self.facts().tests[test].0 else {
            return None;
        };
        let step = form.factor(counter);
        let start = form
            .clone()
            .plus_term(counter, step.wrapping_neg())
            .times(-step.signum());
        let range = self.facts().range(&start, self.regions[header].as_ref()?);
        let is_fixed = start.terms.iter().all(|term| term.0 < counter);
        let lands = start
            .common_factor(start.constant.unsigned_abs())
            .is_multiple_of(step.unsigned_abs());
        let leaves = flow.blocks[latch]
            .successors
            .iter()
            .any(|&next| next != header);
        (!repeats_on && leaves && step != 0 && is_fixed && lands && range.low >= 0)
            .then(|| range.high / i128::from(step).abs())
    }
}
