//! What the passes build: the planned graph before any code is generated.

mod size;

use cuweft_ir::{Edge, EdgeKind, NodeId, Op};
use cuweft_ptx::compose::{Edit, Home, Leader, Seat};

use crate::cost::{Demand, Machine};
use crate::passes::mirror::Mirror;
use crate::survey::unit::StoreId;
use crate::survey::{MAX_SHARED_BYTES, Survey, store_of};
pub(crate) use size::{Size, likeness};

/// The most threads in a block.
pub(crate) const MAX_THREADS: u32 = 1024;

/// What each thread of such a block can have.
const MAX_REGISTERS: u32 = 64;

/// The work of one body. Each item comes after those that it depends on.
#[derive(Clone, Default)]
pub(crate) struct Schedule {
    pub items: Vec<Item>,
    pub unrolled: Option<Unrolled>,
}

/// Says that a loop's body holds the same items several times over.
#[derive(Clone, Copy)]
pub(crate) struct Unrolled {
    pub passes: u32,
    pub condition: StoreId,
}

/// One planned node.
#[derive(Clone)]
pub(crate) struct Item {
    pub task: Task,
    pub inputs: Vec<Input>,
}

/// For each item, whether it follows only the one before, and nothing else does.
pub(crate) fn continues(items: &[Item]) -> Vec<bool> {
    let mut followers = vec![0; items.len()];
    items
        .iter()
        .flat_map(|item| &item.inputs)
        .for_each(|input| followers[input.from] += 1);
    let continues = |(index, item): (usize, &Item)| matches!(item.inputs[..], [Input { from, kind: EdgeKind::Full }] if from + 1 == index && followers[from] == 1);
    items.iter().enumerate().map(continues).collect()
}

/// An edge from an earlier item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Input {
    pub from: usize,
    pub kind: EdgeKind,
}

impl Input {
    pub(crate) fn full(from: usize) -> Self {
        Self {
            from,
            kind: EdgeKind::Full,
        }
    }

    pub(crate) fn edge(self, ids: &[NodeId]) -> Edge {
        Edge {
            from: ids[self.from],
            kind: self.kind,
        }
    }
}

#[derive(Clone)]
pub(crate) enum Task {
    /// A node as it was written.
    Kept(NodeId),
    /// An empty node that saves edges.
    Join,
    Conditional(NodeId, Vec<Schedule>),
    Stage(Stage),
    /// Stages and conditionals in one kernel, with barriers between them.
    Resident(Scope, Vec<Task>, Option<Mirror>),
}

/// The blocks of a resident kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Block,
    Cluster,
    /// A cooperative grid, with so many blocks on each multiprocessor.
    Grid(u32),
}

/// Independent lanes, side by side in one launch.
#[derive(Clone)]
pub(crate) struct Stage {
    pub team: u32,
    pub lanes: Vec<Lane>,
    /// A one-block lane that every block runs first.
    pub prologue: Option<Lane>,
    /// Whether every block of its resident kernel runs all of it.
    pub is_everywhere: bool,
}

/// Units whose dependences all stay within a block.
#[derive(Clone, Default)]
pub(crate) struct Lane {
    /// By phase, then by seat, then in written order.
    pub members: Vec<Member>,
    /// The threads of each of its blocks.
    pub team: u32,
    /// Whether a member's barriers need exactly that many.
    pub is_rigid: bool,
    /// Whether its one member must end its kernel.
    pub is_alone: bool,
    pub blocks: u32,
    /// The blocks that it takes in its stage: more, where that lets it share code with other lanes.
    pub padded_blocks: u32,
    pub demand: Demand,
    pub size: Size,
    /// For each run, the size and number of the elements of each register that stands for memory.
    pub slots: Vec<Vec<(u32, u32)>>,
    /// The shared memory that stands for global memory. The members' own comes after it.
    pub home_bytes: u32,
}

/// A unit's place in its lane. Members with the same phase and seat form a run.
#[derive(Clone)]
pub(crate) struct Member {
    pub node: NodeId,
    /// The number of barriers before it.
    pub phase: u32,
    pub seating: Seating,
    /// For each of its unit's touches.
    pub treatments: Vec<Treatment>,
}

/// Which threads run a member's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seating {
    pub seat: Seat,
    /// The launch that those threads are counted in: the member's own, unless it follows another.
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub leader: Option<Leader>,
}

