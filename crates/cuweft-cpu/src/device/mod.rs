//! The CPU as a device: queues, events and executables on top of the interpreter.
//!
//! It reports the limits of an H100, so that the optimizer can plan for it as it does for that GPU
//! and tests without one cover the same rewrites.

mod checks;
mod code;
mod executable;
mod graph_memory;
mod perform;
mod queue;
mod races;

use std::ptr::NonNull;
use std::sync::Arc;

use cuweft_backend::{
    self as backend, Error, ExecFlags, GraphMemory, Image, Purpose, Result, Timing,
};
use cuweft_ir::verify::Verified;
use cuweft_ir::{Addresses, DeviceId, DeviceInfo, DeviceKind, MemoryKind, View};

use crate::memory::{self, Allocation};
pub use checks::{Checking, Checks};
use graph_memory::Counters;

const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
const SHARED_BYTES_PER_MULTIPROCESSOR: u32 = 228 << 10;
const SHARED_BYTES_RESERVED_PER_BLOCK: u32 = 1 << 10;

/// Opens the CPU device with this ordinal. All of them share one address space and one thread pool.
pub fn device(ordinal: u16) -> Box<dyn backend::Device> {
    let info = DeviceInfo {
        id: DeviceId {
            kind: DeviceKind::Cpu,
            ordinal,
        },
        name: "CPU".to_owned(),
        architecture: 90,
        driver_version: None,
        multiprocessors: 132,
        threads_per_multiprocessor: THREADS_PER_MULTIPROCESSOR,
        max_shared_bytes: SHARED_BYTES_PER_MULTIPROCESSOR - SHARED_BYTES_RESERVED_PER_BLOCK,
        l2_bytes: 50 << 20,
    };
    Box::new(Device {
        info,
        counters: Counters::of(ordinal),
    })
}

struct Device {
    info: DeviceInfo,
    counters: Arc<Counters>,
}

fn fault(error: impl ToString) -> Error {
    Error::Fault(error.to_string())
}

fn allocate(bytes: u64, name: &str) -> Result<Allocation> {
    let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
    Allocation::new(bytes, name).map_err(|error| Error::OutOfMemory(error.to_string()))
}

/// Only pinned and managed memory is shown to the host, as on a GPU.
fn host_pointer(allocation: &Allocation, kind: MemoryKind) -> Option<NonNull<u8>> {
    matches!(kind, MemoryKind::Pinned | MemoryKind::Managed).then(|| allocation.host_pointer())
}

struct Memory {
    allocation: Allocation,
    kind: MemoryKind,
}

impl backend::Memory for Memory {
    fn address(&self) -> u64 {
        self.allocation.address()
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        host_pointer(&self.allocation, self.kind)
    }

    fn rename(&self, name: &str) {
        self.allocation.rename(name);
    }
}

impl backend::Device for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(
        &self,
        bytes: u64,
        kind: MemoryKind,
        _: Purpose<'_>,
        name: &str,
    ) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(Memory {
            allocation: allocate(bytes, name)?,
            kind,
        }))
    }

    unsafe fn read(&self, from: &View, to: &mut [u8]) -> Result<()> {
        memory::read(from.start(), to).map_err(fault)
    }

    unsafe fn write(&self, to: &View, from: &[u8]) -> Result<()> {
        memory::write(to.start(), from).map_err(fault)
    }

    unsafe fn load(&self, image: Image<'_>) -> Result<Box<dyn backend::Module>> {
        match image {
            Image::Ptx { parsed, .. } => Ok(Box::new(code::Module::load(parsed)?)),
            Image::Binary(_) => Err(Error::needs_gpu("loading a cubin or fatbin")),
        }
    }

    fn queue(&self) -> Result<Box<dyn backend::Queue>> {
        Ok(Box::new(queue::Queue::start(self.info.id.ordinal)?))
    }

    fn event(&self, timing: Timing) -> Result<Box<dyn backend::Event>> {
        Ok(Box::new(queue::Event::new(timing)))
    }

    unsafe fn instantiate(
        &self,
        plan: &Verified,
        addresses: &Addresses,
        flags: ExecFlags,
    ) -> Result<Box<dyn backend::Executable>> {
        if flags.device_launch {
            return Err(Error::needs_gpu("launching a graph from a kernel"));
        }
        let checks = Checks::of(self.info.id.ordinal);
        Ok(Box::new(executable::Executable::new(
            plan, addresses, checks,
        )?))
    }

    fn graph_memory(&self) -> Result<GraphMemory> {
        Ok(self.counters.read())
    }

    fn reset_graph_memory_peaks(&self) -> Result<()> {
        self.counters.reset_peak();
        Ok(())
    }

    /// Graph memory is never pooled here, so none is idle.
    fn trim_graph_memory(&self) -> Result<()> {
        Ok(())
    }
}
