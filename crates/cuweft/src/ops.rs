//! The operations that streams, paths, graphs and nodes share.

use std::panic::Location;

use bytemuck::Pod;
use cuweft_ir::{ConditionalKind, OpKind, PlainLaunch, Rows, Strided};

use crate::cursor::{Cursor, Target};
use crate::driver::sys::CUstream;
use crate::error::Result;
use crate::gpu::Foreign;
use crate::work::pack_plain;
use crate::{
    AllocOptions, Buffer, Element, Event, Graph, HostCall, HostViews, IntoArgs, Kernel, KernelCall,
    MemoryOp, Node, NodeParams, Path, Semaphore, Shape, Stream, Test, View,
};

/// Every kind of work, for every place that work can go:
///
/// | On a | The work |
/// |---|---|
/// | [`Stream`] | runs in order, or is recorded while the stream captures |
/// | [`Path`] | becomes a node after the path's frontier |
/// | [`Graph`] | becomes a root |
/// | [`Node`] | becomes a node after that one |
///
/// So one function can run eagerly or build a graph:
///
/// ```
/// use cuweft::{Device, Graph, Ops, Result, View};
///
/// fn reset(on: &impl Ops, x: &View<f64>) -> Result<()> {
///     on.fill(x, 0.5)?.label("reset");
///     Ok(())
/// }
///
/// let device = Device::best()?;
/// let x = device.buffer(3)?;
/// reset(&device.stream()?, &x)?;
/// assert_eq!(x.read()?, [0.5; 3]);
///
/// let graph = Graph::new();
/// reset(&graph.path(&device), &x)?;
/// assert_eq!(graph.len(), 1);
/// # Ok::<(), cuweft::Error>(())
/// ```
///
/// Each method returns the node that it added, which is [invalid](Node::is_valid) if it added none.
/// An error names the calling line and leaves everything as it was.
pub trait Ops: Target {
    /// Adds any work. The other methods are shorthands for this.
    #[track_caller]
    fn push(&self, params: NodeParams) -> Result<Node> {
        let (cursor, site) = (self.cursor()?, Location::caller());
        match cursor {
            Cursor::Eager(stream)
                if !matches!(params.kind(), OpKind::Child | OpKind::Conditional) =>
            {
                stream.run(params, site).map(|()| Node::none())
            }
            _ => cursor.build(|path| path.add(params, site)),
        }
    }

    /// Adds a node that does nothing.
    #[track_caller]
    fn empty(&self) -> Result<Node> {
        self.push(NodeParams::Empty)
    }

