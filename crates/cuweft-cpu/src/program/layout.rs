//! Where the state spaces lie among generic addresses, and the variables within shared memory.
//!
//! Shared, local and parameter addresses are 32 bits wide, and become generic by adding a window's
//! start. Constants live in global memory, above all the windows.

use std::sync::{Arc, LazyLock};

use cuweft_ptx::code::AddressOp;
use cuweft_ptx::semantics::Consumer;
use cuweft_ptx::syntax::Linkage;
use cuweft_ptx::{Space, Type, Variable};

use crate::compute::{AcrossLanes, Compute};
use crate::memory::{Extent, Label, quoted};
use crate::pattern::Rule;

const SHARED_WINDOW: u64 = 1 << 40;
const LOCAL_WINDOW: u64 = 2 << 40;
const PARAM_WINDOW: u64 = 3 << 40;
pub(crate) const FUNCTION_WINDOW: u64 = 4 << 40;

/// The address of the first byte of local memory and of the parameters, so that null is in neither.
pub(crate) const ORIGIN: u64 = 0x1000;
/// From this bit up, a shared address holds 0 for the block's own memory, or else a rank plus 1.
const RANK_SHIFT: u32 = 27;
/// Frames are aligned to this.
pub(crate) const FRAME_ALIGNMENT: usize = 64;

/// A block's shared memory, static and dynamic together.
pub(crate) const MAX_SHARED_BYTES: usize = 1 << 20;
/// A thread's local memory.
pub(crate) const MAX_STACK_BYTES: usize = 512 << 10;
/// A kernel's parameters, as on a GPU.
pub(crate) const MAX_PARAMETER_BYTES: usize = 32_764;
/// The values that a thread holds at once, over all its calls.
pub(crate) const MAX_REGISTERS: usize = 1 << 15;

const RESERVED_SHARED_BYTES: u64 = 512;
const DYNAMIC_SHARED: u64 = 1 << (RANK_SHIFT - 1);
/// Unused addresses around each shared variable, so that an overrun misses the next one.
const SHARED_GAP: u64 = 8 << 10;

/// The generic address of a state space's address 0.
#[inline]
pub(crate) fn window(space: Space) -> u64 {
    match space {
        Space::Shared => SHARED_WINDOW,
        Space::Local => LOCAL_WINDOW,
        Space::Param => PARAM_WINDOW,
        Space::Global | Space::Const | Space::Reg | Space::Tex => 0,
    }
}

/// The state space that a generic address lies in.
#[inline]
pub(crate) fn space_of(address: u64) -> Space {
    match address >> 32 << 32 {
        SHARED_WINDOW => Space::Shared,
        LOCAL_WINDOW => Space::Local,
        PARAM_WINDOW => Space::Param,
        _ => Space::Global,
    }
}

/// The rank of the block that a shared address was mapped to, if it was.
pub(crate) fn rank_of(address: u64) -> Option<u64> {
    u64::from(address as u32 >> RANK_SHIFT).checked_sub(1)
}

/// A shared address less its window and rank.
pub(crate) fn within_block(address: u64) -> u64 {
    address % (1 << RANK_SHIFT)
}

/// What `op` makes of an address and a rank, which but for `mapa` is the block's own.
pub(super) fn translation(op: AddressOp) -> (Box<dyn Compute>, Rule) {
    let rebased = |start: u64, space| {
        let ty = if window(space) == 0 {
            Type::U64
        } else {
            Type::U32
        };
        let mask = ty.extend(u64::MAX);
        let function = AcrossLanes.simple(move |[address]| start | address & mask);
        (function, Rule::resized(ty, Type::U64))
    };
    let irregular = match op {
        AddressOp::ToGeneric(space) => return rebased(window(space), space),
        AddressOp::FromGeneric(space) => return rebased(0, space),
        AddressOp::IsIn(space) => AcrossLanes.costly(move |[address, ..]| {
            let is_remote = space == Space::Shared && rank_of(address).is_some();
            (space_of(address) == space && !is_remote).into()
        }),
        AddressOp::IsInCluster => {
            AcrossLanes.costly(|[address, ..]| (space_of(address) == Space::Shared).into())
        }
        AddressOp::MapToRank => AcrossLanes.costly(|[address, rank, ..]| {
            let field = (rank & 0xffff_ffff).min(30) + 1;
            address >> 32 << 32 | field << RANK_SHIFT | within_block(address)
        }),
        AddressOp::Rank => AcrossLanes.costly(|[address, own, ..]| rank_of(address).unwrap_or(own)),
    };
    (irregular, Rule::None)
}

/// A shared variable's addresses, and where its bytes lie in a block's shared memory.
pub(crate) struct SharedVariable {
    pub(crate) extent: Extent,
    pub(crate) offset: usize,
}

#[derive(Default)]
pub(crate) struct SharedLayout {
    /// The static variables, by rising address.
    variables: Vec<SharedVariable>,
    pub(crate) static_bytes: usize,
    /// The address of the memory that a GPU reserves in each block, if the kernel uses it.
    pub(crate) reserved: Option<u64>,
}

impl SharedLayout {
    /// Gives `variable` an address, if there is room.
    pub(super) fn place(&mut self, variable: &Variable) -> Option<u64> {
        if variable.linkage == Some(Linkage::Extern) {
            return Some(DYNAMIC_SHARED);
        }
        let end = self
            .variables
            .last()
            .map_or(0, |last| last.extent.address + last.extent.len);
        let address = end.next_multiple_of(SHARED_GAP) + SHARED_GAP;
        let len = variable.size();
        // No access is wider than 32 bytes, or than the variable.
        let offset = self
            .static_bytes
            .next_multiple_of(len.next_power_of_two().min(32) as usize);
        if offset as u64 + len > MAX_SHARED_BYTES as u64
            || address + len + SHARED_GAP > DYNAMIC_SHARED
        {
            return None;
        }
        self.static_bytes = offset + len as usize;
        let extent = Extent {
            name: Label::new(&quoted(&variable.name)),
            address,
            len,
        };
        self.variables.push(SharedVariable { extent, offset });
        Some(address)
    }

    pub(super) fn reserve(&mut self) {
        if self.reserved.is_none() {
            let variable = Variable::new(Space::Shared, Type::B8, "reserved shared memory");
            self.reserved = self.place(&Variable {
                dims: vec![Some(RESERVED_SHARED_BYTES)],
                ..variable
            });
        }
    }

    pub(crate) fn dynamic(&self, bytes: u32) -> SharedVariable {
        static NAME: LazyLock<Arc<Label>> = LazyLock::new(|| Label::new("dynamic shared memory"));
        let extent = Extent {
            name: NAME.clone(),
            address: DYNAMIC_SHARED,
            len: bytes.into(),
        };
        SharedVariable {
            extent,
            offset: self.static_bytes.next_multiple_of(32),
        }
    }

    /// The variable that `address` is in or near.
    pub(crate) fn nearest<'a>(
        &'a self,
        address: u64,
        dynamic: &'a SharedVariable,
    ) -> &'a SharedVariable {
        let after = self
            .variables
            .partition_point(|v| v.extent.address <= address + SHARED_GAP / 2);
        let before = self.variables.get(after.saturating_sub(1));
        before
            .filter(|v| v.extent.distance(address) < dynamic.extent.distance(address))
            .unwrap_or(dynamic)
    }
}
