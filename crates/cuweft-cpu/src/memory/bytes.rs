//! Memory that many threads read and write at once.
//!
//! Kernels may race, so every access is a relaxed atomic one. That costs no more than a plain
//! scalar access, and everything outside this file stays safe code.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

/// The alignment of every allocation, as on a GPU.
pub(super) const ALIGNMENT: usize = 256;

/// An atomic integer, seen through 64-bit values.
///
/// # Safety
///
/// Every bit pattern is valid for the type, it has interior mutability throughout, and its
/// alignment divides [`ALIGNMENT`].
pub(crate) unsafe trait Word: Sized {
    fn get(&self) -> u64;
    fn set(&self, value: u64);
    /// Replaces the value in one atomic step, and returns the old one.
    fn modify(&self, new: impl Fn(u64) -> u64) -> u64;

    #[inline(always)]
    fn get_signed(&self) -> u64 {
        let unused = 64 - 8 * size_of::<Self>();
        ((self.get() << unused) as i64 >> unused) as u64
    }

    #[inline(always)]
    fn get_extended(&self, is_signed: bool) -> u64 {
        if is_signed {
            self.get_signed()
        } else {
            self.get()
        }
    }
}

macro_rules! words {
    ($($atomic:ty),*) => {$(
        // SAFETY: the standard atomic integers are all that the trait asks for.
        unsafe impl Word for $atomic {
            #[inline(always)]
            fn get(&self) -> u64 {
                self.load(Relaxed).into()
            }

            #[inline(always)]
            fn set(&self, value: u64) {
                self.store(value as _, Relaxed);
            }

            #[inline(always)]
            fn modify(&self, new: impl Fn(u64) -> u64) -> u64 {
                self.update(AcqRel, Acquire, |old| new(old.into()) as _).into()
            }
        }
    )*};
}
words!(AtomicU8, AtomicU16, AtomicU32, AtomicU64);

/// A zeroed, aligned block of host memory.
#[derive(Debug)]
pub(crate) struct Bytes {
    block: NonNull<u8>,
    layout: Layout,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: `Bytes` owns its block, which it only touches through atomics.
unsafe impl Send for Bytes {}
// SAFETY: as for `Send`.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// Returns `None` when the host has no room.
    pub(crate) fn new(len: usize) -> Option<Self> {
        // Aligning by hand keeps the allocator on `calloc`, which leaves pages untouched.
        let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout's size is at least `ALIGNMENT`, so not zero.
        let block = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        let padding = block.addr().get().wrapping_neg() % ALIGNMENT;
        // SAFETY: the padding is less than the `ALIGNMENT` spare bytes in the block.
        let start = unsafe { block.add(padding) };
        Some(Self {
            block,
            layout,
            start,
            len,
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn pointer_to(&self, offset: usize) -> NonNull<u8> {
        self.start
            .map_addr(|address| address.saturating_add(offset))
    }

    /// The whole words that the memory holds.
    #[inline(always)]
    pub(crate) fn words<W: Word>(&self) -> &[W] {
        // SAFETY: the range is initialized, aligned and alive as long as `self`; `Word` promises
        // that any bits are a valid `W` and may change behind a shared reference.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len / size_of::<W>()) }
    }

    /// The range as loose bytes, whole 64-bit words, and loose bytes again.
    fn split(&self, offset: usize, len: usize) -> (&[AtomicU8], &[AtomicU64], &[AtomicU8]) {
        let bytes = &self.words()[offset..offset + len];
        let (head, rest) = bytes.split_at((offset.wrapping_neg() % 8).min(len));
        let words = self.words().get(offset.div_ceil(8)..).unwrap_or_default();
        (head, &words[..rest.len() / 8], &rest[rest.len() / 8 * 8..])
    }

    /// Panics if the range is out of bounds.
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        let (head, words, tail) = self.split(offset, out.len());
        let (out_head, rest) = out.split_at_mut(head.len());
        let (out_words, out_tail) = rest.as_chunks_mut();
        for (out, word) in out_words.iter_mut().zip(words) {
            *out = word.get().to_ne_bytes();
        }
        for (out, byte) in out_head
            .iter_mut()
            .chain(out_tail)
            .zip(head.iter().chain(tail))
        {
            *out = byte.load(Relaxed);
        }
    }

    /// Panics if the range is out of bounds.
    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        let (head, words, tail) = self.split(offset, data.len());
        let (data_head, rest) = data.split_at(head.len());
        let (data_words, data_tail) = rest.as_chunks();
        for (data, word) in data_words.iter().zip(words) {
            word.set(u64::from_ne_bytes(*data));
        }
        for (data, byte) in data_head
            .iter()
            .chain(data_tail)
            .zip(head.iter().chain(tail))
        {
            byte.store(*data, Relaxed);
        }
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Self::new(0).unwrap_or_else(|| alloc::handle_alloc_error(Layout::new::<[u8; ALIGNMENT]>()))
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: the block came from `alloc_zeroed` with this layout, and nothing borrows it now.
        unsafe { alloc::dealloc(self.block.as_ptr(), self.layout) }
    }
}
