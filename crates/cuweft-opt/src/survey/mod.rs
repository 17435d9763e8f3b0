//! What each written node is to the optimizer, and who uses each buffer.

pub(crate) mod kernels;
pub(crate) mod unit;

use std::borrow::Cow;

use cuweft_ir::verify::Verified;
use cuweft_ir::{
    Attributes, BodyId, Buffer, DeviceInfo, EdgeKind, Launch, MemoryKind, NodeId, Op, Reference,
    Target,
};
use cuweft_ptx::analysis::Obstacle;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cost::Machine;
use crate::passes::copies;
use crate::plan::history::History;
use crate::{Options, Pass};
use kernels::Call;
use unit::{StoreId, Touch, Unit};

/// The most static shared memory that a kernel may declare.
pub(crate) const MAX_SHARED_BYTES: u32 = 48 << 10;

/// A temporary with more readers than this is not searched for stores that none of them reads.
const MAX_READERS: usize = 1024;

pub(crate) enum Role<'a> {
    /// It runs as written, and nothing moves across it.
    Wall(Why),
    Unit(Unit<'a>),
    /// A unit whose results nothing reads.
    Dead(Unit<'a>),
    /// It only orders its neighbours.
    Nothing,
}

/// Why a node is a wall.
#[derive(Clone, Debug)]
pub(crate) enum Why {
    Kind,
    NoPtx,
    Code(Obstacle),
    Because(&'static str),
    Refused(String),
}

impl Why {
    pub(crate) fn text(&self) -> Cow<'static, str> {
        match self {
            Self::Kind => "nothing moves across a node of its kind".into(),
            Self::NoPtx => "its kernel has no PTX to read; load it from PTX or CUDA C++".into(),
            Self::Code(obstacle) => obstacle.to_string().into(),
            Self::Because(reason) => (*reason).into(),
            Self::Refused(error) => {
                format!("the device refused the kernel generated for it: {error}").into()
            }
        }
    }
}

/// Who uses a buffer or a condition. Walls count as reading and writing all that they are given.
#[derive(Default)]
pub(crate) struct Store {
    pub buffer: Option<Buffer>,
    pub readers: Vec<NodeId>,
    pub writers: Vec<NodeId>,
    /// Whether a unit writes it.
    pub changes: bool,
    /// Whether its address may be kept, for a wall to use later.
    pub escapes: bool,
    /// For a temporary, which nothing outside the graph sees: the body that allocates it.
    pub home: Option<BodyId>,
    pub free: Option<NodeId>,
}

impl Store {
    /// Whether its readers and writers are all there are.
    pub(crate) fn is_private(&self) -> bool {
        self.home.is_some() && !self.escapes
    }

    /// A temporary was written a moment ago, so the cache has it.
    pub(crate) fn is_lasting(&self) -> bool {
        self.home.is_none() && !self.is_on_host()
    }

    pub(crate) fn is_on_host(&self) -> bool {
        self.buffer
            .as_ref()
            .is_some_and(|buffer| buffer.kind != MemoryKind::Device)
    }
}

pub(crate) struct Survey<'a> {
    pub written: &'a Verified,
    pub options: &'a Options,
    pub history: &'a History,
    pub machine: Machine,
    pub roles: Vec<Role<'a>>,
    pub stores: FxHashMap<StoreId, Store>,
    /// Whether the graph uses so much memory that the cache forgets it between launches.
    pub outgrows_cache: bool,
}

impl<'a> Survey<'a> {
    pub(crate) fn new(
        written: &'a Verified,
        options: &'a Options,
        device: &DeviceInfo,
        history: &'a History,
    ) -> Self {
        let _span = tracing::trace_span!("survey").entered();
        let mut survey = Self {
            written,
            options,
            history,
            machine: Machine::new(device, options),
            roles: Vec::new(),
            stores: FxHashMap::default(),
            outgrows_cache: false,
        };
        survey
            .roles
            .resize_with(written.node_slots(), || Role::Nothing);
        kernels::read_ahead(written);
        let special = ends_of_special_edges(written);
        for body in written.bodies() {
            for &id in written.order().nodes_in(body) {
                let role = survey.role(id, device, &special);
                survey.record(id, &role);
                survey.roles[id.index()] = role;
            }
        }
        survey.find_temporaries();
        survey.outgrows_cache = survey.lasting_bytes() > survey.machine.cache_bytes / 2;
        survey
    }

