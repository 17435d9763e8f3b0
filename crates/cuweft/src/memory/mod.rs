//! Typed memory: buffers, views of them, and the host's access to both.

mod buffer;
mod host_access;
mod view;

use std::ptr::NonNull;

use cuweft_backend::{Memory, native};
use cuweft_ir::{Placed, Storage};

pub(crate) use buffer::size_for;
pub use buffer::{AllocOptions, Buffer};
pub use host_access::{HostMut, HostRef};
pub use view::View;
pub(crate) use view::{AnyView, pins};

/// Memory that belongs to something else, which this keeps alive.
pub(crate) struct Lent<T> {
    address: u64,
    host_pointer: Option<NonNull<u8>>,
    _owner: T,
}

// SAFETY: the pointer is only handed on; whoever follows it has ordered the access.
unsafe impl<T: Send> Send for Lent<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Lent<T> {}

impl<T: Send + Sync + 'static> Lent<T> {
    pub(crate) fn new(address: u64, host_pointer: Option<NonNull<u8>>, owner: T) -> Self {
        Self {
            address,
            host_pointer,
            _owner: owner,
        }
    }

    pub(crate) fn into_storage(self) -> Storage {
        fixed(Box::new(self))
    }
}

impl<T: Send + Sync + 'static> Memory for Lent<T> {
    fn address(&self) -> u64 {
        self.address
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.host_pointer
    }
}

pub(crate) fn fixed(memory: Box<dyn Memory>) -> Storage {
    let address = memory.address();
    let native = native::wrap(memory);
    Storage::Fixed(Placed { address, native })
}
