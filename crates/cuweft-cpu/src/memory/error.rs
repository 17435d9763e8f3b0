//! Why an allocation or an access fails.

use std::fmt;

/// The host has no room for an allocation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("out of memory allocating {bytes} bytes for {name}")]
pub struct OutOfMemory {
    /// The size asked for.
    pub bytes: usize,
    /// What faults would have called the allocation.
    pub name: String,
}

/// An access that no allocation allows.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct AccessError {
    /// What is wrong with it.
    pub violation: Violation,
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// The buffer that it was evidently meant for.
    pub place: Option<Place>,
}

/// The ways in which an access can be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Violation {
    /// Some of it lies outside the buffer.
    OutOfBounds,
    /// The buffer has been freed.
    AfterFree,
    /// The address is no multiple of the size.
    Misaligned,
}

/// A byte's position relative to a buffer or variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The buffer's name in backticks, or a description of it.
    pub buffer: String,
    /// The buffer's length in bytes.
    pub size: u64,
    /// Bytes from the buffer's start.
    pub offset: i64,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "offset {} of {} ({} bytes)",
            self.offset, self.buffer, self.size
        )
    }
}

impl fmt::Display for AccessError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.violation {
            Violation::OutOfBounds => "out-of-bounds access",
            Violation::AfterFree => "use after free",
            Violation::Misaligned => "misaligned access",
        };
        write!(f, "{what}: {} bytes at ", self.bytes)?;
        match &self.place {
            Some(place) => place.fmt(f),
            None => write!(f, "address {:#x}, which is in no buffer", self.address),
        }
    }
}