    /// Launches a kernel. The number and sizes of the arguments are checked.
    ///
    /// # Safety
    /// The kernel keeps within the memory that it is given; see [`KernelCall::new`].
    #[track_caller]
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        shape: impl Into<Shape>,
        args: impl IntoArgs,
    ) -> Result<Node> {
        let shape = shape.into();
        let mut launch = PlainLaunch::new(&kernel.0, shape.ir, Location::caller());
        if pack_plain(&mut launch, &shape, &args)
            && let Cursor::Recording(path) = &self.cursor()?
        {
            return path.add_plain(&launch, shape.start);
        }
        drop(launch);
        // SAFETY: the caller makes the same promise.
        self.push(NodeParams::Kernel(unsafe {
            KernelCall::new(kernel, shape, args)
        }))
    }

    /// Copies all of `from` to the start of `to`. They may be on the host or on different devices,
    /// and must not overlap.
    #[track_caller]
    fn copy<T: Pod>(&self, to: &View<T>, from: &View<T>) -> Result<Node> {
        self.push(NodeParams::Copy {
            to: to.as_bytes(),
            from: from.as_bytes(),
            strided: None,
        })
    }

    /// Copies a two- or three-dimensional box, whose geometry is in bytes.
    #[track_caller]
    fn copy_strided<T: Pod>(&self, to: &View<T>, from: &View<T>, strided: Strided) -> Result<Node> {
        self.push(NodeParams::Copy {
            to: to.as_bytes(),
            from: from.as_bytes(),
            strided: Some(strided),
        })
    }

    /// Writes `elements` to the start of `to`. They are copied now, so they need not outlive the call.
    #[track_caller]
    fn upload<T: Pod>(&self, to: &View<T>, elements: &[T]) -> Result<Node> {
        self.copy(to, &to.device().uploaded(elements)?.view())
    }

    /// Fills a view with a value, or a parameter, of any width.
    #[track_caller]
    fn fill<T: Pod>(&self, to: &View<T>, element: impl Into<Element<T>>) -> Result<Node> {
        self.push(NodeParams::Fill {
            to: to.as_bytes(),
            element: element.into().0,
            rows: None,
        })
    }

    /// Fills rows of a view with an element of 1, 2 or 4 bytes.
    #[track_caller]
    fn fill_rows<T: Pod>(
        &self,
        to: &View<T>,
        element: impl Into<Element<T>>,
        rows: Rows,
    ) -> Result<Node> {
        self.push(NodeParams::Fill {
            to: to.as_bytes(),
            element: element.into().0,
            rows: Some(rows),
        })
    }

    /// Calls a closure on the host, once for each launch. [`HostCall`] says what it may do.
    #[track_caller]
    fn host(&self, function: impl FnMut() + Send + 'static) -> Result<Node> {
        self.push(NodeParams::Host(HostCall::new(function)))
    }

    /// Calls a closure on the host with pinned or managed memory as slices.
    ///
    /// ```
    /// # use cuweft::{Device, Ops};
    /// # let device = Device::best()?;
    /// let (parts, sum) = (device.pinned_buffer::<u32>(3)?, device.pinned_buffer::<u32>(1)?);
    /// let stream = device.stream()?;
    /// stream.fill(&parts, 2)?;
    /// stream.host_with((parts.reads(), sum.writes()), |(parts, sum)| sum[0] = parts.iter().sum())?;
    /// assert_eq!(sum.read()?, [6]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    #[track_caller]
    fn host_with<V: HostViews>(
        &self,
        views: V,
        function: impl FnMut(V::Slices<'_>) + Send + 'static,
    ) -> Result<Node> {
        self.push(NodeParams::Host(HostCall::with_views(views, function)))
    }

    /// Records an event. On a capturing stream this adds no node: the event stands for the stream's
    /// place, for other streams to wait on. [`NodeParams::RecordEvent`] adds a node there too.
    #[track_caller]
    fn record_event(&self, event: &Event) -> Result<Node> {
        match self.as_stream() {
            Some(stream) => stream.record(event),
            None => self.push(NodeParams::RecordEvent(event.clone())),
        }
    }

    /// Waits for an event. A stream that waits for one recorded in a capture joins that capture.
    #[track_caller]
    fn wait_event(&self, event: &Event) -> Result<Node> {
        match self.as_stream() {
            Some(stream) if stream.follow_captured(event)? => Ok(Node::none()),
            _ => self.push(NodeParams::WaitEvent(event.clone())),
        }
    }

    /// Signals an external semaphore. A binary one ignores the value.
    #[track_caller]
    fn signal_semaphore(&self, semaphore: &Semaphore, value: u64) -> Result<Node> {
        self.push(NodeParams::SignalSemaphores(vec![(
            semaphore.clone(),
            value,
        )]))
    }

    /// Waits until an external semaphore reaches a value. A binary one ignores the value.
    #[track_caller]
    fn wait_semaphore(&self, semaphore: &Semaphore, value: u64) -> Result<Node> {
        self.push(NodeParams::WaitSemaphores(vec![(semaphore.clone(), value)]))
    }

    /// Waits on and writes up to 255 words of memory, in order. The device does not see the order
    /// that a wait makes, so the write that it waits for must not be queued behind it.
    /// Waiting on a buffer holds up neither the host nor other streams; writing it, or using it in
    /// any other way in the same graph, does.
    #[track_caller]
    fn memory_ops(&self, steps: impl IntoIterator<Item = MemoryOp>) -> Result<Node> {
        self.push(NodeParams::MemoryOps(steps.into_iter().collect()))
    }

    /// Lets other code, such as cuBLAS, submit work to a raw stream, with the device's context
    /// current. It needs a GPU. `uses` are the views that the work touches, whose
    /// [addresses](View::address) it is given; the work keeps them, and is ordered as their user.
    ///
    /// A stream that is not capturing lends its own handle, and within `calls` cuweft then refuses
    /// that stream and all memory whose address has been taken. Anywhere else the driver captures
    /// the calls, in the [mode](crate::CaptureMode) of the enclosing capture or else relaxed, and
    /// they become nodes:
    ///
    /// | Captured | Becomes |
    /// |---|---|
    /// | a kernel | a kernel node, which the optimizer leaves as it is |
    /// | a copy or fill within `uses` | a copy or fill node |
    /// | a copy from pageable host memory | a copy of the bytes that are there when `calls` returns |
    /// | any other copy or fill | a foreign node |
    /// | an allocation and its free | a graph buffer or, if a kernel may use it, memory that stays reserved |
    /// | a host function, an event or anything else | one foreign node for all the calls, which a conditional body cannot hold |
    ///
    /// ```no_run
    /// # use cuweft::{Device, Graph, Ops, driver::Driver};
    /// let (device, driver) = (Device::cuda(0)?, Driver::system()?);
    /// let x = device.buffer::<u32>(256)?;
    /// let (graph, address) = (Graph::new(), x.address()?);
    /// // SAFETY: the call writes the 256 elements of x.
    /// unsafe {
    ///     graph.path(&device).foreign(&[x.as_bytes()], |stream| {
    ///         Ok(driver.cuMemsetD32Async(address, 7, 256, stream)?)
    ///     })?;
    /// }
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    ///
    /// # Errors
    /// Captured calls submit nothing, do something that cannot be captured, add a conditional node,
    /// download into pageable memory, or do not free exactly what they allocate. Nothing is added then, nor if `calls` fails.
    ///
    /// # Safety
    /// The work keeps within `uses` and memory of its own. That memory, its kernels and its
    /// callbacks outlive it, and every graph and executable that it gets into; [`Graph::attach`] can
    /// see to that. No output among `uses` is ended meanwhile, and no host node that has one of
    /// them runs beside the work. Pageable memory that it uploads stays as it is until `calls` has
    /// returned. Calls to a library that hangs state on the capture, as NCCL does, are not mixed
    /// with allocations.
    /// `calls` neither keeps or destroys the stream, nor begins or ends a capture on it.
    #[track_caller]
    unsafe fn foreign<R>(
        &self,
        uses: &[View<u8>],
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        // SAFETY: the caller makes the same promise.
        unsafe { Foreign::using(uses).submit(self, calls) }
    }

    /// As [`foreign`](Self::foreign), for calls whose every access is declared. The optimizer may
    /// then run their kernels beside other work, or drop them if nothing reads what they write.
    ///
    /// # Safety
    /// As for `foreign`. The work reads only `reads` and `writes`, and writes only `writes`, beside
    /// what it allocates and frees; so a library's workspace is among `writes`. It stores no pointer
    /// and waits for nothing outside itself, which rules out NCCL.
    #[track_caller]
    unsafe fn foreign_within<R>(
        &self,
        reads: &[View<u8>],
        writes: &[View<u8>],
        calls: impl FnOnce(CUstream) -> Result<R>,
    ) -> Result<R> {
        let uses = [reads, writes].concat();
        let foreign = Foreign {
            only_read: Some(reads.len()),
            ..Foreign::using(&uses)
        };
        // SAFETY: the caller makes the same promise.
        unsafe { foreign.submit(self, calls) }
    }

    /// As [`foreign`](Self::foreign), for cudarc code: the closure gets the stream and the views as
    /// cudarc's types. It works with event tracking left on.
    ///
    /// ```no_run
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::cuda(0)?;
    /// let (x, y) = (device.buffer::<f32>(8)?, device.buffer::<f32>(8)?);
    /// let path = Graph::new().path(&device);
    /// // SAFETY: the copy keeps within x and y.
    /// unsafe {
    ///     path.cudarc(&[x.as_bytes(), y.as_bytes()], |scope| {
    ///         let (x, mut y) = (scope.slice(&x)?, scope.slice(&y)?);
    ///         Ok(scope.stream().memcpy_dtod(&*x, &mut y.as_view_mut())?)
    ///     })?;
    /// }
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for `foreign`, except that uploaded vectors may be dropped: they are
    /// [kept](crate::KeepUploads), or else refused. No clone of the stream, and no slice allocated on
    /// it, outlives the closure.
    #[cfg(feature = "cudarc")]
    #[track_caller]
    unsafe fn cudarc<R>(
        &self,
        uses: &[View<u8>],
        calls: impl FnOnce(&crate::CudarcScope<'_>) -> Result<R>,
    ) -> Result<R> {
        let device = self.cursor()?.device()?;
        let foreign = Foreign {
            frees_uploads: true,
            ..Foreign::using(uses)
        };
        // SAFETY: the caller makes the same promise.
        unsafe {
            foreign.submit(self, |raw| {
                crate::CudarcScope::run(&device, raw, uses, calls)
            })
        }
    }

    /// Runs a copy of a graph, which may hold anything. The copy has graph buffers and conditions of
    /// its own, and follows the same parameters.
    #[track_caller]
    fn embed(&self, child: &Graph) -> Result<Node> {
        self.push(NodeParams::Child(child.clone()))
    }

    /// Runs the contents of a graph, and leaves that graph empty.
    #[track_caller]
    fn embed_moved(&self, child: &Graph) -> Result<Node> {
        self.push(NodeParams::MovedChild(child.clone()))
    }

    /// Runs a body if the [`Test`] is not zero.
    #[track_caller]
    fn if_nonzero<R>(
        &self,
        test: impl Into<Test>,
        body: impl FnOnce(&Path) -> Result<R>,
    ) -> Result<Node> {
        (self.cursor()?).conditional(ConditionalKind::If, test.into(), 1, |paths| {
            body(&paths[0]).map(drop)
        })
    }

    /// Runs one body if the [`Test`] is not zero, and the other if it is.
    #[track_caller]
    fn if_else<A, B>(
        &self,
        test: impl Into<Test>,
        nonzero: impl FnOnce(&Path) -> Result<A>,
        zero: impl FnOnce(&Path) -> Result<B>,
    ) -> Result<Node> {
        let build = |paths: &[Path]| nonzero(&paths[0]).and_then(|_| zero(&paths[1])).map(drop);
        (self.cursor()?).conditional(ConditionalKind::If, test.into(), 2, build)
    }

    /// Runs a body, on the device, for as long as the [`Test`] is not zero. It is tested before each
    /// pass. The closure runs once, to build the body.
    ///
    /// ```
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::best()?;
    /// // Each pass moves the queue up by one, until its head is zero.
    /// let queue = device.buffer_from(&[3u32, 2, 0, 9])?;
    /// let graph = Graph::new();
    /// graph.path(&device).while_nonzero(&queue, |body| {
    ///     let rest = body.alloc::<u32>(3)?;
    ///     body.copy(&rest, &queue.slice(1..)?)?;
    ///     body.copy(&queue, &rest)
    /// })?;
    /// graph.instantiate(&device)?.launch(&device.stream()?)?;
    /// assert_eq!(queue.read()?, [0, 9, 9, 9]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    #[track_caller]
    fn while_nonzero<R>(
        &self,
        test: impl Into<Test>,
        body: impl FnOnce(&Path) -> Result<R>,
    ) -> Result<Node> {
        (self.cursor()?).conditional(ConditionalKind::While, test.into(), 1, |paths| {
            body(&paths[0]).map(drop)
        })
    }

    /// Runs the body that the [`Test`] numbers, or none if it is `count` or more. The closure builds
    /// each body in turn.
    #[track_caller]
    fn switch<R>(
        &self,
        test: impl Into<Test>,
        count: usize,
        mut body: impl FnMut(usize, &Path) -> Result<R>,
    ) -> Result<Node> {
        let build = |paths: &[Path]| {
            paths
                .iter()
                .enumerate()
                .try_for_each(|(index, path)| body(index, path).map(drop))
        };
        (self.cursor()?).conditional(ConditionalKind::Switch, test.into(), count, build)
    }

    /// Allocates a [graph buffer](Buffer) with unspecified contents. On a stream that is not
    /// capturing, it allocates an ordinary buffer.
    #[track_caller]
    fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, &AllocOptions::default())
    }

    /// As [`alloc`](Self::alloc), on another device or in other memory.
    #[track_caller]
    fn alloc_with<T: Pod>(&self, len: usize, options: &AllocOptions) -> Result<Buffer<T>> {
        (self.cursor()?).alloc(len, options, None::<fn(&View<T>) -> Result<NodeParams>>)
    }

    /// As [`alloc`](Self::alloc), filled with a value in each launch.
    #[track_caller]
    fn alloc_filled<T: Pod>(
        &self,
        len: usize,
        element: impl Into<Element<T>>,
    ) -> Result<Buffer<T>> {
        let fill = |to: &View<T>| {
            Ok(NodeParams::Fill {
                to: to.as_bytes(),
                element: element.into().0,
                rows: None,
            })
        };
        (self.cursor()?).alloc(len, &AllocOptions::default(), Some(fill))
    }

    /// As [`alloc`](Self::alloc), set in each launch to a copy of `elements` that is taken now.
    #[track_caller]
    fn alloc_from<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let copy = |to: &View<T>| {
            let from = to.device().uploaded(elements)?.as_bytes();
            Ok(NodeParams::Copy {
                to: to.as_bytes(),
                from,
                strided: None,
            })
        };
        (self.cursor()?).alloc(elements.len(), &AllocOptions::default(), Some(copy))
    }

    /// Frees a graph buffer or an output. On a stream that is not capturing, it also takes an
    /// ordinary buffer, which goes when nothing else refers to it.
    #[track_caller]
    fn free<T: Pod>(&self, buffer: Buffer<T>) -> Result<Node> {
        match self.cursor()? {
            _ if buffer.is_empty() => Ok(Node::none()),
            Cursor::Eager(stream) => stream.free_now(buffer.ir()).map(|()| Node::none()),
            Cursor::Recording(path) => {
                path.add(NodeParams::Free(buffer.as_bytes()), Location::caller())
            }
        }
    }
}

impl Ops for Stream {}
impl Ops for Path {}
impl Ops for Graph {}
impl Ops for Node {}
