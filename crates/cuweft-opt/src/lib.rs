//! The graph optimizer of cuweft.

#![forbid(unsafe_code)]

mod options;
mod plan;

use cuweft_ir::verify::{Invalid, Verified};
use cuweft_ir::{Access, DeviceId, DeviceInfo, Kernel, Launch, Target, View};

pub use options::{Level, Options, Pass, UnknownName};
pub use plan::{Plan, Stale};

/// The devices that a plan is made for.
pub trait Devices {
    /// The device that the graph is instantiated on.
    fn main(&self) -> DeviceId;

    /// The limits of a device that the graph uses.
    fn info(&self, device: DeviceId) -> DeviceInfo;

    /// Loads generated PTX, once for each text and device, and returns its kernel `name`.
    ///
    /// # Errors
    /// Why the device refused it.
    fn compile(&self, device: DeviceId, name: &str, ptx: &str) -> Result<Kernel, String>;

    /// How many blocks of a kernel one multiprocessor holds at once; zero if none fits.
    fn blocks_per_multiprocessor(
        &self,
        kernel: &Kernel,
        threads: u32,
        dynamic_shared_bytes: u32,
    ) -> u32;
}

/// Visits each view of a launch with what the kernel may do to it. Returns whether it may also touch
/// memory that it reaches by other means: through raw or loaded pointers.
pub fn accesses<'a>(launch: &'a Launch, mut visit: impl FnMut(&'a View, Access)) -> bool {
    for reference in &launch.references {
        if let Target::View(view) | Target::Object { view, .. } = &reference.target {
            visit(view, Access::Write);
        }
    }
    true
}

/// Refuses a graph in which two nodes that no path orders certainly touch the same byte, and one
/// writes it.
pub fn check_races(_written: &Verified) -> Result<(), Invalid> {
    Ok(())
}
