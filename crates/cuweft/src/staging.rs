//! Moving requests and replies through pinned memory, with many launches in flight.
//!
//! The copies go on the stream, around the launches, and each has pinned memory to itself. So a
//! graph keeps its addresses, and one `Staging` serves every graph on the stream.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::{Buffer, Launch, LaunchFuture, Ops, Stream, View};

/// Smaller slots would save nothing, since memory is pinned by the page.
const LEAST_SLOT_BYTES: usize = 4096;

type Slot = Buffer<u8>;

/// Sends inputs to the device and fetches outputs, in stream order and without waiting for either.
///
/// ```
/// # use cuweft::{Device, Graph, Ops, Staging};
/// # let device = Device::best()?;
/// # let stream = device.stream()?;
/// let (input, output) = (device.buffer::<u32>(1)?, device.buffer::<u32>(1)?);
/// let graph = Graph::new();
/// graph.copy(&output, &input)?;
/// let mut exec = graph.instantiate(&device)?;
///
/// let mut staging = Staging::new(&stream, 8)?;
/// let mut replies = Vec::new();
/// for request in 0..100 {
///     staging.send(&input, &[request])?;
///     exec.launch(&stream)?;
///     replies.push(staging.receive(&output)?);
/// }
/// for (request, reply) in (0..).zip(replies) {
///     assert_eq!(reply.wait()?, [request]);
/// }
/// # Ok::<(), cuweft::Error>(())
/// ```
pub struct Staging {
    stream: Stream,
    depth: usize,
    /// The slots of the latest sends, oldest first.
    sent: VecDeque<Slot>,
    spare: Arc<Spare>,
}

/// The slots that no reply holds, the one that has been idle longest first.
struct Spare {
    slots: Mutex<VecDeque<Slot>>,
    most: usize,
}

impl Staging {
    /// Staging on `stream`. Up to `depth` sends can be ahead of the device; one more waits for the
    /// oldest. As many slots are kept for replies, of which any number can be pending.
    pub fn new(stream: &Stream, depth: usize) -> Result<Self> {
        if depth == 0 {
            return Err(Error::Argument(
                "the depth of staging must be at least 1".into(),
            ));
        }
        Ok(Self {
            stream: stream.clone(),
            depth,
            sent: VecDeque::new(),
            spare: Arc::new(Spare {
                slots: Mutex::default(),
                most: depth,
            }),
        })
    }

    /// Overwrites a view from a slice of the same length, after the work submitted so far. The
    /// elements are copied now.
    ///
    /// # Errors
    /// If it has to wait, a failure of the stream's earlier work comes back here, and nothing is sent.
    #[track_caller]
    pub fn send<T: Pod>(&mut self, to: &View<T>, elements: &[T]) -> Result<()> {
        match to.check_length(elements.len()) {
            Err(error) if elements.len() < to.len() => Err(Error::Argument(format!(
                "{error}; `send_padded` takes a shorter slice"
            ))),
            _ => self.send_padded(to, elements, T::zeroed()),
        }
    }

    /// As [`send`](Self::send), from a slice that may be shorter. The rest of the view gets
    /// `padding`, so nothing of an earlier request is left in a bucket.
    #[track_caller]
    pub fn send_padded<T: Pod>(&mut self, to: &View<T>, elements: &[T], padding: T) -> Result<()> {
        if elements.len() > to.len() {
            return to.check_length(elements.len());
        }
        self.stream.timeline("used for staging")?;
        let oldest = (self.sent.len() == self.depth).then(|| self.sent.pop_front());
        let (slot, staged) = self.slot_for(to, oldest.flatten())?;
        self.sent.push_back(slot);
        let mut lent = staged.borrow_host_mut()?;
        let (head, tail) = lent.split_at_mut(elements.len());
        head.copy_from_slice(elements);
        tail.fill(padding);
        drop(lent);
        self.stream.copy(to, &staged).map(drop)
    }

    /// Fetches what a view holds after the work submitted so far. Later work may overwrite the view:
    /// the reply has its own copy.
    #[track_caller]
    pub fn receive<T: Pod>(&mut self, from: &View<T>) -> Result<Reply<T>> {
        let timeline = self.stream.timeline("used for staging")?;
        let spare = self.spare.slots.lock().pop_front();
        let (slot, staged) = self.slot_for(from, spare)?;
        self.stream.copy(&staged, from)?;
        Ok(Reply {
            copy: Launch::new(timeline.latest()),
            landing: Landing {
                staged,
                slot: Some(slot),
                home: Arc::clone(&self.spare),
            },
        })
    }

    /// A slot that holds a view's elements, `used` if that is large enough, and their place in it.
    #[track_caller]
    fn slot_for<T: Pod>(&self, view: &View<T>, used: Option<Slot>) -> Result<(Slot, View<T>)> {
        let bytes = view.size_in_bytes();
        let slot = match used.filter(|slot| slot.len() >= bytes) {
            Some(slot) => slot,
            None => (self.stream.device())
                .pinned_buffer(bytes.next_power_of_two().max(LEAST_SLOT_BYTES))?
                .named("a staging slot"),
        };
        let staged = slot.slice(..bytes)?.cast()?;
        Ok((slot, staged))
    }
}

impl fmt::Debug for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Staging({} deep on {:?})", self.depth, self.stream)
    }
}

/// An output on its way to the host, to wait for, poll or await. Dropping it neither waits nor
/// cancels.
#[derive(Debug)]
#[must_use = "the elements are lost unless the reply is waited for"]
pub struct Reply<T> {
    copy: Launch,
    landing: Landing<T>,
}

/// Where a reply's elements arrive. The slot goes back when this is dropped.
struct Landing<T> {
    staged: View<T>,
    slot: Option<Slot>,
    home: Arc<Spare>,
}

impl<T> Drop for Landing<T> {
    fn drop(&mut self) {
        let mut slots = self.home.slots.lock();
        if slots.len() < self.home.most {
            slots.extend(self.slot.take());
        }
    }
}

impl<T> fmt::Debug for Landing<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.staged.fmt(f)
    }
}

impl<T: Pod> Reply<T> {
    /// Waits for the elements. A failure of the stream's work comes back here, as from a [`Launch`].
    pub fn wait(self) -> Result<Vec<T>> {
        self.copy.wait()?;
        self.landing.staged.read()
    }

    /// Whether the elements have arrived.
    pub fn is_done(&self) -> Result<bool> {
        self.copy.is_done()
    }
}

/// A [`Reply`] that is being awaited.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is awaited"]
pub struct ReplyFuture<T> {
    copy: LaunchFuture,
    landing: Landing<T>,
}

/// `reply.await` is [`wait`](Reply::wait) without blocking the thread, on any executor.
impl<T: Pod> IntoFuture for Reply<T> {
    type Output = Result<Vec<T>>;
    type IntoFuture = ReplyFuture<T>;

    fn into_future(self) -> ReplyFuture<T> {
        ReplyFuture {
            copy: self.copy.into_future(),
            landing: self.landing,
        }
    }
}

impl<T: Pod> Future for ReplyFuture<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.copy).poll(task))?;
        Poll::Ready(self.landing.staged.read())
    }
}
