//! Who is using each buffer, so that conflicting work is ordered and host borrows are safe.
//!
//! Each buffer lists its latest writer and the readers since. New work reads that list to learn what
//! it must follow, and enters itself. An executable enters once, with a ticket that moves with its
//! launches; it comes back only to the buffers where something else has turned up meanwhile. So a
//! steady replay costs the same with one buffer as with thousands.
//!
//! Work that follows raw pointers is ordered through a stand-in; see [`pointers`].

mod borrow;
mod pointers;
mod ticket;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use cuweft_backend::{Memory, Queue};
use cuweft_ir::{self as ir, Access, Op};
use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::stream::{Mark, outside_foreign_calls};

use borrow::Borrows;
pub(crate) use borrow::{Borrow, Span, briefly};
use pointers::StandIn;
pub(crate) use pointers::{expose, forget_finished_pointer_users};
pub(crate) use ticket::Footing;
use ticket::Ticket;

/// Makes entering several buffers one step. Nothing blocks while holding it.
static LEDGER: Mutex<()> = Mutex::new(());
static BORROW_ENDED: Condvar = Condvar::new();

/// The work that a submission must follow, at most one mark for each stream.
pub(crate) type After = SmallVec<[Mark; 2]>;

/// What is known of one buffer's users.
pub(crate) struct Usage {
    id: u64,
    users: Mutex<Users>,
    /// The `Buffer` values that stand for a graph buffer.
    handles: AtomicUsize,
    /// Set once its address is known outside cuweft.
    stand_in: OnceLock<&'static StandIn>,
    ended: AtomicBool,
    /// An output's memory, until nothing refers to the output.
    output: Option<Mutex<Option<Box<dyn Memory>>>>,
}

struct Users {
    entries: Vec<Entry>,
    borrows: Borrows,
}

struct Entry {
    user: User,
    access: Access,
    /// Whether the executable has been told to enter again.
    told: bool,
}

#[derive(Clone)]
enum User {
    Once(Mark),
    Exec(Arc<Ticket>),
}

pub(crate) fn usage(buffer: &ir::Buffer) -> &Arc<Usage> {
    let usage = buffer
        .usage
        .get_or_init(|| Box::new(Arc::new(Usage::new(buffer.id(), None))));
    usage
        .downcast_ref()
        .expect("only this module fills the slot")
}

impl Usage {
    const fn new(id: u64, output: Option<Mutex<Option<Box<dyn Memory>>>>) -> Self {
        Self {
            id,
            users: Mutex::new(Users {
                entries: Vec::new(),
                borrows: Borrows::NONE,
            }),
            handles: AtomicUsize::new(0),
            stand_in: OnceLock::new(),
            ended: AtomicBool::new(false),
            output,
        }
    }

    /// A record of no buffer, for work that must take turns.
    pub(crate) fn of_turns() -> Self {
        Self::new(u64::MAX, None)
    }

    /// Makes `buffer` an output that owns `memory` and that the work at `mark` writes.
    pub(crate) fn of_output(
        buffer: &ir::Buffer,
        memory: Box<dyn Memory>,
        mark: &Mark,
    ) -> Arc<Self> {
        let usage = Arc::new(Self::new(buffer.id(), Some(Mutex::new(Some(memory)))));
        usage.enter(&User::Once(mark.clone()), Access::Write, &mut After::new());
        buffer.usage.get_or_init(|| Box::new(Arc::clone(&usage)));
        usage
    }

    pub(crate) fn is_output(&self) -> bool {
        self.output.is_some()
    }

    /// Whether it is an output that has been neither freed nor dropped.
    pub(crate) fn is_live_output(&self) -> bool {
        let has_memory = self
            .output
            .as_ref()
            .is_some_and(|memory| memory.lock().is_some());
        has_memory && !self.ended.load(Ordering::Relaxed)
    }

    /// Frees an output at once. The lock is held meanwhile, so a relaunch never sees it half freed.
    pub(crate) fn drop_output(&self) {
        if let Some(memory) = &self.output {
            *memory.lock() = None;
        }
    }

