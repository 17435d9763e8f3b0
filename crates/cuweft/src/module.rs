//! Loaded code: modules, their kernels and their variables.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cuweft_backend::{self as backend, Image, native};
use cuweft_ir as ir;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::memory::Lent;
use crate::stream::Patience;
use crate::{Device, View, ordering};

/// Code loaded on one device. Whatever uses its kernels or variables keeps it loaded.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    ir: ir::Module,
    kernels: Mutex<FxHashMap<String, Kernel>>,
    variables: Mutex<FxHashMap<String, ir::Buffer>>,
}

/// An entry point of a [`Module`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Kernel(pub(crate) ir::Kernel);

impl Device {
    /// Loads PTX text. A byte-order mark, CRLF line ends and a trailing NUL make no difference.
    ///
    /// # Errors
    /// Text that is not PTX gives its line and column.
    pub fn load_ptx(&self, ptx: &str) -> Result<Module> {
        self.load_parsed(ptx, cuweft_ptx::parse(ptx)?)
    }

    pub(crate) fn load_parsed(&self, ptx: &str, parsed: cuweft_ptx::Module) -> Result<Module> {
        let parsed = Arc::new(parsed);
        let text = ptx.trim_start_matches('\u{feff}').trim_end_matches('\0');
        // SAFETY: only a binary image carries a promise.
        unsafe {
            self.load(Image::Ptx {
                text,
                parsed: &parsed,
            })
        }
    }

    /// Loads PTX without reading its code, which is then as opaque as a cubin's. `outline` declares
    /// the same kernels.
    pub(crate) fn load_unread(
        &self,
        text: &str,
        outline: cuweft_ptx::Module,
        patience: &Patience,
    ) -> Result<Module> {
        let parsed = &Arc::new(outline);
        // SAFETY: only a binary image carries a promise.
        unsafe { self.load_as(Image::Ptx { text, parsed }, None, patience) }
    }

    /// # Safety
    /// A binary image is a well-formed cubin or fatbin.
    pub(crate) unsafe fn load(&self, image: Image<'_>) -> Result<Module> {
        let ptx = match image {
            Image::Ptx { parsed, .. } => Some(Arc::clone(parsed)),
            Image::Binary(_) => None,
        };
        // SAFETY: the caller makes the same promise.
        unsafe { self.load_as(image, ptx, &Patience::default()) }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    unsafe fn load_as(
        &self,
        image: Image<'_>,
        ptx: Option<Arc<cuweft_ptx::Module>>,
        patience: &Patience,
    ) -> Result<Module> {
        let _span = tracing::debug_span!("compile", device = %self.id()).entered();
        self.outlast_outside_waits(patience)?;
        // SAFETY: the caller makes the same promise.
        let loaded = unsafe { self.backend()?.load(image) }?;
        let ir = ir::Module::new(ir::ModuleInfo {
            device: self.id(),
            ptx,
            native: native::wrap(loaded),
        });
        Ok(Module(Arc::new(Loaded {
            ir,
            kernels: Mutex::default(),
            variables: Mutex::default(),
        })))
    }
}

impl Module {
    fn backend(&self) -> Result<&dyn backend::Module> {
        self.device().usable()?;
        Ok(native::get::<dyn backend::Module>(&self.0.ir.native))
    }

    /// The device that it is loaded on.
    pub fn device(&self) -> Device {
        Device::of(self.0.ir.device)
    }

    /// The kernel with this name. In PTX, a C++ kernel outside any namespace is found by its plain
    /// name too, unless it has overloads or several template instances.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let device = self.device();
        device.usable()?;
        if let Some(kernel) = self.0.kernels.lock().get(name) {
            return Ok(kernel.clone());
        }
        // The driver loads a kernel's code when it is first asked for.
        device.outlast_outside_waits(&Patience::default())?;
        let mut kernels = self.0.kernels.lock();
        let symbol = self.mangled(name).unwrap_or(name);
        let kernel = match kernels.get(symbol) {
            Some(kernel) => kernel.clone(),
            None => Kernel(self.load_kernel(symbol)?),
        };
        kernels.extend([name, symbol].map(|key| (key.to_owned(), kernel.clone())));
        Ok(kernel)
    }

