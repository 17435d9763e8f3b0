//! Gives the registers, variables and addresses that a function names their slots and places.

use cuweft_ptx::code::{Address, Order, Reg, Special, Symbol, SymbolId, Value};
use cuweft_ptx::{Space, Type, Variable};
use smallvec::SmallVec;

use super::lower::{Lowered, Lowering};
use super::{Access, Argument, Callee, MAX_STACK_BYTES, ORIGIN, Slot};

/// Where a symbol lives.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Fixed(Space, u64),
    Frame { offset: usize, bytes: usize },
}

impl Lowering<'_, '_> {
    pub(super) fn callee(&mut self, callee: Value) -> Lowered<Callee> {
        if let Value::Symbol(symbol, 0) = callee
            && let Symbol::Module(name) = &self.code.symbols[symbol.0 as usize]
        {
            return self.linker.callee(name);
        }
        self.linker.reach_all_functions();
        self.value(callee).map(Callee::Indirect)
    }

    pub(super) fn arguments(&mut self, values: &[Value]) -> Lowered<Vec<Argument>> {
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

    pub(super) fn access(&mut self, address: &Address, ty: Type, order: Order) -> Lowered<Access> {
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

    /// The slot that a step writes.
    pub(super) fn register(&self, register: Reg) -> Slot {
        Slot::Register(self.slots[register.0 as usize])
    }

    /// The slot that a step reads.
    pub(super) fn input(&self, register: Reg) -> Slot {
        let alias = self.usages[register.0 as usize].alias;
        alias.unwrap_or(self.register(register))
    }

    pub(super) fn value(&mut self, value: Value) -> Lowered<Slot> {
        Ok(match value {
            Value::Reg(register) => self.input(register),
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

    pub(super) fn values(&mut self, values: &[Value]) -> Lowered<SmallVec<[Slot; 4]>> {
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

    pub(super) fn home(&mut self, symbol: SymbolId) -> Lowered<Home> {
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
