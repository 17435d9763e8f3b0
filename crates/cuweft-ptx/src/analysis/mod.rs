//! What can be known of a kernel before it is launched.
//!
//! An [`Analysis`] is made once for each kernel. It holds the code in a form that can be pasted
//! into another kernel, and the expressions behind its addresses and branches, which
//! [`Analysis::footprint`] evaluates for one launch.

pub(crate) mod class;
pub(crate) mod flat;
pub(crate) mod flow;
mod lower;
pub(crate) mod origin;
mod pure;
mod rounding;
pub(crate) mod values;
mod work;

use std::ops::Range;
use std::sync::Arc;

pub use origin::{MAX_POINTERS, Pointers, Summary};
pub use work::Work;

use crate::footprint::Decision;
use crate::syntax::{Function, Module, Name, Variable};
use crate::{Parameter, Space};
use flat::Flat;
use flow::Flow;
use values::{Agreement, Coordinate, Kind, Values};

/// The longest kernel that is analysed, in statements.
const MAX_LINES: usize = 30_000;

/// Why a kernel must run as it was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    /// An instruction whose accesses are not modelled.
    #[error("it uses `{0}`, which the optimizer does not follow")]
    Instruction(Name),
    /// An instruction or special register that observes or orders other work.
    #[error("it uses `{0}`, whose effect goes beyond the bytes that it touches")]
    Effect(Name),
    /// A loop on the result of an atomic.
    #[error("it loops on the result of an atomic, so it may be waiting for other threads")]
    Spinning,
    /// A call that does more than compute a value.
    #[error("it calls `{0}`, which does more than compute a value")]
    Call(Name),
    /// A variable of the module.
    #[error("it uses the module variable `{0}`; pass the data as an argument instead")]
    ModuleVariable(Name),
    /// A declaration such as a vector register.
    #[error("the optimizer does not follow its declaration of `{0}`")]
    Declaration(Name),
    /// An indirect jump, a loop with two entries or a loop without an exit.
    #[error("it has an indirect jump, or a loop with several entries or no exit")]
    ControlFlow,
    /// A kernel that must be launched in clusters.
    #[error("it runs in clusters")]
    Clustered,
    /// Code that the assembler does not optimize, and so rounds differently.
    #[error("it was compiled for debugging")]
    Debug,
    /// Too much code.
    #[error("it is longer than {MAX_LINES} statements")]
    TooLong,
    /// 32-bit addresses.
    #[error("it has 32-bit addresses")]
    NarrowAddresses,
}

/// A kernel whose every access is understood.
#[derive(Debug)]
pub struct Analysis {
    pub(crate) module: Arc<Module>,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) flat: Flat,
    pub(crate) flow: Flow,
    pub(crate) values: Values,
    pub(crate) steering: Vec<bool>,
    pub(crate) work: Vec<Work>,
    /// Whether its branches must all stay, to keep its rounding.
    pub(crate) fragile: bool,
    /// The lines with atomic additions of 32-bit integers whose results have no use.
    pub(crate) counts: Vec<usize>,
    may_vary: bool,
    reads_grid: bool,
    alignments: Vec<u32>,
    obstacle: Option<Obstacle>,
}

/// What a kernel needs of the threads that run it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cooperation {
    /// Nothing: any thread can run any of its threads, in any order.
    None,
    /// Its blocks run whole, each on whole warps: it uses warp operations or shared memory.
    Warps,
    /// As `Warps`, and it uses block barriers.
    Barriers,
}

impl Analysis {
    /// Analyses `kernel`, which belongs to `module`.
    ///
    /// # Errors
    /// What keeps its accesses from being known.
    pub fn of(module: &Arc<Module>, kernel: &Function) -> Result<Self, Obstacle> {
        if module.address_size != 64 {
            return Err(Obstacle::NarrowAddresses);
        }
        let mut flat = Flat::of(module, kernel)?;
        if flat.lines.len() > MAX_LINES {
            return Err(Obstacle::TooLong);
        }
        let flow = Flow::of(&flat)?;
        let parameters = kernel.parameters();
        let (mut values, obstacle) = lower::lower(module, &parameters, &flat, &flow)?;
        let is_clustered =
            kernel.required_cluster().is_some() || kernel.directive("explicitcluster").is_some();
        let is_debug = module.target.iter().any(|word| word == "debug");
        let marked =
            (is_clustered.then_some(Obstacle::Clustered)).or(is_debug.then_some(Obstacle::Debug));
        let may_vary = flat.instructions().any(|(_, one)| class::may_vary(one));
        Ok(Self {
            module: Arc::clone(module),
            parameters,
            fragile: rounding::settle(&mut flat, &mut values),
            steering: values.steering(),
            work: work::per_block(&flat, &flow),
            counts: flat.counts(),
            may_vary,
            reads_grid: (values.nodes.iter())
                .any(|node| matches!(node.kind, Kind::Coordinate(Coordinate::Blocks, _))),
            alignments: kernel.params.iter().map(Variable::alignment).collect(),
            obstacle: obstacle.or(marked),
            flat,
            flow,
            values,
        })
    }

