//! Loads, stores and atomics, with an address for each thread.

use std::sync::atomic::{self, AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use cuweft_ptx::Space;
use cuweft_ptx::code::Order;
use cuweft_ptx::semantics::AtomicOp;
use smallvec::{SmallVec, smallvec};

use super::registers::Registers;
use super::step::Running;
use super::watch::Watch;
use super::window::{Reach, Window};
use super::{Stepped, stumble};
use crate::Use;
use crate::check::{Target, Visit};
use crate::lanes::{LANES, Row, Rows, bits, for_lanes};
use crate::memory::{Bytes, Word};
use crate::program::{Access, Slot};
use crate::threads::{Active, Mask};

/// What to do with the words that an access reaches.
#[derive(Clone, Copy)]
enum Transfer {
    Load,
    Store,
    /// The registers are the destination and the two arguments.
    Atomic(AtomicOp),
}

/// An access with its operands resolved.
struct Request<'a> {
    access: &'a Access,
    transfer: Transfer,
    base: Rows,
    registers: SmallVec<[Rows; 4]>,
    /// The bytes that each thread reaches.
    bytes: u64,
}

impl Running<'_> {
    /// The memory that the running call can reach, its registers, and the checker if it is on.
    #[inline(always)]
    pub(super) fn reach(&mut self) -> (Reach<'_>, &mut Registers, Option<Watch<'_>>) {
        let (grid, block, pc, frame) = (self.grid, self.block.id, self.at.pc, self.at.frame);
        let reach = Reach {
            grid,
            regions: &mut self.worker.regions,
            parameters: &self.worker.parameters,
            shared: self.shared,
            rank: block.rank,
            local: &self.block.local,
            stack_bytes: frame.stack_offset + grid.program.functions[frame.function].frame_bytes,
        };
        let watch = self.worker.checker.as_mut().map(|checker| Watch {
            checker,
            grid,
            block,
            pc,
        });
        (reach, &mut self.block.registers, watch)
    }

    #[inline(always)]
    pub(super) fn load(&mut self, access: &Access, dst: &[Slot], threads: &Active) -> Stepped {
        if self.strided(access, Use::Read, dst, threads).is_none() {
            let base = self.operand(access.base, threads, 0);
            let rows = dst
                .iter()
                .map(|&slot| self.overwrite(slot, threads))
                .collect();
            self.transfer(access, Transfer::Load, base, rows, threads)?;
        }
        if access.order != Order::Weak {
            self.has_polled = true;
            atomic::fence(Ordering::Acquire);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn store(&mut self, access: &Access, values: &[Slot], threads: &Active) -> Stepped {
        self.release(access);
        if self.strided(access, Use::Write, values, threads).is_none() {
            let base = self.operand(access.base, threads, 0);
            let rows = values.iter().map(|&slot| self.read(slot)).collect();
            self.transfer(access, Transfer::Store, base, rows, threads)?;
        }
        Ok(())
    }

    pub(super) fn atomic(
        &mut self,
        access: &Access,
        op: AtomicOp,
        dst: Slot,
        [a, b]: [Slot; 2],
        threads: &Active,
    ) -> Stepped {
        self.has_polled = true;
        self.release(access);
        let [base, a, b] = [access.base, a, b].map(|slot| self.read(slot));
        let rows = smallvec![self.overwrite(dst, threads), a, b];
        self.transfer(access, Transfer::Atomic(op), base, rows, threads)
    }

    #[inline(always)]
    fn release(&mut self, access: &Access) {
        if matches!(access.order, Order::Release | Order::AcqRel) {
            self.fence();
        }
    }

    pub(super) fn fence(&mut self) {
        atomic::fence(Ordering::SeqCst);
        self.synchronize(|clocks, block| clocks.fence(block));
    }

    #[inline(always)]
    fn transfer(
        &mut self,
        access: &Access,
        transfer: Transfer,
        base: Rows,
        registers: SmallVec<[Rows; 4]>,
        threads: &Mask,
    ) -> Stepped {
        let count = if matches!(transfer, Transfer::Atomic(_)) {
            1
        } else {
            registers.len() as u64
        };
        let request = Request {
            access,
            transfer,
            base,
            registers,
            bytes: count * u64::from(access.ty.bytes()),
        };
        let (mut reach, registers, mut watch) = self.reach();
        serve(
            &request,
            &mut reach,
            &mut registers.file,
            threads,
            &mut watch,
        )
    }

    /// Copies at once, which is one of the times at which a GPU may.
    pub(super) fn async_copy(
        &mut self,
        to: &Access,
        from: &Access,
        bytes: u32,
        read: Slot,
        threads: &Mask,
    ) -> Stepped {
        for thread in threads.threads() {
            let [target, source] =
                [to, from].map(|access| access.generic()(self.value(access.base, thread)));
            let len = (self.value(read, thread) as u32).min(bytes) as usize;
            let data = &mut [0; 16][..bytes as usize];
            // The source may end after the bytes that are read.
            let piece = if len == data.len() { len } else { 1 };
            for (i, data) in data[..len].chunks_mut(piece).enumerate() {
                self.move_bytes(Use::Read, source.wrapping_add(i as u64), data, thread)?;
            }
            self.move_bytes(Use::Write, target, data, thread)?;
        }
        Ok(())
    }

    /// One thread's plain access to a power of two of bytes.
    pub(super) fn move_bytes(
        &mut self,
        kind: Use,
        address: u64,
        data: &mut [u8],
        thread: usize,
    ) -> Stepped {
        let (mut reach, _, watch) = self.reach();
        let window = reach
            .find(address, data.len() as u64)
            .map_err(|error| stumble(thread, error))?;
        let position = window.position(address, thread);
        match kind {
            Use::Read => window.bytes.read(position, data),
            Use::Write | Use::Update => window.bytes.write(position, data),
        }
        let Some(mut watch) = watch else {
            return Ok(());
        };
        let (lanes, positions) = (1 << (thread % LANES), &Row::splat(position as u64));
        let visit = watch.visit(kind, data.len(), positions, thread / LANES, lanes);
        watch.check(&window, &visit)
    }
}

vectorized! {
    fn serve(
        request: &Request<'_>,
        reach: &mut Reach<'_>,
        file: &mut [Row],
        threads: &Mask,
        watch: &mut Option<Watch<'_>>,
    ) -> Stepped {
        let generic = request.access.generic();
        let is_simple = watch.is_none() && request.is_simple();
        let mut pending = *threads;
        // Each pass serves the lanes that share a window with the first that is left.
        loop {
            let Some((warp, lanes)) = pending.warps().next() else {
                return Ok(());
            };
            let lane = lanes.trailing_zeros() as usize % LANES;
            let found = reach.find(generic(file[request.base.of(warp)][lane]), request.bytes);
            let window = &found.map_err(|error| stumble(warp * LANES + lane, error))?;
            for warp in bits(pending.warp_set()) {
                let base = &file[request.base.of(warp)];
                let addresses = Row::from_fn(|lane| generic(base[lane]));
                if is_simple
                    && pending.lanes(warp) == u32::MAX
                    && let Some(position) = window.consecutive(&addresses, request.bytes)
                {
                    let row = &mut file[request.registers[0].of(warp)];
                    match request.bytes {
                        2 => request.move_row::<AtomicU16>(window.bytes, position, row),
                        4 => request.move_row::<AtomicU32>(window.bytes, position, row),
                        _ => request.move_row::<AtomicU64>(window.bytes, position, row),
                    }
                    pending.set(warp, 0);
                    continue;
                }
                let (positions, valid) = window.locate(&addresses, request.bytes, warp);
                let lanes = pending.lanes(warp) & valid;
                let part = Part { window, positions: &positions, warp, lanes };
                match watch {
                    None => _ = request.apply::<false>(&part, file),
                    Some(watch) => request.apply_watched(&part, file, watch)?,
                }
                pending.set(warp, pending.lanes(warp) & !valid);
                if pending.lanes(warp) != 0 {
                    break;
                }
            }
        }
    }
}

/// The lanes of one warp that fall in one window.
struct Part<'a> {
    window: &'a Window<'a>,
    positions: &'a Row,
    warp: usize,
    lanes: u32,
}

