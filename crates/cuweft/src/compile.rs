//! Modules from CUDA C++ and from machine code.

use cuweft_backend::Image;
use cuweft_cuda::nvrtc::{self, Nvrtc};

use crate::error::{Error, Result};
use crate::{Device, DeviceError, Module};

const CUBIN_MAGIC: &[u8] = b"\x7fELF";
const FATBIN_MAGIC: &[u8] = b"\x50\xed\x55\xba";

impl Device {
    /// Compiles CUDA C++ to PTX with NVRTC, and loads that. It needs the CUDA toolkit, found through
    /// `CUDA_HOME`, `PATH` or the library path, but no GPU.
    ///
    /// Messages call the source `name`. `options` are NVRTC's, such as `-DSIZE=4` or `-I` with a folder;
    /// the target is this device unless they name one. NVRTC includes no header by itself, so a
    /// kernel that sets a condition declares
    /// `extern "C" __device__ void cudaGraphSetConditional(unsigned long long, unsigned);`.
    ///
    /// ```no_run
    /// let source = r#"extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }"#;
    /// let module = cuweft::Device::best()?.compile("twice.cu", source, &[])?;
    /// let twice = module.kernel("twice")?;
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    ///
    /// # Errors
    /// NVRTC is missing, or refuses the source; the message then holds its log.
    pub fn compile(&self, name: &str, source: &str, options: &[&str]) -> Result<Module> {
        let _span = tracing::debug_span!("nvrtc", name).entered();
        let info = self.backend()?.info();
        let ptx = Nvrtc::system()
            .and_then(|nvrtc| nvrtc.compile(name, source, info.architecture, options))
            .map_err(DeviceError::from)?;
        self.load_ptx(&nvrtc::restamp(ptx, info.driver_version))
    }

    /// Loads a cubin or a fatbin. It needs a GPU. The optimizer cannot see into its kernels, and
    /// leaves them as they are.
    ///
    /// # Safety
    /// The image is whole and as a compiler wrote it; the driver trusts the sizes inside it.
    pub unsafe fn load_binary(&self, image: &[u8]) -> Result<Module> {
        self.gpu("a cubin or fatbin")?;
        if !image.starts_with(CUBIN_MAGIC) && !image.starts_with(FATBIN_MAGIC) {
            let why = "the image starts like neither a cubin nor a fatbin; PTX goes to `load_ptx`";
            return Err(Error::Argument(why.into()));
        }
        // SAFETY: the caller makes the same promise.
        unsafe { self.load(Image::Binary(image)) }
    }
}
