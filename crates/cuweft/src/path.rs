//! Paths: building a graph the way a stream is written.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use cuweft_ir::{EdgeKind, NodeId, PlainLaunch};
use parking_lot::Mutex;

use crate::error::Result;
use crate::graph::{Frontier, Prepared};
use crate::work::Site;
use crate::{CaptureMode, Device, Graph, Node, NodeParams, Stream};

/// A place in a graph where work is added as on a stream: each node follows the path's *frontier*,
/// then becomes it. [`Ops`](crate::Ops) has the operations. Work with nothing to do, such as an empty
/// copy, adds no node.
///
/// ```
/// # use cuweft::{Device, Graph, Ops};
/// # let device = Device::best()?;
/// let (left, right) = (device.buffer::<u8>(2)?, device.buffer::<u8>(2)?);
/// let graph = Graph::new();
/// let path = graph.path(&device);
/// let branch = path.fork();
/// path.fill(&left, 1)?;
/// branch.fill(&right, 2)?;
/// path.wait_for(&branch)?;
/// path.copy(&left.slice(1..)?, &right.slice(1..)?)?;
///
/// graph.instantiate(&device)?.launch(&device.stream()?)?;
/// assert_eq!(left.read()?, [1, 2]);
/// # Ok::<(), cuweft::Error>(())
/// ```
///
/// A clone shares the frontier; a [`fork`](Self::fork) has its own.
#[derive(Clone)]
pub struct Path(Arc<Inner>);

struct Inner {
    frontier: Frontier,
    /// `None` when a graph or node is used as a path, which then takes the graph's device.
    device: Option<Device>,
    log: Option<Log>,
}

/// The nodes that a capture has added, so that it can take them back.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<NodeId>>>);

impl Log {
    pub(crate) fn ids(&self) -> Vec<NodeId> {
        self.0.lock().clone()
    }

    pub(crate) fn take(&self) -> Vec<NodeId> {
        std::mem::take(&mut self.0.lock())
    }
}

impl Graph {
    /// Starts a path with an empty frontier. Its graph buffers and conditionals go on `device`.
    pub fn path(&self, device: &Device) -> Path {
        self.suggest_device(device);
        Path::new(self, Some(device.clone()), &[], None)
    }
}

impl Path {
    pub(crate) fn new(
        graph: &Graph,
        device: Option<Device>,
        after: &[NodeId],
        log: Option<Log>,
    ) -> Self {
        Self(Arc::new(Inner {
            frontier: Frontier::new(graph, after),
            device,
            log,
        }))
    }

    pub(crate) fn logged(graph: &Graph, device: &Device, after: &[NodeId], log: &Log) -> Self {
        Self::new(graph, Some(device.clone()), after, Some(log.clone()))
    }

    /// The graph, or the body, that it builds.
    pub fn graph(&self) -> &Graph {
        &self.0.frontier.graph
    }

    /// The device that its graph buffers and conditionals go on.
    pub fn device(&self) -> Result<Device> {
        self.0
            .device
            .clone()
            .map_or_else(|| self.graph().default_device(), Ok)
    }

    /// The nodes that its next node will follow.
    pub fn frontier(&self) -> Vec<Node> {
        (self
            .frontier_ids()
            .into_iter()
            .map(|id| self.graph().node(id)))
        .collect()
    }

    /// A new path that starts where this one now is.
    pub fn fork(&self) -> Path {
        Self::new(
            self.graph(),
            self.0.device.clone(),
            &self.frontier_ids(),
            self.0.log.clone(),
        )
    }

    /// As [`fork`](Self::fork), on another device.
    pub fn fork_on(&self, device: &Device) -> Path {
        Self::new(
            self.graph(),
            Some(device.clone()),
            &self.frontier_ids(),
            self.0.log.clone(),
        )
    }

    /// Makes its next node follow `other`'s frontier too. No node is added.
    pub fn wait_for(&self, other: &Path) -> Result<()> {
        self.graph().check_same(other.graph())?;
        self.depend_on(other.frontier())
    }

    /// Makes its next node follow these nodes too. No node is added.
    pub fn depend_on(&self, nodes: impl IntoIterator<Item = impl Borrow<Node>>) -> Result<()> {
        self.widen(&self.graph().ids_of(nodes)?);
        Ok(())
    }

    /// Adds what `record` submits to a stream, and goes on after it. Nothing runs, and on an error
    /// nothing is added.
    pub fn capture<R>(&self, record: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        self.capture_with(CaptureMode::default(), record)
    }

    /// As [`capture`](Self::capture), in the given mode.
    pub fn capture_with<R>(
        &self,
        mode: CaptureMode,
        record: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<R> {
        let stream = self.device()?.stream()?;
        let capture = stream.begin_capture_into(self.graph(), &self.frontier_ids(), mode)?;
        let result = record(&stream)?;
        self.0.frontier.set(&capture.finish()?);
        Ok(result)
    }

    /// Tells it from every other path and stream that exists.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub(crate) fn frontier_ids(&self) -> Vec<NodeId> {
        self.0.frontier.ids()
    }

    pub(crate) fn widen(&self, nodes: &[NodeId]) {
        self.0.frontier.widen(nodes);
    }

    pub(crate) fn add(&self, params: NodeParams, site: Site) -> Result<Node> {
        self.append(Prepared::new(
            params,
            site,
            self.graph(),
            self.0.device.as_ref(),
        )?)
    }

    /// Adds a launch whose maker has given the promise of [`KernelCall::new`](crate::KernelCall::new).
    pub(crate) fn add_plain(&self, launch: &PlainLaunch<'_>, start: EdgeKind) -> Result<Node> {
        let frontier = &self.0.frontier;
        if !frontier.can_pack(launch) {
            return self.append(Prepared::plain(launch, start)?);
        }
        Ok(self.added(frontier.insert_packed(launch, start)?))
    }

    fn append(&self, prepared: Prepared) -> Result<Node> {
        // A graph or a node that is used as a path adds what it is given.
        if self.0.device.is_some() && prepared.is_idle() {
            return Ok(Node::none());
        }
        Ok(self.added(self.0.frontier.insert(prepared, None)?))
    }

    #[inline]
    fn added(&self, id: NodeId) -> Node {
        if let Some(log) = &self.0.log {
            log.0.lock().push(id);
        }
        self.graph().node(id)
    }

    /// Adds all the nodes of an imported capture, or none.
    pub(crate) fn splice(&self, part: &cuweft_ir::Graph, site: Site) -> Result<()> {
        let added = self.0.frontier.splice(part, site)?;
        if let Some(log) = &self.0.log {
            log.0.lock().extend(added);
        }
        Ok(())
    }

    /// Adds a node, then lets `finish` complete it. If that fails, the node is taken back.
    pub(crate) fn add_then<R>(
        &self,
        params: NodeParams,
        site: Site,
        finish: impl FnOnce(Node) -> Result<R>,
    ) -> Result<R> {
        let before = self.frontier_ids();
        let node = self.add(params, site)?;
        finish(node.clone()).inspect_err(|_| {
            node.remove();
            self.0.frontier.set(&before);
        })
    }
}

impl fmt::Debug for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Path(in {:?} after {:?})",
            self.graph().name(),
            self.frontier_ids()
        )
    }
}
