//! Adding a node to a graph, and giving a node other work.

use std::borrow::Borrow;
use std::panic::Location;
use std::sync::Arc;

use cuweft_ir::verify::{self, Invalid};
use cuweft_ir::{self as ir, BodyId, EdgeKind, Identity, NodeId, Op, OpKind};
use smallvec::SmallVec;

use super::{Graph, Node, State};
use crate::error::{Error, Result, not_blank};
use crate::work::Site;
use crate::{Device, KernelCall, NodeParams, Test};

/// Whether work with nothing to do gets a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoOps {
    Keep,
    Skip,
}

/// Where and how a node is added.
#[derive(Clone, Copy)]
pub(crate) struct Addition<'a> {
    pub(crate) after: &'a [NodeId],
    pub(crate) site: Site,
    /// The device of a conditional; by default the graph's.
    pub(crate) device: Option<&'a Device>,
    pub(crate) no_ops: NoOps,
    pub(crate) name: Option<&'a str>,
}

/// What a node needs from its graph beyond its op.
enum Parts {
    None,
    Kernel {
        start: EdgeKind,
    },
    Child(Box<Child>),
    Conditional {
        bodies: usize,
        declares_condition: bool,
    },
}

struct Child {
    graph: Graph,
    /// Taken beforehand, so that no two graphs are ever locked at once.
    contents: State,
    identity: Identity,
}

impl Parts {
    fn of(params: &NodeParams, parent: &Graph) -> Result<Self> {
        let child = |graph: &Graph, identity| {
            let contents = graph.snapshot_contents()?;
            Ok(Parts::Child(Box::new(Child {
                graph: graph.clone(),
                contents,
                identity,
            })))
        };
        match params {
            NodeParams::Kernel(call) => Ok(Parts::Kernel {
                start: call.start(),
            }),
            NodeParams::Child(graph) => child(graph, Identity::Fresh),
            NodeParams::MovedChild(graph) if graph.id() == parent.id() => Err(Error::Argument(
                "a graph cannot be moved into itself; embed a copy".into(),
            )),
            NodeParams::MovedChild(graph) => child(graph, Identity::Kept),
            NodeParams::Conditional { test, bodies, .. } => Ok(Parts::Conditional {
                bodies: *bodies,
                declares_condition: *test == Test::NewCondition,
            }),
            _ => Ok(Parts::None),
        }
    }

    /// Empties a child that was moved.
    fn finish(self) {
        if let Parts::Child(child) = self
            && child.identity == Identity::Kept
        {
            let moved: Vec<_> = child.contents.ir.nodes_in(child.graph.body).collect();
            child.graph.remove_all(&moved);
        }
    }
}

impl State {
    /// Checks a node's place in `body`, declaring its condition first if it brings its own.
    fn admit(&mut self, body: BodyId, node: &ir::Node, parts: &Parts) -> Result<(), Invalid> {
        let declared = self.ir.body(body).conditions.len();
        if let Parts::Conditional {
            declares_condition: true,
            ..
        } = parts
        {
            node.op.for_each_condition(|condition| {
                self.ir.body_mut(body).conditions.push(condition.clone())
            });
        }
        verify::placement(&self.ir, body, &node.op).map_err(|problem| {
            self.ir.body_mut(body).conditions.truncate(declared);
            problem.at(node.name(None))
        })
    }

    fn give_bodies(&mut self, op: &mut Op, parts: &Parts) {
        match (op, parts) {
            (Op::Child(body), _) => *body = self.ir.add_body(),
            (Op::Conditional(conditional), Parts::Conditional { bodies, .. }) => {
                conditional.bodies = (0..*bodies).map(|_| self.ir.add_body()).collect();
            }
            _ => {}
        }
    }

    /// Fills the new body of a child node. If that breaks a rule, the caller removes the body.
    fn fill_child(&mut self, body: BodyId, child: &Child) -> Result<(), Invalid> {
        let kept = (self.ir.parameters.len(), self.ir.attachments.len());
        let copies = self
            .ir
            .embed(body, &child.contents.ir, child.graph.body, child.identity);
        let bodies = self.ir.bodies_within(body);
        let mut nodes = bodies.iter().flat_map(|&inner| self.ir.nodes_in(inner));
        let checked = nodes.try_for_each(|id| {
            verify::placement(&self.ir, self.ir.body_of(id), &self.ir[id].op)
                .map_err(|problem| problem.at(self.ir.name_of(id)))
        });
        drop(nodes);
        match checked {
            Ok(()) => self
                .extras
                .copy_from(&child.contents.extras, &copies, &self.ir),
            Err(_) => {
                self.ir.parameters.truncate(kept.0);
                self.ir.attachments.truncate(kept.1);
            }
        }
        checked
    }

    pub(super) fn edges_from(
        &self,
        after: &[NodeId],
        start: EdgeKind,
    ) -> Result<SmallVec<[ir::Edge; 4]>> {
        let mut edges = SmallVec::<[ir::Edge; 4]>::with_capacity(after.len());
        for &from in after {
            let source = self.ir.get(from).ok_or_else(|| {
                Error::WrongNode(format!(
                    "the new node would follow node {from}, which has been removed"
                ))
            })?;
            let kind = if source.op.kind() == OpKind::Kernel {
                start
            } else {
                EdgeKind::Full
            };
            edges.push(ir::Edge { from, kind });
        }
        edges.sort_unstable();
        edges.dedup();
        Ok(edges)
    }
}

