//! Graphs and functions that other code has made.

use std::ffi::CStr;
use std::sync::OnceLock;

use cuweft_backend::{self as backend, Result, native};
use cuweft_ir::{self as ir, KernelFacts, Native, View};

use super::{Imported, import};
use crate::Device;
use crate::context::Context;
use crate::driver::output;
use crate::driver::sys::{CUfunction, CUgraph};
use crate::graph::OwnedGraph;
use crate::module::Function;

/// A graph of the driver's that has been taken over. Dropping it destroys it.
pub struct AdoptedGraph(OwnedGraph);

impl AdoptedGraph {
    /// Reads it back as a [capture](Device::capture) is.
    pub fn import(self, uses: &[View]) -> Result<Imported> {
        import::import(self.0, uses)
    }
}

impl Device {
    /// Takes over a graph.
    ///
    /// # Safety
    /// It is a top-level graph of this context that nothing else uses or destroys, and what its
    /// work uses outlives the nodes that it is imported as.
    pub unsafe fn adopt_graph(&self, raw: CUgraph) -> AdoptedGraph {
        // SAFETY: the caller makes the same promise.
        AdoptedGraph(unsafe { OwnedGraph::adopt(self.context, raw) })
    }

    /// A kernel that runs a function and keeps `owner`.
    ///
    /// # Safety
    /// The function is of this context, and lives as long as `owner`.
    pub unsafe fn adopt_function(&self, raw: CUfunction, owner: Native) -> Result<ir::Kernel> {
        // SAFETY: the caller makes the same promise.
        Ok(
            unsafe { Code::of(self.context, raw) }?
                .into_kernel(&opaque_module(self.context, owner)),
        )
    }
}

/// Stands for code that was loaded elsewhere, and keeps `owner`.
pub(super) fn opaque_module(context: &Context, owner: Native) -> ir::Module {
    ir::Module::new(ir::ModuleInfo {
        device: context.info.id,
        ptx: None,
        native: owner,
    })
}

/// What the driver tells of a function.
pub(super) struct Code {
    name: String,
    function: Function,
    pub(super) facts: KernelFacts,
}

impl Code {
    /// # Safety
    /// The function is of this context, and outlives the result.
    pub(super) unsafe fn of(context: &'static Context, raw: CUfunction) -> Result<Self> {
        let driver = context.enter()?;
        // SAFETY: the caller's promise. The name is a C string that lives as long as the function.
        unsafe {
            let (function, facts) = Function::load(context, raw, None)?;
            let name = CStr::from_ptr(output(|name| driver.cuFuncGetName(name, raw))?);
            Ok(Self {
                name: name.to_string_lossy().into_owned(),
                function,
                facts,
            })
        }
    }

    pub(super) fn into_kernel(self, module: &ir::Module) -> ir::Kernel {
        let Self {
            name,
            function,
            facts,
        } = self;
        let native = native::wrap::<dyn backend::Function>(Box::new(function));
        ir::Kernel::new(ir::KernelInfo {
            name,
            facts,
            native,
            analysis: OnceLock::new(),
            module: module.clone(),
        })
    }
}
