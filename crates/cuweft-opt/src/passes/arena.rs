//! Arena: places temporaries by lifetime.
//!
//! A temporary takes over memory whose last users already come before its own. Only to stay within
//! the budget does it take other memory, and the edges that make that safe are added.

use std::collections::BTreeMap;

use cuweft_ir::{Arena, BodyId, Buffer, DeviceId, MemoryKind, Op, Storage};
use rustc_hash::FxHashMap;

use crate::Pass;
use crate::schedule::{Input, Schedule, Task};
use crate::survey::unit::StoreId;
use crate::survey::{Role, Survey};

/// How many free ranges are tried for each temporary.
const MAX_TRIED: usize = 32;

/// How much memory temporaries may take.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    peak: u64,
    bytes: u64,
}

impl Budget {
    /// A tenth more than their peak in written order, or 64 MiB if that is more.
    pub(crate) fn of(survey: &Survey<'_>) -> Self {
        let peak = written_peak(survey.written, BodyId::ROOT);
        Self {
            peak,
            bytes: (peak + peak / 10).max(64 << 20),
        }
    }

    pub(crate) fn spare(self) -> u64 {
        self.bytes - self.peak
    }
}

/// The most memory that a body's graph buffers take at once when its nodes run in written order.
pub(crate) fn written_peak(written: &cuweft_ir::verify::Verified, body: BodyId) -> u64 {
    let (mut live, mut peak) = (0u64, 0);
    for &id in written.order().nodes_in(body) {
        let op = &written[id].op;
        match op {
            Op::Alloc(buffer) => live += padded(buffer),
            Op::Free(buffer) if buffer.is_graph_buffer() => {
                live = live.saturating_sub(padded(buffer))
            }
            _ => {}
        }
        let inside = op
            .bodies()
            .iter()
            .map(|&inner| written_peak(written, inner))
            .max();
        peak = peak.max(live + inside.unwrap_or(0));
    }
    peak
}

fn padded(buffer: &Buffer) -> u64 {
    buffer.bytes.next_multiple_of(Arena::ALIGNMENT)
}

/// The arenas of a plan. The first is on the main device.
pub(crate) struct Placement(pub Vec<Arena>);

impl Placement {
    /// Memory that only the plan knows of.
    pub(crate) fn scratch(&mut self, name: &str, bytes: u64) -> Buffer {
        let main = &mut self.0[0];
        let buffer = scratch(main.device, name, bytes);
        main.offsets.push((buffer.clone(), main.bytes));
        main.bytes += padded(&buffer);
        buffer
    }
}

pub(crate) fn scratch(device: DeviceId, name: &str, bytes: u64) -> Buffer {
    let storage = Storage::Graph {
        peers: Vec::new(),
        pinned: Default::default(),
    };
    let buffer = Buffer::with_storage(device, MemoryKind::Device, bytes, storage);
    buffer.name.get_or_init(|| name.to_owned());
    buffer
}

pub(crate) fn alone(buffer: &Buffer) -> Arena {
    Arena {
        device: buffer.device,
        kind: buffer.kind,
        bytes: buffer.bytes,
        offsets: vec![(buffer.clone(), 0)],
    }
}

pub(crate) fn place(survey: &Survey<'_>, schedule: &mut Schedule, budget: Budget) -> Placement {
    let mut placer = Placer {
        survey,
        budget,
        others: Vec::new(),
    };
    let Layout { bytes, offsets } = placer.body(schedule, BodyId::ROOT);
    placer.others.insert(
        0,
        Arena {
            device: survey.machine.device,
            kind: MemoryKind::Device,
            bytes,
            offsets,
        },
    );
    Placement(placer.others)
}

#[derive(Default)]
struct Layout {
    bytes: u64,
    offsets: Vec<(Buffer, u64)>,
}

/// A temporary, or all those of a conditional's bodies.
struct Tenant {
    layout: Layout,
    /// The items that use it, in order.
    users: Vec<usize>,
    /// If its address may have been kept, the last wall that may use it.
    haunted_until: Option<usize>,
}

/// Free memory.
#[derive(Clone, Default)]
struct Vacancy {
    bytes: u64,
    /// The last item that may have used it.
    last: usize,
    /// Items that all others that did come before; `None` if those are unknown.
    users: Option<Vec<usize>>,
}

struct Placer<'a> {
    survey: &'a Survey<'a>,
    budget: Budget,
    others: Vec<Arena>,
}

