//! Lowers one function's steps to instructions over slots.

use cuweft_ptx::code::{AddressOp, BarrierOp, Code, Op, Order, Reg, Special, Step, Value, WarpOp};
use cuweft_ptx::semantics::Operation;
use cuweft_ptx::syntax::{self, FunctionKind};
use cuweft_ptx::{Parameter, Space, Type, Unsupported};
use rustc_hash::FxHashMap;

use super::aliases::{self, Usage};
use super::link::{Linker, refuse};
use super::operands::Home;
use super::{
    Action, Barrier, Call, Computation, Exchange, FRAME_ALIGNMENT, Function, Instruction,
    MAX_REGISTERS, Slot, slots,
};
use crate::compute::{AcrossLanes, Compute};
use crate::lanes::Row;
use crate::pattern::Rule;
use crate::shuffle::Sources;

pub(super) type Lowered<T> = Result<T, String>;

pub(super) struct Lowering<'l, 'a> {
    pub(super) linker: &'l mut Linker<'a>,
    pub(super) source: &'a syntax::Function,
    pub(super) code: &'l Code,
    pub(super) parameters: Vec<Parameter>,
    /// By symbol.
    pub(super) homes: Vec<Option<Home>>,
    /// By register, as are the slots.
    pub(super) usages: Vec<Usage>,
    pub(super) slots: Vec<u32>,
    /// The registers that hold addresses in the frame, by offset.
    pub(super) frame_slots: FxHashMap<u64, Slot>,
    pub(super) function: Function,
}

pub(super) fn function<'a>(
    linker: &mut Linker<'a>,
    source: &'a syntax::Function,
) -> Result<Function, Unsupported> {
    let code = &cuweft_ptx::decode(source);
    if let Some(unsupported) = code.unsupported() {
        return Err(unsupported.clone());
    }
    let mut is_target = vec![false; code.steps.len()];
    for (at, step) in code.steps.iter().enumerate() {
        if !does_nothing(step, at) {
            (step.op.targets().iter()).for_each(|&target| is_target[target] = true);
        }
    }
    let mut lowering = Lowering {
        function: Function {
            entry: linker.instructions.len(),
            ..Function::default()
        },
        linker,
        source,
        code,
        parameters: source.parameters(),
        homes: vec![None; code.symbols.len()],
        usages: aliases::usages(code, &is_target),
        slots: Vec::new(),
        frame_slots: FxHashMap::default(),
    };
    lowering.alias_those_set_once();
    let (slots, count) = slots::assign(code, &is_target, |r| {
        lowering.usages[r.0 as usize].alias.is_some()
    });
    (lowering.slots, lowering.function.registers) = (slots, count as usize);
    lowering.body(&is_target)?;
    lowering.finish().map_err(|reason| refuse(source, reason))
}

/// Whether the step at this index can be left out.
fn does_nothing(step: &Step, at: usize) -> bool {
    matches!(step.op, Op::AsyncWait | Op::GridDependency | Op::Hint)
        || matches!(step.op, Op::Branch(target) if target == at + 1)
}

impl Lowering<'_, '_> {
    pub(super) fn is_kernel(&self) -> bool {
        self.source.kind == FunctionKind::Entry
    }

