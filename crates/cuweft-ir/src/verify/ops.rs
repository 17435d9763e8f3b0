//! The rules for one op on its own.

use std::ops::RangeInclusive;

use super::Problem;
use crate::launch::volume;
use crate::{
    Access, Conditional, Copy, DeviceId, DeviceInfo, Fill, Host, KernelFacts, Launch, MemoryKind,
    MemoryOp, Op, PlainLaunch, Shape, Side, Target, Test, View,
};

/// The widest element of a fill, which travels among a kernel's arguments.
pub const MAX_FILL_ELEMENT_BYTES: u64 = 4000;

/// The most steps in one batch of memory operations.
pub const MAX_MEMORY_OPS: u64 = 255;

/// The driver keeps a copy's pitch in a signed 32-bit number.
const MAX_PITCH: u64 = i32::MAX as u64;

const LINEAR: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed];

/// Checks an op on its own.
#[inline]
pub fn op(op: &Op) -> Result<(), Problem> {
    match op {
        Op::Kernel(launch) => kernel(launch),
        Op::Copy(copy) => self::copy(copy),
        Op::Fill(fill) => self::fill(fill),
        Op::Host(host) => self::host(host),
        Op::Conditional(conditional) => self::conditional(conditional),
        Op::MemoryOps(steps) => memory_ops(steps, op.device()),
        Op::SignalSemaphores(list) | Op::WaitSemaphores(list) => {
            match list
                .iter()
                .find(|other| Some(other.semaphore.device) != op.device())
            {
                Some(other) => Err(Problem::Unreachable {
                    buffer: "a semaphore".into(),
                    home: other.semaphore.device,
                    device: list[0].semaphore.device,
                }),
                None => Ok(()),
            }
        }
        Op::Alloc(buffer) if !buffer.is_graph_buffer() => Err(Problem::WrongMemory {
            buffer: buffer.to_string(),
            needed: "a graph buffer",
        }),
        Op::Empty
        | Op::Child(_)
        | Op::RecordEvent(_)
        | Op::WaitEvent(_)
        | Op::Alloc(_)
        | Op::Free(_)
        | Op::Foreign(_) => Ok(()),
    }
}

#[inline]
pub(super) fn in_range(
    what: &'static str,
    value: impl Into<u64>,
    range: RangeInclusive<u64>,
) -> Result<(), Problem> {
    let ((least, most), value) = (range.into_inner(), value.into());
    if least <= value && value <= most {
        return Ok(());
    }
    Err(Problem::OutOfRange {
        what,
        value,
        least,
        most,
    })
}

#[inline]
fn reachable(view: &View, device: DeviceId) -> Result<(), Problem> {
    if view.buffer.is_reachable_from(device) {
        return Ok(());
    }
    Err(Problem::Unreachable {
        buffer: view.buffer.to_string(),
        home: view.buffer.device,
        device,
    })
}

#[inline]
fn memory_kind(view: &View, allowed: &[MemoryKind], needed: &'static str) -> Result<(), Problem> {
    if allowed.contains(&view.buffer.kind) {
        return Ok(());
    }
    let buffer = view.buffer.to_string();
    Err(Problem::WrongMemory { buffer, needed })
}

#[inline]
fn linear(view: &View) -> Result<(), Problem> {
    memory_kind(view, &LINEAR, "linear memory, not an array")
}

fn holds(view: &View, needed: u64) -> Result<(), Problem> {
    if needed <= view.bytes {
        return Ok(());
    }
    Err(Problem::TooShort {
        buffer: view.buffer.to_string(),
        needed,
        available: view.bytes,
    })
}

/// Checks the address at an offset in the view's buffer. Another's memory may start anywhere.
fn aligned(view: &View, offset: u64, alignment: u64) -> Result<(), Problem> {
    multiple(view, view.start() - view.offset, offset, alignment)
}

fn multiple(view: &View, base: u64, offset: u64, alignment: u64) -> Result<(), Problem> {
    if base.wrapping_add(offset).is_multiple_of(alignment) {
        return Ok(());
    }
    let buffer = view.buffer.to_string();
    Err(Problem::Misaligned {
        buffer,
        offset,
        alignment,
    })
}

fn width(
    what: &'static str,
    bytes: u64,
    widths: &[u64],
    allowed: &'static str,
) -> Result<(), Problem> {
    (widths.contains(&bytes).then_some(())).ok_or(Problem::Width {
        what,
        bytes,
        allowed,
    })
}

