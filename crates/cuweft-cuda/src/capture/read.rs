//! Copies what the driver tells of a captured graph into values of our own.

use std::ffi::c_void;
use std::ops::Range;
use std::{ptr, slice};

use cuweft_backend::Result;
use cuweft_ir::{Attributes, ClusterPolicy, EdgeKind, KernelFacts, Shape};
use rustc_hash::FxHashMap;

use super::adopt::Code;
use crate::context::Context;
use crate::driver::sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
    CU_LAUNCH_PARAM_END_AS_INT, CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS,
    CUclusterSchedulingPolicy as Policy, CUfunction, CUgraphEdgeData, CUgraphNode,
    CUgraphNodeType as Type, CUlaunchAttributeID as Id, CUlaunchMemSyncDomain, CUmemLocationType,
};
use crate::driver::{Driver, output};
use crate::graph::{OwnedGraph, edge_kind};

/// One captured node.
pub(super) enum Work {
    Empty,
    Kernel(KernelWork),
    Copy(Box<CUDA_MEMCPY3D>),
    Fill(CUDA_MEMSET_NODE_PARAMS),
    /// `None` unless it is ordinary memory of this device alone.
    Alloc(Option<Range<u64>>),
    Free,
    Conditional,
    /// A kernel with an attribute that has no place in an op, or of another device.
    OddKernel,
    Other,
}

pub(super) struct KernelWork {
    pub(super) function: CUfunction,
    pub(super) shape: Shape,
    pub(super) attributes: Attributes,
    pub(super) arguments: Vec<u8>,
}

pub(super) struct Captured {
    pub(super) nodes: Vec<Work>,
    /// From and to, as places among the nodes. A kind is `None` if it is not one of ours.
    pub(super) edges: Vec<(usize, usize, Option<EdgeKind>)>,
    pub(super) code: FxHashMap<CUfunction, Code>,
}

pub(super) fn read(graph: &mut OwnedGraph) -> Result<Captured> {
    let (context, raw) = (graph.context, graph.raw());
    let driver = context.enter()?;
    let (mut node_count, mut edge_count) = (0, 0);
    // SAFETY: no other thread uses the graph, and without lists the calls only count.
    unsafe {
        driver.cuGraphGetNodes(raw, ptr::null_mut(), &mut node_count)?;
        driver.cuGraphGetEdges_v2(
            raw,
            ptr::null_mut(),
            ptr::null_mut(),
            ptr::null_mut(),
            &mut edge_count,
        )?;
    }
    let mut nodes = vec![ptr::null_mut(); node_count];
    let (mut from, mut to) = (
        vec![ptr::null_mut(); edge_count],
        vec![ptr::null_mut(); edge_count],
    );
    let mut data = vec![CUgraphEdgeData::default(); edge_count];
    // SAFETY: the lists have the lengths given, and the driver refuses a length of zero.
    unsafe {
        if node_count > 0 {
            driver.cuGraphGetNodes(raw, nodes.as_mut_ptr(), &mut node_count)?;
        }
        if edge_count > 0 {
            driver.cuGraphGetEdges_v2(
                raw,
                from.as_mut_ptr(),
                to.as_mut_ptr(),
                data.as_mut_ptr(),
                &mut edge_count,
            )?;
        }
    }
    let places: FxHashMap<CUgraphNode, usize> = nodes.iter().copied().zip(0..).collect();
    let edges = (0..edge_count)
        .map(|edge| {
            (
                places[&from[edge]],
                places[&to[edge]],
                edge_kind(&data[edge]),
            )
        })
        .collect();
    let mut reader = Reader {
        context,
        driver: &driver,
        code: FxHashMap::default(),
    };
    // SAFETY: the nodes are the graph's.
    let nodes = nodes
        .into_iter()
        .map(|node| unsafe { reader.work(node) })
        .collect::<Result<_>>()?;
    Ok(Captured {
        nodes,
        edges,
        code: reader.code,
    })
}

struct Reader<'a> {
    context: &'static Context,
    driver: &'a Driver,
    code: FxHashMap<CUfunction, Code>,
}

