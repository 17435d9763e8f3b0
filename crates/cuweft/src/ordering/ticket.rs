//! An executable's standing entry among the users of its buffers.

use std::sync::Arc;

use cuweft_ir::{self as ir, Access, Op};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{
    After, Claim, Claims, LEDGER, StandIn, Usage, User, admit, enter, for_each_use, is_ordered,
    usage,
};
use crate::error::Result;
use crate::stream::Mark;

/// Stands for an executable's latest launch.
#[derive(Default)]
pub(super) struct Ticket(Mutex<State>);

#[derive(Default)]
struct State {
    last: Option<Mark>,
    /// The buffers to enter at the next launch, by id.
    disturbed: Vec<u64>,
    closed: bool,
}

impl Ticket {
    pub(super) fn last(&self) -> Option<Mark> {
        self.0.lock().last.clone()
    }

    pub(super) fn disturb(&self, buffer: u64) {
        self.0.lock().disturbed.push(buffer);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.0.lock().closed
    }
}

/// How many of an executable's views read and write one buffer.
struct Uses {
    buffer: ir::Buffer,
    counts: [usize; 2],
}

impl Uses {
    fn access(&self) -> Option<Access> {
        [Access::Write, Access::Read]
            .into_iter()
            .find(|&access| self.counts[access as usize] > 0)
    }
}

/// The buffers that an executable uses, kept up to date op by op.
#[derive(Default)]
pub(crate) struct Footing {
    ticket: Arc<Ticket>,
    uses: FxHashMap<u64, Uses>,
    following_pointers: usize,
}

impl Footing {
    /// The executable's latest launch, unless that is known to be over.
    pub(crate) fn unfinished(&self) -> Option<Mark> {
        self.ticket
            .0
            .lock()
            .last
            .as_ref()
            .filter(|last| !last.is_finished())
            .cloned()
    }

    pub(crate) fn add(&mut self, op: &Op) {
        self.count(op);
        self.compact_disturbed();
    }

    fn count(&mut self, op: &Op) {
        let follows_pointers =
            for_each_use(op, |buffer, access| self.count_uses(buffer, access, 1));
        self.count_followers(follows_pointers.into());
    }

    fn count_pack(&mut self, pack: &ir::Pack) {
        let followers = cuweft_opt::pack_accesses(pack, |view, access, times| {
            if is_ordered(&view.buffer) {
                self.count_uses(&view.buffer, access, times);
            }
        });
        self.count_followers(followers);
    }

    fn count_uses(&mut self, buffer: &ir::Buffer, access: Access, times: usize) {
        let uses = (self.uses.entry(buffer.id())).or_insert_with(|| Uses {
            buffer: buffer.clone(),
            counts: [0; 2],
        });
        if uses.access() < Some(access) {
            self.ticket.disturb(buffer.id());
        }
        uses.counts[access as usize] += times;
    }

    /// Counts ops that follow raw pointers.
    fn count_followers(&mut self, ops: usize) {
        if ops > 0 && self.following_pointers == 0 {
            self.ticket.disturb(StandIn::ID);
        }
        self.following_pointers += ops;
    }

    /// Takes back an op that was added.
    pub(crate) fn remove(&mut self, op: &Op) {
        let follows_pointers = for_each_use(op, |buffer, access| {
            // A graph buffer that was pinned since is not counted; the next launch starts over.
            let Some(uses) = self.uses.get_mut(&buffer.id()) else {
                return;
            };
            let before = uses.access();
            uses.counts[access as usize] = uses.counts[access as usize].saturating_sub(1);
            if uses.access() != before {
                leave(&self.ticket, usage(buffer));
            }
            if uses.access().is_none() {
                self.uses.remove(&buffer.id());
            }
        });
        self.following_pointers -= usize::from(follows_pointers);
    }

    /// Starts over with the ops of a graph.
    pub(crate) fn reset(&mut self, graph: &ir::Graph) {
        for (_, uses) in self.uses.drain() {
            leave(&self.ticket, usage(&uses.buffer));
        }
        self.following_pointers = 0;
        graph
            .lone_nodes()
            .for_each(|(_, node)| self.count(&node.op));
        graph.packs().for_each(|pack| self.count_pack(pack));
        self.compact_disturbed();
    }

    /// Keeps the list bounded under many updates without a launch.
    fn compact_disturbed(&self) {
        let disturbed = &mut self.ticket.0.lock().disturbed;
        if disturbed.len() > 4 * self.uses.len() + 16 {
            disturbed.retain(|id| *id == StandIn::ID || self.uses.contains_key(id));
            disturbed.sort_unstable();
            disturbed.dedup();
        }
    }

    /// Enters a launch that is being submitted at `mark`, with claims of its own beside the ops'.
    pub(crate) fn enter_launch<'a>(&'a self, mark: &Mark, also: &[Claim<'a>]) -> Result<After> {
        let (_ledger, claims) = admit(|| {
            let state = self.ticket.0.lock();
            let disturbed = state
                .disturbed
                .iter()
                .filter_map(|&id| self.claim(id, mark));
            disturbed
                .chain(also.iter().copied())
                .collect::<Claims<'_>>()
        })?;
        let mut after = enter(&claims, &User::Exec(Arc::clone(&self.ticket)));
        let mut state = self.ticket.0.lock();
        state.disturbed.clear();
        if let Some(previous) = state.last.replace(mark.clone()) {
            previous.join(&mut after);
        }
        Ok(after)
    }

    /// Whether an op uses the buffer that this is the record of.
    pub(crate) fn uses(&self, usage: &Usage) -> bool {
        self.uses.contains_key(&usage.id)
    }

    /// Enters an upload, which uses no buffer but must finish before the executable is destroyed.
    pub(crate) fn enter_upload(&self, mark: &Mark) -> After {
        let _ledger = LEDGER.lock();
        self.ticket
            .0
            .lock()
            .last
            .replace(mark.clone())
            .into_iter()
            .collect()
    }

    fn claim(&self, id: u64, mark: &Mark) -> Option<Claim<'_>> {
        if id != StandIn::ID {
            let uses = self.uses.get(&id)?;
            return Some(Claim::using(&uses.buffer, uses.access()?));
        }
        Some(match self.following_pointers {
            0 => StandIn::at(mark).claim_of_user(),
            _ => StandIn::at(mark).claim_of_follower(),
        })
    }
}

/// Makes the executable's entry stand for its launches so far, and no later one.
fn leave(ticket: &Arc<Ticket>, usage: &Usage) {
    let _ledger = LEDGER.lock();
    let user = User::Exec(Arc::clone(ticket));
    let mut users = usage.users.lock();
    if let Some(entry) = users.entries.iter_mut().find(|entry| entry.user == user) {
        entry.tell(usage.id);
        entry.user = User::Once(ticket.last().expect("an entry is made by a launch"));
    }
}

impl Drop for Footing {
    fn drop(&mut self) {
        self.ticket.0.lock().closed = true;
    }
}
