//! What the workers of a launch share: its shape, the clusters still to run, and its outcome.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cuweft_ptx::code::Special;

use super::geometry::{BlockId, Geometry, coordinates, volume};
use super::{Launch, Stumble};
use crate::check::Actor;
use crate::lanes::{LANES, Row, WARPS};
use crate::memory::Allocation;
use crate::pattern::Pattern;
use crate::program::{MAX_SHARED_BYTES, Program, SharedVariable, Uniform};
use crate::threads::{Mask, Span};
use crate::{Cause, Fault};

const MAX_CLUSTER_BLOCKS: u64 = 16;
/// Room for the size and the counter that cooperative groups expect behind `%envreg1` and `%envreg2`.
const WORKSPACE_BYTES: usize = 8;

pub(super) struct Grid<'a> {
    pub(super) program: &'a Program,
    pub(super) launch: &'a Launch<'a>,
    explicit_cluster: bool,
    pub(super) geometry: Geometry,
    pub(super) cluster_count: u64,
    pub(super) cluster_blocks: usize,
    pub(super) threads: usize,
    pub(super) warps: usize,
    /// The threads of a block.
    pub(super) everyone: Mask,
    pub(super) dynamic_shared: SharedVariable,
    /// The bytes from one block's shared memory to the next one's.
    pub(super) shared_stride: usize,
    workspace: Option<Allocation>,
    id: u64,
    unclaimed: AtomicU64,
    pub(super) executed: AtomicU64,
    pub(super) fault: OnceLock<Fault>,
}

pub(crate) fn differs_between_threads(special: Special) -> bool {
    use Special::*;
    matches!(
        special,
        Tid(_) | LaneId | WarpId | LaneMaskEq | LaneMaskLt | LaneMaskLe | LaneMaskGt | LaneMaskGe
    )
}

pub(super) fn differs_between_blocks(uniform: Uniform) -> bool {
    use Special::*;
    matches!(
        uniform,
        Uniform::Special(Ctaid(_) | ClusterId(_) | ClusterCtaid(_) | ClusterCtaRank)
    )
}

fn validate(program: &Program, launch: &Launch<'_>, cluster: [u32; 3]) -> Result<(), String> {
    let (threads, given) = (volume(launch.block), launch.parameters.len());
    if threads > (WARPS * LANES) as u64 {
        Err(format!(
            "a block has {threads} threads; the limit is {}",
            WARPS * LANES
        ))
    } else if !(1..=MAX_CLUSTER_BLOCKS).contains(&volume(cluster)) {
        Err(format!(
            "a cluster must have 1 to {MAX_CLUSTER_BLOCKS} blocks, not {cluster:?}"
        ))
    } else if (0..3).any(|axis| !launch.grid[axis].is_multiple_of(cluster[axis])) {
        Err(format!(
            "the grid {:?} does not divide into clusters of {cluster:?}",
            launch.grid
        ))
    } else if program.shared.static_bytes + launch.shared_bytes as usize > MAX_SHARED_BYTES {
        Err(format!("shared memory exceeds {MAX_SHARED_BYTES} bytes"))
    } else if given < program.parameter_bytes {
        Err(format!(
            "the parameters take {} bytes, but {given} were given",
            program.parameter_bytes
        ))
    } else {
        Ok(())
    }
}

impl<'a> Grid<'a> {
    pub(super) fn new(program: &'a Program, launch: &'a Launch<'a>) -> Result<Self, Cause> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(1);
        let cluster = launch.cluster.or(program.required_cluster);
        let cluster_shape = cluster.unwrap_or([1; 3]);
        validate(program, launch, cluster_shape).map_err(Cause::Invalid)?;
        let clusters = std::array::from_fn(|axis| launch.grid[axis] / cluster_shape[axis]);
        let threads = volume(launch.block) as usize;
        let dynamic_shared = program.shared.dynamic(launch.shared_bytes);
        let workspace = launch
            .cooperative
            .then(|| Allocation::new(WORKSPACE_BYTES, "the grid's barrier"));
        Ok(Self {
            program,
            launch,
            explicit_cluster: cluster.is_some(),
            geometry: Geometry {
                clusters,
                cluster: cluster_shape,
                block: launch.block,
            },
            cluster_count: volume(clusters),
            cluster_blocks: volume(cluster_shape) as usize,
            threads,
            warps: threads.div_ceil(LANES),
            everyone: Mask::of(Span::new(0, threads as u32)),
            shared_stride: (dynamic_shared.offset + launch.shared_bytes as usize)
                .next_multiple_of(32),
            dynamic_shared,
            workspace: workspace.transpose()?,
            id: LAUNCHES.fetch_add(1, Relaxed),
            unclaimed: AtomicU64::new(0),
            executed: AtomicU64::new(0),
            fault: OnceLock::new(),
        })
    }

