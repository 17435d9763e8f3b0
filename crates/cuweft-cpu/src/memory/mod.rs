//! Device memory: one address space for the process, with every access checked.

mod bytes;
mod error;
mod space;
mod storage;

use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) use bytes::{Bytes, Word};
pub use error::{AccessError, OutOfMemory, Place, Violation};
pub(crate) use space::{Extent, Label, Region, find, quoted};
pub(crate) use storage::Storage;

/// Copies and fills move this many bytes at a time.
const CHUNK: usize = 2048;

/// Zeroed device memory, aligned to 256 bytes and freed on drop.
#[derive(Debug)]
pub struct Allocation(Arc<Region>);

impl Allocation {
    /// Allocates `bytes` bytes, which may be none. Faults call them `name`, word for word.
    pub fn new(bytes: usize, name: &str) -> Result<Self, OutOfMemory> {
        let memory = Bytes::new(bytes).ok_or_else(|| OutOfMemory {
            bytes,
            name: name.into(),
        })?;
        Ok(Self(space::insert(
            name,
            Arc::new(Storage::new(memory)),
            0,
            bytes as u64,
        )))
    }

    /// Gives part of another allocation addresses of its own, so that it is checked on its own.
    pub(crate) fn within(address: u64, len: u64, name: &str) -> Result<Self, AccessError> {
        let whole = find(address, len)?;
        Ok(Self(space::insert(
            name,
            Arc::clone(&whole.storage),
            whole.position(address),
            len,
        )))
    }

    /// Gives it a name for faults, the first time.
    pub(crate) fn rename(&self, name: &str) {
        self.0.extent.name.given.get_or_init(|| quoted(name).into());
    }

    /// The device address of the first byte. It is not a host pointer.
    pub fn address(&self) -> u64 {
        self.0.extent.address
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.0.extent.len as usize
    }

    /// The host's view of the first byte: aligned to 256 bytes, and valid for reading and writing
    /// [`size`](Self::size) bytes while `self` lives and no device work conflicts.
    pub(crate) fn host_pointer(&self) -> NonNull<u8> {
        self.0.storage.bytes.pointer_to(self.0.offset)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        space::remove(&self.0.extent);
    }
}

/// Where the host finds `len` bytes at `address`; null if there are none.
pub(crate) fn host_pointer(address: u64, len: usize) -> Result<*mut u8, AccessError> {
    let found = locate(address, len)?;
    Ok(found.map_or(std::ptr::null_mut(), |(region, offset)| {
        region.storage.define(offset..offset + len);
        region.storage.bytes.pointer_to(offset).as_ptr()
    }))
}

/// The allocation that holds a range, and the range's position in its storage. An empty range needs none.
fn locate(address: u64, len: usize) -> Result<Option<(Arc<Region>, usize)>, AccessError> {
    if len == 0 {
        return Ok(None);
    }
    let region = find(address, len as u64)?;
    let offset = region.position(address);
    Ok(Some((region, offset)))
}

/// Tells the checker that a range holds no value until it is written.
pub(crate) fn undefine(address: u64, len: usize) -> Result<(), AccessError> {
    if let Some((region, offset)) = locate(address, len)? {
        region.storage.undefine(offset..offset + len);
    }
    Ok(())
}

/// Copies device memory at `address` into `out`.
pub fn read(address: u64, out: &mut [u8]) -> Result<(), AccessError> {
    if let Some((region, offset)) = locate(address, out.len())? {
        region.storage.bytes.read(offset, out);
    }
    Ok(())
}

/// Copies `data` into device memory at `address`.
pub fn write(address: u64, data: &[u8]) -> Result<(), AccessError> {
    if let Some((region, offset)) = locate(address, data.len())? {
        region.storage.bytes.write(offset, data);
        region.storage.define(offset..offset + data.len());
    }
    Ok(())
}

/// Copies `len` bytes within device memory. The ranges may overlap.
pub(crate) fn copy(destination: u64, source: u64, len: usize) -> Result<(), AccessError> {
    let Some(((to, to_offset), (from, from_offset))) =
        locate(destination, len)?.zip(locate(source, len)?)
    else {
        return Ok(());
    };
    let mut buffer = [0; CHUNK];
    let chunks = len.div_ceil(CHUNK);
    let backwards = to_offset > from_offset;
    for i in 0..chunks {
        let start = CHUNK * if backwards { chunks - 1 - i } else { i };
        let chunk = &mut buffer[..CHUNK.min(len - start)];
        let source = from_offset + start;
        from.storage.bytes.read(source, chunk);
        to.storage.bytes.write(to_offset + start, chunk);
        to.storage.inherit(
            to_offset + start,
            &from.storage,
            source..source + chunk.len(),
        );
    }
    Ok(())
}

/// Writes `pattern` `count` times over, starting at `address`.
pub(crate) fn fill(address: u64, pattern: &[u8], count: usize) -> Result<(), AccessError> {
    let len = pattern.len().saturating_mul(count);
    if let Some((region, offset)) = locate(address, len)? {
        region.storage.define(offset..offset + len);
        let chunk = pattern.repeat(CHUNK.div_ceil(pattern.len()).min(count));
        for start in (0..len).step_by(chunk.len()) {
            region
                .storage
                .bytes
                .write(offset + start, &chunk[..chunk.len().min(len - start)]);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(allocation: &Allocation) -> Vec<u8> {
        let mut bytes = vec![0; allocation.size()];
        read(allocation.address(), &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn copies_and_fills_match_a_vector_at_any_alignment() {
        let memory = Allocation::new(9001, "x").unwrap();
        let mut model: Vec<u8> = (0..9001u32).map(|i| (i % 251) as u8).collect();
        write(memory.address(), &model).unwrap();
        for (to, from, len) in [(3, 0, 8000), (1, 14, 5001), (8999, 2, 2), (9, 17, 3)] {
            copy(
                memory.address() + to as u64,
                memory.address() + from as u64,
                len,
            )
            .unwrap();
            model.copy_within(from..from + len, to);
            assert_eq!(contents(&memory), model);
        }
        fill(memory.address() + 5, &[1, 2, 3], 1500).unwrap();
        model[5..4505].copy_from_slice(&[1, 2, 3].repeat(1500));
        assert_eq!(contents(&memory), model);
    }

    #[test]
    fn bad_accesses_name_their_buffer() {
        let memory = Allocation::new(16, "`x`").unwrap();
        let address = memory.address();
        let message = |address| write(address, &[0; 4]).unwrap_err().to_string();
        let beyond = "out-of-bounds access: 4 bytes at offset 13 of `x` (16 bytes)";
        assert_eq!(message(address + 13), beyond);
        assert!(message(address - 4).contains("offset -4 of `x`"));
        assert!(message(0).ends_with("address 0x0, which is in no buffer"));
        drop(memory);
        assert_eq!(
            message(address),
            "use after free: 4 bytes at offset 0 of `x` (16 bytes)"
        );
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert_eq!(Allocation::new(1 << 60, "x").unwrap_err().bytes, 1 << 60);
    }
}
