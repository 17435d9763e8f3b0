//! One instantiation: a plan, its memory and the back end's executable, kept in step.

use std::sync::Arc;

use cuweft_backend::host::Deferred;
use cuweft_backend::{self as backend, ExecFlags, Executable};
use cuweft_ir::update::{self, Reason};
use cuweft_ir::verify::Verified;
use cuweft_ir::{self as ir, Addresses, MemoryKind, NodeId, Op};
use cuweft_opt::Plan;

use super::arena::{Block, Housing, Needs, SharedArena};
use super::diagnose::Watch;
use super::draft::Planned;
use super::expand::expand_node;
use super::program::Program;
use super::{ExecOptions, Refusal};
use crate::Device;
use crate::error::{Error, Result};
use crate::work::Failure;

/// The executable comes first, so that it is destroyed before what it uses.
pub(super) struct Instance<E: ?Sized + Send + 'static = dyn Executable> {
    pub(super) executable: Deferred<E>,
    /// Each planned node as the back end has it.
    lowered: ir::Graph,
    pub(super) plan: Plan,
    pub(super) expanded: Verified,
    pub(super) addresses: Addresses,
    pub(super) housing: Housing,
    pub(super) summary: Summary,
    pub(super) watch: Arc<Watch>,
}

/// The few nodes that a launch or an update has to think about.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) has_host_nodes: bool,
    has_host_views: bool,
    /// How many nodes the back end is given: the plan's and its probes.
    pub(super) nodes_lowered: usize,
    /// Outputs of other executables that this one frees.
    pub(super) frees: Vec<ir::Buffer>,
    /// Graph buffers that had no address of their own when this was planned.
    unpinned: Vec<ir::Buffer>,
}

impl<E: ?Sized + Send> Instance<E> {
    /// Takes memory for a plan, in `block` where it can, and has `lower` make the back end's form.
    pub(super) fn lowered_by(
        Planned {
            plan,
            expanded,
            watch,
            span,
        }: Planned,
        program: &Program,
        device: &Device,
        block: Option<&Block>,
        lower: impl FnOnce(&Verified, &Addresses) -> backend::Result<Box<E>>,
    ) -> Result<Self> {
        let _span = span.entered();
        let (mut summary, mut addresses) = survey(&expanded);
        let (arenas, name) = (plan.arenas(), &program.name);
        let housing = Housing::new(arenas, device.id(), block, name, &mut addresses)?;
        let _span = tracing::debug_span!("lower", nodes = plan.graph().len()).entered();
        let probed = watch.probed(plan.graph(), &addresses, device)?;
        let executable =
            lower(&probed, &addresses).map_err(|error| blame(error, &plan, &expanded))?;
        summary.nodes_lowered = probed.len();
        Ok(Self {
            executable: Deferred::new(executable),
            lowered: ir::Graph::clone(plan.graph()),
            plan,
            expanded,
            addresses,
            housing,
            summary,
            watch,
        })
    }
}

/// Names the written node behind a planned one that the back end refused.
fn blame(error: backend::Error, plan: &Plan, expanded: &Verified) -> Error {
    let backend::Error::AtNode(planned, error) = error else {
        return error.into();
    };
    let is_probe = plan.graph().get(planned).is_none();
    if is_probe || matches!(*error, backend::Error::Lost(_)) {
        return (*error).into();
    }
    let written = plan
        .origins(planned)
        .first()
        .map(|&id| expanded.name_of(id));
    Error::DeviceAt {
        node: Box::new(written.unwrap_or_else(|| plan.graph().name_of(planned))),
        error: *error,
    }
}

fn instantiate(
    backend: &dyn backend::Device,
    (plan, addresses): (&Verified, &Addresses),
    options: &ExecOptions,
    graph: &str,
) -> backend::Result<Box<dyn Executable>> {
    let flags = ExecFlags {
        device_launch: options.device_launch,
        node_priorities: options.node_priorities,
    };
    // SAFETY: the plan is of checked ops. Its instance keeps them and its own arenas, and moves out
    // of a shared one that has been given up before it is launched or uploaded.
    let mut executable = unsafe { backend.instantiate(plan, addresses, flags) }?;
    executable.rename(graph);
    Ok(executable)
}

impl Instance {
    pub(super) fn new(
        planned: Planned,
        program: &Program,
        device: &Device,
        options: &ExecOptions,
        arena: Option<&SharedArena>,
    ) -> Result<Self> {
        let backend = device.backend()?;
        let bytes = Needs::of(planned.plan.arenas(), device.id()).shareable;
        let block = arena.map_or(Ok(None), |arena| arena.block_for(bytes))?;
        Self::lowered_by(
            planned,
            program,
            device,
            block.as_deref(),
            |plan, addresses| instantiate(backend, (plan, addresses), options, &program.name),
        )
    }

    /// Lowers its plan again, with the temporaries in `block`. Returns what earlier launches use.
    pub(super) fn move_to(
        &mut self,
        block: &Block,
        device: &Device,
        options: &ExecOptions,
    ) -> Result<impl Send + use<>> {
        let mut addresses = self.addresses.clone();
        block.place(self.plan.arenas(), device.id(), &mut addresses);
        let probed = self.watch.probed(self.plan.graph(), &addresses, device)?;
        let (backend, name) = (device.backend()?, &self.watch.graph);
        let executable = instantiate(backend, (&probed, &addresses), options, name)
            .map_err(|error| blame(error, &self.plan, &self.expanded))?;
        self.addresses = addresses;
        self.housing.moved_to(block);
        Ok((
            std::mem::replace(&mut self.executable, Deferred::new(executable)),
            std::mem::replace(&mut self.lowered, ir::Graph::clone(self.plan.graph())),
        ))
    }

