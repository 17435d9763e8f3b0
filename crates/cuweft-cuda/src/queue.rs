//! Streams and events.

use std::ptr;
use std::time::Duration;

use cuweft_backend::{self as backend, Error, Result, Timing, native};
use cuweft_ir::{self as ir, Fill, Launch, Op, View};
use parking_lot::Mutex;

use crate::capture::ForeignGraph;
use crate::context::{Context, Handle};
use crate::describe::{self, HostCall, Scratch};
use crate::driver::sys::{
    CUevent, CUevent_flags, CUevent_st, CUlaunchConfig, CUresult, CUstream, CUstream_flags,
    CUstream_st, CUstreamCaptureStatus,
};
use crate::driver::{self, Driver, output};
use crate::error::{reword, unless};

/// A stream that never synchronizes with the default stream, which a capture would forbid.
pub(crate) fn create_stream(driver: &Driver) -> Result<Handle<CUstream_st>> {
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
    // SAFETY: the pointer is valid for the call.
    Ok(Handle(output(|raw| unsafe {
        driver.cuStreamCreate(raw, flags)
    })?))
}

/// Whether no queue of the context has work or is capturing.
pub(crate) fn all_idle(context: &Context) -> Result<bool> {
    let driver = context.enter()?;
    // A capture that began between the two questions would be spoiled by the second.
    let _no_new_capture = context.open_captures.lock();
    for &Handle(stream) in context.streams.lock().iter() {
        // SAFETY: a stream leaves the list before it is destroyed. Asking whether it is capturing
        // is harmless, while the query would spoil a capture.
        let is_idle =
            unsafe { !is_capturing(&driver, stream)? && is_ready(driver.cuStreamQuery(stream))? };
        if !is_idle {
            return Ok(false);
        }
    }
    Ok(true)
}

