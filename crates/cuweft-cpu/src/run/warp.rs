//! Shuffles, votes and the other exchanges among the lanes of a warp.
//!
//! Usually all the members of an exchange run it together. Otherwise each waits for the rest, which
//! may come from another instruction of the same kind.

use cuweft_ptx::code::{Shuffle, Vote, WarpOp};

use super::step::{Flow, Running};
use crate::lanes::{LANES, Row, Rows, bits};
use crate::program::Exchange;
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
        } = *exchange;
        let inputs = [self.read(a), self.read(b), self.read(c), self.read(members)];
        let dst = self.overwrite(dst, threads);
        let predicate = predicate.map(|slot| self.overwrite(slot, threads));
        let mut flow = Flow::Next;
        // Nearly every shuffle moves values the same way in all warps.
        let row = |input: usize| &self.block.registers.file[inputs[input].of(0)];
        let common = match op {
            WarpOp::Shuffle(kind) if inputs[1].is_shared() && inputs[2].is_shared() => {
                Some(Sources::of(kind, row(1), row(2)))
            }
            _ => None,
        };
        for (warp, lanes) in threads.warps() {
            let waiter = Waiter {
                op,
                warp,
                lanes,
                inputs,
                dst,
                predicate,
            };
            let inputs: [&Row; 4] =
                std::array::from_fn(|i| &self.block.registers.file[inputs[i].of(warp)]);
            let absent = self.block.live.lanes(warp) & !lanes;
            if absent == 0 || lanes & missing_someone(inputs[3], absent) == 0 {
                if let Some(sources) = &common {
                    let values = sources.pick(inputs[0]);
                    waiter.deliver(
                        &mut self.block.registers.file,
                        lanes,
                        &values,
                        &sources.valid,
                    );
                } else {
                    let (values, predicates) = compute(op, inputs, lanes);
                    waiter.deliver(&mut self.block.registers.file, lanes, &values, &predicates);
                }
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
    let sources = Sources::of(kind, b, c);
    (sources.pick(a), sources.valid)
}

/// The lane that each lane of a shuffle reads, and whether that is the one it asked for.
struct Sources {
    lanes: [u8; LANES],
    valid: Row,
}

impl Sources {
    #[inline(always)]
    fn of(kind: Shuffle, b: &Row, c: &Row) -> Self {
        let (mut lanes, mut valid) = ([0; LANES], Row::default());
        for i in 0..LANES {
            let (lane, b, segment) = (i as i8, b[i] as i8 & 31, (c[i] >> 8) as i8 & 31);
            let bound = lane & segment | c[i] as i8 & 31 & !segment;
            let source = match kind {
                Shuffle::Up => lane - b,
                Shuffle::Down => lane + b,
                Shuffle::Butterfly => lane ^ b,
                Shuffle::Index => lane & segment | b & !segment,
            };
            let is_within = if kind == Shuffle::Up {
                source >= bound
            } else {
                source <= bound
            };
            valid[i] = is_within.into();
            lanes[i] = if is_within { source } else { lane } as u8;
        }
        Self { lanes, valid }
    }

    /// Out of line it gets plain loads, which beat the gather instructions that inlining would bring.
    #[inline(never)]
    fn pick(&self, values: &Row) -> Row {
        Row::from_fn(|lane| values[usize::from(self.lanes[lane]) % LANES])
    }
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