#[inline]
fn required(
    what: &'static str,
    required: Option<[u32; 3]>,
    given: [u32; 3],
) -> Result<(), Problem> {
    match required {
        Some(required) if required != given => Err(Problem::RequiredShape {
            what,
            required,
            given,
        }),
        _ => Ok(()),
    }
}

#[inline(always)]
fn fits(shape: &Shape, facts: &KernelFacts) -> Result<(), Problem> {
    in_range("the grid's x", shape.grid[0], 0..=i32::MAX as u64)?;
    in_range("the grid's y", shape.grid[1], 0..=65_535)?;
    in_range("the grid's z", shape.grid[2], 0..=65_535)?;
    in_range(
        "the number of threads in a block",
        shape.threads_per_block(),
        1..=facts.max_threads.into(),
    )?;
    in_range("the block's z", shape.block[2], 1..=64)?;
    required("block", facts.required_block, shape.block)
}

/// Whether a launch passes [`op`] and any device's [`launch_limits`], and may go into a
/// [`Pack`](crate::Pack).
#[inline]
pub fn packable(launch: &PlainLaunch<'_>) -> bool {
    let (shape, facts, device) = (&launch.shape, &launch.kernel.facts, launch.kernel.device());
    for (_, View { buffer, bytes, .. }) in &launch.views {
        if *bytes == 0 || !LINEAR.contains(&buffer.kind) || !buffer.is_reachable_from(device) {
            return false;
        }
    }
    let [x, y, z] = shape.grid;
    x.min(y).min(z) > 0
        && shape.shared_bytes == 0
        && facts.required_cluster.is_none()
        && fits(shape, facts).is_ok()
}

fn kernel(launch: &Launch) -> Result<(), Problem> {
    let (shape, facts) = (&launch.shape, &launch.kernel.facts);
    fits(shape, facts)?;
    if let Some(cluster) = launch.attributes.cluster.or(facts.required_cluster) {
        required("cluster", facts.required_cluster, cluster)?;
        in_range("the number of blocks in a cluster", volume(cluster), 1..=16)?;
        let grid = shape.grid;
        if !(grid.iter().zip(cluster)).all(|(side, part)| side.is_multiple_of(part)) {
            return Err(Problem::ClusterDoesNotDivideGrid { cluster, grid });
        }
    }
    if let Some(window) = &launch.attributes.access_window {
        in_range(
            "the persisting percentage",
            window.persisting_percent,
            0..=100,
        )?;
        reachable(&window.view, launch.kernel.device())?;
    }
    for (view, _) in launch.attributes.footprint.iter().flatten() {
        reachable(view, launch.kernel.device())?;
    }
    (launch.references.iter()).try_for_each(|reference| match &reference.target {
        Target::View(view) => linear(view).and_then(|()| reachable(view, launch.kernel.device())),
        Target::Object { view, .. } => reachable(view, launch.kernel.device()),
        Target::Condition(_) => Ok(()),
    })
}

/// Checks a launch against the limits of the device that its kernel is on.
pub fn launch_limits(launch: &Launch, device: &DeviceInfo) -> Result<(), Problem> {
    let room = (device.max_shared_bytes).saturating_sub(launch.kernel.facts.shared_bytes);
    in_range(
        "the dynamic shared memory",
        launch.shape.shared_bytes,
        0..=room.into(),
    )?;
    if launch.attributes.cluster.is_some() && device.architecture < 90 {
        return Err(Problem::ClustersUnsupported {
            device: device.id,
            architecture: device.architecture,
        });
    }
    Ok(())
}

fn copy(copy: &Copy) -> Result<(), Problem> {
    let Copy { to, from, strided } = copy;
    if to.buffer.device.kind != from.buffer.device.kind {
        let device = from.buffer.device;
        return Err(Problem::OtherBackEnd { device });
    }
    let overlaps = match strided {
        None => {
            linear(to)?;
            linear(from)?;
            holds(to, from.bytes)?;
            to.buffer == from.buffer && to.offset.abs_diff(from.offset) < from.bytes
        }
        Some(strided) if strided.extent.contains(&0) => false,
        Some(strided) => {
            side(to, &strided.to, strided.extent)?;
            side(from, &strided.from, strided.extent)?;
            let rows = |view, side| row_starts(view, side, strided.extent);
            to.overlaps(from)
                && rows_meet(
                    rows(to, &strided.to),
                    rows(from, &strided.from),
                    strided.extent[0],
                )
        }
    };
    if overlaps {
        let buffer = to.buffer.to_string();
        return Err(Problem::Overlap { buffer });
    }
    Ok(())
}

