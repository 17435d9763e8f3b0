//! Topological order, and which nodes come before which.

use std::sync::OnceLock;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::{BodyId, Graph, NodeId};

/// A topological order of every body of an acyclic graph.
#[derive(Clone, Debug)]
pub struct Order {
    bodies: Vec<Vec<NodeId>>,
    positions: Vec<u32>,
    trees: OnceLock<[Tree; 2]>,
}

impl Order {
    /// Sorts each body, keeping the order in which nodes were added wherever the edges allow.
    ///
    /// # Errors
    /// The nodes of a cycle, in the direction of its edges.
    pub fn of(graph: &Graph) -> Result<Self, Vec<NodeId>> {
        const UNSEEN: u32 = u32::MAX;
        const OPEN: u32 = u32::MAX - 1;
        let mut bodies = vec![Vec::new(); graph.body_slots()];
        let mut positions = vec![UNSEEN; graph.node_slots()];
        let mut stack = Vec::new();
        for body in graph.bodies() {
            let sorted = &mut bodies[body.index()];
            if let Some(nodes) = graph.nodes_as_added(body) {
                sorted.extend_from_slice(nodes);
                (nodes.iter().zip(0..)).for_each(|(id, place)| positions[id.index()] = place);
                continue;
            }
            sorted.reserve(graph.len_of(body));
            for start in graph.nodes_in(body) {
                if positions[start.index()] != UNSEEN {
                    continue;
                }
                let inputs = graph.inputs(start);
                // Most nodes follow only nodes that were added before them.
                if inputs
                    .iter()
                    .all(|edge| positions[edge.from.index()] < OPEN)
                {
                    positions[start.index()] = sorted.len() as u32;
                    sorted.push(start);
                    continue;
                }
                positions[start.index()] = OPEN;
                stack.push((start, inputs.iter()));
                while let Some((id, inputs)) = stack.last_mut() {
                    let Some(from) = inputs.next().map(|edge| edge.from) else {
                        positions[id.index()] = sorted.len() as u32;
                        sorted.push(*id);
                        stack.pop();
                        continue;
                    };
                    if positions[from.index()] == OPEN {
                        let open = stack.iter().rev().map(|(id, _)| *id);
                        let rest = open.take_while(|&id| id != from);
                        return Err(std::iter::once(from).chain(rest).collect());
                    }
                    if positions[from.index()] == UNSEEN {
                        positions[from.index()] = OPEN;
                        stack.push((from, graph.inputs(from).iter()));
                    }
                }
            }
        }
        Ok(Self {
            bodies,
            positions,
            trees: OnceLock::new(),
        })
    }

    /// The nodes of a body, each after all that it depends on.
    pub fn nodes_in(&self, body: BodyId) -> &[NodeId] {
        &self.bodies[body.index()]
    }

    /// The node's place in its body's order.
    pub fn position(&self, id: NodeId) -> usize {
        self.positions[id.index()] as usize
    }

    /// Whether a path of edges leads from `earlier` to `later`, two nodes of one body.
    pub fn precedes(&self, graph: &Graph, earlier: NodeId, later: NodeId) -> bool {
        self.first_not_before(graph, &[earlier], later).is_none()
    }

    /// The first of `nodes` that no path leads to from `anchor`.
    pub fn first_not_after(
        &self,
        graph: &Graph,
        nodes: &[NodeId],
        anchor: NodeId,
    ) -> Option<NodeId> {
        self.first_unreached(graph, Direction::Forward, anchor, nodes)
    }

    /// The first of `nodes` from which no path leads to `anchor`.
    pub fn first_not_before(
        &self,
        graph: &Graph,
        nodes: &[NodeId],
        anchor: NodeId,
    ) -> Option<NodeId> {
        self.first_unreached(graph, Direction::Backward, anchor, nodes)
    }

    /// Whether a path leads from `earlier` to `later`, as far as that shows in constant time.
    ///
    /// Two spanning trees answer for chains, forks and joins, allowing for a few steps off them at
    /// either end.
    fn plainly_precedes(&self, graph: &Graph, earlier: NodeId, later: NodeId) -> bool {
        let [forward, backward] = self.trees.get_or_init(|| {
            [Direction::Forward, Direction::Backward].map(|way| Tree::new(graph, self, way))
        });
        let on_a_tree_path = |from, to| forward.has_below(from, to) || backward.has_below(to, from);
        on_a_tree_path(earlier, later) || {
            let starts = Direction::Forward.nearby(graph, earlier);
            let ends = Direction::Backward.nearby(graph, later);
            (starts.iter()).any(|&start| ends.iter().any(|&end| on_a_tree_path(start, end)))
        }
    }

