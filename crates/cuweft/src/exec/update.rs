//! Changing an executable. Setting a parameter, editing or disabling a node and applying a whole
//! graph all come down to one thing: some written nodes are replaced.

use std::sync::Arc;

use cuweft_ir::update::{self, Reason};
use cuweft_ir::verify;
use cuweft_ir::{self as ir, BodyId, NodeId, Op};
use cuweft_opt::Plan;
use smallvec::SmallVec;

use super::arena::Block;
use super::draft::Planned;
use super::instance::Instance;
use super::program::Program;
use super::{Exec, Loaded, Refusal, Updated};
use crate::Graph;
use crate::error::{Error, Result};

/// Whether an update may instantiate again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Means {
    Any,
    InPlace,
}

pub(super) type Replacement = (NodeId, Arc<ir::Node>);

/// What a whole-graph update does with the nodes that have been disabled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Disabled {
    Stay,
    Return,
}

/// How some new nodes differ from the written ones.
struct Differences {
    changed: SmallVec<[NodeId; 4]>,
    /// The first reason why no plan could follow them in place.
    obstacle: Option<Refusal>,
}

/// Exchanges the program's nodes with these, so that doing it twice undoes it.
fn swap(program: &mut Program, nodes: &mut [Replacement]) {
    for (id, node) in nodes {
        *node = program.graph.replace(*id, Arc::clone(node));
    }
}

/// The commonest change, a kernel's plain arguments or shape, leaves everything else as it was.
fn differs_only_in_values(old: &Op, new: &Op) -> bool {
    matches!((old, new), (Op::Kernel(old), Op::Kernel(new))
        if old.kernel == new.kernel && old.references == new.references && old.attributes == new.attributes)
}

/// Why a written node cannot be changed in place, whatever the plan.
fn obstacle(id: NodeId, old: &Op, new: &ir::Node) -> Option<Refusal> {
    /// What verifying and planning the whole graph rested on.
    fn structure(op: &Op) -> SmallVec<[u64; 8]> {
        let mut ids = SmallVec::new();
        op.for_each_view(|view, _| {
            ids.extend(view.buffer.is_graph_buffer().then(|| view.buffer.id()))
        });
        op.for_each_condition(|condition| ids.push(condition.id()));
        ids.sort_unstable();
        ids.dedup();
        ids
    }
    let refuse = |reason| Refusal::at(reason, new.name(Some(id)));
    if let Err(reason) = update::in_place(old, &new.op) {
        return Some(refuse(reason));
    }
    let moved = structure(old) != structure(&new.op);
    moved
        .then(|| refuse(Reason::NotSupported).because(&"it uses other graph buffers or conditions"))
}

impl Exec {
    /// Makes later launches do what `graph` does, instantiating again if it must.
    ///
    /// Nodes are paired in the order in which they were added. Parameters that `graph` shares with
    /// the executable keep their values, and disabled nodes stay disabled; if the structure differs,
    /// those of another graph are recognized by their labels. Afterwards `graph`'s nodes address the
    /// executable, and after an update in place, so do the original's.
    pub fn update(&mut self, graph: &Graph) -> Result<Updated> {
        let outcome = self.update_by(graph, Means::Any, Disabled::Stay);
        self.count_update(outcome)
    }

    /// As [`update`](Self::update), but returns [`Error::Refused`] rather than instantiate again.
    pub fn update_in_place(&mut self, graph: &Graph) -> Result<Updated> {
        let outcome = self.update_by(graph, Means::InPlace, Disabled::Stay);
        self.count_update(outcome)
    }

    /// Whether it could be updated in place, to run every node as a new executable would. A refusal
    /// does not count as an error.
    pub(crate) fn try_update(&mut self, graph: &Graph) -> Result<bool> {
        match self.update_by(graph, Means::InPlace, Disabled::Return) {
            Err(Error::Refused(_)) => Ok(false),
            outcome => self.count_update(outcome).map(|_| true),
        }
    }

