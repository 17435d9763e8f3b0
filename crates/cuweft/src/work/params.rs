//! One value that describes any node.

use std::sync::Arc;

use cuweft_ir::verify::{self, Problem};
use cuweft_ir::{
    self as ir, Binding, Comparison, ConditionalKind, NodeName, Op, OpKind, Rows, Strided,
};

use super::args::Link;
use super::check;
use super::{Arg, Binder, HostCall, KernelCall, Site, Unbinder};
use crate::error::{Error, Result};
use crate::{Buffer, Condition, Device, Event, Graph, View, ViewParam, ordering};

/// A semaphore imported from another API.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Semaphore(pub(crate) ir::Semaphore);

/// The value that decides which body of a conditional node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// A condition that kernels set.
    Condition(Condition),
    /// A new condition with the default 1, made with the node. [`Graph::tested_condition`] gives it
    /// to the bodies.
    NewCondition,
    /// An unsigned integer of 1, 2, 4 or 8 bytes in memory. A view of one integer converts into this.
    Value(View<u8>),
}

impl From<&Condition> for Test {
    fn from(condition: &Condition) -> Self {
        Self::Condition(condition.clone())
    }
}

macro_rules! tests_from {
    ($($integer:ty),*) => {$(
        tests_from!(@each $integer: View, Buffer, ViewParam);
    )*};
    (@each $integer:ty: $($holder:ident),*) => {$(
        /// Tests the first element.
        impl From<&$holder<$integer>> for Test {
            fn from(view: &$holder<$integer>) -> Self {
                Self::Value(view.slice(..1).as_ref().unwrap_or(view).as_bytes())
            }
        }
    )*};
}

tests_from!(u8, u16, u32, u64, i32, i64);

/// One step of a [batch of memory operations](crate::Ops::memory_ops).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemoryOp {
    /// Blocks until a word of 4 or 8 bytes compares as asked.
    Wait {
        /// The word.
        word: View<u8>,
        /// How it is compared.
        comparison: Comparison,
        /// What it is compared with.
        value: u64,
    },
    /// Stores a word of 4 or 8 bytes.
    Write {
        /// The word.
        word: View<u8>,
        /// Its new value.
        value: u64,
    },
    /// Makes writes from remote devices visible.
    Flush,
    /// Orders the memory accesses before it against those after it.
    Barrier,
}

/// Any node's work. The same value [adds](crate::Ops::push) a node, [reads](crate::Node::params) it
/// back, and updates it in a [graph](crate::Node::set_params) or an
/// [executable](crate::Exec::set_node). The methods of [`Ops`](crate::Ops) are typed shorthands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeParams {
    /// Nothing; the node only orders its neighbours.
    Empty,
    /// Runs a kernel.
    Kernel(KernelCall),
    /// Copies memory.
    Copy {
        /// The destination.
        to: View<u8>,
        /// The source, which must not overlap it.
        from: View<u8>,
        /// The box to copy, in bytes; `None` copies all of the source.
        strided: Option<Strided>,
    },
    /// Fills memory.
    Fill {
        /// The destination.
        to: View<u8>,
        /// The element: plain data or a parameter.
        element: Arg,
        /// The rows to fill, with an element of 1, 2 or 4 bytes; `None` fills the whole view.
        rows: Option<Rows>,
    },
    /// Calls the host.
    Host(HostCall),
    /// Runs a copy of a graph. Read back, it is that copy, which can be edited.
    Child(Graph),
    /// Runs the contents of a graph, which is left empty. It reads back as `Child`.
    MovedChild(Graph),
    /// Runs bodies depending on a value. They start empty; [`Node::bodies`](crate::Node::bodies)
    /// gives them.
    Conditional {
        /// How the bodies run.
        kind: ConditionalKind,
        /// The value.
        test: Test,
        /// How many bodies there are: 1 or 2 for an if, 1 for a while.
        bodies: usize,
    },
    /// Records an event.
    RecordEvent(Event),
    /// Waits for an event.
    WaitEvent(Event),
    /// Signals external semaphores. A binary one ignores its value.
    SignalSemaphores(Vec<(Semaphore, u64)>),
    /// Waits for external semaphores. A binary one ignores its value.
    WaitSemaphores(Vec<(Semaphore, u64)>),
    /// Allocates the [graph buffer](Buffer::for_graph) that this is a view of.
    Alloc(View<u8>),
    /// Frees the graph buffer, or the output of another graph, that this is all of.
    Free(View<u8>),
    /// Waits on and writes words of memory, in order.
    MemoryOps(Vec<MemoryOp>),
    /// Runs captured work that could not be read back as ordinary nodes.
    Foreign(ir::Foreign),
}

