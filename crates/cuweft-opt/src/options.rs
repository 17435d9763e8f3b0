//! What the optimizer is allowed to do.

use std::fmt;
use std::str::FromStr;

/// How hard the optimizer works. Every level gives the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// The graph runs as written.
    None,
    /// Dead work and needless edges are removed; no kernel is rewritten.
    Basic,
    /// Every pass runs where the cost model expects a gain.
    #[default]
    Balanced,
    /// As `Balanced`, spending more time on compiling.
    Aggressive,
}

/// A rewrite that can be switched off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Drops work that nothing reads, and edges between nodes that share no bytes.
    Relax,
    /// Turns small copies and fills into kernels.
    Copies,
    /// Joins kernels whose dependence stays within a thread or a block.
    Fuse,
    /// Runs independent kernels as one launch.
    Pack,
    /// Runs small dependent kernels, and whole loops of them, as one kernel with barriers.
    Absorb,
    /// Runs several passes of a loop for each time that the driver tests its condition.
    Unroll,
    /// Has many kernels read their parameters from memory, so that one update serves them all.
    Table,
    /// Runs a huge grid of brief blocks on fewer blocks.
    Coarsen,
    /// Starts a kernel while the one before it finishes.
    Overlap,
    /// Fetches the inputs of a small kernel together, and has the cache keep large temporaries.
    Warm,
    /// Lets temporaries share memory.
    Arena,
}

impl Level {
    /// Every level.
    pub const ALL: [Level; 4] = [Self::None, Self::Basic, Self::Balanced, Self::Aggressive];
}

impl Pass {
    /// Every pass.
    pub const ALL: [Pass; 11] = [
        Self::Relax,
        Self::Copies,
        Self::Fuse,
        Self::Pack,
        Self::Absorb,
        Self::Unroll,
        Self::Table,
        Self::Coarsen,
        Self::Overlap,
        Self::Warm,
        Self::Arena,
    ];
}

/// The machine that a plan is made for. Any plan gives the same bits on any device that runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum PlanFor {
    /// The device that it is instantiated on.
    #[default]
    Device,
    /// A GPU with the device's limits, and with this architecture, as in `sm_90`, if that is lower.
    Gpu(u32),
    /// The CPU's interpreter. Its launches are cheap and its blocks take turns, so it gains only from
    /// rewrites that leave less work.
    Cpu,
}

/// A name that is no level or pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{given:?} is not one of {known}")]
pub struct UnknownName {
    given: String,
    known: String,
}

macro_rules! named_in_lower_case {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&format!("{self:?}").to_lowercase())
            }
        }

        impl FromStr for $name {
            type Err = UnknownName;

            fn from_str(given: &str) -> Result<Self, UnknownName> {
                let known = Self::ALL.map(|one| one.to_string());
                match known.iter().position(|name| name.eq_ignore_ascii_case(given)) {
                    Some(index) => Ok(Self::ALL[index]),
                    None => Err(UnknownName { given: given.into(), known: known.join(", ") }),
                }
            }
        }
    )*};
}

named_in_lower_case!(Level, Pass);

/// What the optimizer is allowed to do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// How hard it works.
    pub level: Level,
    /// The passes that are switched off.
    pub disabled: Vec<Pass>,
    /// The machine to plan for.
    pub plan_for: PlanFor,
    /// A graph with more nodes than this runs as written.
    pub max_nodes: Option<usize>,
    /// The most written kernels in one generated kernel.
    pub max_fused: Option<usize>,
    /// The least share of its time, from 0 to 1, that a fusion must be expected to save.
    pub min_benefit: f64,
}

impl Options {
    /// Whether the level and the machine have this pass, and it is not switched off.
    pub fn runs(&self, pass: Pass) -> bool {
        let from = match pass {
            Pass::Relax | Pass::Arena => Level::Basic,
            Pass::Fuse => Level::Balanced,
            Pass::Copies
            | Pass::Pack
            | Pass::Absorb
            | Pass::Unroll
            | Pass::Table
            | Pass::Coarsen
            | Pass::Overlap
            | Pass::Warm => match self.plan_for {
                PlanFor::Device | PlanFor::Gpu(_) => Level::Balanced,
                PlanFor::Cpu => return false,
            },
        };
        self.level >= from && !self.disabled.contains(&pass)
    }
}
