//! CUDA arrays: memory in a layout that only the GPU knows.

use std::any::Any;
use std::ptr::NonNull;

use cuweft_backend::{Error, Memory, Purpose, Result, native};
use cuweft_ir::{MemoryKind, Side, View};

use super::{Allocation, Leftover, make_room, run_aside};
use crate::Device;
use crate::context::{Context, Handle};
use crate::describe::{End, copy_box};
use crate::driver::output;
use crate::driver::sys::{
    CUDA_ARRAY3D_DESCRIPTOR, CUDA_MEMCPY3D, CUarray, CUarray_format, CUarray_st,
};
use crate::error::reword;

/// The number type of a texel's channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(
    missing_docs,
    reason = "each variant is the number type of the same name"
)]
pub enum Channel {
    U8,
    U16,
    U32,
    I8,
    I16,
    I32,
    F16,
    F32,
}

/// What one element of an array or texture holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TexelFormat {
    /// The type of each channel.
    pub channel: Channel,
    /// How many there are: 1, 2 or 4.
    pub channels: u32,
}

impl TexelFormat {
    /// The size of a texel.
    pub const fn bytes(self) -> u64 {
        self.channel_format().1 * self.channels as u64
    }

    pub(super) const fn channel_format(self) -> (CUarray_format, u64) {
        match self.channel {
            Channel::U8 => (CUarray_format::CU_AD_FORMAT_UNSIGNED_INT8, 1),
            Channel::U16 => (CUarray_format::CU_AD_FORMAT_UNSIGNED_INT16, 2),
            Channel::U32 => (CUarray_format::CU_AD_FORMAT_UNSIGNED_INT32, 4),
            Channel::I8 => (CUarray_format::CU_AD_FORMAT_SIGNED_INT8, 1),
            Channel::I16 => (CUarray_format::CU_AD_FORMAT_SIGNED_INT16, 2),
            Channel::I32 => (CUarray_format::CU_AD_FORMAT_SIGNED_INT32, 4),
            Channel::F16 => (CUarray_format::CU_AD_FORMAT_HALF, 2),
            Channel::F32 => (CUarray_format::CU_AD_FORMAT_FLOAT, 4),
        }
    }
}

/// The size of an array, in texels. A kernel samples it with as many coordinates as it has sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArrayShape {
    /// A width.
    Line(u32),
    /// A width and a height.
    Plane(u32, u32),
    /// A width, a height and a depth.
    Volume(u32, u32, u32),
}

impl ArrayShape {
    /// Its width, height and depth; a side that it lacks is 1.
    pub fn extent(self) -> [u32; 3] {
        self.sides(1)
    }

    fn sides(self, absent: u32) -> [u32; 3] {
        match self {
            Self::Line(width) => [width, absent, absent],
            Self::Plane(width, height) => [width, height, absent],
            Self::Volume(width, height, depth) => [width, height, depth],
        }
    }
}

pub(crate) struct Array {
    context: &'static Context,
    raw: Handle<CUarray_st>,
    /// Bytes per row, rows, slices.
    extent: [u64; 3],
}

impl Device {
    /// Allocates an array of zeros, with no side of length zero.
    pub fn array(&self, shape: ArrayShape, format: TexelFormat) -> Result<Box<dyn Memory>> {
        let context = self.context;
        let [width, height, depth] = shape.sides(0).map(|side| side as usize);
        let descriptor = CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: height,
            Depth: depth,
            Format: format.channel_format().0,
            NumChannels: format.channels,
            Flags: 0,
        };
        let raw = make_room(context, |driver| {
            // SAFETY: the pointers are valid for the call.
            output(|raw| unsafe { driver.cuArray3DCreate_v2(raw, &descriptor) })
        })
        .map_err(|error| {
            reword(error, |why| {
                format!(
                    "{} cannot make an array of {shape:?}: {why}",
                    context.info.id
                )
            })
        })?;
        let [width, height, depth] = shape.extent().map(u64::from);
        let array = Array {
            context,
            raw: Handle(raw),
            extent: [width * format.bytes(), height, depth],
        };
        array.zero()?;
        Ok(Box::new(array))
    }
}

impl Array {
    /// The array that a view is of, if it is of one.
    pub(crate) fn behind(view: &View) -> Option<&Self> {
        let placed = view
            .buffer
            .placed()
            .filter(|_| view.buffer.kind == MemoryKind::Array)?;
        let memory: &dyn Any = native::get::<dyn Memory>(&placed.native);
        memory.downcast_ref()
    }

    /// As [`behind`](Self::behind), where a part of an array will not do.
    pub(super) fn whole(view: &View) -> Result<Option<&Self>> {
        match Self::behind(view) {
            Some(_) if view.bytes != view.buffer.bytes => Err(Error::Unsupported(format!(
                "{view} is a part of an array, which is used only whole"
            ))),
            array => Ok(array),
        }
    }

    /// The driver knows an array's layout and ignores any other, so a copy that gives one is refused.
    pub(crate) fn check_side(view: &View, side: &Side) -> Result<()> {
        match Self::whole(view)? {
            Some(&Self {
                extent: [pitch, rows, _],
                ..
            }) if (pitch, rows) != (side.pitch, side.rows) => Err(Error::Unsupported(format!(
                "{} is an array of {rows} rows of {pitch} bytes, but the copy takes it for {} rows of {}",
                view.buffer, side.rows, side.pitch
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn raw(&self) -> CUarray {
        self.raw.0
    }

    pub(super) fn copy_to_host(&self, to: *mut u8) -> CUDA_MEMCPY3D {
        copy_box(
            End::Host(to as u64),
            End::Array(self.raw()),
            self.extent,
            None,
        )
    }

    pub(super) fn copy_from_host(&self, from: *const u8) -> CUDA_MEMCPY3D {
        copy_box(
            End::Array(self.raw()),
            End::Host(from as u64),
            self.extent,
            None,
        )
    }

    /// The driver has no fill for arrays, so zeros are copied in, a band of rows at a time.
    fn zero(&self) -> Result<()> {
        const BAND_BYTES: u64 = 16 << 20;
        let [row_bytes, rows, slices] = self.extent;
        let band = (BAND_BYTES / row_bytes).clamp(1, rows);
        let zeros = Allocation::new(
            self.context,
            band * row_bytes,
            MemoryKind::Device,
            Purpose::Buffer,
        )?;
        let mut corners =
            (0..slices).flat_map(|z| (0..rows).step_by(band as usize).map(move |y| (y, z)));
        run_aside(self.context, |driver, stream| {
            corners.try_for_each(|(y, z)| {
                let extent = [row_bytes, band.min(rows - y), 1];
                let copy = copy_box(
                    End::Array(self.raw()),
                    End::Device(zeros.address),
                    extent,
                    None,
                );
                // SAFETY: the band lies within the array, and the zeros are at least as large.
                unsafe {
                    driver.cuMemcpy3DAsync_v2(
                        &CUDA_MEMCPY3D {
                            dstY: y as usize,
                            dstZ: z as usize,
                            ..copy
                        },
                        stream,
                    )
                }
            })
        })
    }
}

impl Memory for Array {
    fn address(&self) -> u64 {
        0
    }

    fn host_pointer(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        self.context.heap.leftovers.push(
            Leftover::Array(Handle(self.raw())),
            self.extent.iter().product(),
        );
    }
}