impl NodeParams {
    /// The kind of node that it describes.
    pub fn kind(&self) -> OpKind {
        match self {
            Self::Empty => OpKind::Empty,
            Self::Kernel(_) => OpKind::Kernel,
            Self::Copy { .. } => OpKind::Copy,
            Self::Fill { .. } => OpKind::Fill,
            Self::Host(_) => OpKind::Host,
            Self::Child(_) | Self::MovedChild(_) => OpKind::Child,
            Self::Conditional { .. } => OpKind::Conditional,
            Self::RecordEvent(_) => OpKind::RecordEvent,
            Self::WaitEvent(_) => OpKind::WaitEvent,
            Self::SignalSemaphores(_) => OpKind::SignalSemaphores,
            Self::WaitSemaphores(_) => OpKind::WaitSemaphores,
            Self::Alloc(_) => OpKind::Alloc,
            Self::Free(_) => OpKind::Free,
            Self::MemoryOps(_) => OpKind::MemoryOps,
            Self::Foreign(_) => OpKind::Foreign,
        }
    }

    /// A checked node, still without bodies: a child becomes an empty node, and a conditional has
    /// none. `device` is asked only for a conditional.
    pub(crate) fn into_node(
        self,
        site: Site,
        device: impl FnOnce() -> Result<Device>,
    ) -> Result<Arc<ir::Node>> {
        let name = NodeName {
            id: None,
            kind: self.kind(),
            kernel: None,
            label: None,
            site,
        };
        self.lay_out(site, device).map_err(|error| match error {
            Error::Rule(problem) => problem.at(name).into(),
            other => other,
        })
    }

    /// The node that takes the place of `old`, with its label, state and bodies. A child's new
    /// contents are for the caller to bring.
    pub(crate) fn replacing(self, old: &ir::Node, id: ir::NodeId, site: Site) -> Result<ir::Node> {
        let same_form = match (&self, &old.op) {
            (Self::Conditional { kind, bodies, .. }, Op::Conditional(old)) => {
                (*kind, *bodies) == (old.kind, old.bodies.len())
            }
            _ => self.kind() == old.op.kind(),
        };
        if !same_form {
            let (name, kind) = (old.name(Some(id)), self.kind());
            return Err(Error::WrongNode(format!(
                "{name} cannot become this {kind} node; add one in its place"
            )));
        }
        let device = || {
            Ok(Device::of(
                old.op.device().expect("a conditional has a device"),
            ))
        };
        let new = self.into_node(site, device).map_err(|error| match error {
            Error::Invalid(invalid) => invalid.problem.at(old.name(Some(id))).into(),
            other => other,
        })?;
        let mut new = Arc::unwrap_or_clone(new);
        match (&mut new.op, &old.op) {
            (Op::Conditional(new), Op::Conditional(old)) => new.bodies.clone_from(&old.bodies),
            (op, Op::Child(body)) => *op = Op::Child(*body),
            _ => {}
        }
        Ok(ir::Node {
            enabled: old.enabled,
            label: old.label.clone(),
            site: old.site,
            ..new
        })
    }

    fn lay_out(self, site: Site, device: impl FnOnce() -> Result<Device>) -> Result<Arc<ir::Node>> {
        let mut binder = Binder::default();
        let values = |list: Vec<(Semaphore, u64)>| {
            (list
                .into_iter()
                .map(|(Semaphore(semaphore), value)| ir::SemaphoreValue { semaphore, value }))
            .collect()
        };
        let op = match self {
            Self::Empty | Self::Child(_) | Self::MovedChild(_) => Op::Empty,
            Self::Kernel(call) => return Ok(call.into_node(site)?),
            Self::Copy { to, from, strided } => Op::Copy(ir::Copy {
                to: binder.view(&to.any),
                from: binder.view(&from.any),
                strided: strided.map(Box::new),
            }),
            Self::Fill { to, element, rows } => {
                for (at, link) in element.links {
                    let Link::Parameter(parameter) = link else {
                        return Err(Error::Argument(
                            "a fill's element must be plain data or a parameter".into(),
                        ));
                    };
                    binder.bindings.push(Binding::Bytes { at, parameter });
                }
                Op::Fill(ir::Fill {
                    to: binder.view(&to.any),
                    element: element.bytes,
                    rows,
                })
            }
            Self::Host(call) => Op::Host(call.into_host(&mut binder)),
            Self::Conditional { kind, test, bodies } => {
                verify::body_count(kind, bodies)?;
                let test = match test {
                    Test::Condition(Condition(condition)) => ir::Test::Condition(condition),
                    Test::NewCondition => {
                        ir::Test::Condition(ir::Condition::new(ir::ConditionInfo {
                            default: Some(1),
                        }))
                    }
                    Test::Value(view) => ir::Test::Value(binder.view(&view.any)),
                };
                Op::Conditional(ir::Conditional {
                    kind,
                    test,
                    device: device()?.id(),
                    bodies: Vec::new(),
                })
            }
            Self::RecordEvent(Event(event)) => Op::RecordEvent(event),
            Self::WaitEvent(Event(event)) => Op::WaitEvent(event),
            Self::SignalSemaphores(list) => Op::SignalSemaphores(values(list)),
            Self::WaitSemaphores(list) => Op::WaitSemaphores(values(list)),
            Self::Alloc(view) => Op::Alloc(view.any.ir.buffer),
            Self::Free(view) => Op::Free(freeable(view)?),
            Self::MemoryOps(steps) => Op::MemoryOps(
                steps
                    .into_iter()
                    .map(|step| step.into_ir(&mut binder))
                    .collect(),
            ),
            Self::Foreign(foreign) => Op::Foreign(foreign),
        };
        check(&op)?;
        Ok(Arc::new(ir::Node {
            bindings: binder.bindings,
            ..ir::Node::at(op, site)
        }))
    }

