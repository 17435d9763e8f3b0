//! Finding nodes by name, and the user's data on them.

use std::any::Any;
use std::sync::Arc;

use cuweft_ir::{self as ir, BodyId, NodeId};
use rustc_hash::FxHashMap;

use super::{Graph, Node};
use crate::error::{Error, Result, not_blank};

/// What a node may have that no executable needs.
#[derive(Clone, Default)]
pub(super) struct Extra {
    name: Option<(BodyId, Arc<str>)>,
    user_data: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Default)]
pub(super) struct Extras {
    by_node: FxHashMap<NodeId, Extra>,
    by_name: FxHashMap<(BodyId, Arc<str>), NodeId>,
}

impl Extras {
    fn find(&self, body: BodyId, name: &str) -> Option<NodeId> {
        self.by_name.get(&(body, name.into())).copied()
    }

    pub(super) fn check_free(&self, body: BodyId, name: &str) -> Result<()> {
        match self.find(body, name) {
            Some(_) => Err(Error::NameTaken {
                what: "node",
                name: name.to_owned(),
            }),
            None => Ok(()),
        }
    }

    pub(super) fn set_name(&mut self, body: BodyId, name: &str, id: NodeId) {
        let key = (body, Arc::from(name));
        self.by_node.entry(id).or_default().name = Some(key.clone());
        self.by_name.insert(key, id);
    }

    pub(super) fn remove(&mut self, id: NodeId) -> Option<Extra> {
        let extra = self.by_node.remove(&id)?;
        extra.name.as_ref().and_then(|key| self.by_name.remove(key));
        Some(extra)
    }

    /// Gives copied nodes, which are now in `graph`, what their originals have.
    pub(super) fn copy_from(
        &mut self,
        source: &Extras,
        copies: &FxHashMap<NodeId, NodeId>,
        graph: &ir::Graph,
    ) {
        for (original, extra) in &source.by_node {
            let Some(&id) = copies.get(original) else {
                continue;
            };
            self.by_node
                .entry(id)
                .or_default()
                .user_data
                .clone_from(&extra.user_data);
            if let Some((_, name)) = &extra.name {
                self.set_name(graph.body_of(id), name, id);
            }
        }
    }
}

impl Graph {
    /// The node that was [added](Self::add_named) directly to it under this name.
    pub fn find(&self, name: &str) -> Result<Option<Node>> {
        let id = self
            .lock()?
            .extras
            .find(self.body, not_blank("node", name)?);
        Ok(id.map(|id| self.node(id)))
    }

    /// Removes the node with this name, and its edges. Returns whether there was one.
    pub fn remove(&self, name: &str) -> Result<bool> {
        Ok(self.find(name)?.is_some_and(|node| node.remove()))
    }
}

impl Node {
    /// The name that it was [added](Graph::add_named) under.
    pub fn name(&self) -> Option<String> {
        let (state, id) = self.lock().ok()?;
        let (_, name) = state.extras.by_node.get(&id)?.name.as_ref()?;
        Some(name.to_string())
    }

    /// Gives it data of the user's own, which is dropped when the node is removed.
    pub fn set_user_data(&self, data: impl Any + Send + Sync) -> Result<()> {
        let (mut state, id) = self.lock()?;
        let _old = state
            .extras
            .by_node
            .entry(id)
            .or_default()
            .user_data
            .replace(Arc::new(data));
        drop(state);
        Ok(())
    }

    /// Its user data, if it has some of this type.
    pub fn user_data<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        let (state, id) = self.lock().ok()?;
        state
            .extras
            .by_node
            .get(&id)?
            .user_data
            .clone()?
            .downcast()
            .ok()
    }
}
