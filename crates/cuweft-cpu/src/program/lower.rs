//! Lowers one function's steps to instructions over slots.
//!
//! A register that is set once, to something that never changes during a block (a parameter, a
//! constant, `%tid`), is replaced by that thing's slot and its step is dropped.

use cuweft_ptx::code::{
    Address, AddressOp, BarrierOp, Code, Op, Order, Reg, Special, Step, Symbol, SymbolId, Value,
    WarpOp,
};
use cuweft_ptx::semantics::Operation;
use cuweft_ptx::syntax::{self, FunctionKind};
use cuweft_ptx::{Parameter, Space, Type, Unsupported, Variable};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::link::{Linker, refuse};
use super::{
    Access, Action, Argument, Barrier, Call, Callee, Computation, Exchange, FRAME_ALIGNMENT,
    Function, Instruction, MAX_REGISTERS, MAX_STACK_BYTES, ORIGIN, Slot, Uniform, slots, window,
};
use crate::compute::{AcrossLanes, Compute};
use crate::lanes::Row;
use crate::pattern::Rule;
use crate::shuffle::Sources;

type Lowered<T> = Result<T, String>;

/// Where a symbol lives.
#[derive(Clone, Copy)]
enum Home {
    Fixed(Space, u64),
    Frame { offset: usize, bytes: usize },
}

struct Lowering<'l, 'a> {
    linker: &'l mut Linker<'a>,
    source: &'a syntax::Function,
    code: &'l Code,
    parameters: Vec<Parameter>,
    homes: Vec<Option<Home>>,
    aliases: Vec<Option<Slot>>,
    is_read: Vec<bool>,
    slots: Vec<u32>,
    frame_slots: FxHashMap<u64, Slot>,
    function: Function,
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
    code.steps
        .iter()
        .flat_map(|step| step.op.targets())
        .for_each(|&step| is_target[step] = true);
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
        aliases: vec![None; code.registers.len()],
        is_read: slots::are_read(code),
        slots: Vec::new(),
        frame_slots: FxHashMap::default(),
    };
    lowering.find_aliases();
    let (slots, count) = slots::assign(code, &is_target, |r| {
        lowering.aliases[r.0 as usize].is_some()
    });
    (lowering.slots, lowering.function.registers) = (slots, count as usize);
    lowering.body(&is_target)?;
    lowering.finish().map_err(|reason| refuse(source, reason))
}

impl Lowering<'_, '_> {
    fn is_kernel(&self) -> bool {
        self.source.kind == FunctionKind::Entry
    }

    fn find_aliases(&mut self) {
        let code = self.code;
        let mut writes = vec![0u32; code.registers.len()];
        let formals = code
            .params
            .iter()
            .chain(&code.returns)
            .filter_map(|value| value.register());
        for register in code
            .steps
            .iter()
            .flat_map(|step| step.op.outputs())
            .chain(formals)
        {
            writes[register.0 as usize] += 1;
        }
        for step in code.steps.iter().filter(|step| step.guard.is_none()) {
            if let [register] = step.op.outputs()[..]
                && writes[register.0 as usize] == 1
            {
                self.aliases[register.0 as usize] = self.unchanging(&step.op);
            }
        }
    }

    /// The slot that already holds what `op` computes.
    fn unchanging(&mut self, op: &Op) -> Option<Slot> {
        let copied = match op {
            Op::Compute {
                operation: Operation::Move(_),
                args,
                ..
            } => args[0],
            Op::Address {
                op: AddressOp::ToGeneric(space) | AddressOp::FromGeneric(space),
                args,
                ..
            } if window(*space) == 0 => args[0],
            Op::Load { address, ty, .. } => return self.parameter(address, *ty),
            _ => return None,
        };
        match copied {
            Value::Reg(register) => self.aliases[register.0 as usize],
            Value::Special(Special::Clock { .. }) => None,
            Value::Symbol(symbol, _) if !matches!(self.home(symbol), Ok(Home::Fixed(..))) => None,
            Value::Constant(_) | Value::Special(_) | Value::Symbol(..) => self.value(copied).ok(),
        }
    }

    /// The slot for a load from a known, valid place among the kernel's parameters.
    fn parameter(&mut self, address: &Address, ty: Type) -> Option<Slot> {
        let Value::Symbol(symbol, first) = address.base else {
            return None;
        };
        let Ok(Home::Fixed(Space::Param, start)) = self.home(symbol) else {
            return None;
        };
        let offset =
            (start - ORIGIN).checked_add_signed(first.checked_add(address.offset)?)? as usize;
        let (size, last) = (ty.bytes() as usize, self.parameters.last()?);
        let is_valid =
            offset.is_multiple_of(size) && offset.checked_add(size)? <= last.offset + last.size;
        is_valid.then(|| self.linker.uniform(Uniform::Parameter { offset, ty }))
    }

