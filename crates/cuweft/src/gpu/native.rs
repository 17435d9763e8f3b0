//! The driver's handles behind cuweft's objects. Each stays cuweft's: it is valid while its owner
//! lives, and must not be destroyed.

use cuweft_cuda::driver::sys::{CUcontext, CUevent, CUfunction, CUstream};

use crate::error::Result;
use crate::{Device, Event, Kernel, Stream};

impl Device {
    /// Its primary context, which stays valid for the life of the process.
    pub fn raw_context(&self) -> Result<CUcontext> {
        Ok(self.gpu("a raw context")?.raw_context())
    }
}

impl Stream {
    /// The driver's stream, valid while this one lives.
    ///
    /// cuweft does not see work that is submitted through the handle: it neither orders it against
    /// other streams nor waits for it. [`foreign`](crate::Ops::foreign) does both.
    ///
    /// # Errors
    /// The stream is capturing, so the work would escape the capture.
    #[track_caller]
    pub fn raw(&self) -> Result<CUstream> {
        self.device().gpu("a raw stream")?;
        Ok(cuweft_cuda::Queue::of(self.timeline("asked for its raw handle")?.queue()).raw())
    }
}

impl Event {
    /// The driver's event, valid while this one lives.
    pub fn raw(&self) -> Result<CUevent> {
        self.device().gpu("a raw event")?;
        Ok(cuweft_cuda::Event::of(self.backend()?).raw())
    }
}

impl Kernel {
    /// The driver's function, valid while this kernel lives.
    pub fn raw(&self) -> Result<CUfunction> {
        self.device().gpu("a raw function")?;
        Ok(cuweft_cuda::Function::of(&self.0).raw())
    }
}
