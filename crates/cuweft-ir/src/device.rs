//! What the rules and the optimizer know of a device.

use std::fmt;

/// The back end that a device belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DeviceKind {
    /// The PTX interpreter.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// A device, printed as `cpu:0` or `cuda:1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId {
    /// Its back end.
    pub kind: DeviceKind,
    /// Its number among the devices of that back end.
    pub ordinal: u16,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            DeviceKind::Cpu => write!(f, "cpu:{}", self.ordinal),
            DeviceKind::Cuda => write!(f, "cuda:{}", self.ordinal),
        }
    }
}

/// The identity and limits of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// Which device this is.
    pub id: DeviceId,
    /// Its product name.
    pub name: String,
    /// The compute capability as in `sm_90`.
    pub architecture: u32,
    /// The driver's CUDA version as in `12040`; `None` on the CPU.
    pub driver_version: Option<u32>,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// The threads that one multiprocessor holds at once.
    pub threads_per_multiprocessor: u32,
    /// The most shared memory, static and dynamic, that a block can opt in to.
    pub max_shared_bytes: u32,
    /// The size of the second-level cache.
    pub l2_bytes: u64,
}
