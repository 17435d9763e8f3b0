//! Buffers: ordinary ones, graph buffers and outputs.

use std::fmt;
use std::ops::Deref;
use std::sync::OnceLock;

use bytemuck::Pod;
use cuweft_backend::{Memory, Purpose, native};
use cuweft_ir::{self as ir, MemoryKind, Storage};

use super::{Lent, View, fixed};
use crate::error::{Error, Result};
use crate::graph::WeakNode;
use crate::{Device, Node, Stream, ordering};

/// Memory for elements of `T`. It dereferences to the [`View`] of all of them.
///
/// | Kind | Made by | Has memory |
/// |---|---|---|
/// | ordinary | [`Device::buffer`] and its kin | until nothing refers to it |
/// | graph buffer | [`Ops::alloc`](crate::Ops::alloc) while building | within each launch, from its alloc node to its free node |
/// | output | [`Exec::take_output`](crate::Exec::take_output) | until it is freed, nothing refers to it, or a relaunch ends it |
///
/// Graphs, executables and work in flight keep what they use, so a buffer can be dropped at any time.
///
/// A graph buffer without a free node is an output of its graph if this handle still exists when the
/// graph is instantiated. Otherwise it is freed after its last use, and may be optimized away.
pub struct Buffer<T: Pod> {
    view: View<T>,
    node: Option<WeakNode>,
    cleanup: Option<Stream>,
}

/// Where [`Ops::alloc_with`](crate::Ops::alloc_with) puts a buffer.
#[derive(Clone, Debug, Default)]
pub struct AllocOptions {
    /// The device; by default that of the path or stream.
    pub device: Option<Device>,
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The other devices that may read and write it.
    pub peers: Vec<Device>,
}

#[track_caller]
fn origin<T>(len: usize) -> ir::Origin {
    ir::Origin {
        element: std::any::type_name::<T>(),
        len,
        site: std::panic::Location::caller(),
    }
}

pub(crate) fn size_for<T: Pod>(len: usize, kind: MemoryKind) -> Result<u64> {
    if kind == MemoryKind::Array {
        return Err(Error::Argument(
            "a buffer is linear memory; make an array with `Device::array`".into(),
        ));
    }
    let bytes = (len as u64).checked_mul(View::<T>::ELEMENT_BYTES);
    bytes.filter(|&bytes| bytes <= 1 << 48).ok_or_else(|| {
        let element = std::any::type_name::<T>();
        Error::Argument(format!(
            "{len} elements of {element} are more than the limit of 2^48 bytes"
        ))
    })
}

impl Device {
    /// A buffer of zeros in device memory.
    #[track_caller]
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer_in(MemoryKind::Device, len)
    }

    /// A buffer in device memory that holds a copy of `elements`.
    #[track_caller]
    pub fn buffer_from<T: Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        let buffer = self.buffer(elements.len())?;
        buffer.write(elements)?;
        Ok(buffer)
    }

    /// A buffer of zeros in page-locked host memory, which the host can [borrow](View::borrow_host).
    #[track_caller]
    pub fn pinned_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer_in(MemoryKind::Pinned, len)
    }

    /// A buffer of zeros in managed memory, which the host can [borrow](View::borrow_host).
    #[track_caller]
    pub fn managed_buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.buffer_in(MemoryKind::Managed, len)
    }

    #[track_caller]
    pub(crate) fn buffer_in<T: Pod>(&self, kind: MemoryKind, len: usize) -> Result<Buffer<T>> {
        let bytes = size_for::<T>(len, kind)?;
        let origin = origin::<T>(len);
        let storage = match bytes {
            0 => Lent::new(0, None, ()).into_storage(),
            _ => fixed(self.allocate(
                bytes,
                kind,
                Purpose::Buffer,
                &format!("the buffer of {origin}"),
            )?),
        };
        let buffer = ir::Buffer::with_storage(self.id(), kind, bytes, storage);
        buffer.origin.get_or_init(|| origin);
        Ok(Buffer::of(&buffer))
    }
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn of(buffer: &ir::Buffer) -> Self {
        if buffer.is_graph_buffer() {
            ordering::usage(buffer).add_handle();
        }
        let view = View::whole(buffer);
        Self {
            view,
            node: None,
            cleanup: None,
        }
    }

    /// A graph buffer that no node allocates yet, for [`NodeParams::Alloc`](crate::NodeParams::Alloc).
    /// [`Ops::alloc`](crate::Ops::alloc) makes the buffer and its node in one call.
    #[track_caller]
    pub fn for_graph(
        device: &Device,
        len: usize,
        kind: MemoryKind,
        peers: &[Device],
    ) -> Result<Self> {
        let bytes = size_for::<T>(len, kind)?;
        let mut peers: Vec<_> = peers
            .iter()
            .filter(|peer| *peer != device)
            .map(Device::id)
            .collect();
        peers.sort();
        peers.dedup();
        if let Some(&peer) = peers.iter().find(|peer| peer.kind != device.id().kind) {
            return Err(ir::verify::Problem::OtherBackEnd { device: peer }.into());
        }
        let storage = Storage::Graph {
            peers,
            pinned: OnceLock::new(),
        };
        let (buffer, origin) = (
            ir::Buffer::with_storage(device.id(), kind, bytes, storage),
            origin::<T>(len),
        );
        buffer.origin.get_or_init(|| origin);
        Ok(Self::of(&buffer))
    }

    pub(crate) fn ir(&self) -> &ir::Buffer {
        &self.view.any.ir.buffer
    }

    pub(crate) fn ready_after(mut self, node: &Node) -> Self {
        self.node = node.downgrade();
        self
    }

    /// Gives it a name for errors and pictures. The first name stays.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        let name = self.ir().name.get_or_init(|| name.to_owned());
        if let Some(placed) = self.ir().placed() {
            native::get::<dyn Memory>(&placed.native).rename(name);
        }
        self
    }

    /// The view of all of it.
    pub fn view(&self) -> View<T> {
        self.view.clone()
    }

    /// The node after which a graph buffer is ready: its alloc node, or the one that fills it. It
    /// is [invalid](Node::is_valid) for any other buffer.
    pub fn node(&self) -> Node {
        self.node
            .as_ref()
            .map_or_else(Node::none, WeakNode::upgrade)
    }

    /// Has an output freed on `stream` when this handle is dropped, even if views of it remain.
    pub fn free_on_drop(&mut self, stream: &Stream) {
        self.cleanup = Some(stream.clone());
    }

    /// The stream given to [`free_on_drop`](Self::free_on_drop).
    pub fn cleanup_stream(&self) -> Option<&Stream> {
        self.cleanup.as_ref()
    }
}

impl<T: Pod> Drop for Buffer<T> {
    fn drop(&mut self) {
        if self.ir().is_graph_buffer() {
            ordering::usage(self.ir()).remove_handle();
        } else if let Some(stream) = &self.cleanup {
            // If this is refused, the memory still goes when the last view does.
            let _ = stream.free_now(self.ir());
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = View<T>;

    fn deref(&self) -> &View<T> {
        &self.view
    }
}

impl<T: Pod> AsRef<View<T>> for Buffer<T> {
    fn as_ref(&self) -> &View<T> {
        &self.view
    }
}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Buffer<{}>({}, {} elements)",
            std::any::type_name::<T>(),
            self.ir(),
            self.len()
        )
    }
}
