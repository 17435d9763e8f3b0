//! Follows changes to the written graph, in time proportional to the change.

use std::sync::Arc;

use cuweft_ir::verify::Verified;
use cuweft_ir::{Node, NodeId, Op};
use rustc_hash::FxHashMap;

use super::{Hold, Plan, guards};

/// Why a plan no longer stands for the written graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Stale {
    /// The written node whose change broke it.
    pub node: NodeId,
    /// What the plan had relied on.
    pub why: String,
}

impl Plan {
    /// Follows new ops or enabled states of `changed` written nodes, which keep their kinds, bodies,
    /// conditions and graph buffers. Returns the planned nodes that changed with them. Calling it
    /// again with the old graph undoes it.
    ///
    /// # Errors
    /// The plan relied on something that no longer holds. It is unchanged.
    pub fn refresh(
        &mut self,
        written: &Verified,
        changed: &[NodeId],
    ) -> Result<Vec<NodeId>, Stale> {
        let mut moved = Vec::new();
        for &node in changed {
            let (new, stale) = (&written[node], |why: &str| Stale {
                node,
                why: why.to_owned(),
            });
            let old = match self.holds.get(node.index()).unwrap_or(&Hold::Nothing) {
                Hold::Nothing => self
                    .destinations_of(node)
                    .first()
                    .map(|to| &self.graph[to.planned]),
                Hold::Everything(old) if old.op == new.op && old.enabled == new.enabled => None,
                Hold::Everything(_) => {
                    return Err(stale("it had no work of its own when it was planned"));
                }
                Hold::Footprint(guard) if guard.is_untroubled_by(new) => None,
                Hold::Footprint(guard) => {
                    guard
                        .check(new, self.history.slack(node), &self.options)
                        .map_err(stale)?;
                    moved.push(node);
                    Some(&*guard.now)
                }
            };
            if old.is_some_and(|old| self.watch.finds_race(written, node, old)) {
                return Err(stale("it may now race with another node"));
            }
        }
        moved.sort_unstable();
        moved.dedup();
        self.move_views(written, &moved)?;
        for id in moved {
            if let Hold::Footprint(guard) = &mut self.holds[id.index()] {
                guard.now = Arc::clone(written.shared(id));
            }
        }
        Ok(self.follow(written, changed))
    }

    fn move_views(&mut self, written: &Verified, moved: &[NodeId]) -> Result<(), Stale> {
        let guarded = || {
            moved
                .iter()
                .filter_map(|&node| match &self.holds[node.index()] {
                    Hold::Footprint(guard) => Some((node, guard, self.history.slack(node))),
                    Hold::Nothing | Hold::Everything(_) => None,
                })
        };
        let before = || guarded().flat_map(|(_, guard, slack)| guard.usages(&guard.now.op, slack));
        let after = || {
            guarded().flat_map(|(node, guard, slack)| {
                guard
                    .usages(&written[node].op, slack)
                    .map(move |usage| (node, usage))
            })
        };
        before().for_each(|usage| self.aliases.remove(usage));
        after().for_each(|(_, usage)| self.aliases.add(usage));
        let Some(stale) = after().find_map(|(node, usage)| {
            Some(Stale {
                node,
                why: self.aliases.objection(usage)?,
            })
        }) else {
            return Ok(());
        };
        after().for_each(|(_, usage)| self.aliases.remove(usage));
        before().for_each(|usage| self.aliases.add(usage));
        Err(stale)
    }

    fn follow(&mut self, written: &Verified, changed: &[NodeId]) -> Vec<NodeId> {
        let mut kept = Vec::new();
        let mut generated: FxHashMap<NodeId, Node> = FxHashMap::default();
        for &id in changed {
            if matches!(self.hold(id), Hold::Everything(_)) {
                continue;
            }
            for (bytes, filler, place) in self.tabled.of(id) {
                let node = generated
                    .entry(filler)
                    .or_insert_with(|| self.graph[filler].clone());
                if let (Op::Kernel(filler), Op::Kernel(member)) = (&mut node.op, &written[id].op) {
                    filler.arguments[place as usize..][..bytes.len()]
                        .copy_from_slice(&member.arguments[bytes]);
                }
            }
            for to in self.destinations_of(id).iter() {
                let Some(places) = &to.places else {
                    kept.push((to.planned, Arc::clone(written.shared(id))));
                    continue;
                };
                let node = generated
                    .entry(to.planned)
                    .or_insert_with(|| self.graph[to.planned].clone());
                if let Op::Kernel(launch) = &mut node.op {
                    guards::patch(launch, &written[id].op, places, &self.options);
                }
            }
        }
        let generated = generated.into_iter().map(|(id, node)| (id, Arc::new(node)));
        let replace = |(id, node)| {
            self.graph.replace(id, node);
            id
        };
        kept.into_iter().chain(generated).map(replace).collect()
    }
}
