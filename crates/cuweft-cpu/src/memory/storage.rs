//! An allocation's bytes, and which of them hold no value yet.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Bytes;

#[derive(Debug)]
pub(crate) struct Storage {
    pub(crate) id: u64,
    pub(crate) bytes: Bytes,
    /// A bit for each byte. It exists only once the checker has called some byte undefined.
    undefined: OnceLock<Box<[AtomicU64]>>,
}

/// The words of a bitmap that `range` touches, with its bits in each.
#[inline]
fn pieces(map: &[AtomicU64], range: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
    (range.start / 64..range.end.div_ceil(64)).map(move |word| {
        let below = |position: usize| {
            !u64::MAX.unbounded_shl(position.saturating_sub(64 * word).min(64) as u32)
        };
        (&map[word], below(range.end) & !below(range.start))
    })
}

impl Storage {
    pub(super) fn new(bytes: Bytes) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            bytes,
            undefined: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn may_be_undefined(&self) -> bool {
        self.undefined.get().is_some()
    }

    pub(super) fn undefine(&self, range: Range<usize>) {
        let new = || {
            (0..self.bytes.len().div_ceil(64))
                .map(|_| AtomicU64::new(0))
                .collect()
        };
        for (word, bits) in pieces(self.undefined.get_or_init(new), range) {
            word.fetch_or(bits, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn define(&self, range: Range<usize>) {
        let Some(map) = self.undefined.get() else {
            return;
        };
        for (word, bits) in pieces(map, range).filter(|(word, bits)| word.load(Relaxed) & bits != 0)
        {
            word.fetch_and(!bits, Relaxed);
        }
    }

    /// Whether no byte in `range` holds a value. Some may lack one innocently, as padding does.
    #[inline]
    pub(crate) fn is_undefined(&self, range: Range<usize>) -> bool {
        let all_set =
            |map| pieces(map, range).all(|(word, bits)| word.load(Relaxed) & bits == bits);
        self.undefined.get().is_some_and(|map| all_set(map))
    }

    #[inline]
    pub(crate) fn has_undefined(&self, range: Range<usize>) -> bool {
        let any_set = |map| pieces(map, range).any(|(word, bits)| word.load(Relaxed) & bits != 0);
        self.undefined.get().is_some_and(|map| any_set(map))
    }

    /// Gives the bytes from `start` on the state of `range` in `source`.
    pub(super) fn inherit(&self, start: usize, source: &Self, range: Range<usize>) {
        let mut gaps = Vec::new();
        if source.has_undefined(range.clone()) {
            gaps.extend(
                range
                    .clone()
                    .filter(|&byte| source.is_undefined(byte..byte + 1)),
            );
        }
        self.define(start..start + range.len());
        for byte in gaps.into_iter().map(|byte| start + (byte - range.start)) {
            self.undefine(byte..byte + 1);
        }
    }
}
