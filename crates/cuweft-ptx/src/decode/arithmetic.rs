//! Integer and floating-point arithmetic, comparisons and selections.

use super::modifiers::Modifiers;
use super::{Decoded, Decoder};
use crate::code::Value;
use crate::semantics::{
    Class, Comparison, FloatOp, IntOp, Mode, Operation, Overshoot, Permutation,
};
use crate::syntax::Operand;
use crate::types::Type;

const ZERO: Value = Value::Constant(0);

fn unknown() -> String {
    "the instruction is not known".into()
}

/// The operation and how many arguments it takes.
fn integer_op(opcode: &str, m: &mut Modifiers<'_>) -> Decoded<(IntOp, usize)> {
    use IntOp::*;
    let overshoot =
        |m: &mut Modifiers<'_>| m.require("`.clamp` or `.wrap`", Overshoot::from_keyword);
    Ok(match opcode {
        "add" if m.take("sat") => (AddSat, 2),
        "sub" if m.take("sat") => (SubSat, 2),
        "add" | "addc" => (Add, 2),
        "sub" | "subc" => (Sub, 2),
        "div" => (Div, 2),
        "rem" => (Rem, 2),
        "abs" => (Abs, 1),
        "neg" => (Neg, 1),
        "min" => (Min, 2),
        "max" => (Max, 2),
        "and" => (And, 2),
        "or" => (Or, 2),
        "xor" => (Xor, 2),
        "not" => (Not, 1),
        "shl" => (Shl, 2),
        "shr" => (Shr, 2),
        "sad" => (Sad, 3),
        "popc" => (Popc, 1),
        "clz" => (Clz, 1),
        "brev" => (Brev, 1),
        "bfind" if m.take("shiftamt") => (BfindShiftAmount, 1),
        "bfind" => (Bfind, 1),
        "bfe" => (Bfe, 3),
        "bfi" => (Bfi, 4),
        "fns" => (Fns, 3),
        "bmsk" => (Bmsk(overshoot(m)?), 2),
        "szext" => (Szext(overshoot(m)?), 2),
        "shf" if m.take("l") => (ShfLeft(overshoot(m)?), 3),
        "shf" if m.take("r") => (ShfRight(overshoot(m)?), 3),
        "prmt" => (Prmt(m.pick(Permutation::from_keyword)), 3),
        "lop3" => (Lop3, 4),
        "dp4a" => (Dp4a(m.ty()?), 3),
        "dp2a" => (Dp2a(m.ty()?), 3),
        _ => return Err(unknown()),
    })
}

fn float_op(opcode: &str, m: &mut Modifiers<'_>, mode: &mut Mode) -> Decoded<(FloatOp, usize)> {
    use FloatOp::*;
    Ok(match opcode {
        "add" => (Add, 2),
        "sub" => (Sub, 2),
        "mul" => (Mul, 2),
        "fma" | "mad" => (Fma, 3),
        "div" if mode.approximate => (DivApprox, 2),
        "div" => {
            mode.approximate = m.take("full");
            (Div, 2)
        }
        "rcp" => (Rcp, 1),
        "sqrt" => (Sqrt, 1),
        "rsqrt" => (Rsqrt, 1),
        "ex2" => (Ex2, 1),
        "lg2" => (Lg2, 1),
        "sin" => (Sin, 1),
        "cos" => (Cos, 1),
        "tanh" => (Tanh, 1),
        "abs" => (Abs, 1),
        "neg" => (Neg, 1),
        "copysign" => (CopySign, 2),
        "min" => (if m.take("NaN") { MinNan } else { Min }, 2),
        "max" => (if m.take("NaN") { MaxNan } else { Max }, 2),
        "testp" => (Test(m.require("a class", Class::from_keyword)?), 1),
        _ => return Err(unknown()),
    })
}

fn exists_in_double(op: FloatOp, mode: Mode) -> bool {
    use FloatOp::*;
    match op {
        Add | Sub | Mul | Fma | Div | Rcp | Sqrt => !(mode.saturate || mode.relu),
        Rsqrt | Abs | Neg | CopySign | Min | Max | Test(_) => mode.rounding.is_none(),
        DivApprox | Ex2 | Lg2 | Sin | Cos | Tanh | MinNan | MaxNan => false,
    }
}

/// `and`, `or` or `xor`.
pub(super) fn logic_op(word: &str) -> Option<IntOp> {
    match word {
        "and" => Some(IntOp::And),
        "or" => Some(IntOp::Or),
        "xor" => Some(IntOp::Xor),
        _ => None,
    }
}

