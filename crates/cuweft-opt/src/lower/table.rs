//! The kernel that fills the [table](crate::passes::table), and where each entry lies.

use std::ops::Range;

use cuweft_ir::{Buffer, NodeId, Op, Target, View};
use cuweft_ptx::compose::Place;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Builder;
use super::record::Record;
use crate::passes::table::{self, Entry};
use crate::schedule::Schedule;

/// An entry, with its place both in the table and among the filling kernel's arguments.
pub(super) type Cell = (Entry, Place);

#[derive(Default)]
pub(super) struct Table {
    memory: Option<Buffer>,
    cells: FxHashMap<NodeId, Vec<Cell>>,
}

impl Table {
    pub(super) fn cells_of(&self, node: NodeId) -> &[Cell] {
        self.cells.get(&node).map_or(&[], Vec::as_slice)
    }

    pub(super) fn target(&self, (entry, place): &Cell) -> Target {
        let memory = self.memory.as_ref().expect("a table with cells has memory");
        Target::View(View {
            offset: (*place).into(),
            bytes: entry.bytes.len() as u64,
            ..memory.whole()
        })
    }
}

/// What a plan keeps of its table: the node that fills it, and the cells.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Tabled(Option<(NodeId, FxHashMap<NodeId, Vec<Cell>>)>);

impl Tabled {
    /// The argument bytes of a written kernel that went to the filling node, and where to.
    pub(crate) fn of(&self, node: NodeId) -> impl Iterator<Item = (Range<usize>, NodeId, Place)> {
        self.0.iter().flat_map(move |(filler, cells)| {
            let cells = cells.get(&node).into_iter().flatten();
            cells.map(|(entry, place)| (entry.bytes.clone(), *filler, *place))
        })
    }
}

impl Builder<'_> {
    pub(super) fn make_table(&mut self, schedule: &Schedule) {
        let (mut record, mut followers) = (Record::default(), Vec::new());
        for entry in table::entries(schedule, self.survey) {
            let value = &self.survey.unit(entry.node).code().call.arguments[entry.bytes.clone()];
            let place = record.put(value, value.len().next_power_of_two().max(4));
            followers.push(entry.node);
            self.table
                .cells
                .entry(entry.node)
                .or_default()
                .push((entry, place));
        }
        let Some(&first) = followers.first() else {
            return;
        };
        let words = record.bytes.len().div_ceil(4) as u32;
        let memory = self.placement.scratch("the table", 4 * u64::from(words));
        let pending = self.generate_filler(record, words, &memory);
        let filler = self.add_helper(Op::Empty, first);
        self.pending.push((filler, pending, followers));
        self.table.memory = Some(memory);
        self.lowered.tabled = Tabled(Some((filler, self.table.cells.clone())));
    }
}
