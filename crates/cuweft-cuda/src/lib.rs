//! The CUDA driver back end of cuweft.
//!
//! The driver and NVRTC are loaded at run time, so a program builds and starts without either.

#[macro_use]
mod function_table;

pub mod driver;
pub mod nvrtc;
mod version;

pub use version::Version;