/// What stands for the memory that an access uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    Memory,
    Drop,
    Register {
        slot: u32,
        publish: bool,
    },
    Shared {
        home: Home,
        publish: bool,
    },
    /// The mirror, with its pointer's target at this offset. If that is backed, it is filled from
    /// memory or written back.
    Mirror {
        offset: i32,
        is_backed: bool,
    },
    /// An atomic addition to the word at this offset in the mirror.
    Count {
        at: u32,
        is_backed: bool,
    },
}

impl Treatment {
    pub(crate) fn reaches_memory(self) -> bool {
        match self {
            Self::Memory => true,
            Self::Drop => false,
            Self::Mirror { is_backed, .. } | Self::Count { is_backed, .. } => is_backed,
            Self::Register { publish, .. } | Self::Shared { publish, .. } => publish,
        }
    }

    /// `pointer` is the place of the pointer that the access goes through.
    pub(crate) fn edit(self, pointer: u32) -> Option<Edit> {
        match self {
            Self::Memory => None,
            Self::Drop => Some(Edit::Drop),
            Self::Count { at, .. } => Some(Edit::Count(at)),
            Self::Mirror { offset, .. } => Some(Edit::Shared {
                pointer,
                home: Home::Mirror(offset),
                publish: false,
            }),
            Self::Register { slot, publish } => Some(Edit::Register { slot, publish }),
            Self::Shared { home, publish } => Some(Edit::Shared {
                pointer,
                home,
                publish,
            }),
        }
    }
}

impl Schedule {
    /// Its items, with each written node once.
    pub(crate) fn one_pass(&self) -> &[Item] {
        let passes = self.unrolled.map_or(1, |unrolled| unrolled.passes);
        &self.items[..self.items.len() / passes as usize]
    }
}

impl Lane {
    pub(crate) fn runs(&self) -> impl Iterator<Item = &[Member]> {
        self.members.chunk_by(Member::shares_run)
    }

    /// The most registers that a member has as a kernel of its own, where that is known.
    pub(crate) fn registers(&self, survey: &Survey<'_>) -> u32 {
        let of_member = |member: &Member| match &survey.written[member.node].op {
            Op::Kernel(launch) => launch.kernel.facts.registers,
            _ => None,
        };
        self.members.iter().filter_map(of_member).max().unwrap_or(0)
    }

    pub(crate) fn time(&self, machine: &Machine) -> f32 {
        self.demand.time(self.blocks, machine.room(self.team))
    }
}

impl Member {
    /// Whether one of its references must still point at memory.
    pub(crate) fn needs_address(&self, reference: usize, survey: &Survey<'_>) -> bool {
        let unit = survey.unit(self.node);
        let touches = unit.touches.iter().zip(&self.treatments);
        let mut through = touches.filter(|(touch, _)| touch.reference == reference);
        let Some((first, _)) = through.clone().next() else {
            return true;
        };
        through.any(|(_, treatment)| treatment.reaches_memory())
            || !survey.stores[&first.store].is_private()
    }

    pub(crate) fn shares_run(&self, other: &Self) -> bool {
        (self.phase, self.seating.seat) == (other.phase, other.seating.seat)
    }
}

impl Stage {
    pub(crate) fn blocks(&self) -> u32 {
        self.lanes.iter().map(|lane| lane.padded_blocks).sum()
    }

    /// That of its lanes, without the prologue.
    pub(crate) fn demand(&self) -> Demand {
        self.lanes
            .iter()
            .fold(Demand::default(), |all, lane| all.beside(lane.demand))
    }

