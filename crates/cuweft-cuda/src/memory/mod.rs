//! Device, pinned and managed memory, and arrays.
//!
//! Freeing never waits for the device. Device memory comes from a pool, whose frees do not wait;
//! what the driver would wait for goes to [`leftovers`].

mod array;
mod leftovers;
mod texture;

use std::ptr::{self, NonNull};

use cuweft_backend::{Memory, Purpose, Result};
use cuweft_ir::{DeviceId, MemoryKind, View};

use crate::context::{Context, Handle, attribute};
use crate::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUdevice, CUdevice_attribute as Attribute,
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationType, CUmemAttach_flags, CUmemLocation,
    CUmemLocationType, CUmemPool_attribute, CUmemPoolHandle_st, CUmemPoolProps, CUstream,
    CUstream_st,
};
use crate::driver::{self, Driver, output};
use crate::queue::create_stream;

pub(crate) use array::Array;
pub use array::{ArrayShape, Channel, TexelFormat};
use leftovers::Leftovers;
pub(crate) use leftovers::{Leftover, make_room};
pub use texture::{Addressing, Filter, Sampling, Texture};

/// Freed memory that a pool keeps for the next allocation rather than giving it back.
const POOL_SLACK_BYTES: u64 = 64 << 20;

/// What one device allocates with.
pub(crate) struct Heap {
    /// Carries allocations, and the host's reads and writes, apart from the user's work.
    stream: Handle<CUstream_st>,
    /// `None` on the few devices without pools.
    pool: Option<Handle<CUmemPoolHandle_st>>,
    pub(crate) leftovers: Leftovers,
}

impl Heap {
    /// The device's context is current.
    pub(crate) fn new(driver: &Driver, device: CUdevice) -> Result<Self> {
        let has_pools = attribute(
            driver,
            device,
            Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
        )? != 0;
        let pool = has_pools.then(|| create_pool(driver, device)).transpose()?;
        Ok(Self {
            stream: create_stream(driver)?,
            pool,
            leftovers: Leftovers::default(),
        })
    }
}

fn create_pool(driver: &Driver, device: CUdevice) -> Result<Handle<CUmemPoolHandle_st>> {
    let (properties, mut slack) = (pool_properties(device), POOL_SLACK_BYTES);
    let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are valid for the calls, and the threshold is a 64-bit number.
    unsafe {
        let pool = output(|pool| driver.cuMemPoolCreate(pool, &properties))?;
        driver.cuMemPoolSetAttribute(pool, threshold, (&raw mut slack).cast())?;
        Ok(Handle(pool))
    }
}

fn location(device: CUdevice) -> CUmemLocation {
    CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device,
    }
}

/// Ordinary memory of one device, for a pool or a memory node.
pub(crate) fn pool_properties(device: CUdevice) -> CUmemPoolProps {
    CUmemPoolProps {
        allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        ..Default::default()
    }
}

pub(crate) fn peer_access(
    context: &'static Context,
    peers: &[DeviceId],
) -> Result<Vec<CUmemAccessDesc>> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access = |&peer| {
        Ok(CUmemAccessDesc {
            location: location(context.of(Some(peer))?.device),
            flags,
        })
    };
    peers.iter().map(access).collect()
}

/// Submits work to the heap's stream and waits for it.
fn run_aside(
    context: &Context,
    submit: impl FnOnce(&Driver, CUstream) -> Result<(), driver::Error>,
) -> Result<()> {
    let (driver, stream) = (context.enter()?, context.heap.stream.0);
    submit(&driver, stream)?;
    // SAFETY: the stream lives as long as the context.
    Ok(unsafe { driver.cuStreamSynchronize(stream) }?)
}

