//! Divides a body into walls, and the regions between them within which units may move.
//!
//! Two units are in one region only if the same walls come before both and after both. Ordering a
//! whole region after another therefore adds no order between walls.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cuweft_ir::{BodyId, NodeId};
use rustc_hash::FxHashMap;

use crate::schedule::Input;
use crate::survey::{Role, Survey};

/// The most nodes that are scheduled together. It keeps planning linear in the size of a graph.
const WINDOW: usize = 4096;

/// The most nearest walls that are remembered of a node.
const MAX_NEIGHBOURS: usize = 16;

/// One wall, or the nodes of a region in written order.
pub(crate) struct Part {
    pub nodes: Vec<NodeId>,
    /// The earlier parts that it follows.
    pub inputs: Vec<Input>,
}

/// The parts of a body, each after those that it follows.
pub(crate) fn divide(survey: &Survey<'_>, body: BodyId) -> Vec<Part> {
    let (graph, nodes) = (survey.written, survey.written.order().nodes_in(body));
    let above = nearest_walls(survey, nodes.iter(), |id| {
        graph.inputs(id).iter().map(|edge| edge.from)
    });
    let below = nearest_walls(survey, nodes.iter().rev(), |id| {
        graph.outputs(id).iter().copied()
    });
    let mut parts: Vec<Part> = Vec::new();
    let mut open = FxHashMap::default();
    let mut part_of = Vec::with_capacity(nodes.len());
    for (position, &id) in nodes.iter().enumerate() {
        let key = (!is_wall(survey, id)).then_some((above[position], below[position]));
        let current = key.and_then(|key| open.get(&key).copied());
        let part = current
            .filter(|&part: &usize| parts[part].nodes.len() < WINDOW)
            .unwrap_or_else(|| {
                parts.push(Part {
                    nodes: Vec::new(),
                    inputs: current.map(Input::full).into_iter().collect(),
                });
                open.extend(key.map(|key| (key, parts.len() - 1)));
                parts.len() - 1
            });
        part_of.push(part);
        parts[part].nodes.push(id);
        let inputs = graph.inputs(id).iter().map(|edge| Input {
            from: part_of[survey.position(edge.from)],
            kind: edge.kind,
        });
        parts[part]
            .inputs
            .extend(inputs.filter(|input| input.from != part));
    }
    sorted(parts)
}

fn is_wall(survey: &Survey<'_>, id: NodeId) -> bool {
    matches!(survey.roles[id.index()], Role::Wall(_))
}

/// By position, a number for the set of walls that are reached without passing another. A node
/// with too many stands for them, which divides the body more finely than needed.
fn nearest_walls<'a, Neighbours: Iterator<Item = NodeId>>(
    survey: &Survey<'_>,
    nodes: impl ExactSizeIterator<Item = &'a NodeId>,
    neighbours: impl Fn(NodeId) -> Neighbours,
) -> Vec<usize> {
    let mut numbers = vec![0; nodes.len()];
    let mut sets = vec![Vec::new()];
    let mut known = FxHashMap::from_iter([(Vec::new(), 0)]);
    let mut set = Vec::new();
    for &id in nodes {
        set.clear();
        if !is_wall(survey, id) {
            neighbours(id)
                .for_each(|next| set.extend_from_slice(&sets[numbers[survey.position(next)]]));
            set.sort_unstable();
            set.dedup();
        }
        if is_wall(survey, id) || set.len() > MAX_NEIGHBOURS {
            set = vec![id];
        }
        numbers[survey.position(id)] = known.get(&set).copied().unwrap_or_else(|| {
            sets.push(set.clone());
            known.insert(set.clone(), sets.len() - 1);
            sets.len() - 1
        });
    }
    numbers
}

fn sorted(mut parts: Vec<Part>) -> Vec<Part> {
    for part in &mut parts {
        part.inputs.sort_unstable();
        part.inputs.dedup();
    }
    let inputs: Vec<Vec<_>> = (parts
        .iter()
        .map(|part| part.inputs.iter().map(|input| input.from).collect()))
    .collect();
    let order = topological(&inputs, |part| part);
    let mut places = vec![0; parts.len()];
    order
        .iter()
        .zip(0..)
        .for_each(|(&part, place)| places[part] = place);
    let moved = |part: usize| Part {
        nodes: std::mem::take(&mut parts[part].nodes),
        inputs: parts[part]
            .inputs
            .iter()
            .map(|input| Input {
                from: places[input.from],
                ..*input
            })
            .collect(),
    };
    order.into_iter().map(moved).collect()
}

/// An order in which everything follows its `inputs`, and otherwise goes by rising `rank`.
pub(crate) fn topological<Rank: Ord>(
    inputs: &[Vec<usize>],
    rank: impl Fn(usize) -> Rank,
) -> Vec<usize> {
    let mut outputs = vec![Vec::new(); inputs.len()];
    let mut waiting: Vec<_> = inputs.iter().map(Vec::len).collect();
    for (to, sources) in inputs.iter().enumerate() {
        sources.iter().for_each(|&from| outputs[from].push(to));
    }
    let entry = |index| Reverse((rank(index), index));
    let mut ready: BinaryHeap<_> = (0..inputs.len())
        .filter(|&index| waiting[index] == 0)
        .map(entry)
        .collect();
    let mut order = Vec::with_capacity(inputs.len());
    while let Some(Reverse((_, next))) = ready.pop() {
        order.push(next);
        for &to in &outputs[next] {
            waiting[to] -= 1;
            ready.extend((waiting[to] == 0).then(|| entry(to)));
        }
    }
    assert_eq!(order.len(), inputs.len(), "the optimizer made a cycle");
    order
}
