//! The size and attributes of a launch.

use bytemuck::Pod;
use cuweft_ir::{self as ir, Binding, CachePreference, ClusterPolicy, EdgeKind};

use crate::{Count, View};

/// Sizes along x, y and z: one [`Count`], or a tuple or array of two or three.
#[derive(Clone, Debug)]
pub struct Dims([Count; 3]);

impl<X: Into<Count>> From<X> for Dims {
    fn from(x: X) -> Self {
        (x, 1, 1).into()
    }
}

impl<X: Into<Count>, Y: Into<Count>> From<(X, Y)> for Dims {
    fn from((x, y): (X, Y)) -> Self {
        (x, y, 1).into()
    }
}

impl<X: Into<Count>, Y: Into<Count>, Z: Into<Count>> From<(X, Y, Z)> for Dims {
    fn from((x, y, z): (X, Y, Z)) -> Self {
        Self([x.into(), y.into(), z.into()])
    }
}

impl From<[u32; 3]> for Dims {
    fn from(sides: [u32; 3]) -> Self {
        Self(sides.map(Count::from))
    }
}

/// The size and attributes of a launch. An empty grid launches nothing.
///
/// ```
/// use cuweft::Shape;
/// assert_eq!(Shape::linear(1000, 256).grid(), [4, 1, 1]);
/// let tiles = Shape::new((8, 8), (16, 16)).shared_bytes(4096).cluster([2, 1, 1]);
/// assert_eq!(tiles.block(), [16, 16, 1]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub(crate) ir: ir::Shape,
    pub(crate) start: EdgeKind,
    /// `None` in place of the default, so that most shapes are quick to copy.
    extras: Option<Box<Extras>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Extras {
    pub(super) attributes: ir::Attributes,
    pub(super) bindings: ir::Bindings,
}

impl From<&Shape> for Shape {
    #[inline(always)]
    fn from(shape: &Shape) -> Self {
        match shape.extras {
            None => Self {
                extras: None,
                ..*shape
            },
            Some(_) => shape.clone_with_extras(),
        }
    }
}

impl Shape {
    /// Out of line, so that the usual copy is small enough to inline.
    #[inline(never)]
    fn clone_with_extras(&self) -> Self {
        self.clone()
    }

    #[inline]
    pub(super) fn of(ir: ir::Shape, extras: Extras) -> Self {
        let is_plain = extras.attributes.are_default() && extras.bindings.is_empty();
        Self {
            ir,
            start: EdgeKind::Full,
            extras: (!is_plain).then(|| Box::new(extras)),
        }
    }

    pub(super) fn with(self, change: impl FnOnce(&mut Extras)) -> Self {
        let mut extras = self.extras.map_or_else(Extras::default, |extras| *extras);
        change(&mut extras);
        Self::of(self.ir, extras).start_on(self.start)
    }

    pub(super) fn extras(&self) -> Extras {
        self.extras.as_deref().cloned().unwrap_or_default()
    }

    /// Whether it has no attributes and follows no parameter.
    #[inline]
    pub(super) fn is_plain(&self) -> bool {
        self.extras.is_none()
    }

    /// A grid of blocks of threads.
    pub fn new(grid: impl Into<Dims>, block: impl Into<Dims>) -> Self {
        let mut bindings = ir::Bindings::new();
        let mut sides = |Dims(counts), bind: fn(usize, ir::Count) -> Binding| {
            std::array::from_fn(|axis| {
                follow(&counts[axis], &mut bindings, |count| bind(axis, count))
            })
        };
        let ir = ir::Shape {
            grid: sides(grid.into(), Binding::Grid),
            block: sides(block.into(), Binding::Block),
            shared_bytes: 0,
        };
        Self::of(
            ir,
            Extras {
                bindings,
                ..Extras::default()
            },
        )
    }

    /// As many blocks of `threads` as it takes to give each of `elements` a thread.
    pub fn linear(elements: impl Into<Count>, threads: u32) -> Self {
        Self::new(elements.into().scaled(1, threads.max(1).into()), threads)
    }

