//! What an instance records as it runs, and what a stream asks of it afterwards.

use std::borrow::Cow;

use cuweft_ir::verify::Verified;
use cuweft_ir::{self as ir, Addresses, NodeId, NodeName};

use super::probes::{Marks, Timers};
use super::{Loops, Mode};
use crate::Device;
use crate::error::{Error, Result};
use crate::stream::waits_for_outside;

/// The instance and each of its launches in flight hold this.
pub(crate) struct Watch {
    pub(crate) graph: String,
    /// Whether a node waits for a semaphore or a word.
    pub(crate) waits_for_outside: bool,
    pub(super) loops: Option<Loops>,
    pub(super) probes: Probes,
}

pub(super) enum Probes {
    None,
    Timers(Timers),
    Marks(Marks),
}

impl Watch {
    pub(in crate::exec) fn new(
        graph: &str,
        plan: &Verified,
        loops: Option<Loops>,
        device: &Device,
        mode: Mode,
    ) -> Result<Self> {
        let probes = match mode {
            Mode::Off => Probes::None,
            Mode::Profile => Probes::Timers(Timers::new(device, plan.node_slots())?),
            Mode::Locate => Probes::Marks(Marks::new(device, plan)?),
        };
        Ok(Self {
            graph: graph.to_owned(),
            waits_for_outside: plan
                .lone_nodes()
                .any(|(_, node)| waits_for_outside(&node.op)),
            loops,
            probes,
        })
    }

    /// The plan as the back end gets it.
    pub(in crate::exec) fn probed<'a>(
        &self,
        plan: &'a Verified,
        addresses: &Addresses,
        device: &Device,
    ) -> Result<Cow<'a, Verified>> {
        let mut graph = match &self.probes {
            Probes::None if self.loops.is_none() => return Ok(Cow::Borrowed(plan)),
            Probes::None => ir::Graph::clone(plan),
            Probes::Timers(timers) => timers.added_to(plan),
            Probes::Marks(marks) => marks.added_to(plan),
        };
        if let Some(loops) = &self.loops {
            loops.add_resets(&mut graph);
        }
        let verified = Verified::placed(graph, device.id().kind, addresses)?;
        Ok(Cow::Owned(verified))
    }

    /// Takes note that a written node has been replaced.
    pub(in crate::exec) fn follow(&self, id: NodeId, node: &ir::Node) {
        if let Probes::Marks(marks) = &self.probes {
            marks.rename(id, node);
        }
    }

    /// Takes the error for a loop that has been stopped since the last call.
    pub(crate) fn take_stop(&self) -> Option<Error> {
        self.loops.as_ref()?.take_stop()
    }

    /// In locate mode, the node that has started and not ended.
    pub(crate) fn running(&self) -> Option<NodeName> {
        match &self.probes {
            Probes::Marks(marks) => marks.running(),
            Probes::None | Probes::Timers(_) => None,
        }
    }
}