    /// Why it cannot be moved or merged, although its accesses are known.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.obstacle.as_ref()
    }

    /// What any launch may do, given the offsets of the argument words that are pointers.
    pub fn summary(&self, pointers: &[u32]) -> Summary {
        if pointers.len() > MAX_POINTERS {
            return Summary::UNKNOWN;
        }
        origin::summary(&self.values, &origin::origins(&self.values, pointers))
    }

    /// The argument bytes that its addresses and branches depend on.
    pub fn steering_arguments(&self) -> impl Iterator<Item = Range<usize>> {
        let steering = self
            .values
            .nodes
            .iter()
            .zip(&self.steering)
            .filter(|(_, steers)| **steers);
        steering.filter_map(|(node, _)| match node.kind {
            Kind::Argument(at, ty) if !ty.is_float() => {
                Some(at as usize..(at + ty.bytes()) as usize)
            }
            _ => None,
        })
    }

    /// Each parameter with its alignment.
    pub fn parameters(&self) -> impl Iterator<Item = (&Parameter, u32)> {
        self.parameters.iter().zip(self.alignments.iter().copied())
    }

    /// Whether it names this parameter only to load from it.
    pub fn only_loads(&self, parameter: usize) -> bool {
        let name = flat::Symbol::Parameter(parameter).name();
        self.flat.instructions().all(|(_, instruction)| {
            let mut names_it = false;
            for operand in &instruction.operands {
                flat::visit_names(operand, &mut |other| names_it |= *other == name);
            }
            !names_it
                || instruction.opcode == "ld" && class::space_of(instruction) == Some(Space::Param)
        })
    }

    /// What it needs of the threads that run it.
    pub fn cooperation(&self) -> Cooperation {
        match self.values.meetings.iter().map(|meeting| meeting.of).min() {
            Some(Agreement::Block) => Cooperation::Barriers,
            None if self.shared_variables().next().is_none() => Cooperation::None,
            _ => Cooperation::Warps,
        }
    }

    /// Whether it may act on the [low bits](crate::footprint::Inputs::low_bits) of a pointer that it
    /// does not leak.
    pub fn tests_alignment(&self) -> bool {
        origin::tests_alignment(&self.values)
    }

    /// Whether two runs may differ: it has atomics, in any state space, or volatile loads.
    pub fn may_vary(&self) -> bool {
        self.may_vary
    }

    /// Whether it reads the size of its grid.
    pub fn reads_grid(&self) -> bool {
        self.reads_grid
    }

    /// The statements that can still run once some branches are decided, in the order of the text.
    pub(crate) fn live_lines(&self, decisions: &[Decision]) -> Vec<Range<usize>> {
        let mut is_live = vec![false; self.flow.blocks.len()];
        is_live[0] = true;
        let mut lines = Vec::new();
        for (index, block) in self.flow.blocks.iter().enumerate() {
            if is_live[index] {
                let decision = decisions
                    .iter()
                    .find(|decision| decision.line as usize + 1 == block.lines.end);
                let untaken = decision
                    .filter(|_| block.successors.len() == 2)
                    .map(|decision| usize::from(decision.taken));
                let sides = block
                    .successors
                    .iter()
                    .enumerate()
                    .filter(|(side, _)| Some(*side) != untaken);
                sides.for_each(|(_, &next)| is_live[next] = true);
                lines.push(block.lines.clone());
            }
        }
        lines.sort_unstable_by_key(|lines| lines.start);
        lines
    }

    /// Its shared variables side by side, with `dynamic_bytes` for those that have no size.
    pub fn shared_layout(&self, dynamic_bytes: u32) -> SharedLayout {
        let alignment = self
            .shared_variables()
            .map(Variable::alignment)
            .fold(16, u32::max);
        let mut end = 0u64;
        let mut place = |variable: &Variable| {
            (variable.size() > 0).then(|| {
                let offset = end.next_multiple_of(variable.alignment().into());
                end = offset + variable.size();
                offset
            })
        };
        let sized: Vec<_> = self.shared_variables().map(&mut place).collect();
        let dynamic = end.next_multiple_of(alignment.into());
        SharedLayout {
            bytes: dynamic
                + if sized.contains(&None) {
                    dynamic_bytes.into()
                } else {
                    0
                },
            offsets: sized
                .into_iter()
                .map(|offset| offset.unwrap_or(dynamic))
                .collect(),
            alignment,
        }
    }

    pub(crate) fn shared_variables(&self) -> impl Iterator<Item = &Variable> {
        self.flat
            .variables
            .iter()
            .filter(|variable| variable.space == Space::Shared)
    }
}

/// A kernel's shared memory as one block of bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedLayout {
    pub(crate) offsets: Vec<u64>,
    /// Its size.
    pub bytes: u64,
    /// Its alignment.
    pub alignment: u32,
}
