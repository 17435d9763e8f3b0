//! Branches, calls, barriers and exchanges within a warp.

use super::memory::reduction;
use super::modifiers::Modifiers;
use super::{Decoded, Decoder, exactly, wrong_count};
use crate::code::{BarrierOp, Op, Shuffle, Value, Vote, WarpOp};
use crate::syntax::Operand;
use crate::types::Type;

/// The instructions whose modifiers and operands change no result.
pub(super) fn without_operands(opcode: &str) -> Option<Op> {
    Some(match opcode {
        "ret" => Op::Return,
        "exit" => Op::Exit,
        "trap" | "brkpt" => Op::Trap,
        "fence" | "membar" => Op::Fence,
        "griddepcontrol" => Op::GridDependency,
        "nanosleep" => Op::Sleep,
        "prefetch" | "prefetchu" | "applypriority" | "pmevent" | "setmaxnreg" => Op::Hint,
        _ => return None,
    })
}

fn barrier_reduction(word: &str) -> Option<Vote> {
    match word {
        "and" => Some(Vote::All),
        "or" => Some(Vote::Any),
        "popc" => Some(Vote::Count),
        _ => None,
    }
}

impl Decoder<'_> {
    pub(super) fn branch(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        m.ignore(&["uni", "idx"]);
        let op = match (opcode, operands) {
            ("bra", [Operand::Name(label)]) => Op::Branch(self.label(label)?),
            ("brx", [index, Operand::Name(list)]) => Op::BranchIndexed {
                index: self.value(index, Type::U32)?,
                targets: self.branch_targets(list)?,
            },
            _ => return Err("expected a label".into()),
        };
        self.emit(op)
    }

    pub(super) fn call(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        m.ignore(&["uni"]);
        let (returns, rest) = match operands {
            [Operand::List(returns), rest @ ..] => (returns.as_slice(), rest),
            _ => (&[][..], operands),
        };
        let (callee, args) = match rest {
            [callee, Operand::List(args), ..] => (callee, args.as_slice()),
            [callee, ..] => (callee, &[][..]),
            [] => return Err("expected a function".into()),
        };
        let mut list = |items: &[Operand]| -> Decoded<Vec<Value>> {
            items
                .iter()
                .map(|item| self.value(item, Type::B64))
                .collect()
        };
        let (args, returns) = (list(args)?, list(returns)?);
        if returns
            .iter()
            .any(|value| matches!(value, Value::Constant(_) | Value::Special(_)))
        {
            return Err("a result must be a register or a `.param` variable".into());
        }
        let callee = self.value(callee, Type::U64)?;
        self.emit(Op::Call {
            callee,
            args,
            returns,
        })
    }

    pub(super) fn barrier(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        m.ignore(&["cta", "aligned"]);
        if m.take("warp") {
            return self.warp("bar", m, operands);
        }
        if m.take("cluster") {
            m.ignore(&["release", "acquire", "relaxed"]);
            let op = m.require("`.arrive` or `.wait`", |word| match word {
                "arrive" => Some(Op::ClusterArrive),
                "wait" => Some(Op::ClusterWait),
                _ => None,
            })?;
            return self.emit(op);
        }
        let (op, rest) = match operands {
            [target, rest @ .., predicate] if m.take("red") => {
                m.ignore(&["u32", "pred"]);
                let vote = m.require("`.and`, `.or` or `.popc`", barrier_reduction)?;
                let predicate = self.value(predicate, Type::Pred)?;
                (
                    BarrierOp::Reduce(vote, self.destination(target)?, predicate),
                    rest,
                )
            }
            _ if m.take("arrive") => (BarrierOp::Arrive, operands),
            _ if m.take("sync") => (BarrierOp::Sync, operands),
            _ => return Err("expected `.sync`, `.arrive` or `.red`".into()),
        };
        let (id, threads) = match rest {
            [id] => (id, None),
            [id, threads] => (id, Some(self.value(threads, Type::U32)?)),
            _ => return Err(wrong_count(2, rest)),
        };
        let id = self.value(id, Type::U32)?;
        self.emit(Op::Barrier { op, id, threads })
    }

    pub(super) fn warp(
        &mut self,
        opcode: &str,
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        if !m.take("sync") {
            return Err("forms without `.sync` do not exist from sm_70 on".into());
        }
        let ty = m.pick(Type::from_keyword).unwrap_or(Type::B32);
        let (op, arity) = match opcode {
            "shfl" => (
                WarpOp::Shuffle(m.require("a direction", Shuffle::from_keyword)?),
                3,
            ),
            "vote" => (WarpOp::Vote(m.require("a mode", Vote::from_keyword)?), 1),
            "match" if m.take("all") => (WarpOp::MatchAll(ty), 1),
            "match" if m.take("any") => (WarpOp::MatchAny(ty), 1),
            "redux" => (
                WarpOp::Reduce(m.require("an operation", |word| reduction(word, ty))?),
                1,
            ),
            "elect" => (WarpOp::Elect, 0),
            _ => (WarpOp::Sync, 0),
        };
        let mut args = [Value::Constant(0); 3];
        if op == WarpOp::Sync {
            let members = self.value(&exactly::<1>(operands)?[0], Type::B32)?;
            let dst = self.temporary(ty);
            return self.emit(Op::Warp {
                op,
                dst,
                predicate: None,
                args,
                members,
            });
        }
        let mut types = [ty; 4];
        types[arity] = Type::B32;
        let sources = self.sources(operands, &types[..=arity])?;
        args[..arity].copy_from_slice(&sources[..arity]);
        let (dst, predicate) = self.destination_pair(&operands[0])?;
        self.emit(Op::Warp {
            op,
            dst,
            predicate,
            args,
            members: sources[arity],
        })
    }

    pub(super) fn active_mask(&mut self, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        m.ignore(&["b32"]);
        let dst = self.destination(&exactly::<1>(operands)?[0])?;
        self.emit(Op::ActiveMask(dst))
    }
}