    fn update_by(&mut self, graph: &Graph, means: Means, disabled: Disabled) -> Result<Updated> {
        self.device.usable()?;
        let _span = self.update_span().entered();
        drop(self.follow_arena()?);
        self.bind_lagging()?;
        let older = &self.loaded.program;
        let mut newer = Program::of(graph)?;
        newer.inherit_values(older)?;
        let pairing = update::pair((&older.graph, BodyId::ROOT), (&newer.graph, BodyId::ROOT));
        let refusal = match &pairing {
            Err(mismatch) => Refusal::of(*mismatch, &newer.graph),
            Ok(pairing) if !older.has_outputs_of(&newer, pairing) => {
                Refusal::from(Reason::NotSupported)
                    .because(&"other graph buffers outlive the launch")
            }
            Ok(pairing) => {
                let replacements = pairing.nodes.iter().map(|pair| {
                    let mut node = Arc::clone(&pair.node);
                    if disabled == Disabled::Stay && !older.graph[pair.old].enabled {
                        Arc::make_mut(&mut node).enabled = false;
                    }
                    (pair.old, node)
                });
                // If this plans again, the optimizer learns from the old plan what keeps changing.
                let updated = self.replace(replacements.collect(), means)?;
                let program = &mut self.loaded.parts().0.program;
                program.become_twin_of(&mut newer, pairing);
                self.loaded.retire(newer);
                return Ok(updated);
            }
        };
        if means == Means::InPlace || self.irreplaceable {
            return Err(refusal.into());
        }
        newer.inherit_disabled(&self.loaded.program, pairing.as_ref().ok());
        let instance = self.instance_of(&newer, None)?;
        let old = std::mem::replace(
            self.loaded.parts().0,
            Loaded {
                instance,
                program: newer,
            },
        );
        self.took_new_instance(old);
        Ok(Updated::Reinstantiated(refusal))
    }

    /// Replaces written nodes, each already checked on its own.
    pub(super) fn replace(&mut self, mut nodes: Vec<Replacement>, means: Means) -> Result<Updated> {
        nodes.retain(|(id, new)| !Arc::ptr_eq(self.loaded.program.graph.shared(*id), new));
        nodes.sort_unstable_by_key(|(id, _)| *id);
        let Differences { changed, obstacle } = self.differences(&nodes)?;

        let (Loaded { instance, program }, _) = self.loaded.parts();
        swap(program, &mut nodes);
        let mut retired = Vec::new();
        let was_tried = obstacle.is_none();
        let refusal = obstacle.or_else(|| {
            instance
                .follow(program, &changed, &self.failure, &mut retired)
                .err()
        });
        let outcome = match refusal {
            None => Ok(Updated::InPlace {
                nodes: changed.len(),
            }),
            Some(refusal) if means == Means::InPlace || self.irreplaceable => Err(refusal.into()),
            Some(refusal) => self
                .reinstantiate()
                .map(|()| Updated::Reinstantiated(refusal)),
        };

        match &outcome {
            Ok(updated) => self.keep_replacements(&nodes, updated),
            Err(_) => {
                let (Loaded { instance, program }, _) = self.loaded.parts();
                swap(program, &mut nodes);
                self.out_of_step |= was_tried
                    && instance
                        .follow(program, &changed, &self.failure, &mut retired)
                        .is_err();
            }
        }
        self.loaded.retire((retired, nodes));
        outcome
    }

    /// Compares new nodes with the written ones, and checks their places.
    fn differences(&self, nodes: &[Replacement]) -> Result<Differences> {
        let graph = &self.loaded.program.graph;
        let mut differences = Differences {
            changed: SmallVec::with_capacity(nodes.len()),
            obstacle: self.out_of_step.then(|| Reason::Other.into()),
        };
        for (id, new) in nodes {
            let old = &graph[*id];
            if old.op == new.op && old.enabled == new.enabled {
                continue;
            }
            differences.changed.push(*id);
            if differs_only_in_values(&old.op, &new.op) {
                continue;
            }
            verify::placement(graph, graph.body_of(*id), &new.op)
                .and_then(|()| verify::on_back_end(&new.op, self.device.id().kind))
                .map_err(|problem| problem.at(graph.name_of(*id)))?;
            if differences.obstacle.is_none() {
                differences.obstacle = obstacle(*id, &old.op, new);
            }
        }
        Ok(differences)
    }

