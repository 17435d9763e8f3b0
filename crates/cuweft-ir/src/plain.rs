//! The usual launch, in a form that borrows what it uses.

use std::panic::Location;

use arrayvec::ArrayVec;

use crate::{
    Attributes, Binding, Kernel, Launch, Node, Op, Parameter, Reference, Shape, Target, View,
};

/// The most bytes of arguments in a plain launch.
pub(crate) const ARGUMENT_BYTES: usize = 96;

/// The most views in a plain launch, and the most parameters.
pub(crate) const LINKS: usize = 8;

/// A launch without attributes, whose few arguments are data, fixed views and parameters.
pub struct PlainLaunch<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// Its size.
    pub shape: Shape,
    /// As [`Launch::arguments`], then zeros.
    pub arguments: [u8; ARGUMENT_BYTES],
    /// The views among the arguments, by rising offset.
    pub views: ArrayVec<(u32, &'a View), LINKS>,
    /// The parameters that supply arguments, with their offsets.
    pub parameters: ArrayVec<(u32, &'a Parameter), LINKS>,
    pub(crate) site: &'static Location<'static>,
}

impl<'a> PlainLaunch<'a> {
    /// A launch that has yet to be given its arguments.
    #[inline(always)]
    pub fn new(kernel: &'a Kernel, shape: Shape, site: &'static Location<'static>) -> Self {
        Self {
            kernel,
            shape,
            arguments: [0; ARGUMENT_BYTES],
            views: ArrayVec::new(),
            parameters: ArrayVec::new(),
            site,
        }
    }

    /// It as a node of its own.
    pub fn to_node(&self) -> Node {
        let reference = |&(at, view): &(u32, &View)| Reference {
            at,
            target: Target::View(view.clone()),
        };
        let binding = |&(at, parameter): &(u32, &Parameter)| Binding::Bytes {
            at,
            parameter: parameter.clone(),
        };
        let launch = Launch {
            kernel: self.kernel.clone(),
            shape: self.shape,
            attributes: Attributes::default(),
            arguments: self.arguments[..self.kernel.facts.argument_bytes() as usize].into(),
            references: self.views.iter().map(reference).collect(),
        };
        Node {
            bindings: self.parameters.iter().map(binding).collect(),
            ..Node::at(Op::Kernel(launch), self.site)
        }
    }
}