fn comparison_op(word: &str) -> Option<Comparison> {
    match word {
        "lo" => Some(Comparison::Lt),
        "ls" => Some(Comparison::Le),
        "hi" => Some(Comparison::Gt),
        "hs" => Some(Comparison::Ge),
        _ => Comparison::from_keyword(word),
    }
}

impl Decoder<'_> {
    pub(super) fn arithmetic(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let ty = m.ty().map_err(|_| unknown())?;
        let result = match opcode {
            _ if ty.is_float() => self.float(opcode, ty, m, operands)?,
            _ if ty.bits() > 64 => return Err(unknown()),
            "mul" | "mul24" | "mad" | "mad24" | "madc" => self.product(opcode, ty, m, operands)?,
            "cnot" => {
                let a = self.sources(operands, &[ty])?[0];
                let is_zero = self.compare(Comparison::Eq, ty, [a, ZERO]);
                self.compute(Operation::Select(ty), &[Value::Constant(1), ZERO, is_zero])
            }
            _ => self.integer(opcode, ty, m, operands)?,
        };
        self.deliver(&operands[0], ty, result)
    }

    pub(super) fn compare(&mut self, comparison: Comparison, ty: Type, args: [Value; 2]) -> Value {
        self.compute(Operation::Compare(comparison, ty, Mode::default()), &args)
    }

    fn integer(
        &mut self,
        opcode: &str,
        ty: Type,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded<Value> {
        let (op, arity) = integer_op(opcode, m)?;
        // A shift's distance and a field's bounds are 32 bits wide whatever the type.
        let types = if matches!(op, IntOp::Shl | IntOp::Shr) {
            [ty, Type::U32, ty, ty]
        } else {
            [ty; 4]
        };
        let mut args = self.sources(operands, &types[..arity])?;
        if matches!(op, IntOp::Add | IntOp::Sub) && ty.is_integer() {
            return self.carrying(op, ty, [args[0], args[1]], opcode.ends_with('c'), m);
        }
        if matches!(op, IntOp::Dp2a(_)) && !m.take("lo") && m.take("hi") {
            args[1] = self.field(args[1], Type::B16, 1);
        }
        let relu = matches!(op, IntOp::Min | IntOp::Max) && m.take("relu");
        Ok(self.per_half(ty, &args, |decoder, ty, args| {
            let result = decoder.int(op, ty, args);
            if relu {
                decoder.int(IntOp::Max, ty, &[result, ZERO])
            } else {
                result
            }
        }))
    }

    /// A sum or difference that may read the carry flag and, with `.cc`, writes it.
    ///
    /// A GPU subtracts by adding the complement, so the flag is the opposite of a borrow. The ISA
    /// says otherwise, but nvcc's 128-bit division mixes `subc` with `addc` and relies on it.
    fn carrying(
        &mut self,
        op: IntOp,
        ty: Type,
        [a, b]: [Value; 2],
        reads_carry: bool,
        m: &mut Modifiers<'_>,
    ) -> Decoded<Value> {
        let writes_carry = m.take("cc");
        if !(reads_carry || writes_carry) {
            return Ok(self.int(op, ty, &[a, b]));
        }
        let flag = self.carry.unwrap_or_else(|| self.temporary(Type::U64));
        self.carry = Some(flag);
        let subtracts = op == IntOp::Sub;
        let b = if subtracts {
            self.int(IntOp::Not, ty, &[b])
        } else {
            b
        };
        let carry = if reads_carry {
            Value::Reg(flag)
        } else {
            Value::Constant(subtracts.into())
        };
        let sum = self.int(IntOp::Add, ty, &[a, b]);
        let result = self.int(IntOp::Add, ty, &[sum, carry]);
        if writes_carry {
            self.assign(flag, Operation::Int(IntOp::Carry, ty), &[a, b, carry])?;
        }
        Ok(result)
    }

    fn product(
        &mut self,
        opcode: &str,
        ty: Type,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded<Value> {
        let op = m.require("`.lo`, `.hi` or `.wide`", |word| {
            match (word, opcode.ends_with("24")) {
                ("lo", false) => Some(IntOp::Mul),
                ("hi", false) => Some(IntOp::MulHi),
                ("wide", false) => ty.doubled().map(|_| IntOp::MulWide),
                ("lo", true) => Some(IntOp::Mul24Lo),
                ("hi", true) => Some(IntOp::Mul24Hi),
                _ => None,
            }
        })?;
        if opcode.starts_with("mul") {
            let args = self.sources(operands, &[ty, ty])?;
            return Ok(self.int(op, ty, &args));
        }
        let sum_type = Operation::Int(op, ty).result_type();
        let args = self.sources(operands, &[ty, ty, sum_type])?;
        if op == IntOp::Mul && opcode == "mad" && !m.has("cc") {
            return Ok(self.int(IntOp::Mad, ty, &args));
        }
        let terms = [self.int(op, ty, &args[..2]), args[2]];
        if m.take("sat") {
            return Ok(self.int(IntOp::AddSat, ty, &terms));
        }
        self.carrying(IntOp::Add, sum_type, terms, opcode == "madc", m)
    }

    fn float(
        &mut self,
        opcode: &str,
        ty: Type,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded<Value> {
        let mut mode = m.mode();
        let (op, arity) = float_op(opcode, m, &mut mode)?;
        if ty == Type::F64 && !exists_in_double(op, mode) {
            return Err(unknown());
        }
        let args = self.sources(operands, &[ty; 3][..arity])?;
        let xor_sign = matches!(opcode, "min" | "max") && m.take("xorsign") && m.take("abs");
        Ok(self.per_half(ty, &args, |decoder, ty, args| {
            let operation = Operation::Float(op, ty, mode);
            if xor_sign {
                decoder.with_xor_sign(operation, args)
            } else {
                decoder.compute(operation, args)
            }
        }))
    }

    /// `operation` on the magnitudes, with the sign of the arguments' product unless it is a NaN.
    fn with_xor_sign(&mut self, operation: Operation, args: &[Value]) -> Value {
        let ty = operation.result_type();
        let float = |op| Operation::Float(op, ty, Mode::default());
        let magnitudes = [args[0], args[1]].map(|arg| self.compute(float(FloatOp::Abs), &[arg]));
        let magnitude = self.compute(operation, &magnitudes);
        let sign = self.int(IntOp::Xor, Type::B32, args);
        let signed = self.compute(float(FloatOp::CopySign), &[sign, magnitude]);
        let is_nan = self.compare(Comparison::Nan, ty, [magnitude; 2]);
        self.compute(Operation::Select(ty), &[magnitude, signed, is_nan])
    }

    /// `setp` and `set`.
    pub(super) fn comparison(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let result_type = if opcode == "set" { m.ty()? } else { Type::Pred };
        let (ty, comparison) = (m.ty()?, m.require("a comparison", comparison_op)?);
        let mode = Mode {
            flush: m.take("ftz"),
            ..Mode::default()
        };
        let logic = m.pick(logic_op);
        let args = self.sources(
            operands,
            &[ty, ty, Type::Pred][..2 + usize::from(logic.is_some())],
        )?;
        let combine = |decoder: &mut Self, holds| match logic {
            Some(op) => decoder.int(op, Type::Pred, &[holds, args[2]]),
            None => holds,
        };
        let operation = Operation::Compare(comparison, ty.half().unwrap_or(ty), mode);
        if opcode == "set" {
            let truth = Value::Constant(truth(result_type.half().unwrap_or(result_type)));
            let result = self.per_half(ty, &args[..2], |decoder, _, args| {
                let holds = decoder.compute(operation, args);
                let holds = combine(decoder, holds);
                decoder.compute(Operation::Select(result_type), &[truth, ZERO, holds])
            });
            return self.deliver(&operands[0], result_type, result);
        }
        let holds = self.compute(operation, &args[..2]);
        let first = combine(self, holds);
        let Operand::Pair(p, q) = &operands[0] else {
            return self.deliver(&operands[0], Type::Pred, first);
        };
        let second = match ty.half() {
            Some(half) => {
                let upper = [args[0], args[1]].map(|arg| self.field(arg, half, 1));
                self.compute(operation, &upper)
            }
            None => self.int(IntOp::Not, Type::Pred, &[holds]),
        };
        let second = combine(self, second);
        self.deliver(&Operand::Name(q.clone()), Type::Pred, second)?;
        self.deliver(p, Type::Pred, first)
    }

    /// `selp` and `slct`.
    pub(super) fn selection(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let ty = m.ty()?;
        let test_type = if opcode == "slct" {
            m.ty()?
        } else {
            Type::Pred
        };
        let mut args = self.sources(operands, &[ty, ty, test_type])?;
        if opcode == "slct" {
            let mode = Mode {
                flush: m.take("ftz"),
                ..Mode::default()
            };
            args[2] = self.compute(
                Operation::Compare(Comparison::Ge, test_type, mode),
                &[args[2], ZERO],
            );
        }
        let dst = self.destination(&operands[0])?;
        self.assign(dst, Operation::Select(ty), &args)
    }
}

/// What `set` writes for true.
fn truth(ty: Type) -> u64 {
    if ty.is_float() {
        Operation::Convert {
            to: ty,
            from: Type::U32,
            mode: Mode::default(),
        }
        .evaluate(&[1])
    } else {
        u64::MAX
    }
}
