//! A kernel with its shape and arguments, and the promise that goes with them.

use std::sync::Arc;

use cuweft_ir::verify::{Invalid, Problem};
use cuweft_ir::{self as ir, Binding, EdgeKind, Op, Reference, Target};

use super::args::Link;
use super::layout::lay_out;
use super::packer::pack_plain;
use super::shape::Extras;
use super::{Arg, IntoArgs, Shape, Site, Unbinder};
use crate::Kernel;

/// A kernel with its shape and arguments. Making one is the only unsafe step of a launch; adding it
/// to a graph, or updating a node with it, is safe.
#[derive(Clone, Debug)]
pub struct KernelCall {
    /// Already in the form that a graph keeps.
    node: Arc<ir::Node>,
    start: EdgeKind,
    mistake: Option<Box<Problem>>,
}

impl KernelCall {
    /// Describes a launch. Where it is used, the arguments are checked against the kernel's: their
    /// number, their sizes, and that no integer stands for a float or a float for an integer.
    ///
    /// # Safety
    /// - Through each view's pointer, the kernel touches only that view.
    /// - Memory that it reaches through any other pointer, given or loaded, outlives its launches.
    ///   If that is a buffer of cuweft's, its [address](crate::View::address) has been taken, and no
    ///   host node that has it runs beside the kernel. Other memory has no conflicting user meanwhile.
    ///
    /// That must hold for every value that its parameters can be set to, for whatever contents and
    /// edits the program brings later, and beside the kernels that it [starts on](Shape::start_on).
    #[track_caller]
    pub unsafe fn new(kernel: &Kernel, shape: impl Into<Shape>, args: impl IntoArgs) -> Self {
        let (shape, site) = (shape.into(), std::panic::Location::caller());
        let mut plain = ir::PlainLaunch::new(&kernel.0, shape.ir, site);
        let (node, mistake) = if pack_plain(&mut plain, &shape, &args) {
            (plain.to_node(), None)
        } else {
            drop(plain);
            args.with_list(|args| lay_out(&kernel.0, &shape, args, site))
        };
        Self {
            node: Arc::new(node),
            start: shape.start,
            mistake: mistake.map(Box::new),
        }
    }

    /// The same call with another shape.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_shape(self, shape: impl Into<Shape>) -> Self {
        // SAFETY: the caller makes the same promise.
        let call = unsafe { Self::new(&self.kernel(), shape, self.args()) };
        Self {
            mistake: self.mistake,
            ..call
        }
    }

    /// The same call with other arguments.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_args(self, args: impl IntoArgs) -> Self {
        // SAFETY: the caller makes the same promise.
        unsafe { Self::new(&self.kernel(), self.shape(), args) }
    }

    /// The same call with the attributes of another: cluster, cooperation, priority and caching.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_attributes_of(self, other: &KernelCall) -> Self {
        let shape =
            (self.shape()).with(|extras| extras.attributes = other.launch().attributes.clone());
        // SAFETY: the caller makes the same promise.
        unsafe { self.with_shape(shape) }
    }

    fn launch(&self) -> &ir::Launch {
        match &self.node.op {
            Op::Kernel(launch) => launch,
            _ => unreachable!("made from a launch"),
        }
    }

    /// The kernel.
    pub fn kernel(&self) -> Kernel {
        Kernel(self.launch().kernel.clone())
    }

    /// Its shape and attributes.
    pub fn shape(&self) -> Shape {
        let of_shape = |binding: &&Binding| {
            matches!(
                binding,
                Binding::Grid(..) | Binding::Block(..) | Binding::SharedBytes(_)
            )
        };
        let extras = Extras {
            attributes: self.launch().attributes.clone(),
            bindings: self
                .node
                .bindings
                .iter()
                .filter(of_shape)
                .cloned()
                .collect(),
        };
        Shape::of(self.launch().shape, extras).start_on(self.start)
    }

    /// Its arguments.
    pub fn args(&self) -> Vec<Arg> {
        let launch = self.launch();
        let mut links = self.links().into_iter().peekable();
        let arg = |slot: &ir::ArgumentSlot| {
            let mut arg =
                Arg::from_bytes(&launch.arguments[slot.offset as usize..][..slot.bytes as usize]);
            while let Some((at, link)) = links.next_if(|(at, _)| *at < slot.offset + slot.bytes) {
                arg.links.push((at - slot.offset, link));
            }
            arg
        };
        launch.kernel.facts.arguments.iter().map(arg).collect()
    }

    /// What the argument bytes stand for, by rising offset.
    fn links(&self) -> Vec<(u32, Link)> {
        let mut unbinder = Unbinder::new(&self.node.bindings);
        let referred =
            self.launch()
                .references
                .iter()
                .map(|Reference { at, target }| match target {
                    Target::View(view) => (*at, Link::Address(unbinder.view(view))),
                    Target::Condition(condition) => (*at, Link::Condition(condition.clone())),
                    Target::Object { object, view } => (
                        *at,
                        Link::Object {
                            object: object.clone(),
                            view: unbinder.view(view).ir,
                        },
                    ),
                });
        let bound = self
            .node
            .bindings
            .iter()
            .cloned()
            .filter_map(|binding| match binding {
                Binding::Bytes { at, parameter } => Some((at, Link::Parameter(parameter))),
                Binding::Length {
                    at,
                    source,
                    element_bytes,
                } => Some((
                    at,
                    Link::Length {
                        source,
                        element_bytes,
                    },
                )),
                Binding::View { .. }
                | Binding::Grid(..)
                | Binding::Block(..)
                | Binding::SharedBytes(_) => None,
            });
        let mut links: Vec<_> = referred.chain(bound).collect();
        links.sort_by_key(|(at, _)| *at);
        links
    }

    /// The kind of edge that it wants from the kernels before it.
    pub(crate) fn start(&self) -> EdgeKind {
        self.start
    }

    /// It as a checked node added at `site`.
    #[inline]
    pub(crate) fn into_node(mut self, site: Site) -> Result<Arc<ir::Node>, Invalid> {
        if !std::ptr::eq(self.node.site, site) {
            Arc::make_mut(&mut self.node).site = site;
        }
        let checked = self
            .mistake
            .map_or_else(|| super::check(&self.node.op), |mistake| Err(*mistake));
        checked.map_err(|problem| problem.at(self.node.name(None)))?;
        Ok(self.node)
    }

    /// The call that a kernel node makes.
    pub(super) fn of(node: &ir::Node) -> Self {
        let node = Arc::new(ir::Node {
            enabled: true,
            label: None,
            ..node.clone()
        });
        Self {
            node,
            start: EdgeKind::Full,
            mistake: None,
        }
    }
}
