//! A loaded module: its variables in device memory, and its kernels lowered on demand.

use std::sync::Arc;

use cuweft_ptx::syntax::{Initializer, Item, Linkage};
use cuweft_ptx::{Name, Space, Unsupported, Variable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::memory::{self, Allocation, OutOfMemory, quoted};
use crate::program::{FUNCTION_WINDOW, Program};
use crate::{Fault, Launch, run};

/// PTX loaded for the CPU, with one instance of each module variable.
pub struct Module {
    image: Arc<Image>,
    kernels: Mutex<FxHashMap<Name, Kernel>>,
}

/// A kernel that is ready to launch. It keeps its module's variables alive.
#[derive(Clone)]
pub struct Kernel(Arc<Program>);

/// Why a module cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The host has no room for a variable.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// A variable's initializer is wrong.
    #[error("the initializer of `{variable}` {problem}")]
    Initializer {
        /// The variable's name.
        variable: String,
        /// What is wrong.
        problem: String,
    },
    /// The module does not declare `.address_size 64`.
    #[error("the module has {0}-bit addresses; only `.address_size 64` is supported")]
    AddressSize(u32),
}

/// What the kernels of a module share.
pub(crate) struct Image {
    pub(crate) ptx: Arc<cuweft_ptx::Module>,
    /// The index of the item that each name refers to: its definition, where there is one.
    items: FxHashMap<Name, usize>,
    variables: FxHashMap<Name, Allocation>,
    pub(crate) heap: Mutex<Heap>,
}

/// What the module's kernels have allocated with `malloc`.
#[derive(Default)]
pub(crate) struct Heap {
    pub(crate) blocks: FxHashMap<u64, Allocation>,
    pub(crate) bytes: usize,
}

impl Module {
    /// Allocates and initializes the module's `.global` and `.const` variables.
    pub fn load(ptx: Arc<cuweft_ptx::Module>) -> Result<Self, LoadError> {
        if ptx.address_size != 64 {
            return Err(LoadError::AddressSize(ptx.address_size));
        }
        let mut variables = FxHashMap::default();
        for variable in ptx.variables().filter(|variable| is_stored(variable)) {
            let size = usize::try_from(variable.size()).unwrap_or(usize::MAX);
            variables.insert(
                variable.name.clone(),
                Allocation::new(size, &quoted(&variable.name))?,
            );
        }
        let image = Image {
            items: index_items(&ptx),
            ptx,
            variables,
            heap: Mutex::default(),
        };
        for variable in image.ptx.variables().filter(|variable| is_stored(variable)) {
            image.initialize(variable)?;
        }
        Ok(Self {
            image: Arc::new(image),
            kernels: Mutex::default(),
        })
    }

    /// The address and size of a `.global` or `.const` variable.
    pub fn variable(&self, name: &str) -> Option<(u64, usize)> {
        self.image
            .variables
            .get(name)
            .map(|memory| (memory.address(), memory.size()))
    }

    /// The kernel called `name`, unless it or a function that it calls cannot run on the CPU.
    pub fn kernel(&self, name: &str) -> Result<Kernel, Unsupported> {
        let mut kernels = self.kernels.lock();
        if let Some(kernel) = kernels.get(name) {
            return Ok(kernel.clone());
        }
        let kernel = Kernel(Arc::new(Program::new(Arc::clone(&self.image), name)?));
        kernels.insert(name.into(), kernel.clone());
        Ok(kernel)
    }
}

impl Kernel {
    /// The shared memory that the kernel and the functions it calls declare.
    pub(crate) fn static_shared_bytes(&self) -> usize {
        self.0.shared.static_bytes
    }

    /// Runs the kernel to its end, and returns how many PTX instructions its threads executed.
    pub fn launch(&self, launch: &Launch<'_>) -> Result<u64, Fault> {
        self.run(launch).map(|finished| finished.executed)
    }

    pub(crate) fn run(&self, launch: &Launch<'_>) -> Result<run::Finished, Fault> {
        run::launch(&self.0, launch)
    }
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Kernel").field(&self.0.name).finish()
    }
}

impl std::fmt::Debug for Module {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Module").finish_non_exhaustive()
    }
}

fn is_stored(variable: &Variable) -> bool {
    matches!(variable.space, Space::Global | Space::Const)
        && variable.linkage != Some(Linkage::Extern)
}

fn index_items(ptx: &cuweft_ptx::Module) -> FxHashMap<Name, usize> {
    let mut items = FxHashMap::default();
    for (index, item) in ptx.items.iter().enumerate() {
        let (name, defines) = match item {
            Item::Function(function) => (&function.name, function.body.is_some()),
            Item::Variable(variable) => (&variable.name, variable.linkage != Some(Linkage::Extern)),
            Item::File { .. } | Item::Section(_) | Item::Directive(_) => continue,
        };
        if defines || !items.contains_key(name) {
            items.insert(name.clone(), index);
        }
    }
    items
}

impl Image {
    pub(crate) fn item(&self, name: &str) -> Option<(usize, &Item)> {
        self.items
            .get(name)
            .map(|&index| (index, &self.ptx.items[index]))
    }

    /// The address of a stored variable or of a function.
    pub(crate) fn address(&self, name: &str) -> Option<u64> {
        match self.item(name)? {
            (index, Item::Function(_)) => Some(FUNCTION_WINDOW + index as u64),
            _ => self.variables.get(name).map(Allocation::address),
        }
    }

    fn initialize(&self, variable: &Variable) -> Result<(), LoadError> {
        let Some(init) = &variable.init else {
            return Ok(());
        };
        let address = self.variables[&variable.name].address();
        let mut cursor = address;
        self.store(variable, init, 0, &mut cursor, address + variable.size())
            .map_err(|problem| LoadError::Initializer {
                variable: variable.name.to_string(),
                problem,
            })
    }

    /// Writes `init`, which is `depth` braces deep, at `cursor` and moves the cursor past it.
    fn store(
        &self,
        variable: &Variable,
        init: &Initializer,
        depth: usize,
        cursor: &mut u64,
        end: u64,
    ) -> Result<(), String> {
        let bits = match init {
            Initializer::Literal(literal) => literal.bits(variable.ty),
            Initializer::Address {
                symbol,
                offset,
                mask,
                ..
            } => {
                let address = self
                    .address(symbol)
                    .ok_or_else(|| format!("names `{symbol}`, which has no address"))?;
                let address = address.wrapping_add(*offset as u64);
                mask.map_or(address, |mask| {
                    (address & mask).unbounded_shr(mask.trailing_zeros())
                })
            }
            Initializer::List(items) => {
                let lengths = variable
                    .dims
                    .iter()
                    .skip(depth)
                    .map(|dim| dim.unwrap_or(u64::MAX));
                let size = lengths.fold(variable.element_bytes().into(), u64::saturating_mul);
                let end = end.min(cursor.saturating_add(size));
                items
                    .iter()
                    .try_for_each(|item| self.store(variable, item, depth + 1, cursor, end))?;
                *cursor = end;
                return Ok(());
            }
        };
        let bytes = &u128::from(bits).to_le_bytes()[..variable.ty.bytes() as usize];
        if *cursor >= end || memory::write(*cursor, bytes).is_err() {
            return Err("has too many elements".into());
        }
        *cursor += bytes.len() as u64;
        Ok(())
    }
}
