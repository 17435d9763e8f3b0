//! Texture objects.

use cuweft_backend::native;
use cuweft_cuda::Sampling;
use cuweft_ir as ir;

use super::array::format_of;
use crate::error::{Error, Result};
use crate::work::Link;
use crate::{Arg, Array, Texel, View};

/// A way to read an array or a view through the GPU's samplers. `&Texture` is a kernel argument: a
/// `cudaTextureObject_t`. It keeps its memory, and work that is given it is ordered as a user of that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Texture {
    object: ir::Object,
    raw: u64,
    view: ir::View,
}

impl<T: Texel> Array<T> {
    /// A texture for `tex1D`, `tex2D` or `tex3D`, as its shape has sides.
    ///
    /// # Errors
    /// The [`Sampling`] asks for something that these texels cannot give.
    pub fn texture(&self, sampling: &Sampling) -> Result<Texture> {
        Texture::new(self.view(), sampling)
    }
}

impl<T: Texel> View<T> {
    /// A texture for `tex1Dfetch`. It needs a GPU.
    ///
    /// # Errors
    /// The view must not be empty, follow parameters or be of a graph buffer, and it must start at
    /// a multiple of the device's texture alignment, as a whole buffer does.
    pub fn texture(&self) -> Result<Texture> {
        Texture::new(self, &Sampling::default())
    }
}

impl Texture {
    fn new<T: Texel>(view: &View<T>, sampling: &Sampling) -> Result<Self> {
        let (device, has_source, view) = (
            view.device(),
            view.any.source.is_some(),
            view.any.ir.clone(),
        );
        let gpu = device.gpu("a texture")?;
        if view.bytes == 0 || has_source || view.buffer.is_graph_buffer() {
            return Err(Error::Argument(format!(
                "{view} cannot be a texture, which needs texels at one fixed address"
            )));
        }
        crate::ordering::usage(&view.buffer).check_not_ended(&view.buffer)?;
        let texture = gpu.texture(&view, format_of::<T>(), sampling)?;
        let (raw, native) = (texture.raw(), native::wrap(Box::new(texture)));
        let object = ir::Object::new(ir::ObjectInfo {
            device: device.id(),
            native,
        });
        Ok(Self { object, raw, view })
    }
}

impl From<&Texture> for Arg {
    fn from(texture: &Texture) -> Self {
        let Texture { object, raw, view } = texture.clone();
        Self::word(raw, Link::Object { object, view }, "texture")
    }
}

impl crate::KernelArg for &Texture {}
