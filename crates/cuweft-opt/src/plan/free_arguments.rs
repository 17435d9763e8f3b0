//! Argument bytes that can change without the plan hearing of it.

use cuweft_ir::verify::Verified;
use cuweft_ir::{NodeId, Op};

use super::{Hold, Plan};
use crate::lower::Destination;
use crate::survey::kernels::Call;
use crate::survey::unit::overlap;

/// Where some argument bytes of a written kernel went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArgumentPlace {
    /// Nowhere, since the kernel was dropped.
    Dropped,
    /// To this offset among the arguments of this planned node.
    At(NodeId, u32),
}

impl Plan {
    /// Where `len` bytes at `at` among a written kernel's plain arguments went, if nothing rests on
    /// their value: [`refresh`](Self::refresh) would do no more than copy them there.
    pub fn free_argument(
        &self,
        written: &Verified,
        id: NodeId,
        at: u32,
        len: usize,
    ) -> Option<ArgumentPlace> {
        let op = &written[id].op;
        let (Op::Kernel(launch), false) = (op, op.is_no_op()) else {
            return None;
        };
        let (call, bytes) = (Call::of(launch).ok(), at as usize..at as usize + len);
        let steers = |call: &Call<'_>| {
            call.known
                .steering
                .iter()
                .any(|steering| overlap(steering, &bytes))
        };
        if matches!(self.hold(id), Hold::Everything(_)) || call.as_ref().is_some_and(steers) {
            return None;
        }
        if let Some((cell, filler, place)) =
            self.tabled.of(id).find(|cell| overlap(&cell.0, &bytes))
        {
            return (cell == bytes).then_some(ArgumentPlace::At(filler, place));
        }
        Some(match &*self.destinations_of(id) {
            [] => ArgumentPlace::Dropped,
            [
                Destination {
                    planned,
                    places: None,
                },
            ] => ArgumentPlace::At(*planned, at),
            [
                Destination {
                    planned,
                    places: Some(places),
                },
            ] => ArgumentPlace::At(*planned, call?.place_of(at, places)?),
            _ => return None,
        })
    }
}
