//! Copying a body from one graph into another.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use crate::{
    Binding, BodyId, Buffer, Condition, Edge, Graph, Node, NodeId, Op, Storage, Target, Test, View,
};

/// Whether a copied body shares its graph buffers and conditions with the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// It shares them, so the user's handles reach the copy.
    Kept,
    /// It gets its own, so one graph can hold several copies. A pinned buffer is still shared.
    Fresh,
}

/// Replacements for graph buffers and conditions.
#[derive(Default)]
pub(crate) struct Renaming {
    pub(crate) buffers: FxHashMap<Buffer, Buffer>,
    pub(crate) conditions: FxHashMap<Condition, Condition>,
}

impl Renaming {
    /// The node with its resources replaced.
    pub(crate) fn apply(&self, node: &Arc<Node>) -> Arc<Node> {
        if self.buffers.is_empty() && self.conditions.is_empty() {
            return Arc::clone(node);
        }
        let mut node = Node::clone(node);
        node.op.for_each_view_mut(|view, _| self.rename_view(view));
        match &mut node.op {
            Op::Alloc(buffer) | Op::Free(buffer) => rename(&self.buffers, buffer),
            Op::Kernel(launch) => {
                for reference in &mut launch.references {
                    if let Target::Condition(condition) = &mut reference.target {
                        rename(&self.conditions, condition);
                    }
                }
            }
            Op::Conditional(conditional) => {
                if let Test::Condition(condition) = &mut conditional.test {
                    rename(&self.conditions, condition);
                }
            }
            _ => {}
        }
        for binding in &mut node.bindings {
            if let Binding::View { source, .. } | Binding::Length { source, .. } = binding
                && let Some(view) = Arc::make_mut(source).fixed_root_mut()
            {
                self.rename_view(view);
            }
        }
        Arc::new(node)
    }

    fn rename_view(&self, view: &mut View) {
        rename(&self.buffers, &mut view.buffer);
    }

    fn fresh_for(source: &Graph, bodies: &[BodyId]) -> Self {
        let mut renaming = Self::default();
        for &body in bodies {
            for condition in &source.body(body).conditions {
                let fresh = Condition::new((**condition).clone());
                renaming.conditions.insert(condition.clone(), fresh);
            }
            for id in source.nodes_in(body) {
                if let Op::Alloc(buffer) = &source[id].op
                    && let Some(fresh) = twin_of(buffer)
                {
                    renaming.buffers.insert(buffer.clone(), fresh);
                }
            }
        }
        renaming
    }
}

fn rename<T: Clone + Eq + std::hash::Hash>(replacements: &FxHashMap<T, T>, resource: &mut T) {
    if let Some(replacement) = replacements.get(resource) {
        resource.clone_from(replacement);
    }
}

fn twin_of(buffer: &Buffer) -> Option<Buffer> {
    let (Storage::Graph { peers, .. }, None) = (&buffer.storage, buffer.placed()) else {
        return None;
    };
    let storage = Storage::Graph {
        peers: peers.clone(),
        pinned: OnceLock::new(),
    };
    let twin = Buffer::with_storage(buffer.device, buffer.kind, buffer.bytes, storage);
    twin.name_after(buffer);
    Some(twin)
}

impl Graph {
    /// A body and all bodies inside it, each after the one that holds it.
    pub fn bodies_within(&self, body: BodyId) -> Vec<BodyId> {
        let mut bodies = vec![body];
        let mut next = 0;
        while let Some(&body) = bodies.get(next) {
            bodies.extend(self.nodes_in(body).flat_map(|id| self[id].op.bodies()));
            next += 1;
        }
        bodies
    }

    /// Copies what body `from` of `source` holds into body `into`, with the parameters and
    /// attachments of `source`. Returns the id of each copy by the id of its original.
    pub fn embed(
        &mut self,
        into: BodyId,
        source: &Graph,
        from: BodyId,
        identity: Identity,
    ) -> FxHashMap<NodeId, NodeId> {
        let bodies = source.bodies_within(from);
        let renaming = match identity {
            Identity::Kept => Renaming::default(),
            Identity::Fresh => Renaming::fresh_for(source, &bodies),
        };
        let mut targets = FxHashMap::from_iter([(from, into)]);
        let mut copies = FxHashMap::default();
        for body in bodies {
            let target = targets[&body];
            for condition in &source.body(body).conditions {
                let condition = renaming.conditions.get(condition).unwrap_or(condition);
                self.body_mut(target).conditions.push(condition.clone());
            }
            for id in source.nodes_in(body) {
                let mut node = renaming.apply(source.shared(id));
                for (index, &inner) in source[id].op.bodies().iter().enumerate() {
                    let copy = self.add_body();
                    Arc::make_mut(&mut node).op.bodies_mut()[index] = copy;
                    targets.insert(inner, copy);
                }
                copies.insert(id, self.add(target, node, &[]));
            }
            for id in source.nodes_in(body) {
                for edge in source.inputs(id) {
                    let from = copies[&edge.from];
                    self.add_edge(Edge { from, ..*edge }, copies[&id]);
                }
            }
        }
        Arc::make_mut(&mut self.parameters).extend(source.parameters.iter().cloned());
        self.attachments.extend(source.attachments.iter().cloned());
        copies
    }
}