    pub(crate) fn lasting_bytes(&self) -> u64 {
        let lasting = self.stores.values().filter(|store| store.is_lasting());
        let buffers = lasting.filter_map(|store| store.buffer.as_ref());
        buffers.map(|buffer| buffer.bytes).sum()
    }

    pub(crate) fn unit(&self, id: NodeId) -> &Unit<'a> {
        match &self.roles[id.index()] {
            Role::Unit(unit) => unit,
            Role::Wall(_) | Role::Dead(_) | Role::Nothing => {
                unreachable!("{id} was scheduled as a unit")
            }
        }
    }

    /// A unit's touches of the stores that some unit writes. No others can conflict.
    pub(crate) fn contested<'b>(&'b self, unit: &'b Unit<'_>) -> impl Iterator<Item = &'b Touch> {
        (unit.touches.iter()).filter(|touch| self.stores[&touch.store].changes)
    }

    pub(crate) fn runs(&self, pass: Pass) -> bool {
        self.options.runs(pass)
    }

    pub(crate) fn position(&self, id: NodeId) -> usize {
        self.written.order().position(id)
    }

    /// Whether the written edges lead from one node of a body to another.
    pub(crate) fn precedes(&self, earlier: NodeId, later: NodeId) -> bool {
        self.position(earlier) < self.position(later)
            && self.written.order().precedes(self.written, earlier, later)
    }

    fn role(&self, id: NodeId, device: &DeviceInfo, special: &FxHashSet<NodeId>) -> Role<'a> {
        let (written, wall) = (self.written, |reason| Role::Wall(Why::Because(reason)));
        let (node, slack) = (&written[id], self.history.slack(id));
        match &node.op {
            _ if let Some(why) = &slack.wall => Role::Wall(why.clone()),
            Op::Empty | Op::Alloc(_) => Role::Nothing,
            Op::Free(buffer) if buffer.is_graph_buffer() => Role::Nothing,
            op if !op.kind().can_be_disabled() => Role::Wall(Why::Kind),
            _ if special.contains(&id) => {
                wall("it has a programmatic or launch-order edge of its own")
            }
            _ if !node.enabled => wall("it is disabled, and may be enabled again"),
            op if op.is_no_op() => Role::Nothing,
            op if op.device() != Some(device.id) => {
                wall("it runs on another device than the graph")
            }
            Op::Kernel(launch) => self.kernel_role(id, launch),
            op => Role::Unit(match copies::as_kernel(op, self.options) {
                Ok(call) => Unit::of_call(id, call, slack),
                Err(reason) => Unit::of_transfer(id, op, reason),
            }),
        }
    }

    fn kernel_role(&self, id: NodeId, launch: &'a Launch) -> Role<'a> {
        let wall = |reason| Role::Wall(Why::Because(reason));
        if launch.attributes.footprint.is_some() {
            let sets_condition = |one: &Reference| matches!(one.target, Target::Condition(_));
            let is_plain = !launch.attributes.cooperative
                && !launch.references.iter().any(sets_condition)
                && self.history.slack(id).views.is_empty();
            return match is_plain {
                true => Role::Unit(Unit::of_promise(id, launch)),
                false => wall("it is cooperative, sets a condition or has a view that slides"),
            };
        }
        let call = match Call::of(launch) {
            Ok(call) => call,
            Err(obstacle) => return Role::Wall(obstacle.map_or(Why::NoPtx, Why::Code)),
        };
        if let Some(obstacle) = call.known.code.obstacle() {
            return Role::Wall(Why::Code(obstacle.clone()));
        }
        if launch.attributes.cooperative || launch.attributes.cluster.is_some() {
            return wall("it is a cooperative or cluster launch");
        }
        let shared_bytes = call
            .known
            .code
            .shared_layout(launch.shape.shared_bytes)
            .bytes;
        let mut unit = Unit::of_call(id, call, self.history.slack(id));
        let footprint = &unit.code().footprint;
        if footprint.touches_elsewhere || footprint.touches_variables {
            return wall(
                "it may use a pointer that it loads or is given as a number; pass views instead",
            );
        }
        let threads = launch
            .shape
            .blocks()
            .saturating_mul(launch.shape.threads_per_block());
        unit.stays = match () {
            () if launch.attributes != Attributes::default() => {
                Some("it has launch attributes of its own")
            }
            () if shared_bytes > MAX_SHARED_BYTES.into() => {
                Some("it has more than 48 KiB of shared memory")
            }
            () if threads > 1 << 30 => Some("it has more than 2^30 threads"),
            () => None,
        };
        Role::Unit(unit)
    }

    fn record(&mut self, id: NodeId, role: &Role<'_>) {
        let (op, is_wall) = (&self.written[id].op, matches!(role, Role::Wall(_)));
        let once = |list: &mut Vec<NodeId>| list.extend((list.last() != Some(&id)).then_some(id));
        let as_wall = |store: &mut Store| {
            once(&mut store.readers);
            once(&mut store.writers);
            store.escapes |= matches!(op, Op::Kernel(_));
        };
        op.for_each_view(|view, _| {
            let store = self.stores.entry(view.buffer.id()).or_default();
            store.buffer.get_or_insert_with(|| view.buffer.clone());
            if is_wall {
                as_wall(store);
            }
        });
        op.for_each_condition(|condition| {
            let store = self.stores.entry(condition.id()).or_default();
            if is_wall && matches!(op, Op::Kernel(_)) {
                as_wall(store);
            }
        });
        let Role::Unit(unit) = role else { return };
        for touch in &unit.touches {
            let store = self.stores.entry(touch.store).or_default();
            store.changes |= touch.writes();
            touch.reads().then(|| once(&mut store.readers));
            touch.writes().then(|| once(&mut store.writers));
        }
        let Some(traced) = &unit.traced else { return };
        for (index, (_, reference)) in traced.call.pointers().enumerate() {
            let store = self.stores.entry(store_of(&reference.target)).or_default();
            store.escapes |= traced.footprint.leaks.contains(index);
        }
    }

    fn find_temporaries(&mut self) {
        for (id, node) in self.written.nodes() {
            if let Op::Free(buffer) = &node.op {
                self.stores.entry(buffer.id()).or_default().free = Some(id);
            }
        }
        for (id, node) in self.written.nodes() {
            if let Op::Alloc(buffer) = &node.op {
                let (store, body) = (
                    self.stores.entry(buffer.id()).or_default(),
                    self.written.body_of(id),
                );
                let is_temporary =
                    buffer.placed().is_none() && (store.free.is_some() || body != BodyId::ROOT);
                store.buffer = Some(buffer.clone());
                store.home = is_temporary.then_some(body);
            }
        }
    }

    /// Whether anything but the `ignored` nodes may read what `writer` puts in a store.
    pub(crate) fn is_read_later(
        &self,
        store: &Store,
        writer: NodeId,
        ignored: impl Fn(NodeId) -> bool,
    ) -> bool {
        // In its own body a temporary starts afresh on each pass, so earlier nodes see nothing.
        let home = store
            .home
            .filter(|&home| home == self.written.body_of(writer));
        let is_earlier = |reader| {
            let beside = home.and_then(|home| self.written.lift(reader, home));
            beside.is_some_and(|beside| self.position(beside) < self.position(writer))
        };
        !store.is_private()
            || store.readers.len() > MAX_READERS
            || store
                .readers
                .iter()
                .rev()
                .any(|&reader| !ignored(reader) && !is_earlier(reader))
    }
}

fn ends_of_special_edges(written: &Verified) -> FxHashSet<NodeId> {
    let edges = written
        .nodes()
        .flat_map(|(to, _)| written.inputs(to).iter().map(move |edge| (edge, to)));
    edges
        .filter(|(edge, _)| edge.kind != EdgeKind::Full)
        .flat_map(|(edge, to)| [edge.from, to])
        .collect()
}

pub(crate) fn store_of(target: &Target) -> StoreId {
    match target {
        Target::View(view) | Target::Object { view, .. } => view.buffer.id(),
        Target::Condition(condition) => condition.id(),
    }
}
