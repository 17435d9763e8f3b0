//! Finds nodes that certainly touch the same byte with no edges to order them.

use std::collections::BTreeMap;
use std::ops::Range;

use cuweft_ir::verify::{Invalid, Problem, Verified};
use cuweft_ir::{
    Access, BodyId, Buffer, MemoryKind, MemoryOp, Node, NodeId, Op, OpKind, Target, View,
};
use cuweft_ptx::footprint::Use;
use rustc_hash::FxHashMap;

use crate::plan::guards::does_the_same;
use crate::plan::history::{Slack, views};
use crate::survey::kernels::{Call, read_ahead};
use crate::survey::unit::{StoreId, overlap};

/// How many earlier accesses one access is compared with. Past it a race may go unreported.
const MAX_COMPARED: usize = 64;

/// Refuses a graph in which two nodes that no path orders certainly touch the same byte, and one
/// writes it. A host node's views are refused if any other node may.
pub fn check_races(written: &Verified) -> Result<(), Invalid> {
    let mut is_first = true;
    for body in written.bodies().filter(|&body| !is_line(written, body)) {
        if std::mem::take(&mut is_first) {
            read_ahead(written);
        }
        check_certain(written, body)?;
        if body == BodyId::ROOT {
            check_host_nodes(written)?;
        }
    }
    Ok(())
}

/// Whether its nodes run one after another, but for frees, which touch nothing.
fn is_line(written: &Verified, body: BodyId) -> bool {
    let mut last = None;
    written.order().nodes_in(body).iter().all(|&id| {
        let follows = |earlier| written.edge(earlier, id).is_some();
        if written.kind(id) == Some(OpKind::Free) && written.outputs(id).is_empty() {
            return true;
        }
        last.replace(id).is_none_or(follows)
    })
}

/// Bytes that a node uses.
#[derive(Clone)]
struct Claim<'a> {
    node: NodeId,
    buffer: &'a Buffer,
    bytes: Range<u64>,
    access: Access,
}

impl<'a> Claim<'a> {
    fn of_view(node: NodeId, view: &'a View, access: Access) -> Self {
        Self {
            node,
            buffer: &view.buffer,
            bytes: view.offset..view.end(),
            access,
        }
    }

    fn conflicts(&self, other: &Claim<'_>) -> bool {
        let is_write = self.access == Access::Write || other.access == Access::Write;
        is_write
            && self.node != other.node
            && self.buffer == other.buffer
            && overlap(&self.bytes, &other.bytes)
    }

    fn race(&self, other: &Claim<'_>, written: &Verified) -> Invalid {
        let (later, earlier) = (self.node.max(other.node), self.node.min(other.node));
        let offset = self.bytes.start.max(other.bytes.start);
        Problem::Race {
            other: Box::new(written.name_of(earlier)),
            buffer: self.buffer.to_string(),
            offset,
        }
        .at(written.name_of(later))
    }
}

/// What a node other than a kernel may touch. A word that is polled is meant to change meanwhile.
fn declared(id: NodeId, node: &Node) -> Vec<Claim<'_>> {
    let mut claims = Vec::new();
    match &node.op {
        op if !node.enabled || op.is_no_op() => {}
        Op::Copy(copy) if copy.strided.is_none() => {
            let to = Claim {
                bytes: copy.to.offset..copy.to.offset + copy.bytes(),
                ..Claim::of_view(id, &copy.to, Access::Write)
            };
            claims.extend([to, Claim::of_view(id, &copy.from, Access::Read)]);
        }
        Op::Copy(_) | Op::Fill(_) | Op::Host(_) => node
            .op
            .for_each_view(|view, access| claims.push(Claim::of_view(id, view, access))),
        Op::MemoryOps(steps) => claims.extend(steps.iter().filter_map(|step| match step {
            MemoryOp::Write { word, .. } => Some(Claim::of_view(id, word, Access::Write)),
            MemoryOp::Wait { .. } | MemoryOp::Flush | MemoryOp::Barrier => None,
        })),
        _ => {}
    }
    claims.retain(|claim| !claim.bytes.is_empty());
    claims
}

