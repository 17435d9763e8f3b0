//! How long things take, in microseconds.
//!
//! The constants were measured on an H100. Only comparisons between plans rest on them, never a
//! result.

use cuweft_ir::{DeviceId, DeviceInfo, Op};

use crate::survey::Survey;
use crate::survey::unit::Unit;
use crate::{Options, PlanFor};

/// From the end of one kernel to the start of the next.
pub(crate) const EDGE: f32 = 0.9;
/// The same when the second has started early.
pub(crate) const EARLY_EDGE: f32 = 0.7;

/// What a while node adds to each pass, and an if or switch node to its body.
pub(crate) const CONDITIONAL: f32 = 3.6;
/// A kernel of an unrolled loop that has ended, and what each of its blocks adds.
pub(crate) const SKIPPED_KERNEL: f32 = 0.9;
pub(crate) const SKIPPED_BLOCK: f32 = 0.0009;
/// What a graph pays for having parallel branches at all.
pub(crate) const FORK_AND_JOIN: f32 = 3.0;
/// Giving one node new arguments.
pub(crate) const UPDATE: f32 = 0.6;
pub(crate) const BLOCK_BARRIER: f32 = 0.04;
pub(crate) const CLUSTER_BARRIER: f32 = 0.7;
pub(crate) const GRID_BARRIER: f32 = 1.1;
/// What launching in a cluster, or cooperatively with a cleared counter, adds.
pub(crate) const CLUSTER_LAUNCH: f32 = 1.2;
pub(crate) const GRID_LAUNCH: f32 = 4.5;
/// How much longer blocks take when dealt out in advance than when started as room appears.
pub(crate) const FIXED_SHARES: f32 = 1.05;
/// A load that reaches the second-level cache.
pub(crate) const LOAD: f32 = 0.2;
/// A load in a kernel whose one block finds most of its data in the first-level cache.
pub(crate) const NEAR_LOAD: f32 = 0.1;

const CYCLE: f32 = 1.0 / 1750.0;
/// A round trip to pinned memory, in loads.
const HOST_LOADS: f32 = 6.0;
/// The briefest matrix product of cuBLAS, in loads.
const LIBRARY_LOADS: f32 = 12.0;
const WARP_INSTRUCTIONS_PER_MULTIPROCESSOR: f32 = 4500.0;
const BYTES_PER_MULTIPROCESSOR: f32 = 70e3;
const BYTES_PER_DEVICE: f32 = 2.8e6;
const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

/// The device that a plan is made for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub device: DeviceId,
    pub architecture: u32,
    /// Whether it pays for every instruction, so that moving work or data between threads loses.
    pub is_interpreter: bool,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    pub cache_bytes: u64,
}

impl Machine {
    pub(crate) fn new(device: &DeviceInfo, options: &Options) -> Self {
        Self {
            device: device.id,
            architecture: match options.plan_for {
                PlanFor::Gpu(architecture) => device.architecture.min(architecture),
                PlanFor::Device | PlanFor::Cpu => device.architecture,
            },
            is_interpreter: options.plan_for == PlanFor::Cpu,
            multiprocessors: device.multiprocessors,
            threads_per_multiprocessor: device.threads_per_multiprocessor,
            cache_bytes: device.l2_bytes,
        }
    }

    /// The bytes that it can take from its second-level cache in a microsecond.
    pub(crate) fn cache_bandwidth(&self) -> f32 {
        BYTES_PER_MULTIPROCESSOR * self.multiprocessors as f32
    }

    /// Where blocks of `threads` threads run when they have the whole device.
    pub(crate) fn room(&self, threads: u32) -> Room {
        let resident = self.threads_per_multiprocessor / threads.next_multiple_of(32);
        Room {
            multiprocessors: self.multiprocessors,
            resident: resident.clamp(1, MAX_BLOCKS_PER_MULTIPROCESSOR),
            load: LOAD,
        }
    }
}

/// Where blocks run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Room {
    pub multiprocessors: u32,
    /// The blocks that each runs at once.
    pub resident: u32,
    /// The time of one load.
    pub load: f32,
}

impl Room {
    pub(crate) fn capacity(self) -> u32 {
        self.multiprocessors * self.resident
    }
}

