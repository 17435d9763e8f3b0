//! One host thread's share of a launch.
//!
//! A worker normally runs one cluster to its end and takes the next. A cluster that keeps polling
//! memory may be waiting for one that has not started, so the worker then takes on more and runs
//! them in turn. That is all that a cooperative launch needs.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::cluster::{Cluster, Progress};
use super::grid::Grid;
use super::window::Regions;
use crate::check::Checker;
use crate::memory::{Bytes, OutOfMemory};
use crate::{Cause, Fault};

/// Rounds without a finished cluster before more are taken on.
const PATIENCE: u32 = 4;
/// The threads that a worker keeps going at once, unless the launch is cooperative.
const MAX_RESIDENT_THREADS: usize = 1 << 18;
/// The largest scratch memory that a host thread keeps between launches.
const MAX_KEPT_BYTES: usize = 4 << 20;

/// What the blocks on one host thread share.
#[derive(Default)]
pub(super) struct Worker {
    pub(super) regions: Regions,
    pub(super) parameters: Bytes,
    pub(super) executed: u64,
    pub(super) checker: Option<Checker>,
}

#[derive(Default)]
struct Scratch {
    worker: Worker,
    /// Those before `resident` are running, and those before `prepared` fit this launch.
    clusters: Vec<Cluster>,
    resident: usize,
    prepared: usize,
    claimed: Range<u64>,
}

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// Runs clusters until none is left, and returns the checker if the launch is checked.
pub(super) fn work(grid: &Grid<'_>) -> Option<Checker> {
    let mut scratch = SCRATCH
        .try_with(Cell::take)
        .ok()
        .flatten()
        .unwrap_or_default();
    scratch.worker.checker = grid.launch.checked.then(Checker::default);
    let outcome = scratch.run(grid);
    let checker = scratch.worker.checker.take();
    grid.executed
        .fetch_add(std::mem::take(&mut scratch.worker.executed), Relaxed);
    if let Err(fault) = outcome {
        grid.fault.get_or_init(|| fault);
    }
    scratch.worker.regions.clear();
    scratch.clusters.truncate(1);
    scratch
        .clusters
        .retain(|cluster| cluster.footprint() <= MAX_KEPT_BYTES);
    // A thread that is shutting down has no use for its scratch memory.
    let _ = SCRATCH.try_with(|kept| kept.set(Some(scratch)));
    checker
}

/// Makes `bytes` at least `len` long, losing its contents.
pub(super) fn reserve(bytes: &mut Bytes, len: usize, name: &str) -> Result<(), Cause> {
    if bytes.len() < len {
        *bytes = Bytes::new(len).ok_or_else(|| OutOfMemory {
            bytes: len,
            name: name.into(),
        })?;
    }
    Ok(())
}

impl Scratch {
    fn run(&mut self, grid: &Grid<'_>) -> Result<(), Fault> {
        let unstarted = |cause| Fault::before_start(grid.program, cause);
        (self.resident, self.prepared, self.claimed) = (0, 0, 0..0);
        reserve(
            &mut self.worker.parameters,
            grid.launch.parameters.len(),
            "parameters",
        )
        .map_err(unstarted)?;
        self.worker.parameters.write(0, grid.launch.parameters);
        let most = MAX_RESIDENT_THREADS / (grid.threads * grid.cluster_blocks);
        let most = if grid.launch.cooperative {
            usize::MAX
        } else {
            most
        };
        let (mut wanted, mut idle_rounds) = (1, 0);
        while grid.fault.get().is_none() {
            while self.resident < wanted && self.admit(grid).map_err(unstarted)? {}
            let before = self.resident;
            if before == 0 {
                break;
            }
            self.round(grid)?;
            idle_rounds = if self.resident < before {
                0
            } else {
                idle_rounds + 1
            };
            wanted = self.resident.max(1);
            if idle_rounds == PATIENCE {
                (wanted, idle_rounds) = (most.min(2 * wanted), 0);
                std::thread::yield_now();
            }
        }
        Ok(())
    }

    /// Starts another cluster, if one is left.
    fn admit(&mut self, grid: &Grid<'_>) -> Result<bool, Cause> {
        if self.claimed.is_empty() {
            self.claimed = grid.claim();
        }
        let Some(number) = self.claimed.next() else {
            return Ok(false);
        };
        if self.resident == self.clusters.len() {
            self.clusters.push(Cluster::default());
        }
        let cluster = &mut self.clusters[self.resident];
        if self.resident == self.prepared {
            cluster.prepare(grid)?;
            self.prepared += 1;
        }
        cluster.start(grid, number);
        self.resident += 1;
        Ok(true)
    }

    /// Gives each resident cluster a turn.
    fn round(&mut self, grid: &Grid<'_>) -> Result<(), Fault> {
        for index in (0..self.resident).rev() {
            if self.clusters[index].run(grid, &mut self.worker)? == Progress::Finished {
                self.resident -= 1;
                self.clusters.swap(index, self.resident);
            }
        }
        Ok(())
    }
}
