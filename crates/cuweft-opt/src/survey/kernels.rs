//! What is known of each kernel, worked out once and kept with it.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cuweft_ir::{Graph, Kernel, Launch, Op, Reference, Shape, Target, View};
use cuweft_ptx::analysis::{Analysis, Obstacle, Summary};
use cuweft_ptx::footprint::{Footprint, Inputs, KNOWN_ALIGNMENT};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::parallel;
use crate::plan::history::Slack;

/// The most footprints kept for one kernel.
const MAX_FOOTPRINTS: usize = 1024;

/// The most launches of one kernel whose footprints are worked out ahead.
const SHAPES_READ_AHEAD: usize = 8;

type Offsets = SmallVec<[u32; 8]>;

/// What stays with a kernel.
#[derive(Default)]
struct Notes {
    /// The first of its summaries, which is nearly always the only one.
    usual: OnceLock<(Offsets, Summary)>,
    known: OnceLock<Result<Known, Opaque>>,
}

impl Notes {
    fn of(kernel: &Kernel) -> &Self {
        let notes = kernel.analysis.get_or_init(|| Box::<Self>::default());
        notes.downcast_ref().expect("only this crate sets it")
    }
}

/// What any launch with the same kernel and pointers may do.
pub(crate) fn summary(launch: &Launch) -> Summary {
    let offsets = pointers(&launch.references).map(|(_, reference)| reference.at);
    Summaries::of(&launch.kernel).with_pointers_at(offsets)
}

/// One kernel's summaries, for asking about many launches.
pub(crate) struct Summaries<'a>(&'a Kernel, &'a Notes);

impl<'a> Summaries<'a> {
    pub(crate) fn of(kernel: &'a Kernel) -> Self {
        Self(kernel, Notes::of(kernel))
    }

    #[inline]
    pub(crate) fn with_pointers_at(&self, offsets: impl Iterator<Item = u32> + Clone) -> Summary {
        let Self(kernel, notes) = self;
        let work_out = || {
            Known::of(kernel).map_or(Summary::UNKNOWN, |known| {
                let mut summaries = known.summaries.lock();
                let entry = summaries.entry(offsets.clone().collect());
                *entry.or_insert_with_key(|pointers| known.code.summary(pointers))
            })
        };
        match (notes.usual).get_or_init(|| (offsets.clone().collect(), work_out())) {
            (usual, summary) if offsets.clone().eq(usual.iter().copied()) => *summary,
            _ => work_out(),
        }
    }
}

/// Takes over the [`summary`] that an earlier process worked out, so that no code need be read.
pub(crate) fn recall_summary(launch: &Launch, summary: Summary) {
    let offsets = pointers(&launch.references).map(|(_, reference)| reference.at);
    (Notes::of(&launch.kernel).usual).get_or_init(|| (offsets.collect(), summary));
}

/// The references that footprints number as pointers. An empty view may have any address.
fn pointers(references: &[Reference]) -> impl Iterator<Item = (usize, &Reference)> + Clone {
    (references.iter().enumerate()).filter(|(_, reference)| !is_empty_view(reference))
}

pub(crate) struct Known {
    pub name: String,
    pub code: Arc<Analysis>,
    /// The argument bytes that footprints depend on.
    pub steering: Vec<Range<usize>>,
    /// Whether they depend on the low bits of its pointers too.
    pub tests_alignment: bool,
    summaries: Mutex<FxHashMap<Offsets, Summary>>,
    footprints: Mutex<FxHashMap<Question, Arc<Footprint>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Question {
    shape: Shape,
    pointers: Offsets,
    low_bits: SmallVec<[Option<u8>; 8]>,
    steering: SmallVec<[u8; 64]>,
    changing: Vec<Range<usize>>,
}

/// Why a kernel's accesses are unknown; `None` if it has no PTX.
pub(crate) type Opaque = Option<Obstacle>;

impl Known {
    pub(crate) fn analyse(module: &Arc<cuweft_ptx::Module>, name: &str) -> Result<Self, Opaque> {
        let _span = tracing::trace_span!("analyse", name).entered();
        let code = Arc::new(Analysis::of(module, module.kernel(name).ok_or(None)?)?);
        let mut steering: Vec<_> = code.steering_arguments().collect();
        steering.sort_unstable_by_key(|bytes| bytes.start);
        steering.dedup();
        Ok(Self {
            name: name.to_owned(),
            steering,
            tests_alignment: code.tests_alignment(),
            code,
            summaries: Mutex::default(),
            footprints: Mutex::default(),
        })
    }

