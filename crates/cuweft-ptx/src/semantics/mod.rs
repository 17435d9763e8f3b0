//! What each operation computes, written once.
//!
//! [`Operation::build`] hands a closure over 64-bit values to a [`Consumer`]. The interpreter's
//! consumer wraps it in a vectorized loop, and [`Operation::evaluate`] calls it once. The closures
//! accept any bits and never panic. Exactly specified operations match an H100 bit for bit;
//! approximate ones stay within the ISA's bounds.

/// A closure that is inlined into the consumer's loop, whichever vector instructions that uses.
macro_rules! simple {
    ($consumer:ident, |$args:pat_param| $body:expr) => {
        $consumer.simple(
            #[inline(always)]
            move |$args| $body,
        )
    };
}

mod convert;
mod float;
mod format;
mod integer;

use crate::types::{Space, Type, keywords};
pub(crate) use integer::Width;

/// A pure function of up to four scalars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// `a`
    Move(Type),
    /// `if c { a } else { b }`
    Select(Type),
    /// Arithmetic or logic on integers or predicates.
    Int(IntOp, Type),
    /// Floating-point arithmetic.
    Float(FloatOp, Type, Mode),
    /// Compares `a` with `b`, giving a predicate.
    Compare(Comparison, Type, Mode),
    /// `cvt`
    Convert {
        /// The result's type.
        to: Type,
        /// The argument's type.
        from: Type,
        /// How to round and clamp.
        mode: Mode,
    },
}

/// An integer operation. Those without a description are the instruction of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the ISA")]
pub enum IntOp {
    Add,
    Sub,
    /// `mul.lo`
    Mul,
    /// `mad.lo`
    Mad,
    MulHi,
    MulWide,
    Div,
    Rem,
    Abs,
    Neg,
    Min,
    Max,
    And,
    Or,
    Xor,
    Not,
    Shl,
    Shr,
    /// `a` with `b` above it, in twice the type's width.
    Pack,
    AddSat,
    SubSat,
    /// Whether `a + b + c` overflows, as 0 or 1.
    Carry,

    Mul24Lo,
    Mul24Hi,
    Sad,
    Popc,
    Clz,
    Brev,
    Bfind,
    BfindShiftAmount,
    Bfe,
    Bfi,
    Fns,
    Bmsk(Overshoot),
    Szext(Overshoot),
    ShfLeft(Overshoot),
    ShfRight(Overshoot),
    Prmt(Option<Permutation>),
    /// `lop3`, whose table is `d`.
    Lop3,
    /// `dp4a`; the field is the type of `b`.
    Dp4a(Type),
    /// `dp2a.lo`; the field is the type of `b`.
    Dp2a(Type),
}

keywords! {
    /// What becomes of a bit position above 31.
    Overshoot { Clamp = "clamp", Wrap = "wrap" }
}

keywords! {
    /// A special mode of `prmt`.
    Permutation {
        Forward = "f4e", Backward = "b4e", Replicate8 = "rc8", ClampLeft = "ecl",
        ClampRight = "ecr", Replicate16 = "rc16",
    }
}

/// A floating-point operation. Those without a description are the instruction of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "named as in the ISA")]
pub enum FloatOp {
    Add,
    Sub,
    Mul,
    Fma,
    Div,
    /// `div.approx`, which multiplies by a reciprocal.
    DivApprox,
    Rcp,
    Sqrt,
    Rsqrt,
    Ex2,
    Lg2,
    Sin,
    Cos,
    Tanh,
    Abs,
    Neg,
    CopySign,
    Min,
    Max,
    /// `min.NaN`
    MinNan,
    /// `max.NaN`
    MaxNan,
    /// `testp`
    Test(Class),
}

keywords! {
    /// A class of floating-point values.
    Class {
        Finite = "finite", Infinite = "infinite", Number = "number", NotANumber = "notanumber",
        Normal = "normal", Subnormal = "subnormal",
    }
}

keywords! {
    /// A comparison. `lo`, `ls`, `hi` and `hs` decode to `lt`, `le`, `gt` and `ge` on an unsigned type.
    Comparison {
        Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge",
        Equ = "equ", Neu = "neu", Ltu = "ltu", Leu = "leu", Gtu = "gtu", Geu = "geu",
        Num = "num", Nan = "nan",
    }
}

keywords! {
    /// A rounding direction.
    Rounding { Nearest = "rn", Zero = "rz", Down = "rm", Up = "rp", NearestAway = "rna" }
}

/// The modifiers of a floating-point operation or a conversion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mode {
    /// The rounding, if one is stated. Without it the result is rounded to nearest here, while a
    /// GPU may fuse a multiplication with an addition.
    pub rounding: Option<Rounding>,
    /// `.rni` and its kin: rounds to a whole number.
    pub integral: bool,
    /// `.approx` or `.full`: a GPU's result may differ in its last bits.
    pub approximate: bool,
    /// `.ftz`
    pub flush: bool,
    /// `.sat`
    pub saturate: bool,
    /// `.satfinite`
    pub finite: bool,
    /// `.relu`
    pub relu: bool,
}

/// How an atomic instruction changes memory, given arguments `a` and `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// `operation(old, a)`
    Apply(Operation),
    /// `atom.exch`
    Exchange,
    /// `atom.cas`
    CompareAndSwap,
    /// `atom.inc`
    Increment,
    /// `atom.dec`
    Decrement,
    /// `a` arrivals at an `mbarrier`, of which `b` leave it for good. Its word holds the pending
    /// count in the low half, the expected count above that, and the phase in the top bit.
    Arrive,
}

