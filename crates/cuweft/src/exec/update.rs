//! Changing an executable. Setting a parameter, editing or disabling a node and applying a whole
//! graph all come down to one thing: some written nodes are replaced.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use cuweft_ir::update::{self, Mismatch, Reason};
use cuweft_ir::verify;
use cuweft_ir::{self as ir, BodyId, NodeId, NodeName, Op};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::instance::Instance;
use super::program::Program;
use super::{Exec, Loaded};
use crate::error::{Error, Result, outside_callback};
use crate::param::Assignment;
use crate::{Graph, Node, NodeParams, Settable, Test, work};

/// What an update did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Updated {
    /// The executable was changed in place.
    InPlace {
        /// How many written nodes differed.
        nodes: usize,
    },
    /// It could not be, so the graph was planned and instantiated again.
    Reinstantiated(Refusal),
}

/// Why an update could not be applied in place.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The kind of change that stood in the way.
    pub reason: Reason,
    /// The node at fault, if one is.
    pub node: Option<Box<NodeName>>,
    /// The source of the edge at fault, if one is.
    pub from: Option<Box<NodeName>>,
    /// More about the cause.
    pub detail: Option<String>,
}

impl Refusal {
    pub(super) fn at(reason: Reason, node: NodeName) -> Self {
        Self {
            node: Some(Box::new(node)),
            ..reason.into()
        }
    }

    pub(super) fn because(self, detail: &dyn ToString) -> Self {
        Self {
            detail: Some(detail.to_string()),
            ..self
        }
    }

    fn of(Mismatch { reason, node, from }: Mismatch, newer: &ir::Graph) -> Self {
        let name = |id| Box::new(newer.name_of(id));
        Self {
            node: node.map(name),
            from: from.map(name),
            ..reason.into()
        }
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self {
            reason,
            node: None,
            from: None,
            detail: None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the update cannot be applied in place: {}", self.reason)?;
        self.node
            .iter()
            .try_for_each(|node| write!(f, ", at {node}"))?;
        self.from
            .iter()
            .try_for_each(|from| write!(f, ", on its edge from {from}"))?;
        self.detail
            .iter()
            .try_for_each(|detail| write!(f, ": {detail}"))
    }
}

impl std::error::Error for Refusal {}

/// Whether an update may instantiate again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Means {
    Any,
    InPlace,
}

type Replacement = (NodeId, Arc<ir::Node>);

/// Several changes to an executable, applied together or not at all. Only the end state has to be
/// valid, so two buffers can be swapped, or a window moved and shrunk.
#[must_use = "nothing changes until the edit is applied"]
pub struct Edit<'a> {
    exec: &'a mut Exec,
    assignments: Vec<Assignment>,
    nodes: FxHashMap<NodeId, ir::Node>,
    attachments: Vec<Arc<dyn std::any::Any + Send + Sync>>,
}

