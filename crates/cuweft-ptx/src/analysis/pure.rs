//! The register-to-register instructions whose meaning addresses and branches need.

use super::Obstacle;
use super::class;
use super::lower::{Lowering, names};
use super::values::{Agreement, Kind, Operator, ValueId};
use crate::syntax::{Instruction, Literal, Operand};
use crate::{Space, Type};

impl Lowering<'_> {
    pub(super) fn pure(&mut self, instruction: &Instruction) {
        if instruction.opcode == "cvta" && class::space_of(instruction) == Some(Space::Param) {
            self.hinder(Obstacle::Instruction(instruction.mnemonic().into()));
        }
        if let [Operand::Name(result), sources @ ..] = &instruction.operands[..]
            && let Some(value) = self.understood(instruction, sources)
        {
            return self.assign(result, value);
        }
        let first = self.values.nodes.len();
        // The carry flag is an input that no operand shows.
        let reads_carry = matches!(&*instruction.opcode, "addc" | "subc" | "madc");
        let at_best = if reads_carry {
            Agreement::Thread
        } else {
            Agreement::Block
        };
        self.other(instruction, at_best);
        let results = instruction
            .operands
            .first()
            .map_or(0, |result| names(result).len());
        let others = (first..self.values.nodes.len())
            .rev()
            .filter(|&id| matches!(self.values.nodes[id].kind, Kind::Other(_)));
        let made: Vec<_> = others.take(results).map(|id| (self.line, id)).collect();
        self.values.arithmetic.extend(made);
    }

    fn understood(&mut self, instruction: &Instruction, sources: &[Operand]) -> Option<ValueId> {
        let ty = class::types_of(instruction).last()?;
        if sources
            .iter()
            .any(|source| matches!(source, Operand::Vector(_)))
        {
            return None;
        }
        let is_exact = ty.is_integer() && !instruction.has("sat") && !instruction.has("relu");
        let opcode = instruction.opcode.as_str();
        if !(is_exact || ty == Type::Pred || matches!(opcode, "mov" | "selp")) {
            return None;
        }
        let inputs: Vec<_> = sources.iter().map(|source| self.value(source)).collect();
        match (opcode, &inputs[..]) {
            ("mov" | "cvta", &[value]) => Some(value),
            ("selp", &[a, b, test]) => Some(self.node(Kind::Select, &[test, a, b])),
            ("not", &[test]) if ty == Type::Pred => Some(self.node(Kind::Not, &[test])),
            ("and", [_, _]) if ty == Type::Pred => Some(self.node(Kind::Both, &inputs)),
            ("or", [_, _]) if ty == Type::Pred => Some(self.node(Kind::Either, &inputs)),
            ("xor", &[a, b]) if ty == Type::Pred => Some(self.differ(a, b)),
            ("setp", &[a, b]) => self.compare(instruction, ty, a, b),
            ("cvt", &[value]) => self.convert(instruction, ty, value),
            ("neg" | "not", &[value]) => {
                let from = self.constant(if opcode == "not" { -1 } else { 0 });
                Some(self.integer(Operator::Subtract, ty, from, value))
            }
            ("add", &[base, offset])
                if let Kind::Constant(offset) = self.values.nodes[offset].kind =>
            {
                Some(self.displaced(base, offset))
            }
            ("mul", &[a, b]) => self.product(instruction, ty, a, b),
            ("mad", &[a, b, addend]) => {
                let product = self.product(instruction, ty, a, b)?;
                Some(self.integer(Operator::Add, Type::U64, product, addend))
            }
            ("bfe", &[value, start, _]) => self.bit_field(ty, value, start, sources),
            (_, &[a, b]) => Some(self.integer(operator(opcode)?, ty, a, b)),
            _ => None,
        }
    }

    fn integer(&mut self, operator: Operator, ty: Type, a: ValueId, b: ValueId) -> ValueId {
        self.node(Kind::Integer(operator, ty), &[a, b])
    }

    fn differ(&mut self, a: ValueId, b: ValueId) -> ValueId {
        let (either, both) = (
            self.node(Kind::Either, &[a, b]),
            self.node(Kind::Both, &[a, b]),
        );
        let not_both = self.node(Kind::Not, &[both]);
        self.node(Kind::Both, &[either, not_both])
    }

    fn compare(&mut self, setp: &Instruction, ty: Type, a: ValueId, b: ValueId) -> Option<ValueId> {
        let (kind, inputs, negated) =
            setp.modifiers.iter().find_map(|word| match word.as_str() {
                "eq" => Some((Kind::Equal(ty), [a, b], false)),
                "ne" => Some((Kind::Equal(ty), [a, b], true)),
                "lt" | "lo" => Some((Kind::Less(ty), [a, b], false)),
                "ge" | "hs" => Some((Kind::Less(ty), [a, b], true)),
                "gt" | "hi" => Some((Kind::Less(ty), [b, a], false)),
                "le" | "ls" => Some((Kind::Less(ty), [b, a], true)),
                _ => None,
            })?;
        let test = self.node(kind, &inputs);
        Some(if negated {
            self.node(Kind::Not, &[test])
        } else {
            test
        })
    }

    fn convert(&mut self, cvt: &Instruction, from: Type, value: ValueId) -> Option<ValueId> {
        let to = class::types_of(cvt)
            .next()
            .filter(|to| to.is_integer() && cvt.modifiers.len() == 2)?;
        let register = self.flat.register(names(&cvt.operands[0])[0])?;
        let widened = match to.bits() > from.bits() {
            true => self.node(Kind::Extend(from), &[value]),
            false => value,
        };
        Some(match self.flat.registers[register].bits() > to.bits() {
            true => self.node(Kind::Extend(to), &[widened]),
            false => widened,
        })
    }

    fn product(
        &mut self,
        instruction: &Instruction,
        ty: Type,
        a: ValueId,
        b: ValueId,
    ) -> Option<ValueId> {
        if instruction.has("lo") {
            return Some(self.integer(Operator::Multiply, ty, a, b));
        }
        let wide =
            (ty.bits() < 64).then_some(if ty.is_signed() { Type::S64 } else { Type::U64 })?;
        let [a, b] = [a, b].map(|factor| self.node(Kind::Extend(ty), &[factor]));
        let product = self.integer(Operator::Multiply, wide, a, b);
        if instruction.has("wide") {
            return Some(product);
        }
        let bits = self.constant(ty.bits().into());
        Some(self.integer(Operator::ShiftRight, wide, product, bits))
    }

    fn bit_field(
        &mut self,
        ty: Type,
        value: ValueId,
        start: ValueId,
        sources: &[Operand],
    ) -> Option<ValueId> {
        let [
            _,
            Operand::Literal(Literal::Int(0..32)),
            Operand::Literal(Literal::Int(length @ 0..32)),
        ] = sources
        else {
            return None;
        };
        let shifted = self.integer(Operator::ShiftRight, ty, value, start);
        let mask = self.constant((1 << length) - 1);
        (!ty.is_signed()).then(|| self.integer(Operator::And, ty, shifted, mask))
    }
}

fn operator(opcode: &str) -> Option<Operator> {
    Some(match opcode {
        "add" => Operator::Add,
        "sub" => Operator::Subtract,
        "div" => Operator::Divide,
        "rem" => Operator::Remainder,
        "shl" => Operator::ShiftLeft,
        "shr" => Operator::ShiftRight,
        "and" => Operator::And,
        "or" => Operator::Or,
        "min" => Operator::Min,
        "max" => Operator::Max,
        _ => return None,
    })
}
