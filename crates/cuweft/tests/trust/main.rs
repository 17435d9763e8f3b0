//! The library under faults and load: a failing driver, many threads, long runs and huge graphs.
//!
//! The ignored tests named `full` repeat others at their full size, which wants `--release`.

mod contention;
mod driver_faults;
mod driver_rules;
mod endurance;
#[expect(dead_code, reason = "it serves the conformance tests too")]
#[path = "../conformance/fixture.rs"]
mod fixture;
mod heap;
#[path = "../../examples/serve/memory.rs"]
mod memory;
mod pretend_driver;
#[path = "../conformance/process.rs"]
mod process;
mod size;
mod stuck_or_lost;
mod tracing_spans;
mod watched_driver;

use cuweft::Result;

/// Runs the calling test again in a process of its own, for state that is global.
fn in_own_process(test: impl FnOnce() -> Result<()>) -> Result<()> {
    process::in_own_process_with(&[], test)
}
