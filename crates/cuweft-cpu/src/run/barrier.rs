//! A block's barriers. As on a GPU they count warps, and a warp arrives when all its live threads have.

use cuweft_ptx::code::Vote;

use super::step::{Flow, Running};
use super::warp::tally;
use super::{Stepped, stumble};
use crate::Cause;
use crate::lanes::{LANES, Row, Rows, bits};
use crate::program::Barrier;
use crate::threads::{Active, Mask};

const BARRIERS: u64 = 16;

/// The barriers at which some thread has arrived.
#[derive(Default)]
pub(super) struct Barriers(Vec<Pending>);

#[derive(Default)]
struct Pending {
    id: u64,
    /// The warps that complete it, or `None` for all that live.
    needed: Option<u32>,
    /// Threads that have arrived but are not counted yet.
    arriving: Mask,
    counted: Mask,
    counted_warps: u32,
    waiting: Mask,
    /// The threads whose predicate is true.
    ayes: Mask,
    /// Who wants which summary where.
    reductions: Vec<(Vote, Rows, Mask)>,
}

impl Barriers {
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub(super) fn is_in_use(&self) -> bool {
        !self.0.is_empty()
    }

    fn get(&mut self, id: u64) -> &mut Pending {
        let index = self
            .0
            .iter()
            .position(|pending| pending.id == id)
            .unwrap_or_else(|| {
                self.0.push(Pending {
                    id,
                    ..Pending::default()
                });
                self.0.len() - 1
            });
        &mut self.0[index]
    }
}

impl Pending {
    /// Counts the warps that are wholly here, until that completes the barrier.
    fn completes(&mut self, live: Mask) -> bool {
        let whole = self.arriving.warp_set() & !(live - self.arriving).warp_set();
        for warp in bits(whole) {
            self.counted
                .set(warp, self.counted.lanes(warp) | self.arriving.lanes(warp));
            self.arriving.set(warp, 0);
            self.counted_warps += 1;
            if self
                .needed
                .is_some_and(|needed| self.counted_warps >= needed)
            {
                return true;
            }
        }
        self.needed.is_none() && self.counted_warps > 0 && (live - self.counted).is_empty()
    }

    /// Starts the next phase and returns the threads that took part in this one.
    fn release(&mut self, file: &mut [Row]) -> Mask {
        let done = std::mem::take(&mut self.counted);
        let (ayes, all) = ((self.ayes & done).count(), done.count());
        self.reductions.retain_mut(|(vote, rows, threads)| {
            let summary = Row::splat(tally(*vote, ayes, all));
            for (warp, lanes) in (*threads & done).warps() {
                file[rows.of(warp)].blend(&summary, lanes);
            }
            *threads = *threads - done;
            !threads.is_empty()
        });
        (self.ayes, self.counted_warps) = (self.ayes - done, 0);
        done
    }
}

impl Running<'_> {
    #[inline(always)]
    pub(super) fn barrier(&mut self, barrier: &Barrier, threads: &Active) -> Stepped<Flow> {
        if self.is_complete_at_once(barrier, threads) {
            self.synchronize(|clocks, block| clocks.sync_block(block));
            return Ok(Flow::Next);
        }
        self.arrive(barrier, threads).map(|()| Flow::Reschedule)
    }

    /// Whether all the threads that live are here together, and are all that it waits for.
    #[inline(always)]
    fn is_complete_at_once(&self, barrier: &Barrier, threads: &Active) -> bool {
        let agreed = |slot| {
            let pattern = self.pattern(slot, threads.span())?;
            (pattern.step == 0).then_some(pattern.start as u32)
        };
        let present = threads.warp_set().count_ones() * LANES as u32;
        barrier.reduce.is_none()
            && !self.block.barriers.is_in_use()
            && (self.block.live - **threads).is_empty()
            && agreed(barrier.id).is_some_and(|id| u64::from(id) < BARRIERS)
            && (barrier.threads).is_none_or(|count| agreed(count) == Some(present))
    }

    fn arrive(&mut self, barrier: &Barrier, threads: &Mask) -> Stepped {
        let mut rest = *threads;
        while !rest.is_empty() {
            let (team, id) = self.alike(&rest, barrier.id, u32::MAX.into());
            let count = barrier
                .threads
                .map(|count| self.value(count, team.first_thread()) as u32);
            if id >= BARRIERS || count.is_some_and(|count| !count.is_multiple_of(LANES as u32)) {
                let problem = "a barrier's number must be below 16 and its count a multiple of 32";
                return Err(stumble(team.first_thread(), Cause::Invalid(problem.into())));
            }
            let reduce = barrier.reduce.map(|(vote, dst, predicate)| {
                let ayes = self.passing(&team, (predicate, false));
                let dst = self.cell(dst);
                (vote, self.block.registers.edit(dst), ayes)
            });
            let pending = self.block.barriers.get(id);
            pending.needed = count
                .filter(|&count| count > 0)
                .map(|count| count / LANES as u32);
            pending.arriving = pending.arriving | *team;
            if let Some((vote, rows, ayes)) = reduce {
                pending.ayes = pending.ayes | ayes;
                pending.reductions.push((vote, rows, *team));
            }
            if barrier.waits {
                pending.waiting = pending.waiting | *team;
                self.block.blocked = self.block.blocked | *team;
            }
            rest = rest - *team;
        }
        self.settle_barriers();
        Ok(())
    }

    /// Releases every barrier that is complete.
    pub(super) fn settle_barriers(&mut self) {
        let (block, checker) = (&mut *self.block, &mut self.worker.checker);
        block.barriers.0.retain_mut(|pending| {
            while pending.completes(block.live) {
                let done = pending.release(&mut block.registers.file);
                match checker {
                    Some(checker) if (block.live - done).is_empty() => {
                        checker.clocks.sync_block(block.id)
                    }
                    Some(checker) => checker.clocks.sync_warps(block.id, done.warp_set()),
                    None => {}
                }
                let released = done & pending.waiting;
                pending.waiting = pending.waiting - released;
                block.blocked = block.blocked - released;
            }
            !(pending.arriving | pending.counted).is_empty()
        });
    }
}
