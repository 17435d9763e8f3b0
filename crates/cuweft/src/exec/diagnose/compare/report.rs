//! What a comparison found.

use std::fmt;

use cuweft_ir::NodeName;

use super::memory::Mismatch;
use crate::error::hexadecimal;

/// The first place where two runs from the same memory differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// The node whose result differs; for [`Cause::Escaped`], the first that reads the element.
    /// `None` if no node is given the element.
    pub node: Option<NodeName>,
    /// The buffer, as errors name it.
    pub buffer: String,
    /// The index of its first element that differs; of a byte, if cuweft did not make the buffer.
    pub element: usize,
    /// How many of its elements differ.
    pub count: usize,
    /// The element's value as written, or in the eager code.
    pub expected: String,
    /// Its value in the other run.
    pub found: String,
    /// Which runs differ.
    pub cause: Cause,
}

/// Which two runs differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The graph as written and its plan: a promise about a kernel's memory is broken, an edge is
    /// missing, or the optimizer is wrong.
    Plan,
    /// Two runs of the graph as written: a kernel races, adds floats atomically or reads a clock.
    Unrepeatable,
    /// Two runs as written, whose graph buffers start as zeros and as bytes of 0xff: a node reads
    /// what nothing has written.
    Unwritten,
    /// The eager code and its capture, in something that a node writes.
    Capture,
    /// The eager code and its capture, in something that no node writes.
    Escaped,
}

impl Divergence {
    pub(super) fn new(node: Option<NodeName>, mismatch: &Mismatch, cause: Cause) -> Self {
        let element = mismatch.buffer.origin.get().map(|origin| origin.element);
        Self {
            node,
            buffer: mismatch.buffer.to_string(),
            element: mismatch.element,
            count: mismatch.count,
            expected: value(element, &mismatch.expected),
            found: value(element, &mismatch.found),
            cause,
        }
    }
}

/// An element as the number that it is, or else as its bits.
fn value(element: Option<&str>, bytes: &[u8]) -> String {
    macro_rules! first_of {
        ($($number:ty),*) => {
            None$(.or_else(|| {
                let bytes = bytes.try_into().ok().filter(|_| element == Some(stringify!($number)))?;
                Some(format!("{:?}", <$number>::from_le_bytes(bytes)))
            }))*
        };
    }
    let number = first_of!(f32, f64, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);
    // One NaN prints like another.
    (number.filter(|text| text != "NaN")).unwrap_or_else(|| hexadecimal(bytes))
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            node,
            buffer,
            element,
            count,
            expected,
            found,
            cause,
        } = self;
        let (first, second) = match cause {
            Cause::Plan => ("as written", "in the plan"),
            Cause::Unrepeatable => ("in one run as written", "in the next"),
            Cause::Unwritten => ("if graph buffers start as zeros", "if as bytes of 0xff"),
            Cause::Capture | Cause::Escaped => ("in the eager code", "in the replay"),
        };
        node.iter().try_for_each(|node| write!(f, "{node}: "))?;
        write!(
            f,
            "element {element} of {buffer} is {expected} {first}, but {found} {second}"
        )?;
        if *count > 1 {
            write!(f, " ({count} elements differ)")?;
        }
        f.write_str(match cause {
            Cause::Unwritten => "; a graph buffer is read before it is written",
            Cause::Escaped => "; no node writes it, so that work escaped the capture",
            Cause::Plan | Cause::Unrepeatable | Cause::Capture => "",
        })
    }
}
