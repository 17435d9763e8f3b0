//! A list that is cheap to copy.

use std::sync::Arc;

const CHUNK: usize = 128;

/// A list whose copies share their chunks until one of them writes there.
///
/// Instantiating copies a graph several times, and an update then changes a few nodes of each copy.
#[derive(Clone)]
pub(super) struct Chunked<T> {
    /// All are full, but for the last while there is no tail.
    shared: Vec<Arc<Vec<T>>>,
    /// Not shared, so that building pays for no reference count.
    tail: Vec<T>,
    len: usize,
}

impl<T: Clone> Chunked<T> {
    pub(super) const fn new() -> Self {
        Self {
            shared: Vec::new(),
            tail: Vec::new(),
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn push_with(&mut self, make: impl FnOnce() -> T) -> &mut T {
        if self.tail.len().is_multiple_of(CHUNK) {
            self.start_tail();
        }
        self.len += 1;
        push_in_place(&mut self.tail, make)
    }

    #[cold]
    fn start_tail(&mut self) {
        self.share();
        if let Some(unfinished) = self.shared.pop_if(|last| last.len() < CHUNK) {
            self.tail = Arc::unwrap_or_clone(unfinished);
        }
        self.tail.reserve_exact(CHUNK - self.tail.len());
    }

    /// Lets copies share the tail too.
    pub(super) fn share(&mut self) {
        if !self.tail.is_empty() {
            self.shared.push(Arc::new(std::mem::take(&mut self.tail)));
        }
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        match self.shared.get(index / CHUNK) {
            Some(chunk) => chunk.get(index % CHUNK),
            None => self.tail.get(index - self.shared.len() * CHUNK),
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        let before_tail = self.shared.len() * CHUNK;
        match self.shared.get_mut(index / CHUNK) {
            Some(chunk) => Arc::make_mut(chunk).get_mut(index % CHUNK),
            None => self.tail.get_mut(index - before_tail),
        }
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        let shared = self.shared.iter().map(|chunk| &**chunk);
        shared.chain([&self.tail]).flatten()
    }
}

/// Makes an item where it will stay. A plain `push` makes it on the stack, in case growing the list
/// panics, and the copy from there stalls on the stores that it has only just made.
#[inline(always)]
pub(super) fn push_in_place<T>(list: &mut Vec<T>, make: impl FnOnce() -> T) -> &mut T {
    while list.len() == list.capacity() {
        list.reserve(1);
    }
    list.push_mut(make())
}

#[cfg(test)]
mod tests {
    use super::{CHUNK, Chunked};

    #[test]
    fn a_write_to_one_copy_leaves_the_other_as_it_was() {
        let len = 2 * CHUNK + 3;
        let mut original = Chunked::new();
        (0..len).for_each(|item| _ = original.push_with(|| item));
        let mut copy = original.clone();
        (0..len).for_each(|index| *copy.get_mut(index).expect("in range") += 100);
        assert!(original.iter().copied().eq(0..len));
        assert!(copy.iter().copied().eq(100..100 + len));
        assert_eq!((copy.get(len), copy.get(len + CHUNK)), (None, None));
    }

    #[test]
    fn a_list_grows_on_from_a_tail_that_a_copy_shares() {
        let mut list = Chunked::new();
        let mut copies = Vec::new();
        for item in 0..2 * CHUNK + 3 {
            list.push_with(|| item);
            list.share();
            copies.push(list.clone());
        }
        for (last, copy) in copies.iter().enumerate() {
            assert!(copy.iter().copied().eq(0..=last));
            assert_eq!((copy.get(last), copy.get(last + 1)), (Some(&last), None));
        }
    }
}
