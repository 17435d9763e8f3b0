//! Running one op that owns no bodies.

use std::time::Duration;

use cuweft_backend::Result;
use cuweft_backend::host::{self, HostBytes};
use cuweft_ir::{Comparison, Copy, Fill, Host, MemoryOp, Op, View};

use super::code::Function;
use super::{fault, gpu_only, placed_address};
use crate::memory;

/// What an op's references mean in the run that it is part of.
pub(super) trait Scope: Sync {
    fn address_of(&self, view: &View) -> u64;

    /// Sets the condition with this handle, and returns whether there is one.
    fn set_condition(&self, handle: u64, value: u32) -> bool;
}

/// The scope of an op that is not in a graph.
pub(super) struct Eager;

impl Scope for Eager {
    fn address_of(&self, view: &View) -> u64 {
        placed_address(view)
    }

    fn set_condition(&self, _: u64, _: u32) -> bool {
        false
    }
}

/// Refuses what only a GPU can do, and kernels that the interpreter cannot run.
pub(super) fn check_supported(op: &Op) -> Result<()> {
    match op {
        Op::Kernel(launch) => Function::of(&launch.kernel).runnable().map(drop),
        Op::SignalSemaphores(_) | Op::WaitSemaphores(_) => Err(gpu_only("an external semaphore")),
        Op::Foreign(_) => Err(gpu_only("work captured from the driver")),
        _ => Ok(()),
    }
}

/// Runs an op that touches memory. The others are for queues and executables to order.
///
/// # Safety
/// A host op's views stay valid, and nothing else uses them in conflict with it.
pub(super) unsafe fn perform(op: &Op, scope: &impl Scope) -> Result<()> {
    match op {
        Op::Kernel(launch) => Function::of(&launch.kernel).launch(launch, scope),
        Op::Copy(copy) => self::copy(copy, scope),
        Op::Fill(fill) => self::fill(fill, scope),
        // SAFETY: the caller's promise.
        Op::Host(host) => unsafe { call(host, scope) },
        Op::MemoryOps(steps) => steps.iter().try_for_each(|step| memory_op(step, scope)),
        other => unreachable!("a {} op touches no memory", other.kind()),
    }
}

fn copy(copy: &Copy, scope: &impl Scope) -> Result<()> {
    let (to, from) = (scope.address_of(&copy.to), scope.address_of(&copy.from));
    let Some(strided) = &copy.strided else {
        return memory::copy(to, from, copy.bytes() as usize).map_err(fault);
    };
    let [bytes, rows, slices] = strided.extent;
    let mut rows = (0..slices).flat_map(|slice| (0..rows).map(move |row| (row, slice)));
    rows.try_for_each(|(row, slice)| {
        let (to, from) = (
            to + strided.to.row_offset(row, slice),
            from + strided.from.row_offset(row, slice),
        );
        memory::copy(to, from, bytes as usize).map_err(fault)
    })
}

fn fill(fill: &Fill, scope: &impl Scope) -> Result<()> {
    let (start, rows) = (scope.address_of(&fill.to), fill.geometry());
    (0..rows.height).try_for_each(|row| {
        memory::fill(start + row * rows.pitch, &fill.element, rows.width as usize).map_err(fault)
    })
}

/// # Safety
/// As for [`perform`].
unsafe fn call(host: &Host, scope: &impl Scope) -> Result<()> {
    let lend = |(view, _): &(View, _)| {
        let len = view.bytes as usize;
        let pointer = memory::host_pointer(scope.address_of(view), len).map_err(fault)?;
        Ok(HostBytes { pointer, len })
    };
    let views = host.views.iter().map(lend).collect::<Result<Vec<_>>>()?;
    // SAFETY: these are the node's views, for which the caller answers.
    unsafe { host::call(&host.callback, &views) };
    Ok(())
}

fn memory_op(step: &MemoryOp, scope: &impl Scope) -> Result<()> {
    match step {
        MemoryOp::Wait {
            word,
            comparison,
            value,
        } => loop {
            let mut bytes = [0; 8];
            memory::read(scope.address_of(word), &mut bytes[..word.bytes as usize])
                .map_err(fault)?;
            if holds(u64::from_le_bytes(bytes), *comparison, *value, word.bytes) {
                return Ok(());
            }
            std::thread::sleep(Duration::from_micros(50));
        },
        MemoryOp::Write { word, value } => memory::write(
            scope.address_of(word),
            &value.to_le_bytes()[..word.bytes as usize],
        )
        .map_err(fault),
        MemoryOp::Flush | MemoryOp::Barrier => {
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            Ok(())
        }
    }
}

fn holds(word: u64, comparison: Comparison, value: u64, bytes: u64) -> bool {
    // Shifting the word's top bit to the top makes one 64-bit test serve both widths.
    let top = |bits: u64| bits << (64 - 8 * bytes);
    match comparison {
        Comparison::AtLeast => top(word.wrapping_sub(value)).cast_signed() >= 0,
        Comparison::Equal => word == value,
        Comparison::And => word & value != 0,
        Comparison::Nor => top(!(word | value)) != 0,
    }
}
