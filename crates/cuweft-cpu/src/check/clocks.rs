//! Which accesses of a launch come before which.
//!
//! A block's time is cut into epochs at each synchronization, numbered across the whole launch.
//! Barriers are followed exactly, except that any exchange orders its whole warp. Fences and flags
//! are followed for a cluster as a whole: a flag written after a fence publishes all that the
//! cluster has done, and whoever reads the flag learns all that was published by then. So the clocks
//! cost the same for any grid, and they err only towards order: a reported race is a real one.

use rustc_hash::FxHashMap;

use super::shadow::Stamp;
use super::trace::Actor;
use crate::Use;
use crate::lanes::{LANES, WARPS, bits};
use crate::run::BlockId;

const NEVER: u32 = u32::MAX;

#[derive(Default)]
pub(crate) struct Clocks {
    /// Epoch `n` is at index `n - 1`.
    epochs: Vec<Epoch>,
    clusters: FxHashMap<u64, ClusterClock>,
    /// For each word that a strong write reached, the latest publication that it tells of.
    flags: FxHashMap<(u64, u64), u32>,
    publications: u32,
}

struct Epoch {
    block: BlockId,
    /// The publication that first included it.
    published: u32,
}

#[derive(Default)]
struct ClusterClock {
    blocks: Vec<BlockClock>,
    /// The cluster's epochs below this came before its latest barrier.
    floor: u32,
    unpublished: Vec<u32>,
    has_fenced: bool,
    /// The latest publication by this cluster, and the latest that it has learnt of.
    published: u32,
    learnt: u32,
}

#[derive(Clone, Default)]
struct BlockClock {
    /// An epoch begins with its first access.
    epoch: Option<u32>,
    /// The block's epochs below this came before its latest barrier.
    floor: u32,
    /// `warps[a][b]`: warp `b`'s epochs below this come before what warp `a` does now.
    warps: Vec<[u32; WARPS]>,
}

/// What one warp knows.
pub(super) struct Viewpoint<'a> {
    pub(super) epoch: u32,
    id: BlockId,
    epochs: &'a [Epoch],
    cluster: &'a ClusterClock,
    floor: u32,
    warps: &'a [u32; WARPS],
}

impl Viewpoint<'_> {
    /// Whether `earlier` comes before `now`, an access by this warp.
    #[inline(always)]
    pub(super) fn sees(&self, earlier: Stamp, now: Stamp) -> bool {
        let (number, is_same_thread) = (earlier.epoch(), earlier.thread() == now.thread());
        if number == self.epoch {
            return is_same_thread;
        }
        let epoch = &self.epochs[number as usize - 1];
        let within_block =
            is_same_thread || number < self.floor.max(self.warps[earlier.thread() / LANES]);
        epoch.published <= self.cluster.learnt
            || epoch.block.cluster == self.id.cluster
                && (number < self.cluster.floor || epoch.block.rank == self.id.rank && within_block)
    }

    pub(super) fn actor(&self, stamp: Stamp) -> Actor {
        actor(self.epochs, stamp)
    }
}

fn actor(epochs: &[Epoch], stamp: Stamp) -> Actor {
    Actor {
        block: epochs[stamp.epoch() as usize - 1].block,
        thread: stamp.thread(),
        pc: stamp.pc(),
    }
}

impl ClusterClock {
    fn block(&mut self, rank: usize) -> &mut BlockClock {
        if self.blocks.len() <= rank {
            self.blocks.resize_with(rank + 1, BlockClock::default);
        }
        &mut self.blocks[rank]
    }

    fn end_epochs(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.epoch = None);
    }
}

impl Clocks {
    fn next_epoch(&self) -> u32 {
        self.epochs.len() as u32 + 1
    }

    fn cluster(&mut self, number: u64) -> &mut ClusterClock {
        self.clusters.entry(number).or_default()
    }

    pub(super) fn finish(&mut self, cluster: u64) {
        self.clusters.remove(&cluster);
    }

    pub(super) fn actor(&self, stamp: Stamp) -> Actor {
        actor(&self.epochs, stamp)
    }

    pub(super) fn viewpoint(&mut self, id: BlockId, warp: usize) -> Viewpoint<'_> {
        let next = self.next_epoch();
        let cluster = self.clusters.entry(id.cluster).or_default();
        let epoch = *cluster.block(id.rank).epoch.get_or_insert(next);
        if epoch == next {
            self.epochs.push(Epoch {
                block: id,
                published: NEVER,
            });
            cluster.unpublished.push(epoch);
        }
        let block = &cluster.blocks[id.rank];
        let warps = block.warps.get(warp).unwrap_or(&[0; WARPS]);
        Viewpoint {
            epoch,
            id,
            epochs: &self.epochs,
            cluster,
            floor: block.floor,
            warps,
        }
    }

    /// Ends the block's epoch, and returns its clock and the number of the next.
    fn tick(&mut self, id: BlockId) -> (&mut BlockClock, u32) {
        let next = self.next_epoch();
        let block = self.cluster(id.cluster).block(id.rank);
        block.epoch = None;
        (block, next)
    }

    pub(crate) fn sync_block(&mut self, id: BlockId) {
        let (block, next) = self.tick(id);
        block.floor = next;
    }

    /// Each of `warps` synchronizes within itself.
    pub(crate) fn sync_each_warp(&mut self, id: BlockId, warps: u32) {
        let (block, next) = self.tick(id);
        block.warps.resize(WARPS, [0; WARPS]);
        bits(warps).for_each(|warp| block.warps[warp][warp] = next);
    }

    /// `warps` meet at a barrier.
    pub(crate) fn sync_warps(&mut self, id: BlockId, warps: u32) {
        self.sync_each_warp(id, warps);
        let known = &mut self.cluster(id.cluster).block(id.rank).warps;
        let joined = std::array::from_fn(|other| {
            bits(warps).fold(0, |most, warp| known[warp][other].max(most))
        });
        bits(warps).for_each(|warp| known[warp] = joined);
    }

    pub(crate) fn sync_cluster(&mut self, number: u64) {
        let next = self.next_epoch();
        let cluster = self.cluster(number);
        cluster.floor = next;
        cluster.end_epochs();
    }

    pub(crate) fn fence(&mut self, id: BlockId) {
        self.cluster(id.cluster).has_fenced = true;
    }

    /// Follows a strong access to `words`.
    pub(super) fn communicate(
        &mut self,
        id: BlockId,
        kind: Use,
        words: impl Iterator<Item = (u64, u64)>,
    ) {
        let cluster = self.clusters.entry(id.cluster).or_default();
        if kind != Use::Read && std::mem::take(&mut cluster.has_fenced) {
            self.publications += 1;
            cluster.published = self.publications;
            for epoch in cluster.unpublished.drain(..) {
                self.epochs[epoch as usize - 1].published = self.publications;
            }
            cluster.end_epochs();
        }
        for word in words.take_while(|_| self.publications > 0) {
            if kind != Use::Write {
                cluster.learnt = cluster
                    .learnt
                    .max(self.flags.get(&word).copied().unwrap_or(0));
            }
            if kind != Use::Read && cluster.published > 0 {
                let flag = self.flags.entry(word).or_default();
                *flag = cluster.published.max(cluster.learnt).max(*flag);
            }
        }
    }
}
