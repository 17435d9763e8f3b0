//! Device, pinned and managed memory, and arrays.
//!
//! Freeing never waits for the device. Large device memory is a [`mapping`], which goes at once;
//! what the driver would wait for goes to [`leftovers`]. The driver's pools would be simpler, but
//! batch memory operations refuse their memory.

mod array;
mod leftovers;
mod mapping;
mod texture;

use std::ptr::{self, NonNull};

use cuweft_backend::{Memory, Purpose, Result};
use cuweft_ir::{DeviceId, MemoryKind, View};

use crate::context::{Context, Handle};
use crate::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUdevice, CUdevice_attribute as Attribute,
    CUmemAccess_flags, CUmemAccessDesc, CUmemAttach_flags, CUmemLocation, CUmemLocationType,
    CUstream, CUstream_st,
};
use crate::driver::{self, Driver, output};
use crate::queue::{create_stream, is_ready};

pub(crate) use array::Array;
pub use array::{ArrayShape, Channel, TexelFormat};
use leftovers::Leftovers;
pub(crate) use leftovers::{Leftover, destroy_if_idle, make_room};
use mapping::Mapping;
pub use texture::{Addressing, Filter, Sampling, Texture};

/// From this size on, rounding up to whole pages wastes little.
const LEAST_MAPPED_BYTES: u64 = 8 << 20;

/// What one device allocates with.
pub(crate) struct Heap {
    /// Carries zeroing, frees, and the host's reads and writes, apart from the user's work.
    pub(crate) stream: Handle<CUstream_st>,
    pub(crate) leftovers: Leftovers,
}

impl Heap {
    /// The device's context is current.
    pub(crate) fn new(driver: &Driver) -> Result<Self> {
        Ok(Self {
            stream: create_stream(driver)?,
            leftovers: Leftovers::default(),
        })
    }
}

pub(crate) fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device,
    }
}

/// Leave for these devices to read and write.
pub(crate) fn access_for(
    context: &'static Context,
    devices: &[DeviceId],
) -> Result<Vec<CUmemAccessDesc>> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = |&id| {
        Ok(CUmemAccessDesc {
            location: location(context.of(Some(id))?.device),
            flags,
        })
    };
    devices.iter().map(access).collect()
}

/// Submits work to the heap's stream and waits for it.
fn run_aside(
    context: &Context,
    submit: impl FnOnce(&Driver, CUstream) -> Result<(), driver::Error>,
) -> Result<()> {
    let (driver, stream) = (context.enter()?, context.heap.stream.0);
    submit(&driver, stream)?;
    // SAFETY: the stream lives as long as the context.
    let waited = unsafe { driver.cuStreamSynchronize(stream) };
    // The caller releases the memory on an error, so the work must be over even if the wait failed.
    // SAFETY: as above.
    let is_busy = || is_ready(unsafe { driver.cuStreamQuery(stream) }).is_ok_and(|ready| !ready);
    while waited.is_err() && is_busy() {
        std::thread::yield_now();
    }
    Ok(waited?)
}

/// Linear memory. Under unified addressing, the host finds pinned and managed memory at its device
/// address.
pub(crate) struct Allocation {
    context: &'static Context,
    address: u64,
    bytes: u64,
    kind: MemoryKind,
    mapping: Option<Mapping>,
}

impl Allocation {
    pub(crate) fn new(
        context: &'static Context,
        bytes: u64,
        kind: MemoryKind,
        purpose: Purpose<'_>,
    ) -> Result<Self> {
        if kind == MemoryKind::Managed {
            // Without it, the host crashes on touching any managed memory while any kernel runs.
            let concurrent = Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
            context.require(
                "managed memory that the host can use while kernels run",
                concurrent,
            )?;
        }
        let mapping = match (kind, purpose) {
            (MemoryKind::Device, Purpose::Buffer) => mapping_if_better(context, bytes, &[])?,
            (MemoryKind::Device, Purpose::Graph { peers }) => {
                mapping_if_better(context, bytes, peers)?
            }
            _ => None,
        };
        let at_hand = mapping.as_ref().map(|mapping| mapping.address);
        let address = match at_hand.or_else(|| context.heap.leftovers.reuse(kind, bytes)) {
            Some(address) => address,
            None => make_room(context, |driver| obtain(driver, bytes as usize, kind))?,
        };
        let allocation = Self {
            context,
            address,
            bytes,
            kind,
            mapping,
        };
        if purpose == Purpose::Buffer {
            allocation.zero()?;
        }
        Ok(allocation)
    }

