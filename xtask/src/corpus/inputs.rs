//! Makes up launches for a kernel from its code alone.
//!
//! Each parameter is followed to the loads that it addresses, which tell whether it is a pointer and
//! to what. Sizes are guessed from a seed; the checker then tells which guesses are valid launches.

use cuweft::{Arg, Buffer, Device, Kernel, Ops, Shape, Stream};
use cuweft_ptx::code::{AddressOp, Code, Op, Special, Symbol, Value};
use cuweft_ptx::semantics::{IntOp, Mode, Operation};
use cuweft_ptx::{Function, Space, Type};
use fastrand::Rng;

/// From this seed on the guesses are bolder: most sizes are 1, and what escapes may be a pointer.
const BOLD: u64 = 100;
const BUFFER_WORDS: usize = 16 << 10;
const SIZES: [u64; 10] = [0, 1, 2, 3, 4, 32, 64, 256, 512, 1024];
const BLOCKS: [[u32; 3]; 6] = [
    [32, 1, 1],
    [64, 1, 1],
    [256, 1, 1],
    [32, 2, 1],
    [32, 4, 1],
    [32, 8, 1],
];

/// What a kernel does with one parameter.
#[derive(Clone, Copy)]
struct Usage {
    bytes: usize,
    /// The type that it is loaded as.
    ty: Type,
    is_pointer: bool,
    /// It is stored or passed on, so it may be a pointer after all.
    escapes: bool,
    /// The type that is loaded through it.
    element: Option<Type>,
}

pub(super) struct Signature {
    params: Vec<Usage>,
    block: Option<[u32; 3]>,
    is_cooperative: bool,
}

/// For each register, the parameter that it is an address into or a copy of.
fn origins(code: &Code) -> Vec<Option<usize>> {
    let mut origins = vec![None; code.registers.len()];
    for step in &code.steps {
        let of = |value: &Value| origins[value.register()?.0 as usize];
        let origin = match &step.op {
            Op::Load { address, .. } => parameter(code, address.base),
            Op::Address { args, .. } => of(&args[0]),
            Op::Compute {
                operation: Operation::Move(_) | Operation::Select(_) | Operation::Int(IntOp::Add, _),
                args,
                ..
            } => args.iter().find_map(of),
            _ => None,
        };
        for register in step.op.outputs() {
            origins[register.0 as usize] = origins[register.0 as usize].or(origin);
        }
    }
    origins
}

fn parameter(code: &Code, base: Value) -> Option<usize> {
    let Value::Symbol(symbol, _) = base else {
        return None;
    };
    let Symbol::Param(index) = code.symbols[symbol.0 as usize] else {
        return None;
    };
    Some(index)
}

impl Signature {
    pub(super) fn of(kernel: &Function) -> Self {
        let usage = |param: &cuweft_ptx::Variable| Usage {
            bytes: param.size() as usize,
            ty: param.ty,
            is_pointer: param.pointer.is_some(),
            escapes: false,
            element: None,
        };
        let mut params: Vec<_> = kernel.params.iter().map(usage).collect();
        let code = cuweft_ptx::decode(kernel);
        let origins = origins(&code);
        let origin = |value: &Value| origins[value.register()?.0 as usize];
        for step in &code.steps {
            let (base, element) = match &step.op {
                Op::Load { address, ty, .. } | Op::Atomic { address, ty, .. } => {
                    (address.base, Some(*ty))
                }
                Op::Store {
                    address, values, ..
                } => {
                    for index in values.iter().filter_map(origin) {
                        params[index].escapes = true;
                    }
                    (address.base, None)
                }
                Op::AsyncCopy { from, .. } => (from.base, None),
                Op::Address {
                    op: AddressOp::FromGeneric(Space::Global),
                    args,
                    ..
                } => (args[0], None),
                _ => continue,
            };

            if let Some(usage) = origin(&base)
                .map(|index| &mut params[index])
                .filter(|usage| usage.bytes == 8)
            {
                (usage.is_pointer, usage.element) = (true, usage.element.or(element));
            }
        }
        let block = kernel.required_block().or(kernel.max_block());
        Self {
            params,
            block,
            is_cooperative: false,
        }
    }

    /// Notes whether anything in the kernel's module can synchronize a grid.
    pub(super) fn within(mut self, codes: &[Code]) -> Self {
        let mut inputs = codes
            .iter()
            .flat_map(|code| &code.steps)
            .flat_map(|step| step.op.inputs());
        self.is_cooperative =
            inputs.any(|value| matches!(value, Value::Special(Special::EnvReg(_))));
        self
    }

