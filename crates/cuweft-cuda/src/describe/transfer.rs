//! Copies and fills.

use std::ptr;

use cuweft_backend::Result;
use cuweft_ir::{Copy, Fill, MemoryKind, Side, Strided, View};

use super::Locate;
use crate::driver::sys::{CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUarray, CUmemorytype};
use crate::memory::{Array, host_pointer};

/// One end of a copy.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Host(u64),
    /// Managed memory too: the driver refuses to be told that it is unified on some systems.
    Device(u64),
    Array(CUarray),
}

impl End {
    fn of(view: &View, address_of: Locate<'_>) -> Self {
        match (Array::behind(view), view.buffer.kind) {
            (Some(array), _) => Self::Array(array.raw()),
            (None, MemoryKind::Pinned) => Self::Host(address_of(view)),
            (None, _) => Self::Device(address_of(view)),
        }
    }

    fn fields(self) -> (CUmemorytype, *mut u8, u64, CUarray) {
        match self {
            Self::Host(address) => (
                CUmemorytype::CU_MEMORYTYPE_HOST,
                host_pointer(address),
                0,
                ptr::null_mut(),
            ),
            Self::Device(address) => (
                CUmemorytype::CU_MEMORYTYPE_DEVICE,
                ptr::null_mut(),
                address,
                ptr::null_mut(),
            ),
            Self::Array(array) => (CUmemorytype::CU_MEMORYTYPE_ARRAY, ptr::null_mut(), 0, array),
        }
    }
}

pub(crate) fn copy(copy: &Copy, address_of: Locate<'_>) -> Result<CUDA_MEMCPY3D> {
    let Strided { extent, to, from } = geometry(copy);
    Array::check_side(&copy.to, &to)?;
    Array::check_side(&copy.from, &from)?;
    Ok(copy_box(
        End::of(&copy.to, address_of),
        End::of(&copy.from, address_of),
        extent,
        Some([to, from]),
    ))
}

/// A linear copy is one row. It has no pitch, since a pitch has a limit that a length has not.
pub(super) fn geometry(copy: &Copy) -> Strided {
    let side = Side {
        origin: [0; 3],
        pitch: 0,
        rows: 0,
    };
    (copy.strided.as_deref().cloned()).unwrap_or(Strided {
        extent: [copy.from.bytes, 1, 1],
        to: side,
        from: side,
    })
}

/// `sides` places the box in the destination and the source; without them, it is all of both.
pub(crate) fn copy_box(
    to: End,
    from: End,
    extent: [u64; 3],
    sides: Option<[Side; 2]>,
) -> CUDA_MEMCPY3D {
    let dense = Side {
        origin: [0; 3],
        pitch: extent[0],
        rows: extent[1],
    };
    let [to_side, from_side] = sides.unwrap_or([dense; 2]);
    let (to_type, to_host, to_device, to_array) = to.fields();
    let (from_type, from_host, from_device, from_array) = from.fields();
    CUDA_MEMCPY3D {
        srcXInBytes: from_side.origin[0] as usize,
        srcY: from_side.origin[1] as usize,
        srcZ: from_side.origin[2] as usize,
        srcMemoryType: from_type,
        srcHost: from_host.cast(),
        srcDevice: from_device,
        srcArray: from_array,
        srcPitch: from_side.pitch as usize,
        srcHeight: from_side.rows as usize,
        dstXInBytes: to_side.origin[0] as usize,
        dstY: to_side.origin[1] as usize,
        dstZ: to_side.origin[2] as usize,
        dstMemoryType: to_type,
        dstHost: to_host.cast(),
        dstDevice: to_device,
        dstArray: to_array,
        dstPitch: to_side.pitch as usize,
        dstHeight: to_side.rows as usize,
        WidthInBytes: extent[0] as usize,
        Height: extent[1] as usize,
        Depth: extent[2] as usize,
        ..Default::default()
    }
}

pub(crate) fn fill(fill: &Fill, address_of: Locate<'_>) -> CUDA_MEMSET_NODE_PARAMS {
    let rows = fill.geometry();
    let mut value = [0; 4];
    value[..fill.element.len()].copy_from_slice(&fill.element);
    CUDA_MEMSET_NODE_PARAMS {
        dst: address_of(&fill.to),
        pitch: if rows.height == 1 {
            0
        } else {
            rows.pitch as usize
        },
        value: u32::from_le_bytes(value),
        elementSize: fill.element.len() as u32,
        width: rows.width as usize,
        height: rows.height as usize,
    }
}
