//! Modules and their functions.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cuweft_backend::{self as backend, Image, Result, native};
use cuweft_ir::{ArgumentSlot, Kernel, KernelFacts};

use crate::context::{Context, Handle};
use crate::driver::sys::{
    CUfunc_st, CUfunction, CUfunction_attribute as Attribute, CUjit_option, CUlib_st, CUmod_st,
    CUmodule, CUmoduleLoadingMode, CUresult,
};
use crate::driver::{self, Driver, output};
use crate::error::{reword, unless};
use crate::memory::{Leftover, make_room};

/// The shared memory of a block, static and dynamic, that needs no opting in.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
/// The blocks in a cluster that need no opting in.
const PORTABLE_CLUSTER_BLOCKS: u32 = 8;

pub(crate) struct Module(Arc<Loaded>);

/// The driver's module, which its functions keep.
struct Loaded {
    context: &'static Context,
    raw: Handle<CUmod_st>,
    /// The library that owns it, if one does.
    library: Option<Handle<CUlib_st>>,
    ptx: Option<Arc<cuweft_ptx::Module>>,
    image_bytes: u64,
}

impl Module {
    /// # Safety
    /// A binary image is a well-formed cubin or fatbin.
    pub(crate) unsafe fn load(context: &'static Context, image: Image<'_>) -> Result<Self> {
        let (words, ptx) = match image {
            Image::Ptx { text, parsed } => (terminated(&ascii(text)), Some(Arc::clone(parsed))),
            Image::Binary(bytes) => (terminated(bytes), None),
        };
        let is_own = ptx.as_ref().is_some_and(|ptx| ptx.is_own);
        // SAFETY: the image is terminated text or well formed.
        let (raw, library) = unsafe {
            match is_own.then(|| load_library(context, &words)).flatten() {
                Some((raw, library)) => (raw, Some(library)),
                None => (load_module(context, &words)?, None),
            }
        };
        Ok(Self(Arc::new(Loaded {
            context,
            raw: Handle(raw),
            library,
            ptx,
            image_bytes: size_of_val(&*words) as u64,
        })))
    }
}

/// The driver compiles modules one at a time, but libraries side by side, and a plan loads many.
///
/// `None` if libraries would be loaded on every device, or on any failure: a library may be compiled
/// at any later time, so it can be lent no log for the reason.
///
/// # Safety
/// `image` is terminated text, or a well-formed cubin or fatbin.
unsafe fn load_library(context: &Context, image: &[u64]) -> Option<(CUmodule, Handle<CUlib_st>)> {
    let driver = context.enter().ok()?;
    let mut mode = CUmoduleLoadingMode::CU_MODULE_EAGER_LOADING;
    // SAFETY: the pointer is valid for the call.
    unsafe { driver.cuModuleGetLoadingMode(&mut mode) }.ok()?;
    if mode != CUmoduleLoadingMode::CU_MODULE_LAZY_LOADING {
        return None;
    }
    let library = make_room(context, |driver| {
        use ptr::null_mut as none;
        // SAFETY: the caller's promise. Without options, the driver keeps its own copy of the image.
        output(|library| unsafe {
            driver.cuLibraryLoadData(
                library,
                image.as_ptr().cast(),
                none(),
                none(),
                0,
                none(),
                none(),
                0,
            )
        })
    });
    let library = Handle(library.ok()?);
    // SAFETY: the library is loaded, and the context current.
    match output(|raw| unsafe { driver.cuLibraryGetModule(raw, library.0) }) {
        Ok(raw) => Some((raw, library)),
        Err(_) => {
            context
                .heap
                .leftovers
                .push(Leftover::Library(library), size_of_val(image) as u64);
            None
        }
    }
}

