//! The CUDA driver back end of cuweft.
//!
//! The driver and NVRTC are loaded at run time, so a program builds and starts without either.
//! [`driver`] is the raw table; [`Device`] implements [`cuweft_backend`] over it, on the primary
//! context, and trusts its caller as that crate describes.
//!
//! The back end is a guest in a process that may use CUDA in other ways. It leaves each thread's
//! context as it found it, never uses the default stream, and makes its own calls in the relaxed
//! capture mode, so that they break nobody's capture.

#[macro_use]
mod function_table;

mod capture;
mod context;
pub mod cublas;
mod describe;
mod device;
pub mod driver;
mod error;
mod graph;
mod memory;
mod module;
pub mod nvrtc;
mod queue;
mod semaphore;
#[cfg(test)]
mod stand_in;
mod version;

pub use capture::{
    Allocation, CapturedCopy, CapturedFill, CapturedGraph, CopyEnds, Functions, HELD_TEMPORARIES,
    Listing, Outcome, Work, spans,
};
pub use device::{Device, device, device_count};
pub use graph::{Executable, LoweredGraph};
pub use memory::{Addressing, ArrayShape, Channel, Filter, Sampling, TexelFormat, Texture};
pub use module::Function;
pub use queue::{Event, Queue};
pub use semaphore::{Semaphore, SemaphoreKind};
pub use version::Version;
