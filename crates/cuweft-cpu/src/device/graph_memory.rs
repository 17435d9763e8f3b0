//! Graph buffers, each an allocation of its own, so that a stray access is caught by name.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use cuweft_backend::{self as backend, GraphMemory, Result, native};
use cuweft_ir::{Buffer, MemoryKind};
use parking_lot::Mutex;

use super::queue::Queue;
use crate::memory::{Allocation, quoted};

/// The bytes in one device's graph buffers: now, and at most.
#[derive(Default)]
pub(super) struct Counters(Mutex<(u64, u64)>);

impl Counters {
    pub(super) fn of(ordinal: u16) -> Arc<Self> {
        static BY_DEVICE: Mutex<BTreeMap<u16, Arc<Counters>>> = Mutex::new(BTreeMap::new());
        Arc::clone(BY_DEVICE.lock().entry(ordinal).or_default())
    }

    pub(super) fn read(&self) -> GraphMemory {
        let (used, used_peak) = *self.0.lock();
        GraphMemory {
            used,
            used_peak,
            reserved: used,
            reserved_peak: used_peak,
        }
    }

    pub(super) fn reset_peak(&self) {
        self.0.lock().1 = 0;
    }
}

/// What reports call a graph buffer.
pub(super) fn name_of(buffer: &Buffer) -> String {
    (buffer.name.get()).map_or_else(|| buffer.to_string(), |name| quoted(name))
}

/// The memory of a graph buffer in one launch.
pub(super) struct GraphAllocation {
    pub(super) allocation: Allocation,
    counters: Arc<Counters>,
}

impl GraphAllocation {
    pub(super) fn new(buffer: &Buffer) -> Result<Arc<Self>> {
        let allocation = super::allocate(buffer.bytes, &name_of(buffer))?;
        let counters = Counters::of(buffer.device.ordinal);
        {
            let (used, peak) = &mut *counters.0.lock();
            *used += buffer.bytes;
            *peak = (*peak).max(*used);
        }
        Ok(Arc::new(Self {
            allocation,
            counters,
        }))
    }
}

impl Drop for GraphAllocation {
    fn drop(&mut self) {
        self.counters.0.lock().0 -= self.allocation.size() as u64;
    }
}

/// A graph buffer that outlives its launch.
pub(super) struct Output {
    address: u64,
    kind: MemoryKind,
    memory: Mutex<Option<Arc<GraphAllocation>>>,
}

impl Output {
    pub(super) fn new(memory: Arc<GraphAllocation>, kind: MemoryKind) -> Self {
        Self {
            address: memory.allocation.address(),
            kind,
            memory: Mutex::new(Some(memory)),
        }
    }
}

impl backend::Memory for Output {
    fn address(&self) -> u64 {
        self.address
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        super::host_pointer(&self.memory.lock().as_ref()?.allocation, self.kind)
    }

    unsafe fn free_after(&self, queue: &dyn backend::Queue) -> Result<()> {
        let memory = self.memory.lock().take();
        native::concrete::<Queue>(queue).submit(move || {
            drop(memory);
            Ok(())
        });
        Ok(())
    }
}
