//! Which changes an executable takes without being instantiated again.
//!
//! These are the driver's documented rules, applied to our graphs so that every back end accepts
//! and refuses the same updates.

use std::fmt;
use std::sync::Arc;

use crate::embed::Renaming;
use crate::{BodyId, Buffer, Copy, Graph, Launch, MemoryOp, Node, NodeId, Op, Storage, View};

/// Why an update cannot be applied in place. The numbers are the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    /// The driver refused for a reason of its own.
    Other = 1,
    /// The nodes or edges differ.
    TopologyChanged = 2,
    /// A node is of another kind.
    NodeKindChanged = 3,
    /// A kernel node has another function. Only drivers before 11.2 refuse that.
    FunctionChanged = 4,
    /// A node changed in a way that its kind does not allow.
    ParametersChanged = 5,
    /// The change is allowed, but this executable's plan does not survive it.
    NotSupported = 6,
    /// A kernel node has a function from another device.
    UnsupportedFunctionChange = 7,
    /// A kernel node has other attributes.
    AttributesChanged = 8,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Other => "the driver refused the change",
            Self::TopologyChanged => "the nodes or edges changed",
            Self::NodeKindChanged => "a node changed its kind",
            Self::FunctionChanged => "a kernel node changed its function",
            Self::ParametersChanged => "a node changed in a way that its kind cannot follow",
            Self::NotSupported => "the plan does not survive the change",
            Self::UnsupportedFunctionChange => "a kernel node moved to another device",
            Self::AttributesChanged => "a kernel node changed its attributes",
        })
    }
}

/// Checks that a node that runs `old` can be given `new`.
pub fn in_place(old: &Op, new: &Op) -> Result<(), Reason> {
    let possible = match (old, new) {
        _ if old.kind() != new.kind() => return Err(Reason::NodeKindChanged),
        (Op::Kernel(old), Op::Kernel(new)) => return kernel_in_place(old, new),
        (Op::Copy(old), Op::Copy(new)) => {
            let is_linear = |copy: &Copy| copy.strided.is_none();
            old == new
                || is_linear(old)
                    && is_linear(new)
                    && same_memory(&old.to, &new.to)
                    && same_memory(&old.from, &new.from)
        }
        (Op::Fill(old), Op::Fill(new)) => {
            same_memory(&old.to, &new.to)
                && old.rows == new.rows
                && old.element.len() == new.element.len()
        }
        (Op::Host(_), Op::Host(_)) | (Op::WaitEvent(_), Op::WaitEvent(_)) => true,
        (Op::RecordEvent(old), Op::RecordEvent(new)) => old.device == new.device,
        (Op::SignalSemaphores(before), Op::SignalSemaphores(after))
        | (Op::WaitSemaphores(before), Op::WaitSemaphores(after)) => {
            before.len() == after.len() && old.device() == new.device()
        }
        (Op::MemoryOps(old), Op::MemoryOps(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| same_step(old, new))
        }
        _ => old == new,
    };
    possible.then_some(()).ok_or(Reason::ParametersChanged)
}

fn kernel_in_place(old: &Launch, new: &Launch) -> Result<(), Reason> {
    if old.kernel.device() != new.kernel.device() {
        Err(Reason::UnsupportedFunctionChange)
    } else if old.attributes != new.attributes
        || old.kernel.facts.required_cluster != new.kernel.facts.required_cluster
    {
        Err(Reason::AttributesChanged)
    } else {
        Ok(())
    }
}

fn same_memory(old: &View, new: &View) -> bool {
    let class = |view: &View| (view.buffer.device, view.buffer.kind);
    class(old) == class(new)
}

fn same_step(old: &MemoryOp, new: &MemoryOp) -> bool {
    match (old, new) {
        (MemoryOp::Wait { word: old, .. }, MemoryOp::Wait { word: new, .. })
        | (MemoryOp::Write { word: old, .. }, MemoryOp::Write { word: new, .. }) => {
            old.bytes == new.bytes && same_memory(old, new)
        }
        _ => old == new,
    }
}

/// Where two graphs differ in structure. The ids are those of the newer graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    /// How they differ.
    pub reason: Reason,
    /// The first node that differs, if it has a counterpart.
    pub node: Option<NodeId>,
    /// The source of its first edge that differs.
    pub from: Option<NodeId>,
}

/// A node of the newer graph, restated with the older one's bodies, conditions and graph buffers.
#[derive(Clone, Debug)]
pub struct Counterpart {
    /// Its id in the older graph.
    pub old: NodeId,
    /// Its id in the newer graph.
    pub new: NodeId,
    /// The restated node.
    pub node: Arc<Node>,
}

