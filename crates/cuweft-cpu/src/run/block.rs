//! A block's registers, and which of its threads stand where.
//!
//! Threads at the same instruction of the same call form a group. The group that is deepest in calls
//! and earliest in the code runs next, so that groups which split at a branch meet again after it.

use std::rc::Rc;

use super::barrier::Barriers;
use super::geometry::BlockId;
use super::grid::{Grid, differs_between_blocks};
use super::registers::Registers;
use super::warp::Waiter;
use super::worker::reserve;
use crate::Cause;
use crate::memory::Bytes;
use crate::pattern::Pattern;
use crate::program::{Action, Program, Slot};
use crate::threads::{Mask, Span};

/// Where a call keeps its registers and its local memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Frame {
    pub(super) function: usize,
    pub(super) depth: u32,
    /// The registers of its callers.
    pub(super) first_register: usize,
    /// The local memory of its callers.
    pub(super) stack_offset: usize,
}

/// An instruction within a call.
#[derive(Clone, Default)]
pub(super) struct Position {
    pub(super) pc: usize,
    pub(super) frame: Frame,
    /// The call instruction to return to.
    pub(super) caller: Option<Rc<Position>>,
}

impl Position {
    /// Lower runs first, and equal is the same place.
    #[inline]
    fn priority(&self) -> (u32, usize, usize) {
        let call = self
            .caller
            .as_ref()
            .map_or(0, |caller| Rc::as_ptr(caller).addr());
        (!self.frame.depth, call, self.pc)
    }
}

pub(super) struct Group {
    pub(super) at: Position,
    pub(super) threads: Mask,
}

#[derive(Default)]
pub(super) struct Block {
    pub(super) id: BlockId,
    pub(super) registers: Registers,
    /// The uniforms that change from block to block.
    own_uniforms: Vec<u32>,
    pub(super) local: Bytes,
    /// The groups that are not running, the next to run last.
    groups: Vec<Group>,
    /// The threads that have not exited.
    pub(super) live: Mask,
    /// The threads that cannot run now, for any of the reasons below.
    pub(super) blocked: Mask,
    pub(super) barriers: Barriers,
    pub(super) waiters: Vec<Waiter>,
    /// The threads that have polled for long enough that others should have a turn.
    pub(super) polling: Mask,
    pub(super) at_cluster_barrier: Mask,
    pub(super) cluster_arrived: Mask,
    /// The threads that arrived at a cluster barrier which has since completed.
    pub(super) cluster_passed: Mask,
    pub(super) steps: u64,
}

fn set_uniform(registers: &mut Registers, index: u32, value: u64) {
    let cell = registers.cell(Slot::Uniform(index), 0);
    registers.set_pattern(cell, Pattern::level(value), Span::ALL);
}

impl Block {
    pub(super) fn footprint(&self) -> usize {
        size_of_val(&self.registers.file[..]) + self.local.len()
    }

    /// Does what holds for every block of the launch.
    pub(super) fn prepare(&mut self, grid: &Grid<'_>) -> Result<(), Cause> {
        let program = grid.program;
        self.registers.prepare(program, grid.warps)?;
        reserve(
            &mut self.local,
            program.stack_bytes * grid.threads,
            "local memory",
        )?;
        self.own_uniforms.clear();
        for (index, &uniform) in (0..).zip(&program.uniforms) {
            if differs_between_blocks(uniform) {
                self.own_uniforms.push(index);
            } else {
                set_uniform(&mut self.registers, index, grid.uniform(uniform, self.id));
            }
        }
        for (index, &special) in (0..).zip(&program.thread_specials) {
            let cell = self.registers.cell(Slot::Thread(index), 0);
            if let Some(pattern) = grid.thread_pattern(special) {
                self.registers
                    .set_pattern(cell, pattern, Span::new(0, grid.threads as u32));
                continue;
            }
            let rows = self.registers.edit(cell);
            for warp in 0..grid.warps {
                self.registers.file[rows.of(warp)] = grid.thread_row(special, warp);
            }
        }
        // Only a fault leaves anything here.
        if !self.live.is_empty() {
            (self.blocked, self.polling, self.at_cluster_barrier) = Default::default();
            self.groups.clear();
            self.waiters.clear();
        }
        Ok(())
    }

