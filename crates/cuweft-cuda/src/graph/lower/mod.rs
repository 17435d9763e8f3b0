//! A plan as a graph of the driver's, and what that graph needs kept.

mod walk;

use std::ptr;
use std::sync::Arc;

use cuweft_backend::{Error, ExecFlags, Memory, Result};
use cuweft_ir::verify::Verified;
use cuweft_ir::{Addresses, DeviceKind, Fill, Kernel, Launch, NodeId, Object, Op, Pack, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::fills::{FillState, Fills};
use super::{Node, OwnedGraph, lanes};
use crate::context::{Context, Handle};
use crate::describe::{self, HostCall, Scratch};
use crate::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphConditionalHandle, CUgraphNode, CUgraphNode_st,
};
use crate::memory::Allocation;
use crate::{Device, Event};

/// A plan as a graph of the driver's.
pub struct LoweredGraph {
    pub(super) graph: OwnedGraph,
    /// By node id; null where a node has none of its own.
    nodes: Vec<Handle<CUgraphNode_st>>,
    /// The graph buffers that the plan left to the back end, by id.
    pub(super) buffers: FxHashMap<u64, GraphBuffer>,
    /// By the condition's id.
    conditions: FxHashMap<u64, CUgraphConditionalHandle>,
    pub(super) host_calls: Vec<Arc<HostCall>>,
    pub(super) fills: Fills,
    /// The kernels that must stay enabled for their loops to be [safe](super::loops).
    pub(super) spacers: FxHashSet<NodeId>,
    scratch: Scratch,
    named: Named,
}

/// The objects whose handles are in the graph's nodes. An update of an executable leaves those
/// nodes as they are, and the driver may look at them again.
#[derive(Default)]
struct Named {
    kernels: FxHashSet<Kernel>,
    objects: Vec<Object>,
}

impl Named {
    fn add_kernel(&mut self, kernel: &Kernel) {
        if !self.kernels.contains(kernel) {
            self.kernels.insert(kernel.clone());
        }
    }

    fn add(&mut self, op: &Op) {
        match op {
            Op::Kernel(launch) => self.add_kernel(&launch.kernel),
            Op::RecordEvent(event) | Op::WaitEvent(event) => self.objects.push(event.clone()),
            Op::SignalSemaphores(list) | Op::WaitSemaphores(list) => {
                (self.objects).extend(list.iter().map(|one| one.semaphore.clone()));
            }
            _ => {}
        }
    }
}

pub(super) enum GraphBuffer {
    /// The address of a memory node.
    Node(u64),
    /// Allocated with the graph, since memory nodes give only device memory, and none that batch
    /// memory operations accept.
    Reserved(Arc<Allocation>),
}

impl GraphBuffer {
    pub(super) fn address(&self) -> u64 {
        match self {
            Self::Node(address) => *address,
            Self::Reserved(memory) => memory.address(),
        }
    }
}

impl LoweredGraph {
    /// Lowers a plan as [`cuweft_backend::Device::instantiate`] describes it.
    ///
    /// # Safety
    /// As for that method.
    pub unsafe fn new(
        device: &Device,
        plan: &Verified,
        addresses: &Addresses,
        flags: ExecFlags,
    ) -> Result<Self> {
        let narrowed = lanes::narrowed(plan).map(|graph| {
            Verified::placed(graph, DeviceKind::Cuda, addresses).expect("edges along its order")
        });
        let plan = narrowed.as_ref().unwrap_or(plan);
        let mut lowered = Self {
            graph: OwnedGraph::new(device.context)?,
            nodes: std::iter::repeat_with(|| Handle(ptr::null_mut()))
                .take(plan.node_slots())
                .collect(),
            buffers: FxHashMap::default(),
            conditions: FxHashMap::default(),
            host_calls: Vec::new(),
            fills: Fills::default(),
            spacers: FxHashSet::default(),
            scratch: Scratch::default(),
            named: Named::default(),
        };
        (plan.packs().flat_map(Pack::kernels)).for_each(|kernel| lowered.named.add_kernel(kernel));
        let driver = device.context.enter()?;
        walk::add_nodes(&mut lowered, &driver, plan, addresses, flags)?;
        if flags.device_launch && lowered.nodes.iter().all(|node| node.0.is_null()) {
            // The driver refuses a graph for device launch that has no work.
            let mut work = lowered.fills.without_effect(device.context)?;
            // SAFETY: the memory that it fills lives as long as the graph.
            unsafe { lowered.graph.add_root(&mut work) }?;
        }
        Ok(lowered)
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUgraph {
        self.graph.raw()
    }

    /// The driver's handle of a node of the plan.
    pub fn raw_node(&self, id: NodeId) -> Option<CUgraphNode> {
        self.nodes
            .get(id.index())
            .map(|node| node.0)
            .filter(|node| !node.is_null())
    }

    fn context_of(&self, op: &Op) -> Result<&'static Context> {
        self.graph.context.of(op.device())
    }

