//! Waits that give up. The driver has none, so they ask again and again.

use std::thread;
use std::time::{Duration, Instant};

use super::{Launch, Mark, Stream};
use crate::Event;
use crate::error::{Error, Result};

/// Work this young is asked about without pause, since a sleep would take as long as it does.
const BRIEF: Duration = Duration::from_micros(200);
/// Older work is slept on for this fraction of its age, up to `LONGEST_SLEEP`.
const AGE_PER_SLEEP: u32 = 16;
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// How long to sleep before asking again about work of this age.
pub(super) fn pause(age: Duration) -> Option<Duration> {
    (age >= BRIEF).then(|| LONGEST_SLEEP.min(age / AGE_PER_SLEEP))
}

pub(super) fn poll_for(timeout: Duration, is_over: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    loop {
        // Read first, so that the last question is asked after the time is up.
        let age = start.elapsed();
        match pause(age) {
            _ if is_over()? => return Ok(()),
            _ if age >= timeout => return Err(Error::TimedOut(timeout)),
            Some(pause) => thread::sleep(pause.min(timeout - age)),
            None => thread::yield_now(),
        }
    }
}

impl Mark {
    fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        poll_for(timeout, || self.poll())?;
        self.wait()
    }
}

impl Launch {
    /// As [`wait`](Self::wait), but gives up with [`Error::TimedOut`]. The launch then goes on, and
    /// can be waited for again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.0.wait_timeout(timeout)
    }
}

impl Stream {
    /// As [`synchronize`](Self::synchronize), but gives up with [`Error::TimedOut`].
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.timeline("waited for")?.latest().wait_timeout(timeout)
    }
}

impl Event {
    /// As [`synchronize`](Self::synchronize), but gives up with [`Error::TimedOut`]. If the event is
    /// recorded again meanwhile, this waits for the new recording.
    #[track_caller]
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        super::capture::check_event(self)?;
        poll_for(timeout, || self.has_happened())
    }
}
