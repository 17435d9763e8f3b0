//! The memory that a capture allocates and frees.
//!
//! Each allocation is a buffer of its own, so that those which only share an address share nothing.
//! One that code may reach by a pointer that cannot be changed is *pinned*: it keeps its address,
//! and with it the order among its tenants.

use std::collections::BTreeMap;
use std::ops::Range;

use cuweft_cuda::{Work, spans};
use cuweft_ir::{self as ir, BodyId, DeviceId, MemoryKind, NodeId, Op, Order, Storage, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::outside::rest_from;
use crate::error::{Error, Result};

struct Temporary {
    buffer: ir::Buffer,
    range: Range<u64>,
    free: NodeId,
}

/// The allocations of a capture, as its nodes are visited in order.
pub(super) struct Temporaries<'a> {
    outline: &'a ir::Graph,
    order: &'a Order,
    /// By the node that allocates each.
    all: FxHashMap<NodeId, Temporary>,
    /// Every address that any of them has, in sorted ranges that do not touch.
    addresses: Vec<Range<u64>>,
    /// By address, those that have begun and not ended.
    live: BTreeMap<u64, NodeId>,
    live_and_unpinned: FxHashSet<ir::Buffer>,
    pinned: FxHashSet<ir::Buffer>,
    /// Those that have been given to a kernel with PTX.
    used: FxHashSet<ir::Buffer>,
}

fn unbalanced(what: &str) -> Error {
    Error::Capture(format!(
        "captured calls must free exactly the memory that they allocate, but {what}"
    ))
}

impl<'a> Temporaries<'a> {
    /// A replay could not repeat an allocation or a free without its partner, so that is refused.
    pub(super) fn of(
        device: DeviceId,
        outline: &'a ir::Graph,
        order: &'a Order,
        work: &[Work],
    ) -> Result<Self> {
        let (mut all, mut open, mut of_other_kinds) = (FxHashMap::default(), BTreeMap::new(), 0);
        for &id in order.nodes_in(BodyId::ROOT) {
            match &work[id.index()] {
                Work::Alloc(Some(range)) => drop(open.insert(range.start, (id, range.clone()))),
                Work::Alloc(None) => of_other_kinds += 1,
                Work::Free(address) => match open.remove(address) {
                    Some((alloc, range)) => {
                        drop(all.insert(alloc, Temporary::new(device, range, id)))
                    }
                    None if of_other_kinds > 0 => of_other_kinds -= 1,
                    None => return Err(unbalanced("they free memory from before the capture")),
                },
                _ => {}
            }
        }
        if !open.is_empty() || of_other_kinds > 0 {
            let bytes: u64 = open
                .values()
                .map(|(_, range)| range.end - range.start)
                .sum();
            return Err(unbalanced(&format!(
                "{bytes} bytes are left, as when a result made there is kept; copy it into memory from before the capture"
            )));
        }
        Ok(Self {
            outline,
            order,
            addresses: spans(all.values().map(|one| one.range.clone()).collect(), 1),
            all,
            live: BTreeMap::new(),
            live_and_unpinned: FxHashSet::default(),
            pinned: FxHashSet::default(),
            used: FxHashSet::default(),
        })
    }

    pub(super) fn begin(&mut self, alloc: NodeId) -> ir::Buffer {
        let Temporary { buffer, range, .. } = &self.all[&alloc];
        self.live.insert(range.start, alloc);
        self.live_and_unpinned.insert(buffer.clone());
        buffer.clone()
    }

    pub(super) fn end(&mut self, address: u64) -> ir::Buffer {
        let alloc = self
            .live
            .remove(&address)
            .expect("every free has its alloc");
        let buffer = &self.all[&alloc].buffer;
        self.live_and_unpinned.remove(buffer);
        buffer.clone()
    }

    pub(super) fn ever_holds(&self, address: u64) -> bool {
        let next = self.addresses.partition_point(|range| range.end <= address);
        (self.addresses.get(next)).is_some_and(|range| range.contains(&address))
    }

    /// From an address to the end of the allocation that node `id` may use there.
    pub(super) fn view_from(&self, id: NodeId, address: u64) -> Option<View> {
        let (_, &alloc) = self.live.range(..=address).next_back()?;
        let Temporary {
            buffer,
            range,
            free,
        } = &self.all[&alloc];
        let is_usable = range.contains(&address)
            && self.order.precedes(self.outline, alloc, id)
            && self.order.precedes(self.outline, id, *free);
        is_usable.then(|| View {
            buffer: buffer.clone(),
            offset: address - range.start,
            bytes: range.end - address,
        })
    }

    pub(super) fn mark_used(&mut self, buffer: &ir::Buffer) {
        if buffer.placed().is_none() {
            self.used.insert(buffer.clone());
        }
    }

    pub(super) fn is_used(&self, buffer: &ir::Buffer) -> bool {
        self.used.contains(buffer)
    }

    pub(super) fn pin(&mut self, buffer: &ir::Buffer) {
        self.pinned.extend(self.live_and_unpinned.take(buffer));
    }

    pub(super) fn pin_all_live(&mut self) {
        self.pinned.extend(self.live_and_unpinned.drain());
    }

    fn pinned(&self) -> impl Iterator<Item = &Temporary> {
        (self.all.values()).filter(|temporary| self.pinned.contains(&temporary.buffer))
    }

    pub(super) fn pinned_ranges(&self) -> Vec<Range<u64>> {
        self.pinned()
            .map(|temporary| temporary.range.clone())
            .collect()
    }

