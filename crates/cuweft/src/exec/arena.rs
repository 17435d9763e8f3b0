//! Memory for a plan's arenas: its own, or a block that executables take turns with.
//!
//! A shared block is held only by its `SharedArena` and by launches in flight. So a larger one can
//! take its place at once, and each executable moves over when it is next used.

use std::sync::Arc;

use cuweft_ir::{self as ir, Addresses, DeviceId, MemoryKind, Placed, Storage};
use parking_lot::Mutex;

use crate::Device;
use crate::error::{Error, Result};
use crate::ordering::Usage;

/// A block that has to grow takes this fraction more than is asked, so that it grows less often.
const SPARE_FRACTION: u64 = 8;

/// Device memory for the temporaries of executables that never run together.
pub(crate) struct SharedArena {
    device: Device,
    state: Mutex<State>,
}

struct State {
    block: Option<Arc<Block>>,
    /// How many blocks there have been.
    blocks: u64,
    least: u64,
    most: u64,
}

pub(super) struct Block {
    number: u64,
    bytes: u64,
    placed: Placed,
    /// Every launch that uses the block claims this.
    pub(super) turns: Usage,
}

impl SharedArena {
    pub(crate) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            state: Mutex::new(State {
                block: None,
                blocks: 0,
                least: 0,
                most: u64::MAX,
            }),
        }
    }

    /// Waits for the block's users, so that its memory is back before more is taken.
    fn release(&self, state: &mut State) -> Result<()> {
        if let Some(block) = &state.block {
            block.turns.wait_for_users()?;
            if Arc::strong_count(block) > 1 {
                // Earlier turns are over too, but their streams hold it until they are asked.
                self.device.release_finished()?;
            }
        }
        state.block = None;
        Ok(())
    }

    /// The bytes that it holds.
    pub(crate) fn bytes(&self) -> u64 {
        (self.state.lock().block.as_ref()).map_or(0, |block| block.bytes)
    }

    /// How many times it has taken memory.
    pub(crate) fn allocations(&self) -> u64 {
        self.state.lock().blocks
    }

    /// Bounds the size of later blocks, and gives up one that is too large.
    pub(crate) fn bound(&self, least: u64, most: u64) -> Result<()> {
        let mut state = self.state.lock();
        (state.least, state.most) = (least.min(most), most);
        match &state.block {
            Some(block) if block.bytes > most => self.release(&mut state),
            _ => Ok(()),
        }
    }

    /// Makes it hold at least `bytes`.
    pub(crate) fn grow_to(&self, bytes: u64) -> Result<()> {
        self.block_for(bytes).map(drop)
    }

    /// The block, which is replaced if it has fewer than `bytes`; none if no bytes are needed.
    pub(super) fn block_for(&self, bytes: u64) -> Result<Option<Arc<Block>>> {
        if bytes == 0 {
            return Ok(None);
        }
        let mut state = self.state.lock();
        let spare = match &state.block {
            Some(block) if block.bytes >= bytes => return Ok(Some(Arc::clone(block))),
            Some(_) => bytes / SPARE_FRACTION,
            None => 0,
        };
        if bytes > state.most {
            return Err(Error::OverBudget {
                needed: bytes,
                available: state.most,
            });
        }
        self.release(&mut state)?;
        let (exact, name) = (bytes.max(state.least), "the shared arena of a cache");
        let take = |bytes| {
            let placed = self.device.reserve(bytes, MemoryKind::Device, &[], name);
            placed.map(|placed| (bytes, placed))
        };
        let (bytes, placed) = match take(bytes.saturating_add(spare).clamp(exact, state.most)) {
            Err(Error::Device(cuweft_backend::Error::OutOfMemory(_))) if spare > 0 => take(exact)?,
            other => other?,
        };
        state.blocks += 1;
        state.block = Some(Arc::new(Block {
            number: state.blocks,
            bytes,
            placed,
            turns: Usage::of_turns(),
        }));
        Ok(state.block.clone())
    }
}

/// The memory that a plan's arenas take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// In a shared arena, if it is given one.
    pub(crate) shareable: u64,
    /// On the host or another device, or open to peers.
    pub(crate) private: u64,
}

impl Needs {
    pub(super) fn of(arenas: &[ir::Arena], device: DeviceId) -> Self {
        let mut needs = Self::default();
        for arena in arenas {
            if is_shareable(arena, device) {
                needs.shareable = next_offset(needs.shareable) + arena.bytes;
            } else {
                needs.private += arena.bytes;
            }
        }
        needs
    }

    pub(crate) fn total(self) -> u64 {
        self.shareable.saturating_add(self.private)
    }
}

/// Where an instance's arenas are.
pub(super) struct Housing {
    pub(super) needs: Needs,
    _own: Vec<Placed>,
    /// The number of the shared block that its addresses lie in.
    block: Option<u64>,
}

impl Housing {
    /// Gives every buffer in the arenas an address, in `block` where that can be.
    pub(super) fn new(
        arenas: &[ir::Arena],
        device: DeviceId,
        block: Option<&Block>,
        graph: &str,
        addresses: &mut Addresses,
    ) -> Result<Self> {
        let is_own = |arena: &&ir::Arena| block.is_none() || !is_shareable(arena, device);
        let own = (arenas.iter().filter(is_own)).map(|arena| reserve(arena, graph, addresses));
        let mut housing = Self {
            needs: Needs::of(arenas, device),
            _own: own.collect::<Result<_>>()?,
            block: None,
        };
        if let Some(block) = block {
            block.place(arenas, device, addresses);
            housing.moved_to(block);
        }
        Ok(housing)
    }

    pub(super) fn is_in(&self, block: &Block) -> bool {
        self.block == Some(block.number)
    }

    pub(super) fn moved_to(&mut self, block: &Block) {
        self.block = Some(block.number);
    }
}

impl Block {
    /// Lays the shareable arenas out from its start.
    pub(super) fn place(&self, arenas: &[ir::Arena], device: DeviceId, addresses: &mut Addresses) {
        let mut end = 0;
        for arena in arenas.iter().filter(|arena| is_shareable(arena, device)) {
            let start = next_offset(end);
            place_at(arena, self.placed.address + start, addresses);
            end = start + arena.bytes;
        }
    }
}

fn next_offset(end: u64) -> u64 {
    end.next_multiple_of(ir::Arena::ALIGNMENT)
}

fn peers(arena: &ir::Arena) -> impl Iterator<Item = DeviceId> {
    let peers = (arena.offsets.iter()).flat_map(|(buffer, _)| match &buffer.storage {
        Storage::Graph { peers, .. } => peers.as_slice(),
        Storage::Fixed(_) => &[],
    });
    peers.copied()
}

fn is_shareable(arena: &ir::Arena, device: DeviceId) -> bool {
    (arena.device, arena.kind) == (device, MemoryKind::Device) && peers(arena).next().is_none()
}

fn place_at(arena: &ir::Arena, start: u64, addresses: &mut Addresses) {
    for (buffer, offset) in &arena.offsets {
        addresses.insert(buffer, start + offset);
    }
}

fn reserve(arena: &ir::Arena, graph: &str, addresses: &mut Addresses) -> Result<Placed> {
    let mut peers: Vec<_> = peers(arena).collect();
    peers.sort_unstable();
    peers.dedup();
    let name = format!("the arena of graph {graph:?}");
    let placed = Device::of(arena.device).reserve(arena.bytes.max(1), arena.kind, &peers, &name)?;
    place_at(arena, placed.address, addresses);
    Ok(placed)
}
