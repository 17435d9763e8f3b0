//! CUDA Graphs for Rust.
//!
//! Describe work once, as a [`Graph`], and launch it many times as an [`Exec`]. cuweft checks the
//! graph, rewrites its kernels so that it runs faster with the same bits out, and keeps alive all
//! that it uses. Without a GPU, the same program and the same PTX run on the CPU.
//!
//! ```
//! use cuweft::{Device, Graph, Ops, Shape};
//!
//! let device = Device::best()?;
//! let module = device.load_ptx(include_str!("../tests/kernels/basic.ptx"))?;
//! let saxpy = module.kernel("saxpy")?;
//! let (x, y) = (device.buffer_from(&[1.0f32; 1000])?, device.buffer::<f32>(1000)?);
//!
//! let graph = Graph::named("twice")?;
//! let a = graph.param("a", 2.0f32);
//! let path = graph.path(&device);
//! for _ in 0..2 {
//!     // SAFETY: saxpy touches the first 1,000 elements of x and y.
//!     unsafe { path.launch(&saxpy, Shape::linear(1000, 256), (&y, &a, &x, 1000u32)) }?;
//! }
//!
//! let mut exec = graph.instantiate(&device)?;
//! exec.set(&a, 3.0)?;
//! exec.launch(&device.stream()?)?.wait()?;
//! assert_eq!(y.read()?, [6.0; 1000]);
//! # Ok::<(), cuweft::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | get memory and code onto a device | [`Device`], [`Buffer`], [`View`], [`Module`] |
//! | describe work | [`Ops`], on a [`Stream`], [`Path`], [`Graph`] or [`Node`] |
//! | record stream code | [`Stream::capture`], [`Path::capture`] |
//! | read back and edit a graph | [`Node`], [`NodeParams`], [`Edge`] |
//! | change values between launches | [`Graph::param`], [`Exec::set`], [`Exec::update`] |
//! | serve many shapes, with many launches in flight | [`ExecCache`], [`Buckets`], [`Staging`] |
//! | mix in other CUDA code | [`Ops::foreign`], [`Graph::export`], [`driver`] |
//! | see what the optimizer did | [`Exec::explain`] |
//! | profile it, draw it, or find what goes wrong | [`diagnose`] |

mod buckets;
mod cache;
mod compile;
mod cursor;
mod device;
mod error;
mod event;
mod exec;
mod gpu;
mod graph;
mod lower;
#[cfg(doctest)]
mod manual;
mod memory;
mod module;
mod ops;
mod ordering;
mod param;
mod path;
mod registry;
mod staging;
mod stream;
mod swap;
mod work;

pub use cuweft_backend::{Error as DeviceError, GraphMemory};
pub use cuweft_cpu::{Checking, Checks};
pub use cuweft_cuda::{
    Addressing, ArrayShape, Channel, Filter, Sampling, SemaphoreKind, TexelFormat, driver,
};
pub use cuweft_ir::dot::Detail;
pub use cuweft_ir::update::Reason;
pub use cuweft_ir::verify::{Invalid, Problem};
pub use cuweft_ir::{
    Access, CachePreference, ClusterPolicy, Comparison, ConditionalKind, DeviceId, DeviceInfo,
    DeviceKind, EdgeKind, KernelFacts, MemoryKind, NodeId, NodeName, OpKind as NodeKind, Rows,
    Side, Strided,
};
pub use cuweft_opt::{Analysis, Level, Options as OptimizerOptions, Pass, PlanFor};
pub use cuweft_ptx::ParseError;

pub use buckets::Buckets;
pub use cache::{CacheOptions, CacheStatistics, Cached, ExecCache};
pub use device::Device;
pub use error::{Error, Result};
pub use event::Event;
pub use exec::diagnose;
pub use exec::{
    DeviceGraph, Edit, Exec, ExecOptions, ExecSnapshot, Export, NodeSnapshot, PlanStore, Refusal,
    Timed, Updated,
};
pub use gpu::*;
pub use graph::{Condition, Edge, Graph, GraphSnapshot, Node, Statistics};
pub use memory::{AllocOptions, Buffer, HostMut, HostRef, View};
pub use module::{Kernel, Module};
pub use ops::Ops;
pub use param::{Assignment, Count, Param, Settable, ViewParam};
pub use path::Path;
pub use registry::Registry;
pub use staging::{Reply, ReplyFuture, Staging};
pub use stream::capture::*;
pub use stream::{Launch, LaunchFuture, Stream};
pub use work::{
    Arg, Attributes, Dims, Element, HostCall, HostViews, IntoArgs, KernelArg, KernelCall, MemoryOp,
    NodeParams, Reads, Semaphore, Shape, Test, Writes,
};