/// # Safety
/// As for [`load_library`].
unsafe fn load_module(context: &Context, image: &[u64]) -> Result<CUmodule> {
    let mut log = vec![0u8; 16 << 10];
    let mut options = [
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
        CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ];
    let loaded = make_room(context, |driver| {
        let mut values: [*mut c_void; 2] = [
            log.as_mut_ptr().cast(),
            ptr::without_provenance_mut(log.len() - 1),
        ];
        // SAFETY: the caller's promise, and the log is larger than it says.
        output(|raw| unsafe {
            driver.cuModuleLoadDataEx(
                raw,
                image.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        })
    });
    loaded.map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log)
            .unwrap_or_default()
            .to_string_lossy();
        let (device, version) = (context.info.id, context.driver.version());
        let what = format!(
            "{device} (sm_{}, CUDA {version}) cannot load the module",
            context.info.architecture
        );
        reword(error, |why| {
            format!("{what}: {why}\n{log}").trim_end().to_owned()
        })
    })
}

/// The driver refuses other characters even in comments and file names, where the parser lets them be.
fn ascii(text: &str) -> Vec<u8> {
    text.bytes()
        .map(|byte| if (1..128).contains(&byte) { byte } else { b'?' })
        .collect()
}

/// The bytes followed by a zero, aligned as a binary's headers must be.
fn terminated(bytes: &[u8]) -> Vec<u64> {
    let (whole, rest) = bytes.as_chunks();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    whole
        .iter()
        .copied()
        .chain([last])
        .map(u64::from_ne_bytes)
        .collect()
}

impl backend::Module for Module {
    fn kernel(&self, name: &str) -> Result<Option<(Box<dyn backend::Function>, KernelFacts)>> {
        let Self(module) = self;
        let Ok(symbol) = CString::new(name) else {
            return Ok(None);
        };
        let driver = module.context.enter()?;
        // SAFETY: the module is loaded and the name terminated.
        let found =
            output(|raw| unsafe { driver.cuModuleGetFunction(raw, module.raw.0, symbol.as_ptr()) });
        let Some(raw) = unless(CUresult::CUDA_ERROR_NOT_FOUND, found)? else {
            return Ok(None);
        };
        let source = module.ptx.as_ref().and_then(|ptx| ptx.kernel(name));
        // SAFETY: the function keeps its module.
        let (mut function, facts) = unsafe { Function::load(module.context, raw, source) }?;
        function._module = Some(Arc::clone(module));
        Ok(Some((Box::new(function), facts)))
    }

    fn variable(&self, name: &str) -> Result<Option<(u64, u64)>> {
        let Self(module) = self;
        let Ok(symbol) = CString::new(name) else {
            return Ok(None);
        };
        let (driver, mut bytes) = (module.context.enter()?, 0);
        // SAFETY: the module is loaded and the name terminated.
        let found = output(|address| unsafe {
            driver.cuModuleGetGlobal_v2(address, &mut bytes, module.raw.0, symbol.as_ptr())
        });
        Ok(unless(CUresult::CUDA_ERROR_NOT_FOUND, found)?.map(|address| (address, bytes as u64)))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        let variables = self
            .ptx
            .iter()
            .flat_map(|ptx| ptx.variables())
            .map(cuweft_ptx::Variable::size);
        let bytes = variables.fold(self.image_bytes, u64::saturating_add);
        let module = Leftover::Module(Handle(self.raw.0));
        let owner = self.library.take().map_or(module, Leftover::Library);
        self.context.heap.leftovers.push(owner, bytes);
    }
}

/// A loaded kernel.
pub struct Function {
    pub(crate) context: &'static Context,
    raw: Handle<CUfunc_st>,
    static_shared_bytes: u32,
    /// Whether the machine code has each argument where the kernel's facts put it. The assembler
    /// may move one that is aligned to more than 16 bytes.
    pub(crate) keeps_layout: bool,
    /// `None` if other code has loaded it.
    _module: Option<Arc<Loaded>>,
}

