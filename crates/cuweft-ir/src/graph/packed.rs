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
use crate::{
    Attributes, Binding, Kernel, Launch, Node, Op, Parameter, Reference, Shape, Target, View,
};

/// The most launches in a pack. Changing one unpacks them all.
const LAUNCHES: usize = 64;

/// How far back a pack looks for a kernel or a view that it already holds.
const RECENT: usize = 8;

/// The most bytes of arguments in a plain launch.
const ARGUMENT_BYTES: usize = 96;

/// The most views in a plain launch, and the most parameters.
const LINKS: usize = 8;

/// A launch without attributes, whose few arguments are data, fixed views and parameters.
pub struct PlainLaunch<'a> {
    /// The kernel.
    pub kernel: &'a Kernel,
    /// Its size.
    pub shape: Shape,
    /// As [`Launch::arguments`], then zeros.
    pub arguments: [u8; ARGUMENT_BYTES],
    /// The views among the arguments, by rising offset.
    pub views: ArrayVec<(u32, &'a View), LINKS>,
    /// The parameters that supply arguments, with their offsets.
    pub parameters: ArrayVec<(u32, &'a Parameter), LINKS>,
    site: &'static Location<'static>,
}

impl<'a> PlainLaunch<'a> {
    /// A launch that has yet to be given its arguments.
    #[inline(always)]
    pub fn new(kernel: &'a Kernel, shape: Shape, site: &'static Location<'static>) -> Self {
        Self {
            kernel,
            shape,
            arguments: [0; ARGUMENT_BYTES],
            views: ArrayVec::new(),
            parameters: ArrayVec::new(),
            site,
        }
    }

    /// It as a node of its own.
    pub fn to_node(&self) -> Node {
        let reference = |&(at, view): &(u32, &View)| Reference {
            at,
            target: Target::View(view.clone()),
        };
        let binding = |&(at, parameter): &(u32, &Parameter)| Binding::Bytes {
            at,
            parameter: parameter.clone(),
        };
        let launch = Launch {
            kernel: self.kernel.clone(),
            shape: self.shape,
            attributes: Attributes::default(),
            arguments: self.arguments[..self.kernel.facts.argument_bytes() as usize].into(),
            references: self.views.iter().map(reference).collect(),
        };
        Node {
            bindings: self.parameters.iter().map(binding).collect(),
            ..Node::at(Op::Kernel(launch), self.site)
        }
    }
}

/// Enabled launches at a graph's top level. Each has work, and none of its views is empty.
#[derive(Clone, Default)]
pub struct Pack {
    records: Vec<Record>,
    kernels: Vec<Kernel>,
    views: Vec<View>,
    parameters: Vec<(u32, Parameter)>,
}

/// One launch, as places in its pack's lists.
#[derive(Clone)]
struct Record {
    id: NodeId,
    kernel: u16,
    shape: Shape,
    arguments: [u8; ARGUMENT_BYTES],
    /// Each an offset among the arguments, and a view's place.
    pointers: ArrayVec<(u16, u16), LINKS>,
    parameters: Range<u16>,
    site: &'static Location<'static>,
    label: Option<Arc<str>>,
    /// Kept, so that the copies of a graph share one node.
    node: OnceLock<Arc<Node>>,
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

    #[inline(always)]
    fn push(&mut self, id: NodeId, launch: &PlainLaunch<'_>) {
        if self.records.is_empty() {
            self.records.reserve_exact(LAUNCHES);
        }
        let first = self.parameters.len();
        for &(at, parameter) in &launch.parameters {
            if self.parameters.is_empty() {
                self.parameters.reserve_exact(LAUNCHES);
            }
            self.parameters.push((at, parameter.clone()));
        }
        let kernel = hold(&mut self.kernels, launch.kernel);
        let record = push_in_place(&mut self.records, || Record {
            id,
            kernel,
            shape: launch.shape,
            arguments: launch.arguments,
            pointers: ArrayVec::new(),
            parameters: first as u16..self.parameters.len() as u16,
            site: launch.site,
            label: None,
            node: OnceLock::new(),
        });
        for &(at, view) in &launch.views {
            record
                .pointers
                .push((at as u16, hold(&mut self.views, view)));
        }
    }
}

/// The place of `item` in `held`, where it is added unless it is among the latest.
#[inline(always)]
fn hold<T: Clone + PartialEq>(held: &mut Vec<T>, item: &T) -> u16 {
    if held.last() == Some(item) {
        return (held.len() - 1) as u16;
    }
    hold_another(held, item)
}

fn hold_another<T: Clone + PartialEq>(held: &mut Vec<T>, item: &T) -> u16 {
    let (len, first) = (held.len(), held.len().saturating_sub(RECENT));
    if let Some(place) = held[first..].iter().rposition(|other| other == item) {
        return (first + place) as u16;
    }
    held.push(item.clone());
    len as u16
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

    /// As [`Launch::resolve`], but with zeros at the end.
    #[inline]
    pub fn resolve(self, resolved: &mut Vec<u8>, address_of: impl Fn(&View) -> u64) {
        let words = self.views().map(|(at, view)| (at, address_of(view)));
        fill_in(resolved, &self.record.arguments, words);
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
        self.record.node.get_or_init(|| {
            let plain = PlainLaunch {
                kernel: self.kernel(),
                shape: self.record.shape,
                arguments: self.record.arguments,
                views: self.views().collect(),
                parameters: self.parameters().collect(),
                site: self.record.site,
            };
            Arc::new(Node {
                label: self.record.label.clone(),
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
        if self.open.records.len() == LAUNCHES {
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
        let is_open = place.pack() == self.closed.len();
        let record = is_open.then(|| &mut self.open.records[place.launch()])?;
        record.node.take();
        Some(&mut record.label)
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
