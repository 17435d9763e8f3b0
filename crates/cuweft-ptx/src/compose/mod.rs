//! Builds one kernel out of many.
//!
//! A [`Recipe`] says which threads run which kernel's code, in what order and with which barriers
//! between them. It holds no argument values, so equal recipes give the same text. Whether a recipe
//! keeps the meaning of its members is for its maker to prove; nothing here checks that.
//!
//! ```text
//! kernel   steps, with barriers across all of its blocks between them
//!  stage   independent lanes, dealt out to teams of threads
//!   lane   what one team does for one of the lane's blocks, with team barriers between runs
//!    run   members that each thread runs back to back, passing values in registers
//! ```

mod member;
mod mirror;
mod module;
mod stage;
mod steps;
mod warm;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::analysis::Analysis;
use crate::footprint::Decision;
pub use mirror::{Cell, Mirror};
pub use module::outline;
pub use warm::{SECTOR, Window};

/// The most teams in one block: each has a barrier, and one more serves the block.
pub const MAX_TEAMS: u32 = 15;

/// The bytes that one prefetch brings in.
pub const CACHE_LINE: u64 = 128;

/// A place among the generated kernel's argument bytes. Inside a [`Family`] or a
/// [`Step::Repeat`], it is counted from the start of each copy's arguments.
pub type Place = u32;

/// A generated kernel. Its blocks and grid have one dimension, and it has one parameter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recipe {
    /// Threads per block.
    pub threads: u32,
    /// The blocks that must fit on one multiprocessor.
    pub resident: u32,
    /// The size of its parameter.
    pub argument_bytes: u32,
    /// How its blocks wait for each other.
    pub gathering: Gathering,
    /// How it overlaps its neighbours, if it may start before the kernels ahead of it have finished.
    pub early: Option<Early>,
    /// The scalars of which every block keeps a copy.
    pub mirror: Option<Mirror>,
    /// What it does.
    pub steps: Vec<Step>,
}

/// What a kernel does before it waits for those ahead of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Early {
    /// What it fetches.
    pub prefetches: Vec<Prefetch>,
    /// Whether the kernels behind it may start only once it has waited, and not at once.
    pub holds_back: bool,
}

/// What a [`Step::Barrier`] is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gathering {
    /// The grid is one block, or there are no barriers.
    Block,
    /// The grid is one cluster.
    Cluster,
    /// The launch is cooperative, and this is the place of a pointer to four bytes of zeros.
    Grid(Place),
}

/// Memory to bring into the second-level cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prefetch {
    /// The place of a pointer to it.
    pub pointer: Place,
    /// Its length in [cache lines](CACHE_LINE).
    pub lines: u32,
}

/// Something that all threads of the kernel do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Work.
    Stage(Stage),
    /// Waits for all threads, and makes their writes visible.
    Barrier,
    /// Work that every block does all of.
    Everywhere(Stage),
    /// Waits for the threads of the block.
    BlockBarrier,
    /// Reads the 32-bit value behind the pointer at this place.
    Test(Place),
    /// Reads the 32-bit value at this offset in the mirror.
    TestMirror(u32),
    /// Adds to the mirror what all blocks have [counted](Edit::Count), after a `Barrier`.
    Tally,
    /// Runs bodies depending on the value last tested. The body of a loop ends by testing again.
    Branch(Branch),
    /// Stores the kernel's first argument words in memory. The grid is one block.
    StoreArguments {
        /// The place of a pointer to the memory.
        pointer: Place,
        /// How many 32-bit words.
        words: u32,
    },
    /// Runs steps several times, each time with other arguments.
    Repeat(Records, Vec<Step>),
}

/// Sets of arguments, one after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Records {
    /// Where the first starts.
    pub start: Place,
    /// The size of each.
    pub stride: u32,
    /// How many there are.
    pub count: u32,
}

/// A conditional node, inside a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Branch {
    /// How the value picks a body.
    pub kind: BranchKind,
    /// The bodies.
    pub bodies: Vec<Vec<Step>>,
}

/// How a value picks a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BranchKind {
    /// The first on non-zero, else the second if there is one.
    If,
    /// The only one, again and again, while it is non-zero.
    While,
    /// The one with its number, if there is one.
    Switch,
}

/// Independent work. Its blocks are numbered through the families, and each is run by one team.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    /// Threads per team; a multiple of 32 unless the team is a whole block.
    pub team: u32,
    /// Teams per block.
    pub teams: u32,
    /// How the number of its blocks compares with the number of teams in the grid.
    pub supply: Supply,
    /// Shared memory per team, a multiple of every member's alignment.
    pub shared_bytes: u32,
    /// What every block does first.
    pub prologue: Option<Prologue>,
    /// The work.
    pub families: Vec<Family>,
}

