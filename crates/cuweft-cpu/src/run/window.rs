//! From addresses to bytes. An access finds the window that its first lane falls in, and then tests
//! all lanes against that window at once.

use std::fmt::Display;
use std::sync::Arc;

use cuweft_ptx::Space;

use super::grid::Grid;
use crate::check::Target;
use crate::lanes::{LANES, Row, bits};
use crate::memory::{self, AccessError, Bytes, Extent, Place, Region, Violation};
use crate::program::{ORIGIN, rank_of, space_of, window, within_block};
use crate::threads::Span;

/// The allocations that a worker has touched in this launch, by rising address.
#[derive(Default)]
pub(super) struct Regions(Vec<Arc<Region>>);

impl Regions {
    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    #[inline(always)]
    fn get(
        &mut self,
        address: u64,
        bytes: u64,
        is_checked: bool,
    ) -> Result<&Arc<Region>, AccessError> {
        let after = self
            .0
            .partition_point(|region| region.extent.address <= address);
        if after > 0 && self.0[after - 1].extent.holds(address, bytes) {
            return Ok(&self.0[after - 1]);
        }
        self.add(after, address, bytes, is_checked)
    }

    #[inline(never)]
    fn add(
        &mut self,
        after: usize,
        address: u64,
        bytes: u64,
        is_checked: bool,
    ) -> Result<&Arc<Region>, AccessError> {
        let region = memory::find(address, bytes)?;
        if !is_checked {
            // Nothing records which bytes this launch writes.
            region
                .storage
                .define(region.offset..region.offset + region.extent.len as usize);
        }
        self.0.insert(after, region);
        Ok(&self.0[after])
    }
}

/// The memory that a block can reach.
pub(super) struct Reach<'a> {
    pub(super) grid: &'a Grid<'a>,
    pub(super) regions: &'a mut Regions,
    pub(super) parameters: &'a Bytes,
    pub(super) shared: &'a Bytes,
    pub(super) rank: usize,
    pub(super) local: &'a Bytes,
    /// The local memory that the running call and its callers own.
    pub(super) stack_bytes: usize,
}

/// One buffer or variable, as a range of generic addresses.
pub(super) struct Window<'a> {
    pub(super) bytes: &'a Bytes,
    pub(super) target: Target<'a>,
    name: &'a dyn Display,
    address: u64,
    len: u64,
    /// Where `address` lies in `bytes` for thread 0, and how much further for each next thread.
    offset: usize,
    stride: usize,
}

/// Evenly spaced places in some memory, one for each thread of a span.
pub(super) struct Stride<'a> {
    pub(super) bytes: &'a Bytes,
    pub(super) first: usize,
    pub(super) step: isize,
}

impl Reach<'_> {
    /// The window that holds `bytes` bytes at a generic address, which must be aligned to as many.
    #[inline(always)]
    pub(super) fn find(&mut self, address: u64, bytes: u64) -> Result<Window<'_>, AccessError> {
        let private = |space, name: &'static dyn Display, bytes, len: usize, stride| Window {
            bytes,
            target: Target::Private,
            name,
            address: window(space) + ORIGIN,
            len: len as u64,
            offset: 0,
            stride,
        };
        let program = self.grid.program;
        let found = match space_of(address) {
            Space::Shared => self.shared_window(address),
            Space::Local => private(
                Space::Local,
                &"local memory",
                self.local,
                self.stack_bytes,
                program.stack_bytes,
            ),
            Space::Param => private(
                Space::Param,
                &"the parameters",
                self.parameters,
                program.parameter_bytes,
                0,
            ),
            _ => {
                let region = self.regions.get(address, bytes, self.grid.launch.checked)?;
                let Region {
                    extent,
                    storage,
                    offset,
                } = &**region;
                Window {
                    bytes: &storage.bytes,
                    target: Target::Global(region),
                    name: &extent.name,
                    address: extent.address,
                    len: extent.len,
                    offset: *offset,
                    stride: 0,
                }
            }
        };
        let offset = address.wrapping_sub(found.address);
        if offset > found.len || bytes > found.len - offset {
            Err(found.refuse(Violation::OutOfBounds, address, bytes))
        } else if address & (bytes - 1) != 0 {
            Err(found.refuse(Violation::Misaligned, address, bytes))
        } else {
            Ok(found)
        }
    }

    fn shared_window(&self, address: u64) -> Window<'_> {
        let grid = self.grid;
        let variable = grid
            .program
            .shared
            .nearest(within_block(address), &grid.dynamic_shared);
        let Extent {
            name,
            address: start,
            len,
        } = &variable.extent;
        let rank = rank_of(address).map_or(self.rank, |rank| rank as usize);
        let exists = rank < grid.cluster_blocks;
        Window {
            bytes: self.shared,
            target: if grid.program.shared.reserved == Some(*start) {
                Target::Reserved
            } else {
                Target::Shared
            },
            name: if exists {
                name
            } else {
                &"a block beyond the cluster"
            },
            address: address - within_block(address) + start,
            len: if exists { *len } else { 0 },
            offset: rank * grid.shared_stride + variable.offset,
            stride: 0,
        }
    }
}

