//! One pass over a kernel's values for one launch, under assumptions about its loops.

use super::arithmetic::{Arithmetic, difference};
use super::linear::{BLOCK, Interval, Linear, THREAD, Unknown};
use super::loops::Assumptions;
use super::region::{Facts, Region, Test, TestId};
use super::{Inputs, KNOWN_ALIGNMENT};
use crate::Type;
use crate::analysis::Analysis;
use crate::analysis::values::{Agreement, Coordinate, Kind, Operator, ValueId};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Value {
    #[default]
    Undefined,
    Number(Linear),
    Test(TestId),
    /// Nothing is known of it but who agrees on it.
    Opaque(Agreement),
}

pub(super) struct Evaluation<'a> {
    pub analysis: &'a Analysis,
    pub inputs: &'a Inputs<'a>,
    pub assumed: &'a Assumptions,
    pub arithmetic: Arithmetic,
    pub values: Vec<Value>,
    /// Who reaches each block.
    pub regions: Vec<Option<Region>>,
    /// Who goes from each block to each of its successors.
    pub exits: Vec<[Option<Region>; 2]>,
    /// The counter of each header's loop: the passes finished so far.
    pub counters: Vec<Option<Unknown>>,
}

impl<'a> Evaluation<'a> {
    pub(super) fn run(
        analysis: &'a Analysis,
        inputs: &'a Inputs<'a>,
        assumed: &'a Assumptions,
    ) -> Self {
        let blocks = analysis.flow.blocks.len();
        let mut evaluation = Self {
            analysis,
            inputs,
            assumed,
            arithmetic: Arithmetic::new(Facts::new(inputs.grid, inputs.block)),
            values: vec![Value::Undefined; analysis.values.nodes.len()],
            regions: vec![None; blocks],
            exits: vec![[None, None]; blocks],
            counters: vec![None; blocks],
        };
        (0..blocks).for_each(|block| evaluation.block(block));
        evaluation
    }

    pub(super) fn facts(&self) -> &Facts {
        &self.arithmetic.facts
    }

    /// Who goes from one block straight to another.
    pub(super) fn edge(&self, from: usize, to: usize) -> Option<Region> {
        let sides = self.analysis.flow.blocks[from]
            .successors
            .iter()
            .zip(&self.exits[from]);
        (sides.filter(|(next, _)| **next == to))
            .fold(None, |all, (_, exit)| Region::join(all, exit.clone()))
    }

    fn block(&mut self, index: usize) {
        let (block, values) = (
            &self.analysis.flow.blocks[index],
            &self.analysis.values.blocks[index],
        );
        let earlier = block.predecessors.iter().filter(|&&from| from < index);
        let entering = earlier.fold(None, |all, &from| Region::join(all, self.edge(from, index)));
        let Some(mut region) = entering.or((index == 0).then(Region::default)) else {
            return;
        };
        if let Some(twin) = block.twin.and_then(|twin| self.regions[twin].clone()) {
            region = twin;
        }
        if block.in_loop == Some(index) {
            self.open_loop(index, &mut region);
        }
        for id in values
            .nodes
            .clone()
            .filter(|&id| self.analysis.steering[id])
        {
            self.values[id] = self.node(id, index, &region);
        }
        self.exits[index] = match values.branch.map(|branch| self.test(branch)) {
            Some(test) => [true, false].map(|truth| self.facts().assume(test, truth, &region)),
            None => [Some(region.clone()), None],
        };
        self.regions[index] = Some(region);
    }

    pub(super) fn agreement(&self, id: ValueId) -> Agreement {
        match &self.values[id] {
            Value::Undefined => Agreement::Block,
            Value::Number(form) => self.facts().agreement(form),
            Value::Test(test) => self.facts().tests[*test].1,
            Value::Opaque(agreement) => *agreement,
        }
    }

    /// The value as a form. Only the low bits that `ty` has are sure to be right.
    pub(super) fn number(&mut self, id: ValueId, ty: Type) -> Linear {
        if let Value::Number(form) = &self.values[id] {
            return form.clone();
        }
        self.arithmetic.any(ty, self.agreement(id))
    }

    pub(super) fn test(&mut self, id: ValueId) -> TestId {
        match &self.values[id] {
            Value::Test(test) => *test,
            Value::Number(form) if let Some(bit) = form.as_constant() => {
                self.add_test(Test::Known(bit != 0), Agreement::Block)
            }
            _ => self.add_test(Test::Open, self.agreement(id)),
        }
    }