impl Edit<'_> {
    /// Sets a parameter.
    pub fn set<V>(mut self, parameter: &impl Settable<V>, value: V) -> Result<Self> {
        let assignment = parameter.assign(value)?;
        self.exec.loaded.program.followers(&assignment.0)?;
        self.assignments.push(assignment);
        Ok(self)
    }

    /// Gives a node other work of the same kind. A child takes a graph of the same structure.
    #[track_caller]
    pub fn set_node(mut self, node: &Node, params: NodeParams) -> Result<Self> {
        let program = &self.exec.loaded.program;
        let id = program.find(node)?;
        if let (NodeParams::Child(child) | NodeParams::MovedChild(child), Op::Child(body)) =
            (&params, &program.graph[id].op)
        {
            let body = *body;
            return self.set_child(body, child);
        }
        if let NodeParams::Conditional {
            test: Test::NewCondition,
            ..
        } = params
        {
            return Err(Error::Argument(
                "an executable cannot be given a new condition".into(),
            ));
        }
        let new = params.replacing(
            self.nodes.get(&id).unwrap_or(&program.graph[id]),
            id,
            Location::caller(),
        )?;
        self.nodes.insert(id, new);
        Ok(self)
    }

    fn set_child(mut self, body: BodyId, child: &Graph) -> Result<Self> {
        let (newer, older) = (child.to_ir()?, &self.exec.loaded.program.graph);
        let pairing = update::pair((older, body), (&newer, child.body()))
            .map_err(|mismatch| Refusal::of(mismatch, &newer))?;
        for pair in pairing.nodes {
            let enabled = self
                .nodes
                .get(&pair.old)
                .unwrap_or(&older[pair.old])
                .enabled;
            self.nodes.insert(
                pair.old,
                ir::Node {
                    enabled,
                    ..Arc::unwrap_or_clone(pair.node)
                },
            );
        }
        self.attachments.extend(newer.attachments);
        Ok(self)
    }

    /// Switches a kernel, copy or fill on or off. A disabled node acts as an empty one.
    pub fn set_enabled(mut self, node: &Node, enabled: bool) -> Result<Self> {
        let id = self.exec.switchable(node)?;
        let written = &self.exec.loaded.program.graph[id];
        self.nodes
            .entry(id)
            .or_insert_with(|| written.clone())
            .enabled = enabled;
        Ok(self)
    }

    /// Applies the changes to later launches, instantiating again if it must.
    pub fn apply(self) -> Result<Updated> {
        self.apply_by(Means::Any)
    }

    /// Applies the changes in place, or returns [`Error::Refused`].
    pub fn apply_in_place(self) -> Result<Updated> {
        self.apply_by(Means::InPlace)
    }

    fn apply_by(self, means: Means) -> Result<Updated> {
        let Self {
            exec,
            assignments,
            nodes,
            attachments,
        } = self;
        let program = &mut exec.loaded.parts().0.program;
        let set = |program: &mut Program, Assignment(parameter, value)| {
            let old = program.values.set(&parameter, value);
            Assignment(parameter, old)
        };
        let olds: Vec<_> = assignments
            .into_iter()
            .map(|new| set(program, new))
            .collect();
        let attached = program.graph.attachments.len();
        program.graph.attachments.extend(attachments);

        let outcome = rebound(program, &olds, nodes)
            .and_then(|replacements| exec.replace(replacements, means));
        if outcome.is_err() {
            let program = &mut exec.loaded.parts().0.program;
            olds.into_iter()
                .rev()
                .for_each(|old| drop(set(program, old)));
            program.graph.attachments.truncate(attached);
        }
        exec.count_update(outcome)
    }
}

/// The edited nodes and the followers of the assigned parameters, at the current values and checked.
fn rebound(
    program: &Program,
    assigned: &[Assignment],
    edited: FxHashMap<NodeId, ir::Node>,
) -> Result<Vec<Replacement>> {
    let mut followers = Vec::new();
    for Assignment(parameter, old) in assigned {
        if program.values.get(parameter) != old {
            followers.extend(
                program
                    .followers(parameter)?
                    .iter()
                    .filter(|id| !edited.contains_key(id)),
            );
        }
    }
    followers.sort_unstable();
    followers.dedup();
    let followers = followers
        .into_iter()
        .map(|id: NodeId| (id, program.graph[id].clone()));
    let bind = |(id, mut node): (NodeId, ir::Node)| {
        let bound = node
            .bind(&program.values)
            .and_then(|()| work::check(&node.op));
        bound.map_err(|problem| problem.at(program.graph.name_of(id)))?;
        Ok((id, Arc::new(node)))
    };
    edited.into_iter().chain(followers).map(bind).collect()
}

/// Why a written node cannot be changed in place, whatever the plan.
fn obstacle(old: &Op, new: &Op) -> Option<(Reason, Option<&'static str>)> {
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
    if let Err(reason) = update::in_place(old, new) {
        return Some((reason, None));
    }
    (structure(old) != structure(new)).then_some((
        Reason::NotSupported,
        Some("it uses other graph buffers or conditions"),
    ))
}

