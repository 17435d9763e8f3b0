//! Counting this thread's use of the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

fn count_allocation(growth: isize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    LIVE.set(LIVE.get() + growth);
    PEAK.set(PEAK.get().max(LIVE.get()));
}

// SAFETY: each call goes to the system allocator unchanged, and the counters never allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count_allocation(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count_allocation(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Use {
    pub(crate) allocations: usize,
    /// The bytes still allocated at the end.
    pub(crate) kept: usize,
    pub(crate) peak: usize,
}

/// Runs `work`, and returns what it added to the heap from this thread.
pub(crate) fn watch<T>(work: impl FnOnce() -> T) -> (T, Use) {
    ALLOCATIONS.set(0);
    LIVE.set(0);
    PEAK.set(0);
    let result = work();
    let used = Use {
        allocations: ALLOCATIONS.get(),
        kept: LIVE.get().max(0).unsigned_abs(),
        peak: PEAK.get().unsigned_abs(),
    };
    (result, used)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn freed_memory_counts_towards_the_peak_only() {
        let (_kept, used) = watch(|| {
            drop(black_box(vec![0u8; 1000]));
            black_box(vec![1u8; 10])
        });
        let expected = Use {
            allocations: 2,
            kept: 10,
            peak: 1000,
        };
        assert_eq!(used, expected);
    }
}