impl Placer<'_> {
    fn body(&mut self, schedule: &mut Schedule, body: BodyId) -> Layout {
        let tenants = self.tenants(schedule, body);
        let settled = settled(schedule);
        let mut heap = Heap::default();
        let mut leaving: BTreeMap<usize, Vec<(u64, Vacancy)>> = BTreeMap::new();
        let mut layout = Layout::default();
        for tenant in tenants {
            while let Some(entry) = leaving
                .first_entry()
                .filter(|entry| *entry.key() < tenant.users[0])
            {
                entry
                    .remove()
                    .into_iter()
                    .for_each(|(offset, vacancy)| heap.release(offset, vacancy, &settled));
            }
            let bytes = tenant.layout.bytes;
            let safe_below = tenant
                .users
                .iter()
                .map(|&user| settled[user])
                .min()
                .unwrap_or(0);
            let is_over_budget = heap.end + bytes > self.budget.bytes;
            let (offset, previous) = (heap.reuse(bytes, |vacancy| vacancy.last < safe_below))
                .or_else(|| heap.reuse(bytes, |vacancy| is_over_budget && vacancy.users.is_some()))
                .unwrap_or_else(|| heap.grow(bytes));
            for &user in &tenant.users {
                let unordered = previous.iter().filter(|&&earlier| earlier >= settled[user]);
                let inputs = &mut schedule.items[user].inputs;
                unordered.for_each(|&from| {
                    inputs.extend(
                        (!inputs.iter().any(|input| input.from == from))
                            .then_some(Input::full(from)),
                    )
                });
            }
            layout.offsets.extend(
                tenant
                    .layout
                    .offsets
                    .into_iter()
                    .map(|(buffer, at)| (buffer, offset + at)),
            );
            let last = tenant.users[tenant.users.len() - 1].max(tenant.haunted_until.unwrap_or(0));
            let users = Some(tenant.users).filter(|_| tenant.haunted_until.is_none());
            if self.survey.runs(Pass::Arena) {
                leaving
                    .entry(last)
                    .or_default()
                    .push((offset, Vacancy { bytes, last, users }));
            }
        }
        Layout {
            bytes: heap.end,
            ..layout
        }
    }

    /// In the order of their first use.
    fn tenants(&mut self, schedule: &mut Schedule, body: BodyId) -> Vec<Tenant> {
        let survey = self.survey;
        let walls = walls(schedule, survey);
        let mut tenants: Vec<Tenant> = Vec::new();
        let mut places: FxHashMap<StoreId, Option<usize>> = FxHashMap::default();
        for (index, item) in schedule.items.iter_mut().enumerate() {
            if let Task::Conditional(node, bodies) = &mut item.task {
                let mut layout = Layout::default();
                for (inner, &id) in bodies.iter_mut().zip(survey.written[*node].op.bodies()) {
                    let inner = self.body(inner, id);
                    layout.bytes = layout.bytes.max(inner.bytes);
                    layout.offsets.extend(inner.offsets);
                }
                let tenant = Tenant {
                    layout,
                    users: vec![index],
                    haunted_until: None,
                };
                tenants.extend(Some(tenant).filter(|tenant| tenant.layout.bytes > 0));
            }
            item.task.for_each_store(survey, |id| {
                let store = &survey.stores[&id];
                let Some(buffer) = store
                    .buffer
                    .as_ref()
                    .filter(|buffer| store.home == Some(body) && buffer.bytes > 0)
                else {
                    return;
                };
                let place = places.entry(id).or_insert_with(|| {
                    if (buffer.device, buffer.kind) != (survey.machine.device, MemoryKind::Device) {
                        self.others.push(alone(buffer));
                        return None;
                    }
                    let freed_at = store.free.map_or(usize::MAX, |free| survey.position(free));
                    let earlier = walls
                        .partition_point(|wall| wall.0 < freed_at)
                        .checked_sub(1);
                    let haunted_until = earlier.map(|wall| walls[wall].1).filter(|_| store.escapes);
                    let layout = Layout {
                        bytes: padded(buffer),
                        offsets: vec![(buffer.clone(), 0)],
                    };
                    tenants.push(Tenant {
                        layout,
                        users: Vec::new(),
                        haunted_until,
                    });
                    Some(tenants.len() - 1)
                });
                if let Some(users) = place.map(|place| &mut tenants[place].users) {
                    users.extend((users.last() != Some(&index)).then_some(index));
                }
            });
        }
        tenants
    }
}