impl Window<'_> {
    /// The places of `threads`, if all are valid. The first thread's `address` is known to be, and
    /// each next one's is `step` further.
    #[inline(always)]
    pub(super) fn stride(
        &self,
        address: u64,
        step: i64,
        bytes: u64,
        threads: Span,
    ) -> Option<Stride<'_>> {
        let distance = step.checked_mul((threads.len() - 1).into())?;
        let last = (address - self.address).checked_add_signed(distance)?;
        (last <= self.len - bytes && step.cast_unsigned() & (bytes - 1) == 0).then(|| Stride {
            bytes: self.bytes,
            first: self.position(address, threads.first() as usize),
            step: step as isize + self.stride as isize,
        })
    }

    /// Each lane's position in [`Self::bytes`], and the lanes for which it is valid.
    #[inline(always)]
    pub(super) fn locate(&self, addresses: &Row, bytes: u64, warp: usize) -> (Row, u32) {
        let offsets = Row::from_fn(|lane| addresses[lane].wrapping_sub(self.address));
        let last = self.len - bytes;
        let valid = offsets.lanes_where(|offset| (offset <= last) & (offset & (bytes - 1) == 0));
        let mut positions = Row::from_fn(|lane| offsets[lane].wrapping_add(self.offset as u64));
        if self.stride != 0 {
            for lane in bits(valid) {
                positions[lane] += ((warp * LANES + lane) * self.stride) as u64;
            }
        }
        (positions, valid)
    }

    /// The position of the first lane, if all 32 take consecutive pieces of the window.
    #[inline(always)]
    pub(super) fn consecutive(&self, addresses: &Row, bytes: u64) -> Option<usize> {
        let offset = addresses[0].wrapping_sub(self.address);
        let last = self.len.checked_sub(bytes * LANES as u64)?;
        let fits = self.stride == 0 && offset <= last && offset & (bytes - 1) == 0;
        (fits && addresses.rises_by(bytes.trailing_zeros())).then(|| self.offset + offset as usize)
    }

    /// One thread's position in [`Self::bytes`] for an address in the window.
    pub(super) fn position(&self, address: u64, thread: usize) -> usize {
        self.offset + thread * self.stride + (address - self.address) as usize
    }

    /// The place at a position in [`Self::bytes`], in a window that all threads share.
    pub(super) fn place_of_position(&self, position: u64) -> Place {
        self.place(self.address + (position - self.offset as u64))
    }

    fn place(&self, address: u64) -> Place {
        Place {
            buffer: self.name.to_string(),
            size: self.len,
            offset: address.wrapping_sub(self.address) as i64,
        }
    }

    #[cold]
    fn refuse(&self, violation: Violation, address: u64, bytes: u64) -> AccessError {
        AccessError {
            violation,
            address,
            bytes,
            place: Some(self.place(address)),
        }
    }
}
