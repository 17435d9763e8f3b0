//! Loads, stores, atomics, asynchronous copies and address conversions.

use smallvec::smallvec;

use super::arithmetic::logic_op;
use super::modifiers::Modifiers;
use super::operands::{Values, expect_lanes};
use super::{Decoded, Decoder, exactly, wrong_count};
use crate::code::{Address, AddressOp, Op, Order, Value};
use crate::semantics::{AtomicOp, Comparison, FloatOp, IntOp, Mode, Operation, Rounding};
use crate::syntax::{Literal, Operand};
use crate::types::{Space, Type};

const ZERO: Value = Value::Constant(0);
const ONE: Value = Value::Constant(1);

fn state_space(word: &str) -> Option<Space> {
    match word {
        "shared::cta" | "shared::cluster" => Some(Space::Shared),
        "param::entry" | "param::func" => Some(Space::Param),
        _ => Space::from_keyword(word).filter(|space| !matches!(space, Space::Reg | Space::Tex)),
    }
}

/// Consumes scopes and cache hints, and returns the operands less any cache policy.
fn without_hints<'o>(m: &mut Modifiers<'_>, operands: &'o [Operand]) -> &'o [Operand] {
    let has_policy = m.take("L2::cache_hint");
    m.ignore(&[
        "cta", "cluster", "gpu", "sys", "mmio", "ca", "cg", "cs", "lu", "cv", "wb", "wt",
    ]);
    while m
        .pick(|word| (word.starts_with("L1::") || word.starts_with("L2::")).then_some(()))
        .is_some()
    {}
    &operands[..operands.len().saturating_sub(has_policy.into())]
}

/// The type and number of the scalars that an access moves.
fn shape(m: &mut Modifiers<'_>) -> Decoded<(Type, usize)> {
    match (m.ty()?, m.lanes()) {
        (Type::B128, lanes) => Ok((Type::B64, 2 * lanes)),
        shape => Ok(shape),
    }
}

/// `min`, `max`, `add` or a logical operation.
pub(super) fn reduction(word: &str, ty: Type) -> Option<Operation> {
    let (int, float) = match word {
        "add" => (IntOp::Add, FloatOp::Add),
        "min" => (IntOp::Min, FloatOp::Min),
        "max" => (IntOp::Max, FloatOp::Max),
        _ => return logic_op(word).map(|op| Operation::Int(op, ty)),
    };
    let rounding = (word == "add").then_some(Rounding::Nearest);
    let mode = Mode {
        rounding,
        ..Mode::default()
    };
    Some(if ty.is_float() {
        Operation::Float(float, ty, mode)
    } else {
        Operation::Int(int, ty)
    })
}

fn atomic_op(word: &str, ty: Type) -> Option<AtomicOp> {
    Some(match word {
        "exch" => AtomicOp::Exchange,
        "cas" => AtomicOp::CompareAndSwap,
        "inc" => AtomicOp::Increment,
        "dec" => AtomicOp::Decrement,
        _ => AtomicOp::Apply(reduction(word, ty)?),
    })
}