    /// Describes a written node. `body` gives the view of one of its bodies.
    pub(crate) fn of(node: &ir::Node, body: impl FnOnce(ir::BodyId) -> Graph) -> Self {
        let mut unbinder = Unbinder::new(&node.bindings);
        let mut view = |view| View::from_any(unbinder.view(view));
        let values = |list: &[ir::SemaphoreValue]| {
            (list
                .iter()
                .map(|one| (Semaphore(one.semaphore.clone()), one.value)))
            .collect()
        };
        match &node.op {
            Op::Empty => Self::Empty,
            Op::Kernel(_) => Self::Kernel(KernelCall::of(node)),
            Op::Copy(ir::Copy { to, from, strided }) => Self::Copy {
                to: view(to),
                from: view(from),
                strided: strided.as_deref().cloned(),
            },
            Op::Fill(ir::Fill { to, element, rows }) => {
                let mut element = Arg::from_bytes(element);
                element
                    .links
                    .extend(node.bindings.iter().filter_map(|binding| match binding {
                        Binding::Bytes { at, parameter } => {
                            Some((*at, Link::Parameter(parameter.clone())))
                        }
                        _ => None,
                    }));
                Self::Fill {
                    to: view(to),
                    element,
                    rows: *rows,
                }
            }
            Op::Host(host) => Self::Host(HostCall::from_host(host, &mut unbinder)),
            Op::Child(inner) => Self::Child(body(*inner)),
            Op::Conditional(ir::Conditional {
                kind,
                test,
                device: _,
                bodies,
            }) => {
                let test = match test {
                    ir::Test::Condition(condition) => Test::Condition(Condition(condition.clone())),
                    ir::Test::Value(value) => Test::Value(view(value)),
                };
                Self::Conditional {
                    kind: *kind,
                    test,
                    bodies: bodies.len(),
                }
            }
            Op::RecordEvent(event) => Self::RecordEvent(Event(event.clone())),
            Op::WaitEvent(event) => Self::WaitEvent(Event(event.clone())),
            Op::SignalSemaphores(list) => Self::SignalSemaphores(values(list)),
            Op::WaitSemaphores(list) => Self::WaitSemaphores(values(list)),
            Op::Alloc(buffer) => Self::Alloc(View::whole(buffer)),
            Op::Free(buffer) => Self::Free(View::whole(buffer)),
            Op::MemoryOps(steps) => Self::MemoryOps(
                steps
                    .iter()
                    .map(|step| MemoryOp::of(step, &mut view))
                    .collect(),
            ),
            Op::Foreign(foreign) => Self::Foreign(foreign.clone()),
        }
    }
}

fn freeable(view: View<u8>) -> Result<ir::Buffer, Problem> {
    let ir::View { buffer, bytes, .. } = view.any.ir;
    let has_lifetime = buffer.is_graph_buffer() || ordering::usage(&buffer).is_output();
    if !has_lifetime || bytes != buffer.bytes || view.any.source.is_some() {
        let needed = "a whole graph buffer or output for a node to free it";
        return Err(Problem::WrongMemory {
            buffer: buffer.to_string(),
            needed,
        });
    }
    Ok(buffer)
}

impl MemoryOp {
    fn into_ir(self, binder: &mut Binder) -> ir::MemoryOp {
        match self {
            Self::Wait {
                word,
                comparison,
                value,
            } => ir::MemoryOp::Wait {
                word: binder.view(&word.any),
                comparison,
                value,
            },
            Self::Write { word, value } => ir::MemoryOp::Write {
                word: binder.view(&word.any),
                value,
            },
            Self::Flush => ir::MemoryOp::Flush,
            Self::Barrier => ir::MemoryOp::Barrier,
        }
    }

    fn of<'a>(step: &'a ir::MemoryOp, view: &mut impl FnMut(&'a ir::View) -> View<u8>) -> Self {
        match *step {
            ir::MemoryOp::Wait {
                ref word,
                comparison,
                value,
            } => Self::Wait {
                word: view(word),
                comparison,
                value,
            },
            ir::MemoryOp::Write { ref word, value } => Self::Write {
                word: view(word),
                value,
            },
            ir::MemoryOp::Flush => Self::Flush,
            ir::MemoryOp::Barrier => Self::Barrier,
        }
    }
}
