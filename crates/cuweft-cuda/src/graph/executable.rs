//! An instantiated plan: launches, updates and outputs.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuweft_backend::{self as backend, Error, ExecFlags, Memory, Result, native};
use cuweft_ir::verify::Verified;
use cuweft_ir::{Addresses, Buffer, NodeId, Op};
use rustc_hash::FxHashMap;

use super::fills::FillState;
use super::lower::GraphBuffer;
use super::{LoweredGraph, Node, OwnedExec, Release};
use crate::Queue;
use crate::driver::sys::{
    CUDA_GRAPH_INSTANTIATE_PARAMS, CUgraphExec, CUgraphInstantiate_flags as Flag,
    CUgraphInstantiateResult as Verdict, CUgraphNode,
};
use crate::error::reword;
use crate::memory::Allocation;

/// An executable with the graph that it came from, whose nodes every update names.
pub struct Executable {
    exec: OwnedExec,
    source: LoweredGraph,
    /// How many host calls there may be before those that updates replaced are looked for.
    sweep_at: usize,
    /// What frees each output of a memory node, by its address.
    releases: FxHashMap<u64, Arc<Release>>,
}

impl Executable {
    pub(crate) fn new(mut source: LoweredGraph, plan: &Verified, flags: ExecFlags) -> Result<Self> {
        let flag = |is_set, flag: Flag| if is_set { u64::from(flag.0) } else { 0 };
        let mut params = CUDA_GRAPH_INSTANTIATE_PARAMS {
            flags: flag(
                flags.device_launch,
                Flag::CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH,
            ) | flag(
                flags.node_priorities,
                Flag::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY,
            ),
            ..Default::default()
        };
        let exec = source.graph.instantiate(&mut params).map_err(|error| {
            let error = reword(error, |why| format!("{why}{}", explain(params.result_out)));
            match plan
                .nodes()
                .find(|&(id, _)| source.raw_node(id) == Some(params.hErrNode_out))
            {
                Some((id, _)) => Error::AtNode(id, Box::new(error)),
                None => error,
            }
        })?;
        let executable = Self {
            exec,
            sweep_at: 2 * source.host_calls.len(),
            source,
            releases: FxHashMap::default(),
        };
        for (id, _) in plan
            .lone_nodes()
            .filter(|(_, node)| !node.enabled && !node.op.is_no_op())
        {
            if !executable
                .source
                .fills
                .states
                .get(&id)
                .is_some_and(FillState::runs)
            {
                executable
                    .switch(id, false)
                    .map_err(|error| Error::AtNode(id, Box::new(error)))?;
            }
        }
        Ok(executable)
    }

    /// The executable behind one of this back end.
    pub fn of(executable: &dyn backend::Executable) -> &Self {
        native::concrete(executable)
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUgraphExec {
        self.exec.raw()
    }

    fn set_params(&self, id: NodeId, mut description: Node) -> Result<()> {
        let driver = self.exec.context.enter()?;
        // SAFETY: the node is of the source graph, and the description is fresh.
        Ok(unsafe {
            driver.cuGraphExecNodeSetParams(self.raw(), self.node(id), &mut description.0)
        }?)
    }

    fn switch(&self, id: NodeId, runs: bool) -> Result<()> {
        let driver = self.exec.context.enter()?;
        // SAFETY: the node is of the source graph.
        Ok(unsafe { driver.cuGraphNodeSetEnabled(self.raw(), self.node(id), runs.into()) }?)
    }

    fn set_fill(&mut self, id: NodeId, state: FillState) -> Result<()> {
        let description = self.source.fills.describe(&state)?;
        self.set_params(id, description)?;
        let old = self.source.fills.states[&id];
        if old.runs() != state.runs()
            && let Err(error) = self.switch(id, state.runs())
        {
            // Otherwise a node that is off could go on running, on memory that nothing keeps.
            let description = self.source.fills.describe(&old)?;
            return self.set_params(id, description).and(Err(error));
        }
        self.source.fills.states.insert(id, state);
        Ok(())
    }

    fn node(&self, id: NodeId) -> CUgraphNode {
        self.source
            .raw_node(id)
            .expect("a node with work has been lowered")
    }
}

fn explain(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE => "; the graph's structure is invalid",
        Verdict::CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED => {
            "; a node does what it may not do in this kind of graph or body"
        }
        Verdict::CUDA_GRAPH_INSTANTIATE_MULTIPLE_CTXS_NOT_SUPPORTED => {
            "; device launch spans several GPUs"
        }
        Verdict::CUDA_GRAPH_INSTANTIATE_CONDITIONAL_HANDLE_UNUSED => {
            "; no node tests one of the conditions"
        }
        _ => "",
    }
}

