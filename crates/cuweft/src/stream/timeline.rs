//! A stream's numbered submissions: how far they have got, and what they keep alive until then.
//!
//! Events cost time on the host and the device, so none is recorded for a plain launch and wait.
//! A fence is recorded only when work is queued behind work that someone may want to wait for.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use cuweft_backend::host::{Deferred, Postponing, drop_postponed};
use cuweft_backend::{self as backend, Queue, Timing};
use parking_lot::{Condvar, Mutex};

use super::waits_for_outside;
use crate::Device;
use crate::error::{Error, Result};
use crate::exec::diagnose::Watch;
use crate::ordering::After;
use crate::work::Failure;

/// Work is fenced at least this often, so that what it holds is released without any wait.
const MOST_UNFENCED: u64 = 64;

thread_local! {
    /// The address of the timeline whose submission this thread is running; zero if there is none.
    /// Only foreign calls give control to the user meanwhile.
    static RUNNING: Cell<usize> = const { Cell::new(0) };
}

/// Refuses what would wait for the foreign calls that this thread is in the middle of.
pub(crate) fn outside_foreign_calls() -> Result<()> {
    if RUNNING.get() == 0 {
        return Ok(());
    }
    let why = "foreign calls have not returned yet, so cuweft cannot use their stream, or memory whose address has been taken, from inside them";
    Err(Error::Argument(why.into()))
}

pub(super) type Fence = Arc<Deferred<dyn backend::Event>>;

/// What is being submitted, as far as fences care.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    /// An op that is over when the device gets to it.
    Plain,
    /// An op that may wait for something outside the stream.
    Blocking,
    /// A wait for a semaphore or a word. Loading code asks about it apart from later work.
    OutsideWait,
    /// A launch of the executable with this id.
    Launch(u64),
}

