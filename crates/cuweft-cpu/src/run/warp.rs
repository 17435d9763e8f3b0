//! Shuffles, votes and the other exchanges among the lanes of a warp.
//!
//! Usually all the members of an exchange run it together. Otherwise each waits for the rest, which
//! may come from another instruction of the same kind.

use cuweft_ptx::code::{Vote, WarpOp};

use super::step::{Flow, Running};
use crate::lanes::{Row, Rows, bits};
use crate::program::Exchange;
use crate::shuffle::Sources;
use crate::threads::Active;

/// Lanes of one warp at an exchange.
#[derive(Clone, Copy)]
pub(super) struct Waiter {
    op: WarpOp,
    warp: usize,
    lanes: u32,
    /// The three arguments and then the members.
    inputs: [Rows; 4],
    dst: Rows,
    predicate: Option<Rows>,
}

impl Waiter {
    /// Carries out an exchange whose members are all here. A shuffle may come with its sources.
    #[inline(always)]
    fn complete(&self, file: &mut [Row], sources: Option<&Sources>) {
        let (warp, lanes) = (self.warp, self.lanes);
        if let (Some(sources), u32::MAX, None) = (sources, lanes, self.predicate)
            && let Ok([values, dst]) =
                file.get_disjoint_mut([self.inputs[0].of(warp), self.dst.of(warp)])
        {
            return sources.pick(values, dst);
        }
        let inputs = std::array::from_fn(|i| &file[self.inputs[i].of(warp)]);
        let (values, predicates) = compute(self.op, inputs, lanes);
        self.deliver(file, lanes, &values, &predicates);
    }

    #[inline(always)]
    fn deliver(&self, file: &mut [Row], lanes: u32, values: &Row, predicates: &Row) {
        file[self.dst.of(self.warp)].blend(values, lanes);
        if let Some(rows) = self.predicate {
            file[rows.of(self.warp)].blend(predicates, lanes);
        }
    }
}

impl Running<'_> {
    #[inline(always)]
    pub(super) fn exchange(&mut self, exchange: &Exchange, threads: &Active) -> Flow {
        let Exchange {
            op,
            dst,
            predicate,
            args: [a, b, c],
            members,
            ref sources,
        } = *exchange;
        let inputs = [self.read(a), self.read(b), self.read(c), self.read(members)];
        let dst = self.overwrite(dst, threads);
        let predicate = predicate.map(|slot| self.overwrite(slot, threads));
        let mut flow = Flow::Next;
        for (warp, lanes) in threads.warps() {
            let waiter = Waiter {
                op,
                warp,
                lanes,
                inputs,
                dst,
                predicate,
            };
            let members = &self.block.registers.file[inputs[3].of(warp)];
            let absent = self.block.live.lanes(warp) & !lanes;
            if absent == 0 || lanes & missing_someone(members, absent) == 0 {
                waiter.complete(&mut self.block.registers.file, sources.as_deref());
            } else {
                self.block.waiters.push(waiter);
                self.block
                    .blocked
                    .set(warp, self.block.blocked.lanes(warp) | lanes);
                self.settle_warp(warp);
                flow = Flow::Reschedule;
            }
        }
        self.synchronize(|clocks, block| clocks.sync_each_warp(block, threads.warp_set()));
        flow
    }

    /// Completes every exchange in `warp` whose members are all waiting.
    pub(super) fn settle_warp(&mut self, warp: usize) {
        let block = &mut *self.block;
        for index in 0..block.waiters.len() {
            let Waiter {
                op,
                warp: other,
                lanes,
                ..
            } = block.waiters[index];
            if other != warp || lanes == 0 {
                continue;
            }
            let is_peer = |waiter: &&mut Waiter| waiter.warp == warp && waiter.op == op;
            let (mut inputs, mut present) = ([Row::default(); 4], 0);
            for peer in block.waiters.iter_mut().filter(is_peer) {
                present |= peer.lanes;
                for (input, rows) in inputs.iter_mut().zip(peer.inputs) {
                    input.blend(&block.registers.file[rows.of(warp)], peer.lanes);
                }
            }
            let ready = complete_teams(&inputs[3], present, block.live.lanes(warp));
            let (values, predicates) = compute(op, inputs.each_ref(), ready);
            for peer in block.waiters.iter_mut().filter(is_peer) {
                peer.deliver(
                    &mut block.registers.file,
                    peer.lanes & ready,
                    &values,
                    &predicates,
                );
                peer.lanes &= !ready;
            }
            block.blocked.set(warp, block.blocked.lanes(warp) & !ready);
        }
        block.waiters.retain(|waiter| waiter.lanes != 0);
    }
}

/// The lanes that have a member among `absent`.
#[inline(always)]
fn missing_someone(members: &Row, absent: u32) -> u32 {
    members.lanes_where(|members| members as u32 & absent != 0)
}

/// The lanes whose live members are all present, and not themselves waiting for someone else.
fn complete_teams(members: &Row, mut present: u32, live: u32) -> u32 {
    loop {
        let incomplete = present & missing_someone(members, live & !present);
        if incomplete == 0 {
            return present;
        }
        present &= !incomplete;
    }
}

/// The summary of `all` predicates, of which `ayes` are true.
pub(super) fn tally(vote: Vote, ayes: u32, all: u32) -> u64 {
    match vote {
        Vote::All => (ayes == all).into(),
        Vote::Any => (ayes > 0).into(),
        Vote::Uniform => (ayes == 0 || ayes == all).into(),
        Vote::Count | Vote::Ballot => ayes.into(),
    }
}

/// Each lane's value and predicate.
#[inline(always)]
fn compute(op: WarpOp, [a, b, c, members]: [&Row; 4], present: u32) -> (Row, Row) {
    let WarpOp::Shuffle(kind) = op else {
        return among_members(op, a, members, present);
    };
    let (sources, mut values) = (Sources::of(kind, b, c), Row::default());
    sources.pick(a, &mut values);
    (values, sources.valid)
}

fn among_members(op: WarpOp, a: &Row, members: &Row, present: u32) -> (Row, Row) {
    let (mut values, mut predicates) = (Row::default(), Row::default());
    let mut rest = present;
    while let Some(first) = bits(rest).next() {
        let team = members[first] as u32 & present;
        let lanes = rest & members.lanes_where(|other| other as u32 == members[first] as u32);
        rest &= !lanes;
        let equals = |ty: cuweft_ptx::Type, lane: usize| {
            team & a.lanes_where(|other| ty.extend(other ^ a[lane]) == 0)
        };
        let ayes = team & a.true_lanes();
        let common = match op {
            WarpOp::Vote(Vote::Ballot) => ayes.into(),
            WarpOp::Vote(vote) => tally(vote, ayes.count_ones(), team.count_ones()),
            WarpOp::MatchAll(ty) if equals(ty, first) == team => team.into(),
            WarpOp::Reduce(operation) => bits(team)
                .map(|lane| a[lane])
                .reduce(|x, y| operation.evaluate(&[x, y]))
                .unwrap_or(0),
            WarpOp::Elect => team.trailing_zeros().into(),
            WarpOp::Sync | WarpOp::Shuffle(_) | WarpOp::MatchAny(_) | WarpOp::MatchAll(_) => 0,
        };
        for lane in bits(lanes) {
            values[lane] = if let WarpOp::MatchAny(ty) = op {
                equals(ty, lane).into()
            } else {
                common
            };
            predicates[lane] = if op == WarpOp::Elect {
                common == lane as u64
            } else {
                common != 0
            }
            .into();
        }
    }
    (values, predicates)
}
