//! Hashes everything that a plan depends on, and the check for races before it.
//!
//! Structs are taken apart whole, so that a new field cannot be forgotten.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use cuweft_ir::verify::Verified;
use cuweft_ir::{
    Attributes, Binding, Buffer, Condition, Conditional, Copy, DeviceInfo, Fill, Kernel, Launch,
    Node, Op, Value,
};
use rustc_hash::FxHashMap;
use twox_hash::XxHash3_128;

use crate::plan::history::{History, Slack};
use crate::survey::Why;
use crate::survey::kernels::low_bits;
use crate::survey::unit::StoreId;
use crate::{Devices, Options, Plan};

/// A buffer or a condition.
#[derive(Clone, Copy)]
pub(super) enum Store<'a> {
    Buffer(&'a Buffer),
    Condition(&'a Condition),
}

impl Store<'_> {
    pub(super) fn id(self) -> StoreId {
        match self {
            Self::Buffer(buffer) => buffer.id(),
            Self::Condition(condition) => condition.id(),
        }
    }
}

/// What is to be planned.
pub(super) struct Subject<'a> {
    pub written: &'a Verified,
    pub options: &'a Options,
    pub devices: &'a dyn Devices,
    pub history: &'a History,
    /// Equal for subjects that can have the same plan.
    pub key: u128,
    /// In the order of first use, which is the same for equal keys.
    pub stores: Vec<Store<'a>>,
    /// The first launch of each kernel, likewise.
    pub launches: Vec<&'a Launch>,
}

impl<'a> Subject<'a> {
    pub(super) fn new(
        written: &'a Verified,
        options: &'a Options,
        devices: &'a dyn Devices,
        history: &'a History,
    ) -> Self {
        let _span = tracing::trace_span!("key").entered();
        let mut reader = Reader::default();
        // The type's id follows the compiler and the version of every dependency.
        reader.add((env!("CUWEFT_SOURCE_HASH"), TypeId::of::<Plan>()));
        reader.options(options);
        reader.device(devices.info(devices.main()));
        reader.graph(written, history);
        Self {
            written,
            options,
            devices,
            history,
            key: reader.digest.finish_whole(),
            stores: reader.stores,
            launches: reader.launches,
        }
    }
}

/// Gathers small values, since the hash is fast only on long runs of bytes.
#[derive(Default)]
struct Digest {
    hash: XxHash3_128,
    pending: Vec<u8>,
}

impl Digest {
    const PENDING_BYTES: usize = 4096;

    fn flush(&mut self) {
        self.hash.write(&self.pending);
        self.pending.clear();
    }

    fn finish_whole(&self) -> u128 {
        let mut hash = self.hash.clone();
        hash.write(&self.pending);
        hash.finish_128()
    }
}

impl Hasher for Digest {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.finish_whole() as u64
    }
}

#[derive(Default)]
struct Reader<'a> {
    digest: Digest,
    /// The place of each store and kernel in its list, by id.
    places: FxHashMap<u64, u32>,
    stores: Vec<Store<'a>>,
    launches: Vec<&'a Launch>,
}

impl<'a> Reader<'a> {
    fn add(&mut self, value: impl Hash) {
        value.hash(&mut self.digest);
    }

    /// Adds the place of something in a list of `len`. Returns whether it is new, and so goes last.
    fn add_place(&mut self, id: u64, len: usize) -> bool {
        let place = *self.places.entry(id).or_insert(len as u32);
        self.add(place);
        place as usize == len
    }

    fn options(&mut self, options: &Options) {
        let Options {
            level,
            disabled,
            plan_for,
            max_nodes,
            max_fused,
            min_benefit,
        } = options;
        self.add((level, disabled, plan_for, max_nodes, max_fused));
        self.add(min_benefit.to_bits());
    }

    fn device(&mut self, device: DeviceInfo) {
        let DeviceInfo {
            id,
            name,
            architecture,
            driver_version,
            multiprocessors,
            threads_per_multiprocessor,
            max_shared_bytes,
            l2_bytes,
        } = device;
        self.add((id, name, architecture, driver_version, multiprocessors));
        self.add((threads_per_multiprocessor, max_shared_bytes, l2_bytes));
    }

