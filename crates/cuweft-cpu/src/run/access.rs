//! Loads, stores and atomics.

use std::sync::atomic::{self, AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use cuweft_ptx::Type;
use cuweft_ptx::code::Order;
use cuweft_ptx::semantics::AtomicOp;
use smallvec::SmallVec;

use super::step::Running;
use super::window::Reach;
use super::{Stepped, stumble};
use crate::lanes::{LANES, Mask, Row, Rows, bits, for_lanes};
use crate::memory::{Bytes, Word};
use crate::program::{Access, Slot, window};

/// What to do with the words that an access reaches.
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

impl Access {
    /// The generic address for a value of the base register.
    #[inline(always)]
    fn generic(&self) -> impl Fn(u64) -> u64 {
        let (start, offset) = (self.space.map_or(0, window), self.offset);
        let mask = if start == 0 {
            u64::MAX
        } else {
            u32::MAX.into()
        };
        move |base| start | base.wrapping_add(offset) & mask
    }
}

impl Running<'_> {
    /// The memory that the running call can reach, and the register file.
    #[inline(always)]
    pub(super) fn reach(&mut self) -> (Reach<'_>, &mut [Row]) {
        let frame = self.at.frame;
        let reach = Reach {
            grid: self.grid,
            regions: &mut self.worker.regions,
            parameters: &self.worker.parameters,
            shared: self.shared,
            rank: self.block.id.rank,
            local: &self.block.local,
            stack_bytes: frame.stack_offset
                + self.grid.program.functions[frame.function].frame_bytes,
        };
        (reach, &mut self.block.file)
    }

    pub(super) fn load(&mut self, access: &Access, dst: &[Slot], threads: &Mask) -> Stepped {
        self.transfer(access, Transfer::Load, dst, threads)?;
        if access.order != Order::Weak {
            self.has_polled = true;
            atomic::fence(Ordering::Acquire);
        }
        Ok(())
    }

    pub(super) fn store(&mut self, access: &Access, values: &[Slot], threads: &Mask) -> Stepped {
        if access.order != Order::Weak {
            atomic::fence(Ordering::Release);
        }
        self.transfer(access, Transfer::Store, values, threads)
    }

    pub(super) fn atomic(
        &mut self,
        access: &Access,
        op: AtomicOp,
        dst: Slot,
        [a, b]: [Slot; 2],
        threads: &Mask,
    ) -> Stepped {
        self.has_polled = true;
        self.transfer(access, Transfer::Atomic(op), &[dst, a, b], threads)
    }

    pub(super) fn fence(&mut self) {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline(always)]
    fn transfer(
        &mut self,
        access: &Access,
        transfer: Transfer,
        slots: &[Slot],
        threads: &Mask,
    ) -> Stepped {
        let count = if matches!(transfer, Transfer::Atomic(_)) {
            1
        } else {
            slots.len() as u64
        };
        let request = Request {
            access,
            transfer,
            base: self.rows(access.base),
            registers: slots.iter().map(|&slot| self.rows(slot)).collect(),
            bytes: count * u64::from(access.ty.bytes()),
        };
        let (mut reach, file) = self.reach();
        serve(&request, &mut reach, file, threads)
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
            let mut data = [0; 16];
            let (mut reach, _) = self.reach();
            // The source may end, and so go unchecked, after the bytes that are read.
            let chunk = if len == bytes as usize { len } else { 1 };
            for (i, data) in data[..len].chunks_mut(chunk).enumerate() {
                let address = source.wrapping_add(i as u64);
                let window = reach
                    .find(address, chunk as u64)
                    .map_err(|error| stumble(thread, error))?;
                window.bytes.read(window.position(address, thread), data);
            }
            let window = reach
                .find(target, bytes.into())
                .map_err(|error| stumble(thread, error))?;
            window
                .bytes
                .write(window.position(target, thread), &data[..bytes as usize]);
        }
        Ok(())
    }
}

vectorized! {
    fn serve(request: &Request<'_>, reach: &mut Reach<'_>, file: &mut [Row], threads: &Mask) -> Stepped {
        let generic = request.access.generic();
        let mut current = None;
        for (warp, mut pending) in threads.warps() {
            let base = &file[request.base.of(warp)];
            let addresses = Row::from_fn(|lane| generic(base[lane]));
            while pending != 0 {
                let window = match current.take() {
                    Some(window) => window,
                    None => {
                        let lane = pending.trailing_zeros() as usize % LANES;
                        let found = reach.find(addresses[lane], request.bytes);
                        found.map_err(|error| stumble(warp * LANES + lane, error))?
                    }
                };
                let (positions, valid) = window.locate(&addresses, request.bytes, warp);
                let lanes = pending & valid;
                match request.access.ty.bytes() {
                    1 => request.apply::<AtomicU8>(window.bytes, &positions, file, warp, lanes),
                    2 => request.apply::<AtomicU16>(window.bytes, &positions, file, warp, lanes),
                    4 => request.apply::<AtomicU32>(window.bytes, &positions, file, warp, lanes),
                    _ => request.apply::<AtomicU64>(window.bytes, &positions, file, warp, lanes),
                }
                pending &= !valid;
                current = (pending == 0).then_some(window);
            }
        }
        Ok(())
    }
}

impl Request<'_> {
    #[inline(always)]
    fn apply<W: Word>(
        &self,
        bytes: &Bytes,
        positions: &Row,
        file: &mut [Row],
        warp: usize,
        lanes: u32,
    ) {
        let ty = self.access.ty;
        let index = |lane: usize| positions[lane] as usize / size_of::<W>();
        for (element, rows) in self.registers.iter().enumerate() {
            let words = &bytes.words::<W>()[element..];
            let row = &mut file[rows.of(warp)];
            match self.transfer {
                Transfer::Load if ty.is_signed() && size_of::<W>() < 8 => {
                    for_lanes(lanes, |lane| row[lane] = words[index(lane)].get_signed());
                }
                Transfer::Load => for_lanes(lanes, |lane| row[lane] = words[index(lane)].get()),
                Transfer::Store => for_lanes(lanes, |lane| words[index(lane)].set(row[lane])),
                Transfer::Atomic(op) => {
                    return self.update(op, ty, |lane| &words[index(lane)], file, warp, lanes);
                }
            }
        }
    }

    #[inline(never)]
    fn update<'w, W: Word + 'w>(
        &self,
        op: AtomicOp,
        ty: Type,
        word: impl Fn(usize) -> &'w W,
        file: &mut [Row],
        warp: usize,
        lanes: u32,
    ) {
        let [dst, a, b] = [0, 1, 2].map(|i| self.registers[i].of(warp));
        for lane in bits(lanes) {
            let args = [file[a][lane], file[b][lane]];
            file[dst][lane] = word(lane).modify(|old| op.update(ty, old, args));
        }
    }
}
