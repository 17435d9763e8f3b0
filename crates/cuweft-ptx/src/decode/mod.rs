//! Turns a function's generic instructions into typed [`Code`].
//!
//! Each instruction family picks the modifiers that it knows, in any order. One left over makes
//! the instruction unsupported, so that nothing runs with part of its meaning ignored.

mod arithmetic;
mod control;
mod convert;
mod memory;
mod modifiers;
mod names;
mod operands;
mod video;

use crate::code::{Code, Guard, Op, Reg, Step, Symbol, Unsupported, Value};
use crate::semantics::Operation;
use crate::syntax::{Function, Instruction, Operand, Statement, Variable};
use crate::types::Type;
use modifiers::Modifiers;
use names::Names;

/// The error is the reason why an instruction is unsupported.
type Decoded<T = ()> = Result<T, String>;

/// Decodes a function. An instruction that is unknown or malformed becomes [`Op::Unsupported`].
pub fn decode(function: &Function) -> Code {
    let mut decoder = Decoder::default();
    decoder.names.enter();
    for (index, param) in function.params.iter().enumerate() {
        let value = decoder.formal(param, Symbol::Param(index));
        decoder.code.params.push(value);
    }
    for result in &function.returns {
        let value = decoder.formal(result, Symbol::Declared(Box::new(result.clone())));
        decoder.code.returns.push(value);
    }
    decoder.scope(function.body.as_deref().unwrap_or_default());
    decoder.finish(function)
}

#[derive(Default)]
struct Decoder<'a> {
    code: Code,
    names: Names<'a>,
    /// The step at which each label stands. Until `finish`, branches hold indices into this.
    labels: Vec<usize>,
    /// The steps of the current instruction.
    pending: Vec<Op>,
    instructions: u32,
    carry: Option<Reg>,
}

impl<'a> Decoder<'a> {
    fn formal(&mut self, variable: &'a Variable, symbol: Symbol) -> Value {
        self.declare(variable, symbol);
        self.named(&variable.name).unwrap_or(Value::Constant(0))
    }

    fn scope(&mut self, body: &'a [Statement]) {
        self.names.enter();
        let mut next_label = self.labels.len();
        for (i, statement) in body.iter().enumerate() {
            if let Statement::Label(name) = statement {
                self.declare_label(name, body.get(i + 1));
            }
        }
        for statement in body {
            match statement {
                Statement::Instruction(instruction) => self.instruction(instruction),
                Statement::Label(_) => {
                    self.labels[next_label] = self.code.steps.len();
                    next_label += 1;
                }
                Statement::Variable(variable) => {
                    self.declare(variable, Symbol::Declared(Box::new(variable.clone())));
                }
                Statement::Scope(inner) => self.scope(inner),
                Statement::Loc(_) | Statement::BranchTargets(_) | Statement::Directive(_) => {}
            }
        }
        self.names.leave();
    }

    fn instruction(&mut self, instruction: &Instruction) {
        let &Instruction { line, source, .. } = instruction;
        let step = |guard, op, index| Step {
            guard,
            op,
            instruction: index,
            line,
            source,
        };
        let mut guard = self.guarded(instruction).unwrap_or_else(|reason| {
            let unsupported = Unsupported {
                what: instruction.mnemonic(),
                line,
                reason,
            };
            self.pending = vec![Op::Unsupported(Box::new(unsupported))];
            None
        });
        let mut ops = std::mem::take(&mut self.pending);
        // An early step may overwrite the guard that the later ones need.
        if let (Some(guard), [early @ .., _]) = (&mut guard, ops.as_slice())
            && early
                .iter()
                .any(|op| op.outputs().contains(&guard.register))
        {
            let args = [Value::Reg(guard.register)].into_iter().collect();
            guard.register = self.temporary(Type::Pred);
            let copy = Op::Compute {
                operation: Operation::Move(Type::Pred),
                dst: guard.register,
                args,
            };
            self.code.steps.push(step(None, copy, self.instructions));
        }
        let steps = ops.drain(..).map(|op| step(guard, op, self.instructions));
        self.code.steps.extend(steps);
        self.pending = ops;
        self.instructions += 1;
    }

