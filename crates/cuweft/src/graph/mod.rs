//! Graphs: definitions of work that can be listed, edited and instantiated.

mod edges;
mod frontier;
mod insert;
mod inspect;
mod named;
mod node;
mod splice;

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use cuweft_backend::host::Deferred;
use cuweft_ir::{self as ir, BodyId, DeviceId, NodeId, Op};
use parking_lot::{Mutex, MutexGuard};

use crate::Device;
use crate::error::{Error, Result, not_blank};

pub use edges::Edge;
pub(crate) use frontier::Frontier;
pub(crate) use insert::Prepared;
pub use inspect::{GraphSnapshot, Statistics};
use named::Extras;
pub use node::Node;
pub(crate) use node::WeakNode;

/// Work and the order that it must keep, or one body within such a graph.
///
/// Build it with a [`path`](Self::path), node by node through [`Ops`](crate::Ops) and
/// [`add`](Self::add), or by [capture](crate::Stream::capture); they mix freely. It keeps alive
/// everything that its nodes use. Then [`instantiate`](Self::instantiate) it, any number of times.
///
/// A `Graph` is a handle: a clone is the same graph, and any thread may edit it.
/// [`duplicate`](Self::duplicate) makes another graph.
#[derive(Clone)]
pub struct Graph {
    shared: Arc<Shared>,
    body: BodyId,
}

struct Shared {
    id: u64,
    /// Its id, unless it was given one.
    name: OnceLock<String>,
    created: SystemTime,
    state: Mutex<State>,
    statistics: Arc<Mutex<Statistics>>,
}

impl Shared {
    fn name(&self) -> &str {
        self.name.get_or_init(|| self.id.to_string())
    }
}

#[derive(Default)]
struct State {
    ir: ir::Graph,
    extras: Extras,
    /// The first device that it was given.
    device: Option<DeviceId>,
    open_captures: usize,
    captured: bool,
    disposed: bool,
}

/// What left a graph. It is dropped after the lock, since a user's destructor may use the graph.
type Removed = (Vec<(NodeId, Arc<ir::Node>)>, Vec<named::Extra>);

impl State {
    fn remove(&mut self, id: NodeId) -> Removed {
        let nodes = self.ir.remove(id);
        self.forget(nodes)
    }

    fn forget(&mut self, nodes: Vec<(NodeId, Arc<ir::Node>)>) -> Removed {
        let extras = nodes
            .iter()
            .filter_map(|(id, _)| self.extras.remove(*id))
            .collect();
        (nodes, extras)
    }
}

/// A value that kernels set with `cudaGraphSetConditional` and one conditional node tests.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition(pub(crate) ir::Condition);

