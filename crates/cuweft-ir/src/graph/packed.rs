//! Plain launches, stored many to a pack.
//!
//! A [`Node`] costs an allocation and a counted reference to each thing that it uses, which is as
//! much as the driver spends on one. Launches in a pack share both. Each becomes a node when
//! something first asks for that, so only code that runs for every node need know of packs.

use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;

use super::NodeId;
use super::chunked::push_in_place;
use crate::launch::fill_in;
use crate::plain::{ARGUMENT_BYTES, LINKS};
use crate::{Kernel, Node, Parameter, PlainLaunch, Shape, View};

/// The most launches in a pack. Changing one unpacks them all.
const LAUNCHES: usize = 128;

/// How far back a pack looks for a kernel or a view that it already holds.
const RECENT: usize = 8;

/// Arguments are stored in whole blocks, which are copied without a call.
const BLOCK_BYTES: usize = 32;

/// The length of the longest list whose places fit a byte.
const PLACES: usize = 256;

const _: () = assert!(ARGUMENT_BYTES <= PLACES && LAUNCHES <= PLACES);

/// Enabled launches at a graph's top level. Each has work, and none of its views is empty.
#[derive(Clone, Default)]
pub struct Pack {
    records: Vec<Record>,
    kernels: Vec<Kernel>,
    views: Vec<View>,
    arguments: Vec<[u8; BLOCK_BYTES]>,
    parameters: Vec<(u32, Parameter)>,
    /// By launch, as far as there were any when a label was last given.
    labels: Vec<Option<Arc<str>>>,
    /// By launch. They are kept, so that the copies of a graph share each node.
    nodes: OnceLock<Box<[OnceLock<Arc<Node>>; LAUNCHES]>>,
}

/// One launch, as places in its pack's lists. Building takes time in proportion to its size.
#[derive(Clone)]
struct Record {
    id: NodeId,
    place: u8,
    kernel: u8,
    first_block: u8,
    blocks: u8,
    shape: Shape,
    /// Each an offset among the arguments, and a view's place.
    pointers: ArrayVec<(u8, u8), LINKS>,
    parameters: Range<u16>,
    site: &'static Location<'static>,
}

impl Pack {
    /// Every kernel that its launches run.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// Every view that its launches are given.
    pub fn views(&self) -> &[View] {
        &self.views
    }

    /// Its launches, by rising id.
    pub fn launches(&self) -> impl Iterator<Item = PackedLaunch<'_>> {
        (self.records.iter()).map(|record| PackedLaunch { pack: self, record })
    }

    pub(super) fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether it has room for any launch.
    #[inline]
    fn has_room(&self) -> bool {
        self.records.len() < LAUNCHES
            && self.views.len() + LINKS <= PLACES
            && self.arguments.len() < PLACES
    }

    #[inline(always)]
    fn push(&mut self, id: NodeId, launch: &PlainLaunch<'_>) {
        let place = self.records.len();
        if place == 0 {
            self.records.reserve_exact(LAUNCHES);
            self.arguments.reserve_exact(LAUNCHES);
        }
        let (first_block, first_parameter) = (self.arguments.len(), self.parameters.len());
        for &(at, parameter) in &launch.parameters {
            if self.parameters.is_empty() {
                self.parameters.reserve_exact(LAUNCHES);
            }
            self.parameters.push((at, parameter.clone()));
        }
        let blocks = (launch.kernel.facts.argument_bytes() as usize).div_ceil(BLOCK_BYTES);
        for block in &launch.arguments.as_chunks().0[..blocks] {
            push_in_place(&mut self.arguments, || *block);
        }
        let kernel = hold(&mut self.kernels, launch.kernel);
        let record = push_in_place(&mut self.records, || Record {
            id,
            place: place as u8,
            kernel,
            first_block: first_block as u8,
            blocks: blocks as u8,
            shape: launch.shape,
            pointers: ArrayVec::new(),
            parameters: first_parameter as u16..self.parameters.len() as u16,
            site: launch.site,
        });
        for &(at, view) in &launch.views {
            (record.pointers).push((at as u8, hold(&mut self.views, view)));
        }
    }
}

/// The place of `item` in `held`, where it is added unless it is among the latest.
#[inline(always)]
fn hold<T: Clone + PartialEq>(held: &mut Vec<T>, item: &T) -> u8 {
    if held.last() == Some(item) {
        return (held.len() - 1) as u8;
    }
    hold_another(held, item)
}

fn hold_another<T: Clone + PartialEq>(held: &mut Vec<T>, item: &T) -> u8 {
    let (len, first) = (held.len(), held.len().saturating_sub(RECENT));
    if let Some(place) = held[first..].iter().rposition(|other| other == item) {
        return (first + place) as u8;
    }
    held.push(item.clone());
    len as u8
}

/// One launch of a [`Pack`].
#[derive(Clone, Copy)]
pub struct PackedLaunch<'a> {
    pack: &'a Pack,
    record: &'a Record,
}

impl<'a> PackedLaunch<'a> {
    /// Its node's id.
    #[inline]
    pub fn id(self) -> NodeId {
        self.record.id
    }

