//! How a back end's objects travel inside IR resources.
//!
//! | Resource | Holds |
//! |---|---|
//! | a placed buffer | `dyn Memory` |
//! | a module | `dyn Module` |
//! | a kernel | `dyn Function` |
//! | an event | `dyn Event` |
//! | a callback | `dyn HostFunction` |
//! | a semaphore, texture or foreign graph | the back end's own type |

use std::any::Any;

use cuweft_ir::Native;

use crate::host::Deferred;

/// Wraps an object for a resource to hold.
pub fn wrap<T: ?Sized + Send + Sync + 'static>(object: Box<T>) -> Native {
    Box::new(Deferred::new(object))
}

/// The object that [`wrap`] was given.
///
/// # Panics
/// If it was given another type.
pub fn get<T: ?Sized + Send + Sync + 'static>(native: &Native) -> &T {
    concrete::<Deferred<T>>(&**native)
}

/// A back end's own type behind one of its trait objects.
///
/// # Panics
/// If it is of another back end, which the rules above never let through.
pub fn concrete<T: Any>(object: &dyn Any) -> &T {
    (object.downcast_ref()).expect("an object of the expected back end and type")
}