    fn of(kernel: &Kernel) -> Result<&Self, Opaque> {
        let analyse = || Self::analyse(kernel.module.ptx.as_ref().ok_or(None)?, &kernel.name);
        let known = Notes::of(kernel).known.get_or_init(analyse);
        known.as_ref().map_err(Clone::clone)
    }
}

/// Reads the kernels that a graph is the first to use, side by side.
pub(crate) fn read_ahead(written: &Graph) {
    let mut unread: FxHashMap<&Kernel, SmallVec<[&Launch; 4]>> = FxHashMap::default();
    for (_, node) in written.nodes() {
        if let Op::Kernel(launch) = &node.op
            && Notes::of(&launch.kernel).known.get().is_none()
            && launch.kernel.module.ptx.is_some()
            && !node.op.is_no_op()
        {
            let launches = unread.entry(&launch.kernel).or_default();
            if launches.len() < SHAPES_READ_AHEAD
                && launches.iter().all(|other| other.shape != launch.shape)
            {
                launches.push(launch);
            }
        }
    }
    let read = |launch| {
        if let Ok(call) = Call::of(launch)
            && call.known.code.obstacle().is_none()
        {
            call.footprint(&Slack::default());
        }
    };
    // The longest go first, since they decide when all are done.
    let mut unread = Vec::from_iter(unread);
    unread.sort_by_cached_key(|(kernel, _)| Reverse(statements(kernel)));
    let launches = unread.into_iter().flat_map(|(_, launches)| launches);
    parallel::with_helpers(read, |submit| launches.for_each(submit));
}

fn statements(kernel: &Kernel) -> Option<usize> {
    let function = kernel.module.ptx.as_ref()?.kernel(&kernel.name)?;
    function.body.as_ref().map(Vec::len)
}

/// A launch of a known kernel: a written one, or one that does the work of a copy or a fill.
pub(crate) struct Call<'a> {
    pub known: &'a Known,
    pub shape: Shape,
    pub arguments: Cow<'a, [u8]>,
    pub references: Cow<'a, [Reference]>,
}

impl<'a> Call<'a> {
    pub(crate) fn of(launch: &'a Launch) -> Result<Self, Opaque> {
        Ok(Self {
            known: Known::of(&launch.kernel)?,
            shape: launch.shape,
            arguments: Cow::Borrowed(&launch.arguments),
            references: Cow::Borrowed(&launch.references),
        })
    }

    /// Its references that footprints number as pointers, each with its place among all.
    pub(crate) fn pointers(&self) -> impl Iterator<Item = (usize, &Reference)> {
        pointers(&self.references)
    }

    /// Where the argument byte `at` went, given where each parameter did.
    pub(crate) fn place_of(&self, at: u32, places: &[u32]) -> Option<u32> {
        self.known
            .code
            .parameters()
            .zip(places)
            .find_map(|((parameter, _), place)| {
                let within = at.checked_sub(parameter.offset as u32)?;
                (within < parameter.size as u32).then_some(place + within)
            })
    }

    /// A footprint that holds whatever changes within `slack`.
    pub(crate) fn footprint(&self, slack: &Slack) -> Arc<Footprint> {
        let unplaced = self
            .references
            .iter()
            .filter(|reference| is_empty_view(reference));
        let unplaced = unplaced.map(|reference| reference.at as usize..reference.at as usize + 8);
        let changing: Vec<_> = slack.bytes.iter().cloned().chain(unplaced).collect();
        let steering = self.known.steering.iter().flat_map(Clone::clone);
        let fixed = steering.filter(|at| !changing.iter().any(|range| range.contains(at)));
        let known_bits = |(index, reference): (usize, &Reference)| match &reference.target {
            Target::View(view) if !slack.views.contains(&index) => Some(low_bits(view)),
            _ => None,
        };
        let question = Question {
            shape: self.shape,
            low_bits: self
                .pointers()
                .filter(|_| self.known.tests_alignment)
                .map(known_bits)
                .collect(),
            pointers: self.pointers().map(|(_, reference)| reference.at).collect(),
            steering: fixed
                .filter_map(|at| self.arguments.get(at).copied())
                .collect(),
            changing,
        };
        if let Some(known) = self.known.footprints.lock().get(&question) {
            return Arc::clone(known);
        }
        let _span = tracing::trace_span!("footprint", name = self.known.name).entered();
        let footprint = Arc::new(self.known.code.footprint(&Inputs {
            grid: self.shape.grid,
            block: self.shape.block,
            arguments: &self.arguments,
            pointers: &question.pointers,
            low_bits: &question.low_bits,
            changing: &question.changing,
        }));
        let mut footprints = self.known.footprints.lock();
        if footprints.len() == MAX_FOOTPRINTS {
            footprints.clear();
        }
        footprints.insert(question, Arc::clone(&footprint));
        footprint
    }
}

/// The view's address modulo [`KNOWN_ALIGNMENT`]. Graph buffers are aligned to more than that.
pub(crate) fn low_bits(view: &View) -> u8 {
    ((view.buffer.placed().map_or(0, |placed| placed.address) + view.offset)
        % KNOWN_ALIGNMENT as u64) as u8
}

fn is_empty_view(reference: &Reference) -> bool {
    matches!(&reference.target, Target::View(view) if view.bytes == 0)
}
