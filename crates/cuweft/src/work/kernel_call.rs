//! A kernel with its shape and arguments, and the promise that goes with them.

use cuweft_ir::verify::Problem;
use cuweft_ir::{self as ir, Binding, EdgeKind, Reference, Target};

use super::args::Link;
use super::{Arg, Binder, IntoArgs, Shape, Unbinder};
use crate::Kernel;

/// A kernel with its shape and arguments. Making one is the only unsafe step of a launch; adding it
/// to a graph, or updating a node with it, is safe.
#[derive(Clone, Debug)]
pub struct KernelCall {
    kernel: Kernel,
    shape: Shape,
    args: Vec<Arg>,
}

impl KernelCall {
    /// Describes a launch. The number and sizes of the arguments are checked where it is used.
    ///
    /// # Safety
    /// The kernel keeps within the memory that it is given: its views, the allocations behind raw
    /// pointers, and what those point to and the caller keeps alive. That must hold for every value
    /// that its parameters can be set to, and for whatever contents and edits the program brings
    /// later.
    pub unsafe fn new(kernel: &Kernel, shape: impl Into<Shape>, args: impl IntoArgs) -> Self {
        Self {
            kernel: kernel.clone(),
            shape: shape.into(),
            args: args.into_args(),
        }
    }

    /// The same call with another shape.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_shape(self, shape: impl Into<Shape>) -> Self {
        Self {
            shape: shape.into(),
            ..self
        }
    }

    /// The same call with other arguments.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_args(self, args: impl IntoArgs) -> Self {
        Self {
            args: args.into_args(),
            ..self
        }
    }

    /// The same call with the attributes of another: cluster, cooperation, priority and caching.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[must_use]
    pub unsafe fn with_attributes_of(mut self, other: &KernelCall) -> Self {
        self.shape.attributes = other.shape.attributes.clone();
        self
    }

    /// The kernel.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// Its shape and attributes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Its arguments.
    pub fn args(&self) -> &[Arg] {
        &self.args
    }

    /// The kind of edge that it wants from the kernels before it.
    pub(crate) fn start(&self) -> EdgeKind {
        self.shape.start
    }

    /// Lays the arguments out as the kernel takes them.
    pub(super) fn into_launch(self, binder: &mut Binder) -> Result<ir::Launch, Problem> {
        let Self {
            kernel: Kernel(kernel),
            shape,
            args,
        } = self;
        let slots = &kernel.facts.arguments;
        if args.len() != slots.len() {
            let (expected, given) = (slots.len(), args.len());
            return Err(Problem::ArgumentCount {
                kernel: kernel.name.clone(),
                expected,
                given,
            });
        }
        binder.bindings = shape.bindings;
        let mut arguments = vec![0; kernel.facts.argument_bytes() as usize];
        let mut references = Vec::with_capacity(args.iter().map(|arg| arg.links.len()).sum());
        for (index, (arg, slot)) in args.into_iter().zip(slots).enumerate() {
            let (expected, given) = (slot.bytes as usize, arg.bytes.len());
            if given != expected {
                let (kernel, type_name) = (kernel.name.clone(), arg.type_name);
                return Err(Problem::ArgumentSize {
                    kernel,
                    number: index + 1,
                    type_name,
                    expected,
                    given,
                });
            }
            arguments[slot.offset as usize..][..given].copy_from_slice(&arg.bytes);
            for (within, link) in arg.links {
                let at = slot.offset + within;
                references.extend(bind(link, at, binder).map(|target| Reference { at, target }));
            }
        }
        Ok(ir::Launch {
            kernel,
            shape: shape.ir,
            attributes: shape.attributes,
            arguments,
            references,
        })
    }

    pub(super) fn from_launch(launch: &ir::Launch, bindings: &[Binding]) -> Self {
        let mut unbinder = Unbinder::new(bindings);
        let mut links: Vec<_> = (launch.references.iter())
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
            })
            .collect();
        let mut shape = Shape {
            ir: launch.shape,
            attributes: launch.attributes.clone(),
            bindings: Vec::new(),
            start: EdgeKind::Full,
        };
        for binding in bindings.iter().cloned() {
            match binding {
                Binding::Bytes { at, parameter } => links.push((at, Link::Parameter(parameter))),
                Binding::Length {
                    at,
                    source,
                    element_bytes,
                } => {
                    links.push((
                        at,
                        Link::Length {
                            source: Box::new(source),
                            element_bytes,
                        },
                    ));
                }
                Binding::View { .. } => {}
                Binding::Grid(..) | Binding::Block(..) | Binding::SharedBytes(_) => {
                    shape.bindings.push(binding)
                }
            }
        }
        links.sort_by_key(|(at, _)| *at);

        let mut links = links.into_iter().peekable();
        let args = launch.kernel.facts.arguments.iter().map(|slot| {
            let mut arg =
                Arg::from_bytes(&launch.arguments[slot.offset as usize..][..slot.bytes as usize]);
            while let Some((at, link)) = links.next_if(|(at, _)| *at < slot.offset + slot.bytes) {
                arg.links.push((at - slot.offset, link));
            }
            arg
        });
        Self {
            kernel: Kernel(launch.kernel.clone()),
            shape,
            args: args.collect(),
        }
    }
}

/// Turns a link at byte `at` into a binding, a reference's target, or both.
fn bind(link: Link, at: u32, binder: &mut Binder) -> Option<Target> {
    let binding = match link {
        Link::Address(view) => return Some(Target::View(binder.view(view))),
        Link::Condition(condition) => return Some(Target::Condition(condition)),
        Link::Object { object, view } => {
            return Some(Target::Object {
                object,
                view: binder.view(view.into()),
            });
        }
        Link::Length {
            source,
            element_bytes,
        } => Binding::Length {
            at,
            source: *source,
            element_bytes,
        },
        Link::Parameter(parameter) => Binding::Bytes { at, parameter },
    };
    binder.bindings.push(binding);
    None
}