impl Exec {
    /// Starts a batch of changes.
    ///
    /// ```
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::best()?;
    /// let (a, b) = (device.buffer_from(&[1u8])?, device.buffer_from(&[2u8])?);
    /// let graph = Graph::new();
    /// let (to, from) = (graph.view_param("to", &a), graph.view_param("from", &b));
    /// graph.copy(&to, &from)?;
    ///
    /// let mut exec = graph.instantiate(&device)?;
    /// exec.edit().set(&to, &b)?.set(&from, &a)?.apply()?;
    /// exec.launch(&device.stream()?)?;
    /// assert_eq!(b.read()?, [1]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn edit(&mut self) -> Edit<'_> {
        Edit {
            exec: self,
            assignments: Vec::new(),
            nodes: FxHashMap::default(),
            attachments: Vec::new(),
        }
    }

    /// Sets a parameter for later launches.
    pub fn set<V>(&mut self, parameter: &impl Settable<V>, value: V) -> Result<Updated> {
        self.edit().set(parameter, value)?.apply()
    }

    /// Gives a node other work of the same kind for later launches. The graph is unaffected.
    #[track_caller]
    pub fn set_node(&mut self, node: &Node, params: NodeParams) -> Result<Updated> {
        self.edit().set_node(node, params)?.apply()
    }

    /// Switches a kernel, copy or fill on or off for later launches. It stays so through updates.
    pub fn set_enabled(&mut self, node: &Node, enabled: bool) -> Result<Updated> {
        self.edit().set_enabled(node, enabled)?.apply()
    }

    /// Whether a kernel, copy or fill is switched on.
    pub fn is_enabled(&self, node: &Node) -> Result<bool> {
        Ok(self.loaded.program.graph[self.switchable(node)?].enabled)
    }

    /// A node's work as this executable has it. Children and conditionals give the source's bodies.
    pub fn node_params(&self, node: &Node) -> Result<NodeParams> {
        let written = &self.loaded.program.graph[self.loaded.program.find(node)?];
        match written.op {
            Op::Child(_) => node.params(),
            _ => Ok(NodeParams::of(written, |_| {
                unreachable!("only a child gives a body")
            })),
        }
    }

    fn switchable(&self, node: &Node) -> Result<NodeId> {
        let program = &self.loaded.program;
        let id = program.find(node)?;
        if !program.graph[id].op.kind().can_be_disabled() {
            let name = program.graph.name_of(id);
            return Err(Error::WrongNode(format!(
                "{name} cannot be switched: only kernels, copies and fills can"
            )));
        }
        Ok(id)
    }

    /// Makes later launches do what `graph` does, instantiating again if it must.
    ///
    /// Nodes are paired in the order in which they were added. Parameters that `graph` shares with
    /// the executable keep their values, and disabled nodes stay disabled; if the structure differs,
    /// those of another graph are recognized by their labels. Afterwards `graph`'s nodes address the
    /// executable, and after an update in place, so do the original's.
    pub fn update(&mut self, graph: &Graph) -> Result<Updated> {
        let outcome = self.update_by(graph, Means::Any);
        self.count_update(outcome)
    }

    /// As [`update`](Self::update), but returns [`Error::Refused`] rather than instantiate again.
    pub fn update_in_place(&mut self, graph: &Graph) -> Result<Updated> {
        let outcome = self.update_by(graph, Means::InPlace);
        self.count_update(outcome)
    }

    fn update_by(&mut self, graph: &Graph, means: Means) -> Result<Updated> {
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
                    if !older.graph[pair.old].enabled {
                        Arc::make_mut(&mut node).enabled = false;
                    }
                    (pair.old, node)
                });
                match self.replace(replacements.collect(), Means::InPlace) {
                    Ok(updated) => {
                        self.loaded
                            .parts()
                            .0
                            .program
                            .become_twin_of(&mut newer, pairing);
                        self.loaded.retire(Box::new(newer));
                        return Ok(updated);
                    }
                    Err(Error::Refused(refusal)) => *refusal,
                    Err(other) => return Err(other),
                }
            }
        };
        if means == Means::InPlace || self.irreplaceable {
            return Err(refusal.into());
        }
        newer.inherit_disabled(&self.loaded.program, pairing.as_ref().ok());
        let instance = Instance::new(&newer, &self.device, &self.options, &self.failure, None)?;
        let old = std::mem::replace(
            self.loaded.parts().0,
            Loaded {
                instance,
                program: newer,
            },
        );
        self.took_new_instance(Box::new(old));
        Ok(Updated::Reinstantiated(refusal))
    }

    /// Replaces written nodes, each already checked on its own.
    fn replace(&mut self, mut replacements: Vec<Replacement>, means: Means) -> Result<Updated> {
        outside_callback()?;
        let (Loaded { instance, program }, _) = self.loaded.parts();
        replacements.retain(|(id, new)| !Arc::ptr_eq(program.graph.shared(*id), new));
        replacements.sort_unstable_by_key(|(id, _)| *id);
        let mut changed = Vec::new();
        let mut refusal = self.out_of_step.then(|| Refusal::from(Reason::Other));
        for (id, new) in &replacements {
            let (old, blame) = (&program.graph[*id], |problem: verify::Problem| {
                problem.at(program.graph.name_of(*id))
            });
            if old.op == new.op && old.enabled == new.enabled {
                continue;
            }
            verify::placement(&program.graph, program.graph.body_of(*id), &new.op)
                .map_err(blame)?;
            verify::on_back_end(&new.op, self.device.id().kind).map_err(blame)?;
            if let (None, Some((reason, detail))) = (&refusal, obstacle(&old.op, &new.op)) {
                refusal = Some(Refusal {
                    detail: detail.map(str::to_owned),
                    ..Refusal::at(reason, new.name(Some(*id)))
                });
            }
            changed.push(*id);
        }

        let swap = |program: &mut Program, nodes: &mut [Replacement]| {
            nodes
                .iter_mut()
                .for_each(|(id, node)| *node = program.graph.replace(*id, Arc::clone(node)));
        };
        swap(program, &mut replacements);
        let mut retired = Vec::new();
        let was_tried = refusal.is_none();
        let refusal = refusal.or_else(|| {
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

        let (Loaded { instance, program }, footing) = self.loaded.parts();
        match &outcome {
            Ok(updated) => {
                replacements
                    .iter()
                    .for_each(|(id, _)| program.note_follower(*id));
                if let Updated::InPlace { .. } = updated {
                    // All additions first, so that a buffer that only moves between nodes stays entered.
                    replacements
                        .iter()
                        .for_each(|(id, _)| footing.add(&program.graph[*id].op));
                    replacements
                        .iter()
                        .for_each(|(_, old)| footing.remove(&old.op));
                }
            }
            Err(_) => {
                swap(program, &mut replacements);
                self.out_of_step |= was_tried
                    && instance
                        .follow(program, &changed, &self.failure, &mut retired)
                        .is_err();
            }
        }
        // Launches in flight still use the old written nodes' resources, even where the plan does not.
        self.loaded.retire(Box::new((retired, replacements)));
        outcome
    }

    /// Plans and instantiates the program again.
    fn reinstantiate(&mut self) -> Result<()> {
        let (Loaded { instance, program }, _) = self.loaded.parts();
        let new = Instance::new(
            program,
            &self.device,
            &self.options,
            &self.failure,
            Some(&instance.plan),
        )?;
        let old = std::mem::replace(instance, new);
        self.took_new_instance(Box::new(old));
        Ok(())
    }

    fn took_new_instance<T: Send + 'static>(&mut self, old: Box<T>) {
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
            self.reinstantiate()?;
        }
        self.pins_seen = pins;
        Ok(())
    }

    fn count_update(&self, outcome: Result<Updated>) -> Result<Updated> {
        let mut statistics = self.statistics.lock();
        match outcome {
            Ok(_) => statistics.updates += 1,
            Err(_) => statistics.errors += 1,
        }
        outcome
    }
}