    /// Brings the records of who uses what up to date, given the nodes that were replaced.
    fn keep_replacements(&mut self, olds: &[Replacement], updated: &Updated) {
        let (Loaded { program, .. }, footing) = self.loaded.parts();
        for (id, old) in olds {
            if old.bindings != program.graph[*id].bindings {
                program.note_follower(*id);
            }
        }
        if let Updated::InPlace { .. } = updated {
            let moved = olds
                .iter()
                .map(|(id, old)| (&old.op, &program.graph[*id].op));
            let moved = moved.filter(|(old, new)| !differs_only_in_values(old, new));
            // All additions first, so that a buffer that only moves between nodes stays entered.
            moved.clone().for_each(|(_, new)| footing.add(new));
            moved.for_each(|(old, _)| footing.remove(old));
        }
    }

    fn instance_of(&self, program: &Program, previous: Option<&Plan>) -> Result<Instance> {
        let (device, options) = (&self.device, &self.options);
        let planned = Planned::new(program, device, options, &self.failure, previous)?;
        Instance::new(planned, program, device, options, self.arena.as_deref())
    }

    /// Plans and instantiates the program again.
    fn reinstantiate(&mut self) -> Result<()> {
        let new = self.instance_of(&self.loaded.program, Some(&self.loaded.instance.plan))?;
        let old = std::mem::replace(&mut self.loaded.parts().0.instance, new);
        self.took_new_instance(old);
        Ok(())
    }

    fn took_new_instance<T: Send + 'static>(&mut self, old: T) {
        let (Loaded { program, .. }, footing) = self.loaded.parts();
        footing.reset(&program.graph);
        self.loaded.retire(old);
        self.out_of_step = false;
        self.count_instantiation();
    }

    /// Instantiates again if the instance no longer stands for the program.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        let pins = crate::memory::pins();
        if self.out_of_step || pins != self.pins_seen && self.loaded.instance.misses_a_pin() {
            if self.irreplaceable {
                return Err(Refusal::from(Reason::NotSupported)
                    .because(&"a graph buffer was pinned after its handle was given out")
                    .into());
            }
            self.bind_lagging()?;
            self.reinstantiate()?;
        }
        self.pins_seen = pins;
        Ok(())
    }

    pub(super) fn update_span(&self) -> tracing::Span {
        tracing::debug_span!("update", graph = self.loaded.program.name, exec = self.id)
    }

    /// The shared block that its temporaries are in, having moved them if their own was given up.
    /// Anything that hands the back end an address starts with this.
    pub(super) fn follow_arena(&mut self) -> Result<Option<Arc<Block>>> {
        let block_of = |exec: &Self| match &exec.arena {
            Some(arena) => arena.block_for(exec.needs().shareable),
            None => Ok(None),
        };
        match block_of(self)? {
            Some(block) if !self.loaded.instance.housing.is_in(&block) => {}
            current => return Ok(current),
        }
        // The plan is what gets lowered, so it needs the latest values. That may instantiate again.
        self.bind_lagging()?;
        let block = block_of(self)?;
        let instance = &mut self.loaded.parts().0.instance;
        if let Some(block) = block
            .as_ref()
            .filter(|block| !instance.housing.is_in(block))
        {
            let old = instance.move_to(block, &self.device, &self.options)?;
            self.loaded.retire(old);
            self.count_instantiation();
        }
        Ok(block)
    }

    pub(super) fn count_update(&self, outcome: Result<Updated>) -> Result<Updated> {
        if let Ok(Updated::Reinstantiated(reason)) = &outcome {
            tracing::info!(graph = self.loaded.program.name, %reason, "instantiated again");
        }
        let mut statistics = self.statistics.lock();
        match outcome {
            Ok(_) => statistics.updates += 1,
            Err(_) => statistics.errors += 1,
        }
        outcome
    }
}