    fn add_test(&mut self, test: Test, agreement: Agreement) -> TestId {
        self.arithmetic.facts.tests.push((test, agreement));
        self.facts().tests.len() - 1
    }

    fn node(&mut self, id: ValueId, block: usize, region: &Region) -> Value {
        let node = &self.analysis.values.nodes[id];
        let inputs = &node.inputs[..];
        let agreement =
            (inputs.iter().map(|&input| self.agreement(input)).max()).unwrap_or_default();
        match node.kind {
            Kind::Undefined => Value::Undefined,
            Kind::Constant(value) => Value::Number(Linear::constant(value)),
            Kind::Argument(at, ty) => self.argument(at as usize, ty),
            Kind::Coordinate(coordinate, d) => Value::Number(self.coordinate(coordinate, d)),
            Kind::ArgumentAddress(_) | Kind::PrivateAddress | Kind::ModuleAddress => {
                Value::Opaque(Agreement::Block)
            }
            Kind::Integer(operator, ty) => {
                let (a, b) = (self.number(inputs[0], ty), self.number(inputs[1], ty));
                let [a, b] = match operator {
                    Operator::Add | Operator::Subtract => [a, b],
                    _ => [a, b].map(|form| self.as_number(form)),
                };
                Value::Number(self.arithmetic.apply(operator, ty, &a, &b, region))
            }
            Kind::Extend(ty) => Value::Number(self.exact(inputs[0], ty, region)),
            Kind::Less(ty) | Kind::Equal(ty) => {
                Value::Test(self.compare(node.kind, ty, inputs, region))
            }
            Kind::Not | Kind::Both | Kind::Either => {
                let (first, last) = (self.test(inputs[0]), self.test(inputs[inputs.len() - 1]));
                let test = match node.kind {
                    Kind::Not => Test::Not(first),
                    Kind::Both => Test::Both(first, last),
                    _ => Test::Either(first, last),
                };
                Value::Test(self.add_test(test, agreement))
            }
            Kind::Select => {
                let test = self.test(inputs[0]);
                let side =
                    |(input, truth)| Some((input, self.facts().assume(test, truth, region)?));
                let sides: Vec<_> = [(inputs[1], true), (inputs[2], false)]
                    .into_iter()
                    .filter_map(side)
                    .collect();
                self.any_of(&sides, Type::S64, self.agreement(inputs[0]))
            }
            Kind::Merge(ty) => self.merge(id, ty, block),
            Kind::Loaded(ty, at_best) if ty.is_integer() => {
                Value::Number(self.arithmetic.any(ty, agreement.max(at_best)))
            }
            Kind::Loaded(_, at_best) | Kind::Other(at_best) => {
                Value::Opaque(agreement.max(at_best))
            }
        }
    }

    fn exact(&mut self, id: ValueId, ty: Type, region: &Region) -> Linear {
        let form = self.number(id, ty);
        self.arithmetic.exact(&form, ty, region)
    }

    /// An address as a plain number, of which only the low bits are known.
    fn as_number(&mut self, form: Linear) -> Linear {
        let Some(&Some(low)) = form
            .pointer
            .and_then(|pointer| self.inputs.low_bits.get(pointer))
        else {
            return form;
        };
        let high = self
            .arithmetic
            .within(Interval::new(0, 1i64 << 58), Agreement::Block);
        Linear {
            pointer: None,
            ..form
        }
        .plus_constant(low.into())
        .plus(&high, KNOWN_ALIGNMENT)
    }

    fn coordinate(&self, coordinate: Coordinate, d: usize) -> Linear {
        let (threads, blocks) = (self.inputs.block[d], self.inputs.grid[d]);
        match coordinate {
            Coordinate::Thread if threads > 1 => Linear::unknown(THREAD + d),
            Coordinate::Block if blocks > 1 => Linear::unknown(BLOCK + d),
            Coordinate::Thread | Coordinate::Block => Linear::default(),
            Coordinate::Threads => Linear::constant(threads.into()),
            Coordinate::Blocks => Linear::constant(blocks.into()),
        }
    }