/// # Safety
/// The stream is live.
unsafe fn is_capturing(driver: &Driver, stream: CUstream) -> Result<bool> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise.
    let asked = unsafe { driver.cuStreamIsCapturing(stream, &mut status) };
    // The default stream refuses the question while a stream that it waits for captures.
    let answer = unless(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, asked)?;
    Ok(answer.is_none() || status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

pub(crate) fn is_ready(query: Result<(), driver::Error>) -> Result<bool> {
    Ok(unless(CUresult::CUDA_ERROR_NOT_READY, query)?.is_some())
}

/// A stream.
pub struct Queue {
    pub(crate) context: &'static Context,
    raw: Handle<CUstream_st>,
    scratch: Mutex<Scratch>,
    /// What keeps a stream that other code has made.
    owner: Option<ir::Native>,
}

impl crate::Device {
    /// A queue on a stream that other code has made.
    ///
    /// # Safety
    /// The stream is of this context, and lives as long as `owner`.
    pub unsafe fn adopt_stream(&self, raw: CUstream, owner: ir::Native) -> Result<Queue> {
        const PER_THREAD: usize = 2;
        if raw.addr() == PER_THREAD {
            let why = "the per-thread default stream is another stream on each thread, so it cannot be shared";
            return Err(Error::Unsupported(why.into()));
        }
        Ok(Queue::on(self.context, Handle(raw), Some(owner)))
    }
}

impl Queue {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        Ok(Self::on(context, create_stream(&*context.enter()?)?, None))
    }

    fn on(context: &'static Context, raw: Handle<CUstream_st>, owner: Option<ir::Native>) -> Self {
        context.streams.lock().push(Handle(raw.0));
        Self {
            context,
            raw,
            scratch: Mutex::default(),
            owner,
        }
    }

    /// The stream behind a queue of this back end.
    pub fn of(queue: &dyn backend::Queue) -> &Self {
        native::concrete(queue)
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// Work in another's capture would not run now, and could run later, when its memory is gone.
    pub(crate) fn check_not_captured(&self, driver: &Driver) -> Result<()> {
        // SAFETY: its owner keeps the stream.
        if self.owner.is_some() && unsafe { is_capturing(driver, self.raw()) }? {
            let why = "other code is capturing on this stream, so cuweft cannot submit to it";
            return Err(Error::Unsupported(why.into()));
        }
        Ok(())
    }

    /// # Safety
    /// As for [`backend::Queue::run`].
    unsafe fn launch(&self, driver: &Driver, launch: &Launch, scratch: &mut Scratch) -> Result<()> {
        let mut attributes = describe::attributes(launch, &View::start)?;
        let kernel = scratch.kernel(launch, View::start, |_| {
            unreachable!("an eager launch has no conditions")
        })?;
        let config = CUlaunchConfig {
            gridDimX: kernel.gridDimX,
            gridDimY: kernel.gridDimY,
            gridDimZ: kernel.gridDimZ,
            blockDimX: kernel.blockDimX,
            blockDimY: kernel.blockDimY,
            blockDimZ: kernel.blockDimZ,
            sharedMemBytes: kernel.sharedMemBytes,
            hStream: self.raw(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: there is a pointer for each argument, and the caller answers for the kernel.
        Ok(unsafe {
            driver.cuLaunchKernelEx(&config, kernel.func, kernel.kernelParams, ptr::null_mut())
        }?)
    }

    /// # Safety
    /// As for [`backend::Queue::run`].
    unsafe fn fill(&self, driver: &Driver, fill: &Fill) -> Result<(), driver::Error> {
        let (set, stream) = (describe::fill(fill, &View::start), self.raw());
        let (to, pitch, value, width, height) =
            (set.dst, set.pitch, set.value, set.width, set.height);
        // SAFETY: the verifier has checked the bounds. One row takes the call that has no limit on its pitch.
        unsafe {
            match (set.elementSize, height) {
                (1, 1) => driver.cuMemsetD8Async(to, value as u8, width, stream),
                (2, 1) => driver.cuMemsetD16Async(to, value as u16, width, stream),
                (_, 1) => driver.cuMemsetD32Async(to, value, width, stream),
                (1, _) => driver.cuMemsetD2D8Async(to, pitch, value as u8, width, height, stream),
                (2, _) => driver.cuMemsetD2D16Async(to, pitch, value as u16, width, height, stream),
                (_, _) => driver.cuMemsetD2D32Async(to, pitch, value, width, height, stream),
            }
        }
    }
}

impl backend::Queue for Queue {
    unsafe fn run(&self, op: &Op) -> Result<()> {
        let (driver, stream) = (self.context.enter()?, self.raw());
        self.check_not_captured(&driver)?;
        let scratch = &mut *self.scratch.lock();
        let is_pinned = |view: &View| view.buffer.kind == ir::MemoryKind::Pinned;
        // SAFETY: the caller has checked the op and keeps its resources. Each description points
        // into the scratch space, which the driver has read by the time it returns.
        unsafe {
            match op {
                Op::Kernel(launch) => self.launch(&driver, launch, scratch)?,
                Op::Copy(copy) if is_pinned(&copy.to) && is_pinned(&copy.from) => {
                    describe::copy_on_host(&driver, stream, copy)?
                }
                Op::Copy(ir::Copy {
                    to,
                    from,
                    strided: None,
                }) => {
                    driver.cuMemcpyAsync(to.start(), from.start(), from.bytes as usize, stream)?;
                }
                Op::Copy(copy) => {
                    driver.cuMemcpy3DAsync_v2(&describe::copy(copy, &View::start)?, stream)?
                }
                Op::Fill(fill) => self.fill(&driver, fill)?,
                Op::Host(host) => HostCall::new(host, &View::start).submit(&driver, stream)?,
                Op::RecordEvent(event) => driver.cuEventRecord(Event::raw_of(event), stream)?,
                Op::WaitEvent(event) => {
                    driver.cuStreamWaitEvent(stream, Event::raw_of(event), 0)?
                }
                Op::SignalSemaphores(list) => {
                    let list = scratch.signals(list);
                    driver.cuSignalExternalSemaphoresAsync(
                        list.extSemArray,
                        list.paramsArray,
                        list.numExtSems,
                        stream,
                    )?;
                }
                Op::WaitSemaphores(list) => {
                    let list = scratch.waits(list);
                    driver.cuWaitExternalSemaphoresAsync(
                        list.extSemArray,
                        list.paramsArray,
                        list.numExtSems,
                        stream,
                    )?;
                }
                Op::MemoryOps(steps) => {
                    let batch = scratch.memory_ops(self.context, steps, &View::start)?;
                    driver.cuStreamBatchMemOp_v2(stream, batch.count, batch.paramArray, 0)?;
                }
                Op::Foreign(foreign) => ForeignGraph::of(foreign).launch(&driver, stream)?,
                Op::Empty | Op::Child(_) | Op::Conditional(_) | Op::Alloc(_) | Op::Free(_) => {
                    unreachable!("a queue is never given a {} op", op.kind())
                }
            }
        }
        Ok(())
    }

    fn record(&self, event: &dyn backend::Event) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe {
            self.context
                .enter()?
                .cuEventRecord(Event::of(event).raw(), self.raw())
        }?)
    }

    fn wait(&self, event: &dyn backend::Event) -> Result<()> {
        // SAFETY: both are live.
        Ok(unsafe {
            self.context
                .enter()?
                .cuStreamWaitEvent(self.raw(), Event::of(event).raw(), 0)
        }?)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { self.context.enter()?.cuStreamSynchronize(self.raw()) }?)
    }

    fn take_fault(&self) -> Option<Error> {
        self.context.take_unreported()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let mut streams = self.context.streams.lock();
        // Several queues may share another's stream, and each has an entry.
        if let Some(entry) = streams.iter().position(|other| other.0 == self.raw()) {
            streams.swap_remove(entry);
        }
        drop(streams);
        if self.owner.is_none() {
            // SAFETY: the stream is ours, and not used again.
            self.context
                .destroy(|driver| unsafe { driver.cuStreamDestroy_v2(self.raw()) });
        }
    }
}

