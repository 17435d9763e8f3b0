//! The interpreter's loop: runs one group of threads until it branches, waits or ends.

use std::sync::LazyLock;
use std::time::Instant;

use super::block::{Block, Group, Position};
use super::geometry::BlockId;
use super::grid::Grid;
use super::worker::Worker;
use super::{Stepped, stumble};
use crate::check::Clocks;
use crate::memory::Bytes;
use crate::program::{Action, Slot};
use crate::threads::{Active, Mask};
use crate::{Cause, Fault};

/// Passes of a loop that polls before other threads get a turn.
const POLLS_PER_TURN: u32 = 8;

/// A block while it runs.
pub(super) struct Running<'a> {
    pub(super) grid: &'a Grid<'a>,
    pub(super) worker: &'a mut Worker,
    pub(super) shared: &'a Bytes,
    pub(super) block: &'a mut Block,
    pub(super) at: Position,
    /// Whether something that another thread may change was read since the last backward branch.
    pub(super) has_polled: bool,
    polls: u32,
}

/// What becomes of the threads that ran an instruction.
pub(super) enum Flow {
    /// They go on to the next one.
    Next,
    /// They go on at this one.
    Jump(usize),
    /// Some of them, or of other groups, are now blocked or free.
    Reschedule,
    /// They have exited or been parked elsewhere.
    Gone,
}

/// Runs `block` until none of its threads can.
pub(super) fn run_block(
    grid: &Grid<'_>,
    worker: &mut Worker,
    shared: &Bytes,
    block: &mut Block,
) -> Result<(), Fault> {
    let at = Position::default();
    let mut running = Running {
        grid,
        worker,
        shared,
        block,
        at,
        has_polled: false,
        polls: 0,
    };
    run_groups(&mut running)
        .map_err(|stumble| grid.fault_at(running.block.id, running.at.pc, *stumble))
}

vectorized! {
    fn run_groups(running: &mut Running<'_>) -> Stepped {
        while let Some(Group { at, threads }) = running.block.next_group() {
            running.at = at;
            running.run_group(threads)?;
        }
        Ok(())
    }
}

