//! Registers that only stand for something which never changes during a block: a parameter, a
//! constant, `%tid`. Their readers take that thing's slot, and the step that sets them is dropped.
//!
//! That is safe for a register that is set once, and for a *local* one, which is always set anew
//! between a branch target and a read. Merged kernels reuse their registers, so most of theirs are
//! of the second kind.

use cuweft_ptx::code::{Address, AddressOp, Code, Op, Reg, Special, Step, Value};
use cuweft_ptx::semantics::{IntOp, Operation};
use cuweft_ptx::{Space, Type};
use smallvec::SmallVec;

use super::lower::Lowering;
use super::operands::Home;
use super::{ORIGIN, Slot, Uniform, slots, window};

/// What is known of a register.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    writes: u32,
    pub(super) is_read: bool,
    /// Whether it is not local.
    is_carried: bool,
    /// What it stands for: everywhere if it is set once, and otherwise at the step being lowered.
    pub(super) alias: Option<Slot>,
}

pub(super) fn usages(code: &Code, is_target: &[bool]) -> Vec<Usage> {
    let mut usages = vec![Usage::default(); code.registers.len()];
    for formal in slots::formals(code) {
        usages[formal.0 as usize] = Usage {
            writes: 1,
            is_read: true,
            is_carried: true,
            alias: None,
        };
    }
    let (mut entry, mut set_at) = (0, vec![None; usages.len()]);
    for (at, step) in code.steps.iter().enumerate() {
        if is_target[at] {
            entry = at;
        }
        for Reg(index) in slots::reads(step) {
            let usage = &mut usages[index as usize];
            usage.is_read = true;
            usage.is_carried |= set_at[index as usize] < Some(entry);
        }
        for Reg(index) in step.op.outputs() {
            let usage = &mut usages[index as usize];
            usage.writes += 1;
            usage.is_carried |= step.guard.is_some() || matches!(step.op, Op::Call { .. });
            set_at[index as usize] = Some(at);
        }
    }
    usages
}

/// The register that a step sets in every thread, if it sets just one.
fn only_output(step: &Step) -> Option<usize> {
    match (&step.op.outputs()[..], step.guard) {
        ([Reg(index)], None) => Some(*index as usize),
        _ => None,
    }
}

impl Lowering<'_, '_> {
    /// Finds the aliases that hold everywhere.
    pub(super) fn alias_those_set_once(&mut self) {
        for step in &self.code.steps {
            if let Some(index) = only_output(step).filter(|&index| self.usages[index].writes == 1) {
                self.usages[index].alias = self.unchanging(&step.op);
            }
        }
    }

    /// Whether an alias does the work of a step. Steps must come in order.
    pub(super) fn replace_with_alias(&mut self, step: &Step) -> bool {
        let Some(index) = only_output(step) else {
            return false;
        };
        let usage = self.usages[index];
        if usage.writes == 1 && usage.alias.is_some() {
            return true;
        }
        let alias = (!usage.is_carried).then(|| self.unchanging(&step.op));
        alias
            .flatten()
            .inspect(|&slot| self.usages[index].alias = Some(slot))
            .is_some()
    }

    /// After a step that was not replaced, its outputs hold values of their own.
    pub(super) fn end_aliases(&mut self, step: &Step) {
        for Reg(index) in step.op.outputs() {
            self.usages[index as usize].alias = None;
        }
    }

    /// The slot that already holds what `op` computes.
    fn unchanging(&mut self, op: &Op) -> Option<Slot> {
        match op {
            Op::Compute {
                operation: Operation::Move(_),
                args,
                ..
            } => self.fixed(args[0]),
            Op::Compute {
                operation, args, ..
            } => {
                let constants: SmallVec<[_; 4]> =
                    args.iter().map(|&arg| self.constant(arg)).collect();
                match (operation, &constants[..]) {
                    (Operation::Int(IntOp::Add | IntOp::Sub, _), [None, Some(0)]) => {
                        self.fixed(args[0])
                    }
                    (Operation::Int(IntOp::Mad, _), [Some(0), _, _] | [_, Some(0), _]) => {
                        self.fixed(args[2])
                    }
                    _ => {
                        let args: Vec<_> = constants.into_iter().collect::<Option<_>>()?;
                        Some(self.linker.constant(operation.evaluate(&args)))
                    }
                }
            }
            Op::Address {
                op: AddressOp::ToGeneric(space) | AddressOp::FromGeneric(space),
                args,
                ..
            } if window(*space) == 0 => self.fixed(args[0]),
            Op::Load { address, ty, .. } => self.parameter(address, *ty),
            _ => None,
        }
    }

    fn constant(&self, value: Value) -> Option<u64> {
        match value {
            Value::Constant(bits) => Some(bits),
            Value::Reg(Reg(index)) => self.linker.constant_in(self.usages[index as usize].alias?),
            Value::Special(_) | Value::Symbol(..) => None,
        }
    }

    fn fixed(&mut self, value: Value) -> Option<Slot> {
        match value {
            Value::Reg(register) => self.usages[register.0 as usize].alias,
            Value::Special(Special::Clock { .. }) => None,
            Value::Symbol(symbol, _) if !matches!(self.home(symbol), Ok(Home::Fixed(..))) => None,
            Value::Constant(_) | Value::Special(_) | Value::Symbol(..) => self.value(value).ok(),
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
}