/// An event.
pub struct Event {
    context: &'static Context,
    raw: Handle<CUevent_st>,
}

impl Event {
    pub(crate) fn new(context: &'static Context, timing: Timing) -> Result<Self> {
        let flags = match timing {
            Timing::On => CUevent_flags::CU_EVENT_DEFAULT,
            Timing::Off => CUevent_flags::CU_EVENT_DISABLE_TIMING,
        };
        let driver = context.enter()?;
        // SAFETY: the pointer is valid for the call.
        let raw = output(|raw| unsafe { driver.cuEventCreate(raw, flags.0) })?;
        Ok(Self {
            context,
            raw: Handle(raw),
        })
    }

    /// The event behind one of this back end.
    pub fn of(event: &dyn backend::Event) -> &Self {
        native::concrete(event)
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUevent {
        self.raw.0
    }

    pub(crate) fn raw_of(event: &ir::Event) -> CUevent {
        Self::of(native::get::<dyn backend::Event>(&event.native)).raw()
    }
}

impl backend::Event for Event {
    fn has_happened(&self) -> Result<bool> {
        // SAFETY: the event is live.
        is_ready(unsafe { self.context.enter()?.cuEventQuery(self.raw()) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { self.context.enter()?.cuEventSynchronize(self.raw()) }?)
    }

    fn since(&self, earlier: &dyn backend::Event) -> Result<Duration> {
        let driver = self.context.enter()?;
        // SAFETY: both events are live.
        let milliseconds = output(|time| unsafe {
            driver.cuEventElapsedTime(time, Self::of(earlier).raw(), self.raw())
        })
        .map_err(|error| {
            reword(error, |why| {
                format!("only timing events that have been recorded have a time: {why}")
            })
        })?;
        // Events in the wrong order have a negative time between them.
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        self.context
            .destroy(|driver| unsafe { driver.cuEventDestroy_v2(self.raw()) });
    }
}
