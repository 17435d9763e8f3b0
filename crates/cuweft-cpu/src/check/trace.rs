//! The bytes that one node read and wrote, and by which threads.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use super::clocks::Clocks;
use super::shadow::{Shadow, Stamp};
use crate::Use;
use crate::memory::{self, Extent, Place, Region};
use crate::run::BlockId;

/// A thread at an instruction.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Actor {
    pub(crate) block: BlockId,
    pub(crate) thread: usize,
    pub(crate) pc: usize,
}

/// Consecutive words that consecutive threads, or one thread, touched at one instruction.
#[derive(Hash)]
struct Run {
    bytes: Range<usize>,
    /// Who touched the first word; `None` in a node that is no kernel.
    first: Option<Actor>,
    word_bytes: usize,
    threads_per_word: usize,
    is_strong: bool,
}

impl Run {
    fn actor(&self, position: usize) -> Option<Actor> {
        let later = (position - self.bytes.start) / self.word_bytes * self.threads_per_word;
        self.first.map(|first| Actor {
            thread: first.thread + later,
            ..first
        })
    }
}

/// What was done to one buffer. Positions count from the start of its storage.
struct Touch {
    storage: u64,
    extent: Extent,
    origin: usize,
    /// The reads and the writes, each by rising position.
    runs: [Vec<Run>; 2],
}

#[derive(Default)]
pub(crate) struct Trace(Vec<Touch>);

/// A byte that two traces conflict on.
pub(crate) struct Conflict {
    pub(crate) place: Place,
    pub(crate) sides: [(Use, Option<Actor>); 2],
}

impl Hash for Trace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0
            .iter()
            .for_each(|touch| (touch.storage, &touch.runs).hash(state));
    }
}

impl Touch {
    fn new(region: &Region, runs: [Vec<Run>; 2]) -> Self {
        Self {
            storage: region.storage.id,
            extent: region.extent.clone(),
            origin: region.offset,
            runs,
        }
    }
}

/// Gathers cells into runs.
#[derive(Default)]
struct Runs {
    runs: Vec<Run>,
    last: Stamp,
}

impl Runs {
    #[inline(always)]
    fn add(&mut self, stamp: Stamp, bytes: Range<usize>, clocks: &Clocks) {
        if stamp.is_none() {
            return;
        }
        let last = std::mem::replace(&mut self.last, stamp);
        let step = stamp.thread().wrapping_sub(last.thread());
        match self.runs.last_mut() {
            Some(run)
                if stamp.is_with(last)
                    && (run.bytes.end, run.word_bytes) == (bytes.start, bytes.len())
                    && (step == run.threads_per_word
                        || step <= 1 && run.bytes.len() == bytes.len()) =>
            {
                (run.bytes.end, run.threads_per_word) = (bytes.end, step);
            }
            _ => self.runs.push(Run {
                word_bytes: bytes.len(),
                bytes,
                first: Some(clocks.actor(stamp)),
                threads_per_word: 0,
                is_strong: stamp.is_strong(),
            }),
        }
    }
}

impl Trace {
    pub(super) fn add_shadow(&mut self, region: &Region, shadow: &Shadow, clocks: &Clocks) {
        let [mut reads, mut writes] = [Runs::default(), Runs::default()];
        shadow.for_each(|offset, width, cell| {
            let bytes = region.offset + offset..region.offset + offset + width;
            let [first, second] = cell.reads;
            let weakest = if first.is_strong() && !second.is_none() {
                second
            } else {
                first
            };
            reads.add(weakest, bytes.clone(), clocks);
            writes.add(cell.write, bytes, clocks);
        });
        let index = self
            .0
            .partition_point(|touch| touch.extent.address < region.extent.address);
        self.0
            .insert(index, Touch::new(region, [reads.runs, writes.runs]));
    }

    /// Adds what a node other than a kernel does to rows of `len` bytes, all in one buffer.
    pub(crate) fn add_rows(&mut self, kind: Use, addresses: impl Iterator<Item = u64>, len: u64) {
        let mut addresses = addresses.peekable();
        let Some(region) = addresses
            .peek()
            .and_then(|&address| memory::find(address, len).ok())
        else {
            return;
        };
        let run = |address| {
            let start = region.position(address);
            let bytes = start..start + len as usize;
            Run {
                bytes,
                first: None,
                word_bytes: 1,
                threads_per_word: 0,
                is_strong: false,
            }
        };
        let mut runs = [Vec::new(), Vec::new()];
        runs[usize::from(kind != Use::Read)].extend(addresses.map(run));
        self.0.push(Touch::new(&region, runs));
    }

    /// The identities of the memory that it touches.
    pub(crate) fn storages(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|touch| touch.storage)
    }

    pub(crate) fn conflict(&self, other: &Self) -> Option<Conflict> {
        let mut pairs = self
            .0
            .iter()
            .flat_map(|a| other.0.iter().map(move |b| (a, b)));
        pairs.find_map(|(a, b)| (a.storage == b.storage).then(|| conflict(a, b))?)
    }
}

fn conflict(a: &Touch, b: &Touch) -> Option<Conflict> {
    let kinds = [Use::Read, Use::Write];
    [(1, 1), (1, 0), (0, 1)].into_iter().find_map(|(i, j)| {
        let (position, x, y) = overlap(&a.runs[i], &b.runs[j])?;
        let place = a
            .extent
            .place(a.extent.address + (position - a.origin) as u64);
        Some(Conflict {
            place,
            sides: [(kinds[i], x.actor(position)), (kinds[j], y.actor(position))],
        })
    })
}

/// The first byte in both lists, unless both accesses to it are strong.
fn overlap<'a>(mut a: &'a [Run], mut b: &'a [Run]) -> Option<(usize, &'a Run, &'a Run)> {
    while let ([x, a_rest @ ..], [y, b_rest @ ..]) = (a, b) {
        let start = x.bytes.start.max(y.bytes.start);
        if start < x.bytes.end.min(y.bytes.end) && !(x.is_strong && y.is_strong) {
            return Some((start, x, y));
        }
        if x.bytes.end <= y.bytes.end {
            a = a_rest
        } else {
            b = b_rest
        }
    }
    None
}
