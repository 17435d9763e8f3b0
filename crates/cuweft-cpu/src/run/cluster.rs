//! The blocks of a cluster, which take turns on one host thread. A plain block is a cluster of one.

use super::block::Block;
use super::geometry::BlockId;
use super::grid::Grid;
use super::worker::{Worker, reserve};
use super::{Stumble, step};
use crate::memory::Bytes;
use crate::{Cause, Fault};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Finished,
    /// Some threads are in a loop that may wait for others.
    Polling,
}

#[derive(Default)]
pub(super) struct Cluster {
    blocks: Vec<Block>,
    /// The shared memory of all the blocks.
    shared: Bytes,
}

impl Cluster {
    pub(super) fn footprint(&self) -> usize {
        self.shared.len() + self.blocks.iter().map(Block::footprint).sum::<usize>()
    }

    /// Does what holds for every cluster of the launch.
    pub(super) fn prepare(&mut self, grid: &Grid<'_>) -> Result<(), Cause> {
        reserve(
            &mut self.shared,
            grid.shared_stride * grid.cluster_blocks,
            "shared memory",
        )?;
        self.blocks.resize_with(grid.cluster_blocks, Block::default);
        self.blocks
            .iter_mut()
            .try_for_each(|block| block.prepare(grid))
    }

    pub(super) fn start(&mut self, grid: &Grid<'_>, number: u64) {
        for (rank, block) in self.blocks.iter_mut().enumerate() {
            block.start(
                grid,
                BlockId {
                    cluster: number,
                    rank,
                },
            );
        }
    }

    pub(super) fn run(&mut self, grid: &Grid<'_>, worker: &mut Worker) -> Result<Progress, Fault> {
        let number = self.blocks[0].id.cluster;
        loop {
            let mut is_polling = false;
            for block in &mut self.blocks {
                step::run_block(grid, worker, &self.shared, block)?;
                is_polling |= block.wake_pollers();
            }
            let Some(unfinished) = self.blocks.iter().position(|block| !block.live.is_empty())
            else {
                if let Some(checker) = &mut worker.checker {
                    checker.finish_cluster(number);
                }
                return Ok(Progress::Finished);
            };
            let passed = self.blocks.iter().all(Block::has_reached_cluster_barrier);
            if passed {
                self.blocks.iter_mut().for_each(Block::pass_cluster_barrier);
                if let Some(checker) = &mut worker.checker {
                    checker.clocks.sync_cluster(number);
                }
            }
            if is_polling {
                return Ok(Progress::Polling);
            }
            if !passed {
                let stuck = self
                    .blocks
                    .iter()
                    .find(|block| !block.has_reached_cluster_barrier());
                let block = stuck.unwrap_or(&self.blocks[unfinished]);
                let (thread, pc, what) = block.obstacle(grid.program);
                return Err(grid.fault_at(
                    block.id,
                    pc,
                    Stumble {
                        thread,
                        cause: Cause::Deadlock(what),
                    },
                ));
            }
        }
    }
}
