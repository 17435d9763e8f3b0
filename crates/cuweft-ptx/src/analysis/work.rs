//! A rough count of what a thread does, for cost models.

use super::class::{self, Class};
use super::flat::Flat;
use super::flow::Flow;
use crate::Space;
use crate::syntax::{Instruction, Statement};

/// What one thread does in one launch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Machine instructions.
    pub instructions: f32,
    /// Clock cycles along its longest chain of dependent instructions, global loads aside.
    pub cycles: f32,
    /// Round trips to global memory along that chain.
    pub loads: f32,
}

impl Work {
    /// Adds `other`, done `times` times afterwards.
    pub fn add(&mut self, other: Work, times: f32) {
        self.instructions += other.instructions * times;
        self.cycles += other.cycles * times;
        self.loads += other.loads * times;
    }
}

/// The work of one pass through each block.
pub(super) fn per_block(flat: &Flat, flow: &Flow) -> Vec<Work> {
    // When each register is ready, with the block that the time refers to.
    let mut ready = vec![(usize::MAX, Work::default()); flat.registers.len()];
    let of_block = |(index, block): (usize, &super::flow::Block)| {
        let mut total = Work::default();
        for statement in &flat.lines[block.lines.clone()] {
            let Statement::Instruction(instruction) = statement else {
                continue;
            };
            let mut done = Work::default();
            flat.visit_read(instruction, |register| {
                if let (block, time) = ready[register]
                    && block == index
                {
                    done.cycles = done.cycles.max(time.cycles);
                    done.loads = done.loads.max(time.loads);
                }
            });
            done.add(cost(instruction), 1.0);
            flat.visit_written(instruction, |register| ready[register] = (index, done));
            total.instructions += done.instructions;
            total.cycles = total.cycles.max(done.cycles);
            total.loads = total.loads.max(done.loads);
        }
        total
    };
    flow.blocks.iter().enumerate().map(of_block).collect()
}

fn cost(instruction: &Instruction) -> Work {
    let space = class::space_of(instruction);
    let is_global = matches!(space, None | Some(Space::Global));
    let is_long = matches!(&*instruction.opcode, "div" | "rem" | "sqrt" | "rcp")
        && !instruction.has("approx");
    let (instructions, cycles, loads) = match class::classify(instruction) {
        Class::Load if space == Some(Space::Param) => (0.0, 0.0, 0.0),
        Class::Load if is_global => (1.0, 0.0, 1.0),
        Class::Atomic if is_global => (4.0, 0.0, 1.0),
        Class::Load | Class::Atomic | Class::Warp | Class::Barrier => (2.0, 28.0, 0.0),
        Class::Call => (50.0, 300.0, 0.0),
        Class::Pure if matches!(&*instruction.opcode, "mov" | "cvta") => (0.0, 0.0, 0.0),
        Class::Pure if is_long => (16.0, 90.0, 0.0),
        Class::Jump => (1.0, 12.0, 0.0),
        _ => (1.0, 5.0, 0.0),
    };
    Work {
        instructions,
        cycles,
        loads,
    }
}
