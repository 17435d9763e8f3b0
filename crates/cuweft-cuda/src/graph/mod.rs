//! The driver's graphs and executables.

mod executable;
mod fills;
mod lanes;
mod loops;
mod lower;
mod node;
mod release;

use std::ptr;

use cuweft_backend::Result;

use crate::context::{Context, Handle};
use crate::driver::sys::{
    CUDA_GRAPH_INSTANTIATE_PARAMS, CUgraph, CUgraph_st, CUgraphEdgeData, CUgraphExec,
    CUgraphExec_st, CUgraphNode, CUgraphNodeParams,
};
use crate::driver::{Driver, output};

pub use executable::Executable;
pub use lower::LoweredGraph;
pub(crate) use node::{Node, edge_kind};
pub(crate) use release::Release;

/// A top-level graph of the driver's, destroyed on drop.
pub(crate) struct OwnedGraph {
    pub(crate) context: &'static Context,
    raw: Handle<CUgraph_st>,
}

impl OwnedGraph {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let driver = context.enter()?;
        // SAFETY: the pointer is valid for the call, and the graph is new.
        unsafe {
            Ok(Self::adopt(
                context,
                output(|raw| driver.cuGraphCreate(raw, 0))?,
            ))
        }
    }

    /// # Safety
    /// Nothing else destroys the graph.
    pub(crate) unsafe fn adopt(context: &'static Context, raw: CUgraph) -> Self {
        Self {
            context,
            raw: Handle(raw),
        }
    }

    pub(crate) fn raw(&self) -> CUgraph {
        self.raw.0
    }

    /// Adds a node that follows none.
    ///
    /// # Safety
    /// As for [`add_node`].
    pub(crate) unsafe fn add_root(&mut self, node: &mut Node) -> Result<CUgraphNode> {
        // SAFETY: the caller makes the same promise.
        unsafe { add_node(&*self.context.enter()?, self.raw(), &[], &[], &mut node.0) }
    }

    /// Instantiates it. On a refusal, `params` may say at which node.
    pub(crate) fn instantiate(
        &mut self,
        params: &mut CUDA_GRAPH_INSTANTIATE_PARAMS,
    ) -> Result<OwnedExec> {
        let (context, driver) = (self.context, self.context.enter()?);
        // SAFETY: no other thread uses the graph, and the pointers are valid for the call.
        let raw =
            output(|raw| unsafe { driver.cuGraphInstantiateWithParams(raw, self.raw(), params) })?;
        Ok(OwnedExec {
            context,
            raw: Handle(raw),
        })
    }
}

impl Drop for OwnedGraph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and not used again.
        self.context
            .destroy(|driver| unsafe { driver.cuGraphDestroy(self.raw()) });
    }
}

/// An executable of the driver's, destroyed on drop.
pub(crate) struct OwnedExec {
    context: &'static Context,
    raw: Handle<CUgraphExec_st>,
}

impl OwnedExec {
    pub(crate) fn raw(&self) -> CUgraphExec {
        self.raw.0
    }
}

impl Drop for OwnedExec {
    fn drop(&mut self) {
        // SAFETY: the executable is ours, and not used again.
        self.context
            .destroy(|driver| unsafe { driver.cuGraphExecDestroy(self.raw()) });
    }
}

/// Adds a node after `inputs`. `edges` is empty, or has the data of each of them.
///
/// # Safety
/// No other thread uses the graph, the inputs are distinct nodes of it, and what `params` points to
/// is valid.
unsafe fn add_node(
    driver: &Driver,
    graph: CUgraph,
    inputs: &[CUgraphNode],
    edges: &[CUgraphEdgeData],
    params: &mut CUgraphNodeParams,
) -> Result<CUgraphNode> {
    // SAFETY: the caller's promise.
    Ok(output(|node| unsafe {
        driver.cuGraphAddNode_v2(
            node,
            graph,
            first(inputs),
            first(edges),
            inputs.len(),
            params,
        )
    })?)
}

/// A list as the driver takes it: null if it is empty.
fn first<T>(list: &[T]) -> *const T {
    if list.is_empty() {
        ptr::null()
    } else {
        list.as_ptr()
    }
}