/// What some work asks of the device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    /// The clock cycles and the loads that one block spends one after another.
    pub cycles: f32,
    pub loads: f32,
    /// Warp instructions and bytes moved, in all.
    pub instructions: f32,
    pub bytes: f32,
    /// Whether it depends on data, so that all of this is a guess.
    pub is_open_ended: bool,
}

impl Demand {
    pub(crate) fn of(unit: &Unit<'_>, survey: &Survey<'_>) -> Self {
        let on_host = unit
            .touches
            .iter()
            .filter(|touch| survey.stores[&touch.store].is_on_host());
        let host_loads = if on_host.clone().any(|touch| touch.reads()) {
            HOST_LOADS
        } else {
            0.0
        };
        let Some(traced) = &unit.traced else {
            let bytes = match &survey.written[unit.node].op {
                Op::Copy(copy) => 2 * copy.bytes(),
                Op::Kernel(_) => return Self::of_library_call(unit),
                _ => unit
                    .touches
                    .iter()
                    .map(|touch| touch.range.end - touch.range.start)
                    .sum(),
            };
            let is_open_ended = on_host.count() > 0;
            return Self {
                loads: 1.0 + host_loads,
                bytes: bytes as f32,
                is_open_ended,
                ..Self::default()
            };
        };
        let (work, threads) = (traced.footprint.work, traced.threads() as f32);
        let mut moved = vec![[0f32; 2]; traced.call.references.len()];
        for touch in &unit.touches {
            let size = survey.stores[&touch.store]
                .buffer
                .as_ref()
                .map_or(0, |buffer| buffer.bytes);
            let range = (touch.range.end.min(size).saturating_sub(touch.range.start)) as f32;
            let most = threads * work.instructions * 2.0;
            let bytes = &mut moved[touch.reference][usize::from(touch.writes())];
            *bytes = bytes.max(if traced.footprint.is_open_ended {
                range
            } else {
                range.min(most)
            });
        }
        Self {
            cycles: work.cycles,
            loads: work.loads + host_loads,
            instructions: work.instructions * (threads / 32.0).ceil(),
            bytes: moved.as_flattened().iter().sum(),
            is_open_ended: traced.footprint.is_open_ended,
        }
    }

    /// What it may write is left out, since that is mostly a workspace of which it uses little.
    fn of_library_call(unit: &Unit<'_>) -> Self {
        let inputs = unit.touches.iter().filter(|touch| !touch.writes());
        Self {
            loads: LIBRARY_LOADS,
            bytes: inputs
                .map(|touch| (touch.range.end - touch.range.start) as f32)
                .sum(),
            ..Self::default()
        }
    }

    /// The same work when each thread does `turns` threads' share.
    pub(crate) fn in_turns(self, turns: u32) -> Self {
        Self {
            cycles: self.cycles * turns as f32,
            loads: self.loads * turns as f32,
            ..self
        }
    }

    /// This, and then `other` on the same threads.
    pub(crate) fn then(self, other: Self) -> Self {
        Self {
            cycles: self.cycles + other.cycles,
            loads: self.loads + other.loads,
            ..self.beside(other)
        }
    }

    /// This, and `other` on other threads.
    pub(crate) fn beside(self, other: Self) -> Self {
        Self {
            cycles: self.cycles.max(other.cycles),
            loads: self.loads.max(other.loads),
            instructions: self.instructions + other.instructions,
            bytes: self.bytes + other.bytes,
            is_open_ended: self.is_open_ended || other.is_open_ended,
        }
    }

    /// The time of one block on an idle device.
    pub(crate) fn latency(self, load: f32) -> f32 {
        self.cycles * CYCLE + self.loads * load
    }

    /// The time that it takes when `blocks` blocks share it.
    pub(crate) fn time(self, blocks: u32, room: Room) -> f32 {
        let rounds = blocks.div_ceil(room.capacity()) as f32;
        let latency = self.latency(room.load) * rounds;
        latency.hypot(self.throughput_time(blocks.clamp(1, room.multiprocessors)))
    }

    /// The least time that it takes on so many multiprocessors, however well it overlaps.
    pub(crate) fn throughput_time(self, multiprocessors: u32) -> f32 {
        let alone = (self.instructions / WARP_INSTRUCTIONS_PER_MULTIPROCESSOR)
            .max(self.bytes / BYTES_PER_MULTIPROCESSOR);
        (alone / multiprocessors as f32).max(self.bytes / BYTES_PER_DEVICE)
    }
}
