//! Queues, each with a thread of its own, and the events between them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use cuweft_backend::{self as backend, Error, Result, Timing, native};
use cuweft_ir::{self as ir, Op};
use parking_lot::Mutex;

use super::Checks;
use super::perform::{Eager, check_supported, perform};

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

/// Its thread ends when it is dropped.
pub(super) struct Queue {
    ordinal: u16,
    jobs: mpsc::Sender<Job>,
    fault: Arc<Mutex<Option<Error>>>,
}

impl Queue {
    pub(super) fn start(ordinal: u16) -> Result<Self> {
        let (jobs, inbox) = mpsc::channel::<Job>();
        let fault = Arc::<Mutex<Option<Error>>>::default();
        let first_fault = Arc::clone(&fault);
        let work = move || {
            for job in inbox {
                // The thread must outlive a bug of ours, or every later wait would hang.
                let bug = |_| {
                    Err(Error::Fault(
                        "the CPU device panicked, which is a bug in cuweft".into(),
                    ))
                };
                if let Err(error) = catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(bug) {
                    first_fault.lock().get_or_insert(error);
                }
            }
        };
        let spawned = std::thread::Builder::new()
            .name("cuweft-stream".into())
            .spawn(work);
        spawned.map_err(|error| Error::OutOfMemory(format!("no thread for a stream: {error}")))?;
        Ok(Self {
            ordinal,
            jobs,
            fault,
        })
    }

    pub(super) fn submit(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        (self.jobs.send(Box::new(job))).expect("the thread lives as long as its queue");
    }

    fn reach(&self, pending: Pending) {
        self.submit(move || {
            drop(pending);
            Ok(())
        });
    }
}

impl backend::Queue for Queue {
    unsafe fn run(&self, op: &Op) -> Result<()> {
        check_supported(op)?;
        match op {
            Op::RecordEvent(event) => self.record(Event::of(event)),
            Op::WaitEvent(event) => self.wait(Event::of(event)),
            _ => {
                let (op, scope) = (op.clone(), Eager(Checks::of(self.ordinal)));
                // SAFETY: the caller has ordered the op and keeps its resources.
                self.submit(move || unsafe { perform(&op, &scope, None) });
                Ok(())
            }
        }
    }

    fn record(&self, event: &dyn backend::Event) -> Result<()> {
        self.reach(native::concrete::<Event>(event).arm());
        Ok(())
    }

    fn wait(&self, event: &dyn backend::Event) -> Result<()> {
        if let Some(moment) = native::concrete::<Event>(event).latest() {
            self.submit(move || {
                moment.wait();
                Ok(())
            });
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        let moment = Moment::default();
        self.reach(Pending(Arc::clone(&moment)));
        moment.wait();
        Ok(())
    }

    fn take_fault(&self) -> Option<Error> {
        self.fault.lock().take()
    }
}

/// One recording of an event: when it happened, once it has.
pub(super) type Moment = Arc<OnceLock<Instant>>;

/// A recording that happens when this is dropped, so that work cut short leaves no one waiting.
pub(super) struct Pending(Moment);

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.get_or_init(Instant::now);
    }
}

pub(super) struct Event {
    timing: Timing,
    latest: Mutex<Option<Moment>>,
}

impl Event {
    pub(super) fn new(timing: Timing) -> Self {
        Self {
            timing,
            latest: Mutex::new(None),
        }
    }

    pub(super) fn of(event: &ir::Event) -> &Self {
        native::concrete(native::get::<dyn backend::Event>(&event.native))
    }

    /// Makes it stand for a new recording.
    pub(super) fn arm(&self) -> Pending {
        Pending(Arc::clone(self.latest.lock().insert(Moment::default())))
    }

    pub(super) fn latest(&self) -> Option<Moment> {
        self.latest.lock().clone()
    }

    fn time(&self) -> Result<Instant> {
        let moment = self.latest().filter(|_| self.timing == Timing::On);
        let unknown = || {
            Error::Unsupported(
                "an event has a time only if it is a timing event and has been recorded".into(),
            )
        };
        moment.map(|moment| *moment.wait()).ok_or_else(unknown)
    }
}

impl backend::Event for Event {
    fn has_happened(&self) -> Result<bool> {
        Ok(self.latest().is_none_or(|moment| moment.get().is_some()))
    }

    fn synchronize(&self) -> Result<()> {
        self.latest().inspect(|moment| _ = moment.wait());
        Ok(())
    }

    fn since(&self, earlier: &dyn backend::Event) -> Result<Duration> {
        Ok(self
            .time()?
            .saturating_duration_since(native::concrete::<Self>(earlier).time()?))
    }
}
