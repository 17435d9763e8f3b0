//! Looking at a graph: pictures, snapshots and statistics.

use std::time::{Duration, SystemTime};

use cuweft_ir::dot::{Detail, Dot};
use cuweft_ir::{EdgeKind, NodeId, NodeName};

use super::Graph;
use crate::error::Result;

/// What has been done with a graph and all its executables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Instantiations, those that updates needed included.
    pub instantiations: u64,
    /// Launches submitted.
    pub launches: u64,
    /// Updates applied, in place or not.
    pub updates: u64,
    /// Instantiations, launches and updates that returned an error.
    pub errors: u64,
    /// Launches made with [`Exec::launch_timed`](crate::Exec::launch_timed).
    pub timed_launches: u64,
    /// The device time of all timed launches.
    pub total_time: Duration,
    /// The device time of the latest timed launch.
    pub last_time: Option<Duration>,
    /// When the latest launch was submitted.
    pub last_launch: Option<SystemTime>,
    /// Whether the optimizer rewrote it in the latest instantiation.
    pub optimized: bool,
    /// The name of the graph that it is a [duplicate](Graph::duplicate) of.
    pub duplicate_of: Option<String>,
}

impl Statistics {
    /// The mean device time of the timed launches.
    pub fn mean_time(&self) -> Option<Duration> {
        (self.timed_launches > 0).then(|| self.total_time.div_f64(self.timed_launches as f64))
    }
}

/// A graph's outline at one moment. It keeps nothing alive.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphSnapshot {
    /// The number of nodes.
    pub node_count: usize,
    /// The number of nodes that follow no other.
    pub root_count: usize,
    /// The number of edges.
    pub edge_count: usize,
    /// The first nodes.
    pub nodes: Vec<NodeName>,
    /// The first roots.
    pub roots: Vec<NodeId>,
    /// The first edges, each from a node to a node.
    pub edges: Vec<(NodeId, NodeId, EdgeKind)>,
}

impl Graph {
    /// It as Graphviz DOT, with each node's kind and label.
    pub fn to_dot(&self) -> Result<String> {
        self.to_dot_with(Detail::empty())
    }

    /// It as Graphviz DOT, with more detail.
    pub fn to_dot_with(&self, detail: Detail) -> Result<String> {
        let graph = &self.lock()?.ir;
        Ok(Dot {
            graph,
            body: self.body,
            name: self.name(),
            detail,
        }
        .to_string())
    }

    /// Its counts, and its first 64 nodes, roots and edges.
    pub fn snapshot(&self) -> Result<GraphSnapshot> {
        self.snapshot_up_to(64)
    }

    /// Its counts, and its first `most` nodes, roots and edges.
    pub fn snapshot_up_to(&self, most: usize) -> Result<GraphSnapshot> {
        let graph = &self.lock()?.ir;
        let nodes = || graph.nodes_in(self.body);
        let roots = || nodes().filter(|&id| graph.inputs(id).is_empty());
        let edges = || {
            nodes().flat_map(|to| {
                graph
                    .inputs(to)
                    .iter()
                    .map(move |edge| (edge.from, to, edge.kind))
            })
        };
        Ok(GraphSnapshot {
            node_count: graph.len_of(self.body),
            root_count: roots().count(),
            edge_count: edges().count(),
            nodes: nodes().take(most).map(|id| graph.name_of(id)).collect(),
            roots: roots().take(most).collect(),
            edges: edges().take(most).collect(),
        })
    }

    /// What has been done with it so far.
    pub fn statistics(&self) -> Statistics {
        self.shared.statistics.lock().clone()
    }

    /// Whether it has been instantiated.
    pub fn is_built(&self) -> bool {
        self.shared.statistics.lock().instantiations > 0
    }

    /// Whether the optimizer rewrote it in its latest instantiation.
    pub fn is_optimized(&self) -> bool {
        self.shared.statistics.lock().optimized
    }

    /// Whether a capture has recorded into it.
    pub fn is_captured(&self) -> bool {
        self.shared.state.lock().captured
    }
}