    fn argument(&mut self, at: usize, ty: Type) -> Value {
        let bytes = at..at + ty.bytes() as usize;
        let overlaps =
            |other: &std::ops::Range<usize>| other.start < bytes.end && bytes.start < other.end;
        let word = |&word: &u32| word as usize..word as usize + 8;
        let pointer = self
            .inputs
            .pointers
            .iter()
            .position(|at| overlaps(&word(at)));
        let value = self.inputs.arguments.get(bytes.clone());
        Value::Number(match (pointer, value) {
            _ if !ty.is_integer() => return Value::Opaque(Agreement::Block),
            (Some(index), _) if word(&self.inputs.pointers[index]) == bytes => Linear {
                pointer: Some(index),
                ..Linear::default()
            },
            (None, Some(value)) if !self.inputs.changing.iter().any(overlaps) => {
                let bits = value
                    .iter()
                    .rfold(0i64, |high, &byte| high << 8 | i64::from(byte));
                let unused = if ty.is_signed() { 64 - ty.bits() } else { 0 };
                Linear::constant(bits << unused >> unused)
            }
            _ => self.arithmetic.any(ty, Agreement::Block),
        })
    }

    fn compare(&mut self, kind: Kind, ty: Type, inputs: &[ValueId], region: &Region) -> TestId {
        let (a, b) = (self.number(inputs[0], ty), self.number(inputs[1], ty));
        let agreement = self.facts().agreement(&a).max(self.facts().agreement(&b));
        let is_equality = matches!(kind, Kind::Equal(_));
        let gap = match (a.pointer, b.pointer) {
            (Some(_), None)
                if is_equality
                    && a.terms.is_empty()
                    && a.constant == 0
                    && b == Linear::default() =>
            {
                return self.add_test(Test::Known(false), Agreement::Block);
            }
            (None, None) => {
                let (a, b) = (
                    self.arithmetic.exact(&a, ty, region),
                    self.arithmetic.exact(&b, ty, region),
                );
                difference(&a, &b)
            }
            (first, second) if first == second && ty.bits() == 64 => {
                difference(&a, &b).filter(|gap| {
                    Interval::new(-1i64 << 48, 1i64 << 48).holds(self.facts().range(gap, region))
                })
            }
            _ => None,
        };
        match gap {
            None => self.add_test(Test::Open, agreement),
            Some(gap) if is_equality => self.add_test(Test::Zero(gap), agreement),
            Some(gap) => {
                let mirrored = gap.times(-1).plus_constant(-1);
                let by_warps = [&gap, &mirrored].map(|form| self.facts().agreement_on_warps(form));
                self.add_test(
                    Test::AtMostZero(gap.plus_constant(1)),
                    by_warps[0].min(by_warps[1]),
                )
            }
        }
    }

    fn merge(&mut self, id: ValueId, ty: Type, block: usize) -> Value {
        let predecessors = &self.analysis.flow.blocks[block].predecessors;
        let incoming = predecessors
            .iter()
            .zip(&self.analysis.values.nodes[id].inputs);
        let mut chooser = Agreement::Block;
        let mut sides = Vec::new();
        for (&from, &input) in incoming.filter(|(from, _)| **from < block) {
            if let Some(region) = self.edge(from, block) {
                chooser = chooser.max(self.assumed.leaving[from]);
                sides.push((input, region));
            }
        }
        let entering = self.any_of(&sides, ty, chooser);
        match self.counters[block] {
            Some(counter) => self.carried(id, ty, entering, counter),
            None => entering,
        }
    }

    fn any_of(&mut self, sides: &[(ValueId, Region)], ty: Type, chooser: Agreement) -> Value {
        let defined: Vec<_> = sides
            .iter()
            .filter(|side| self.values[side.0] != Value::Undefined)
            .collect();
        let agreement = defined
            .iter()
            .map(|side| self.agreement(side.0))
            .fold(chooser, Ord::max);
        let forms = defined.iter().map(|(id, region)| match &self.values[*id] {
            Value::Number(form) => Some((form, region)),
            _ => None,
        });
        match (&defined[..], forms.collect::<Option<Vec<_>>>()) {
            ([], _) => Value::Undefined,
            ([first, rest @ ..], _) if rest.iter().all(|side| side.0 == first.0) => {
                self.values[first.0].clone()
            }
            (_, Some(forms)) if ty != Type::Pred => {
                Value::Number(self.arithmetic.any_of(&forms, ty, chooser))
            }
            _ => Value::Opaque(agreement),
        }
    }
}