    fn body(&mut self, is_target: &[bool]) -> Result<(), Unsupported> {
        let mut positions = Vec::with_capacity(is_target.len());
        let (mut weight, mut previous) = (0, None);
        for (step, &is_target) in self.code.steps.iter().zip(is_target) {
            if is_target && weight > 0 {
                self.push(step, Action::Nothing, None, std::mem::take(&mut weight));
            }
            positions.push(self.linker.instructions.len());
            weight += u32::from(previous.replace(step.instruction) != Some(step.instruction));
            if step
                .op
                .outputs()
                .iter()
                .any(|r| self.aliases[r.0 as usize].is_some())
            {
                continue;
            }
            let at_line = |reason| Unsupported {
                line: step.line,
                ..refuse(self.source, reason)
            };
            let action = self.action(&step.op).map_err(at_line)?;
            let guard = step
                .guard
                .map(|guard| (self.register(guard.register), guard.negated));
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
        let predicate = predicate.filter(|register| self.is_read[register.0 as usize]);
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

    fn callee(&mut self, callee: Value) -> Lowered<Callee> {
        if let Value::Symbol(symbol, 0) = callee
            && let Symbol::Module(name) = &self.code.symbols[symbol.0 as usize]
        {
            return self.linker.callee(name);
        }
        self.linker.reach_all_functions();
        self.value(callee).map(Callee::Indirect)
    }

    fn arguments(&mut self, values: &[Value]) -> Lowered<Vec<Argument>> {
        let argument = |&value: &Value| match value {
            Value::Symbol(symbol, _) => match self.home(symbol)? {
                Home::Frame { offset, bytes } => Ok(Argument::Frame { offset, bytes }),
                Home::Fixed(..) => {
                    Err("an argument must be a register or a `.param` variable".into())
                }
            },
            _ => self.value(value).map(Argument::Register),
        };
        values.iter().map(argument).collect()
    }

    fn access(&mut self, address: &Address, ty: Type, order: Order) -> Lowered<Access> {
        let space = match (address.base, address.space) {
            (Value::Symbol(symbol, _), _) => Some(match self.home(symbol)? {
                Home::Fixed(space, _) => space,
                Home::Frame { .. } => Space::Local,
            }),
            (_, Some(Space::Param)) if !self.is_kernel() => Some(Space::Local),
            (_, space) => space,
        };
        Ok(Access {
            space,
            base: self.value(address.base)?,
            offset: address.offset as u64,
            ty,
            order,
        })
    }

    fn register(&self, register: Reg) -> Slot {
        self.aliases[register.0 as usize].unwrap_or(Slot::Register(self.slots[register.0 as usize]))
    }

    fn value(&mut self, value: Value) -> Lowered<Slot> {
        Ok(match value {
            Value::Reg(register) => self.register(register),
            Value::Constant(bits) => self.linker.constant(bits),
            Value::Special(Special::Clock { .. }) => {
                return Err("only `mov` can read a clock".into());
            }
            Value::Special(special) => self.linker.special(special),
            Value::Symbol(symbol, delta) => match self.home(symbol)? {
                Home::Fixed(_, address) => self.linker.constant(address.wrapping_add_signed(delta)),
                Home::Frame { offset, .. } => {
                    self.frame_address((offset as u64).wrapping_add_signed(delta))
                }
            },
        })
    }

    fn values(&mut self, values: &[Value]) -> Lowered<SmallVec<[Slot; 4]>> {
        values.iter().map(|&value| self.value(value)).collect()
    }

    fn frame_address(&mut self, offset: u64) -> Slot {
        if self.is_kernel() {
            return self.linker.constant(ORIGIN.wrapping_add(offset));
        }
        *self.frame_slots.entry(offset).or_insert_with(|| {
            let slot = Slot::Register(self.function.registers as u32);
            self.function.registers += 1;
            self.function.frame_addresses.push((slot, offset));
            slot
        })
    }

    fn home(&mut self, symbol: SymbolId) -> Lowered<Home> {
        let index = symbol.0 as usize;
        if let Some(home) = self.homes[index] {
            return Ok(home);
        }
        let home = match &self.code.symbols[index] {
            Symbol::Param(i) if self.is_kernel() => {
                Home::Fixed(Space::Param, ORIGIN + self.parameters[*i].offset as u64)
            }
            Symbol::Param(i) => self.place(&self.source.params[*i])?,
            Symbol::Declared(variable) => self.place(variable)?,
            Symbol::Module(name) => {
                let (space, address) = self.linker.module_symbol(name)?;
                Home::Fixed(space, address)
            }
        };
        Ok(*self.homes[index].insert(home))
    }

    fn place(&mut self, variable: &Variable) -> Lowered<Home> {
        match variable.space {
            Space::Shared => Ok(Home::Fixed(
                Space::Shared,
                self.linker.place_shared(variable)?,
            )),
            Space::Local | Space::Param => {
                let offset = self
                    .function
                    .frame_bytes
                    .next_multiple_of(variable.alignment() as usize);
                if offset as u64 + variable.size() > MAX_STACK_BYTES as u64 {
                    return Err(format!("local memory exceeds {MAX_STACK_BYTES} bytes"));
                }
                let bytes = variable.size() as usize;
                self.function.frame_bytes = offset + bytes;
                Ok(Home::Frame { offset, bytes })
            }
            space => Err(format!(
                "a `.{space}` variable must be declared outside the function"
            )),
        }
    }
}