    pub(super) fn fill_state(
        &self,
        fill: &Fill,
        addresses: &Addresses,
        enabled: bool,
    ) -> Result<FillState> {
        let context = self.graph.context.of(Some(fill.to.buffer.device))?;
        Ok(FillState::new(
            context,
            fill,
            &|view| address_of(view, addresses, &self.buffers),
            enabled,
        ))
    }

    /// Describes a launch whose conditions have handles, as [`describe`](Self::describe) does.
    #[inline]
    fn describe_kernel(
        &mut self,
        launch: &Launch,
        addresses: &Addresses,
    ) -> Result<CUDA_KERNEL_NODE_PARAMS> {
        let locate = |view: &View| address_of(view, addresses, &self.buffers);
        (self.scratch).kernel(launch, locate, |condition| self.conditions[&condition.id()])
    }

    /// Describes an op that can be updated. The description points into `self` until the next one.
    pub(super) fn describe(&mut self, op: &Op, addresses: &Addresses) -> Result<Node> {
        let context = self.context_of(op)?;
        let Self {
            buffers,
            conditions,
            host_calls,
            scratch,
            ..
        } = self;
        let locate = |view: &View| address_of(view, addresses, buffers);
        Ok(match op {
            Op::Kernel(launch) => {
                if launch
                    .conditions()
                    .any(|condition| !conditions.contains_key(&condition.id()))
                {
                    return Err(Error::Unsupported(
                        "the kernel sets a condition that no node of the executable tests".into(),
                    ));
                }
                Node::kernel(&self.describe_kernel(launch, addresses)?)
            }
            Op::Copy(copy) => Node::copy(&describe::copy(copy, &locate)?, context.raw()),
            Op::Fill(_) => unreachable!("a fill is described through its state"),
            Op::Host(host) => Node::host(host_calls.push_mut(HostCall::new(host, &locate)).node()),
            Op::RecordEvent(event) => Node::record_event(Event::raw_of(event)),
            Op::WaitEvent(event) => Node::wait_event(Event::raw_of(event)),
            Op::SignalSemaphores(list) => Node::signal_semaphores(&scratch.signals(list)),
            Op::WaitSemaphores(list) => Node::wait_semaphores(&scratch.waits(list)),
            Op::MemoryOps(steps) => Node::memory_ops(&scratch.memory_ops(context, steps, &locate)?),
            Op::Empty
            | Op::Child(_)
            | Op::Conditional(_)
            | Op::Alloc(_)
            | Op::Free(_)
            | Op::Foreign(_) => {
                return Err(Error::Unsupported(format!(
                    "the driver cannot change a {} node",
                    op.kind()
                )));
            }
        })
    }
}

#[inline]
fn address_of(view: &View, addresses: &Addresses, buffers: &FxHashMap<u64, GraphBuffer>) -> u64 {
    let start = addresses.of(&view.buffer);
    start.unwrap_or_else(|| buffers[&view.buffer.id()].address()) + view.offset
}
