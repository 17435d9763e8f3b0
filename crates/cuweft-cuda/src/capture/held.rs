//! Memory at the addresses that a capture's memory nodes had.
//!
//! Captured kernels have those addresses among their arguments, where nothing says which words are
//! pointers. So the addresses are kept and the nodes are not: once the captured graph is destroyed,
//! a new memory node is given its addresses again, and is launched and left unfreed. The driver does
//! not promise that, so each address is checked.

use std::ops::Range;
use std::ptr::NonNull;

use cuweft_backend::{self as backend, Error, Memory, Result, native};
use cuweft_ir::{Buffer, MemoryKind, Placed, Storage};

use crate::Queue;
use crate::context::Context;
use crate::graph::{Node, OwnedExec, OwnedGraph, Release};

/// The name of every buffer that holds a capture's addresses.
pub const HELD_TEMPORARIES: &str = "temporaries of captured calls";
/// Allocations this close together are held as one, since no other graph's fits between them.
const GAP_BYTES: u64 = 2 << 20;
/// How many other free ranges are filled before giving up.
const MOST_DETOURS: usize = 1024;

struct Held {
    release: Release,
    _exec: OwnedExec,
    _graph: OwnedGraph,
}

/// Destroys `captured`, and returns buffers that cover its `allocations`.
pub(super) fn hold(captured: OwnedGraph, allocations: Vec<Range<u64>>) -> Result<Vec<Buffer>> {
    let context = captured.context;
    let claims = {
        let _choosing = context.graph_addresses.lock();
        drop(captured);
        let claims = spans(allocations, GAP_BYTES)
            .into_iter()
            .map(|span| claim(context, &span));
        claims.collect::<Result<Vec<_>>>()?
    };
    let queue = Queue::new(context)?;
    claims
        .into_iter()
        .map(|(graph, range)| allocate(graph, &range, &queue))
        .collect()
}

/// The ranges in order, with those less than `gap` apart joined.
pub fn spans(mut allocations: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    allocations.sort_unstable_by_key(|range| range.start);
    allocations.dedup_by(|next, span| {
        let joins = next.start < span.end + gap;
        if joins {
            span.end = span.end.max(next.end);
        }
        joins
    });
    allocations
}

/// A graph whose one node allocates a range that covers `span`, and that range.
///
/// The driver chooses the start of some free range. A try that misses the span is kept meanwhile, so
/// that its range is not chosen again; one that reaches only part of the way in is made longer.
fn claim(context: &'static Context, span: &Range<u64>) -> Result<(OwnedGraph, Range<u64>)> {
    let needed = span.end - span.start;
    let (mut bytes, mut detours) = (needed, Vec::new());
    for _ in 0..MOST_DETOURS {
        let (mut graph, mut node) = (
            OwnedGraph::new(context)?,
            Node::alloc(context.device, bytes, &[]),
        );
        // SAFETY: the description points to nothing.
        unsafe { graph.add_root(&mut node) }?;
        let range = node.allocated_address()..node.allocated_address() + bytes;
        if !range.contains(&span.start) {
            detours.push(graph);
        } else if range.end < span.end {
            bytes = span.end - range.start;
        } else {
            return Ok((graph, range));
        }
    }
    Err(Error::Unsupported(format!(
        "the captured calls allocate {needed} bytes whose address the driver did not give out again; \
         allocate them beforehand, as a workspace"
    )))
}

fn allocate(mut graph: OwnedGraph, range: &Range<u64>, queue: &Queue) -> Result<Buffer> {
    let (context, address) = (graph.context, range.start);
    let exec = graph.instantiate(&mut Default::default())?;
    // SAFETY: the graph only allocates.
    unsafe { context.enter()?.cuGraphLaunch(exec.raw(), queue.raw()) }?;
    let held = Held {
        release: Release::new(context, address),
        _exec: exec,
        _graph: graph,
    };
    backend::Queue::synchronize(queue)?;
    let storage = Storage::Fixed(Placed {
        address,
        native: native::wrap::<dyn Memory>(Box::new(held)),
    });
    let buffer = Buffer::with_storage(
        context.info.id,
        MemoryKind::Device,
        range.end - range.start,
        storage,
    );
    buffer.name.get_or_init(|| HELD_TEMPORARIES.to_owned());
    Ok(buffer)
}

impl Memory for Held {
    fn address(&self) -> u64 {
        self.release.address
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: no work uses the memory.
        unsafe { self.release.now() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_and_reused_allocations_share_a_span_and_far_ones_do_not() {
        let far = 1024 + GAP_BYTES;
        assert_eq!(
            spans(vec![far..far + 1, 512..1024, 0..100, 0..700], GAP_BYTES),
            [0..1024, far..far + 1]
        );
    }
}