impl Graph {
    /// Adds any work after the given nodes.
    #[track_caller]
    pub fn add(
        &self,
        params: NodeParams,
        after: impl IntoIterator<Item = impl Borrow<Node>>,
    ) -> Result<Node> {
        self.add_as(None, params, &self.ids_of(after)?)
    }

    /// As [`add`](Self::add), under a name that [`find`](Self::find) knows it by and that is also
    /// its label.
    #[track_caller]
    pub fn add_named(&self, name: &str, params: NodeParams, after: &[&Node]) -> Result<Node> {
        self.add_as(
            Some(not_blank("node", name)?),
            params,
            &self.ids_of(after.iter().copied())?,
        )
    }

    /// Adds an empty node after all the given nodes.
    #[track_caller]
    pub fn join(&self, nodes: impl IntoIterator<Item = impl Borrow<Node>>) -> Result<Node> {
        self.add(NodeParams::Empty, nodes)
    }

    /// A graph that runs named kernel calls one after another.
    #[track_caller]
    pub fn from_kernels<'a>(
        name: &str,
        calls: impl IntoIterator<Item = (&'a str, KernelCall)>,
    ) -> Result<Graph> {
        let graph = Graph::named(name)?;
        let mut last = None;
        for (name, call) in calls {
            let after: Vec<&Node> = last.iter().collect();
            last = Some(graph.add_named(name, NodeParams::Kernel(call), &after)?);
        }
        Ok(graph)
    }

    #[track_caller]
    fn add_as(&self, name: Option<&str>, params: NodeParams, after: &[NodeId]) -> Result<Node> {
        let addition = Addition {
            after,
            site: Location::caller(),
            device: None,
            no_ops: NoOps::Keep,
            name,
        };
        Ok(self
            .insert(params, addition)?
            .map_or_else(Node::none, |id| self.node(id)))
    }

    /// Adds a node, or nothing if that is refused or skipped.
    pub(crate) fn insert(
        &self,
        params: NodeParams,
        addition: Addition<'_>,
    ) -> Result<Option<NodeId>> {
        let Addition {
            after,
            site,
            device,
            no_ops,
            name,
        } = addition;
        let parts = Parts::of(&params, self)?;
        let is_explicitly_empty = matches!(params.kind(), OpKind::Empty | OpKind::Child);
        let mut node = params.into_node(site, || {
            device.cloned().map_or_else(|| self.default_device(), Ok)
        })?;
        if no_ops == NoOps::Skip
            && node.op.is_no_op()
            && node.bindings.is_empty()
            && !is_explicitly_empty
        {
            return Ok(None);
        }
        if let Some(name) = name {
            Arc::make_mut(&mut node).label = Some(name.into());
        }

        let mut state = self.lock()?;
        let start = if let Parts::Kernel { start } = parts {
            start
        } else {
            EdgeKind::Full
        };
        let edges = state.edges_from(after, start)?;
        name.map_or(Ok(()), |name| state.extras.check_free(self.body, name))?;
        if matches!(parts, Parts::Child(_)) {
            // Stands in for the body that is made once the node is admitted.
            Arc::make_mut(&mut node).op = Op::Child(self.body);
        }
        state.admit(self.body, &node, &parts)?;
        if !matches!(parts, Parts::None | Parts::Kernel { .. }) {
            state.give_bodies(&mut Arc::make_mut(&mut node).op, &parts);
        }
        state.device = state.device.or_else(|| node.op.device());
        let id = state.ir.add(self.body, node, &edges);

        if let Parts::Child(child) = &parts {
            let body = state.ir[id].op.bodies()[0];
            // What is removed is still held by the snapshot, so nothing is destroyed under the lock.
            state
                .fill_child(body, child)
                .inspect_err(|_| drop(state.remove(id)))?;
        }
        name.inspect(|name| state.extras.set_name(self.body, name, id));
        drop(state);
        parts.finish();
        Ok(Some(id))
    }
}

impl Node {
    /// Gives it other work of the same kind. Its edges, label and name stay, and executables made
    /// earlier are unaffected. A conditional keeps its form and its bodies.
    #[track_caller]
    pub fn set_params(&self, params: NodeParams) -> Result<()> {
        let (graph, id) = self.locate()?;
        let old = graph
            .lock()?
            .ir
            .get(id)
            .cloned()
            .ok_or_else(|| self.removed())?;
        let parts = Parts::of(&params, &graph)?;
        let mut new = params.replacing(&old, id, Location::caller())?;

        let mut state = graph.lock()?;
        let current = state.ir.get(id).ok_or_else(|| self.removed())?;
        let mut old_body = None;
        if let Parts::Child(child) = &parts {
            old_body = Some(current.op.bodies()[0]);
            let body = state.ir.add_body();
            state.ir.body_mut(body).owner = Some(id);
            state
                .fill_child(body, child)
                .inspect_err(|_| drop(state.ir.remove_body(body)))?;
            new.op = Op::Child(body);
        } else {
            state.admit(graph.body, &new, &parts)?;
        }
        let _replaced = state.ir.replace(id, Arc::new(new));
        let _removed = old_body.map(|body| {
            let nodes = state.ir.remove_body(body);
            state.forget(nodes)
        });
        drop(state);
        parts.finish();
        Ok(())
    }
}
