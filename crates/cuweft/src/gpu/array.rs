//! CUDA arrays.

use std::fmt;

use bytemuck::Pod;
use cuweft_cuda::{ArrayShape, Channel, TexelFormat};
use cuweft_ir::{self as ir, MemoryKind, Side, Strided};

use crate::error::{Error, Result};
use crate::memory::fixed;
use crate::{Device, View};

/// An element of an array or texture: an integer of up to 32 bits, an `f32`, or two or four of one.
///
/// Implement it for a type of your own to get half floats or named channels.
pub trait Texel: Pod {
    /// Its channels, which must add up to its size.
    const FORMAT: TexelFormat;
}

macro_rules! texels {
    ($($number:ty: $channel:ident),*) => {$(
        texels!(@one $number, $channel, 1);
        texels!(@one [$number; 2], $channel, 2);
        texels!(@one [$number; 4], $channel, 4);
    )*};
    (@one $texel:ty, $channel:ident, $channels:literal) => {
        impl Texel for $texel {
            const FORMAT: TexelFormat = TexelFormat { channel: Channel::$channel, channels: $channels };
        }
    };
}

texels!(u8: U8, u16: U16, u32: U32, i8: I8, i16: I16, i32: I32, f32: F32);

pub(super) fn format_of<T: Texel>() -> TexelFormat {
    const {
        assert!(
            T::FORMAT.bytes() == size_of::<T>() as u64,
            "a texel's channels must add up to its size"
        )
    };
    T::FORMAT
}

/// Texels in a layout that only the GPU knows, for kernels to sample through a
/// [texture](Self::texture). Strided copies move texels in and out.
///
/// ```no_run
/// use cuweft::{ArrayShape, Device, Graph, Ops, Sampling};
///
/// let device = Device::cuda(0)?;
/// let pixels = device.buffer_from(&[0.5f32; 64 * 48])?;
/// let image = device.array::<f32>(ArrayShape::Plane(64, 48))?;
/// let graph = Graph::new();
/// graph.copy_strided(image.view(), &pixels, image.whole())?;
/// let texture = image.texture(&Sampling::default())?; // `&texture` is a kernel argument
/// # Ok::<(), cuweft::Error>(())
/// ```
#[derive(Clone)]
pub struct Array<T> {
    view: View<T>,
    shape: ArrayShape,
}

impl Device {
    /// An array of zeros. It needs a GPU.
    ///
    /// # Errors
    /// A side is zero, or longer than the device allows.
    pub fn array<T: Texel>(&self, shape: ArrayShape) -> Result<Array<T>> {
        let gpu = self.gpu("an array")?;
        if shape.extent().contains(&0) {
            return Err(Error::Argument(format!(
                "an array of {shape:?} would have no texels"
            )));
        }
        let memory = gpu.array(shape, format_of::<T>())?;
        let bytes =
            shape.extent().map(u64::from).iter().product::<u64>() * View::<T>::ELEMENT_BYTES;
        let buffer = ir::Buffer::with_storage(self.id(), MemoryKind::Array, bytes, fixed(memory));
        Ok(Array {
            view: View::whole(&buffer),
            shape,
        })
    }
}

impl<T: Texel> Array<T> {
    /// Its size.
    pub fn shape(&self) -> ArrayShape {
        self.shape
    }

    /// All of it, row by row. The host can [read](View::read) and [write](View::write) this view, and
    /// it can be an end of a [strided copy](crate::Ops::copy_strided). Nothing else takes it, and
    /// nothing takes a part of it.
    pub fn view(&self) -> &View<T> {
        &self.view
    }

    /// Its end of a strided copy whose box has its corner at this texel.
    pub fn side(&self, corner: [u32; 3]) -> Side {
        let [pitch, rows, _] = Self::in_bytes(self.shape.extent());
        Side {
            origin: Self::in_bytes(corner),
            pitch,
            rows,
        }
    }

    /// The copy of all of it, to or from densely packed rows or an array of the same shape.
    pub fn whole(&self) -> Strided {
        let side = self.side([0; 3]);
        Strided {
            extent: Self::in_bytes(self.shape.extent()),
            to: side,
            from: side,
        }
    }

    fn in_bytes([x, y, z]: [u32; 3]) -> [u64; 3] {
        [u64::from(x) * View::<T>::ELEMENT_BYTES, y.into(), z.into()]
    }
}

impl<T> fmt::Debug for Array<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array<{}>({:?})", std::any::type_name::<T>(), self.shape)
    }
}
