//! Where an operation's work goes: onto a stream at once, or onto a path.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::panic::Location;

use bytemuck::Pod;
use cuweft_ir::ConditionalKind;

use crate::error::{Error, Result};
use crate::work::Site;
use crate::{
    AllocOptions, Buffer, Device, ExecOptions, Graph, Level, Node, NodeParams, Path, Stream, Test,
    View,
};

/// Where work goes.
pub enum Cursor<'a> {
    Eager(&'a Stream),
    Recording(Cow<'a, Path>),
}

/// What [`Ops`](crate::Ops) needs of a type. Being private, it seals that trait.
pub trait Target {
    fn cursor(&self) -> Result<Cursor<'_>>;

    fn as_stream(&self) -> Option<&Stream> {
        None
    }
}

thread_local! {
    /// The paths and streams whose conditionals this thread is building the bodies of.
    static SUSPENDED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    /// How many those are, which is quicker to ask.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Catches the slip of using the outer path in a body's closure, which would run the work
/// unconditionally.
struct Suspended;

impl Suspended {
    fn new(outer: usize) -> Self {
        SUSPENDED.with_borrow_mut(|outers| outers.push(outer));
        DEPTH.set(DEPTH.get() + 1);
        Self
    }
}

impl Drop for Suspended {
    fn drop(&mut self) {
        SUSPENDED.with_borrow_mut(Vec::pop);
        DEPTH.set(DEPTH.get() - 1);
    }
}

#[inline(always)]
fn check_not_suspended(identity: usize) -> Result<()> {
    #[cold]
    fn search(identity: usize) -> Result<()> {
        if SUSPENDED.with_borrow(|outers| outers.contains(&identity)) {
            let why = "work was given to the path or stream around a conditional while its body was being built; give it to the body";
            return Err(Error::Argument(why.into()));
        }
        Ok(())
    }
    match DEPTH.get() {
        0 => Ok(()),
        _ => search(identity),
    }
}

impl Cursor<'_> {
    fn identity(&self) -> usize {
        match self {
            Cursor::Eager(stream) => stream.identity(),
            Cursor::Recording(path) => path.identity(),
        }
    }

    /// The device that its work goes to.
    pub(crate) fn device(self) -> Result<Device> {
        match self {
            Cursor::Eager(stream) => Ok(stream.device().clone()),
            Cursor::Recording(path) => path.device(),
        }
    }

    /// Lets `build` add nodes. A stream gets them as a graph of their own, launched once.
    pub(crate) fn build(self, build: impl FnOnce(&Path) -> Result<Node>) -> Result<Node> {
        let stream = match self {
            Cursor::Recording(path) => return build(&path),
            Cursor::Eager(stream) => stream,
        };
        let graph = Graph::new();
        build(&graph.path(stream.device()))?;
        let mut exec = graph.instantiate_with(stream.device(), &ExecOptions::at(Level::None))?;
        exec.launch(stream).map(|_| Node::none())
    }

    #[track_caller]
    pub(crate) fn conditional(
        self,
        kind: ConditionalKind,
        test: Test,
        bodies: usize,
        fill: impl FnOnce(&[Path]) -> Result<()>,
    ) -> Result<Node> {
        let (site, outer) = (Location::caller(), self.identity());
        self.build(|path| {
            path.add_then(
                NodeParams::Conditional { kind, test, bodies },
                site,
                |node| {
                    let device = path.device()?;
                    let paths: Vec<_> = node
                        .bodies()?
                        .iter()
                        .map(|body| body.path(&device))
                        .collect();
                    let _suspended = Suspended::new(outer);
                    fill(&paths).map(|()| node)
                },
            )
        })
    }

    #[track_caller]
    pub(crate) fn alloc<T: Pod>(
        self,
        len: usize,
        options: &AllocOptions,
        initialize: Option<impl FnOnce(&View<T>) -> Result<NodeParams>>,
    ) -> Result<Buffer<T>> {
        let site: Site = Location::caller();
        let device: Device = match (&options.device, &self) {
            (Some(device), _) => device.clone(),
            (None, Cursor::Eager(stream)) => stream.device().clone(),
            (None, Cursor::Recording(path)) => path.device()?,
        };
        let buffer = match &self {
            Cursor::Eager(_) => device.buffer_in(options.kind, len)?,
            Cursor::Recording(_) => Buffer::for_graph(&device, len, options.kind, &options.peers)?,
        };
        let first = initialize
            .map(|initialize| initialize(&buffer))
            .transpose()?;
        let node = match self {
            Cursor::Eager(stream) => first
                .map_or(Ok(()), |first| stream.run(first, site))
                .map(|()| Node::none()),
            Cursor::Recording(path) => {
                path.add_then(NodeParams::Alloc(buffer.as_bytes()), site, |alloc| {
                    first.map_or(Ok(alloc), |first| path.add(first, site))
                })
            }
        }?;
        Ok(buffer.ready_after(&node))
    }
}

impl Target for Stream {
    fn cursor(&self) -> Result<Cursor<'_>> {
        let cursor = match self.recording()? {
            Some(recording) => Cursor::Recording(Cow::Owned(recording.path()?)),
            None => Cursor::Eager(self),
        };
        check_not_suspended(cursor.identity()).map(|()| cursor)
    }

    fn as_stream(&self) -> Option<&Stream> {
        Some(self)
    }
}

impl Target for Path {
    #[inline(always)]
    fn cursor(&self) -> Result<Cursor<'_>> {
        check_not_suspended(self.identity())?;
        Ok(Cursor::Recording(Cow::Borrowed(self)))
    }
}

impl Target for Graph {
    fn cursor(&self) -> Result<Cursor<'_>> {
        Ok(Cursor::Recording(Cow::Owned(Path::new(
            self,
            None,
            &[],
            None,
        ))))
    }
}

impl Target for Node {
    fn cursor(&self) -> Result<Cursor<'_>> {
        let (graph, id) = self.locate()?;
        Ok(Cursor::Recording(Cow::Owned(Path::new(
            &graph,
            None,
            &[id],
            None,
        ))))
    }
}