    /// Gives each block dynamic shared memory.
    #[must_use]
    pub fn shared_bytes(mut self, bytes: impl Into<Count>) -> Self {
        let mut followed = ir::Bindings::new();
        self.ir.shared_bytes = follow(&bytes.into(), &mut followed, Binding::SharedBytes);
        self.with(|Extras { bindings, .. }| {
            bindings.retain(|binding| !matches!(binding, Binding::SharedBytes(_)));
            bindings.extend(followed);
        })
    }

    /// Groups blocks into clusters of this shape, which must divide the grid.
    #[must_use]
    pub fn cluster(self, blocks: [u32; 3]) -> Self {
        self.with(|extras| extras.attributes.cluster = Some(blocks))
    }

    /// Says where the blocks of a cluster go.
    #[must_use]
    pub fn cluster_policy(self, policy: ClusterPolicy) -> Self {
        self.with(|extras| extras.attributes.cluster_policy = Some(policy))
    }

    /// Makes all blocks resident together, so that the grid can synchronize. There can be at most
    /// [`Kernel::resident_blocks`](crate::Kernel::resident_blocks).
    #[must_use]
    pub fn cooperative(self) -> Self {
        self.with(|extras| extras.attributes.cooperative = true)
    }

    /// Sets the priority; lower numbers run first. In a graph it counts with
    /// [`node_priorities`](crate::ExecOptions::node_priorities).
    #[must_use]
    pub fn priority(self, priority: i32) -> Self {
        self.with(|extras| extras.attributes.priority = Some(priority))
    }

    /// Asks for a split between shared memory and cache.
    #[must_use]
    pub fn cache(self, preference: CachePreference) -> Self {
        self.with(|extras| extras.attributes.cache = Some(preference))
    }

    /// Asks that this share of the accesses to `view` stay in the second-level cache.
    #[must_use]
    pub fn persist<T: Pod>(self, view: &View<T>, percent: u8) -> Self {
        let window = ir::AccessWindow {
            view: view.any.ir.clone(),
            persisting_percent: percent,
        };
        self.with(|extras| extras.attributes.access_window = Some(Box::new(window)))
    }

    /// Joins the new node to the kernels before it with edges of this kind. With a programmatic
    /// kind, the kernel must run `griddepcontrol.wait` before it touches what they use. A stream
    /// that is not capturing waits for them in full.
    #[must_use]
    pub fn start_on(mut self, kind: EdgeKind) -> Self {
        self.start = kind;
        self
    }

    /// Blocks along x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.ir.grid
    }

    /// Threads per block along x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.ir.block
    }

    /// Dynamic shared memory per block.
    pub fn dynamic_shared_bytes(&self) -> u32 {
        self.ir.shared_bytes
    }

    /// Its attributes.
    pub fn attributes(&self) -> Attributes {
        let ir::Attributes {
            cluster,
            cluster_policy,
            cooperative,
            priority,
            cache,
            access_window,
            footprint: _,
        } = self.extras().attributes;
        let persisting = access_window.as_deref().map(|window| {
            let view = View::from_any(window.view.clone().into());
            (view, window.persisting_percent)
        });
        Attributes {
            cluster,
            cluster_policy,
            cooperative,
            priority,
            cache,
            persisting,
        }
    }
}

/// What the methods of a [`Shape`] have set beyond its size.
// The IR's own type would hand out its buffers, whose memory anyone could then replace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// Blocks per [cluster](Shape::cluster) along x, y and z.
    pub cluster: Option<[u32; 3]>,
    /// Where the blocks of a cluster go.
    pub cluster_policy: Option<ClusterPolicy>,
    /// Whether the launch is [cooperative](Shape::cooperative).
    pub cooperative: bool,
    /// Its [priority](Shape::priority).
    pub priority: Option<i32>,
    /// The split between shared memory and cache.
    pub cache: Option<CachePreference>,
    /// The view and the percentage given to [`persist`](Shape::persist).
    pub persisting: Option<(View<u8>, u8)>,
}

/// The count's default, with a binding added if it follows a parameter.
#[inline]
fn follow(
    Count(count): &Count,
    bindings: &mut ir::Bindings,
    bind: impl FnOnce(ir::Count) -> Binding,
) -> u32 {
    if count.parameter().is_some() {
        bindings.push(bind(count.clone()));
    }
    count.evaluate_as_side(&ir::Values::default())
}