impl Decoder<'_> {
    pub(super) fn load(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let [target, address] = exactly(without_hints(m, operands))?;
        let address = self.address(address, m.pick(state_space))?;
        let order = m.pick(Order::from_keyword).unwrap_or(Order::Weak);
        let ((ty, lanes), dst) = (shape(m)?, self.destinations(target)?);
        expect_lanes(dst.len(), lanes)?;
        let non_coherent = m.take("nc") || opcode == "ldu";
        self.emit(Op::Load {
            address,
            ty,
            order,
            non_coherent,
            dst,
        })
    }

    pub(super) fn store(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        let [address, source] = exactly(without_hints(m, operands))?;
        let address = self.address(address, m.pick(state_space))?;
        let order = m.pick(Order::from_keyword).unwrap_or(Order::Weak);
        let (ty, lanes) = shape(m)?;
        let values = self.values(source, ty)?;
        expect_lanes(values.len(), lanes)?;
        self.emit(Op::Store {
            address,
            ty,
            order,
            values,
        })
    }

    /// `atom` and `red`. Vectors and packed pairs are atomic element by element, as in the ISA.
    pub(super) fn atomic(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let operands = without_hints(m, operands);
        m.ignore(&["noftz"]);
        let (whole, lanes, space) = (m.ty()?, m.lanes(), m.pick(state_space));
        if whole == Type::B128 {
            return Err("128-bit atomics are not supported".into());
        }
        let ty = whole.half().unwrap_or(whole);
        let order = m.pick(Order::from_keyword).unwrap_or(Order::Relaxed);
        let op = m.require("an operation", |word| atomic_op(word, ty))?;
        let first = usize::from(opcode == "atom");
        let count = first + 2 + usize::from(op == AtomicOp::CompareAndSwap);
        if operands.len() != count {
            return Err(wrong_count(count, operands));
        }
        let mut address = self.address(&operands[first], space)?;
        let values = self.values(&operands[first + 1], whole)?;
        expect_lanes(values.len(), lanes)?;
        let swap = operands
            .get(first + 2)
            .map_or(Ok(ZERO), |operand| self.value(operand, ty))?;
        let mut update = |decoder: &mut Self, ty: Type, args: &[Value]| {
            let dst = decoder.temporary(ty);
            decoder.pending.push(Op::Atomic {
                address,
                ty,
                order,
                op,
                dst,
                args: [args[0], swap],
            });
            address.offset = address.offset.wrapping_add(ty.bytes().into());
            Value::Reg(dst)
        };
        let old: Values = values
            .iter()
            .map(|&v| self.per_half(whole, &[v], &mut update))
            .collect();
        if opcode == "red" {
            return Ok(());
        }
        let targets = self.destinations(&operands[0])?;
        expect_lanes(targets.len(), lanes)?;
        targets
            .iter()
            .zip(old)
            .try_for_each(|(&dst, old)| self.assign(dst, Operation::Move(whole), &[old]))
    }

    pub(super) fn async_copy(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        if m.take("bulk") || !m.take("async") {
            return Err("bulk copies are not supported".into());
        }
        if m.take("commit_group") || m.take("wait_group") || m.take("wait_all") {
            return self.emit(Op::AsyncWait);
        }
        if m.take("mbarrier") && m.take("arrive") && m.take("b64") {
            let address = self.address(&exactly::<1>(operands)?[0], m.pick(state_space))?;
            // Without `.noinc` the copies add an arrival and then make it.
            let count = if m.take("noinc") { ONE } else { ZERO };
            self.arrive(address, [count, ZERO]);
            return Ok(());
        }
        m.ignore(&["shared", "shared::cta", "global"]);
        let [
            to,
            from,
            Operand::Literal(Literal::Int(bytes @ (4 | 8 | 16))),
            rest @ ..,
        ] = without_hints(m, operands)
        else {
            return Err("expected two addresses and a size of 4, 8 or 16".into());
        };
        let all = Value::Constant(*bytes as u64);
        let read = match rest
            .first()
            .map(|operand| self.value(operand, Type::U32))
            .transpose()?
        {
            Some(skip @ Value::Reg(r)) if self.code.registers[r.0 as usize].ty == Type::Pred => {
                self.compute(Operation::Select(Type::U32), &[ZERO, all, skip])
            }
            size => size.unwrap_or(all),
        };
        let to = self.address(to, Some(Space::Shared))?;
        let from = self.address(from, Some(Space::Global))?;
        self.emit(Op::AsyncCopy {
            to,
            from,
            bytes: *bytes as u32,
            read,
        })
    }

    fn arrive(&mut self, address: Address, args: [Value; 2]) -> Value {
        let (ty, order, op) = (Type::B64, Order::Release, AtomicOp::Arrive);
        let dst = self.temporary(ty);
        self.pending.push(Op::Atomic {
            address,
            ty,
            order,
            op,
            dst,
            args,
        });
        Value::Reg(dst)
    }

    /// An `mbarrier` is a word laid out as [`AtomicOp::Arrive`] describes.
    pub(super) fn mbarrier(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        m.ignore(&[
            "b64",
            "cta",
            "cluster",
            "acquire",
            "release",
            "relaxed",
            "noComplete",
        ]);
        let (space, ty) = (m.pick(state_space), Type::B64);
        let drops = m.take("arrive_drop");
        match operands {
            [_] if m.take("inval") => self.emit(Op::Hint),
            [address, count] if m.take("init") => {
                let (address, count) =
                    (self.address(address, space)?, self.value(count, Type::U32)?);
                let values = smallvec![self.pack(Type::B32, &[count, count])];
                self.emit(Op::Store {
                    address,
                    ty,
                    order: Order::Weak,
                    values,
                })
            }
            [target, state] if m.take("pending_count") => {
                let state = self.value(state, ty)?;
                self.deliver(target, Type::U32, state)
            }
            [target, address, count @ ..] if drops || m.take("arrive") => {
                let count = count
                    .first()
                    .map_or(Ok(ONE), |count| self.value(count, Type::U32))?;
                let address = self.address(address, space)?;
                let state = self.arrive(address, [count, if drops { count } else { ZERO }]);
                self.deliver(target, ty, state)
            }
            [target, address, phase, ..] if m.take("test_wait") || m.take("try_wait") => {
                let (address, mut phase) = (self.address(address, space)?, self.value(phase, ty)?);
                if m.take("parity") {
                    phase = self.int(IntOp::Shl, ty, &[phase, Value::Constant(63)]);
                }
                let state = self.temporary(ty);
                let (order, dst) = (Order::Acquire, smallvec![state]);
                self.emit(Op::Load {
                    address,
                    ty,
                    order,
                    non_coherent: false,
                    dst,
                })?;
                let changes = self.int(IntOp::Xor, ty, &[Value::Reg(state), phase]);
                let is_over = self.compare(Comparison::Lt, Type::S64, [changes, ZERO]);
                self.deliver(target, Type::Pred, is_over)
            }
            _ => Err("transaction counts, which go with bulk copies, are not supported".into()),
        }
    }

    pub(super) fn address_op(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let space = |m: &mut Modifiers<'_>| m.require("a state space", state_space);
        let op = match opcode {
            "cvta" if m.take("to") => AddressOp::FromGeneric(space(m)?),
            "cvta" => AddressOp::ToGeneric(space(m)?),
            "isspacep" if m.take("shared::cluster") => AddressOp::IsInCluster,
            "isspacep" => AddressOp::IsIn(space(m)?),
            "mapa" => AddressOp::MapToRank,
            _ => AddressOp::Rank,
        };
        m.ignore(&["shared::cluster", "u32", "u64"]);
        let types = [Type::U64, Type::U32];
        let args = self.sources(
            operands,
            &types[..1 + usize::from(op == AddressOp::MapToRank)],
        )?;
        let dst = self.destination(&operands[0])?;
        self.emit(Op::Address {
            op,
            dst,
            args: args[..].into(),
        })
    }

    /// A cache policy is opaque, and only hints read it.
    pub(super) fn cache_policy(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        m.ignore_all();
        self.deliver(
            operands.first().ok_or_else(|| wrong_count(1, operands))?,
            Type::B64,
            ZERO,
        )
    }
}
