//! Dropped objects whose destruction would wait for all work on the device.
//!
//! Such a wait stalls the thread that drops, and never ends if the work waits for that thread. So
//! these objects are kept. Memory is handed out again, and the rest is destroyed by a later
//! allocation that finds the queues idle, or that has no other way to go on.

use cuweft_backend::Result;
use cuweft_ir::MemoryKind;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::host_pointer;
use crate::context::{Context, Handle};
use crate::driver::sys::{CUarray_st, CUlib_st, CUmod_st, CUresult, CUtexObject};
use crate::driver::{self, Driver};
use crate::queue::all_idle;

/// Past this weight, an allocation destroys the leftovers if the queues are idle.
const UNTIDY_BYTES: u64 = 64 << 20;
/// Past this weight, it destroys them even if it has to wait.
const MOST_BYTES: u64 = 4 << 30;
/// The least that anything weighs, for what the driver spends on knowing it.
const LEAST_BYTES: u64 = 16 << 10;

pub(crate) enum Leftover {
    Array(Handle<CUarray_st>),
    Texture(CUtexObject),
    Module(Handle<CUmod_st>),
    Library(Handle<CUlib_st>),
}

#[derive(Default)]
pub(crate) struct Leftovers(Mutex<Pile>);

#[derive(Default)]
struct Pile {
    /// In the order in which they were dropped, so that a texture goes before its array.
    objects: Vec<Leftover>,
    /// Addresses by kind and size.
    memory: FxHashMap<(MemoryKind, u64), Vec<u64>>,
    weight: u64,
}

impl Leftovers {
    pub(crate) fn push(&self, object: Leftover, bytes: u64) {
        let mut pile = self.0.lock();
        pile.objects.push(object);
        pile.weight += bytes.clamp(LEAST_BYTES, MOST_BYTES);
    }

    pub(super) fn push_memory(&self, kind: MemoryKind, bytes: u64, address: u64) {
        let mut pile = self.0.lock();
        pile.memory.entry((kind, bytes)).or_default().push(address);
        pile.weight += bytes.max(LEAST_BYTES);
    }

    /// Takes memory of exactly this kind and size back.
    pub(super) fn reuse(&self, kind: MemoryKind, bytes: u64) -> Option<u64> {
        let mut pile = self.0.lock();
        let address = pile.memory.get_mut(&(kind, bytes))?.pop()?;
        pile.weight -= bytes.max(LEAST_BYTES);
        Some(address)
    }
}

/// Runs a call that takes memory. Leftovers go first if there are many, or if it finds none.
pub(crate) fn make_room<T>(
    context: &Context,
    mut allocate: impl FnMut(&Driver) -> Result<T, driver::Error>,
) -> Result<T> {
    let weight = context.heap.leftovers.0.lock().weight;
    match weight {
        0..UNTIDY_BYTES => {}
        UNTIDY_BYTES..MOST_BYTES => destroy_if_idle(context)?,
        MOST_BYTES.. => destroy_all(context),
    }
    let driver = context.enter()?;
    match allocate(&driver) {
        Err(error) if error.code() == Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
            destroy_all(context);
            Ok(allocate(&driver)?)
        }
        outcome => Ok(outcome?),
    }
}

pub(crate) fn destroy_if_idle(context: &Context) -> Result<()> {
    if all_idle(context)? {
        destroy_all(context);
    }
    Ok(())
}

fn destroy_all(context: &Context) {
    let Pile {
        objects,
        memory,
        weight: _,
    } = std::mem::take(&mut *context.heap.leftovers.0.lock());
    for object in objects {
        // SAFETY: its owner has been dropped, so no work uses it, and it was listed once.
        context.destroy(|driver| unsafe {
            match object {
                Leftover::Array(array) => driver.cuArrayDestroy(array.0),
                Leftover::Texture(texture) => driver.cuTexObjectDestroy(texture),
                Leftover::Module(module) => driver.cuModuleUnload(module.0),
                Leftover::Library(library) => driver.cuLibraryUnload(library.0),
            }
        });
    }
    for ((kind, _), addresses) in memory {
        for address in addresses {
            // SAFETY: as above.
            context.destroy(|driver| unsafe {
                match kind {
                    MemoryKind::Pinned => driver.cuMemFreeHost(host_pointer(address).cast()),
                    _ => driver.cuMemFree_v2(address),
                }
            });
        }
    }
}