    /// Puts frees that follow each other in the order of their allocations. Code that drops a hash map
    /// frees in another order each time, and its recordings would not match.
    pub(super) fn sort_frees(&self, graph: &mut ir::Graph) {
        let freed = |id: &NodeId| match &graph[*id].op {
            Op::Free(buffer) => Some(buffer.clone()),
            _ => None,
        };
        let are_in_line = |before: &NodeId, after: &NodeId| {
            graph.outputs(*before) == [*after] && graph.inputs(*after).len() == 1
        };
        let frees: Vec<_> = (self.order.nodes_in(BodyId::ROOT).iter().copied())
            .filter(|id| freed(id).is_some())
            .collect();
        let alloc_of: FxHashMap<_, _> = self
            .all
            .iter()
            .map(|(id, one)| (&one.buffer, *id))
            .collect();
        let mut sorted = Vec::with_capacity(frees.len());
        for run in frees.chunk_by(are_in_line) {
            let start = sorted.len();
            sorted.extend(run.iter().filter_map(freed));
            sorted[start..].sort_unstable_by_key(|buffer| alloc_of[buffer]);
        }
        for (id, buffer) in frees.into_iter().zip(sorted) {
            graph.node_mut(id).op = Op::Free(buffer);
        }
    }

    /// Makes the pinned ones parts of `held`, which has memory at their addresses.
    pub(super) fn move_pinned(&self, graph: &mut ir::Graph, held: &[ir::Buffer]) {
        if self.pinned.is_empty() {
            return;
        }
        let home = |Temporary { range, .. }: &Temporary| {
            (held
                .iter()
                .find_map(|buffer| rest_from(&buffer.whole(), range.start)))
            .expect("every pinned range is held")
        };
        let homes: FxHashMap<_, _> = self.pinned().map(|one| (&one.buffer, home(one))).collect();
        for &id in self.order.nodes_in(BodyId::ROOT) {
            let op = &mut graph.node_mut(id).op;
            if matches!(op, Op::Alloc(buffer) | Op::Free(buffer) if homes.contains_key(buffer)) {
                *op = Op::Empty;
            }
            op.for_each_view_mut(|view, _| {
                if let Some(home) = homes.get(&view.buffer) {
                    view.buffer.clone_from(&home.buffer);
                    view.offset += home.offset;
                }
            });
        }
    }
}

impl Temporary {
    fn new(device: DeviceId, range: Range<u64>, free: NodeId) -> Self {
        let storage = Storage::Graph {
            peers: Vec::new(),
            pinned: Default::default(),
        };
        let bytes = range.end - range.start;
        Self {
            buffer: ir::Buffer::with_storage(device, MemoryKind::Device, bytes, storage),
            range,
            free,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    /// Empty nodes in one line.
    fn line(len: usize) -> (ir::Graph, Order, Vec<NodeId>) {
        let (mut graph, mut ids) = (ir::Graph::default(), Vec::new());
        for _ in 0..len {
            let before = ids.last().copied().map(ir::Edge::full);
            ids.push(graph.add(BodyId::ROOT, ir::Node::new(Op::Empty), before.as_slice()));
        }
        let order = Order::of(&graph).unwrap();
        (graph, order, ids)
    }

    fn alloc(range: Range<u64>) -> Work {
        Work::Alloc(Some(range))
    }

    #[test]
    fn an_address_that_is_used_again_is_another_buffer_and_only_live_ones_are_pinned() -> Result<()>
    {
        let work = [
            alloc(512..520),
            Work::Empty,
            Work::Free(512),
            alloc(512..600),
            Work::Empty,
            Work::Free(512),
        ];
        let (outline, order, ids) = line(work.len());
        let mut temporaries = Temporaries::of(Device::cpu(0).id(), &outline, &order, &work)?;
        let first = temporaries.begin(ids[0]);
        assert_eq!(temporaries.view_from(ids[1], 516), first.whole().part(4, 4));
        assert!(temporaries.view_from(ids[1], 520).is_none() && temporaries.ever_holds(520));
        assert_eq!(temporaries.end(512), first);
        let second = temporaries.begin(ids[3]);
        assert_eq!(
            temporaries.view_from(ids[4], 516),
            second.whole().part(4, 84)
        );
        temporaries.pin_all_live();
        assert_eq!(temporaries.pinned_ranges(), Vec::from_iter(Some(512..600)));
        assert!(first != second && !temporaries.ever_holds(600));
        Ok(())
    }

    #[test]
    fn only_frees_that_follow_each_other_are_sorted() -> Result<()> {
        let [a, b, c] = [0, 8, 16].map(|start| alloc(start..start + 8));
        let work = [
            a,
            b,
            c,
            Work::Free(16),
            Work::Empty,
            Work::Free(8),
            Work::Free(0),
        ];
        let (outline, order, ids) = line(work.len());
        let mut temporaries = Temporaries::of(Device::cpu(0).id(), &outline, &order, &work)?;
        let ([a, b, c], mut graph) = (
            [0, 1, 2].map(|at| temporaries.begin(ids[at])),
            outline.clone(),
        );
        for (at, buffer) in [(3, &c), (5, &b), (6, &a)] {
            graph.node_mut(ids[at]).op = Op::Free(buffer.clone());
        }
        temporaries.sort_frees(&mut graph);
        assert_eq!(
            [3, 5, 6].map(|at| graph[ids[at]].op.clone()),
            [c, a, b].map(Op::Free)
        );
        Ok(())
    }
}