/// A one-block lane that every block of the kernel runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Prologue {
    /// The threads that run it.
    pub team: u32,
    /// Its shared memory, which comes before the teams' and is open to all of them.
    pub shared_bytes: u32,
    /// The lane.
    pub family: Family,
}

/// How a stage's blocks meet its teams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Supply {
    /// One each.
    Exact,
    /// There are this many, and some teams get none.
    Short(u32),
    /// There are this many, and teams take several in turn.
    Surplus(u32),
}

/// Lanes that differ only in their arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Family {
    /// What each does for one of its blocks.
    pub lane: Vec<Run>,
    /// What each brings into the first-level cache beforehand.
    pub warmed: Vec<Window>,
    /// The arguments of each.
    pub records: Records,
    /// The blocks of each; unused if this is the stage's only lane.
    pub blocks: u32,
}

/// Members whose threads are dealt out alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    /// Whether the team waits for all of its threads first.
    pub after_barrier: bool,
    /// Who runs which thread.
    pub seat: Seat,
    /// Registers that stand for memory: for each, the size and number of its elements.
    pub slots: Vec<(u32, u32)>,
    /// The members, in order.
    pub members: Vec<Member>,
}

/// Which threads of a member a team runs for block `b` of its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Seat {
    /// Those of the member's block `b`, on its first threads.
    Whole,
    /// This many from `b` times this many on, in turns if they outnumber the team.
    Spread(u32),
}

/// An analysed kernel, compared by identity.
#[derive(Clone, Debug)]
pub struct Code(pub Arc<Analysis>);

impl PartialEq for Code {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Code {}

impl Hash for Code {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// One written launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// Its kernel, which has no [obstacle](Analysis::obstacle).
    pub code: Code,
    /// The grid that it sees.
    pub grid: [u32; 3],
    /// The block that it sees.
    pub block: [u32; 3],
    /// Which of its threads exist.
    pub bound: Bound,
    /// The place of each of its parameters.
    pub parameters: Vec<Place>,
    /// The parameters that it [only loads](Analysis::only_loads) and is to find in memory instead,
    /// each with the place of a pointer. Nothing writes that memory meanwhile.
    pub tabled: Vec<(usize, Place)>,
    /// Where its shared variables start within the team's shared memory.
    pub shared_offset: u32,
    /// Branches to replace with their outcome.
    pub decisions: Vec<Decision>,
    /// What becomes of its accesses, by rising site. The others become plain, coherent ones.
    pub edits: Vec<(u32, Edit)>,
    /// The sites of stores that the second-level cache should be the last to forget. Any need sm_80.
    pub retained: Vec<u32>,
}

/// Where a member's threads end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bound {
    /// With its lane.
    None,
    /// After this many blocks of the lane.
    Blocks(u32),
    /// After the 32-bit number of threads at this place. For [`Seat::Spread`].
    Threads(Place),
    /// With those of another launch, which run them. For [`Seat::Whole`].
    Following(Leader),
}

/// A launch whose threads each run one thread of a one-dimensional member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Leader {
    /// Its grid.
    pub grid: [u32; 3],
    /// Its block.
    pub block: [u32; 3],
    /// How many of its threads take part along x, y and z.
    pub extent: [u32; 3],
    /// How far a step along each moves among the member's threads.
    pub strides: [u32; 3],
}

/// What becomes of one access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Edit {
    /// A load of memory that nothing writes meanwhile.
    ReadOnly,
    /// A store that nothing reads.
    Drop,
    /// It uses one of the run's slots.
    Register {
        /// The slot.
        slot: u32,
        /// Whether a store also reaches memory.
        publish: bool,
    },
    /// It uses shared memory.
    Shared {
        /// The place of the pointer that it goes through.
        pointer: Place,
        /// Where that pointer's target lies.
        home: Home,
        /// Whether a store also reaches memory: in a prologue, from the first block only.
        publish: bool,
    },
    /// An atomic addition to the mirror's word at this offset, which takes effect at the next
    /// [`Step::Tally`].
    Count(u32),
    /// A call that sets a condition stores the value instead, taking the handle as its address.
    StoreCondition,
    /// A call that sets a condition also stores the value, in several words.
    RelayCondition {
        /// The place of a pointer to the words.
        pointer: Place,
        /// How many there are.
        words: u32,
    },
}

/// Where in shared memory the target of a pointer lies. Only the part that is used need be inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Home {
    /// At this offset in the prologue's.
    Prologue(i32),
    /// At this offset in the mirror. A condition can be there too.
    Mirror(i32),
    /// In the team's.
    Team {
        /// The offset for the lane's first block.
        offset: i32,
        /// How much lower it is for each further block.
        per_block: u32,
    },
}

impl Recipe {
    /// The PTX of a module with this kernel. `name` is an identifier.
    pub fn ptx(&self, name: &str) -> String {
        module::Writer::new(self).finish(name)
    }
}
