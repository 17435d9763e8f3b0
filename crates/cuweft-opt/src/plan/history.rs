//! What is expected to change from launch to launch, so that no proof may rest on it.
//!
//! Bindings say so in advance. Anything else is learnt when it makes a plan stale.

use std::ops::Range;

use cuweft_ir::{Access, Binding, Graph, Launch, Node, NodeId, Op, Target, View, ViewSource};
use rustc_hash::FxHashMap;

use crate::survey::Why;
use crate::survey::kernels::low_bits;

/// The freedom that one node is given.
#[derive(Clone, Default)]
pub(crate) struct Slack {
    /// Argument bytes that may take any value.
    pub bytes: Vec<Range<usize>>,
    /// References that may be any part of their buffer.
    pub views: Vec<usize>,
    /// Why it may change in every way.
    pub wall: Option<Why>,
    has_been_replaced: bool,
}

#[derive(Clone, Default)]
pub(crate) struct History {
    slacks: FxHashMap<NodeId, Slack>,
    none: Slack,
}

impl History {
    pub(crate) fn slack(&self, node: NodeId) -> &Slack {
        self.slacks.get(&node).unwrap_or(&self.none)
    }

    pub(crate) fn wall_off(&mut self, node: NodeId, why: Why) {
        self.slacks.entry(node).or_default().wall = Some(why);
    }

    /// Whether the device has refused a generated kernel, which it need not do again.
    pub(crate) fn has_refusals(&self) -> bool {
        (self.slacks.values()).any(|slack| matches!(slack.wall, Some(Why::Refused(_))))
    }

    pub(crate) fn read_bindings(&mut self, graph: &Graph) {
        for (id, node) in graph.nodes().filter(|(_, node)| !node.bindings.is_empty()) {
            let slack = self.slacks.entry(id).or_default();
            node.bindings
                .iter()
                .for_each(|binding| slack.allow(binding, &node.op));
        }
    }

    pub(crate) fn learn(&mut self, id: NodeId, before: &Node, after: &Node) {
        if before.op != after.op || before.enabled != after.enabled {
            self.slacks.entry(id).or_default().learn(before, after);
        }
    }
}

impl Slack {
    fn allow(&mut self, binding: &Binding, op: &Op) {
        match (binding, op) {
            (Binding::Bytes { at, parameter }, Op::Kernel(_)) => {
                if let cuweft_ir::Value::Bytes(bytes) = &parameter.default {
                    self.allow_bytes(*at as usize..*at as usize + bytes.len());
                }
            }
            (Binding::Length { at, .. }, _) => self.allow_bytes(*at as usize..*at as usize + 8),
            (Binding::View { index, source }, Op::Kernel(_)) if slides(source) => {
                self.views.extend(
                    views(op)
                        .get(*index)
                        .map(|view| view.0)
                        .filter(|index| !self.views.contains(index)),
                );
            }
            (Binding::View { source, .. }, _) if slides(source) => {
                self.wall = Some(Why::Because("a parameter sets its extent"));
            }
            (Binding::Grid(..) | Binding::Block(..) | Binding::SharedBytes(_), _) => {
                self.wall = Some(Why::Because("a parameter sets its launch shape"));
            }
            (Binding::Bytes { .. } | Binding::View { .. }, _) => {}
        }
    }

    fn allow_bytes(&mut self, bytes: Range<usize>) {
        if !self.bytes.contains(&bytes) {
            self.bytes.push(bytes);
        }
    }

    /// One change of everything is a new graph, to be planned as tightly as the first.
    fn learn(&mut self, before: &Node, after: &Node) {
        let (old_views, new_views) = (views(&before.op), views(&after.op));
        match (&before.op, &after.op) {
            _ if before.enabled != after.enabled => {
                self.wall = Some(Why::Because("it is switched on and off"))
            }
            (Op::Kernel(old), Op::Kernel(new))
                if (&old.kernel, old.shape, &old.attributes)
                    == (&new.kernel, new.shape, &new.attributes) =>
            {
                let words = old
                    .arguments
                    .chunks(4)
                    .zip(new.arguments.chunks(4))
                    .zip((0..).step_by(4));
                words
                    .filter(|((old, new), _)| old != new)
                    .for_each(|(_, at)| self.allow_bytes(at..at + 4));
                for ((index, old), (_, new)) in old_views.into_iter().zip(new_views) {
                    let slid = old.bytes != new.bytes
                        || low_bits(old) != low_bits(new)
                        || old.buffer == new.buffer && old.offset != new.offset;
                    self.views
                        .extend(Some(index).filter(|index| slid && !self.views.contains(index)));
                }
            }
            (Op::Copy(_), Op::Copy(_)) | (Op::Fill(_), Op::Fill(_)) if old_views == new_views => {}
            _ if self.has_been_replaced => {
                self.wall = Some(Why::Because("its kernel, shape or extent keeps changing"))
            }
            _ => self.has_been_replaced = true,
        }
    }
}

/// Whether a parameter sets where in its buffer a view lies.
fn slides(source: &ViewSource) -> bool {
    match source {
        ViewSource::Fixed(_) | ViewSource::Parameter(_) => false,
        ViewSource::Slice(whole, slice) => {
            slides(whole)
                || std::iter::once(&slice.start)
                    .chain(&slice.len)
                    .any(|count| count.parameter().is_some())
        }
    }
}

/// An op's views, each with the number that its touches know it by.
pub(crate) fn views(op: &Op) -> smallvec::SmallVec<[(usize, &View); 4]> {
    let mut views = smallvec::SmallVec::new();
    match op {
        Op::Kernel(launch) => {
            for (index, reference) in launch.references.iter().enumerate() {
                if let Target::View(view) | Target::Object { view, .. } = &reference.target {
                    views.push((index, view));
                }
            }
            views.extend(promised_views(launch).map(|(index, view, _)| (index, view)));
        }
        _ => op.for_each_view(|view, _| views.push((views.len(), view))),
    }
    views
}

/// The views of a promised footprint, numbered on from the launch's references.
pub(crate) fn promised_views(launch: &Launch) -> impl Iterator<Item = (usize, &View, Access)> {
    let promised = launch.attributes.footprint.iter().flatten();
    (promised.zip(launch.references.len()..)).map(|((view, access), index)| (index, view, *access))
}