    /// Whether a graph buffer has been pinned since, so that it is no longer where the user thinks.
    pub(super) fn misses_a_pin(&self) -> bool {
        self.summary
            .unpinned
            .iter()
            .any(|buffer| buffer.placed().is_some())
    }

    /// Brings the nodes `changed` up to date with the program, and adds what they replace to
    /// `retired`. After a refusal, restoring the program and calling this again undoes it.
    pub(super) fn follow(
        &mut self,
        program: &Program,
        changed: &[NodeId],
        failure: &Arc<Failure>,
        retired: &mut Vec<Arc<ir::Node>>,
    ) -> Result<(), Refusal> {
        let refuse = |reason, id, detail: &dyn ToString| {
            Refusal::at(reason, program.graph.name_of(id)).because(detail)
        };
        let mut touches_host_memory = false;
        for &id in changed {
            let node = expand_node(&program.graph, id, failure)
                .map_err(|error| refuse(Reason::Other, id, &error))?;
            if node.op.kind() != self.expanded[id].op.kind() {
                return Err(refuse(
                    Reason::ParametersChanged,
                    id,
                    &"only one of the two fills needs a kernel",
                ));
            }
            self.summary.has_host_views |= has_host_views(&node.op);
            node.op.for_each_view(|view, _| {
                touches_host_memory |= view.buffer.kind != MemoryKind::Device
            });
            self.watch.follow(id, &node);
            self.expanded.replace(id, node);
        }
        // A closure's slices are references, so a race on them must never get through.
        if self.summary.has_host_views && touches_host_memory {
            cuweft_opt::check_races(&self.expanded)
                .map_err(|race| refuse(Reason::NotSupported, changed[0], &race))?;
        }
        let planned = self
            .plan
            .refresh(&self.expanded, changed)
            .map_err(|stale| {
                Refusal::at(Reason::NotSupported, self.expanded.name_of(stale.node)).because(&stale)
            })?;
        planned
            .into_iter()
            .try_for_each(|id| self.lower(id, retired))
    }

    /// A planned node as the back end has it, or will after [`resend`](Self::resend).
    pub(super) fn lowered_mut(&mut self, id: NodeId) -> &mut Arc<ir::Node> {
        self.lowered.shared_mut(id)
    }

    pub(super) fn resend(&mut self, id: NodeId) -> backend::Result<()> {
        let node = &self.lowered[id];
        self.executable.set_op(id, &node.op, &self.addresses)
    }

    /// Gives the back end a planned node's current op and state.
    fn lower(&mut self, id: NodeId, retired: &mut Vec<Arc<ir::Node>>) -> Result<(), Refusal> {
        let new = self.plan.graph().shared(id);
        let old = self.lowered.shared_mut(id);
        let refuse = |reason| {
            let written = self
                .plan
                .origins(id)
                .first()
                .map(|&id| self.expanded.name_of(id));
            Refusal::at(reason, written.unwrap_or_else(|| new.name(Some(id))))
        };
        let by_driver = |error: backend::Error| refuse(Reason::Other).because(&error);

        // The driver has no node without work: an op that loses its work is switched off instead.
        let (op_changes, enabled) = match (old.op.is_no_op(), new.op.is_no_op()) {
            (true, true) => return Ok(()),
            (false, true) if old.op.kind().can_be_disabled() => (false, false),
            (false, false) => (old.op != new.op, new.enabled),
            _ => {
                return Err(refuse(Reason::ParametersChanged)
                    .because(&"it had no work when it was instantiated"));
            }
        };
        if op_changes {
            update::in_place(&old.op, &new.op).map_err(refuse)?;
            self.executable
                .set_op(id, &new.op, &self.addresses)
                .map_err(by_driver)?;
            let was_enabled = old.enabled;
            retired.push(std::mem::replace(old, Arc::clone(new)));
            if old.enabled != was_enabled {
                Arc::make_mut(old).enabled = was_enabled;
            }
        }
        if old.enabled != enabled {
            self.executable
                .set_enabled(id, enabled)
                .map_err(by_driver)?;
            Arc::make_mut(old).enabled = enabled;
        }
        Ok(())
    }
}

fn has_host_views(op: &Op) -> bool {
    matches!(op, Op::Host(host) if !host.views.is_empty())
}

/// The summary of a graph, and the addresses of its pinned graph buffers.
fn survey(graph: &ir::Graph) -> (Summary, Addresses) {
    let (mut summary, mut addresses) = (Summary::default(), Addresses::default());
    for (_, node) in graph.lone_nodes() {
        summary.has_host_nodes |= matches!(node.op, Op::Host(_));
        summary.has_host_views |= has_host_views(&node.op);
        match &node.op {
            Op::Alloc(buffer) => match buffer.placed() {
                Some(placed) => addresses.insert(buffer, placed.address),
                None => summary.unpinned.push(buffer.clone()),
            },
            Op::Free(buffer) if !buffer.is_graph_buffer() => summary.frees.push(buffer.clone()),
            _ => {}
        }
    }
    (summary, addresses)
}
