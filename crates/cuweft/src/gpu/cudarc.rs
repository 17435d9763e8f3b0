//! cudarc's contexts, streams, slices and functions.
//!
//! cudarc orders its work with two events on each slice, and cuweft with a record on each buffer.
//! Memory is in the hands of one of them at a time, and the order is carried over on the device
//! when it changes hands. So a launch costs nothing extra, and no event gets into a capture.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, CudaViewMut, DevicePtrMut, DriverError,
    LaunchConfig,
};
use cuweft_cuda::driver::sys::CUstream;
use cuweft_ir::verify::Problem;
use cuweft_ir::{self as ir, Access, MemoryKind};

use crate::error::{Error, Result, never_allocated, same_device};
use crate::ordering::{Borrow, Span};
use crate::stream::{Hold, Work, capture};
use crate::{Buffer, Device, Kernel, Recorder, Shape, Stream, View};

/// Lets `?` pass on a failure of cudarc's.
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::other(error)
    }
}

impl From<LaunchConfig> for Shape {
    fn from(
        LaunchConfig {
            grid_dim,
            block_dim,
            shared_mem_bytes,
        }: LaunchConfig,
    ) -> Self {
        Shape::new(grid_dim, block_dim).shared_bytes(shared_mem_bytes)
    }
}

impl Device {
    /// The device that a cudarc context is on.
    ///
    /// # Errors
    /// The context is not the device's primary one.
    pub fn from_cudarc(context: &CudaContext) -> Result<Self> {
        let device = Self::cuda(u16::try_from(context.ordinal()).unwrap_or(u16::MAX))?;
        if device.raw_context()? != context.cu_ctx().cast() {
            let why = "cuweft shares only a primary context, as `CudaContext::new` gives";
            return Err(Error::Argument(why.into()));
        }
        Ok(device)
    }
}

/// A cudarc stream that cuweft submits to as well. It dereferences to a [`Stream`].
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use cuweft::{Graph, Ops, SharedStream};
///
/// let theirs = CudaContext::new(0)?.new_stream()?;
/// let stream = SharedStream::new(&theirs)?;
/// let x = stream.adopt(theirs.clone_htod(&[1.0f32; 4])?)?;
///
/// let graph = Graph::new();
/// graph.fill(&x.slice(2..)?, 3.0)?;
/// graph.instantiate(stream.device())?.launch(&stream)?;
/// assert_eq!(theirs.clone_dtoh(&*stream.lend(&x)?)?, [1.0, 1.0, 3.0, 3.0]);
/// # Ok::<(), cuweft::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedStream {
    ours: Stream,
    theirs: Arc<CudaStream>,
}

