//! Turns an entry into a plan for the graph at hand, and loads its kernels.

use std::sync::{Arc, OnceLock};

use cuweft_ir::{
    Arena, Attributes, BodyId, Buffer, Condition, Fill, Graph, Launch, Node, NodeId, Op, Reference,
    Target, View,
};
use smallvec::SmallVec;

use super::entry::{Call, Code, Entry, Grip, Number, Work};
use super::key::{Store, Subject};
use crate::lower::{Generated, join, stand_in};
use crate::parallel;
use crate::passes::arena;
use crate::plan::{self, Hold, Plan};
use crate::survey::kernels::recall_summary;

pub(super) fn decode(bytes: &[u8], subject: &Subject<'_>) -> Option<Plan> {
    let (codes, rest) = postcard::take_from_bytes::<Vec<Code<'_>>>(bytes).ok()?;
    let loaded: Vec<_> = codes.iter().map(|_| OnceLock::new()).collect();
    let load_one = |place: usize| drop(loaded[place].set(load(&codes[place], subject)));
    let Unfinished {
        mut plan,
        mut graph,
        calls,
    } = parallel::with_helpers(load_one, |submit| {
        (0..codes.len()).for_each(submit);
        let _span = tracing::trace_span!("rebuild").entered();
        Reader::read(postcard::from_bytes(rest).ok()?, subject)
    })?;
    let generated = loaded.into_iter().map(|one| one.into_inner().flatten());
    let generated: Vec<_> = generated.collect::<Option<_>>()?;
    for (id, call, references) in calls {
        graph.node_mut(id).op = Op::Kernel(Launch {
            kernel: generated.get(call.kernel)?.kernel.clone(),
            shape: call.shape,
            attributes: Attributes {
                cluster: call.cluster,
                cooperative: call.cooperative,
                ..Attributes::default()
            },
            arguments: SmallVec::from_slice(call.arguments),
            references: references.into(),
        });
    }
    plan.graph = plan::verified(graph, subject.devices.main().kind, &plan.arenas).ok()?;
    Some(Plan { generated, ..plan })
}

fn load(code: &Code<'_>, subject: &Subject<'_>) -> Option<Generated> {
    let (devices, ptx) = (subject.devices, code.ptx.into());
    let generated = Generated {
        kernel: devices.compile(devices.main(), code.name, &ptx).ok()?,
        ptx,
        threads: code.threads,
    };
    (generated.resident(devices) == code.resident).then_some(generated)
}

/// A plan that lacks its graph, and that graph with an empty node for each call.
struct Unfinished<'a> {
    plan: Plan,
    graph: Graph,
    calls: Vec<(NodeId, Call<'a>, Vec<Reference>)>,
}

struct Reader<'a> {
    subject: &'a Subject<'a>,
    scratch: Vec<Buffer>,
}

