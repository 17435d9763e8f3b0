//! A kernel launch.

use smallvec::SmallVec;

use crate::{Access, Condition, Kernel, Object, View};

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
// Padded to whole vectors: copies that overlap stall the loads after them.
#[repr(align(8))]
pub struct Shape {
    /// Blocks along x, y and z.
    pub grid: [u32; 3],
    /// Threads per block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
}

impl Shape {
    /// The number of blocks.
    #[inline]
    pub fn blocks(&self) -> u64 {
        volume(self.grid)
    }

    /// The number of threads in a block.
    #[inline]
    pub fn threads_per_block(&self) -> u64 {
        volume(self.block)
    }
}

#[inline]
pub(crate) fn volume(extent: [u32; 3]) -> u64 {
    let [x, y, z] = extent.map(u64::from);
    (x * y).saturating_mul(z)
}

/// How the blocks of a cluster are spread over multiprocessors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClusterPolicy {
    /// Over as many as possible.
    Spread,
    /// Wherever the hardware finds room.
    LoadBalancing,
}

/// How a kernel would like on-chip memory split.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CachePreference {
    /// Mostly shared memory.
    Shared,
    /// Mostly first-level cache.
    L1,
    /// Half each.
    Equal,
}

/// Memory that a kernel would like kept in the second-level cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccessWindow {
    /// The memory.
    pub view: View,
    /// The share of accesses, in percent, that persist; the others stream.
    pub persisting_percent: u8,
}

/// How a kernel is launched, beyond its shape.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// Blocks per cluster along x, y and z.
    pub cluster: Option<[u32; 3]>,
    /// Where the blocks of a cluster go.
    pub cluster_policy: Option<ClusterPolicy>,
    /// Whether all blocks are resident together, so that the grid can synchronize.
    pub cooperative: bool,
    /// The scheduling priority; lower numbers run first.
    pub priority: Option<i32>,
    /// The split between shared memory and cache.
    pub cache: Option<CachePreference>,
    /// Memory to keep in the second-level cache.
    pub access_window: Option<Box<AccessWindow>>,
    /// A promise, for a kernel whose code cannot be read: it touches no memory but this, keeps no
    /// pointer to it, and has no other effect.
    pub footprint: Option<Box<[(View, Access)]>>,
}

impl Attributes {
    /// Whether none is set.
    #[inline]
    pub fn are_default(&self) -> bool {
        matches!(
            self,
            Self {
                cluster: None,
                cluster_policy: None,
                cooperative: false,
                priority: None,
                cache: None,
                access_window: None,
                footprint: None
            }
        )
    }
}

/// What an eight-byte argument word stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// The address of a view.
    View(View),
    /// The handle of a condition.
    Condition(Condition),
    /// The handle of a texture or surface. The argument bytes already hold it.
    Object {
        /// The texture or surface.
        object: Object,
        /// The memory behind it.
        view: View,
    },
}

/// An argument word that refers to a resource.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// The word's offset among the argument bytes.
    pub at: u32,
    /// What it stands for.
    pub target: Target,
}

/// A kernel with everything that one run of it takes. A usual one needs no allocation of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The kernel.
    pub kernel: Kernel,
    /// Its size.
    pub shape: Shape,
    /// Its attributes.
    pub attributes: Attributes,
    /// The arguments in the kernel's layout. Words that refer to views or conditions are zero.
    pub arguments: SmallVec<[u8; 48]>,
    /// The words that refer to resources, by rising offset.
    pub references: SmallVec<[Reference; 3]>,
}

impl Launch {
    /// Replaces `resolved` with the argument bytes that the kernel receives.
    pub fn resolve(
        &self,
        resolved: &mut Vec<u8>,
        mut address_of: impl FnMut(&View) -> u64,
        mut handle_of: impl FnMut(&Condition) -> u64,
    ) {
        let word = |Reference { at, target }: &Reference| match target {
            Target::View(view) => Some((*at, address_of(view))),
            Target::Condition(condition) => Some((*at, handle_of(condition))),
            Target::Object { .. } => None,
        };
        fill_in(
            resolved,
            &self.arguments,
            self.references.iter().filter_map(word),
        );
    }

    /// The conditions that the kernel is given.
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        (self.references.iter()).filter_map(|reference| match &reference.target {
            Target::Condition(condition) => Some(condition),
            Target::View(_) | Target::Object { .. } => None,
        })
    }
}

/// Replaces `resolved` with `arguments`, and words at the given offsets.
#[inline]
pub(crate) fn fill_in(
    resolved: &mut Vec<u8>,
    arguments: &[u8],
    words: impl Iterator<Item = (u32, u64)>,
) {
    resolved.clear();
    resolved.extend_from_slice(arguments);
    for (at, word) in words {
        resolved[at as usize..][..8].copy_from_slice(&word.to_le_bytes());
    }
}
