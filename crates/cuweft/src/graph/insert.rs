//! Adding a node to a graph, and giving a node other work.

use std::borrow::Borrow;
use std::panic::Location;
use std::sync::Arc;

use cuweft_ir::verify::{self, Invalid};
use cuweft_ir::{self as ir, BodyId, EdgeKind, Identity, NodeId, Op, OpKind};
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use super::{Frontier, Graph, Node, State};
use crate::error::{Error, Result, not_blank};
use crate::work::{self, Site};
use crate::{Device, KernelCall, NodeParams, Test};

/// A node that has passed the checks that need no graph.
pub(crate) struct Prepared {
    node: Arc<ir::Node>,
    /// The kind of its edges from kernels.
    start: EdgeKind,
    parts: Parts,
}

impl Prepared {
    /// `device` is that of a conditional; by default the graph's.
    pub(crate) fn new(
        params: NodeParams,
        site: Site,
        graph: &Graph,
        device: Option<&Device>,
    ) -> Result<Self> {
        let start = match &params {
            NodeParams::Kernel(call) => call.start(),
            _ => EdgeKind::Full,
        };
        let parts = Parts::of(&params, graph)?;
        let node = params.into_node(site, || {
            device.cloned().map_or_else(|| graph.default_device(), Ok)
        })?;
        Ok(Self { node, start, parts })
    }

    #[inline(never)]
    pub(crate) fn plain(launch: &ir::PlainLaunch<'_>, start: EdgeKind) -> Result<Self> {
        let node = Arc::new(launch.to_node());
        work::check(&node.op).map_err(|problem| problem.at(node.name(None)))?;
        Ok(Self {
            node,
            start,
            parts: Parts::None,
        })
    }

    /// Whether it has nothing to do, and no parameter can give it anything. A child is still an
    /// empty node here.
    pub(crate) fn is_idle(&self) -> bool {
        let ir::Node { op, bindings, .. } = &*self.node;
        op.is_no_op() && op.kind() != OpKind::Empty && bindings.is_empty()
    }
}

/// What a node needs from its graph beyond its op.
enum Parts {
    None,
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

    fn add_with_bodies(
        &mut self,
        body: BodyId,
        mut node: ir::Node,
        edges: &[ir::Edge],
        parts: &Parts,
    ) -> Result<NodeId, Invalid> {
        if let Parts::Child(_) = parts {
            // Stands in for the body that is made once the node is admitted.
            node.op = Op::Child(body);
        }
        self.admit(body, &node, parts)?;
        match (&mut node.op, parts) {
            (Op::Child(inner), _) => *inner = self.ir.add_body(),
            (Op::Conditional(conditional), Parts::Conditional { bodies, .. }) => {
                conditional.bodies = (0..*bodies).map(|_| self.ir.add_body()).collect();
            }
            _ => {}
        }
        let id = self.ir.add(body, node, edges);
        if let Parts::Child(child) = parts {
            // What is removed is still held by the snapshot, so nothing is destroyed under the lock.
            self.fill_child(self.ir[id].op.bodies()[0], child)
                .inspect_err(|_| drop(self.remove(id)))?;
        }
        Ok(id)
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
                Arc::make_mut(&mut self.ir.parameters).truncate(kept.0);
                self.ir.attachments.truncate(kept.1);
            }
        }
        checked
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
        let prepared = Prepared::new(params, Location::caller(), self, None)?;
        let id = Frontier::new(self, after).insert(prepared, name)?;
        Ok(self.node(id))
    }

    /// Even a span that nothing records would take a twentieth of a node's time.
    #[inline(always)]
    fn build_span(&self, kind: OpKind) -> Option<Box<EnteredSpan>> {
        let span = || tracing::trace_span!("build", graph = self.name(), %kind).entered();
        (LevelFilter::current() == LevelFilter::TRACE).then(|| Box::new(span()))
    }
}

impl Frontier {
    /// Adds a node, or nothing if that is refused.
    pub(crate) fn insert(&self, prepared: Prepared, name: Option<&str>) -> Result<NodeId> {
        let Prepared {
            mut node,
            start,
            parts,
        } = prepared;
        let body = self.graph.body;
        let _span = self.graph.build_span(node.op.kind());
        if let Some(name) = name {
            Arc::make_mut(&mut node).label = Some(name.into());
        }
        // Borrowed, so that a refused node is dropped after the lock: its destructor may use the graph.
        let id = self.advance(start, |state, edges| {
            name.map_or(Ok(()), |name| state.extras.check_free(body, name))?;
            let id = if let Parts::None = parts {
                state.admit(body, &node, &parts)?;
                state.ir.add(body, Arc::clone(&node), edges)
            } else {
                state.add_with_bodies(body, ir::Node::clone(&node), edges, &parts)?
            };
            state.device = state.device.or_else(|| state.ir[id].op.device());
            name.inspect(|name| state.extras.set_name(body, name, id));
            Ok(id)
        })?;
        parts.finish();
        Ok(id)
    }

    /// Whether [`insert_packed`](Self::insert_packed) takes a launch.
    #[inline]
    pub(crate) fn can_pack(&self, launch: &ir::PlainLaunch<'_>) -> bool {
        self.graph.body == BodyId::ROOT && verify::packable(launch)
    }

    #[inline]
    pub(crate) fn insert_packed(
        &self,
        launch: &ir::PlainLaunch<'_>,
        start: EdgeKind,
    ) -> Result<NodeId> {
        let _span = self.graph.build_span(OpKind::Kernel);
        self.advance(
            start,
            #[inline(always)]
            move |state, edges| {
                state.device.get_or_insert_with(|| launch.kernel.device());
                Ok(state.ir.add_packed(launch, edges))
            },
        )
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