impl Reader<'_> {
    /// # Safety
    /// The node is of a graph that no other thread uses.
    unsafe fn work(&mut self, node: CUgraphNode) -> Result<Work> {
        let driver = self.driver;
        // SAFETY: each getter is given a node of its type.
        unsafe {
            let mut type_ = Type::CU_GRAPH_NODE_TYPE_EMPTY;
            driver.cuGraphNodeGetType(node, &mut type_)?;
            Ok(match type_ {
                Type::CU_GRAPH_NODE_TYPE_EMPTY => Work::Empty,
                Type::CU_GRAPH_NODE_TYPE_KERNEL => {
                    self.kernel(node)?.map_or(Work::OddKernel, Work::Kernel)
                }
                Type::CU_GRAPH_NODE_TYPE_MEMCPY => Work::Copy(Box::new(output(|copy| {
                    driver.cuGraphMemcpyNodeGetParams(node, copy)
                })?)),
                Type::CU_GRAPH_NODE_TYPE_MEMSET => Work::Fill(output(|fill| {
                    driver.cuGraphMemsetNodeGetParams(node, fill)
                })?),
                Type::CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let alloc = output(|alloc| driver.cuGraphMemAllocNodeGetParams(node, alloc))?;
                    let place = alloc.poolProps.location;
                    let is_here = place.type_ == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE
                        && place.id == self.context.device;
                    let access = if alloc.accessDescs.is_null() {
                        &[]
                    } else {
                        slice::from_raw_parts(alloc.accessDescs, alloc.accessDescCount)
                    };
                    let is_private = access.iter().all(|access| access.location.id == place.id);
                    Work::Alloc(
                        (is_here && is_private)
                            .then(|| alloc.dptr..alloc.dptr + alloc.bytesize as u64),
                    )
                }
                Type::CU_GRAPH_NODE_TYPE_MEM_FREE => Work::Free,
                Type::CU_GRAPH_NODE_TYPE_CONDITIONAL => Work::Conditional,
                _ => Work::Other,
            })
        }
    }

    /// # Safety
    /// The node is a kernel's, of a graph that no other thread uses.
    unsafe fn kernel(&mut self, node: CUgraphNode) -> Result<Option<KernelWork>> {
        // SAFETY: the caller's promise. The node's function outlives it, and its arguments are laid
        // out as that function's facts say.
        unsafe {
            let params = output(|params| self.driver.cuGraphKernelNodeGetParams_v2(node, params))?;
            if !params.ctx.is_null() && params.ctx != self.context.raw() {
                return Ok(None);
            }
            let function = match params.func.is_null() {
                true => output(|function| self.driver.cuKernelGetFunction(function, params.kern))?,
                false => params.func,
            };
            let arguments = arguments(&params, &self.code(function)?.facts);
            let shape = Shape {
                grid: [params.gridDimX, params.gridDimY, params.gridDimZ],
                block: [params.blockDimX, params.blockDimY, params.blockDimZ],
                shared_bytes: params.sharedMemBytes,
            };
            let both = self.attributes(node)?.zip(arguments);
            Ok(both.map(|(attributes, arguments)| KernelWork {
                function,
                shape,
                attributes,
                arguments,
            }))
        }
    }

    /// # Safety
    /// The function is of this context, and outlives what is read.
    unsafe fn code(&mut self, raw: CUfunction) -> Result<&Code> {
        if !self.code.contains_key(&raw) {
            // SAFETY: the caller makes the same promise.
            self.code
                .insert(raw, unsafe { Code::of(self.context, raw) }?);
        }
        Ok(&self.code[&raw])
    }

    /// `None` if the node has an attribute that an op cannot carry.
    ///
    /// # Safety
    /// As for [`kernel`](Self::kernel).
    unsafe fn attributes(&self, node: CUgraphNode) -> Result<Option<Attributes>> {
        // SAFETY: each value is zeroed, then read as the type of its attribute.
        unsafe {
            let get =
                |id| output(|value| self.driver.cuGraphKernelNodeGetAttribute(node, id, value));
            // A driver that cannot be asked for an attribute has not set it.
            let optional = |id| get(id).unwrap_or_default();
            let domain = optional(Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN).memSyncDomain;
            if domain != CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT
                || optional(Id::CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP)
                    .memSyncDomainMap
                    .default_
                    != 0
                || optional(Id::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
                    .accessPolicyWindow
                    .num_bytes
                    != 0
                || optional(Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION)
                    .preferredClusterDim
                    .x
                    != 0
                || optional(Id::CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
                    .deviceUpdatableKernelNode
                    .deviceUpdatable
                    != 0
            {
                return Ok(None);
            }
            let cluster = optional(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim;
            let policy = optional(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
            Ok(Some(Attributes {
                cluster: (cluster.x != 0).then_some([cluster.x, cluster.y, cluster.z]),
                cluster_policy: match policy.clusterSchedulingPolicyPreference {
                    Policy::CU_CLUSTER_SCHEDULING_POLICY_SPREAD => Some(ClusterPolicy::Spread),
                    Policy::CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING => {
                        Some(ClusterPolicy::LoadBalancing)
                    }
                    _ => None,
                },
                cooperative: get(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?.cooperative != 0,
                priority: Some(get(Id::CU_LAUNCH_ATTRIBUTE_PRIORITY)?.priority)
                    .filter(|&priority| priority != 0),
                ..Attributes::default()
            }))
        }
    }
}

/// The packed arguments, from one pointer each or from one buffer; `None` for any other form.
///
/// # Safety
/// The parameters are a live node's, and the facts its function's.
unsafe fn arguments(params: &CUDA_KERNEL_NODE_PARAMS, facts: &KernelFacts) -> Option<Vec<u8>> {
    let mut packed = vec![0; facts.argument_bytes() as usize];
    // SAFETY: the node has a pointer for each argument, or a buffer of the size that it states.
    unsafe {
        if !params.kernelParams.is_null() {
            for (index, slot) in facts.arguments.iter().enumerate() {
                let value = slice::from_raw_parts(
                    (*params.kernelParams.add(index)).cast(),
                    slot.bytes as usize,
                );
                packed[slot.offset as usize..][..value.len()].copy_from_slice(value);
            }
        } else if !packed.is_empty() {
            let (buffer, bytes) = buffer_of(ptr::NonNull::new(params.extra)?.as_ptr())?;
            let bytes = bytes.min(packed.len());
            packed[..bytes].copy_from_slice(slice::from_raw_parts(buffer, bytes));
        }
    }
    Some(packed)
}

/// # Safety
/// `extra` is a launch's list of keys and values, with its end marker.
unsafe fn buffer_of(mut extra: *const *mut c_void) -> Option<(*const u8, usize)> {
    let (mut buffer, mut bytes) = (None, None);
    // SAFETY: every key but the last is followed by its value.
    unsafe {
        loop {
            match u32::try_from((*extra).addr()).ok()? {
                CU_LAUNCH_PARAM_END_AS_INT => return buffer.zip(bytes),
                CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => {
                    buffer = Some((*extra.add(1)).cast_const().cast())
                }
                CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => bytes = Some(*(*extra.add(1)).cast()),
                _ => return None,
            }
            extra = extra.add(2);
        }
    }
}
