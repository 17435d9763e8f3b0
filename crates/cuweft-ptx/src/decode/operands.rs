//! Operands as values, destinations and addresses.

use smallvec::SmallVec;

use super::{Decoded, Decoder, wrong_count};
use crate::code::{Address, Reg, Symbol, Value};
use crate::semantics::{IntOp, Mode, Operation};
use crate::syntax::{Literal, Operand};
use crate::types::{Space, Type};

pub(super) type Values = SmallVec<[Value; 4]>;

impl Literal {
    /// The bits of this number as a value of `ty`.
    pub fn bits(self, ty: Type) -> u64 {
        let (from, bits) = match self {
            Self::Int(value) if ty == Type::Pred => return (value != 0).into(),
            Self::Int(value) => (Type::S64, value as u64),
            Self::F32(bits) => (Type::F32, bits.into()),
            Self::F64(bits) => (Type::F64, bits),
        };
        let to = if (ty, from) == (Type::B32, Type::F64) {
            Type::F32
        } else {
            ty
        };
        if to != from && matches!(to, Type::F32 | Type::F64) {
            Operation::Convert {
                to,
                from,
                mode: Mode::default(),
            }
            .evaluate(&[bits])
        } else {
            ty.extend(bits)
        }
    }
}

impl Decoder<'_> {
    pub(super) fn value(&mut self, operand: &Operand, ty: Type) -> Decoded<Value> {
        match operand {
            Operand::Name(name) => self.named(name),
            Operand::Literal(literal) => Ok(Value::Constant(literal.bits(ty))),
            Operand::Not(name) => {
                let predicate = self.named(name)?;
                Ok(self.int(IntOp::Not, Type::Pred, &[predicate]))
            }
            Operand::Offset(name, offset) => Ok(match self.named(name)? {
                Value::Symbol(symbol, _) => Value::Symbol(symbol, *offset),
                base => self.int(IntOp::Add, ty, &[base, Value::Constant(*offset as u64)]),
            }),
            Operand::Element(name, index) => {
                if let Value::Symbol(symbol, _) = self.named(name)?
                    && let Symbol::Declared(array) = &self.code.symbols[symbol.0 as usize]
                {
                    return Ok(Value::Symbol(
                        symbol,
                        index.wrapping_mul(array.element_bytes().into()),
                    ));
                }
                Err(format!(
                    "`{name}` is indexed but not declared in this function"
                ))
            }
            _ => Err(format!("expected a scalar, found `{operand}`")),
        }
    }

    /// The operands after the destination, which must match `types` in number.
    pub(super) fn sources(&mut self, operands: &[Operand], types: &[Type]) -> Decoded<Values> {
        if operands.len() != types.len() + 1 {
            return Err(wrong_count(types.len() + 1, operands));
        }
        operands[1..]
            .iter()
            .zip(types)
            .map(|(operand, &ty)| self.value(operand, ty))
            .collect()
    }

    pub(super) fn destination(&mut self, operand: &Operand) -> Decoded<Reg> {
        match operand {
            Operand::Name(name) if name == "_" => Ok(self.temporary(Type::B64)),
            Operand::Name(name) => self.register(name),
            _ => Err(format!("expected a register, found `{operand}`")),
        }
    }

    /// `d` or `d|p`.
    pub(super) fn destination_pair(&mut self, operand: &Operand) -> Decoded<(Reg, Option<Reg>)> {
        let Operand::Pair(first, second) = operand else {
            return Ok((self.destination(operand)?, None));
        };
        let second = self.destination(&Operand::Name(second.clone()))?;
        Ok((self.destination(first)?, Some(second)))
    }

    /// The scalars in an operand of any shape, each read by `scalar`.
    fn flatten<T: Copy>(
        &mut self,
        operand: &Operand,
        part: fn(Reg) -> T,
        mut scalar: impl FnMut(&mut Self, &Operand) -> Decoded<T>,
    ) -> Decoded<SmallVec<[T; 4]>> {
        match operand {
            Operand::Vector(items) => items.iter().map(|item| scalar(self, item)).collect(),
            Operand::Name(name) if let Some(parts) = self.parts(name) => {
                Ok(parts.map(part).collect())
            }
            _ => Ok(SmallVec::from_slice(&[scalar(self, operand)?])),
        }
    }

    pub(super) fn values(&mut self, operand: &Operand, ty: Type) -> Decoded<Values> {
        self.flatten(operand, Value::Reg, |decoder, item| decoder.value(item, ty))
    }

    pub(super) fn destinations(&mut self, operand: &Operand) -> Decoded<SmallVec<[Reg; 4]>> {
        self.flatten(operand, |register| register, Self::destination)
    }

    pub(super) fn address(&mut self, operand: &Operand, space: Option<Space>) -> Decoded<Address> {
        let (base, offset) = match operand {
            Operand::Address(Some(base), offset) => (self.named(base)?, *offset),
            Operand::Address(None, address) => (Value::Constant(0), *address),
            Operand::Element(..) => (self.value(operand, Type::U64)?, 0),
            _ => return Err(format!("expected an address, found `{operand}`")),
        };
        Ok(Address {
            space,
            base,
            offset,
        })
    }

    pub(super) fn int(&mut self, op: IntOp, ty: Type, args: &[Value]) -> Value {
        self.compute(Operation::Int(op, ty), args)
    }

    /// `value` shifted so that its field number `index`, of type `field`, comes lowest.
    pub(super) fn field(&mut self, value: Value, field: Type, index: usize) -> Value {
        let shift = u64::from(field.bits()) * index as u64;
        let whole = if shift < 32 { Type::B32 } else { Type::B64 };
        if index == 0 {
            value
        } else {
            self.int(IntOp::Shr, whole, &[value, Value::Constant(shift)])
        }
    }

    /// Applies `scalar` to `args`, or to each half of them if `ty` is a packed pair.
    pub(super) fn per_half(
        &mut self,
        ty: Type,
        args: &[Value],
        mut scalar: impl FnMut(&mut Self, Type, &[Value]) -> Value,
    ) -> Value {
        let Some(half) = ty.half() else {
            return scalar(self, ty, args);
        };
        let upper: Values = args.iter().map(|&arg| self.field(arg, half, 1)).collect();
        let halves = [scalar(self, half, args), scalar(self, half, &upper)];
        self.int(IntOp::Pack, Type::B16, &halves)
    }
}

/// Checks that a vector operand has as many elements as the instruction says.
pub(super) fn expect_lanes(found: usize, expected: usize) -> Decoded {
    if found == expected {
        return Ok(());
    }
    Err(format!(
        "expected a vector of {expected} elements, found {found}"
    ))
}
