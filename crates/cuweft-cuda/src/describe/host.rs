//! Calls from the driver's thread into a host node's function.

use std::ffi::c_void;
use std::sync::Arc;

use cuweft_backend::host::{self, HostBytes};
use cuweft_ir::{Host, Native, WeakResource};

use super::Locate;
use crate::driver::sys::{CUDA_HOST_NODE_PARAMS_v2, CUstream};
use crate::driver::{self, Driver};
use crate::memory::host_pointer;

/// What the driver's pointer points to. It does not keep the function: whoever submits work keeps
/// that for exactly as long as it can be called, even if a fault means that it never is.
pub(crate) struct HostCall {
    callback: WeakResource<Native>,
    views: Vec<HostBytes>,
}

// SAFETY: the pointers are only handed to the function, whose accesses have been ordered.
unsafe impl Send for HostCall {}
// SAFETY: as above.
unsafe impl Sync for HostCall {}

impl HostCall {
    pub(crate) fn new(host: &Host, address_of: Locate<'_>) -> Arc<Self> {
        let bytes = |(view, _): &_| HostBytes {
            pointer: host_pointer(address_of(view)),
            len: view.bytes as usize,
        };
        Arc::new(Self {
            callback: host.callback.downgrade(),
            views: host.views.iter().map(bytes).collect(),
        })
    }

    /// Whether work that calls it could still be running.
    pub(crate) fn is_needed(&self) -> bool {
        self.callback.is_alive()
    }

    /// A node that calls it. The caller keeps it for as long as it [is needed](Self::is_needed).
    pub(crate) fn node(self: &Arc<Self>) -> CUDA_HOST_NODE_PARAMS_v2 {
        unsafe extern "C" fn call(data: *mut c_void) {
            // SAFETY: the pointer is the one below, and the executable keeps its target.
            unsafe { (*data.cast::<HostCall>()).call() }
        }
        CUDA_HOST_NODE_PARAMS_v2 {
            fn_: Some(call),
            userData: Arc::as_ptr(self).cast_mut().cast(),
        }
    }

    /// Has a stream call it once.
    ///
    /// # Safety
    /// As for [`cuweft_backend::Queue::run`].
    pub(crate) unsafe fn submit(
        self: Arc<Self>,
        driver: &Driver,
        stream: CUstream,
    ) -> Result<(), driver::Error> {
        unsafe extern "C" fn call_once(data: *mut c_void) {
            // SAFETY: the reference below is taken back once.
            unsafe { Arc::from_raw(data.cast::<HostCall>()).call() }
        }
        let data = Arc::into_raw(self);
        // SAFETY: a call that was refused never runs, so its reference is taken back here instead.
        unsafe {
            (driver.cuLaunchHostFunc(stream, Some(call_once), data.cast_mut().cast()))
                .inspect_err(|_| drop(Arc::from_raw(data)))
        }
    }

    /// # Safety
    /// The work that it belongs to is running.
    unsafe fn call(&self) {
        if let Some(callback) = self.callback.upgrade() {
            // SAFETY: that work keeps the views, and has been ordered by them.
            unsafe { host::call(&callback, &self.views) };
        }
    }
}
