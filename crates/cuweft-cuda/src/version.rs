use std::fmt;

/// A CUDA release, such as 12.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 12 of 12.4.
    pub major: u32,
    /// The 4 of 12.4.
    pub minor: u32,
}

impl Version {
    /// The oldest driver that cuweft runs on.
    pub const MINIMUM: Self = Self::new(12, 4);
    /// The first that takes a cache preference on a kernel node.
    pub const CACHE_PREFERENCE: Self = Self::new(12, 5);
    /// The first with if-else and switch nodes.
    pub const BRANCHING_CONDITIONALS: Self = Self::new(12, 8);
    /// The first whose child graphs may allocate memory.
    pub const ALLOCATING_CHILDREN: Self = Self::new(12, 9);

    /// The release `major.minor`.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Decodes the driver's form, in which 12.4 is 12040.
    pub(crate) fn from_driver(encoded: u32) -> Self {
        Self::new(encoded / 1000, encoded % 1000 / 10)
    }

    /// The newest PTX that its driver takes.
    pub(crate) fn newest_ptx(self) -> (u32, u32) {
        match (self.major, self.minor) {
            // 12.6 brought no new PTX, which puts the rest of that series one behind.
            (12, minor @ 6..) => (8, minor - 1),
            (major, minor) => (major - 4, minor),
        }
    }

    pub(crate) fn to_driver(self) -> u32 {
        self.major * 1000 + self.minor * 10
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
