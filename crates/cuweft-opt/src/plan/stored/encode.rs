//! Turns a plan into an entry.

use std::borrow::Cow;

use cuweft_ir::{Arena, Buffer, Launch, Node, NodeId, Op, Reference, Target};
use rustc_hash::FxHashMap;

use super::entry::{Call, Code, Entry, Grip, Number, Work};
use super::key::Subject;
use crate::plan::{Hold, Plan};
use crate::survey::kernels::summary;
use crate::survey::unit::StoreId;

/// `plan` is the subject's, and has followed no change.
pub(super) fn encode(plan: &Plan, subject: &Subject<'_>) -> Option<Vec<u8>> {
    let codes: Vec<_> = (plan.generated.iter())
        .map(|generated| Code {
            name: &generated.kernel.name,
            ptx: &generated.ptx,
            threads: generated.threads,
            resident: generated.resident(subject.devices),
        })
        .collect();
    postcard::to_allocvec(&(codes, Writer::new(plan, subject).entry(subject)?)).ok()
}

struct Writer<'a> {
    plan: &'a Plan,
    numbers: FxHashMap<StoreId, Number>,
    scratch: Vec<&'a Buffer>,
    /// The place of each generated kernel, by its id.
    kernels: FxHashMap<u64, usize>,
}

impl<'a> Writer<'a> {
    fn new(plan: &'a Plan, subject: &Subject<'_>) -> Self {
        let ids = subject.stores.iter().map(|store| store.id());
        let mut numbers: FxHashMap<_, _> = ids.zip(0..).collect();
        let placed = plan.arenas.iter().flat_map(|arena| &arena.offsets);
        let mut scratch: Vec<_> = placed.map(|(buffer, _)| buffer).collect();
        scratch.retain(|buffer| !numbers.contains_key(&buffer.id()));
        numbers.extend((scratch.iter().map(|buffer| buffer.id())).zip(numbers.len() as Number..));
        let kernels = plan.generated.iter().map(|generated| generated.kernel.id());
        Self {
            plan,
            numbers,
            scratch,
            kernels: kernels.zip(0..).collect(),
        }
    }

    fn entry(&self, subject: &Subject<'_>) -> Option<Entry<'a>> {
        let (plan, number) = (self.plan, |id: StoreId| self.numbers[&id]);
        let graph = &plan.graph;
        let scratch = |buffer: &&'a Buffer| Some((buffer.name.get()?.as_str(), buffer.bytes));
        let arena = |arena: &Arena| {
            let offsets = arena
                .offsets
                .iter()
                .map(|(buffer, at)| (number(buffer.id()), *at));
            (arena.bytes, offsets.collect())
        };
        let body = |id| {
            graph
                .body(id)
                .conditions
                .iter()
                .map(|one| number(one.id()))
                .collect()
        };
        let node = |(id, node): (_, &'a Node)| {
            Some((
                graph.body_of(id),
                graph.inputs(id).into(),
                self.work(id, &node.op)?,
            ))
        };
        let grip = |hold: &Hold| match hold {
            Hold::Nothing => Grip::Nothing,
            Hold::Footprint(guard) => Grip::Footprint(guard.written.clone()),
            Hold::Everything(_) => Grip::Everything,
        };
        Some(Entry {
            scratch: self.scratch.iter().map(scratch).collect::<Option<_>>()?,
            arenas: plan.arenas.iter().map(arena).collect(),
            bodies: graph.bodies().map(body).collect(),
            nodes: graph.nodes().map(node).collect::<Option<_>>()?,
            blamed: Cow::Borrowed(&plan.blamed),
            destinations: Cow::Borrowed(&plan.destinations),
            holds: plan.holds.iter().map(grip).collect(),
            tied: plan.aliases.tied.iter().copied().map(number).collect(),
            tabled: Cow::Borrowed(&plan.tabled),
            report: Cow::Borrowed(plan.report.as_ref().ok()?),
            summaries: subject.launches.iter().copied().map(summary).collect(),
        })
    }

    fn work(&self, id: NodeId, op: &'a Op) -> Option<Work<'a>> {
        let is_made = self.plan.blamed.contains_key(&id);
        match (is_made, &self.plan.origins[id.index()][..], op) {
            (false, [], Op::Empty) => Some(Work::Join),
            (false, &[written], op) => Some(Work::Written(written, op.bodies().to_vec())),
            (true, _, Op::Fill(fill)) => Some(Work::Fill(
                self.numbers[&fill.to.buffer.id()],
                &fill.element,
            )),
            (true, _, Op::Kernel(launch)) => self.call(launch).map(Work::Launch),
            _ => None,
        }
    }

    /// `None` if it holds a handle, which would mean nothing to another process.
    fn call(&self, launch: &'a Launch) -> Option<Call<'a>> {
        let reference = |Reference { at, target }: &Reference| match target {
            Target::View(view) => Some((
                *at,
                self.numbers[&view.buffer.id()],
                view.offset,
                view.bytes,
            )),
            Target::Condition(condition) => Some((*at, self.numbers[&condition.id()], 0, 0)),
            Target::Object { .. } => None,
        };
        Some(Call {
            kernel: self.kernels[&launch.kernel.id()],
            shape: launch.shape,
            cluster: launch.attributes.cluster,
            cooperative: launch.attributes.cooperative,
            arguments: &launch.arguments,
            references: launch
                .references
                .iter()
                .map(reference)
                .collect::<Option<_>>()?,
        })
    }
}
