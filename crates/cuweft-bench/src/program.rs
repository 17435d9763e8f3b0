//! A workload as plain data, so that it is written once and every runner does the same work.

use std::ops::RangeInclusive;

use anyhow::Result;
use bytemuck::Pod;

/// The threads of a block, unless a kernel needs another shape.
pub(crate) const THREADS: usize = 256;

/// A program, what changes between its runs, and how to tell that it is right.
pub(crate) struct Workload {
    pub(crate) program: Program,
    /// The inputs of the run with a given number.
    pub(crate) inputs: Box<dyn Fn(usize) -> Inputs + Send>,
    pub(crate) check: Check,
}

/// Compares the outputs of run 0 with a reference. Building a workload computes that, on the host.
pub(crate) type Check = Box<dyn Fn(&Outputs) -> Result<()> + Send>;

impl Workload {
    /// A workload whose inputs stay the same from run to run.
    pub(crate) fn new(
        program: Program,
        check: impl Fn(&Outputs) -> Result<()> + Send + 'static,
    ) -> Self {
        Self {
            program,
            inputs: Box::new(|_| Inputs::default()),
            check: Box::new(check),
        }
    }

    pub(crate) fn with_inputs(self, inputs: impl Fn(usize) -> Inputs + Send + 'static) -> Self {
        Self {
            inputs: Box::new(inputs),
            ..self
        }
    }
}

/// What the host hands over before a run.
#[derive(Default)]
pub(crate) struct Inputs {
    /// The value of each [`Argument::Changing`].
    pub(crate) changing: Vec<f32>,
    /// The contents of the [`Role::Request`] array.
    pub(crate) request: Vec<u8>,
}

/// The bytes of every array that a user could look at after a run.
#[derive(PartialEq)]
pub(crate) struct Outputs(pub(crate) Vec<(Array, Vec<u8>)>);

impl Outputs {
    pub(crate) fn get<T: Pod>(&self, array: Array) -> Vec<T> {
        let found = self.0.iter().find(|(output, _)| *output == array);
        bytemuck::pod_collect_to_vec(&found.expect("the array is an output").1)
    }
}

/// An index into [`Program::arrays`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Array(pub(crate) usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Device memory that is only read.
    Constant,
    /// Device memory that the program writes, and that outlives a run.
    Output,
    /// Device memory that means nothing outside a run.
    Temporary,
    /// Pinned memory that the host writes before each run.
    Request,
    /// Pinned memory that the host reads after each run.
    Reply,
}

pub(crate) struct Storage {
    pub(crate) role: Role,
    pub(crate) bytes: usize,
    /// The bytes at the start; empty for a temporary.
    pub(crate) contents: Vec<u8>,
}

/// `In` and `Out` give the hand-built graph its exact dependencies. cuweft never sees them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Argument {
    In(Array),
    /// Written, and perhaps read too.
    Out(Array),
    Int(usize),
    Float(f32),
    Double(f64),
    /// An f32 that is new for each run: an index into [`Inputs::changing`]. One a launch at most.
    Changing(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) grid: [u32; 2],
    pub(crate) block: [u32; 2],
}

impl Shape {
    pub(crate) fn blocks(blocks: usize, threads: usize) -> Self {
        Self::covering([blocks * threads, 1], [threads, 1])
    }

    /// A thread for each of `n` elements.
    pub(crate) fn elements(n: usize) -> Self {
        Self::covering([n, 1], [THREADS, 1])
    }

