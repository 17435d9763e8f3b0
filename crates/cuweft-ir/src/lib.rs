//! The graph representation behind cuweft.
//!
//! A [`Graph`] is plain data: nested bodies of [`Node`]s, each holding one [`Op`]. Two choices keep
//! everything above and below it small.
//!
//! - **An op holds its resources.** Buffers, kernels and events are shared [`Resource`]s, so
//!   whoever has an op has everything that running it needs, and nothing can dangle.
//! - **An op is always concrete.** A named parameter is a [`Binding`] beside the op that rewrites
//!   it. To the optimizer and the back ends, every kind of update is "this node has a new op".
//!
//! Every rule lives in [`verify`], above the back ends, so all of them refuse the same graph in the
//! same words.

#![forbid(unsafe_code)]

mod binding;
mod device;
pub mod dot;
mod embed;
mod graph;
mod launch;
mod node;
mod op;
mod order;
mod placement;
mod plain;
mod resource;
mod text;
mod transfer;
pub mod update;
pub mod verify;

pub use binding::{
    Binding, Bindings, Count, Parameter, ParameterInfo, Slice, Value, Values, ViewSource,
};
pub use device::{DeviceId, DeviceInfo, DeviceKind};
pub use embed::Identity;
pub use graph::{Body, BodyId, Edge, EdgeKind, Graph, NodeId, Pack, PackedLaunch};
pub use launch::{
    AccessWindow, Attributes, CachePreference, ClusterPolicy, Launch, Reference, Shape, Target,
};
pub use node::{Node, NodeName};
pub use op::{
    Access, Comparison, Conditional, ConditionalKind, Foreign, Host, MemoryOp, Op, OpKind,
    SemaphoreValue, Test,
};
pub use order::Order;
pub use placement::{Addresses, Arena};
pub use plain::PlainLaunch;
pub use resource::{
    ArgumentSlot, Buffer, BufferInfo, Callback, Condition, ConditionInfo, Event, Kernel,
    KernelFacts, KernelInfo, MemoryKind, Module, ModuleInfo, Native, Number, Object, ObjectInfo,
    Origin, Placed, Resource, Semaphore, Storage, View, WeakResource,
};
pub use text::Title;
pub use transfer::{Copy, Fill, Rows, Side, Strided};