impl<'a> Reader<'a> {
    fn read<'b>(entry: Entry<'b>, subject: &'a Subject<'a>) -> Option<Unfinished<'b>> {
        let (written, device) = (subject.written, subject.devices.main());
        let scratch = |&(name, bytes)| arena::scratch(device, name, bytes);
        let reader = Self {
            subject,
            scratch: entry.scratch.iter().map(scratch).collect(),
        };
        let origins = plan::origins(written, &entry.destinations, entry.nodes.len());
        let mut graph = reader.empty_bodies(&entry.bodies)?;
        let (mut calls, mut edges) = (Vec::new(), Vec::new());
        let mut blamed: Vec<_> = vec![None; entry.nodes.len()];
        for (planned, &first) in entry.blamed.iter() {
            blamed[planned.index()] = written.get(first);
        }
        for ((body, inputs, work), (first, members)) in entry
            .nodes
            .into_iter()
            .zip(blamed.into_iter().zip(&origins))
        {
            let id = graph.add(body, reader.node(&work, first, members.len())?, &[]);
            edges.extend(inputs.into_iter().map(|edge| (edge, id)));
            if let Work::Launch(call) = work {
                let references = reader.references(&call)?;
                calls.push((id, call, references));
            }
        }
        edges
            .into_iter()
            .for_each(|(edge, to)| graph.add_edge(edge, to));
        for (launch, summary) in subject.launches.iter().zip(entry.summaries) {
            recall_summary(launch, summary);
        }
        let holds = reader.holds(entry.holds);
        let tied = entry
            .tied
            .iter()
            .map(|&number| Some(reader.store(number)?.id()));
        let plan = Plan {
            graph: plan::verified(Graph::default(), device.kind, &[]).ok()?,
            arenas: entry
                .arenas
                .iter()
                .map(|arena| reader.arena(arena))
                .collect::<Option<_>>()?,
            generated: Vec::new(),
            blamed: entry.blamed.into_owned(),
            options: subject.options.clone(),
            history: subject.history.clone(),
            destinations: entry.destinations.into_owned(),
            aliases: plan::aliases(
                written,
                subject.history,
                &holds,
                tied.collect::<Option<_>>()?,
            ),
            holds,
            tabled: entry.tabled.into_owned(),
            origins,
            watch: Default::default(),
            report: Ok(entry.report.into_owned()),
            file: None,
        };
        Some(Unfinished { plan, graph, calls })
    }

    fn store(&self, number: Number) -> Option<Store<'_>> {
        let stores = &self.subject.stores;
        match (number as usize).checked_sub(stores.len()) {
            Some(place) => self.scratch.get(place).map(Store::Buffer),
            None => Some(stores[number as usize]),
        }
    }

    fn buffer(&self, number: Number) -> Option<Buffer> {
        match self.store(number)? {
            Store::Buffer(buffer) => Some(buffer.clone()),
            Store::Condition(_) => None,
        }
    }

    fn condition(&self, number: Number) -> Option<Condition> {
        match self.store(number)? {
            Store::Condition(condition) => Some(condition.clone()),
            Store::Buffer(_) => None,
        }
    }

    /// An arena has the device and kind of its buffers.
    fn arena(&self, (bytes, offsets): &(u64, Vec<(Number, u64)>)) -> Option<Arena> {
        let placed = |&(number, offset)| Some((self.buffer(number)?, offset));
        let offsets: Vec<_> = offsets.iter().map(placed).collect::<Option<_>>()?;
        let like_first = arena::alone(&offsets.first()?.0);
        Some(Arena {
            bytes: *bytes,
            offsets,
            ..like_first
        })
    }

    fn empty_bodies(&self, bodies: &[Vec<Number>]) -> Option<Graph> {
        let mut graph = Graph::default();
        graph
            .attachments
            .clone_from(&self.subject.written.attachments);
        for (place, conditions) in bodies.iter().enumerate() {
            let body = if place == 0 {
                BodyId::ROOT
            } else {
                graph.add_body()
            };
            let conditions = conditions.iter().map(|&number| self.condition(number));
            graph.body_mut(body).conditions = conditions.collect::<Option<_>>()?;
        }
        Some(graph)
    }

    /// `first` is the node that it is blamed on.
    fn node(&self, work: &Work<'_>, first: Option<&Node>, members: usize) -> Option<Arc<Node>> {
        let written = self.subject.written;
        Some(Arc::new(match work {
            Work::Written(id, bodies) if bodies.is_empty() => {
                return Some(Arc::clone(written.shared(*id)));
            }
            Work::Written(id, bodies) => {
                let mut node = written[*id].clone();
                node.op.bodies_mut().copy_from_slice(bodies);
                node
            }
            Work::Join => join(),
            Work::Fill(scratch, element) => {
                let fill = Fill {
                    to: self.buffer(*scratch)?.whole(),
                    element: (*element).into(),
                    rows: None,
                };
                stand_in(Op::Fill(fill), first?, members)
            }
            Work::Launch(_) => stand_in(Op::Empty, first?, members),
        }))
    }

    fn references(&self, call: &Call<'_>) -> Option<Vec<Reference>> {
        let mut references = Vec::with_capacity(call.references.len());
        for &(at, number, offset, bytes) in &call.references {
            let target = match self.store(number)? {
                Store::Buffer(buffer) => Target::View(View {
                    buffer: buffer.clone(),
                    offset,
                    bytes,
                }),
                Store::Condition(condition) => Target::Condition(condition.clone()),
            };
            references.push(Reference { at, target });
        }
        Some(references)
    }

    fn holds(&self, mut grips: Vec<Grip>) -> Vec<Hold> {
        let written = self.subject.written;
        let mut holds: Vec<_> = grips.iter().map(|_| Hold::Nothing).collect();
        for (id, _) in written.nodes() {
            holds[id.index()] = match std::mem::replace(&mut grips[id.index()], Grip::Nothing) {
                Grip::Nothing => Hold::Nothing,
                Grip::Footprint(through) => Hold::footprint(written.shared(id), through),
                Grip::Everything => Hold::Everything(Arc::clone(written.shared(id))),
            };
        }
        holds
    }
}
