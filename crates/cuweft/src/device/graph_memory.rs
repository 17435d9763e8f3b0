//! The memory behind graph buffers, and its counters.

use std::ptr::NonNull;

use cuweft_backend::{GraphMemory, Memory, Purpose, native};
use cuweft_ir::{DeviceId, MemoryKind, Placed};

use super::Device;
use crate::error::Result;

/// Bytes in arenas and pinned graph buffers, which the driver's counters do not see.
#[derive(Default)]
pub(super) struct Counter {
    current: u64,
    peak: u64,
}

struct Counted {
    memory: Box<dyn Memory>,
    bytes: u64,
    device: Device,
}

impl Memory for Counted {
    fn address(&self) -> u64 {
        self.memory.address()
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.memory.host_pointer()
    }

    fn rename(&self, name: &str) {
        self.memory.rename(name);
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.device.0.arenas.lock().current -= self.bytes;
    }
}

impl Device {
    /// How much memory graph buffers take on this device: the driver's memory nodes, arenas and
    /// pinned graph buffers together. A peak is the sum of the driver's peak and that of the rest.
    pub fn graph_memory(&self) -> Result<GraphMemory> {
        let nodes = self.backend()?.graph_memory()?;
        let arenas = self.0.arenas.lock();
        Ok(GraphMemory {
            used: nodes.used + arenas.current,
            used_peak: nodes.used_peak + arenas.peak,
            reserved: nodes.reserved + arenas.current,
            reserved_peak: nodes.reserved_peak + arenas.peak,
        })
    }

    /// Sets the peaks of [`graph_memory`](Self::graph_memory) to zero.
    pub fn reset_graph_memory_peaks(&self) -> Result<()> {
        self.backend()?.reset_graph_memory_peaks()?;
        self.0.arenas.lock().peak = 0;
        Ok(())
    }

    /// Gives reserved graph memory that nothing uses back to the system. An arena is in use for as
    /// long as its executable lives.
    pub fn trim_graph_memory(&self) -> Result<()> {
        let backend = self.backend()?;
        self.release_finished()?;
        Ok(backend.trim_graph_memory()?)
    }

    /// Sets memory aside for graph buffers.
    pub(crate) fn reserve(
        &self,
        bytes: u64,
        kind: MemoryKind,
        peers: &[DeviceId],
        name: &str,
    ) -> Result<Placed> {
        let memory = self.allocate(bytes, kind, Purpose::Graph { peers }, name)?;
        let mut arenas = self.0.arenas.lock();
        arenas.current += bytes;
        arenas.peak = arenas.peak.max(arenas.current);
        let (address, device) = (memory.address(), self.clone());
        let native = native::wrap::<dyn Memory>(Box::new(Counted {
            memory,
            bytes,
            device,
        }));
        Ok(Placed { address, native })
    }
}