    fn graph(&mut self, written: &'a Verified, history: &History) {
        self.places.reserve(written.len());
        self.add((written.node_slots(), written.bodies().count()));
        for body in written.bodies() {
            let (conditions, nodes) = (
                &written.body(body).conditions,
                written.order().nodes_in(body),
            );
            self.add((body, conditions.len(), nodes.len()));
            conditions.iter().for_each(|one| self.condition(one));
            for &id in nodes {
                self.add((id, written.inputs(id)));
                self.node(&written[id], history.slack(id));
                if self.digest.pending.len() >= Digest::PENDING_BYTES {
                    self.digest.flush();
                }
            }
        }
    }

    fn node(&mut self, node: &'a Node, slack: &Slack) {
        let Node {
            op,
            bindings,
            enabled,
            label: _,
            site: _,
        } = node;
        self.add((
            enabled,
            op.kind(),
            op.is_no_op(),
            op.device(),
            bindings.len(),
        ));
        for binding in bindings {
            self.add(discriminant(binding));
            if let Binding::Bytes { at, parameter } = binding
                && let Value::Bytes(bytes) = &parameter.default
            {
                self.add((at, bytes.len()));
            }
        }
        if !bindings.is_empty() {
            self.add((
                &slack.bytes,
                &slack.views,
                slack.wall.as_ref().map(Why::text),
            ));
        }
        self.op(op);
        op.for_each_view(|view, access| {
            self.add((true, view.offset, view.bytes, access));
            self.buffer(&view.buffer);
        });
        self.add(false);
        op.for_each_condition(|condition| self.condition(condition));
    }

    /// What counts of an op beside its kind, device, views and conditions.
    fn op(&mut self, op: &'a Op) {
        match op {
            Op::Kernel(launch) => self.launch(launch),
            Op::Copy(
                copy @ Copy {
                    to: _,
                    from: _,
                    strided,
                },
            ) => self.add((copy.bytes(), strided.is_some())),
            Op::Fill(Fill {
                to: _,
                element,
                rows,
            }) => self.add((element, rows.is_some())),
            Op::Conditional(Conditional {
                kind,
                test,
                device: _,
                bodies,
            }) => {
                self.add((kind, discriminant(test), bodies));
            }
            Op::Child(body) => self.add(body),
            Op::Alloc(buffer) | Op::Free(buffer) => self.buffer(buffer),
            // A plan takes these from the graph as they are.
            Op::Empty
            | Op::Host(_)
            | Op::RecordEvent(_)
            | Op::WaitEvent(_)
            | Op::SignalSemaphores(_)
            | Op::WaitSemaphores(_)
            | Op::MemoryOps(_)
            | Op::Foreign(_) => {}
        }
    }

    fn launch(&mut self, launch: &'a Launch) {
        let Launch {
            kernel,
            shape,
            attributes,
            arguments,
            references,
        } = launch;
        if self.add_place(kernel.id(), self.launches.len()) {
            self.launches.push(launch);
            self.kernel(kernel);
        }
        // A kernel without PTX runs as written, whatever addresses its arguments hold.
        let arguments = kernel.module.ptx.as_ref().map(|_| arguments);
        self.add((shape, arguments, references.len()));
        for reference in references {
            self.add((reference.at, discriminant(&reference.target)));
        }
        let Attributes {
            cluster,
            cluster_policy,
            cooperative,
            priority,
            cache,
            access_window,
            footprint,
        } = attributes;
        let is_plain = *attributes == Attributes::default();
        self.add(is_plain);
        if !is_plain {
            self.add((cluster, cluster_policy, cooperative, priority, cache));
            self.add((access_window.is_some(), footprint.is_some()));
        }
    }

    fn kernel(&mut self, kernel: &Kernel) {
        let code = (kernel.module.ptx.as_ref()).map(|module| (module.digest, module.is_own));
        self.add((&kernel.name, code, kernel.facts.registers));
    }

    fn buffer(&mut self, buffer: &'a Buffer) {
        if self.add_place(buffer.id(), self.stores.len()) {
            self.stores.push(Store::Buffer(buffer));
            let alignment = buffer.placed().map(|_| low_bits(&buffer.whole()));
            self.add((buffer.bytes, buffer.device, buffer.kind));
            self.add((buffer.is_graph_buffer(), alignment));
        }
    }

    fn condition(&mut self, condition: &'a Condition) {
        if self.add_place(condition.id(), self.stores.len()) {
            self.stores.push(Store::Condition(condition));
            self.add(condition.default);
        }
    }
}
