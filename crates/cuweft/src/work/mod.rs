//! Descriptions of work: what the user gives to add, read back or update a node.

mod args;
mod host;
mod kernel_call;
mod layout;
mod limits;
mod packer;
mod params;
mod shape;

pub(crate) use args::Link;
pub use args::{Arg, Element};
pub(crate) use host::{Failure, report_panics};
pub use host::{HostCall, HostViews, Reads, Writes};
pub use kernel_call::KernelCall;
pub(crate) use limits::check;
pub(crate) use packer::pack_plain;
pub use packer::{IntoArgs, KernelArg};
pub use params::{MemoryOp, NodeParams, Semaphore, Test};
pub use shape::{Attributes, Dims, Shape};

use std::sync::Arc;

use cuweft_ir::{self as ir, Binding};
use rustc_hash::FxHashMap;

use crate::memory::AnyView;

/// The line that added a node.
pub(crate) type Site = &'static std::panic::Location<'static>;

/// Collects the bindings of an op while its views are handed over in the IR's order.
#[derive(Default)]
struct Binder {
    bindings: ir::Bindings,
    views: usize,
}

impl Binder {
    #[inline]
    fn view(&mut self, view: &AnyView) -> ir::View {
        if let Some(source) = &view.source {
            let (index, source) = (self.views, Arc::clone(source));
            self.bindings.push(Binding::View { index, source });
        }
        self.views += 1;
        view.ir.clone()
    }
}

/// The reverse of [`Binder`]: gives each view of a node, in the IR's order, its source back.
struct Unbinder<'a> {
    sources: FxHashMap<usize, &'a Arc<ir::ViewSource>>,
    views: usize,
}

impl<'a> Unbinder<'a> {
    fn new(bindings: &'a [Binding]) -> Self {
        let sources = bindings.iter().filter_map(|binding| match binding {
            Binding::View { index, source } => Some((*index, source)),
            _ => None,
        });
        Self {
            sources: sources.collect(),
            views: 0,
        }
    }

    fn view(&mut self, view: &ir::View) -> AnyView {
        let source = self
            .sources
            .get(&self.views)
            .map(|&source| Arc::clone(source));
        self.views += 1;
        AnyView {
            ir: view.clone(),
            source,
        }
    }
}
