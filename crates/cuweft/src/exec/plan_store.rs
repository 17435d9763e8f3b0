//! Where plans are kept from one process to the next.

use std::env;
use std::path::PathBuf;

use cuweft_ir::verify::{Invalid, Verified};
use cuweft_opt::{Level, Plan};

use super::ExecOptions;
use crate::Device;
use crate::device::ForPlanning;

/// Where the optimizer keeps its plans, so that a later process with the same graph starts sooner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PlanStore {
    /// As the environment variable `CUWEFT_PLANS` says, which is a folder or `off`. Without it, a
    /// GPU's plans are kept in `cuweft` in the user's cache folder, and the CPU's nowhere.
    #[default]
    Usual,
    /// Nowhere: every graph is planned afresh.
    Off,
    /// In this folder, which is made if need be. Whoever can write to it chooses what the device runs.
    In(PathBuf),
}

impl PlanStore {
    fn folder(&self, device: &Device) -> Option<PathBuf> {
        match self {
            Self::Off => None,
            Self::In(folder) => Some(folder.clone()),
            Self::Usual => match env::var_os("CUWEFT_PLANS").filter(|value| !value.is_empty()) {
                Some(value) if value.eq_ignore_ascii_case("off") => None,
                Some(folder) => Some(folder.into()),
                None => Some(user_cache().filter(|_| device.is_gpu())?.join("cuweft")),
            },
        }
    }
}

fn user_cache() -> Option<PathBuf> {
    let variable = if cfg!(windows) {
        "LOCALAPPDATA"
    } else {
        "XDG_CACHE_HOME"
    };
    let absolute = |path: PathBuf| path.is_absolute().then_some(path);
    let chosen = env::var_os(variable).and_then(|path| absolute(path.into()));
    chosen.or_else(|| absolute(env::home_dir()?.join(".cache")))
}

/// Refuses a graph with a race, and plans any other. A plan that replaces a stale one rests on that
/// one's history, so it is never stored.
pub(super) fn plan(
    expanded: &Verified,
    options: &ExecOptions,
    device: &Device,
    previous: Option<&Plan>,
) -> Result<Plan, Invalid> {
    let (optimizer, devices) = (&options.optimizer, &ForPlanning::on(device));
    if previous.is_none()
        && optimizer.level != Level::None
        && let Some(folder) = options.plan_store.folder(device)
    {
        return Plan::stored_in(&folder, expanded, optimizer, devices);
    }
    cuweft_opt::check_races(expanded)?;
    Plan::new(expanded, optimizer, devices, previous)
}
