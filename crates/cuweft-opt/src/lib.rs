//! The graph optimizer of cuweft.
//!
//! A [`Plan`] is made in three steps. The *survey* gives each node a role: a unit, whose every
//! access is known, or a wall, which runs as written and which nothing crosses. The *passes* arrange
//! the units between walls into lanes, stages and resident kernels, as far as footprints prove that
//! right and the cost model expects it to be faster. *Lowering* generates and loads their code.
//!
//! A proof may rest on a node's shape, integers and views. [`Plan::refresh`] checks those against a
//! change, and the next plan rests on nothing that has changed before.
//!
//! [`Plan::stored_in`] keeps a plan in a file, so that a later process need not make it again.

#![forbid(unsafe_code)]

mod analyze;
mod cost;
mod lower;
mod options;
mod parallel;
mod passes;
mod plan;
mod races;
mod schedule;
mod survey;

use std::sync::Arc;

use cuweft_ir::{Access, DeviceId, DeviceInfo, Kernel, Launch, Pack, Target, View};

pub use analyze::{Analysis, analyze};
pub use options::{Level, Options, Pass, PlanFor, UnknownName};
pub use plan::{ArgumentPlace, Plan, Stale};
pub use races::check_races;
use survey::kernels::{Call, Summaries};

/// The devices that a plan is made for.
pub trait Devices: Sync {
    /// The device that the graph is instantiated on.
    fn main(&self) -> DeviceId;

    /// The limits of a device that the graph uses.
    fn info(&self, device: DeviceId) -> DeviceInfo;

    /// Loads the text of a recipe, once for each text and device, and returns its kernel `name`.
    ///
    /// # Errors
    /// Why the device refused it.
    fn compile(&self, device: DeviceId, name: &str, ptx: &Arc<str>) -> Result<Kernel, String>;

    /// How many blocks of a kernel one multiprocessor holds at once; zero if none fits.
    fn blocks_per_multiprocessor(
        &self,
        kernel: &Kernel,
        threads: u32,
        dynamic_shared_bytes: u32,
    ) -> u32;
}

/// Visits each view of a launch with what the kernel may do to it. Returns whether it may also touch
/// memory that it reaches by other means: through raw or loaded pointers, or its module's variables.
pub fn accesses<'a>(launch: &'a Launch, mut visit: impl FnMut(&'a View, Access)) -> bool {
    if let Some(promised) = &launch.attributes.footprint {
        for reference in &launch.references {
            if let Target::View(view) | Target::Object { view, .. } = &reference.target {
                visit(view, Access::Read);
            }
        }
        (promised.iter()).for_each(|(view, access)| visit(view, *access));
        return false;
    }
    let summary = survey::kernels::summary(launch);
    let mut pointer = 0;
    for reference in &launch.references {
        match &reference.target {
            Target::View(view) if view.bytes == 0 => {
                visit(view, Access::Read);
                continue;
            }
            Target::View(view) if !summary.writes.contains(pointer) => visit(view, Access::Read),
            Target::View(view) | Target::Object { view, .. } => visit(view, Access::Write),
            Target::Condition(_) => {}
        }
        pointer += 1;
    }
    summary.touches_elsewhere || summary.touches_variables
}

/// As [`accesses`], for all the launches in a pack. It visits a view with the number of times that it
/// is used so, and returns how many launches may touch other memory.
pub fn pack_accesses<'a>(pack: &'a Pack, mut visit: impl FnMut(&'a View, Access, usize)) -> usize {
    let kernels: Vec<_> = pack.kernels().iter().map(Summaries::of).collect();
    let (mut uses, mut reaching) = (vec![[0; 2]; pack.views().len()], 0);
    for launch in pack.launches() {
        let offsets = launch.pointers().map(|(at, _)| at);
        let summary = kernels[launch.kernel_place()].with_pointers_at(offsets);
        for (pointer, (_, view)) in launch.pointers().enumerate() {
            uses[view][usize::from(summary.writes.contains(pointer))] += 1;
        }
        reaching += usize::from(summary.touches_elsewhere || summary.touches_variables);
    }
    for (view, uses) in pack.views().iter().zip(uses) {
        for (access, times) in [Access::Read, Access::Write].into_iter().zip(uses) {
            if times > 0 {
                visit(view, access, times);
            }
        }
    }
    reaching
}

/// The offsets of the argument words whose addresses this launch may keep, or act on other than as
/// addresses. `None` if it may touch memory that is behind none of its views, or cannot be read.
pub fn leaks(launch: &Launch) -> Option<Vec<u32>> {
    let call = Call::of(launch).ok()?;
    let footprint = call.footprint(&Default::default());
    let pointers = call.pointers().map(|(_, reference)| reference.at);
    let leaked = (pointers.enumerate()).filter(|(index, _)| footprint.leaks.contains(*index));
    (!footprint.touches_elsewhere).then(|| leaked.map(|(_, at)| at).collect())
}