impl backend::Executable for Executable {
    unsafe fn launch(&mut self, queue: &dyn backend::Queue) -> Result<()> {
        // SAFETY: both are live, and the caller answers for the work.
        Ok(unsafe {
            self.exec
                .context
                .enter()?
                .cuGraphLaunch(self.raw(), Queue::of(queue).raw())
        }?)
    }

    fn upload(&mut self, queue: &dyn backend::Queue) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe {
            self.exec
                .context
                .enter()?
                .cuGraphUpload(self.raw(), Queue::of(queue).raw())
        }?)
    }

    fn output(&mut self, buffer: &Buffer) -> Result<Box<dyn Memory>> {
        Ok(match &self.source.buffers[&buffer.id()] {
            &GraphBuffer::Node(address) => {
                let context = self.exec.context.of(Some(buffer.device))?;
                let new = || Arc::new(Release::new(context, address));
                Box::new(NodeOutput {
                    release: Arc::clone(self.releases.entry(address).or_insert_with(new)),
                    is_freed: AtomicBool::new(false),
                })
            }
            GraphBuffer::Reserved(memory) => Box::new(ReservedOutput(Arc::clone(memory))),
        })
    }

    fn set_op(&mut self, node: NodeId, op: &Op, addresses: &Addresses) -> Result<()> {
        if let Op::Fill(fill) = op {
            let enabled = self.source.fills.states[&node].enabled;
            return self.set_fill(node, self.source.fill_state(fill, addresses, enabled)?);
        }
        if self.source.host_calls.len() > self.sweep_at {
            self.source.host_calls.retain(|call| call.is_needed());
            self.sweep_at = 2 * self.source.host_calls.len();
        }
        let description = self.source.describe(op, addresses)?;
        self.set_params(node, description)
    }

    fn set_enabled(&mut self, node: NodeId, enabled: bool) -> Result<()> {
        if !enabled && self.source.spacers.contains(&node) {
            let why = "without this kernel its loop needs a node in front, or the GPU can fault";
            return Err(Error::Unsupported(why.into()));
        }
        match self.source.fills.states.get(&node).copied() {
            Some(mut state) => {
                state.enabled = enabled;
                self.set_fill(node, state)
            }
            None => self.switch(node, enabled),
        }
    }
}

/// What one launch of a memory node allocated. It outlives the executable until it is freed.
struct NodeOutput {
    release: Arc<Release>,
    is_freed: AtomicBool,
}

impl Memory for NodeOutput {
    fn address(&self) -> u64 {
        self.release.address
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        None
    }

    unsafe fn free_after(&self, queue: &dyn backend::Queue) -> Result<()> {
        let queue = Queue::of(queue);
        let driver = queue.context.enter()?;
        queue.check_not_captured(&driver)?;
        if self.is_freed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: the memory is still this launch's, and the caller has ordered its users.
        let freed = unsafe { self.release.after(&driver, queue.raw()) };
        Ok(freed.inspect_err(|_| self.is_freed.store(false, Ordering::Relaxed))?)
    }
}

impl Drop for NodeOutput {
    fn drop(&mut self) {
        if !*self.is_freed.get_mut() {
            // SAFETY: the memory is still this launch's, and no work uses it.
            unsafe { self.release.now() };
        }
    }
}

/// Memory that every launch writes again, once the output before it has ended.
struct ReservedOutput(Arc<Allocation>);

impl Memory for ReservedOutput {
    fn address(&self) -> u64 {
        self.0.address()
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.0.host_pointer()
    }
}
