//! Device memory with an address range of its own, which can be freed without waiting for any work.

use cuweft_backend::Result;

use super::{location, make_room};
use crate::context::Context;
use crate::driver::sys::{
    CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemAllocationProp, CUmemAllocationType,
};
use crate::driver::{self, Driver, output};

pub(super) struct Mapping {
    context: &'static Context,
    pub(super) address: u64,
    bytes: usize,
}

impl Mapping {
    /// `access` lists every device that may use it, its own included.
    pub(super) fn new(
        context: &'static Context,
        bytes: u64,
        access: &[CUmemAccessDesc],
    ) -> Result<Self> {
        let properties = CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(context.device),
            ..Default::default()
        };
        let (driver, least) = (
            context.enter()?,
            CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
        );
        // SAFETY: the pointers are valid for the call.
        let page = output(|page| unsafe {
            driver.cuMemGetAllocationGranularity(page, &properties, least)
        })?;
        let bytes = (bytes as usize).next_multiple_of(page);
        let address = make_room(context, |driver| map(driver, bytes, &properties))?;
        let mapping = Self {
            context,
            address,
            bytes,
        };
        // SAFETY: the range is mapped, and the list has that length.
        unsafe { driver.cuMemSetAccess(address, bytes, access.as_ptr(), access.len()) }?;
        Ok(mapping)
    }
}

fn map(
    driver: &Driver,
    bytes: usize,
    properties: &CUmemAllocationProp,
) -> Result<u64, driver::Error> {
    // SAFETY: the size is a whole number of pages. Mapped pages outlive their handle, and the range
    // is given back if they could not be mapped.
    unsafe {
        let pages = output(|pages| driver.cuMemCreate(pages, bytes, properties, 0))?;
        let mapped = output(|address| driver.cuMemAddressReserve(address, bytes, 0, 0, 0))
            .and_then(
                |address| match driver.cuMemMap(address, bytes, 0, pages, 0) {
                    Ok(()) => Ok(address),
                    Err(error) => driver.cuMemAddressFree(address, bytes).and(Err(error)),
                },
            );
        driver.cuMemRelease(pages)?;
        mapped
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: no work uses the memory.
        self.context.destroy(|driver| unsafe {
            driver.cuMemUnmap(self.address, self.bytes)?;
            driver.cuMemAddressFree(self.address, self.bytes)
        });
    }
}
