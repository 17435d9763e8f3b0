//! The CPU back end of cuweft.

pub mod memory;
