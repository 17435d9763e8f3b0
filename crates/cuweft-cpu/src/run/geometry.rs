//! The shape of a launch, and how to name a thread in it.

use std::sync::Arc;

use crate::Site;
use crate::check::Actor;
use crate::program::Program;

/// A block, as its cluster's number and its rank there.
#[derive(Clone, Copy, Default, Hash)]
pub(crate) struct BlockId {
    pub(crate) cluster: u64,
    pub(crate) rank: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    /// The clusters of the grid along each axis.
    pub(super) clusters: [u32; 3],
    /// The blocks of a cluster.
    pub(super) cluster: [u32; 3],
    /// The threads of a block.
    pub(super) block: [u32; 3],
}

/// Names the threads of a launch that is over.
pub(crate) struct Locator {
    pub(super) program: Arc<Program>,
    pub(super) geometry: Geometry,
}

impl Locator {
    pub(crate) fn site(&self, actor: Actor) -> Site {
        self.geometry.site(&self.program, actor)
    }
}

pub(super) fn volume(shape: [u32; 3]) -> u64 {
    shape
        .into_iter()
        .map(u64::from)
        .fold(1, u64::saturating_mul)
}

#[inline]
pub(super) fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    if index < x.into() {
        return [index as u32, 0, 0];
    }
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Geometry {
    pub(super) fn block_index(&self, block: BlockId) -> [u32; 3] {
        let cluster = coordinates(block.cluster, self.clusters);
        let within = coordinates(block.rank as u64, self.cluster);
        std::array::from_fn(|axis| cluster[axis] * self.cluster[axis] + within[axis])
    }

    pub(super) fn site(&self, program: &Program, Actor { block, thread, pc }: Actor) -> Site {
        let instruction = &program.instructions[pc];
        let file = |index| program.image.ptx.source_file(index).map(str::to_owned);
        let source = instruction.source.filter(|at| at.line != 0);
        Site {
            line: instruction.line,
            source: source.and_then(|at| Some((file(at.file)?, at.line))),
            block: self.block_index(block),
            thread: coordinates(thread as u64, self.block),
        }
    }
}
