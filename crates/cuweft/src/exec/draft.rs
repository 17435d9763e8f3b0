//! A graph that has been planned, and has taken no memory yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cuweft_ir::verify::{self, Verified};
use cuweft_opt::Plan;
use parking_lot::Mutex;

use super::arena::{Needs, SharedArena};
use super::diagnose::{Loops, Watch};
use super::early_edges::await_early_sources;
use super::expand::expand;
use super::instance::Instance;
use super::program::Program;
use super::{Exec, ExecOptions, Loaded, Retained};
use crate::error::Result;
use crate::ordering::Footing;
use crate::work::Failure;
use crate::{Device, Graph, Statistics};

/// A program, verified and optimized.
pub(super) struct Planned {
    pub(super) plan: Plan,
    pub(super) expanded: Verified,
    pub(super) watch: Arc<Watch>,
    /// Covers planning and lowering.
    pub(super) span: tracing::Span,
}

impl Planned {
    /// `previous` is the program's plan that has gone stale.
    pub(super) fn new(
        program: &Program,
        device: &Device,
        options: &ExecOptions,
        failure: &Arc<Failure>,
        previous: Option<&Plan>,
    ) -> Result<Self> {
        let (graph, nodes) = (program.name.as_str(), program.graph.len());
        let span = tracing::debug_span!("instantiate", graph, nodes).entered();
        let expanded = expand(&program.graph, &program.outputs, device.id().kind, failure)?;
        if options.device_launch {
            verify::device_launchable(&expanded)?;
        }
        let expanded = await_early_sources(expanded, device.id().kind, options.optimizer.level)?;
        let (expanded, loops) = Loops::guard(expanded, device, options)?;
        let plan = super::plan_store::plan(&expanded, options, device, previous)?;
        let watch = Watch::new(&program.name, plan.graph(), loops, device, options.mode)?.into();
        Ok(Self {
            plan,
            expanded,
            watch,
            span: span.exit(),
        })
    }
}

/// All that an executable is made from.
pub(crate) struct Draft {
    device: Device,
    options: ExecOptions,
    failure: Arc<Failure>,
    pins_seen: u64,
    program: Program,
    planned: Planned,
}

impl Draft {
    pub(crate) fn new(graph: &Graph, device: &Device, options: &ExecOptions) -> Result<Self> {
        let (options, failure) = (options.in_effect(device)?, Arc::default());
        let pins_seen = crate::memory::pins();
        let program = Program::of(graph)?;
        Ok(Self {
            planned: Planned::new(&program, device, &options, &failure, None)?,
            device: device.clone(),
            options,
            failure,
            pins_seen,
            program,
        })
    }

    pub(crate) fn needs(&self) -> Needs {
        Needs::of(self.planned.plan.arenas(), self.device.id())
    }

    /// Takes the memory and lowers it. The executable counts what it does in `statistics`.
    pub(crate) fn instantiate(
        self,
        arena: Option<Arc<SharedArena>>,
        statistics: &Arc<Mutex<Statistics>>,
    ) -> Result<Exec> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let Self {
            device,
            options,
            failure,
            pins_seen,
            program,
            planned,
        } = self;
        let instance = Instance::new(planned, &program, &device, &options, arena.as_deref())?;
        let mut footing = Footing::default();
        footing.reset(&program.graph);
        let exec = Exec {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            device,
            options,
            loaded: Retained {
                loaded: Some(Box::new(Loaded { instance, program })),
                footing,
            },
            arena,
            pending: Default::default(),
            shortcuts: Default::default(),
            outputs: Vec::new(),
            failure,
            statistics: Arc::clone(statistics),
            launches: 0,
            timers: None,
            pins_seen,
            out_of_step: false,
            irreplaceable: false,
        };
        exec.count_instantiation();
        Ok(exec)
    }
}

impl Graph {
    /// What [`Exec::arena_bytes`] would be. This plans the graph, but takes no memory for it.
    pub fn arena_bytes(&self, device: &Device, options: &ExecOptions) -> Result<u64> {
        Ok(Draft::new(self, device, options)?.needs().total())
    }
}
