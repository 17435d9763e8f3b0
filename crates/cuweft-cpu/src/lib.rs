//! The CPU back end of cuweft.

pub mod memory;

mod device;
pub use device::device;