/// Two graphs of one structure, node by node.
#[derive(Clone, Debug)]
pub struct Pairing {
    /// Every node.
    pub nodes: Vec<Counterpart>,
    /// Each graph buffer of the newer graph with the older one's that stands for it.
    pub buffers: Vec<(Buffer, Buffer)>,
}

/// Pairs the nodes of two bodies, and of the bodies inside them, in the order in which they were
/// added.
pub fn pair(old: (&Graph, BodyId), new: (&Graph, BodyId)) -> Result<Pairing, Mismatch> {
    let ((old, old_body), (new, new_body)) = (old, new);
    let mut renaming = Renaming::default();
    let mut ids = Vec::new();
    let mut old_of = vec![None; new.node_slots()];
    let mut pending = vec![(old_body, new_body)];
    while let Some((old_body, new_body)) = pending.pop() {
        let mismatch = |reason| Mismatch {
            reason,
            node: None,
            from: None,
        };
        let conditions = [
            &old.body(old_body).conditions,
            &new.body(new_body).conditions,
        ];
        if old.len_of(old_body) != new.len_of(new_body)
            || conditions[0].len() != conditions[1].len()
        {
            return Err(mismatch(Reason::TopologyChanged));
        }
        for (before, after) in conditions[0]
            .iter()
            .zip(conditions[1])
            .filter(|(before, after)| before != after)
        {
            if before.default != after.default {
                return Err(mismatch(Reason::ParametersChanged));
            }
            renaming.conditions.insert(after.clone(), before.clone());
        }
        for (before, after) in old.nodes_in(old_body).zip(new.nodes_in(new_body)) {
            let (old_op, new_op) = (&old[before].op, &new[after].op);
            pair_ops(old_op, new_op, &mut renaming).map_err(|reason| Mismatch {
                node: Some(after),
                ..mismatch(reason)
            })?;
            pending.extend(
                old_op
                    .bodies()
                    .iter()
                    .copied()
                    .zip(new_op.bodies().iter().copied()),
            );
            old_of[after.index()] = Some(before);
            ids.push((before, after));
        }
    }

    let mut nodes = Vec::with_capacity(ids.len());
    for (before, after) in ids {
        let stray = new.inputs(after).iter().enumerate().find(|&(index, edge)| {
            let from = old_of[edge.from.index()].expect("edges stay in their body");
            let in_order = old.inputs(before).get(index) == Some(&crate::Edge { from, ..*edge });
            !in_order && old.edge(from, before) != Some(edge.kind)
        });
        if stray.is_some() || old.inputs(before).len() != new.inputs(after).len() {
            let from = stray.map(|(_, edge)| edge.from);
            return Err(Mismatch {
                reason: Reason::TopologyChanged,
                node: Some(after),
                from,
            });
        }
        let mut node = renaming.apply(new.shared(after));
        if node.op.bodies() != old[before].op.bodies() {
            Arc::make_mut(&mut node)
                .op
                .bodies_mut()
                .copy_from_slice(old[before].op.bodies());
        }
        nodes.push(Counterpart {
            old: before,
            new: after,
            node,
        });
    }
    let buffers = renaming.buffers.into_iter().collect();
    Ok(Pairing { nodes, buffers })
}

fn pair_ops(old: &Op, new: &Op, renaming: &mut Renaming) -> Result<(), Reason> {
    if old.kind() != new.kind() {
        return Err(Reason::NodeKindChanged);
    }
    if old.bodies().len() != new.bodies().len() {
        return Err(Reason::TopologyChanged);
    }
    if let (Op::Alloc(before), Op::Alloc(after)) = (old, new)
        && before != after
    {
        if !interchangeable(before, after) {
            return Err(Reason::ParametersChanged);
        }
        renaming.buffers.insert(after.clone(), before.clone());
    }
    Ok(())
}

/// A pinned buffer's address is known outside the graph, so no other can stand for it.
fn interchangeable(old: &Buffer, new: &Buffer) -> bool {
    let (
        Storage::Graph {
            peers: old_peers, ..
        },
        Storage::Graph {
            peers: new_peers, ..
        },
    ) = (&old.storage, &new.storage)
    else {
        return false;
    };
    (old.bytes, old.device, old.kind, old_peers) == (new.bytes, new.device, new.kind, new_peers)
        && old.placed().is_none()
        && new.placed().is_none()
}