    /// Several [kernels](Self::kernel) at once, as in `let [a, b] = module.kernels(["a", "b"])?`.
    pub fn kernels<const N: usize>(&self, names: [&str; N]) -> Result<[Kernel; N]> {
        let kernels: Vec<_> = names
            .iter()
            .map(|name| self.kernel(name))
            .collect::<Result<_>>()?;
        Ok(kernels.try_into().expect("one for each name"))
    }

    /// The only kernel that is `name` in C++, if none is called just that.
    fn mangled(&self, name: &str) -> Option<&str> {
        let ptx = (self.0.ir.ptx.as_ref()).filter(|ptx| ptx.kernel(name).is_none())?;
        let start = format!("_Z{}{name}", name.len());
        let mut symbols = (ptx.kernels().map(|kernel| kernel.name.as_str()))
            .filter(|symbol| symbol.starts_with(&start));
        symbols.next().filter(|_| symbols.next().is_none())
    }

    pub(crate) fn load_kernel(&self, name: &str) -> Result<ir::Kernel> {
        let _span = tracing::trace_span!("load", name).entered();
        let found = self.backend()?.kernel(name)?;
        let (function, facts) = found.ok_or_else(|| self.no_such_kernel(name))?;
        Ok(ir::Kernel::new(ir::KernelInfo {
            name: name.to_owned(),
            facts,
            native: native::wrap(function),
            analysis: OnceLock::new(),
            module: self.0.ir.clone(),
        }))
    }

    /// Lists the kernels that there are, since a namespace or an overload is the usual cause.
    fn no_such_kernel(&self, name: &str) -> Error {
        const LISTED: usize = 12;
        let Some(ptx) = &self.0.ir.ptx else {
            return not_found("kernel", name);
        };
        let mut names: Vec<_> = ptx.kernels().map(|kernel| kernel.name.as_str()).collect();
        names.sort_by_key(|other| !other.contains(name));
        let more = if names.len() > LISTED {
            " and more"
        } else {
            ""
        };
        names.truncate(LISTED);
        Error::Argument(format!(
            "there is no kernel named {name:?}; the module has {names:?}{more}"
        ))
    }

    /// The `__device__` or `__constant__` variable with this name, as elements of `T`.
    pub fn variable<T: Pod>(&self, name: &str) -> Result<View<T>> {
        let backend = self.backend()?;
        let mut variables = self.0.variables.lock();
        if !variables.contains_key(name) {
            let (address, bytes) =
                (backend.variable(name)?).ok_or_else(|| not_found("variable", name))?;
            let storage = Lent::new(address, None, self.0.ir.clone()).into_storage();
            let buffer =
                ir::Buffer::with_storage(self.0.ir.device, ir::MemoryKind::Device, bytes, storage);
            buffer.name.get_or_init(|| name.to_owned());
            // Kernels reach it without being given it.
            ordering::expose(&buffer);
            variables.insert(name.to_owned(), buffer);
        }
        View::<u8>::whole(&variables[name]).cast()
    }
}

fn not_found(what: &'static str, name: &str) -> Error {
    let name = name.to_owned();
    Error::NotFound { what, name }
}

impl Kernel {
    /// Its name in the module.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        Device::of(self.0.device())
    }

    /// Its argument layout and limits.
    pub fn facts(&self) -> &ir::KernelFacts {
        &self.0.facts
    }

    /// How many of its blocks the device holds at once, which limits a cooperative grid.
    pub fn resident_blocks(&self, threads: u32, dynamic_shared_bytes: u32) -> Result<u32> {
        self.device().usable()?;
        let function = native::get::<dyn backend::Function>(&self.0.native);
        let each = function.blocks_per_multiprocessor(threads, dynamic_shared_bytes)?;
        Ok(each * self.device().info().multiprocessors)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module({:?} on {})", self.0.ir, self.0.ir.device)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.name(), self.0.device())
    }
}