    pub(crate) fn all_lanes(&self) -> impl Iterator<Item = &Lane> {
        self.prologue.iter().chain(&self.lanes)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = &Member> {
        self.all_lanes().flat_map(|lane| &lane.members)
    }

    /// Whether its teams can be parts of blocks of any size, `resident` of them on a multiprocessor,
    /// and go on to other work.
    pub(crate) fn can_share_blocks(&self, resident: u32, survey: &Survey<'_>) -> bool {
        self.all_lanes()
            .all(|lane| !lane.is_alone && lane.registers(survey) <= MAX_REGISTERS / resident)
    }

    /// The shared memory of each team.
    pub(crate) fn shared_bytes(&self) -> u32 {
        self.lanes
            .iter()
            .map(|lane| lane.size.shared_bytes)
            .max()
            .unwrap_or(0)
    }

    /// The threads of each block when it is a kernel of its own. A prologue is paid for in each
    /// block, so its blocks hold as many teams as one multiprocessor is given.
    pub(crate) fn threads(&self, machine: &Machine) -> u32 {
        match &self.prologue {
            Some(prologue) => prologue
                .team
                .max(self.team * self.teams_in(machine.multiprocessors)),
            None => self.team,
        }
    }

    /// How many of a resident kernel's blocks divide it among them.
    pub(crate) fn share_of(&self, blocks: u32) -> u32 {
        if self.is_everywhere { 1 } else { blocks }
    }

    /// The teams in each block when it has only so many blocks.
    pub(crate) fn teams_in(&self, blocks: u32) -> u32 {
        self.teams_within(MAX_THREADS)
            .min(self.blocks().div_ceil(blocks))
    }

    /// The most teams that fit in a block of so many threads.
    pub(crate) fn teams_within(&self, threads: u32) -> u32 {
        let free = MAX_SHARED_BYTES
            - self
                .prologue
                .as_ref()
                .map_or(0, |lane| lane.size.shared_bytes);
        let by_memory = free.checked_div(self.shared_bytes()).unwrap_or(u32::MAX);
        (threads / self.team)
            .min(by_memory)
            .min(cuweft_ptx::compose::MAX_TEAMS)
    }

    pub(crate) fn time(&self, machine: &Machine) -> f32 {
        let mut room = machine.room(self.threads(machine));
        room.resident *= self.teams_within(self.threads(machine));
        self.demand().time(self.blocks(), room)
            + self
                .prologue
                .as_ref()
                .map_or(0.0, |lane| lane.time(machine))
    }
}

impl Task {
    /// Visits this task and all those inside it.
    pub(crate) fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Task)) {
        visit(self);
        match self {
            Self::Kept(_) | Self::Join | Self::Stage(_) => {}
            Self::Conditional(_, bodies) => {
                bodies
                    .iter()
                    .flat_map(Schedule::one_pass)
                    .for_each(|item| item.task.walk(visit));
            }
            Self::Resident(_, tasks, _) => tasks.iter().for_each(|task| task.walk(visit)),
        }
    }

    pub(crate) fn for_each_stage_mut(&mut self, visit: &mut impl FnMut(&mut Stage)) {
        match self {
            Self::Kept(_) | Self::Join => {}
            Self::Stage(stage) => visit(stage),
            Self::Conditional(_, bodies) => (bodies.iter_mut())
                .flat_map(|body| &mut body.items)
                .for_each(|item| item.task.for_each_stage_mut(visit)),
            Self::Resident(_, tasks, _) => {
                (tasks.iter_mut()).for_each(|task| task.for_each_stage_mut(visit))
            }
        }
    }

    pub(crate) fn for_each_stage<'a>(&'a self, mut visit: impl FnMut(&'a Stage)) {
        self.walk(&mut |task| {
            if let Self::Stage(stage) = task {
                visit(stage);
            }
        });
    }

    /// The blocks of a resident kernel; one for any other task.
    pub(crate) fn resident_blocks(&self, machine: &Machine) -> u32 {
        let mut blocks = 1;
        if let Self::Resident(scope, ..) = self {
            self.for_each_stage(|stage| blocks = blocks.max(stage.blocks()));
            blocks = blocks.min(scope.blocks(machine));
        }
        blocks
    }

    /// The conditional nodes that it is or holds.
    pub(crate) fn conditionals(&self) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        self.walk(&mut |task| {
            if let Self::Conditional(node, _) = task {
                nodes.push(*node);
            }
        });
        nodes
    }

    /// Visits the stores whose memory it needs, inside its bodies too.
    pub(crate) fn for_each_store(&self, survey: &Survey<'_>, mut visit: impl FnMut(StoreId)) {
        self.walk(&mut |task| match task {
            Self::Kept(node) => survey.written[*node]
                .op
                .for_each_view(|view, _| visit(view.buffer.id())),
            Self::Stage(stage) => {
                for member in stage.members() {
                    let references = survey
                        .unit(member.node)
                        .code()
                        .call
                        .references
                        .iter()
                        .enumerate();
                    let placed =
                        references.filter(|(index, _)| member.needs_address(*index, survey));
                    placed.for_each(|(_, reference)| visit(store_of(&reference.target)));
                }
            }
            Self::Join | Self::Conditional(..) | Self::Resident(..) => {}
        });
    }
}