fn side(view: &View, side: &Side, extent: [u64; 3]) -> Result<(), Problem> {
    let [row, rows, slices] =
        std::array::from_fn(|axis| side.origin[axis].saturating_add(extent[axis]));
    in_range("the pitch", side.pitch, 1..=MAX_PITCH)?;
    if row > side.pitch {
        return Err(Problem::PitchTooSmall {
            row,
            pitch: side.pitch,
        });
    }
    if rows > side.rows {
        return Err(Problem::SliceTooSmall {
            rows,
            rows_per_slice: side.rows,
        });
    }
    let last_row = (slices - 1)
        .saturating_mul(side.rows)
        .saturating_add(rows - 1);
    holds(
        view,
        last_row.saturating_mul(side.pitch).saturating_add(row),
    )
}

fn row_starts(
    view: &View,
    side: &Side,
    [_, rows, slices]: [u64; 3],
) -> impl Iterator<Item = u64> + use<> {
    let (start, side) = (view.offset, *side);
    (0..slices).flat_map(move |slice| (0..rows).map(move |row| start + side.row_offset(row, slice)))
}

/// Whether two rising lists of rows, each `bytes` long, share a byte.
fn rows_meet(
    left: impl Iterator<Item = u64>,
    right: impl Iterator<Item = u64>,
    bytes: u64,
) -> bool {
    let mut right = right.peekable();
    left.into_iter().any(|start| {
        while right.next_if(|other| other + bytes <= start).is_some() {}
        right.peek().is_some_and(|&other| other < start + bytes)
    })
}

fn fill(fill: &Fill) -> Result<(), Problem> {
    let Fill { to, element, rows } = fill;
    let element = element.len() as u64;
    linear(to)?;
    in_range(
        "the size of the element",
        element,
        1..=MAX_FILL_ELEMENT_BYTES,
    )?;
    let Some(rows) = rows else {
        return multiple(to, 0, to.bytes, element);
    };
    width(
        "the element of a fill by rows",
        element,
        &[1, 2, 4],
        "1, 2 or 4",
    )?;
    aligned(to, to.offset, element)?;
    let row = rows.width.saturating_mul(element);
    if row == 0 || rows.height == 0 {
        return Ok(());
    }
    if rows.height > 1 {
        in_range("the pitch", rows.pitch, 0..=MAX_PITCH)?;
        aligned(to, to.offset + rows.pitch, element)?;
        if row > rows.pitch {
            return Err(Problem::PitchTooSmall {
                row,
                pitch: rows.pitch,
            });
        }
    }
    holds(
        to,
        (rows.height - 1)
            .saturating_mul(rows.pitch)
            .saturating_add(row),
    )
}

fn host(host: &Host) -> Result<(), Problem> {
    for (index, (view, access)) in host.views.iter().enumerate() {
        let kinds = [MemoryKind::Pinned, MemoryKind::Managed];
        memory_kind(view, &kinds, "pinned or managed for the host to reach it")?;
        let conflicts = |(other, other_access): &(View, Access)| {
            view.overlaps(other) && *access.max(other_access) == Access::Write
        };
        if host.views[..index].iter().any(conflicts) {
            let buffer = view.buffer.to_string();
            return Err(Problem::Overlap { buffer });
        }
    }
    Ok(())
}

fn conditional(conditional: &Conditional) -> Result<(), Problem> {
    let Test::Value(view) = &conditional.test else {
        return Ok(());
    };
    width(
        "the tested value",
        view.bytes,
        &[1, 2, 4, 8],
        "1, 2, 4 or 8",
    )?;
    aligned(view, view.offset, view.bytes)?;
    reachable(view, conditional.device)
}

fn memory_ops(steps: &[MemoryOp], device: Option<DeviceId>) -> Result<(), Problem> {
    in_range(
        "the number of memory operations",
        steps.len() as u64,
        0..=MAX_MEMORY_OPS,
    )?;
    for step in steps {
        let (MemoryOp::Wait { word, value, .. } | MemoryOp::Write { word, value }) = step else {
            continue;
        };
        memory_kind(
            word,
            &[MemoryKind::Device, MemoryKind::Pinned],
            "device or pinned memory",
        )?;
        width("the word", word.bytes, &[4, 8], "4 or 8")?;
        aligned(word, word.offset, word.bytes)?;
        in_range("the value", *value, 0..=u64::MAX >> (64 - 8 * word.bytes))?;
        device.map_or(Ok(()), |device| reachable(word, device))?;
    }
    Ok(())
}