/// Each wall's written position, with the last item among the walls up to it.
fn walls(schedule: &Schedule, survey: &Survey<'_>) -> Vec<(usize, usize)> {
    let wall = |(index, item): (usize, &crate::schedule::Item)| match item.task {
        Task::Kept(node) | Task::Conditional(node, _)
            if matches!(survey.roles[node.index()], Role::Wall(_)) =>
        {
            Some((survey.position(node), index))
        }
        _ => None,
    };
    let mut walls: Vec<_> = schedule.items.iter().enumerate().filter_map(wall).collect();
    walls.sort_unstable();
    (1..walls.len()).for_each(|next| walls[next].1 = walls[next].1.max(walls[next - 1].1));
    walls
}

/// For each item, a number of first items that are all sure to finish before it starts.
pub(super) fn settled(schedule: &Schedule) -> Vec<usize> {
    let mut settled: Vec<usize> = Vec::new();
    let (mut is_last, mut last_ones) = (Vec::new(), 0);
    // Items that come before nothing yet; an item that follows them all follows everything.
    for (index, item) in schedule.items.iter().enumerate() {
        let finished = item
            .inputs
            .iter()
            .filter(|input| input.kind == cuweft_ir::EdgeKind::Full);
        let mut below = 0;
        for &Input { from, .. } in finished {
            last_ones -= usize::from(std::mem::take(&mut is_last[from]));
            below = below.max(settled[from] + usize::from(settled[from] == from));
        }
        settled.push(if last_ones == 0 { index } else { below });
        is_last.push(true);
        last_ones += 1;
    }
    settled
}

#[derive(Default)]
struct Heap {
    end: u64,
    vacancies: BTreeMap<u64, Vacancy>,
}

impl Heap {
    fn grow(&mut self, bytes: u64) -> (u64, Vec<usize>) {
        self.end += bytes;
        (self.end - bytes, Vec::new())
    }

    /// The offset of the tightest allowed vacancy, and its known users. The last one may grow.
    fn reuse(
        &mut self,
        bytes: u64,
        is_allowed: impl Fn(&Vacancy) -> bool,
    ) -> Option<(u64, Vec<usize>)> {
        let tried = self
            .vacancies
            .iter()
            .rev()
            .take(MAX_TRIED)
            .filter(|(_, vacancy)| is_allowed(vacancy));
        let fitting = tried.filter(|(offset, vacancy)| {
            vacancy.bytes >= bytes || **offset + vacancy.bytes == self.end
        });
        let offset = *fitting
            .min_by_key(|(offset, vacancy)| (vacancy.bytes < bytes, vacancy.bytes, **offset))?
            .0;
        let vacancy = self.vacancies.remove(&offset)?;
        if vacancy.bytes > bytes {
            self.vacancies.insert(
                offset + bytes,
                Vacancy {
                    bytes: vacancy.bytes - bytes,
                    ..vacancy.clone()
                },
            );
        }
        self.end = self.end.max(offset + bytes);
        Some((offset, vacancy.users.unwrap_or_default()))
    }

    /// Joins it to its neighbours, unless that would leave too many users to order a tenant after.
    fn release(&mut self, mut offset: u64, mut vacancy: Vacancy, settled: &[usize]) {
        let before = self.vacancies.range(..offset).next_back();
        let before = before
            .filter(|(start, before)| **start + before.bytes == offset)
            .map(|(start, _)| *start);
        for start in before.into_iter().chain([offset + vacancy.bytes]) {
            if let Some(joined) = self
                .vacancies
                .get(&start)
                .and_then(|other| vacancy.join(other, settled))
            {
                self.vacancies.remove(&start);
                (offset, vacancy) = (offset.min(start), joined);
            }
        }
        self.vacancies.insert(offset, vacancy);
    }
}

impl Vacancy {
    fn join(&self, other: &Self, settled: &[usize]) -> Option<Self> {
        let last = self.last.max(other.last);
        let mut users = self
            .users
            .as_deref()
            .zip(other.users.as_deref())
            .map(|(own, theirs)| [own, theirs].concat());
        if let Some(users) = &mut users {
            users.retain(|&user| user >= settled[last]);
            users.sort_unstable();
            users.dedup();
        }
        let is_few = users.as_ref().is_none_or(|users| users.len() <= MAX_TRIED);
        is_few.then_some(Self {
            bytes: self.bytes + other.bytes,
            last,
            users,
        })
    }
}
