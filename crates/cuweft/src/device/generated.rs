//! Kernels that cuweft writes itself, loaded once for each text.

use std::sync::Arc;

use cuweft_backend::{Function, native};
use cuweft_ir as ir;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Device;
use crate::Module;
use crate::error::Result;
use crate::stream::Patience;

/// Kernels by their module's text. The optimizer's analyses stay with them.
#[derive(Default)]
pub(super) struct Cache(Mutex<FxHashMap<Arc<str>, Entry>>);

struct Entry {
    kernels: Vec<ir::Kernel>,
    module: Module,
}

impl Cache {
    /// Modules that no executable uses stay loaded until their text passes this size.
    const IDLE_TEXT_BYTES: usize = 4 << 20;

    fn take_idle(&self) -> Vec<(Arc<str>, Entry)> {
        let mut entries = self.0.lock();
        let is_idle = |entry: &Entry| !entry.kernels.iter().any(ir::Kernel::is_shared);
        let idle = entries.iter().filter(|(_, entry)| is_idle(entry));
        if idle.map(|(text, _)| text.len()).sum::<usize>() <= Self::IDLE_TEXT_BYTES {
            return Vec::new();
        }
        entries.extract_if(|_, entry| is_idle(entry)).collect()
    }
}

fn parse_own(ptx: &str) -> Result<cuweft_ptx::Module> {
    Ok(cuweft_ptx::Module {
        is_own: true,
        ..cuweft_ptx::parse(ptx)?
    })
}

impl Device {
    pub(crate) fn generated_kernel(&self, name: &str, ptx: &str) -> Result<ir::Kernel> {
        self.cached_kernel(name, ptx, || Ok((ptx.into(), self.load_own(ptx)?)))
    }

    fn load_own(&self, ptx: &str) -> Result<Module> {
        self.load_parsed(ptx, parse_own(ptx)?)
    }

    /// Nothing reads a plan's kernels again but the CPU, which runs them.
    fn planned_kernel(
        &self,
        name: &str,
        ptx: &Arc<str>,
        patience: &Patience,
    ) -> Result<ir::Kernel> {
        self.cached_kernel(name, ptx, || {
            let module = match self.is_gpu() {
                true => {
                    let outline = parse_own(&cuweft_ptx::compose::outline(ptx))?;
                    self.load_unread(ptx, outline, patience)
                }
                false => self.load_own(ptx),
            };
            Ok((Arc::clone(ptx), module?))
        })
    }

    /// `load` gives the text to keep and its module.
    fn cached_kernel(
        &self,
        name: &str,
        ptx: &str,
        load: impl FnOnce() -> Result<(Arc<str>, Module)>,
    ) -> Result<ir::Kernel> {
        let cache = &self.0.generated;
        let known = cache.0.lock().get(ptx).map(|entry| {
            let kernel = entry.kernels.iter().find(|kernel| kernel.name == name);
            kernel.cloned().ok_or_else(|| entry.module.clone())
        });
        let (text, module) = match known {
            Some(Ok(kernel)) => return Ok(kernel),
            Some(Err(module)) => (ptx.into(), module),
            None => load()?,
        };
        let kernel = module.load_kernel(name)?;
        drop(cache.take_idle());
        let kernels = Vec::new();
        let mut entries = cache.0.lock();
        let entry = entries.entry(text).or_insert(Entry { kernels, module });
        entry.kernels.push(kernel.clone());
        Ok(kernel)
    }
}

/// The open devices, as the optimizer sees them from the one that a graph is instantiated on.
pub(crate) struct ForPlanning {
    main: ir::DeviceId,
    patience: Patience,
}

impl ForPlanning {
    pub(crate) fn on(device: &Device) -> Self {
        Self {
            main: device.id(),
            patience: Patience::default(),
        }
    }
}

impl cuweft_opt::Devices for ForPlanning {
    fn main(&self) -> ir::DeviceId {
        self.main
    }

    fn info(&self, device: ir::DeviceId) -> ir::DeviceInfo {
        Device::of(device).info().clone()
    }

    fn compile(
        &self,
        device: ir::DeviceId,
        name: &str,
        ptx: &Arc<str>,
    ) -> Result<ir::Kernel, String> {
        (Device::of(device).planned_kernel(name, ptx, &self.patience))
            .map_err(|error| error.to_string())
    }

    fn blocks_per_multiprocessor(
        &self,
        kernel: &ir::Kernel,
        threads: u32,
        dynamic_shared_bytes: u32,
    ) -> u32 {
        let function = native::get::<dyn Function>(&kernel.native);
        (function.blocks_per_multiprocessor(threads, dynamic_shared_bytes)).unwrap_or(0)
    }
}