    /// Frees an output after the work now on `queue`.
    ///
    /// # Safety
    /// The submission in progress on `queue` has claimed it with [`Claim::ending`].
    pub(crate) unsafe fn free_output(&self, queue: &dyn Queue) -> Result<()> {
        let memory = self.output.as_ref().map(Mutex::lock);
        if let Some(Some(memory)) = memory.as_deref() {
            // SAFETY: the claim ordered every user before this point, and refuses later ones.
            unsafe { memory.free_after(queue) }?;
        }
        Ok(())
    }

    pub(crate) fn add_handle(&self) {
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn remove_handle(&self) {
        self.handles.fetch_sub(1, Ordering::Relaxed);
    }

    pub(crate) fn has_handle(&self) -> bool {
        self.handles.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn check_not_ended(&self, buffer: &ir::Buffer) -> Result<()> {
        if self.ended.load(Ordering::Relaxed) {
            let why = "is an output that a free or a relaunch has ended";
            return Err(Error::Lifetime {
                buffer: buffer.to_string(),
                why,
            });
        }
        Ok(())
    }

    /// Waits for all work that uses it, so that what that work held is released.
    pub(crate) fn wait_for_users(&self) -> Result<()> {
        let marks: After = self
            .users
            .lock()
            .entries
            .iter()
            .filter_map(|entry| entry.user.mark())
            .collect();
        marks.iter().try_for_each(Mark::settle)
    }

    /// Collects the users that conflict with `access`, and has executables among them come back.
    fn meet(&self, users: &mut Users, newcomer: Option<&User>, access: Access, after: &mut After) {
        for entry in &mut users.entries {
            if entry.access.max(access) == Access::Write && newcomer != Some(&entry.user) {
                entry.tell(self.id);
                entry
                    .user
                    .mark()
                    .into_iter()
                    .for_each(|mark| mark.join(after));
            }
        }
    }

    fn enter(&self, user: &User, mut access: Access, after: &mut After) {
        let mut users = self.users.lock();
        let own = users.entries.iter().find(|entry| entry.user == *user);
        access = own.map_or(access, |own| access.max(own.access));
        self.meet(&mut users, Some(user), access, after);
        users.entries.retain(|entry| {
            access == Access::Read && entry.user != *user && !entry.is_covered_by(user)
        });
        users.entries.push(Entry {
            user: user.clone(),
            access,
            told: false,
        });
    }
}

impl Entry {
    fn tell(&mut self, buffer: u64) {
        if let (User::Exec(ticket), false) = (&self.user, self.told) {
            ticket.disturb(buffer);
        }
        self.told = true;
    }

    /// Whether it says nothing that matters once `reader` has entered.
    fn is_covered_by(&self, reader: &User) -> bool {
        if self.access == Access::Write {
            return false;
        }
        match (&self.user, reader) {
            (User::Once(old), User::Once(new)) if old.shares_stream_with(new) => true,
            (User::Exec(ticket), _) if !ticket.is_closed() => false,
            (user, _) => user.mark().is_none_or(|mark| mark.is_finished()),
        }
    }
}

impl User {
    fn mark(&self) -> Option<Mark> {
        match self {
            User::Once(mark) => Some(mark.clone()),
            User::Exec(ticket) => ticket.last(),
        }
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (User::Once(left), User::Once(right)) => left == right,
            (User::Exec(left), User::Exec(right)) => Arc::ptr_eq(left, right),
            _ => false,
        }
    }
}

/// One buffer that a submission uses.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    usage: &'a Usage,
    /// What errors call it; `None` if it is no buffer.
    buffer: Option<&'a ir::Buffer>,
    access: Access,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Stays,
    /// The submission frees it.
    Ends,
    /// The submission frees it, unless something else already has.
    EndsIfLive,
}

pub(crate) type Claims<'a> = SmallVec<[Claim<'a>; 8]>;

impl<'a> Claim<'a> {
    fn using(buffer: &'a ir::Buffer, access: Access) -> Self {
        Self {
            usage: usage(buffer),
            buffer: Some(buffer),
            access,
            fate: Fate::Stays,
        }
    }

    /// The claim of work that frees an output.
    pub(crate) fn ending(output: &'a ir::Buffer) -> Self {
        Self {
            fate: Fate::Ends,
            ..Self::using(output, Access::Write)
        }
    }