    fn body(&mut self, is_target: &[bool]) -> Result<(), Unsupported> {
        let mut positions = Vec::with_capacity(is_target.len());
        let (mut weight, mut previous) = (0, None);
        for (at, step) in self.code.steps.iter().enumerate() {
            if is_target[at] && weight > 0 {
                self.push(step, Action::Nothing, None, std::mem::take(&mut weight));
            }
            positions.push(self.linker.instructions.len());
            weight += u32::from(previous.replace(step.instruction) != Some(step.instruction));
            if does_nothing(step, at) || self.replace_with_alias(step) {
                continue;
            }
            let at_line = |reason| Unsupported {
                line: step.line,
                ..refuse(self.source, reason)
            };
            let action = self.action(&step.op).map_err(at_line)?;
            let guard = step
                .guard
                .map(|guard| (self.input(guard.register), guard.negated));
            self.end_aliases(step);
            self.push(step, action, guard, std::mem::take(&mut weight));
        }
        for instruction in &mut self.linker.instructions[self.function.entry..] {
            match &mut instruction.action {
                Action::Branch(target) => *target = positions[*target],
                Action::BranchIndexed(_, targets) => {
                    targets.iter_mut().for_each(|t| *t = positions[*t])
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn push(&mut self, step: &Step, action: Action, guard: Option<(Slot, bool)>, weight: u32) {
        let Step { line, source, .. } = *step;
        self.linker.instructions.push(Instruction {
            action,
            guard,
            weight,
            line,
            source,
        });
    }

    fn finish(mut self) -> Lowered<Function> {
        if !self.is_kernel() {
            self.function.params = self.arguments(&self.code.params)?;
            self.function.returns = self.arguments(&self.code.returns)?;
        }
        if self.function.registers > MAX_REGISTERS {
            return Err(format!("it holds more than {MAX_REGISTERS} values at once"));
        }
        // Even an empty frame takes room, so that the stack bounds the depth of calls.
        let bytes = self.function.frame_bytes.max((!self.is_kernel()).into());
        Ok(Function {
            frame_bytes: bytes.next_multiple_of(FRAME_ALIGNMENT),
            ..self.function
        })
    }

    fn action(&mut self, op: &Op) -> Lowered<Action> {
        Ok(match op {
            Op::Compute {
                operation,
                dst,
                args,
            } => match (operation, &args[..]) {
                (Operation::Move(_), &[Value::Special(Special::Clock { high })]) => Action::Clock {
                    dst: self.register(*dst),
                    high,
                },
                _ => self.compute(
                    operation.build(AcrossLanes),
                    Rule::of(*operation),
                    *dst,
                    args,
                )?,
            },
            Op::Address { op, dst, args } => self.address_op(*op, *dst, args)?,
            Op::Load {
                address,
                ty,
                order,
                non_coherent: _,
                dst,
            } => {
                let dst = dst
                    .iter()
                    .map(|&register| self.register(register))
                    .collect();
                Action::Load(self.access(address, *ty, *order)?, dst)
            }
            Op::Store {
                address,
                ty,
                order,
                values,
            } => {
                let values = self.values(values)?;
                Action::Store(self.access(address, *ty, *order)?, values)
            }
            Op::Atomic {
                address,
                ty,
                order,
                op,
                dst,
                args,
            } => Action::Atomic {
                access: self.access(address, *ty, *order)?,
                op: *op,
                dst: self.register(*dst),
                args: [self.value(args[0])?, self.value(args[1])?],
            },
            Op::AsyncCopy {
                to,
                from,
                bytes,
                read,
            } => Action::AsyncCopy {
                to: self.access(to, Type::B32, Order::Weak)?,
                from: self.access(from, Type::B8, Order::Weak)?,
                bytes: *bytes,
                read: self.value(*read)?,
            },
            Op::Barrier { op, id, threads } => Action::Barrier(self.barrier(*op, *id, *threads)?),
            Op::Warp {
                op,
                dst,
                predicate,
                args,
                members,
            } => Action::Warp(self.exchange(*op, (*dst, *predicate), args, *members)?),
            Op::Call {
                callee,
                args,
                returns,
            } => Action::Call(Box::new(Call {
                callee: self.callee(*callee)?,
                args: self.arguments(args)?,
                returns: self.arguments(returns)?,
            })),
            Op::BranchIndexed { index, targets } => {
                Action::BranchIndexed(self.value(*index)?, targets.clone())
            }
            Op::Branch(target) => Action::Branch(*target),
            Op::ActiveMask(dst) => Action::ActiveMask(self.register(*dst)),
            Op::Fence => Action::Fence,
            Op::ClusterArrive => Action::ClusterArrive,
            Op::ClusterWait => Action::ClusterWait,
            Op::Return if !self.is_kernel() => Action::Return,
            Op::Return | Op::Exit => Action::Exit,
            Op::Trap => Action::Trap,
            Op::Sleep => Action::Sleep,
            Op::AsyncWait | Op::GridDependency | Op::Hint => Action::Nothing,
            Op::Unsupported(unsupported) => return Err(unsupported.reason.clone()),
        })
    }

    fn compute(
        &mut self,
        function: Box<dyn Compute>,
        rule: Rule,
        dst: Reg,
        args: &[Value],
    ) -> Lowered<Action> {
        let args = self.values(args)?;
        Ok(Action::Compute(Computation {
            function,
            rule,
            dst: self.register(dst),
            args: [0, 1, 2].map(|i| *args.get(i).unwrap_or(&args[0])),
            fourth: args.get(3).copied(),
        }))
    }

    fn address_op(&mut self, op: AddressOp, dst: Reg, args: &[Value]) -> Lowered<Action> {
        let own_rank = Value::Special(Special::ClusterCtaRank);
        let args = [args[0], *args.get(1).unwrap_or(&own_rank)];
        // A device function's `.param` variables are in local memory.
        let op = match (op, self.is_kernel()) {
            (AddressOp::ToGeneric(Space::Param), false) => AddressOp::ToGeneric(Space::Local),
            _ => op,
        };
        let (function, rule) = super::translation(op);
        self.compute(function, rule, dst, &args)
    }

    fn exchange(
        &mut self,
        op: WarpOp,
        (dst, predicate): (Reg, Option<Reg>),
        args: &[Value; 3],
        members: Value,
    ) -> Lowered<Exchange> {
        let [a, b, c] = args.map(|arg| self.value(arg));
        let args = [a?, b?, c?];
        let row = |slot| self.linker.constant_in(slot).map(Row::splat);
        let sources = match (op, row(args[1]), row(args[2])) {
            (WarpOp::Shuffle(kind), Some(b), Some(c)) => Some(Box::new(Sources::of(kind, &b, &c))),
            _ => None,
        };
        let predicate = predicate.filter(|register| self.usages[register.0 as usize].is_read);
        Ok(Exchange {
            op,
            dst: self.register(dst),
            predicate: predicate.map(|register| self.register(register)),
            args,
            members: self.value(members)?,
            sources,
        })
    }

    fn barrier(&mut self, op: BarrierOp, id: Value, threads: Option<Value>) -> Lowered<Barrier> {
        let reduce = match op {
            BarrierOp::Reduce(vote, dst, predicate) => {
                Some((vote, self.register(dst), self.value(predicate)?))
            }
            BarrierOp::Sync | BarrierOp::Arrive => None,
        };
        let threads = threads.map(|count| self.value(count)).transpose()?;
        Ok(Barrier {
            id: self.value(id)?,
            threads,
            waits: op != BarrierOp::Arrive,
            reduce,
        })
    }
}