    fn guarded(&mut self, instruction: &Instruction) -> Decoded<Option<Guard>> {
        let mut modifiers = Modifiers::new(&instruction.modifiers);
        self.dispatch(&instruction.opcode, &mut modifiers, &instruction.operands)?;
        modifiers.finish()?;
        let Some(guard) = &instruction.guard else {
            return Ok(None);
        };
        Ok(Some(Guard {
            register: self.register(&guard.register)?,
            negated: guard.negated,
        }))
    }

    fn dispatch(&mut self, opcode: &str, m: &mut Modifiers<'_>, operands: &[Operand]) -> Decoded {
        match opcode {
            "mov" => self.mov(m, operands),
            "cvt" => self.cvt(m, operands),
            "setp" | "set" => self.comparison(opcode, m, operands),
            "selp" | "slct" => self.selection(opcode, m, operands),
            "ld" | "ldu" => self.load(opcode, m, operands),
            "st" => self.store(m, operands),
            "atom" | "red" => self.atomic(opcode, m, operands),
            "cp" => self.async_copy(m, operands),
            "mbarrier" => self.mbarrier(m, operands),
            "cvta" | "isspacep" | "mapa" | "getctarank" => self.address_op(opcode, m, operands),
            "bra" | "brx" => self.branch(opcode, m, operands),
            "call" => self.call(m, operands),
            "bar" | "barrier" => self.barrier(m, operands),
            "shfl" | "vote" | "match" | "redux" | "elect" => self.warp(opcode, m, operands),
            "activemask" => self.active_mask(m, operands),
            "createpolicy" => self.cache_policy(m, operands),
            "mma" | "wmma" | "wgmma" | "tcgen05" | "ldmatrix" | "stmatrix" | "movmatrix" => {
                Err("tensor core instructions are not supported".into())
            }
            "tex" | "tld4" | "txq" | "suld" | "sust" | "sured" | "suq" => {
                Err("textures and surfaces are not supported".into())
            }
            _ if let Some(op) = video::simd_op(opcode) => self.simd(op, m, operands),
            _ => match control::without_operands(opcode) {
                Some(op) => {
                    m.ignore_all();
                    self.emit(op)
                }
                None => self.arithmetic(opcode, m, operands),
            },
        }
    }

    fn emit(&mut self, op: Op) -> Decoded {
        self.pending.push(op);
        Ok(())
    }

    fn assign(&mut self, dst: Reg, operation: Operation, args: &[Value]) -> Decoded {
        self.emit(Op::Compute {
            operation,
            dst,
            args: args.into(),
        })
    }

    /// Computes into a new temporary.
    fn compute(&mut self, operation: Operation, args: &[Value]) -> Value {
        let dst = self.temporary(operation.result_type());
        self.pending.push(Op::Compute {
            operation,
            dst,
            args: args.into(),
        });
        Value::Reg(dst)
    }

    /// Leaves `value`, an instruction's last result, in the register that `operand` names.
    fn deliver(&mut self, operand: &Operand, ty: Type, value: Value) -> Decoded {
        let target = self.destination(operand)?;
        if let Some(Op::Compute { dst, .. }) = self.pending.last_mut()
            && Value::Reg(*dst) == value
            && self.code.registers[dst.0 as usize].name.is_empty()
        {
            *dst = target;
            return Ok(());
        }
        self.assign(target, Operation::Move(ty), &[value])
    }

    fn finish(mut self, function: &Function) -> Code {
        let line = self
            .code
            .steps
            .last()
            .map_or(function.line, |step| step.line);
        let instruction = self.instructions;
        self.code.steps.push(Step {
            guard: None,
            op: Op::Return,
            instruction,
            line,
            source: None,
        });
        for step in &mut self.code.steps {
            let targets = match &mut step.op {
                Op::Branch(target) => std::slice::from_mut(target),
                Op::BranchIndexed { targets, .. } => targets,
                _ => continue,
            };
            targets
                .iter_mut()
                .for_each(|target| *target = self.labels[*target]);
        }
        self.code
    }
}

/// The operands, if there are `N` of them.
fn exactly<const N: usize>(operands: &[Operand]) -> Decoded<&[Operand; N]> {
    operands.try_into().map_err(|_| wrong_count(N, operands))
}

fn wrong_count(expected: usize, operands: &[Operand]) -> String {
    format!("expected {expected} operands, found {}", operands.len())
}
