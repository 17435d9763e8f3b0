//! `mov` and `cvt`, with their packing and unpacking.

use super::modifiers::Modifiers;
use super::operands::{Values, expect_lanes};
use super::{Decoded, Decoder, exactly};
use crate::code::{Reg, Value};
use crate::semantics::{IntOp, Mode, Operation};
use crate::syntax::Operand;
use crate::types::Type;

/// The type of each of `count` equal fields of `whole`.
fn field_type(whole: Type, count: usize) -> Decoded<Type> {
    match (whole.bits(), count) {
        (16, 2) | (32, 4) => Ok(Type::B8),
        (32, 2) | (64, 4) => Ok(Type::B16),
        (64, 2) => Ok(Type::B32),
        _ => Err(format!("`.{whole}` does not divide into {count} elements")),
    }
}

impl Decoder<'_> {
    pub(super) fn mov(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        let [target, source] = exactly(operands)?;
        let (ty, lanes) = (m.ty()?, m.lanes());
        let (ty, lanes) = if ty == Type::B128 {
            (Type::B64, 2 * lanes)
        } else {
            (ty, lanes)
        };
        let (targets, sources) = (self.destinations(target)?, self.values(source, ty)?);
        let sources: Values = if sources.len() > lanes {
            expect_lanes(sources.len() % lanes, 0)?;
            let field = field_type(ty, sources.len() / lanes)?;
            sources
                .chunks(sources.len() / lanes)
                .map(|fields| self.pack(field, fields))
                .collect()
        } else if lanes > 1 {
            // The two sides may name the same registers in another order.
            sources
                .iter()
                .map(|&value| self.compute(Operation::Move(ty), &[value]))
                .collect()
        } else {
            sources
        };
        expect_lanes(sources.len(), lanes)?;
        if lanes == 1 && targets.len() == 1 && !matches!(target, Operand::Vector(_)) {
            return self.deliver(target, ty, sources[0]);
        }
        let count = (targets.len() / lanes).max(1);
        expect_lanes(targets.len(), count * lanes)?;
        targets
            .chunks(count)
            .zip(sources)
            .try_for_each(|(fields, value)| self.unpack(ty, value, fields))
    }

    /// Joins two or four fields, the first lowest.
    pub(super) fn pack(&mut self, field: Type, fields: &[Value]) -> Value {
        let [a, b, c, d] = *fields else {
            return self.int(IntOp::Pack, field, fields);
        };
        let halves = [self.pack(field, &[a, b]), self.pack(field, &[c, d])];
        self.pack(Operation::Int(IntOp::Pack, field).result_type(), &halves)
    }

    fn unpack(&mut self, ty: Type, value: Value, fields: &[Reg]) -> Decoded {
        let field = if fields.len() == 1 {
            ty
        } else {
            field_type(ty, fields.len())?
        };
        self.assign(fields[0], Operation::Move(field), &[value])?;
        for (i, &dst) in fields.iter().enumerate().skip(1) {
            let shift = Value::Constant(i as u64 * u64::from(field.bits()));
            self.assign(dst, Operation::Int(IntOp::Shr, ty), &[value, shift])?;
        }
        Ok(())
    }

    pub(super) fn cvt(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        let (to, from, mode) = (m.ty()?, m.ty()?, m.mode());
        let (to_scalar, from_scalar) = (to.half().unwrap_or(to), from.half().unwrap_or(from));
        if ![to_scalar, from_scalar]
            .iter()
            .all(|ty| ty.is_integer() || ty.is_float())
        {
            return Err("only numbers can be converted".into());
        }
        let convert = Operation::Convert {
            to: to_scalar,
            from: from_scalar,
            mode,
        };
        let result = if m.take("pack") {
            self.saturating_pack(to, from, mode, m, operands)?
        } else if to.half().is_none() {
            let args = self.sources(operands, &[from])?;
            self.compute(convert, &args)
        } else {
            let halves = if from.half().is_some() {
                let pair = self.sources(operands, &[from])?[0];
                [pair, self.field(pair, from_scalar, 1)]
            } else {
                let args = self.sources(operands, &[from, from])?;
                [args[1], args[0]]
            };
            let halves = halves.map(|half| self.compute(convert, &[half]));
            let pair = self.pack(to_scalar, &halves);
            if to.bits() == 16 {
                self.zero_extend(pair)
            } else {
                pair
            }
        };
        self.deliver(&operands[0], to, result)
    }

    /// A conversion may write a register wider than its type.
    fn zero_extend(&mut self, value: Value) -> Value {
        self.int(IntOp::And, Type::B32, &[value, Value::Constant(0xffff)])
    }

    /// `cvt.pack`
    fn saturating_pack(
        &mut self,
        to: Type,
        from: Type,
        mode: Mode,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded<Value> {
        let has_rest = m.take("b32");
        let args = self.sources(operands, &[from; 3][..2 + usize::from(has_rest)])?;
        let fields = [args[1], args[0]]
            .map(|arg| self.compute(Operation::Convert { to, from, mode }, &[arg]));
        let pair = self.pack(to, &fields);
        Ok(if has_rest {
            self.pack(Type::B16, &[pair, args[2]])
        } else {
            pair
        })
    }
}