/// Something that must outlive a submission.
pub(crate) enum Hold {
    Node(Arc<cuweft_ir::Node>),
    Any(#[expect(dead_code, reason = "held for its resources")] Box<dyn Any + Send>),
    /// As `Any`, without allocating.
    Shared(#[expect(dead_code, reason = "held for its resources")] Arc<dyn Any + Send + Sync>),
    /// Where an executable's host nodes leave their panics.
    Failure(Arc<Failure>),
    /// What is known of a launch when it is stopped or faults.
    Launch(Arc<Watch>),
}

pub(crate) struct Timeline {
    pub(crate) device: Device,
    pub(crate) failure: Arc<Failure>,
    queue: Deferred<dyn Queue>,
    /// Held throughout a submission; it holds the latest one.
    submitting: Mutex<Work>,
    /// Never held across a call to the back end.
    state: Mutex<State>,
    submitted: Condvar,
    finished: AtomicU64,
    /// How many `Launch` handles could wait for one particular submission.
    pub(crate) watchers: AtomicUsize,
}

#[derive(Default)]
struct State {
    submitted: u64,
    /// By rising number; each covers at least the submissions up to its number.
    fences: VecDeque<(u64, Fence)>,
    spare_fences: Vec<Fence>,
    /// By rising number.
    held: VecDeque<(u64, Hold)>,
}

impl Timeline {
    pub(crate) fn new(device: &Device, queue: Box<dyn Queue>) -> Arc<Self> {
        let timeline = Arc::new(Self {
            device: device.clone(),
            failure: Arc::default(),
            queue: Deferred::new(queue),
            submitting: Mutex::new(Work::Plain),
            state: Mutex::default(),
            submitted: Condvar::new(),
            finished: AtomicU64::new(0),
            watchers: AtomicUsize::new(0),
        });
        device.adopt(&timeline);
        timeline
    }

    pub(crate) fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    /// Submits work. `enter` claims its memory and says what it must follow; if that is refused,
    /// nothing has happened. `run` then gives the work to the back end.
    pub(crate) fn submit(
        self: &Arc<Self>,
        work: Work,
        enter: impl FnOnce(&Mark) -> Result<After>,
        run: impl FnOnce(&dyn Queue, &Mark) -> Result<()>,
    ) -> Result<Mark> {
        self.device.usable()?;
        let address = Arc::as_ptr(self).addr();
        if RUNNING.get() == address {
            outside_foreign_calls()?;
        }
        // A destructor may use a stream, so none runs while the locks are held.
        let postponing = Postponing::start();
        let mut previous = self.submitting.lock();
        let (submitted, fenced) = {
            let state = self.state.lock();
            (
                state.submitted,
                state.fences.back().map_or(0, |(number, _)| *number),
            )
        };
        let mark = Mark {
            timeline: Arc::clone(self),
            number: submitted + 1,
        };
        let after = enter(&mark)?;

        let unfenced = submitted - fenced.max(self.finished.load(Ordering::Acquire));
        let needs_fence =
            unfenced >= MOST_UNFENCED || unfenced > 0 && self.separates(*previous, work);
        let fenced = needs_fence.then(|| self.fence(submitted)).transpose();
        let followed = fenced.and_then(|_| self.follow(&after));
        if followed.is_err() {
            // The mark already stands for that work, so whoever waits for it must find that over.
            let elsewhere = after
                .iter()
                .filter(|other| !other.shares_stream_with(&mark));
            elsewhere.for_each(|other| _ = other.settle());
        }
        let outer = RUNNING.replace(address);
        let outcome = followed.and_then(|()| run(&*self.queue, &mark));
        RUNNING.set(outer);
        self.state.lock().submitted = mark.number;
        self.submitted.notify_all();
        *previous = work;
        drop(previous);
        drop(postponing);

        outcome?;
        if needs_fence {
            // A device that cannot answer will say why at the next wait.
            let _ = self.poll_fences(2);
        }
        Ok(mark)
    }

    fn separates(&self, previous: Work, next: Work) -> bool {
        match (previous, next) {
            (Work::Plain | Work::Blocking, Work::Plain) => false,
            (Work::Launch(old), Work::Launch(new)) if old == new => {
                self.watchers.load(Ordering::Relaxed) > 0
            }
            _ => true,
        }
    }

    fn follow(self: &Arc<Self>, after: &After) -> Result<()> {
        let elsewhere = after
            .iter()
            .filter(|mark| !Arc::ptr_eq(&mark.timeline, self));
        for mark in elsewhere.filter(|mark| !mark.is_finished()) {
            let (_, fence) = mark.timeline.fence(mark.number)?;
            self.queue.wait(&**fence)?;
        }
        Ok(())
    }

    /// Waits until a submission in progress has reached the back end. Returns the number of the
    /// latest one, or the first fence that covers `number`.
    fn covering(&self, number: u64) -> (u64, Option<Fence>) {
        let mut state = self.state.lock();
        while state.submitted < number {
            self.submitted.wait(&mut state);
        }
        let first = state
            .fences
            .partition_point(|(covered, _)| *covered < number);
        match state.fences.get(first) {
            Some((covered, fence)) => (*covered, Some(Arc::clone(fence))),
            None => (state.submitted, None),
        }
    }

    /// A fence that covers `number`, recorded now if there is none.
    fn fence(&self, number: u64) -> Result<(u64, Fence)> {
        let covered = match self.covering(number) {
            (covered, Some(fence)) => return Ok((covered, fence)),
            (latest, None) => latest,
        };
        let spare = self.state.lock().spare_fences.pop();
        let fence = match spare {
            Some(fence) => fence,
            None => Arc::new(Deferred::new(self.device.backend()?.event(Timing::Off)?)),
        };
        self.queue.record(&**fence)?;
        let fences = &mut self.state.lock().fences;
        let place = fences.partition_point(|(other, _)| *other < covered);
        fences.insert(place, (covered, Arc::clone(&fence)));
        Ok((covered, fence))
    }

    /// Finishes what the oldest fences say is over, until only `leave` fences are left.
    fn poll_fences(&self, leave: usize) -> Result<()> {
        loop {
            let oldest = {
                let fences = &self.state.lock().fences;
                fences.front().filter(|_| fences.len() > leave).cloned()
            };
            match oldest {
                Some((number, fence)) if fence.has_happened()? => {
                    drop(fence);
                    self.finish(number);
                }
                _ => return Ok(()),
            }
        }
    }

    /// Releases what finished work still holds, without waiting.
    pub(crate) fn release_finished(&self) -> Result<()> {
        let latest = self.state.lock().submitted;
        if latest > self.finished.load(Ordering::Acquire) {
            self.fence(latest)?;
        }
        self.poll_fences(0)
    }

    /// Records that the submissions up to `number` are over, and drops what they held.
    fn finish(&self, number: u64) {
        let mut state = self.state.lock();
        // Failures first, so that a thread that sees the work finished also sees how it ended.
        for (_, hold) in state
            .held
            .iter()
            .take_while(|(held_for, _)| *held_for <= number)
        {
            self.collect_failure(hold);
        }
        self.finished.fetch_max(number, Ordering::Release);
        while let Some((_, fence)) = state.fences.pop_front_if(|(covered, _)| *covered <= number) {
            if Arc::strong_count(&fence) == 1 {
                state.spare_fences.push(fence);
            }
        }
        // A user's destructor may call back into this stream, so no lock is held around a drop.
        while let Some(hold) = state.held.pop_front_if(|(held_for, _)| *held_for <= number) {
            parking_lot::MutexGuard::unlocked(&mut state, || drop(hold));
        }
        drop(state);
        drop_postponed();
    }

    fn collect_failure(&self, hold: &Hold) {
        let error = match hold {
            Hold::Failure(failure) => failure.take(),
            Hold::Launch(watch) => watch.take_stop(),
            Hold::Node(_) | Hold::Any(_) | Hold::Shared(_) => None,
        };
        error.into_iter().for_each(|error| self.failure.keep(error));
    }

    /// The launches that are not known to be over.
    pub(super) fn launches_in_flight(&self) -> Vec<Arc<Watch>> {
        let launch = |(_, hold): &(u64, Hold)| match hold {
            Hold::Launch(watch) => Some(Arc::clone(watch)),
            _ => None,
        };
        self.state.lock().held.iter().filter_map(launch).collect()
    }

    /// The latest submission that waits for a semaphore or a word, and is not known to be over.
    pub(super) fn latest_outside_wait(self: &Arc<Self>) -> Option<Mark> {
        let waits = |(_, hold): &&(u64, Hold)| match hold {
            Hold::Node(node) => waits_for_outside(&node.op),
            Hold::Launch(watch) => watch.waits_for_outside,
            Hold::Any(_) | Hold::Shared(_) | Hold::Failure(_) => false,
        };
        let number = self.state.lock().held.iter().rfind(waits)?.0;
        let timeline = Arc::clone(self);
        Some(Mark { timeline, number })
    }

    fn settle(&self, number: u64) -> Result<()> {
        self.device.usable()?;
        if self.finished.load(Ordering::Acquire) >= number {
            return Ok(());
        }
        let (covered, fence) = self.covering(number);
        // After an error, the work may still be running.
        fence.map_or_else(|| self.queue.synchronize(), |fence| fence.synchronize())?;
        self.finish(covered);
        Ok(())
    }

    /// Takes the first failure that no wait has reported yet.
    fn report(&self) -> Result<()> {
        let failure = self
            .failure
            .take()
            .or_else(|| self.queue.take_fault().map(Error::from));
        failure.map_or(Ok(()), Err)
    }

    /// The latest submission.
    pub(crate) fn latest(self: &Arc<Self>) -> Mark {
        Mark {
            timeline: Arc::clone(self),
            number: self.state.lock().submitted,
        }
    }

    pub(crate) fn wait_for_all(self: &Arc<Self>) -> Result<()> {
        self.latest().wait()
    }
}

/// One submission to one stream.
#[derive(Clone)]
pub(crate) struct Mark {
    pub(crate) timeline: Arc<Timeline>,
    number: u64,
}

impl PartialEq for Mark {
    fn eq(&self, other: &Self) -> bool {
        self.shares_stream_with(other) && self.number == other.number
    }
}

impl Mark {
    pub(crate) fn shares_stream_with(&self, other: &Mark) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// Whether it is known to be over, without asking the device.
    pub(crate) fn is_finished(&self) -> bool {
        self.timeline.finished.load(Ordering::Acquire) >= self.number
    }

    /// Orders it among the submissions to all streams, by stream first.
    pub(super) fn key(&self) -> (usize, u64) {
        (Arc::as_ptr(&self.timeline).addr(), self.number)
    }

    /// An event that happens when it is over, unless that is known already.
    pub(super) fn fence(&self) -> Result<Option<Fence>> {
        self.timeline.device.usable()?;
        let fence = (!self.is_finished()).then(|| self.timeline.fence(self.number));
        Ok(fence.transpose()?.map(|(_, fence)| fence))
    }

    /// Whether it is over.
    pub(crate) fn poll(&self) -> Result<bool> {
        self.timeline.device.usable()?;
        if !self.is_finished() {
            self.timeline.fence(self.number)?;
            self.timeline.poll_fences(0)?;
        }
        Ok(self.is_finished())
    }

    /// Waits until it is over, and leaves its failure for a wait of the user's.
    pub(crate) fn settle(&self) -> Result<()> {
        self.timeline.settle(self.number)
    }

    /// Waits until it is over, and reports the stream's first failure.
    pub(crate) fn wait(&self) -> Result<()> {
        self.settle()?;
        self.timeline.report()
    }

    /// Adds it to a list of marks, of which the latest on each stream is enough.
    pub(crate) fn join(self, marks: &mut After) {
        match marks
            .iter_mut()
            .find(|other| other.shares_stream_with(&self))
        {
            Some(other) => other.number = other.number.max(self.number),
            None => marks.push(self),
        }
    }

    /// Keeps something until this submission is over.
    pub(crate) fn hold(&self, hold: Hold) {
        let mut state = self.timeline.state.lock();
        if self.is_finished() {
            drop(state);
            return self.timeline.collect_failure(&hold);
        }
        let place = state
            .held
            .partition_point(|(held_for, _)| *held_for <= self.number);
        state.held.insert(place, (self.number, hold));
    }
}