    pub(crate) fn covering(extent: [usize; 2], block: [usize; 2]) -> Self {
        Self {
            grid: [0, 1].map(|axis| extent[axis].div_ceil(block[axis]) as u32),
            block: block.map(|threads| threads as u32),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) ptx: &'static str,
    pub(crate) kernel: String,
    pub(crate) shape: Shape,
    pub(crate) arguments: Vec<Argument>,
}

impl Launch {
    /// The position of the launch's changing argument, if it has one, and the input behind it.
    pub(crate) fn changing(&self) -> Option<(usize, usize)> {
        let mut arguments = self.arguments.iter().enumerate();
        arguments.find_map(|(position, argument)| match *argument {
            Argument::Changing(input) => Some((position, input)),
            _ => None,
        })
    }
}

/// `out = a b` for square f32 matrices, by cuBLAS.
pub(crate) struct Gemm {
    pub(crate) width: usize,
    /// `out` and the workspace, which are written, then `a` and `b`.
    pub(crate) arrays: [Array; 4],
}

pub(crate) enum Step {
    Launch(Launch),
    Gemm(Gemm),
    Copy {
        to: Array,
        from: Array,
    },
    Zero(Array),
    /// Runs the body if a u32 is not zero.
    If {
        flag: Array,
        body: Vec<Step>,
    },
    /// Runs the body, and again for as long as it leaves a u32 non-zero. The kernel that writes
    /// the flag takes it first, and has a twin `*_and_set` in conditions.cu.
    Repeat {
        flag: Array,
        body: Vec<Step>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Step {
    /// The nodes that it takes in a hand-built graph, where an `If` needs a kernel to set it.
    pub(crate) fn nodes(&self) -> usize {
        match self {
            Self::Launch(_) | Self::Gemm(_) | Self::Copy { .. } | Self::Zero(_) => 1,
            Self::If { body, .. } => 2 + body.iter().map(Self::nodes).sum::<usize>(),
            Self::Repeat { body, .. } => 1 + body.iter().map(Self::nodes).sum::<usize>(),
        }
    }

    pub(crate) fn accesses(&self) -> Vec<(Array, Access)> {
        match self {
            Self::Launch(launch) => (launch.arguments.iter())
                .filter_map(|argument| match *argument {
                    Argument::In(array) => Some((array, Access::Read)),
                    Argument::Out(array) => Some((array, Access::Write)),
                    _ => None,
                })
                .collect(),
            Self::Gemm(gemm) => (gemm.arrays.into_iter())
                .zip([Access::Write, Access::Write, Access::Read, Access::Read])
                .collect(),
            Self::Copy { to, from } => vec![(*to, Access::Write), (*from, Access::Read)],
            Self::Zero(array) => vec![(*array, Access::Write)],
            Self::If { flag, body } | Self::Repeat { flag, body } => (body.iter())
                .flat_map(Self::accesses)
                .chain([(*flag, Access::Read)])
                .collect(),
        }
    }
}

/// Arrays, and steps in the order that a stream would run them.
#[derive(Default)]
pub(crate) struct Program {
    pub(crate) arrays: Vec<Storage>,
    pub(crate) steps: Vec<Step>,
}

impl Program {
    pub(crate) fn array<T: Pod>(&mut self, role: Role, contents: &[T]) -> Array {
        let contents = bytemuck::cast_slice(contents).to_vec();
        self.push_array(role, contents.len(), contents)
    }

    pub(crate) fn constant<T: Pod>(&mut self, contents: &[T]) -> Array {
        self.array(Role::Constant, contents)
    }

    /// An array that starts as NaNs, so that an element left unwritten fails the check.
    pub(crate) fn poisoned<T>(&mut self, role: Role, len: usize) -> Array {
        let bytes = len * size_of::<T>();
        self.push_array(role, bytes, vec![0xff; bytes])
    }

    pub(crate) fn output<T>(&mut self, len: usize) -> Array {
        self.poisoned::<T>(Role::Output, len)
    }

    pub(crate) fn temporary<T>(&mut self, len: usize) -> Array {
        self.push_array(Role::Temporary, len * size_of::<T>(), Vec::new())
    }

    fn push_array(&mut self, role: Role, bytes: usize, contents: Vec<u8>) -> Array {
        self.arrays.push(Storage {
            role,
            bytes,
            contents,
        });
        Array(self.arrays.len() - 1)
    }

    /// What an array holds before the first run.
    pub(crate) fn contents<T: Pod>(&self, array: Array) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.arrays[array.0].contents)
    }

    pub(crate) fn launch(
        &mut self,
        ptx: &'static str,
        kernel: &str,
        shape: Shape,
        arguments: &[Argument],
    ) {
        self.steps.push(Step::Launch(Launch {
            ptx,
            kernel: kernel.to_owned(),
            shape,
            arguments: arguments.to_vec(),
        }));
    }

