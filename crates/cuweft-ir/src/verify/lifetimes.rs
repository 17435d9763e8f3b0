//! Every use of a graph buffer lies between its alloc node and its free node.

use rustc_hash::FxHashMap;

use super::{Invalid, Problem, Verified};
use crate::{Addresses, BodyId, Buffer, Graph, NodeId, Op};

/// The nodes that have to do with one graph buffer, or with an output that the graph frees.
#[derive(Clone, Debug)]
pub struct Lifetime {
    /// The buffer.
    pub buffer: Buffer,
    /// The node that allocates it.
    pub alloc: Option<NodeId>,
    /// The node that frees it.
    pub free: Option<NodeId>,
    /// The other nodes that refer to it, in any body, by rising id.
    pub uses: Vec<NodeId>,
}

/// The lifetimes in a graph.
#[derive(Clone, Debug, Default)]
pub struct Lifetimes(pub Vec<Lifetime>);

impl Lifetimes {
    /// Collects the lifetimes, leaving out the graph buffers that have an address.
    pub fn of(graph: &Graph, addresses: &Addresses) -> Result<Self, Invalid> {
        let mut lifetimes: Vec<Lifetime> = Vec::new();
        let mut places = FxHashMap::default();
        let is_exempt =
            |buffer: &Buffer| buffer.is_graph_buffer() && addresses.of(buffer).is_some();
        for (id, node) in graph.nodes() {
            let (Op::Alloc(buffer) | Op::Free(buffer)) = &node.op else {
                continue;
            };
            if is_exempt(buffer) {
                continue;
            }
            let place = *places.entry(buffer).or_insert_with(|| {
                lifetimes.push(Lifetime {
                    buffer: buffer.clone(),
                    alloc: None,
                    free: None,
                    uses: Vec::new(),
                });
                lifetimes.len() - 1
            });
            lifetimes[place].add_end(graph, id)?;
        }
        for (id, node) in graph.nodes() {
            let mut stray = None;
            node.op
                .for_each_view(|view, _| match places.get(&view.buffer) {
                    Some(&place) if lifetimes[place].uses.last() == Some(&id) => {}
                    Some(&place) => lifetimes[place].uses.push(id),
                    None if view.buffer.is_graph_buffer() && !is_exempt(&view.buffer) => {
                        stray = Some(&view.buffer)
                    }
                    None => {}
                });
            if let Some(buffer) = stray {
                let buffer = buffer.to_string();
                return Err(Problem::NeverAllocated { buffer }.at(graph.name_of(id)));
            }
        }
        Ok(Self(lifetimes))
    }

    pub(super) fn check(&self, graph: &Verified) -> Result<(), Invalid> {
        self.0.iter().try_for_each(|lifetime| lifetime.check(graph))
    }
}

impl Lifetime {
    fn add_end(&mut self, graph: &Graph, id: NodeId) -> Result<(), Invalid> {
        let is_alloc = matches!(graph[id].op, Op::Alloc(_));
        let end = if is_alloc {
            &mut self.alloc
        } else {
            &mut self.free
        };
        let Some(other) = end.replace(id) else {
            return Ok(());
        };
        let (buffer, other) = (self.buffer.to_string(), Box::new(graph.name_of(other)));
        let problem = if is_alloc {
            Problem::AllocatedTwice { buffer, other }
        } else {
            Problem::FreedTwice { buffer, other }
        };
        Err(problem.at(graph.name_of(id)))
    }

    fn check(&self, graph: &Verified) -> Result<(), Invalid> {
        let buffer = || self.buffer.to_string();
        let name = |id| Box::new(graph.name_of(id));
        let refuse = |id, problem: Problem| Err(problem.at(graph.name_of(id)));
        let body = self
            .alloc
            .map_or(BodyId::ROOT, |alloc| graph.body_of(alloc));

        match (self.alloc, self.free) {
            (None, Some(free)) if self.buffer.is_graph_buffer() => {
                return refuse(free, Problem::NeverAllocated { buffer: buffer() });
            }
            (Some(alloc), Some(free)) if graph.body_of(free) != body => {
                return refuse(
                    free,
                    Problem::FreedInOtherBody {
                        buffer: buffer(),
                        alloc: name(alloc),
                    },
                );
            }
            _ => {}
        }

        let mut lifted = Vec::with_capacity(self.uses.len() + 1);
        for &id in &self.uses {
            match (graph.lift(id, body), self.alloc) {
                (Some(outer), _) => lifted.push(outer),
                (None, alloc) => {
                    let alloc = name(alloc.expect("the top level holds every node"));
                    return refuse(
                        id,
                        Problem::OutsideAllocatingBody {
                            buffer: buffer(),
                            alloc,
                        },
                    );
                }
            }
        }
        let culprit = |outer| {
            (self.uses.iter().copied())
                .find(|&id| graph.lift(id, body) == Some(outer))
                .unwrap_or(outer)
        };

        if let Some(free) = self.free
            && let Some(late) = graph.order().first_not_before(graph, &lifted, free)
        {
            return refuse(
                culprit(late),
                Problem::UseAfterFree {
                    buffer: buffer(),
                    free: name(free),
                },
            );
        }
        lifted.extend(self.free);
        if let Some(alloc) = self.alloc
            && let Some(early) = graph.order().first_not_after(graph, &lifted, alloc)
        {
            return refuse(
                culprit(early),
                Problem::UseBeforeAlloc {
                    buffer: buffer(),
                    alloc: name(alloc),
                },
            );
        }
        Ok(())
    }
}