    pub(super) fn start(&mut self, grid: &Grid<'_>, id: BlockId) {
        self.registers.forget();
        for &index in &self.own_uniforms {
            let value = grid.uniform(grid.program.uniforms[index as usize], id);
            set_uniform(&mut self.registers, index, value);
        }
        (self.id, self.live, self.steps) = (id, grid.everyone, 0);
        if !self.cluster_arrived.is_empty() || !self.cluster_passed.is_empty() {
            (self.cluster_arrived, self.cluster_passed) = Default::default();
        }
        self.barriers.clear();
        self.groups.push(Group {
            at: Position::default(),
            threads: self.live,
        });
    }

    /// Leaves `threads` at `at`, with any that are already there.
    #[inline(always)]
    pub(super) fn park(&mut self, at: Position, threads: Mask) {
        let priority = at.priority();
        match self
            .groups
            .binary_search_by(|group| priority.cmp(&group.at.priority()))
        {
            Ok(index) => self.groups[index].threads = self.groups[index].threads | threads,
            Err(index) => self.groups.insert(index, Group { at, threads }),
        }
    }

    /// Takes the threads that should run next.
    #[inline(always)]
    pub(super) fn next_group(&mut self) -> Option<Group> {
        if self.blocked.is_empty() {
            return self.groups.pop();
        }
        let index = self
            .groups
            .iter()
            .rposition(|group| !(group.threads - self.blocked).is_empty())?;
        let group = &mut self.groups[index];
        let staying = group.threads & self.blocked;
        if staying.is_empty() {
            return Some(self.groups.remove(index));
        }
        let threads = std::mem::replace(&mut group.threads, staying) - staying;
        Some(Group {
            at: group.at.clone(),
            threads,
        })
    }

    /// The first instruction after `at` where other threads of the same call stand.
    #[inline(always)]
    pub(super) fn next_meeting(&self, at: &Position) -> usize {
        let (depth, call, pc) = at.priority();
        let next = self
            .groups
            .iter()
            .rev()
            .map(|group| group.at.priority())
            .find(|&p| p > (depth, call, pc));
        next.filter(|next| (next.0, next.1) == (depth, call))
            .map_or(usize::MAX, |next| next.2)
    }

    /// Lets the polling threads run again, and says whether there were any.
    pub(super) fn wake_pollers(&mut self) -> bool {
        let is_polling = !self.polling.is_empty();
        if is_polling {
            self.blocked = self.blocked - std::mem::take(&mut self.polling);
        }
        is_polling
    }

    pub(super) fn has_reached_cluster_barrier(&self) -> bool {
        (self.live - self.cluster_arrived).is_empty()
    }

    pub(super) fn pass_cluster_barrier(&mut self) {
        self.cluster_passed = std::mem::take(&mut self.cluster_arrived);
        self.blocked = self.blocked - std::mem::take(&mut self.at_cluster_barrier);
    }

    /// A waiting thread, its instruction, and what that is, in a block where none can run.
    pub(super) fn obstacle(&self, program: &Program) -> (usize, usize, &'static str) {
        let elsewhere = |group: &&Group| !(group.threads - self.at_cluster_barrier).is_empty();
        let Some(group) = self.groups.iter().rev().find(elsewhere) else {
            let pc = self.groups.last().map_or(0, |group| group.at.pc);
            return (
                self.at_cluster_barrier.first_thread(),
                pc,
                "a cluster barrier",
            );
        };
        let pc = group.at.pc.saturating_sub(1);
        let what = match program.instructions[pc].action {
            Action::Warp(_) => "a warp's synchronization",
            _ => "a barrier",
        };
        (
            (group.threads - self.at_cluster_barrier).first_thread(),
            pc,
            what,
        )
    }
}