impl SharedStream {
    /// Shares a stream. Do not begin a capture on it through cudarc while cuweft has work there.
    ///
    /// # Errors
    /// It is not of a primary context, or is the per-thread default stream.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let (device, theirs) = (Device::from_cudarc(stream.context())?, Arc::clone(stream));
        // SAFETY: the context has been checked, and the handle keeps its stream.
        let ours =
            unsafe { device.stream_from_raw(stream.cu_stream().cast(), Arc::clone(stream)) }?;
        Ok(Self { ours, theirs })
    }

    /// Takes a slice over as a buffer, without a copy or a wait. Work on the buffer follows what
    /// cudarc has submitted for the slice, and the slice is dropped when the buffer's memory would be.
    #[track_caller]
    pub fn adopt<T: Pod>(&self, mut slice: CudaSlice<T>) -> Result<Buffer<T>> {
        let device = Device::from_cudarc(slice.context())?;
        same_device("slice", device.id(), self.device().id())?;
        let (home, len) = (Arc::clone(slice.stream()), slice.len());
        // Taking the pointer has the slice's own stream wait for its events.
        let (address, _) = slice.device_ptr_mut(&home);
        self.theirs.join(&home)?;
        home.context().check_err()?;
        let buffer = device.buffer_at(address, len, Adopted(slice))?;
        self.take_back(&Borrow::ahead_of_work(buffer.ir(), Access::Write, Span::Open)?.0)?;
        Ok(buffer)
    }

    /// Lends a view to cudarc as a slice, without a copy or a wait. cudarc's work on it, on any
    /// stream, follows cuweft's; and once the loan is dropped, cuweft's follows that. Until then,
    /// cuweft refuses to use the view's buffer.
    #[track_caller]
    pub fn lend<T: Pod>(&self, view: &View<T>) -> Result<Loan<'_, T>> {
        let (buffer, address) = (
            &view.any.ir.buffer,
            linear_address(&view.any.ir, self.device())?,
        );
        if buffer.is_graph_buffer() {
            return Err(never_allocated(buffer));
        }
        let timeline = self.timeline("asked to lend memory to cudarc")?;
        capture::check_host_access(buffer, Access::Write)?;
        let (borrow, after) = Borrow::ahead_of_work(buffer, Access::Write, Span::Open)?;
        timeline.submit(Work::Blocking, |_| Ok(after), |_, _| Ok(()))?;
        // SAFETY: the borrow keeps the memory, and keeps cuweft away from it.
        let mut loan =
            unsafe { Loan::new(&self.theirs, address, view.len(), Some((self, borrow))) };
        // This records the slice's write event, which its users on other streams wait for.
        drop(loan.slice.device_ptr_mut(&self.theirs));
        self.theirs.context().check_err()?;
        Ok(loan)
    }

    /// Has cuweft's work on a borrowed buffer follow what is now on the stream.
    #[track_caller]
    fn take_back(&self, borrow: &Borrow) -> Result<()> {
        let timeline = self.timeline("given memory by cudarc")?;
        let mark = timeline.submit(
            Work::Blocking,
            |mark| Ok(borrow.hand_over(mark)),
            |_, _| Ok(()),
        )?;
        mark.hold(Hold::Any(Box::new(borrow.buffer().clone())));
        Ok(())
    }

    /// A [`Recorder`] of what cudarc code submits to this stream.
    ///
    /// # Errors
    /// The context tracks events, which would spoil every recording.
    pub fn recorder(&self) -> Result<Recorder> {
        if self.theirs.context().is_managing_stream_synchronization() {
            let why = "cudarc's event tracking waits for events from outside the capture; call `disable_event_tracking` before making any slice, or capture with `Ops::cudarc`";
            return Err(Error::Capture(why.into()));
        }
        Recorder::new(self)
    }

    /// A kernel that runs a cudarc function, and keeps its module. The optimizer leaves it as it is;
    /// give the same PTX to [`Device::load_ptx`] for kernels that it can rewrite.
    ///
    /// # Safety
    /// The function's module was loaded in this stream's context.
    pub unsafe fn kernel(&self, function: &CudaFunction) -> Result<Kernel> {
        // SAFETY: the caller's promise, and the handle keeps its module.
        unsafe {
            self.device()
                .kernel_from_raw(function.cu_function().cast(), function.clone())
        }
    }
}

impl Deref for SharedStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.ours
    }
}

/// Where cudarc finds a view; zero for a graph buffer that has not been pinned.
fn linear_address(view: &ir::View, device: &Device) -> Result<u64> {
    let (buffer, home) = (&view.buffer, view.buffer.device);
    if buffer.kind == MemoryKind::Array {
        let needed = "linear memory, not an array";
        return Err(Problem::WrongMemory {
            buffer: buffer.to_string(),
            needed,
        }
        .into());
    }
    if !buffer.is_reachable_from(device.id()) {
        return Err(Problem::Unreachable {
            buffer: buffer.to_string(),
            home,
            device: device.id(),
        }
        .into());
    }
    Ok(buffer
        .placed()
        .map_or(0, |placed| placed.address + view.offset))
}