    pub(super) fn total_threads(&self) -> u64 {
        volume(self.launch.grid).saturating_mul(self.threads as u64)
    }

    /// The next few clusters. They start in order, as kernels that wait for earlier blocks assume.
    pub(super) fn claim(&self) -> Range<u64> {
        let count = (self.cluster_count / 256).clamp(1, 16);
        let first = self.unclaimed.fetch_add(count, Relaxed);
        first..self.cluster_count.min(first + count)
    }

    pub(super) fn uniform(&self, uniform: Uniform, block: BlockId) -> u64 {
        match uniform {
            Uniform::Constant(bits) => bits,
            Uniform::Special(special) => self.special(special, block, 0),
            Uniform::Parameter { offset, ty } => {
                let bytes = &self.launch.parameters[offset..offset + ty.bytes() as usize];
                ty.extend(
                    bytes
                        .iter()
                        .rev()
                        .fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
                )
            }
        }
    }

    /// The pattern of a special register that differs between threads, if it has one in this launch.
    pub(super) fn thread_pattern(&self, special: Special) -> Option<Pattern> {
        let Special::Tid(axis) = special else {
            return None;
        };
        match self.launch.block[usize::from(axis)] as usize {
            1 => Some(Pattern::level(0)),
            side => (side == self.threads).then_some(Pattern::line(0, 1)),
        }
    }

    /// A special register that differs between the threads of a block.
    pub(super) fn thread_row(&self, special: Special, warp: usize) -> Row {
        Row::from_fn(|lane| self.special(special, BlockId::default(), warp * LANES + lane))
    }

    fn special(&self, special: Special, block: BlockId, thread: usize) -> u64 {
        use Special::*;
        let along = |shape: [u32; 3], axis: u8| u64::from(shape[usize::from(axis)]);
        let lane = 1u32 << (thread % LANES);
        let workspace = self.workspace.as_ref().map_or(0, Allocation::address);
        match special {
            Tid(axis) => along(coordinates(thread as u64, self.launch.block), axis),
            Ntid(axis) => along(self.launch.block, axis),
            Ctaid(axis) => along(self.geometry.block_index(block), axis),
            Nctaid(axis) => along(self.launch.grid, axis),
            ClusterId(axis) => along(coordinates(block.cluster, self.geometry.clusters), axis),
            NclusterId(axis) => along(self.geometry.clusters, axis),
            ClusterCtaid(axis) => {
                along(coordinates(block.rank as u64, self.geometry.cluster), axis)
            }
            ClusterNctaid(axis) => along(self.geometry.cluster, axis),
            ClusterCtaRank => block.rank as u64,
            ClusterNctaRank => self.cluster_blocks as u64,
            IsExplicitCluster => self.explicit_cluster.into(),
            LaneId => (thread % LANES) as u64,
            WarpId => (thread / LANES) as u64,
            NwarpId => WARPS as u64,
            LaneMaskEq => lane.into(),
            LaneMaskLt => (lane - 1).into(),
            LaneMaskLe => (lane | (lane - 1)).into(),
            LaneMaskGt => (!(lane | (lane - 1))).into(),
            LaneMaskGe => (!(lane - 1)).into(),
            NsmId => 1,
            GridId => self.id,
            DynamicSmemSize => self.launch.shared_bytes.into(),
            TotalSmemSize => self.shared_stride as u64,
            EnvReg(1) => workspace >> 32,
            EnvReg(2) => workspace & 0xffff_ffff,
            SmId | EnvReg(_) => 0,
            ReservedSmem => self.program.shared.reserved.unwrap_or(0),
            // Lowering gives clocks an instruction of their own.
            Clock { .. } => 0,
        }
    }

    pub(super) fn fault_at(
        &self,
        block: BlockId,
        pc: usize,
        Stumble { thread, cause }: Stumble,
    ) -> Fault {
        let site = Some(Box::new(
            self.geometry
                .site(self.program, Actor { block, thread, pc }),
        ));
        Fault {
            site,
            ..Fault::before_start(self.program, cause)
        }
    }
}