impl Running<'_> {
    /// Tells the checker, if it is on, of a synchronization.
    #[inline(always)]
    pub(super) fn synchronize(&mut self, tell: impl FnOnce(&mut Clocks, BlockId)) {
        if let Some(checker) = &mut self.worker.checker {
            tell(&mut checker.clocks, self.block.id);
        }
    }

    #[inline(always)]
    pub(super) fn park(&mut self, pc: usize, threads: Mask) {
        if !threads.is_empty() {
            self.block.park(
                Position {
                    pc,
                    ..self.at.clone()
                },
                threads,
            );
        }
    }

    /// Runs `threads` until they part ways, wait, end, or come to where other threads stand.
    #[inline(always)]
    fn run_group(&mut self, threads: Mask) -> Stepped {
        let Some(threads) = &Active::new(threads) else {
            return Ok(());
        };
        let (instructions, steps) = (&self.grid.program.instructions, self.block.steps);
        let mut meeting = self.block.next_meeting(&self.at);
        let staying = loop {
            let instruction = &instructions[self.at.pc];
            self.block.steps += u64::from(instruction.weight);
            let some;
            let active = match instruction.guard {
                None => Some(threads),
                Some(guard) => match self.verdict(threads.span(), guard) {
                    Some(passes) => passes.then_some(threads),
                    None => {
                        some = Active::new(self.passing(threads, guard));
                        some.as_ref()
                    }
                },
            };
            let (flow, active) = match active {
                Some(active) => (self.execute(&instruction.action, active)?, active),
                None => (Flow::Next, threads),
            };
            self.at.pc += 1;
            match flow {
                Flow::Next if self.at.pc != meeting => {}
                Flow::Next | Flow::Reschedule => break **threads,
                Flow::Jump(target) if target < meeting && active.count() == threads.count() => {
                    if std::mem::replace(&mut self.at.pc, target) > target {
                        meeting = self.block.next_meeting(&self.at);
                    }
                }
                Flow::Jump(target) => {
                    self.park(target, **active);
                    break **threads - **active;
                }
                Flow::Gone => break **threads - **active,
            }
        };
        self.park(self.at.pc, staying);
        self.worker.executed += (self.block.steps - steps) * u64::from(threads.count());
        Ok(())
    }

    #[inline(always)]
    fn execute(&mut self, action: &Action, threads: &Active) -> Stepped<Flow> {
        match action {
            Action::Compute(computation) => self.compute(computation, threads),
            Action::Load(access, dst) => self.load(access, dst, threads)?,
            Action::Store(access, values) => self.store(access, values, threads)?,
            Action::Atomic {
                access,
                op,
                dst,
                args,
            } => self.atomic(access, *op, *dst, *args, threads)?,
            Action::AsyncCopy {
                to,
                from,
                bytes,
                read,
            } => self.async_copy(to, from, *bytes, *read, threads)?,
            Action::Fence => self.fence(),
            Action::Barrier(barrier) => return self.barrier(barrier, threads),
            Action::ClusterArrive => {
                self.block.cluster_arrived = self.block.cluster_arrived | **threads
            }
            Action::ClusterWait => return Ok(self.cluster_wait(threads)),
            Action::Warp(exchange) => return Ok(self.exchange(exchange, threads)),
            Action::ActiveMask(dst) => self.set(*dst, threads, u64::from),
            Action::Clock { dst, high } => self.clock(*dst, *high, threads),
            Action::Branch(target) => return self.branch(*target, threads),
            Action::BranchIndexed(index, targets) => {
                return self.branch_indexed(*index, targets, **threads);
            }
            Action::Call(call) => return self.call(call, threads),
            Action::Return => return Ok(self.leave(threads)),
            Action::Exit => return Ok(self.exit(threads)),
            Action::Trap => return Err(stumble(threads.first_thread(), Cause::Trap)),
            Action::Sleep => self.has_polled = true,
            Action::Nothing => {}
        }
        Ok(Flow::Next)
    }

    #[inline(always)]
    fn branch(&mut self, target: usize, threads: &Mask) -> Stepped<Flow> {
        if target <= self.at.pc {
            self.check_steps(threads)?;
            self.polls += u32::from(std::mem::take(&mut self.has_polled));
            // Pausing is also how a block learns that another has ended the launch.
            if self.polls >= POLLS_PER_TURN || self.grid.fault.get().is_some() {
                self.polls = 0;
                self.block.polling = self.block.polling | *threads;
                self.block.blocked = self.block.blocked | *threads;
                self.park(target, *threads);
                return Ok(Flow::Gone);
            }
        }
        Ok(Flow::Jump(target))
    }

    #[inline(always)]
    pub(super) fn check_steps(&self, threads: &Mask) -> Stepped {
        match self.grid.launch.step_limit {
            Some(limit) if self.block.steps > limit => {
                Err(stumble(threads.first_thread(), Cause::StepLimit(limit)))
            }
            _ => Ok(()),
        }
    }

    fn branch_indexed(
        &mut self,
        index: Slot,
        targets: &[usize],
        mut threads: Mask,
    ) -> Stepped<Flow> {
        while !threads.is_empty() {
            let (alike, index) = self.alike(&threads, index, u32::MAX.into());
            let &target = targets.get(index as usize).ok_or_else(|| {
                let problem = format!(
                    "branch index {index} is beyond its {} targets",
                    targets.len()
                );
                stumble(alike.first_thread(), Cause::Invalid(problem))
            })?;
            if let Flow::Jump(target) = self.branch(target, &alike)? {
                self.park(target, *alike);
            }
            threads = threads - *alike;
        }
        Ok(Flow::Gone)
    }

    fn cluster_wait(&mut self, threads: &Mask) -> Flow {
        let (passed, waiting) = (
            *threads & self.block.cluster_passed,
            *threads - self.block.cluster_passed,
        );
        self.block.cluster_passed = self.block.cluster_passed - passed;
        self.block.at_cluster_barrier = self.block.at_cluster_barrier | waiting;
        self.block.blocked = self.block.blocked | waiting;
        self.park(self.at.pc, waiting);
        self.park(self.at.pc + 1, passed);
        Flow::Gone
    }

    /// Every clock counts nanoseconds.
    fn clock(&mut self, dst: Slot, high: bool, threads: &Mask) {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let now = START.elapsed().as_nanos() as u64 >> if high { 32 } else { 0 };
        self.set(dst, threads, |_| now);
        self.has_polled = true;
    }

    /// Exited threads no longer count at barriers and exchanges.
    #[inline(always)]
    fn exit(&mut self, threads: &Mask) -> Flow {
        self.block.live = self.block.live - *threads;
        if !self.block.blocked.is_empty() || self.block.barriers.is_in_use() {
            self.settle_barriers();
            threads.warps().for_each(|(warp, _)| self.settle_warp(warp));
        }
        Flow::Gone
    }
}
