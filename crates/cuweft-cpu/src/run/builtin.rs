//! The functions that a driver supplies: `printf`, `assert`, `malloc`, `free` and conditions.

use fish_printf::{Arg, printf_c_locale};

use super::step::Running;
use super::{Stepped, stumble};
use crate::memory::{self, Allocation};
use crate::program::{Builtin, Call};
use crate::threads::Mask;
use crate::{Cause, Use};

/// The driver's default limit on what kernels allocate.
const HEAP_BYTES: usize = 8 << 20;
/// The largest width or precision that `printf` honours.
const MAX_FIELD: i64 = 4096;

/// The arguments of a `printf`, each aligned to its size.
struct Varargs {
    next: u64,
    taken: u64,
}

impl Running<'_> {
    pub(super) fn builtin(&mut self, builtin: Builtin, call: &Call, threads: &Mask) -> Stepped {
        let frame = self.at.frame;
        for thread in threads.threads() {
            let arg = |i: usize| {
                call.args
                    .get(i)
                    .map_or(0, |&arg| self.read_argument(arg, &frame, thread, 0))
            };
            let args = std::array::from_fn(arg);
            let result = self
                .serve(builtin, args, thread)
                .map_err(|cause| stumble(thread, cause))?;
            if let Some(&target) = call.returns.first() {
                self.write_argument(target, &frame, thread, 0, result);
            }
        }
        Ok(())
    }

    fn serve(
        &mut self,
        builtin: Builtin,
        [a, b, c, d]: [u64; 4],
        thread: usize,
    ) -> Result<u64, Cause> {
        let heap = &self.grid.program.image.heap;
        match builtin {
            Builtin::Printf => self.printf(a, b, thread),
            Builtin::AssertFail => {
                let (condition, file) = (self.string(a, thread)?, self.string(b, thread)?);
                let function = self.string(d, thread)?;
                Err(Cause::Assertion(format!(
                    "`{condition}` at {file}:{} in {function}",
                    c as u32
                )))
            }
            Builtin::SetConditional if (self.grid.launch.set_conditional)(a, b as u32) => Ok(0),
            Builtin::SetConditional => Err(Cause::Invalid(format!(
                "{a:#x} is no condition of this graph"
            ))),
            Builtin::Malloc => {
                let mut heap = heap.lock();
                let bytes = (a as usize).max(1);
                let fits = bytes <= HEAP_BYTES - heap.bytes;
                let Some(block) = fits
                    .then(|| Allocation::new(bytes, "memory from `malloc`").ok())
                    .flatten()
                else {
                    return Ok(0);
                };
                heap.bytes += bytes;
                if self.grid.launch.checked {
                    memory::undefine(block.address(), bytes)?;
                }
                Ok(heap
                    .blocks
                    .entry(block.address())
                    .or_insert(block)
                    .address())
            }
            Builtin::Free if a == 0 => Ok(0),
            Builtin::Free => {
                let mut heap = heap.lock();
                let unknown =
                    || Cause::Invalid(format!("free of {a:#x}, which is no live result of malloc"));
                heap.bytes -= heap.blocks.remove(&a).ok_or_else(unknown)?.size();
                self.worker.regions.clear();
                Ok(0)
            }
        }
    }

    fn peek(&mut self, address: u64, bytes: usize, thread: usize) -> Result<u64, Cause> {
        let mut data = [0; 8];
        let outcome = self.move_bytes(Use::Read, address, &mut data[..bytes], thread);
        outcome.map_err(|stumble| stumble.cause)?;
        Ok(u64::from_le_bytes(data))
    }

    fn string(&mut self, address: u64, thread: usize) -> Result<String, Cause> {
        if address == 0 {
            return Ok("(null)".into());
        }
        let mut bytes = Vec::new();
        while let byte @ 1.. = self.peek(address + bytes.len() as u64, 1, thread)? {
            bytes.push(byte as u8);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn vararg(&mut self, args: &mut Varargs, bytes: usize, thread: usize) -> Result<u64, Cause> {
        let address = args
            .next
            .checked_next_multiple_of(bytes as u64)
            .unwrap_or(0);
        *args = Varargs {
            next: address.wrapping_add(bytes as u64),
            taken: args.taken + 1,
        };
        self.peek(address, bytes, thread)
    }

    /// Returns the number of arguments, as the driver's does.
    fn printf(&mut self, format: u64, args: u64, thread: usize) -> Result<u64, Cause> {
        let format = self.string(format, thread)?;
        let (mut rest, mut text) = (format.as_str(), String::new());
        let mut args = Varargs {
            next: args,
            taken: 0,
        };
        while let Some((plain, after)) = rest.split_once('%') {
            text.push_str(plain);
            let end = after.find(|c| !"-+ #0123456789.*hlzjt".contains(c));
            let end = end.map_or(after.len(), |end| after.ceil_char_boundary(end + 1));
            self.convert(&after[..end], &mut args, &mut text, thread)?;
            rest = &after[end..];
        }
        (self.grid.launch.print)(&(text + rest));
        Ok(args.taken)
    }

    /// Appends one conversion, given without its `%`. One that makes no sense is appended as it is.
    fn convert(
        &mut self,
        spec: &str,
        args: &mut Varargs,
        text: &mut String,
        thread: usize,
    ) -> Result<(), Cause> {
        let mut values = Vec::new();
        for _ in spec.matches('*') {
            let field = i64::from(self.vararg(args, 4, thread)? as i32);
            values.push(Arg::SInt(field.clamp(-MAX_FIELD, MAX_FIELD), 32));
        }
        let bytes = if spec.contains(['l', 'z', 'j', 't']) {
            8
        } else {
            4
        };
        let unused = 64 - ((8 * bytes) >> spec.matches('h').count().min(2));
        values.extend(match spec.chars().last().unwrap_or('%') {
            'd' | 'i' => Some(Arg::SInt(
                (self.vararg(args, bytes, thread)? << unused) as i64 >> unused,
                64,
            )),
            'u' | 'o' | 'x' | 'X' => Some(Arg::UInt(
                self.vararg(args, bytes, thread)? << unused >> unused,
            )),
            'c' => Some(Arg::UInt(self.vararg(args, 4, thread)? & 0xff)),
            'p' => Some(Arg::UInt(self.vararg(args, 8, thread)?)),
            's' => {
                let address = self.vararg(args, 8, thread)?;
                Some(Arg::String(self.string(address, thread)?))
            }
            'a' | 'A' | 'e'..='g' | 'E'..='G' => {
                Some(Arg::Float(f64::from_bits(self.vararg(args, 8, thread)?)))
            }
            _ => None,
        });
        let mut numbers = spec
            .split(|c: char| !c.is_ascii_digit())
            .filter(|digits| !digits.is_empty());
        let is_sane =
            numbers.all(|digits| digits.parse().is_ok_and(|field: i64| field <= MAX_FIELD));
        let spec = format!("%{spec}");
        if !is_sane || printf_c_locale(text, spec.as_str(), &mut values).is_err() {
            text.push_str(&spec);
        }
        Ok(())
    }
}