    /// One search serves all the targets that are not plainly reached.
    fn first_unreached(
        &self,
        graph: &Graph,
        direction: Direction,
        anchor: NodeId,
        targets: &[NodeId],
    ) -> Option<NodeId> {
        let is_plainly_reached = |target| match direction {
            Direction::Forward => self.plainly_precedes(graph, anchor, target),
            Direction::Backward => self.plainly_precedes(graph, target, anchor),
        };
        let distance =
            |id| direction.sign() * (self.position(id) as i64 - self.position(anchor) as i64);
        let mut open = (targets.iter().copied()).filter(|&target| !is_plainly_reached(target));
        let horizon = open.clone().map(distance).max()?;

        let mut reached = FxHashSet::default();
        let mut pending = vec![anchor];
        while let Some(id) = pending.pop() {
            let next = direction.neighbours(graph, id);
            pending.extend(next.filter(|&next| distance(next) <= horizon && reached.insert(next)));
        }
        open.find(|target| !reached.contains(target))
    }
}

const NEARBY: usize = 4;

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Backward,
}

impl Direction {
    fn sign(self) -> i64 {
        match self {
            Self::Forward => 1,
            Self::Backward => -1,
        }
    }

    fn reversed(self) -> Self {
        match self {
            Self::Forward => Self::Backward,
            Self::Backward => Self::Forward,
        }
    }

    /// A node and the first few that it leads to.
    fn nearby(self, graph: &Graph, id: NodeId) -> SmallVec<[NodeId; NEARBY]> {
        let mut nodes = SmallVec::from_slice(&[id]);
        for next in 0..NEARBY {
            let Some(&id) = nodes.get(next) else { break };
            nodes.extend(self.neighbours(graph, id).take(NEARBY - nodes.len()));
        }
        nodes
    }

    fn neighbours(self, graph: &Graph, id: NodeId) -> impl Iterator<Item = NodeId> {
        let (outputs, inputs) = match self {
            Self::Forward => (graph.outputs(id), &[][..]),
            Self::Backward => (&[][..], graph.inputs(id)),
        };
        (outputs.iter().copied()).chain(inputs.iter().map(|edge| edge.from))
    }
}

/// A spanning forest in which each node hangs from the neighbour with the longest path behind it,
/// numbered so that a subtree is an interval.
#[derive(Clone, Debug)]
struct Tree {
    first: Vec<u32>,
    size: Vec<u32>,
}

impl Tree {
    fn new(graph: &Graph, order: &Order, direction: Direction) -> Self {
        let mut nodes = order.bodies.concat();
        if matches!(direction, Direction::Backward) {
            nodes.reverse();
        }
        let mut depth = vec![0u32; graph.node_slots()];
        let mut parent_of = |&id: &NodeId| {
            let parent = (direction.reversed().neighbours(graph, id))
                .max_by_key(|neighbour| depth[neighbour.index()]);
            depth[id.index()] = parent.map_or(0, |parent| depth[parent.index()] + 1);
            parent
        };
        let parents: Vec<_> = nodes.iter().map(&mut parent_of).collect();

        let mut size = vec![1; graph.node_slots()];
        for (id, parent) in nodes.iter().zip(&parents).rev() {
            if let Some(parent) = parent {
                size[parent.index()] += size[id.index()];
            }
        }
        let mut first = vec![0; graph.node_slots()];
        let mut next_below = vec![0; graph.node_slots()];
        let mut next_root = 0;
        for (id, parent) in nodes.iter().zip(&parents) {
            let next = parent.map_or(&mut next_root, |parent| &mut next_below[parent.index()]);
            first[id.index()] = *next;
            *next += size[id.index()];
            next_below[id.index()] = first[id.index()] + 1;
        }
        Self { first, size }
    }

    fn has_below(&self, above: NodeId, below: NodeId) -> bool {
        let first = self.first[above.index()];
        (first + 1..first + self.size[above.index()]).contains(&self.first[below.index()])
    }
}
