//! What can go wrong.

use cuweft_ir::verify::{Invalid, Problem};
use cuweft_ir::{DeviceId, NodeName};

use crate::Refusal;

/// The result of a cuweft call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What can go wrong. Each message is complete in itself. Unless a variant says otherwise, the call
/// that failed has changed nothing.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A node breaks a rule.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// A call that adds no node breaks a rule.
    #[error(transparent)]
    Rule(Box<Problem>),
    /// PTX could not be read.
    #[error(transparent)]
    Ptx(#[from] cuweft_ptx::ParseError),
    /// A device is missing, refused something, or faulted. After a fault, the work was cut short.
    #[error(transparent)]
    Device(cuweft_backend::Error),
    /// A device refused a node, or faulted in it.
    #[error("{node}: {error}")]
    DeviceAt {
        /// The node, as written.
        node: Box<NodeName>,
        /// What the device said.
        error: cuweft_backend::Error,
    },
    /// A host callback panicked. The rest of its launch still ran.
    #[error("{node} panicked: {message}")]
    Panic {
        /// The host node.
        node: Box<NodeName>,
        /// The panic's message.
        message: String,
    },
    /// A device loop was ended from outside. The rest of its launch still ran.
    #[error("{node} was stopped: {why}")]
    Stopped {
        /// The loop.
        node: Box<NodeName>,
        /// What ended it.
        why: crate::diagnose::Stop,
    },
    /// A wait gave up. The work goes on.
    #[error("the work was not over after {0:?}")]
    TimedOut(std::time::Duration),
    /// A profile was asked of an executable of this graph before its first launch.
    #[error("graph {0:?} has not run yet, so it has no profile")]
    NotRunYet(String),
    /// An update that had to be applied in place could not be.
    #[error(transparent)]
    Refused(Box<Refusal>),
    /// Something does not fit in the budget of an [`ExecCache`](crate::ExecCache).
    #[error("the cache needs {needed} bytes for this, but its budget leaves {available}")]
    OverBudget {
        /// The bytes that it would take.
        needed: u64,
        /// The bytes that it can have.
        available: u64,
    },
    /// A name stands for nothing.
    #[error("there is no {what} named {name:?}")]
    NotFound {
        /// What was looked for.
        what: &'static str,
        /// The name.
        name: String,
    },
    /// A name is taken.
    #[error("there is already a {what} named {name:?}")]
    NameTaken {
        /// What has the name.
        what: &'static str,
        /// The name.
        name: String,
    },
    /// A name is empty or all white space.
    #[error("the name of a {0} must not be blank")]
    BlankName(&'static str),
    /// A node has been removed, or belongs to another graph or body.
    #[error("{0}")]
    WrongNode(String),
    /// A graph has been disposed of, or a body's node removed.
    #[error("graph {0:?} has been disposed of, or this body of it removed")]
    Disposed(String),
    /// A parameter was given a value that it cannot take.
    #[error("parameter {name:?}: {why}")]
    Parameter {
        /// The parameter.
        name: String,
        /// What is wrong.
        why: String,
    },
    /// The host has borrowed memory that this call needs.
    #[error("{0} is borrowed by the host; drop the borrow first")]
    Borrowed(String),
    /// A graph buffer or an output is used while it has no memory, or is in the way of a launch.
    #[error("{buffer} {why}")]
    Lifetime {
        /// The buffer.
        buffer: String,
        /// What is wrong.
        why: &'static str,
    },
    /// Work for one device was given to another.
    #[error("the {what} is on {found}, but must be on {expected}")]
    WrongDevice {
        /// What is on the wrong device.
        what: &'static str,
        /// Where it is.
        found: DeviceId,
        /// Where it must be.
        expected: DeviceId,
    },
    /// A capture was used wrongly.
    #[error("{0}")]
    Capture(String),
    /// A call that uses a device was made inside a host callback.
    #[error("a host callback cannot submit work, wait for it, or otherwise use a device")]
    InCallback,
    /// An argument, or an environment variable, has a value that makes no sense.
    #[error("{0}")]
    Argument(String),
    /// The user's own error, passed through a closure.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps the user's own error, to return it from a closure that builds or captures.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }
}

/// The message, since this is what `unwrap` and a `main` that returns an error print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Rule(Box::new(problem))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

/// Refuses to go on inside a host callback, where the driver forbids its own calls.
pub(crate) fn outside_callback() -> Result<()> {
    if cuweft_backend::host::in_callback() {
        return Err(Error::InCallback);
    }
    Ok(())
}

pub(crate) fn not_blank<'a>(what: &'static str, name: &'a str) -> Result<&'a str> {
    if name.trim().is_empty() {
        return Err(Error::BlankName(what));
    }
    Ok(name)
}

pub(crate) fn same_device(what: &'static str, found: DeviceId, expected: DeviceId) -> Result<()> {
    if found != expected {
        return Err(Error::WrongDevice {
            what,
            found,
            expected,
        });
    }
    Ok(())
}

/// Refuses a graph buffer outside its graph.
pub(crate) fn never_allocated(buffer: &cuweft_ir::Buffer) -> Error {
    let buffer = buffer.to_string();
    Problem::NeverAllocated { buffer }.into()
}

/// Little-endian bytes as one number.
pub(crate) fn hexadecimal(bytes: &[u8]) -> String {
    let digits = bytes.iter().rev().map(|byte| format!("{byte:02x}"));
    format!("0x{}", digits.collect::<String>())
}

/// Reads an environment variable; unset and empty are the same.
pub(crate) fn setting<T>(
    variable: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    let parsed = value.map(|value| parse(value.to_string_lossy().trim()));
    (parsed.transpose()).map_err(|why| Error::Argument(format!("{variable}: {why}")))
}