/// What a node may touch of the memory that the host reaches. A kernel may touch all of its views.
fn possible_on_host(id: NodeId, node: &Node) -> Vec<Claim<'_>> {
    let mut is_on_host = false;
    (node.op).for_each_view(|view, _| is_on_host |= view.buffer.kind != MemoryKind::Device);
    match &node.op {
        op if !is_on_host || !node.enabled || op.is_no_op() => Vec::new(),
        Op::Kernel(launch) => {
            let mut claims = Vec::new();
            crate::accesses(launch, |view, access| {
                claims.extend((view.bytes > 0).then(|| Claim::of_view(id, view, access)));
            });
            claims
        }
        _ => declared(id, node),
    }
}

/// What a node is sure to touch, every byte of it.
fn certain(id: NodeId, node: &Node) -> Vec<Claim<'_>> {
    let launch = match &node.op {
        Op::Kernel(launch) if node.enabled && !node.op.is_no_op() => launch,
        Op::Copy(copy) if copy.strided.is_none() => return declared(id, node),
        Op::Fill(fill) if fill.rows.is_none() => return declared(id, node),
        _ => return Vec::new(),
    };
    let Some(call) = Call::of(launch)
        .ok()
        .filter(|call| call.known.code.obstacle().is_none())
    else {
        return Vec::new();
    };
    let pointers: Vec<_> = call
        .pointers()
        .map(|(index, _)| &launch.references[index].target)
        .collect();
    let claim = |access: &cuweft_ptx::footprint::Access| {
        let Target::View(view) = pointers[access.pointer] else {
            return None;
        };
        let extent = access
            .pattern
            .as_ref()
            .filter(|pattern| pattern.fills_extent())?
            .extent();
        let [start, end] = [extent.start, extent.end].map(|offset| {
            view.offset
                .saturating_add_signed(offset)
                .clamp(view.offset, view.end())
        });
        let access = match access.usage {
            Use::Read => Access::Read,
            Use::Write => Access::Write,
            Use::Update => return None,
        };
        (start < end).then_some(Claim {
            node: id,
            buffer: &view.buffer,
            bytes: start..end,
            access,
        })
    };
    call.footprint(&Slack::default())
        .accesses
        .iter()
        .filter_map(claim)
        .collect()
}

/// Whether a node may hold its successors back until some other branch has got somewhere.
fn may_wait(node: &Node) -> bool {
    match &node.op {
        Op::Kernel(launch) => {
            !Call::of(launch).is_ok_and(|call| call.known.code.obstacle().is_none())
        }
        Op::MemoryOps(steps) => steps
            .iter()
            .any(|step| matches!(step, MemoryOp::Wait { .. })),
        Op::WaitEvent(_) | Op::WaitSemaphores(_) | Op::Foreign(_) => true,
        _ => false,
    }
}

fn are_ordered(written: &Verified, a: NodeId, b: NodeId) -> bool {
    let order = written.order();
    let (earlier, later) = if order.position(a) < order.position(b) {
        (a, b)
    } else {
        (b, a)
    };
    order.precedes(written, earlier, later)
}

/// The latest reads and writes of one buffer, by their first byte.
type Latest<'a> = [BTreeMap<(u64, NodeId), Claim<'a>>; 2];

fn check_certain(written: &Verified, body: BodyId) -> Result<(), Invalid> {
    let mut latest: FxHashMap<StoreId, Latest<'_>> = FxHashMap::default();
    let mut waits = Vec::new();
    for &id in written.order().nodes_in(body) {
        let has_waited = written
            .inputs(id)
            .iter()
            .any(|edge| waits[written.order().position(edge.from)]);
        waits.push(has_waited || may_wait(&written[id]));
        for claim in certain(id, &written[id])
            .into_iter()
            .filter(|_| !has_waited)
        {
            let (latest, writes) = (
                latest.entry(claim.buffer.id()).or_default(),
                claim.access == Access::Write,
            );
            for claims in &mut latest[usize::from(!writes)..] {
                let near = claims
                    .range(..(claim.bytes.end, id))
                    .rev()
                    .take(MAX_COMPARED);
                let met: Vec<_> = near
                    .map(|entry| entry.1)
                    .filter(|other| claim.conflicts(other))
                    .cloned()
                    .collect();
                for other in met {
                    if !are_ordered(written, other.node, id) {
                        return Err(claim.race(&other, written));
                    } else if writes && crate::survey::unit::contains(&claim.bytes, &other.bytes) {
                        claims.remove(&(other.bytes.start, other.node));
                    }
                }
            }
            latest[usize::from(writes)].insert((claim.bytes.start, id), claim);
        }
    }
    Ok(())
}