    /// The claim of a relaunch on the output of the launch before it.
    pub(crate) fn replacing(output: &'a Usage, graph_buffer: &'a ir::Buffer) -> Self {
        Self {
            usage: output,
            buffer: Some(graph_buffer),
            access: Access::Write,
            fate: Fate::EndsIfLive,
        }
    }

    /// The claim of work that must follow all earlier work with this claim.
    pub(crate) fn turn(turns: &'a Usage) -> Self {
        Self::of_no_buffer(turns, Access::Write)
    }

    fn of_no_buffer(usage: &'a Usage, access: Access) -> Self {
        Self {
            usage,
            buffer: None,
            access,
            fate: Fate::Stays,
        }
    }

    fn with_stand_in(self) -> impl Iterator<Item = Claim<'a>> {
        let stand_in = self.usage.stand_in.get();
        std::iter::once(self).chain(stand_in.map(|stand_in| stand_in.claim_of_user()))
    }
}

/// Whether the buffer has memory that other work could reach.
fn is_ordered(buffer: &ir::Buffer) -> bool {
    buffer.bytes > 0 && buffer.placed().is_some()
}

/// Visits the buffers with fixed addresses that an op uses. Returns whether it may also follow raw
/// pointers.
pub(crate) fn for_each_use<'a>(op: &'a Op, mut visit: impl FnMut(&'a ir::Buffer, Access)) -> bool {
    let mut visit_view = |view: &'a ir::View, access| {
        if is_ordered(&view.buffer) {
            visit(&view.buffer, access);
        }
    };
    match op {
        Op::Kernel(launch) => cuweft_opt::accesses(launch, visit_view),
        Op::Alloc(buffer) | Op::Free(buffer) => {
            if is_ordered(buffer) {
                visit(buffer, Access::Write);
            }
            false
        }
        // A wait is for a write that comes later, which must not be queued behind it.
        Op::MemoryOps(_) => {
            op.for_each_view(|word, access| {
                if access == Access::Write {
                    visit_view(word, access);
                }
            });
            false
        }
        _ => {
            op.for_each_view(&mut visit_view);
            matches!(op, Op::Foreign(_))
        }
    }
}

/// Enters an eager op that is being submitted at `mark`.
pub(crate) fn enter_op(op: &Op, mark: &Mark) -> Result<After> {
    let mut claims = Claims::new();
    let follows_pointers = match op {
        Op::Free(output) => {
            claims.push(Claim::ending(output));
            false
        }
        _ => for_each_use(op, |buffer, access| {
            claims.push(Claim::using(buffer, access))
        }),
    };
    let (_ledger, claims) = admit(|| {
        let pointers = follows_pointers.then(|| StandIn::at(mark).claim_of_follower());
        claims.iter().copied().chain(pointers).collect()
    })?;
    Ok(enter(&claims, &User::Once(mark.clone())))
}

/// Takes the ledger at a moment when nothing stands in the way of the claims. It waits out the
/// host's reads and writes, and refuses if the host holds a borrow.
fn admit<'a>(
    mut claims: impl FnMut() -> Claims<'a>,
) -> Result<(MutexGuard<'static, ()>, Claims<'a>)> {
    let mut ledger = LEDGER.lock();
    loop {
        let claims = claims();
        let mut busy = false;
        for claim in claims.iter().flat_map(|claim| claim.with_stand_in()) {
            if claim.usage.id == StandIn::ID {
                outside_foreign_calls()?;
            }
            if let (Some(buffer), Fate::Stays | Fate::Ends) = (claim.buffer, claim.fate) {
                claim.usage.check_not_ended(buffer)?;
            }
            busy |= claim
                .usage
                .users
                .lock()
                .borrows
                .must_wait(claim.access, claim.buffer)?;
        }
        if !busy {
            return Ok((ledger, claims));
        }
        BORROW_ENDED.wait(&mut ledger);
    }
}

/// Enters admitted claims, with the ledger held.
fn enter(claims: &[Claim<'_>], user: &User) -> After {
    let mut after = After::new();
    for claim in claims.iter().flat_map(|claim| claim.with_stand_in()) {
        claim.usage.enter(user, claim.access, &mut after);
        if claim.fate != Fate::Stays {
            claim.usage.ended.store(true, Ordering::Relaxed);
        }
    }
    after
}