/// Linear memory. Under unified addressing, the host finds pinned and managed memory at its device
/// address.
pub(crate) struct Allocation {
    context: &'static Context,
    address: u64,
    bytes: u64,
    kind: MemoryKind,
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
        let address = match context.heap.leftovers.reuse(kind, bytes) {
            Some(address) => address,
            None => make_room(context, |driver| {
                obtain(context, driver, bytes as usize, kind)
            })?,
        };
        let allocation = Self {
            context,
            address,
            bytes,
            kind,
        };
        match purpose {
            Purpose::Buffer => allocation.zero()?,
            Purpose::Graph { peers } => allocation.share_with(peers)?,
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

    /// Also waits for the pool, so that the memory is ready for every queue.
    fn share_with(&self, peers: &[DeviceId]) -> Result<()> {
        if self.kind == MemoryKind::Device && !peers.is_empty() {
            let feature = "memory pools, which sharing a buffer with another GPU needs";
            self.context.require(
                feature,
                Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            )?;
        }
        let access = peer_access(self.context, peers)?;
        run_aside(self.context, |driver, _| match self.pool() {
            // SAFETY: the list has that length.
            Some(pool) if !access.is_empty() => unsafe {
                driver.cuMemPoolSetAccess(pool.0, access.as_ptr(), access.len())
            },
            _ => Ok(()),
        })
    }

    fn pool(&self) -> Option<&Handle<CUmemPoolHandle_st>> {
        self.context
            .heap
            .pool
            .as_ref()
            .filter(|_| self.kind == MemoryKind::Device)
    }
}

fn obtain(
    context: &Context,
    driver: &Driver,
    bytes: usize,
    kind: MemoryKind,
) -> Result<u64, driver::Error> {
    let Heap { stream, pool, .. } = &context.heap;
    // SAFETY: the pointers are valid for the calls, and the pool and stream live as long as the context.
    unsafe {
        match (kind, pool) {
            (MemoryKind::Device, Some(pool)) => {
                output(|address| driver.cuMemAllocFromPoolAsync(address, bytes, pool.0, stream.0))
            }
            (MemoryKind::Device, None) => output(|address| driver.cuMemAlloc_v2(address, bytes)),
            (MemoryKind::Pinned, _) => {
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                output(|pointer| driver.cuMemHostAlloc(pointer, bytes, flags))
                    .map(|pointer| pointer as u64)
            }
            (MemoryKind::Managed, _) => {
                let flags = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0;
                output(|address| driver.cuMemAllocManaged(address, bytes, flags))
            }
            (MemoryKind::Array, _) => unreachable!("an array is not linear memory"),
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
        let &mut Self {
            context,
            address,
            bytes,
            kind,
        } = self;
        if self.pool().is_none() {
            return context
                .heap
                .leftovers
                .push(Leftover::Memory { address, kind }, bytes);
        }
        // SAFETY: no work uses the memory.
        context.destroy(|driver| unsafe { driver.cuMemFreeAsync(address, context.heap.stream.0) });
    }
}

/// The address of a view whose buffer is placed.
pub(crate) fn placed_address(view: &View) -> u64 {
    view.buffer.placed().map_or(0, |placed| placed.address) + view.offset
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
            None => driver.cuMemcpyDtoHAsync_v2(host.cast(), placed_address(from), bytes, stream),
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
            None => driver.cuMemcpyHtoDAsync_v2(
                placed_address(to),
                from.as_ptr().cast(),
                from.len(),
                stream,
            ),
        }
    })
}

/// Gives back what has been freed and is still kept, as far as that takes no wait for the user's work.
pub(crate) fn trim(context: &Context) -> Result<()> {
    leftovers::destroy_if_idle(context)?;
    trim_pool(context)
}

fn trim_pool(context: &Context) -> Result<()> {
    // The pool counts a free only once the host has seen it finish.
    run_aside(context, |_, _| Ok(()))?;
    if let Some(pool) = &context.heap.pool {
        // SAFETY: the pool lives as long as the context.
        unsafe { context.enter()?.cuMemPoolTrimTo(pool.0, 0) }?;
    }
    Ok(())
}