/// A closure's slices are references, so every pair is compared, whatever that costs.
fn check_host_nodes(written: &Verified) -> Result<(), Invalid> {
    let is_host = |id: NodeId| matches!(written[id].op, Op::Host(_));
    let mut claims: FxHashMap<StoreId, Vec<Claim<'_>>> = FxHashMap::default();
    let hosts: Vec<_> = written
        .nodes()
        .filter(|(id, _)| is_host(*id))
        .flat_map(|(id, node)| declared(id, node))
        .collect();
    for claim in written
        .nodes()
        .filter(|_| !hosts.is_empty())
        .flat_map(|(id, node)| possible_on_host(id, node))
    {
        claims.entry(claim.buffer.id()).or_default().push(claim);
    }
    let (order, at_top) = (written.order(), |claim: &Claim<'_>| {
        written.lift(claim.node, BodyId::ROOT)
    });
    for host in &hosts {
        let rivals = || {
            claims[&host.buffer.id()]
                .iter()
                .filter(|other| host.conflicts(other))
        };
        let (before, after): (Vec<_>, Vec<_>) = rivals()
            .filter_map(at_top)
            .partition(|&id| order.position(id) < order.position(host.node));
        let stray = (order.first_not_before(written, &before, host.node))
            .or_else(|| order.first_not_after(written, &after, host.node));
        if let Some(other) =
            stray.and_then(|stray| rivals().find(|other| at_top(other) == Some(stray)))
        {
            return Err(host.race(other, written));
        }
    }
    Ok(())
}

/// Looks for races that a change to one node brings, by comparing it with the users of its buffers.
#[derive(Default)]
pub(crate) struct Watch {
    /// The nodes that use each buffer or once did, in bodies that branch. Made on first use.
    users: Option<FxHashMap<StoreId, Vec<NodeId>>>,
}

impl Watch {
    pub(crate) fn finds_race(&mut self, written: &Verified, id: NodeId, old: &Node) -> bool {
        let new = &written[id];
        if !may_touch_more(old, new) {
            return false;
        }
        let users = self.users.get_or_insert_with(|| {
            let mut users = FxHashMap::<_, Vec<_>>::default();
            for id in written
                .bodies()
                .filter(|&body| !is_line(written, body))
                .flat_map(|body| written.nodes_in(body))
            {
                written[id]
                    .op
                    .for_each_view(|view, _| users.entry(view.buffer.id()).or_default().push(id));
            }
            users
        });
        if users.is_empty() {
            return false;
        }
        let own = certain(id, new);
        let is_suspect = views(&new.op).iter().any(|(_, view)| {
            let others = users.entry(view.buffer.id()).or_default();
            others.extend((!others.contains(&id)).then_some(id));
            let mut beside = others
                .iter()
                .rev()
                .take(MAX_COMPARED)
                .filter(|&&other| written.body_of(other) == written.body_of(id));
            beside.any(|&other| {
                let conflicts = |theirs: &Claim<'_>| own.iter().any(|own| own.conflicts(theirs));
                other != id
                    && certain(other, &written[other]).iter().any(conflicts)
                    && !are_ordered(written, other, id)
            })
        });
        is_suspect && check_races(written).is_err()
    }
}

fn may_touch_more(old: &Node, new: &Node) -> bool {
    match (&old.op, &new.op) {
        _ if new.enabled != old.enabled => new.enabled,
        (Op::Kernel(old), Op::Kernel(new)) => !does_the_same(old, new),
        (Op::Fill(old), Op::Fill(new)) => (&old.to, old.rows) != (&new.to, new.rows),
        (old, new) => old != new,
    }
}
