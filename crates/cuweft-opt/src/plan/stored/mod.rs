//! Keeps plans in files, so that a later process with the same graph need not plan it again.
//!
//! A plan is a function of the optimizer, the options, the device and the graph, in which it matters
//! only which buffers are the same, not where they are. The *key* hashes all of those, and numbers
//! the buffers. An *entry* is a plan in terms of those numbers. The *folder* gives an entry back only
//! whole and for its own key. Whatever goes wrong with any of them, the graph is planned afresh.

mod decode;
mod encode;
mod entry;
mod folder;
mod key;

use std::path::Path;

use cuweft_ir::verify::{Invalid, Verified};

use super::history::History;
use super::{Plan, reason_to_leave};
use crate::{Devices, Options, check_races};
use key::Subject;

/// A smaller graph is often planned in less time than a file is written.
const MIN_NODES: usize = 32;

impl Plan {
    /// As [`check_races`] and then [`new`](Self::new), but reads the plan from `folder` if an equal
    /// graph has been through both, and otherwise tries to leave it there.
    pub fn stored_in(
        folder: &Path,
        written: &Verified,
        options: &Options,
        devices: &dyn Devices,
    ) -> Result<Self, Invalid> {
        let make =
            || check_races(written).and_then(|()| Self::new(written, options, devices, None));
        if written.len() < MIN_NODES || reason_to_leave(written, options).is_some() {
            return make();
        }
        let mut history = History::default();
        history.read_bindings(written);
        let subject = Subject::new(written, options, devices, &history);
        let file = folder::file_of(folder, subject.key);
        let read = tracing::debug_span!("read plan", file = %file.display()).in_scope(|| {
            let plan = decode::decode(&folder::read(&file, subject.key)?, &subject)?;
            tracing::debug!("found a stored plan");
            Some(plan)
        });
        if let Some(plan) = read {
            let file = Some(file);
            return Ok(Self { file, ..plan });
        }
        let plan = make()?;
        let _span = tracing::debug_span!("store plan", file = %file.display()).entered();
        // Another thread may have pinned a graph buffer meanwhile.
        let is_same_graph = Subject::new(written, options, devices, &history).key == subject.key;
        if is_same_graph
            && !plan.history.has_refusals()
            && let Some(bytes) = encode::encode(&plan, &subject)
            && let Err(error) = folder::write(folder, subject.key, &bytes)
        {
            tracing::debug!(%error, "the plan was not stored");
        }
        Ok(plan)
    }
}