impl Condition {
    /// The value that it takes each time the graph or body that made it starts.
    pub fn default_value(&self) -> Option<u32> {
        self.0.default
    }
}

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl Graph {
    /// An empty graph, named after its id.
    pub fn new() -> Self {
        Self::with_name(None)
    }

    /// An empty graph with a name, which need not be unique but must not be blank.
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self::with_name(Some(not_blank("graph", name)?)))
    }

    fn with_name(name: Option<&str>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let shared = Shared {
            id,
            name: name.map_or_else(OnceLock::new, |name| name.to_owned().into()),
            created: SystemTime::now(),
            state: Mutex::default(),
            statistics: Arc::default(),
        };
        Self {
            shared: Arc::new(shared),
            body: BodyId::ROOT,
        }
    }

    /// A number that no other graph of this process has. A body has its graph's.
    pub fn id(&self) -> u64 {
        self.shared.id
    }

    /// Its name. A body has its graph's.
    pub fn name(&self) -> &str {
        self.shared.name()
    }

    /// When it was made.
    pub fn created(&self) -> SystemTime {
        self.shared.created
    }

    /// Whether it can be used: it has not been disposed of, nor, as a body, removed with its node.
    pub fn is_valid(&self) -> bool {
        self.lock().is_ok()
    }

    /// The number of nodes directly in it.
    pub fn len(&self) -> usize {
        self.lock().map_or(0, |state| state.ir.len_of(self.body))
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The nodes directly in it, in the order in which they were added.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        Ok(self
            .lock()?
            .ir
            .nodes_in(self.body)
            .map(|id| self.node(id))
            .collect())
    }

    /// The child or conditional node that it is a body of.
    pub fn owner(&self) -> Option<Node> {
        let owner = self.lock().ok()?.ir.body(self.body).owner;
        owner.map(|id| self.node(id))
    }

    /// Makes a condition for one conditional node, here or in a body inside. It takes `default`, if
    /// given, each time this graph or body starts; otherwise a kernel must set it before the test.
    pub fn condition(&self, default: Option<u32>) -> Result<Condition> {
        let condition = ir::Condition::new(ir::ConditionInfo { default });
        self.lock()?
            .ir
            .body_mut(self.body)
            .conditions
            .push(condition.clone());
        Ok(Condition(condition))
    }

    /// The condition that decides whether this body runs, if it is the body of a conditional node
    /// that tests one.
    pub fn tested_condition(&self) -> Option<Condition> {
        match self.owner()?.params().ok()? {
            crate::NodeParams::Conditional {
                test: crate::Test::Condition(condition),
                ..
            } => Some(condition),
            _ => None,
        }
    }

    /// Keeps something alive for as long as this graph, a copy of it, one of their executables or a
    /// launch in flight is. It is dropped after the driver's objects.
    pub fn attach(&self, resource: impl Any + Send + Sync) {
        let resource = Arc::new(Deferred::new(Box::new(resource)));
        self.edit_contents(|graph| graph.attachments.push(resource));
    }

    /// Makes another graph with the same nodes, names and user data. It follows the same parameters,
    /// and the same handles stand for its conditions and graph buffers.
    pub fn duplicate(&self, name: &str) -> Result<Graph> {
        let copy = Graph::named(name)?;
        let source = self.snapshot_contents()?;
        let mut state = copy.lock()?;
        let ids = state
            .ir
            .embed(BodyId::ROOT, &source.ir, self.body, ir::Identity::Kept);
        let State { ir, extras, .. } = &mut *state;
        extras.copy_from(&source.extras, &ids, ir);
        (state.device, state.captured) = (source.device, source.captured);
        drop(state);
        copy.shared.statistics.lock().duplicate_of = Some(self.name().to_owned());
        Ok(copy)
    }

    /// Removes all nodes, and drops what only they held.
    pub fn clear(&self) -> Result<()> {
        let mut state = self.lock()?;
        let nodes = state.ir.clear(self.body);
        let removed = state.forget(nodes);
        drop(state);
        drop(removed);
        Ok(())
    }

    /// Releases everything that the whole graph holds, however many handles remain. Later calls on
    /// them fail. Executables are unaffected, and doing it again does nothing.
    pub fn dispose(&self) {
        let mut state = self.shared.state.lock();
        state.disposed = true;
        let contents = (
            std::mem::take(&mut state.ir),
            std::mem::take(&mut state.extras),
        );
        drop(state);
        drop(contents);
    }

    #[inline(always)]
    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.shared.state.lock();
        if state.disposed || (self.body != BodyId::ROOT && !state.ir.has_body(self.body)) {
            return Err(self.disposed());
        }
        Ok(state)
    }

    #[cold]
    fn disposed(&self) -> Error {
        Error::Disposed(self.name().to_owned())
    }

    pub(crate) fn body(&self) -> BodyId {
        self.body
    }

    pub(crate) fn statistics_cell(&self) -> &Arc<Mutex<Statistics>> {
        &self.shared.statistics
    }

    /// Edits what belongs to the whole graph rather than to a node.
    pub(crate) fn edit_contents(&self, edit: impl FnOnce(&mut ir::Graph)) {
        edit(&mut self.shared.state.lock().ir);
    }

    fn finished(&self) -> Result<MutexGuard<'_, State>> {
        let state = self.lock()?;
        if state.open_captures > 0 {
            return Err(Error::Capture(format!(
                "graph {:?} is still being captured",
                self.name()
            )));
        }
        Ok(state)
    }

    fn snapshot_contents(&self) -> Result<State> {
        let mut state = self.finished()?;
        Ok(State {
            ir: state.ir.snapshot(),
            extras: state.extras.clone(),
            ..*state
        })
    }

    /// A copy of the whole graph that this is a body of.
    pub(crate) fn to_ir(&self) -> Result<ir::Graph> {
        Ok(self.finished()?.ir.snapshot())
    }

    pub(crate) fn suggest_device(&self, device: &Device) {
        self.shared.state.lock().device.get_or_insert(device.id());
    }

    /// The device of the conditional around it, else the first that it was given, else the best.
    pub(crate) fn default_device(&self) -> Result<Device> {
        let state = self.lock()?;
        let around = state
            .ir
            .owners(self.body)
            .find_map(|owner| match &state.ir[owner].op {
                Op::Conditional(conditional) => Some(conditional.device),
                _ => None,
            });
        let known = around.or(state.device);
        drop(state);
        known.map_or_else(Device::best, |id| Ok(Device::of(id)))
    }

    pub(crate) fn begin_capture(&self, device: &Device) {
        self.suggest_device(device);
        let mut state = self.shared.state.lock();
        state.open_captures += 1;
        state.captured = true;
    }

    pub(crate) fn end_capture(&self) {
        self.shared.state.lock().open_captures -= 1;
    }

    /// Removes those of the nodes that are still there, the newest first.
    pub(crate) fn remove_all(&self, ids: &[NodeId]) {
        let mut state = self.shared.state.lock();
        let mut removed = Vec::new();
        for &id in ids.iter().rev() {
            if state.ir.get(id).is_some() {
                removed.push(state.remove(id));
            }
        }
        drop(state);
    }

    /// Whether `test` holds for one of the nodes or a node inside them.
    pub(crate) fn any_within(&self, ids: &[NodeId], test: impl Fn(&ir::Node) -> bool) -> bool {
        let graph = &self.shared.state.lock().ir;
        ids.iter().filter_map(|&id| graph.get(id)).any(|node| {
            let bodies = node
                .op
                .bodies()
                .iter()
                .flat_map(|&body| graph.bodies_within(body));
            test(node)
                || bodies
                    .flat_map(|body| graph.nodes_in(body))
                    .any(|id| test(&graph[id]))
        })
    }
}

impl PartialEq for Graph {
    fn eq(&self, other: &Self) -> bool {
        (self.id(), self.body) == (other.id(), other.body)
    }
}

impl Eq for Graph {}

impl Hash for Graph {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.id(), self.body).hash(state);
    }
}

/// One node a line, with bodies indented.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lock() {
            Ok(state) => state.ir.write_text(f, self.body, 0),
            Err(error) => error.fmt(f),
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({:?}, {})", self.name(), self.body)
    }
}