    /// Launches `kernel` as `seed` decides, and returns its buffers before and after.
    pub(super) fn launch(
        &self,
        kernel: &Kernel,
        stream: &Stream,
        seed: u64,
    ) -> cuweft::Result<[Vec<u64>; 2]> {
        let guess = self.push(kernel, stream, seed)?;
        stream.synchronize()?;
        let after = guess.read()?;
        Ok([guess.before, after])
    }

    /// Adds the launch that `seed` decides, on buffers of its own.
    pub(super) fn push(
        &self,
        kernel: &Kernel,
        stream: &Stream,
        seed: u64,
    ) -> cuweft::Result<Guess> {
        let mut rng = Rng::with_seed(seed);
        let mut guess = Guess {
            common: SIZES[rng.usize(4..SIZES.len())],
            is_bold: seed >= BOLD,
            rng,
            before: Vec::new(),
            buffers: Vec::new(),
        };
        let args = self
            .params
            .iter()
            .map(|usage| guess.argument(usage, stream.device()));
        let args = args.collect::<cuweft::Result<Vec<_>>>()?;
        let block = self
            .block
            .unwrap_or(BLOCKS[guess.rng.usize(..BLOCKS.len())]);
        let shape = Shape::new(if seed % 4 == 3 { 1 } else { 2 }, block).shared_bytes(16 << 10);
        let is_cooperative = self.is_cooperative && kernel.facts().required_cluster.is_none();
        // SAFETY: the CPU device stops at a stray access, and a GPU gets only launches that had none.
        unsafe {
            stream.launch(
                kernel,
                if is_cooperative {
                    shape.cooperative()
                } else {
                    shape
                },
                args,
            )
        }?;
        Ok(guess)
    }
}

pub(super) struct Guess {
    rng: Rng,
    /// Sizes are often equal, so most take this value.
    common: u64,
    is_bold: bool,
    before: Vec<u64>,
    buffers: Vec<Buffer<u64>>,
}

impl Guess {
    pub(super) fn read(&self) -> cuweft::Result<Vec<u64>> {
        let contents = self.buffers.iter().map(|buffer| buffer.read());
        Ok(contents.collect::<cuweft::Result<Vec<_>>>()?.concat())
    }

    fn argument(&mut self, usage: &Usage, device: &Device) -> cuweft::Result<Arg> {
        if usage.is_pointer || self.is_bold && usage.escapes && usage.bytes == 8 && self.rng.bool()
        {
            let words = self.contents(usage.element.unwrap_or(Type::B32));
            let buffer = device.buffer_from(&words)?;
            self.before.extend(words);
            let arg = Arg::from(&buffer);
            self.buffers.push(buffer);
            return Ok(arg);
        }
        let size = if self.is_bold && self.rng.u8(..4) > 0 {
            1
        } else if self.rng.bool() {
            self.common
        } else {
            SIZES[self.rng.usize(..SIZES.len())]
        };
        let bits = match usage.ty {
            Type::F32 | Type::F64 => self.float(usage.ty),
            // Half-precision numbers arrive as two bytes.
            _ if usage.bytes == 2 => self.float(Type::F16),
            _ => size,
        };
        let stride = if usage.bytes > 8 { 4 } else { 8 };
        let bytes = bits
            .to_le_bytes()
            .into_iter()
            .take(stride)
            .cycle()
            .take(usage.bytes);
        Ok(Arg::from_bytes(&bytes.collect::<Vec<_>>()))
    }

    /// A number between -2 and 2.
    fn float(&mut self, to: Type) -> u64 {
        let value = 4.0 * self.rng.f64() - 2.0;
        Operation::Convert {
            to,
            from: Type::F64,
            mode: Mode::default(),
        }
        .evaluate(&[value.to_bits()])
    }

    fn contents(&mut self, element: Type) -> Vec<u64> {
        let (small, is_index) = (self.rng.u64(2..6), self.rng.u8(..3) == 0);
        let mut word = || match element {
            Type::F64 => self.float(Type::F64),
            Type::F32 => self.float(Type::F32) << 32 | self.float(Type::F32),
            _ if element.bytes() == 8 => self.rng.u64(1..small),
            _ if is_index && element.bytes() == 4 => {
                self.rng.u64(..small) << 32 | self.rng.u64(..small)
            }
            _ if is_index => self.rng.u64(..) & 0x0101_0101_0101_0101,
            // Moderate whether read as f16, bf16, f32 or f64.
            _ => self.rng.u64(..) & 0x83ff_83ff_83ff_83ff | 0x3c00_3c00_3c00_3c00,
        };
        // A prime period keeps this quick without lining up with any stride.
        let period: Vec<_> = (0..1021).map(|_| word()).collect();
        period.into_iter().cycle().take(BUFFER_WORDS).collect()
    }
}
