//! Loading code while queued work waits for a semaphore or a word.
//!
//! The driver loads only once all work on the GPU is over. If some of it waits for the thread that
//! loads, neither ever goes on. So cuweft does that waiting itself, and gives up after a while.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cuweft_ir::{MemoryOp, Op};

use super::Mark;
use super::timeout::poll_for;
use crate::error::{Error, Result};
use crate::{Device, DeviceError};

const PATIENCE: Duration = Duration::from_secs(5);

/// Shared by the loads of one call, such as an instantiation, so that they wait in vain only once.
#[derive(Default)]
pub(crate) struct Patience {
    is_spent: AtomicBool,
}

/// Whether only something outside the device's queues may be able to end it.
pub(crate) fn waits_for_outside(op: &Op) -> bool {
    match op {
        Op::WaitSemaphores(_) => true,
        Op::MemoryOps(steps) => (steps.iter()).any(|step| matches!(step, MemoryOp::Wait { .. })),
        _ => false,
    }
}

impl Device {
    /// Waits until no work on a GPU holds such a wait, or refuses to load code.
    pub(crate) fn outlast_outside_waits(&self, patience: &Patience) -> Result<()> {
        if !self.is_gpu() {
            return Ok(());
        }
        let timelines = self.timelines();
        let mut waits = timelines.iter().filter_map(|it| it.latest_outside_wait());
        waits.try_for_each(|mark| mark.outlast(patience))
    }
}

impl Mark {
    fn outlast(&self, patience: &Patience) -> Result<()> {
        // Asking only the fence releases nothing, so no destructor of the user's runs here.
        let Some(fence) = self.fence()? else {
            return Ok(());
        };
        let timeout = match patience.is_spent.load(Ordering::Relaxed) {
            true => Duration::ZERO,
            false => PATIENCE,
        };
        match poll_for(timeout, || Ok(fence.has_happened()?)) {
            Err(Error::TimedOut(_)) => {
                patience.is_spent.store(true, Ordering::Relaxed);
                Err(DeviceError::Unsupported(format!(
                    "{} loads code only once all its work is over, and work that waits for a semaphore or a word has not ended in {PATIENCE:?}; load and instantiate before submitting that",
                    self.timeline.device.id()
                ))
                .into())
            }
            other => other,
        }
    }
}