impl Function {
    /// Loads a function now, since loading it at its first launch can wait for running kernels.
    ///
    /// # Safety
    /// `raw` is a function of the context, and outlives the result.
    pub(crate) unsafe fn load(
        context: &'static Context,
        raw: CUfunction,
        source: Option<&cuweft_ptx::Function>,
    ) -> Result<(Self, KernelFacts)> {
        let driver = context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { driver.cuFuncLoad(raw) }?;
        let attribute = |which| {
            // SAFETY: likewise.
            output(|value| unsafe { driver.cuFuncGetAttribute(value, which, raw) })
                .map(c_int::cast_unsigned)
        };
        let static_shared_bytes = attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let mut function = Self {
            context,
            raw: Handle(raw),
            static_shared_bytes,
            keeps_layout: true,
            _module: None,
        };
        let arguments = match source {
            // The optimizer reads arguments by the PTX's layout.
            Some(source) => {
                let declared = ArgumentSlot::of(source);
                for (index, slot) in declared.iter().enumerate() {
                    function.keeps_layout &=
                        function.argument(&driver, index)?.offset == slot.offset;
                }
                declared
            }
            None => function.probe_arguments(&driver)?,
        };
        let cluster = [
            attribute(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)?,
            attribute(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT)?,
            attribute(Attribute::CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH)?,
        ];
        let facts = KernelFacts {
            arguments,
            max_threads: attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
            required_block: source.and_then(cuweft_ptx::Function::required_block),
            required_cluster: (cluster != [0; 3]).then(|| cluster.map(|side| side.max(1))),
            shared_bytes: static_shared_bytes,
            registers: Some(attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?),
        };
        Ok((function, facts))
    }

    fn argument(&self, driver: &Driver, index: usize) -> Result<ArgumentSlot, driver::Error> {
        let (mut offset, mut bytes) = (0, 0);
        // SAFETY: the function is loaded, and the pointers are valid for the call.
        unsafe { driver.cuFuncGetParamInfo(self.raw(), index, &mut offset, &mut bytes) }?;
        Ok(ArgumentSlot {
            offset: offset as u32,
            bytes: bytes as u32,
            number: None,
        })
    }

    /// The driver does not count arguments; it refuses the index past the last.
    fn probe_arguments(&self, driver: &Driver) -> Result<Vec<ArgumentSlot>> {
        let slot = |index| {
            unless(
                CUresult::CUDA_ERROR_INVALID_VALUE,
                self.argument(driver, index),
            )
        };
        let slots = (0..).map_while(|index| slot(index).transpose());
        Ok(slots.collect::<Result<_, _>>()?)
    }

    /// The function behind a kernel of this back end.
    pub fn of(kernel: &Kernel) -> &Self {
        native::concrete(native::get::<dyn backend::Function>(&kernel.native))
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUfunction {
        self.raw.0
    }

    /// Lifts the function's limit on shared memory to the device's, if a launch needs that. Limits
    /// only ever rise, so launches on other threads are safe.
    pub(crate) fn allow_shared_bytes(&self, dynamic: u32) -> Result<()> {
        if dynamic <= DEFAULT_SHARED_BYTES.saturating_sub(self.static_shared_bytes) {
            return Ok(());
        }
        let most = self.context.info.max_shared_bytes - self.static_shared_bytes;
        self.set(
            Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            most,
        )
    }

    /// Lifts its limit on the size of a cluster, if a launch needs that.
    pub(crate) fn allow_cluster(&self, cluster: [u32; 3]) -> Result<()> {
        if cluster.iter().product::<u32>() <= PORTABLE_CLUSTER_BLOCKS {
            return Ok(());
        }
        self.set(
            Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
            1,
        )
    }

    fn set(&self, which: Attribute, value: u32) -> Result<()> {
        // SAFETY: the function is loaded.
        Ok(unsafe {
            self.context
                .enter()?
                .cuFuncSetAttribute(self.raw(), which, value.cast_signed())
        }?)
    }
}

impl backend::Function for Function {
    fn blocks_per_multiprocessor(&self, threads: u32, dynamic_shared_bytes: u32) -> Result<u32> {
        self.allow_shared_bytes(dynamic_shared_bytes)?;
        let (driver, threads) = (
            self.context.enter()?,
            threads.try_into().unwrap_or(c_int::MAX),
        );
        // SAFETY: the function is loaded.
        let blocks = output(|blocks| unsafe {
            driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                blocks,
                self.raw(),
                threads,
                dynamic_shared_bytes as usize,
            )
        })?;
        Ok(blocks.cast_unsigned())
    }
}