    /// The kernel.
    #[inline]
    pub fn kernel(self) -> &'a Kernel {
        &self.pack.kernels[self.kernel_place()]
    }

    /// The kernel's place in [`Pack::kernels`].
    #[inline]
    pub fn kernel_place(self) -> usize {
        self.record.kernel.into()
    }

    /// Its size.
    #[inline]
    pub fn shape(self) -> &'a Shape {
        &self.record.shape
    }

    #[inline]
    fn arguments(self) -> &'a [u8] {
        let Record {
            first_block,
            blocks,
            ..
        } = *self.record;
        self.pack.arguments[first_block.into()..][..blocks.into()].as_flattened()
    }

    /// As [`Launch::resolve`](crate::Launch::resolve), but with zeros at the end.
    #[inline]
    pub fn resolve(self, resolved: &mut Vec<u8>, address_of: impl Fn(&View) -> u64) {
        let words = self.views().map(|(at, view)| (at, address_of(view)));
        fill_in(resolved, self.arguments(), words);
    }

    /// The offsets of the views among the arguments, rising, with their places in [`Pack::views`].
    #[inline]
    pub fn pointers(self) -> impl Iterator<Item = (u32, usize)> + Clone {
        (self.record.pointers.iter()).map(|&(at, place)| (at.into(), place.into()))
    }

    #[inline]
    fn views(self) -> impl Iterator<Item = (u32, &'a View)> {
        (self.pointers()).map(|(at, place)| (at, &self.pack.views[place]))
    }

    /// The parameters that supply arguments, with their offsets.
    #[inline]
    pub fn parameters(self) -> impl Iterator<Item = (u32, &'a Parameter)> {
        let Range { start, end } = self.record.parameters;
        let parameters = self.pack.parameters[start.into()..end.into()].iter();
        parameters.map(|(at, parameter)| (*at, parameter))
    }

    #[inline]
    pub(super) fn node(self) -> &'a Arc<Node> {
        let empty = || Box::new([const { OnceLock::new() }; LAUNCHES]);
        let place = usize::from(self.record.place);
        self.pack.nodes.get_or_init(empty)[place].get_or_init(|| {
            let mut plain = PlainLaunch::new(self.kernel(), self.record.shape, self.record.site);
            plain.arguments[..self.arguments().len()].copy_from_slice(self.arguments());
            plain.views.extend(self.views());
            plain.parameters.extend(self.parameters());
            Arc::new(Node {
                label: self.pack.labels.get(place).cloned().flatten(),
                ..plain.to_node()
            })
        })
    }
}

/// Where a launch is among a graph's packs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place(usize);

impl Place {
    #[inline]
    fn pack(self) -> usize {
        self.0 / LAUNCHES
    }

    #[inline]
    fn launch(self) -> usize {
        self.0 % LAUNCHES
    }
}

/// The packs of one graph.
#[derive(Clone, Default)]
pub(super) struct Packs {
    /// Shared with the graph's copies; `None` once unpacked.
    closed: Vec<Option<Arc<Pack>>>,
    /// The one after those. Not shared, so that building pays for no reference count.
    open: Pack,
}

impl Packs {
    #[inline(always)]
    pub(super) fn push(&mut self, id: NodeId, launch: &PlainLaunch<'_>) -> Place {
        if !self.open.has_room() {
            self.close();
        }
        let place = Place(self.closed.len() * LAUNCHES + self.open.records.len());
        self.open.push(id, launch);
        place
    }

    /// Makes the open pack one that copies share.
    pub(super) fn close(&mut self) {
        let len = self.open.records.len();
        if len == 0 {
            return;
        }
        let mut pack = std::mem::take(&mut self.open);
        if len < LAUNCHES / 4 {
            pack.records.shrink_to_fit();
            pack.arguments.shrink_to_fit();
            pack.parameters.shrink_to_fit();
        }
        self.closed.push(Some(Arc::new(pack)));
    }

    #[inline]
    pub(super) fn get(&self, place: Place) -> PackedLaunch<'_> {
        let pack = match self.closed.get(place.pack()) {
            Some(closed) => closed.as_deref().expect("a pack that has launches"),
            None => &self.open,
        };
        let record = &pack.records[place.launch()];
        PackedLaunch { pack, record }
    }

    /// A launch's label, if no other graph shares it.
    pub(super) fn label_mut(&mut self, place: Place) -> Option<&mut Option<Arc<str>>> {
        let pack = (place.pack() == self.closed.len()).then_some(&mut self.open)?;
        if let Some(nodes) = pack.nodes.get_mut() {
            nodes[place.launch()].take();
        }
        pack.labels.resize(pack.records.len(), None);
        Some(&mut pack.labels[place.launch()])
    }

    /// Takes out the whole pack that holds a launch.
    pub(super) fn take(&mut self, place: Place) -> Arc<Pack> {
        match self.closed.get_mut(place.pack()) {
            Some(closed) => closed.take().expect("a pack that has launches"),
            None => Arc::new(std::mem::take(&mut self.open)),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Pack> {
        (self.closed.iter().filter_map(Option::as_deref)).chain([&self.open])
    }
}