/// Receives the function that an operation computes.
pub trait Consumer {
    /// What it makes of the function.
    type Output;

    /// Takes a short function that vectorizes.
    fn simple<const N: usize>(
        self,
        function: impl Fn([u64; N]) -> u64 + Copy + Send + Sync + 'static,
    ) -> Self::Output;

    /// Takes a function that is best called only where its result is needed.
    fn costly(self, function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Self::Output;
}

struct Once([u64; 4]);

impl Consumer for Once {
    type Output = u64;

    fn simple<const N: usize>(self, function: impl Fn([u64; N]) -> u64) -> u64 {
        function(std::array::from_fn(|i| self.0[i]))
    }

    fn costly(self, function: impl Fn([u64; 4]) -> u64) -> u64 {
        function(self.0)
    }
}

impl Operation {
    /// Gives `consumer` the function that this computes.
    pub fn build<C: Consumer>(self, consumer: C) -> C::Output {
        match self {
            Self::Move(_) => simple!(consumer, |[a]| a),
            Self::Select(_) => simple!(consumer, |[a, b, c]| if c & 1 == 1 { a } else { b }),
            Self::Int(op, ty) => integer::build(op, ty, consumer),
            Self::Float(op, ty, mode) => float::build(op, ty, mode, consumer),
            Self::Compare(comparison, ty, mode) if ty.is_float() => {
                float::compare(comparison.outcomes(), ty, mode, consumer)
            }
            Self::Compare(comparison, ty, _) => {
                integer::compare(comparison.outcomes(), ty, consumer)
            }
            Self::Convert { to, from, mode } => convert::build(to, from, mode, consumer),
        }
    }

    /// The result for `args`, [extended](Type::extend) from the [result type](Self::result_type).
    pub fn evaluate(self, args: &[u64]) -> u64 {
        let args = std::array::from_fn(|i| args.get(i).copied().unwrap_or(0));
        self.result_type().extend(self.build(Once(args)))
    }

    /// The type of the result.
    pub fn result_type(self) -> Type {
        use IntOp::{Bfind, BfindShiftAmount, Clz, MulWide, Pack, Popc};
        match self {
            Self::Compare(..) | Self::Float(FloatOp::Test(_), ..) => Type::Pred,
            Self::Int(MulWide, ty) => ty.doubled().unwrap_or(ty),
            Self::Int(Pack, ty) => match ty.bits() {
                8 => Type::B16,
                16 => Type::B32,
                _ => Type::B64,
            },
            Self::Int(Popc | Clz | Bfind | BfindShiftAmount, _) => Type::U32,
            Self::Move(ty)
            | Self::Select(ty)
            | Self::Int(_, ty)
            | Self::Float(_, ty, _)
            | Self::Convert { to: ty, .. } => ty,
        }
    }
}

/// A comparison's answer, 0 or 1, in each of the four cases.
#[derive(Clone, Copy)]
struct Outcomes {
    less: u64,
    equal: u64,
    greater: u64,
    unordered: u64,
}

impl Outcomes {
    #[inline(always)]
    fn of<T: PartialOrd>(self, a: T, b: T) -> u64 {
        let (less, equal, greater) = (u64::from(a < b), u64::from(a == b), u64::from(a > b));
        let unordered = (less | equal | greater) ^ 1;
        less & self.less | equal & self.equal | greater & self.greater | unordered & self.unordered
    }
}

impl Comparison {
    fn outcomes(self) -> Outcomes {
        use Comparison::*;
        Outcomes {
            less: matches!(self, Ne | Lt | Le | Neu | Ltu | Leu | Num).into(),
            equal: matches!(self, Eq | Le | Ge | Equ | Leu | Geu | Num).into(),
            greater: matches!(self, Ne | Gt | Ge | Neu | Gtu | Geu | Num).into(),
            unordered: matches!(self, Equ | Neu | Ltu | Leu | Gtu | Geu | Nan).into(),
        }
    }
}

impl AtomicOp {
    /// The value that replaces `old` in `space`.
    pub fn update(self, space: Space, ty: Type, old: u64, [a, b]: [u64; 2]) -> u64 {
        let (old, a) = (ty.extend(old), ty.extend(a));
        match self {
            // Global memory has adders of its own, which flush `f32` and leave an `f64` NaN as it is.
            Self::Apply(Operation::Float(op, Type::F32, mode)) if space == Space::Global => {
                Operation::Float(
                    op,
                    ty,
                    Mode {
                        flush: true,
                        ..mode
                    },
                )
                .evaluate(&[old, a])
            }
            Self::Apply(Operation::Float(_, Type::F64, _))
                if space == Space::Global
                    && let Some(nan) = [a, old]
                        .into_iter()
                        .find(|&bits| f64::from_bits(bits).is_nan()) =>
            {
                nan
            }
            Self::Apply(operation) => operation.evaluate(&[old, a]),
            Self::Exchange => a,
            Self::CompareAndSwap if old == a => b,
            Self::CompareAndSwap => old,
            Self::Increment if old >= a => 0,
            Self::Increment => old + 1,
            Self::Decrement if old == 0 || old > a => a,
            Self::Decrement => old - 1,
            Self::Arrive => {
                let state = old.wrapping_sub(b << 32).wrapping_sub(a & 0xffff_ffff);
                let next_phase = (state ^ 1 << 63) | (state >> 32 & 0x7fff_ffff);
                if state as u32 == 0 { next_phase } else { state }
            }
        }
    }
}
