//! Packs a function's registers into few slots, so that a block's rows stay in the cache.
//!
//! Compilers give nearly every value a register of its own. Two registers can share a slot when
//! the stretches of code in which they matter do not overlap. That holds under divergence too,
//! since a step writes only the lanes that run it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cuweft_ptx::code::{Code, Reg, Step};

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    /// Whether its value may have to last from one pass of a loop to the next.
    carried: bool,
}

/// The slot of each register, and the number of slots. Registers that are `elsewhere` get none.
pub(super) fn assign(
    code: &Code,
    is_target: &[bool],
    elsewhere: impl Fn(Reg) -> bool,
) -> (Vec<u32>, u32) {
    let loops = loops(code);
    let around = |step: usize| {
        let next = loops.get(loops.partition_point(|&(_, end)| end < step));
        next.copied()
            .filter(|&(start, _)| start <= step)
            .unwrap_or((step, step))
    };
    let mut spans = Vec::new();
    for (register, life) in lives(code, is_target).into_iter().enumerate() {
        if let Some(Life {
            first,
            last,
            carried,
        }) = life.filter(|_| !elsewhere(Reg(register as u32)))
        {
            let (first, last) = if carried {
                (around(first).0, around(last).1)
            } else {
                (first, last)
            };
            spans.push((first, last, register));
        }
    }
    spans.sort_unstable();

    let mut slots = vec![0; code.registers.len()];
    let (mut count, mut free, mut busy) = (0, Vec::new(), BinaryHeap::new());
    for (first, last, register) in spans {
        while let Some(&Reverse((end, slot))) = busy.peek()
            && end < first
        {
            busy.pop();
            free.push(slot);
        }
        slots[register] = free.pop().unwrap_or(count);
        count = count.max(slots[register] + 1);
        busy.push(Reverse((last, slots[register])));
    }
    (slots, count)
}

pub(super) fn reads(step: &Step) -> impl Iterator<Item = Reg> {
    let inputs = step.op.inputs().into_iter();
    let guard = step.guard.map(|guard| guard.register);
    inputs.filter_map(|value| value.register()).chain(guard)
}

/// The parameters and results that are registers.
pub(super) fn formals(code: &Code) -> impl Iterator<Item = Reg> {
    (code.params.iter().chain(&code.returns)).filter_map(|value| value.register())
}

fn lives(code: &Code, is_target: &[bool]) -> Vec<Option<Life>> {
    let mut lives = vec![None::<Life>; code.registers.len()];
    let whole = Life {
        first: 0,
        last: code.steps.len(),
        carried: false,
    };
    for formal in formals(code) {
        lives[formal.0 as usize] = Some(whole);
    }
    // Control enters only at a target, so a register that is set and used after the latest one
    // never carries a value around a loop.
    let mut entry = 0;
    for (at, step) in code.steps.iter().enumerate() {
        if is_target[at] {
            entry = at;
        }
        let reads = reads(step).map(|r| (r, false));
        let writes = step
            .op
            .outputs()
            .into_iter()
            .map(|r| (r, step.guard.is_none()));
        for (register, is_set) in reads.chain(writes) {
            let fresh = Life {
                first: at,
                last: at,
                carried: !is_set,
            };
            let life = lives[register.0 as usize].get_or_insert(fresh);
            life.last = life.last.max(at);
            life.carried |= life.first < entry;
        }
    }
    lives
}

/// The stretches of steps that backward branches span, merged where they overlap.
fn loops(code: &Code) -> Vec<(usize, usize)> {
    let mut loops: Vec<(usize, usize)> = Vec::new();
    for (at, step) in code.steps.iter().enumerate() {
        if let Some(&(mut start)) = step
            .op
            .targets()
            .iter()
            .filter(|&&target| target <= at)
            .min()
        {
            while let Some((earlier, _)) = loops.pop_if(|(_, end)| *end >= start) {
                start = start.min(earlier);
            }
            loops.push((start, at));
        }
    }
    loops
}