    fn zero(&self) -> Result<()> {
        let bytes = self.bytes as usize;
        if self.kind == MemoryKind::Pinned {
            // SAFETY: the memory is the host's, and nothing else knows it yet.
            unsafe { host_pointer(self.address).write_bytes(0, bytes) };
            return Ok(());
        }
        // SAFETY: the memory has that size.
        run_aside(self.context, |driver, stream| unsafe {
            driver.cuMemsetD8Async(self.address, 0, bytes, stream)
        })
    }
}

/// A mapping, if the memory is large or other devices must reach it.
fn mapping_if_better(
    context: &'static Context,
    bytes: u64,
    peers: &[DeviceId],
) -> Result<Option<Mapping>> {
    let can_map = Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    if !peers.is_empty() {
        context.require("sharing a buffer with another GPU", can_map)?;
    } else if bytes < LEAST_MAPPED_BYTES || context.attribute(can_map)? == 0 {
        return Ok(None);
    }
    let access = access_for(context, &[&[context.info.id], peers].concat())?;
    Mapping::new(context, bytes, &access).map(Some)
}

fn obtain(driver: &Driver, bytes: usize, kind: MemoryKind) -> Result<u64, driver::Error> {
    // SAFETY: the pointers are valid for the calls.
    unsafe {
        match kind {
            MemoryKind::Device => output(|address| driver.cuMemAlloc_v2(address, bytes)),
            MemoryKind::Pinned => {
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                output(|pointer| driver.cuMemHostAlloc(pointer, bytes, flags))
                    .map(|pointer| pointer as u64)
            }
            MemoryKind::Managed => {
                let flags = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0;
                output(|address| driver.cuMemAllocManaged(address, bytes, flags))
            }
            MemoryKind::Array => unreachable!("an array is not linear memory"),
        }
    }
}

pub(crate) fn host_pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Memory for Allocation {
    fn address(&self) -> u64 {
        self.address
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        NonNull::new(host_pointer(self.address)).filter(|_| self.kind != MemoryKind::Device)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            self.context
                .heap
                .leftovers
                .push_memory(self.kind, self.bytes, self.address);
        }
    }
}

/// # Safety
/// As for [`cuweft_backend::Device::read`].
pub(crate) unsafe fn read(context: &Context, from: &View, to: &mut [u8]) -> Result<()> {
    let (host, bytes) = (to.as_mut_ptr(), to.len());
    let from_array = Array::whole(from)?.map(|array| array.copy_to_host(host));
    // SAFETY: both ends have that length, and the copy is over before the slice is given back.
    run_aside(context, |driver, stream| unsafe {
        match from_array {
            Some(copy) => driver.cuMemcpy3DAsync_v2(&copy, stream),
            None => driver.cuMemcpyDtoHAsync_v2(host.cast(), from.start(), bytes, stream),
        }
    })
}

/// # Safety
/// As for [`cuweft_backend::Device::write`].
pub(crate) unsafe fn write(context: &Context, to: &View, from: &[u8]) -> Result<()> {
    let to_array = Array::whole(to)?.map(|array| array.copy_from_host(from.as_ptr()));
    // SAFETY: both ends have that length, and the copy is over before the slice is given back.
    run_aside(context, |driver, stream| unsafe {
        match to_array {
            Some(copy) => driver.cuMemcpy3DAsync_v2(&copy, stream),
            None => {
                driver.cuMemcpyHtoDAsync_v2(to.start(), from.as_ptr().cast(), from.len(), stream)
            }
        }
    })
}
