//! Loop bodies that the driver cannot repeat safely.
//!
//! On driver 580 the node that ends a pass starts the next one. If it is also among the first nodes
//! of the body, it starts itself while it is still running, and the GPU faults (Xid 13,
//! `INVALIDATE_ACTIVE_QMD`) as soon as other work delays its end. A kernel before or after the node
//! prevents that, but not while it is disabled. Other bodies get a node in front.
//!
//! While another process shares the GPU, that is not enough for a body with a disabled node or a
//! conditional. Those that have or may get one also end with a node.

use cuweft_ir::verify::Verified;
use cuweft_ir::{Binding, BodyId, Node, NodeId, Op};
use rustc_hash::FxHashMap;

/// Kernels that keep any node from being a whole pass, as long as they stay enabled. `None` if the
/// body needs a node in front instead.
pub(super) fn spacers(plan: &Verified, body: BodyId) -> Option<Vec<NodeId>> {
    let nodes = plan.order().nodes_in(body);
    // Where one node has been disabled, others are likely to follow.
    if nodes.iter().any(|&id| !plan[id].enabled) {
        return None;
    }
    let own = |id: NodeId| always_has_work(&plan[id]).then_some(id);
    let (mut before, mut after) = (FxHashMap::default(), FxHashMap::default());
    for &id in nodes {
        let inherit = |from| before.get(&from).copied().or(own(from));
        let first = plan.inputs(id).iter().find_map(|edge| inherit(edge.from));
        before.extend(first.map(|kernel| (id, kernel)));
    }
    for &id in nodes.iter().rev() {
        let inherit = |&to| own(to).or(after.get(&to).copied());
        let next = plan.outputs(id).iter().find_map(inherit);
        after.extend(next.map(|kernel| (id, kernel)));
    }
    let starts = |id: &&NodeId| {
        let op = &plan[**id].op;
        !op.is_no_op() && !matches!(op, Op::Alloc(_) | Op::Free(_))
    };
    let spacer = |id| before.get(id).or(after.get(id)).copied();
    nodes.iter().filter(starts).map(spacer).collect()
}

/// Whether a body that gets a node in front needs one behind as well.
pub(super) fn needs_tail(plan: &Verified, body: BodyId) -> bool {
    (plan.order().nodes_in(body).iter())
        .any(|&id| matches!(plan[id].op, Op::Conditional(_)) || !plan.inputs(id).is_empty())
}

/// A kernel whose grid follows a parameter is disabled whenever that makes it empty.
fn always_has_work(node: &Node) -> bool {
    let can_shrink = (node.bindings.iter()).any(|binding| matches!(binding, Binding::Grid(..)));
    matches!(node.op, Op::Kernel(_)) && !node.op.is_no_op() && !can_shrink
}