impl Request<'_> {
    /// Whether it is a load or store of one word that [`Self::move_row`] can serve.
    #[inline(always)]
    fn is_simple(&self) -> bool {
        let needs_extending = self.access.ty.is_signed() && self.bytes < 8;
        self.registers.len() == 1 && self.bytes > 1 && !needs_extending
    }

    /// The commonest access: a whole warp, and consecutive words.
    #[inline(always)]
    fn move_row<W: Word>(&self, bytes: &Bytes, position: usize, row: &mut Row) {
        let words = &bytes.words::<W>()[position / size_of::<W>()..][..LANES];
        match self.transfer {
            Transfer::Load => for_lanes(u32::MAX, |lane| row[lane] = words[lane].get()),
            _ => for_lanes(u32::MAX, |lane| words[lane].set(row[lane])),
        }
    }

    #[inline(never)]
    fn apply_watched(&self, part: &Part<'_>, file: &mut [Row], watch: &mut Watch<'_>) -> Stepped {
        let kind = match self.transfer {
            Transfer::Load => Use::Read,
            Transfer::Store => Use::Write,
            Transfer::Atomic(_) => Use::Update,
        };
        if part.lanes == 0 {
            return Ok(());
        }
        let unchanged = self.apply::<true>(part, file);
        let visit = watch.visit(
            kind,
            self.bytes as usize,
            part.positions,
            part.warp,
            part.lanes,
        );
        let visit = Visit {
            is_strong: self.access.order != Order::Weak,
            unchanged,
            ..visit
        };
        watch.check(part.window, &visit)
    }

    /// With `COMPARE`, returns the lanes that stored what was there already.
    #[inline(always)]
    fn apply<const COMPARE: bool>(&self, part: &Part<'_>, file: &mut [Row]) -> u32 {
        match self.access.ty.bytes() {
            1 => self.apply_words::<AtomicU8, COMPARE>(part, file),
            2 => self.apply_words::<AtomicU16, COMPARE>(part, file),
            4 => self.apply_words::<AtomicU32, COMPARE>(part, file),
            _ => self.apply_words::<AtomicU64, COMPARE>(part, file),
        }
    }

    #[inline(always)]
    fn apply_words<W: Word, const COMPARE: bool>(&self, part: &Part<'_>, file: &mut [Row]) -> u32 {
        let &Part {
            window,
            positions,
            warp,
            lanes,
        } = part;
        let index = |lane: usize| positions[lane] as usize / size_of::<W>();
        let mut unchanged = if matches!(self.transfer, Transfer::Store) {
            lanes
        } else {
            0
        };
        for (element, rows) in self.registers.iter().enumerate() {
            let words = &window.bytes.words::<W>()[element..];
            let row = &mut file[rows.of(warp)];
            match self.transfer {
                Transfer::Load if self.access.ty.is_signed() && size_of::<W>() < 8 => {
                    for_lanes(lanes, |lane| row[lane] = words[index(lane)].get_signed());
                }
                Transfer::Load => for_lanes(lanes, |lane| row[lane] = words[index(lane)].get()),
                Transfer::Store if COMPARE => for_lanes(lanes, |lane| {
                    let difference =
                        (words[index(lane)].get() ^ row[lane]) << (64 - 8 * size_of::<W>());
                    unchanged &= !(u32::from(difference != 0) << lane);
                    words[index(lane)].set(row[lane]);
                }),
                Transfer::Store => for_lanes(lanes, |lane| words[index(lane)].set(row[lane])),
                Transfer::Atomic(op) => {
                    self.update(op, words, part, file);
                    break;
                }
            }
        }
        unchanged
    }

    #[inline(never)]
    fn update<W: Word>(&self, op: AtomicOp, words: &[W], part: &Part<'_>, file: &mut [Row]) {
        let is_global = matches!(part.window.target, Target::Global(_));
        let space = if is_global {
            Space::Global
        } else {
            Space::Shared
        };
        let [dst, a, b] = [0, 1, 2].map(|i| self.registers[i].of(part.warp));
        for lane in bits(part.lanes) {
            let args = [file[a][lane], file[b][lane]];
            let word = &words[part.positions[lane] as usize / size_of::<W>()];
            file[dst][lane] = word.modify(|old| op.update(space, self.access.ty, old, args));
        }
    }
}
