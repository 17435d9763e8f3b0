//! Dropped objects whose destruction would wait for all work on the device.
//!
//! Such a wait stalls the thread that drops, and never ends if the work waits for that thread. So
//! these objects are listed. Memory is handed out again, and the rest is destroyed by a later
//! allocation that finds the queues idle, or that has no other way to go on.

use cuweft_backend::Result;
use cuweft_ir::MemoryKind;
use parking_lot::Mutex;

use super::{host_pointer, trim_pool};
use crate::context::{Context, Handle};
use crate::driver::sys::{CUarray_st, CUmod_st, CUresult, CUtexObject};
use crate::driver::{self, Driver};
use crate::queue::all_idle;

/// Past this weight, an allocation destroys the leftovers if the queues are idle.
const UNTIDY_BYTES: u64 = 64 << 20;
/// Past this weight, it destroys them even if it has to wait.
const MOST_BYTES: u64 = 4 << 30;
/// The least that an object weighs, which bounds the length of the list.
const LEAST_WEIGHT: u64 = 1 << 20;

pub(crate) enum Leftover {
    Memory { address: u64, kind: MemoryKind },
    Array(Handle<CUarray_st>),
    Texture(CUtexObject),
    Module(Handle<CUmod_st>),
}

/// Each object with its size, in the order in which they were dropped.
#[derive(Default)]
pub(crate) struct Leftovers(Mutex<Vec<(Leftover, u64)>>);

impl Leftovers {
    pub(crate) fn push(&self, leftover: Leftover, bytes: u64) {
        self.0.lock().push((leftover, bytes));
    }

    /// Takes memory of exactly this kind and size off the list.
    pub(super) fn reuse(&self, wanted_kind: MemoryKind, wanted_bytes: u64) -> Option<u64> {
        let mut list = self.0.lock();
        let (index, address) =
            list.iter()
                .enumerate()
                .rev()
                .find_map(|(index, entry)| match *entry {
                    (Leftover::Memory { address, kind }, bytes)
                        if (kind, bytes) == (wanted_kind, wanted_bytes) =>
                    {
                        Some((index, address))
                    }
                    _ => None,
                })?;
        list.remove(index);
        Some(address)
    }

    fn weight(&self) -> u64 {
        self.0
            .lock()
            .iter()
            .map(|(_, bytes)| LEAST_WEIGHT.max(*bytes))
            .sum()
    }
}

/// Runs a call that takes memory. Leftovers go first if there are many, or if it finds none.
pub(crate) fn make_room<T>(
    context: &Context,
    mut allocate: impl FnMut(&Driver) -> Result<T, driver::Error>,
) -> Result<T> {
    match context.heap.leftovers.weight() {
        0..UNTIDY_BYTES => {}
        UNTIDY_BYTES..MOST_BYTES => destroy_if_idle(context)?,
        MOST_BYTES.. => destroy_all(context),
    }
    let driver = context.enter()?;
    match allocate(&driver) {
        Err(error) if error.code() == Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
            destroy_all(context);
            trim_pool(context)?;
            Ok(allocate(&driver)?)
        }
        outcome => Ok(outcome?),
    }
}

pub(super) fn destroy_if_idle(context: &Context) -> Result<()> {
    if all_idle(context)? {
        destroy_all(context);
    }
    Ok(())
}

fn destroy_all(context: &Context) {
    let list = std::mem::take(&mut *context.heap.leftovers.0.lock());
    for (leftover, _) in list {
        // SAFETY: its owner has been dropped, so no work uses it, and it was listed once.
        context.destroy(|driver| unsafe {
            match leftover {
                Leftover::Memory {
                    address,
                    kind: MemoryKind::Pinned,
                } => driver.cuMemFreeHost(host_pointer(address).cast()),
                Leftover::Memory { address, .. } => driver.cuMemFree_v2(address),
                Leftover::Array(array) => driver.cuArrayDestroy(array.0),
                Leftover::Texture(texture) => driver.cuTexObjectDestroy(texture),
                Leftover::Module(module) => driver.cuModuleUnload(module.0),
            }
        });
    }
}