    pub(crate) fn copy(&mut self, to: Array, from: Array) {
        self.steps.push(Step::Copy { to, from });
    }

    pub(crate) fn zero(&mut self, array: Array) {
        self.steps.push(Step::Zero(array));
    }

    pub(crate) fn run_if(&mut self, flag: Array, body: impl FnOnce(&mut Self)) {
        let body = self.body(body);
        self.steps.push(Step::If { flag, body });
    }

    pub(crate) fn repeat(&mut self, body: impl FnOnce(&mut Self, Array)) {
        let flag = self.temporary::<u32>(1);
        let body = self.body(|program| body(program, flag));
        self.steps.push(Step::Repeat { flag, body });
    }

    fn body(&mut self, write: impl FnOnce(&mut Self)) -> Vec<Step> {
        let start = self.steps.len();
        write(self);
        self.steps.split_off(start)
    }

    pub(crate) fn with_role(&self, role: Role) -> impl Iterator<Item = Array> {
        (0..self.arrays.len())
            .filter(move |&index| self.arrays[index].role == role)
            .map(Array)
    }

    /// The reply, if there is one, with room for the host's copy of it.
    pub(crate) fn reply(&self) -> Option<(Array, Vec<u8>)> {
        let reply = self.with_role(Role::Reply).next();
        reply.map(|array| (array, vec![0; self.arrays[array.0].bytes]))
    }

    /// Reads every output and the reply.
    pub(crate) fn outputs(&self, read: impl Fn(Array, &mut [u8]) -> Result<()>) -> Result<Outputs> {
        let arrays = self
            .with_role(Role::Output)
            .chain(self.with_role(Role::Reply));
        let outputs = arrays.map(|array| {
            let mut bytes = vec![0; self.arrays[array.0].bytes];
            read(array, &mut bytes).map(|()| (array, bytes))
        });
        Ok(Outputs(outputs.collect::<Result<_>>()?))
    }

    /// Each temporary with the first and last step that use it, in order of first use.
    pub(crate) fn lifetimes(&self) -> Vec<(Array, RangeInclusive<usize>)> {
        let mut spans = vec![None; self.arrays.len()];
        for (index, step) in self.steps.iter().enumerate() {
            for (array, _) in step.accesses() {
                spans[array.0].get_or_insert((index, index)).1 = index;
            }
        }
        let mut lifetimes: Vec<_> = (self.with_role(Role::Temporary))
            .filter_map(|array| spans[array.0].map(|(first, last)| (array, first..=last)))
            .collect();
        lifetimes.sort_by_key(|(_, steps)| *steps.start());
        lifetimes
    }

    /// For each array, the one whose memory it takes under a caching allocator: the most recently
    /// freed temporary of its size, which is likely still in the cache, or else itself.
    pub(crate) fn reused_memory(&self) -> Vec<Array> {
        let mut owners: Vec<Array> = (0..self.arrays.len()).map(Array).collect();
        let mut last_uses: Vec<(Array, usize)> = Vec::new();
        for (array, steps) in self.lifetimes() {
            let fits = |owner: Array| self.arrays[owner.0].bytes == self.arrays[array.0].bytes;
            let freed = (last_uses.iter_mut())
                .filter(|(owner, last)| last < steps.start() && fits(*owner))
                .max_by_key(|(_, last)| *last);
            match freed {
                Some((owner, last)) => (owners[array.0], *last) = (*owner, *steps.end()),
                None => last_uses.push((array, *steps.end())),
            }
        }
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_takes_over_only_memory_of_its_size_that_is_dead() {
        let mut program = Program::default();
        let [a, b, c] = [(); 3].map(|()| program.temporary::<f32>(4));
        let larger = program.temporary::<f32>(8);
        program.zero(a);
        program.copy(b, a);
        program.zero(larger);
        program.copy(c, b);
        assert_eq!(program.reused_memory(), [a, b, a, larger]);
    }
}
