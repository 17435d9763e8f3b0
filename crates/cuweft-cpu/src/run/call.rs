//! Calls of device functions. A callee's registers and local memory follow its caller's.

use std::rc::Rc;

use super::block::{Frame, Position};
use super::step::{Flow, Running};
use super::{Stepped, stumble};
use crate::Cause;
use crate::lanes::LANES;
use crate::program::{Action, Argument, Call, Callee, MAX_REGISTERS, ORIGIN};
use crate::threads::Mask;

impl Running<'_> {
    pub(super) fn call(&mut self, call: &Call, threads: &Mask) -> Stepped<Flow> {
        self.check_steps(threads)?;
        match call.callee {
            Callee::Builtin(builtin) => {
                return self.builtin(builtin, call, threads).map(|()| Flow::Next);
            }
            Callee::Direct(function) => self.enter(function, call, threads)?,
            Callee::Indirect(pointer) => {
                let mut rest = *threads;
                while !rest.is_empty() {
                    let (team, address) = self.alike(&rest, pointer, u64::MAX);
                    let functions = &self.grid.program.functions[1..];
                    let index = functions
                        .iter()
                        .position(|f| f.address == address)
                        .ok_or_else(|| {
                            let problem = format!(
                                "call of address {address:#x}, which is no device function"
                            );
                            stumble(team.first_thread(), Cause::Invalid(problem))
                        })?;
                    self.enter(index + 1, call, &team)?;
                    rest = rest - *team;
                }
            }
        }
        Ok(Flow::Gone)
    }

    fn enter(&mut self, function: usize, call: &Call, threads: &Mask) -> Stepped {
        let (program, outer) = (self.grid.program, self.at.frame);
        let (caller, callee) = (
            &program.functions[outer.function],
            &program.functions[function],
        );
        let frame = Frame {
            function,
            depth: outer.depth + 1,
            first_register: outer.first_register + caller.registers,
            stack_offset: outer.stack_offset + caller.frame_bytes,
        };
        let registers = frame.first_register + callee.registers;
        if frame.stack_offset + callee.frame_bytes > program.stack_bytes
            || registers > MAX_REGISTERS
        {
            return Err(stumble(threads.first_thread(), Cause::StackOverflow));
        }
        self.block
            .registers
            .reserve(registers)
            .map_err(|error| stumble(threads.first_thread(), error))?;
        self.pass((&call.args, &outer), (&callee.params, &frame), threads);
        self.at.frame = frame;
        for &(slot, offset) in &callee.frame_addresses {
            self.set(slot, threads, |_| {
                offset.wrapping_add(ORIGIN + frame.stack_offset as u64)
            });
        }
        self.at.frame = outer;
        let caller = Some(Rc::new(self.at.clone()));
        self.block.park(
            Position {
                pc: callee.entry,
                frame,
                caller,
            },
            *threads,
        );
        Ok(())
    }

    pub(super) fn leave(&mut self, threads: &Mask) -> Flow {
        let program = self.grid.program;
        let caller = Position::clone(
            self.at
                .caller
                .as_ref()
                .expect("a device function has a caller"),
        );
        if let Action::Call(call) = &program.instructions[caller.pc].action {
            let frame = self.at.frame;
            let results = &program.functions[frame.function].returns;
            self.pass((results, &frame), (&call.returns, &caller.frame), threads);
        }
        self.block.park(
            Position {
                pc: caller.pc + 1,
                ..caller
            },
            *threads,
        );
        Flow::Gone
    }

    /// Copies arguments or results from one frame to another.
    fn pass(&mut self, from: (&[Argument], &Frame), to: (&[Argument], &Frame), threads: &Mask) {
        for (&source, &target) in from.0.iter().zip(to.0) {
            for thread in threads.threads() {
                for word in 0..source.bytes().min(target.bytes()).div_ceil(8) {
                    let bits = self.read_argument(source, from.1, thread, word);
                    self.write_argument(target, to.1, thread, word, bits);
                }
            }
        }
    }

    /// Where the eight bytes numbered `word` of a frame's argument lie, and how many there are.
    fn locate(
        &self,
        (offset, bytes): (usize, usize),
        frame: &Frame,
        thread: usize,
        word: usize,
    ) -> (usize, usize) {
        let start = thread * self.grid.program.stack_bytes + frame.stack_offset + offset;
        (start + 8 * word, (bytes - 8 * word).min(8))
    }

    pub(super) fn read_argument(
        &self,
        argument: Argument,
        frame: &Frame,
        thread: usize,
        word: usize,
    ) -> u64 {
        match argument {
            Argument::Register(slot) => {
                let registers = &self.block.registers;
                registers.value(registers.cell(slot, frame.first_register), thread as u32)
            }
            Argument::Frame { offset, bytes } => {
                let (position, len) = self.locate((offset, bytes), frame, thread, word);
                let mut data = [0; 8];
                self.block.local.read(position, &mut data[..len]);
                u64::from_le_bytes(data)
            }
        }
    }

    pub(super) fn write_argument(
        &mut self,
        argument: Argument,
        frame: &Frame,
        thread: usize,
        word: usize,
        bits: u64,
    ) {
        match argument {
            Argument::Register(slot) => {
                let registers = &mut self.block.registers;
                let rows = registers.edit(registers.cell(slot, frame.first_register));
                registers.file[rows.of(thread / LANES)][thread % LANES] = bits;
            }
            Argument::Frame { offset, bytes } => {
                let (position, len) = self.locate((offset, bytes), frame, thread, word);
                self.block.local.write(position, &bits.to_le_bytes()[..len]);
            }
        }
    }
}

impl Argument {
    fn bytes(self) -> usize {
        match self {
            Self::Register(_) => 8,
            Self::Frame { bytes, .. } => bytes,
        }
    }
}
