//! Keeps a switch from running beside another conditional, which can fault on driver 580.

use cuweft_ir::verify::Verified;
use cuweft_ir::{BodyId, ConditionalKind, NodeId, Op};

/// Puts the conditionals of a body in one line, if there is a switch among or inside them.
pub(super) struct Turns<'a> {
    plan: &'a Verified,
    has_switch: bool,
    last: Option<NodeId>,
}

impl<'a> Turns<'a> {
    pub(super) fn of(plan: &'a Verified, body: BodyId) -> Self {
        let is_switch = |id| matches!(&plan[id].op, Op::Conditional(conditional) if conditional.kind == ConditionalKind::Switch);
        let has_switch = plan.body_slots() > 1
            && (plan.bodies_within(body).into_iter())
                .any(|body| plan.nodes_in(body).any(is_switch));
        Self {
            plan,
            has_switch,
            last: None,
        }
    }

    /// What the next node in the body's order must follow beside its own inputs.
    pub(super) fn extra_input(&mut self, id: NodeId) -> Option<NodeId> {
        if !self.has_switch || !matches!(self.plan[id].op, Op::Conditional(_)) {
            return None;
        }
        let before = self.last.replace(id)?;
        self.plan.edge(before, id).is_none().then_some(before)
    }
}
