//! Modules and kernels, as the layers above see them.

use std::sync::Arc;

use cuweft_backend::{self as backend, Error, Result, native};
use cuweft_ir::{self as ir, ArgumentSlot, KernelFacts};

use super::perform::Scope;
use super::races::Record;
use super::{
    SHARED_BYTES_PER_MULTIPROCESSOR, SHARED_BYTES_RESERVED_PER_BLOCK, THREADS_PER_MULTIPROCESSOR,
    fault,
};

const FAULT_IN_MERGED_KERNEL: &str =
    "; the optimizer wrote this kernel, and CUWEFT_CHECK=written names your own node and line";
const MAX_THREADS: u32 = 1024;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

pub(super) struct Module {
    parsed: Arc<cuweft_ptx::Module>,
    loaded: crate::Module,
}

impl Module {
    pub(super) fn load(parsed: &Arc<cuweft_ptx::Module>) -> Result<Self> {
        let loaded = crate::Module::load(Arc::clone(parsed))
            .map_err(|error| Error::Compile(error.to_string()))?;
        Ok(Self {
            parsed: Arc::clone(parsed),
            loaded,
        })
    }
}

impl backend::Module for Module {
    fn kernel(&self, name: &str) -> Result<Option<(Box<dyn backend::Function>, KernelFacts)>> {
        let Some(source) = self.parsed.kernel(name) else {
            return Ok(None);
        };
        let refusal =
            |error| Error::Unsupported(format!("the CPU device cannot run kernel {name}: {error}"));
        let kernel = self.loaded.kernel(name).map_err(refusal);
        let declared_threads = source
            .max_block()
            .map(|sides| sides.into_iter().fold(1, u32::saturating_mul));
        let facts = KernelFacts {
            arguments: ArgumentSlot::of(source),
            max_threads: declared_threads.map_or(MAX_THREADS, |threads| threads.min(MAX_THREADS)),
            required_block: source.required_block(),
            required_cluster: source.required_cluster(),
            shared_bytes: kernel
                .as_ref()
                .map_or(0, |kernel| kernel.static_shared_bytes() as u32),
            registers: None,
        };
        Ok(Some((
            Box::new(Function {
                kernel,
                shared_bytes: facts.shared_bytes,
                is_merged: self.parsed.is_own && name.starts_with("cuweft__"),
            }),
            facts,
        )))
    }

    fn variable(&self, name: &str) -> Result<Option<(u64, u64)>> {
        Ok(self
            .loaded
            .variable(name)
            .map(|(address, bytes)| (address, bytes as u64)))
    }
}

/// A kernel that the interpreter cannot run is refused only when it would have to.
pub(super) struct Function {
    kernel: Result<crate::Kernel>,
    shared_bytes: u32,
    /// Whether the optimizer made it of the user's kernels.
    is_merged: bool,
}

impl Function {
    pub(super) fn of(kernel: &ir::Kernel) -> &Self {
        native::concrete(native::get::<dyn backend::Function>(&kernel.native))
    }

    pub(super) fn runnable(&self) -> Result<&crate::Kernel> {
        self.kernel.as_ref().map_err(Error::clone)
    }

    pub(super) fn launch(
        &self,
        launch: &ir::Launch,
        scope: &impl Scope,
        record: Option<&mut Record>,
    ) -> Result<()> {
        let mut parameters = Vec::new();
        launch.resolve(
            &mut parameters,
            |view| scope.address_of(view),
            |condition| condition.id(),
        );
        let ir::Shape {
            grid,
            block,
            shared_bytes,
        } = launch.shape;
        let run = crate::Launch {
            cluster: launch
                .attributes
                .cluster
                .or(launch.kernel.facts.required_cluster),
            cooperative: launch.attributes.cooperative,
            shared_bytes,
            set_conditional: &|handle, value| scope.set_condition(handle, value),
            step_limit: scope.checks().step_limit,
            checked: scope.checks().is_checking(),
            ..crate::Launch::new(grid, block, &parameters)
        };
        let advice = if self.is_merged {
            FAULT_IN_MERGED_KERNEL
        } else {
            ""
        };
        let finished =
            (self.runnable()?.run(&run)).map_err(|error| fault(format_args!("{error}{advice}")))?;
        if let Some((record, (checker, locator))) = record.zip(finished.checked) {
            *record = Record {
                trace: checker.into_trace(),
                locator: Some(locator),
            };
        }
        Ok(())
    }
}

impl backend::Function for Function {
    fn blocks_per_multiprocessor(&self, threads: u32, dynamic_shared_bytes: u32) -> Result<u32> {
        let by_threads =
            THREADS_PER_MULTIPROCESSOR / threads.clamp(1, u32::MAX - 31).next_multiple_of(32);
        let shared = (self.shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK)
            .saturating_add(dynamic_shared_bytes);
        Ok(BLOCKS_PER_MULTIPROCESSOR
            .min(by_threads)
            .min(SHARED_BYTES_PER_MULTIPROCESSOR / shared))
    }
}