/// cudarc frees a slice through the thread's context, and any thread may drop a buffer.
struct Adopted<T>(CudaSlice<T>);

impl<T> Drop for Adopted<T> {
    fn drop(&mut self) {
        self.0
            .context()
            .record_err(self.0.context().bind_to_thread());
    }
}

/// A view as cudarc's slice. It dereferences to a `CudaSlice` for reading; writers take
/// [`as_view_mut`](Self::as_view_mut).
pub struct Loan<'a, T> {
    /// Never dropped as a slice, which would free the memory.
    slice: ManuallyDrop<CudaSlice<T>>,
    lender: Option<(&'a SharedStream, Borrow)>,
}

impl<'a, T> Loan<'a, T> {
    /// # Safety
    /// The elements outlive the loan and the work on it.
    unsafe fn new(
        stream: &Arc<CudaStream>,
        address: u64,
        len: usize,
        lender: Option<(&'a SharedStream, Borrow)>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let slice = ManuallyDrop::new(unsafe { stream.upgrade_device_ptr(address, len) });
        Self { slice, lender }
    }

    /// It as cudarc's mutable view.
    pub fn as_view_mut(&mut self) -> CudaViewMut<'_, T> {
        self.slice.as_view_mut()
    }
}

impl<T> Deref for Loan<'_, T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.slice
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the slice is not used again. Leaking it has its stream wait for its events.
        unsafe { ManuallyDrop::take(&mut self.slice) }.leak();
        if let Some((stream, borrow)) = self.lender.take()
            && stream.take_back(&borrow).is_err()
            && stream.theirs.synchronize().is_err()
        {
            // cudarc's work may still be running, so the buffer stays borrowed.
            std::mem::forget(borrow);
        }
    }
}

impl<T> fmt::Debug for Loan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Loan<{}>({} elements)",
            std::any::type_name::<T>(),
            self.slice.len()
        )
    }
}

/// What the closure of [`Ops::cudarc`](crate::Ops::cudarc) works with.
#[derive(Debug)]
pub struct CudarcScope<'a> {
    stream: Arc<CudaStream>,
    device: &'a Device,
    uses: &'a [View<u8>],
}

impl CudarcScope<'_> {
    /// Runs `calls` with `raw` as a cudarc stream. That gets a handle to the context of its own,
    /// without event tracking, so the user's handle can keep it.
    ///
    /// # Safety
    /// The stream and `uses` are those of a call to [`Ops::foreign`](crate::Ops::foreign).
    pub(crate) unsafe fn run<R>(
        device: &Device,
        raw: CUstream,
        uses: &[View<u8>],
        calls: impl FnOnce(&CudarcScope<'_>) -> Result<R>,
    ) -> Result<R> {
        let context = CudaContext::new(device.id().ordinal.into())?;
        // SAFETY: this handle has one stream, which the caller lends.
        let stream = unsafe {
            context.disable_event_tracking();
            context.wrap_borrowed_stream(raw.cast())
        };
        let value = calls(&CudarcScope {
            stream,
            device,
            uses,
        })?;
        context.check_err()?;
        Ok(value)
    }

    /// The stream to submit to.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// A view as a slice.
    ///
    /// # Errors
    /// It does not lie within one of the views that the call declared.
    pub fn slice<T: Pod>(&self, view: &View<T>) -> Result<Loan<'_, T>> {
        let wanted = &view.any.ir;
        let holds = |used: &ir::View| {
            used.buffer == wanted.buffer
                && used.offset <= wanted.offset
                && wanted.end() <= used.end()
        };
        if !self.uses.iter().any(|used| holds(&used.any.ir)) {
            return Err(Error::Argument(format!(
                "{wanted} is not among the views that the cudarc calls declare"
            )));
        }
        // SAFETY: the work keeps the declared views.
        Ok(unsafe {
            Loan::new(
                &self.stream,
                linear_address(wanted, self.device)?,
                view.len(),
                None,
            )
        })
    }
}
