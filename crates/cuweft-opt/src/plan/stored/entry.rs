//! A plan as bytes: a list of [`Code`], and then an [`Entry`], which is read while that code loads.

use std::borrow::Cow;

use cuweft_ir::{BodyId, Edge, NodeId, Shape};
use cuweft_ptx::analysis::Summary;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::lower::Destinations;
use crate::lower::table::Tabled;
use crate::plan::guards::Written;
use crate::plan::report::Report;

/// A store's place among the [subject's](super::key::Subject::stores), which the plan's scratch buffers follow.
pub(super) type Number = u32;

#[derive(Serialize, Deserialize)]
pub(super) struct Code<'a> {
    pub name: &'a str,
    pub ptx: &'a str,
    pub threads: u32,
    /// How many of its blocks a multiprocessor held. Grids rest on it, and it is the driver's choice.
    pub resident: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry<'a> {
    /// The name and size of each.
    #[serde(borrow)]
    pub scratch: Vec<(&'a str, u64)>,
    /// The size of each, and the offsets of its buffers.
    pub arenas: Vec<(u64, Vec<(Number, u64)>)>,
    /// By planned body, its conditions.
    pub bodies: Vec<Vec<Number>>,
    pub nodes: Vec<(BodyId, SmallVec<[Edge; 2]>, Work<'a>)>,
    pub blamed: Cow<'a, FxHashMap<NodeId, NodeId>>,
    pub destinations: Cow<'a, [Destinations]>,
    pub holds: Vec<Grip>,
    pub tied: Vec<Number>,
    pub tabled: Cow<'a, Tabled>,
    pub report: Cow<'a, Report>,
    /// For each of the subject's [launches](super::key::Subject::launches).
    pub summaries: Vec<Summary>,
}

/// What a planned node does.
#[derive(Serialize, Deserialize)]
pub(super) enum Work<'a> {
    /// What a written node does, in these bodies if it has any.
    Written(NodeId, Vec<BodyId>),
    Join,
    /// Fills a scratch buffer with an element.
    Fill(Number, &'a [u8]),
    Launch(#[serde(borrow)] Call<'a>),
}

/// The launch of a generated kernel.
#[derive(Serialize, Deserialize)]
pub(super) struct Call<'a> {
    /// Its place among the [codes](Code).
    pub kernel: usize,
    pub shape: Shape,
    pub cluster: Option<[u32; 3]>,
    pub cooperative: bool,
    pub arguments: &'a [u8],
    /// The place and store of each, and for a view its offset and length.
    pub references: Vec<(u32, Number, u64, u64)>,
}

/// A [`Hold`](crate::plan::Hold) without its node.
#[derive(Serialize, Deserialize)]
pub(super) enum Grip {
    Nothing,
    Footprint(Written),
    Everything,
}
