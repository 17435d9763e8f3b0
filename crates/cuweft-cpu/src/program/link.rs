//! Gathers what a kernel needs: the functions that it reaches, their variables and constants.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cuweft_ptx::code::Special;
use cuweft_ptx::syntax::{self, FunctionKind, Item};
use cuweft_ptx::{Name, Space, Unsupported, Variable};
use rustc_hash::FxHashMap;

use super::{
    Builtin, Callee, Instruction, MAX_PARAMETER_BYTES, MAX_SHARED_BYTES, MAX_STACK_BYTES, Program,
    SharedLayout, Slot, Uniform, lower,
};
use crate::check::MAX_INSTRUCTIONS;
use crate::module::Image;

/// Stack beyond one frame for each function, for recursion.
const RECURSION_BYTES: usize = 16 << 10;

pub(super) struct Linker<'a> {
    image: &'a Image,
    pub(super) instructions: Vec<Instruction>,
    /// The functions reached so far, in the order of their numbers.
    reached: Vec<&'a syntax::Function>,
    numbers: FxHashMap<&'a str, usize>,
    has_reached_all: bool,
    uniforms: Vec<Uniform>,
    uniform_slots: FxHashMap<Uniform, Slot>,
    thread_specials: Vec<Special>,
    shared: SharedLayout,
    shared_addresses: FxHashMap<Name, u64>,
}

pub(super) fn refuse(function: &syntax::Function, reason: String) -> Unsupported {
    Unsupported {
        what: function.name.to_string(),
        line: function.line,
        reason,
    }
}

impl Program {
    pub(crate) fn new(image: Arc<Image>, name: &str) -> Result<Self, Unsupported> {
        let kernel = match image.item(name) {
            Some((_, Item::Function(f))) if f.kind == FunctionKind::Entry && f.body.is_some() => f,
            _ => {
                let reason = "the module has no such kernel".into();
                return Err(Unsupported {
                    what: name.into(),
                    line: 1,
                    reason,
                });
            }
        };
        let parameter_bytes = kernel.parameter_bytes();
        if parameter_bytes > MAX_PARAMETER_BYTES {
            return Err(refuse(
                kernel,
                format!(
                    "its parameters take {parameter_bytes} bytes; the limit is {MAX_PARAMETER_BYTES}"
                ),
            ));
        }
        let mut linker = Linker::new(&image, kernel);
        let mut functions = Vec::new();
        while let Some(&next) = linker.reached.get(functions.len()) {
            let address = image.address(&next.name).unwrap_or(0);
            functions.push(super::Function {
                address,
                ..lower::function(&mut linker, next)?
            });
        }
        if linker.instructions.len() > MAX_INSTRUCTIONS {
            return Err(refuse(
                kernel,
                format!("it has more than {MAX_INSTRUCTIONS} instructions"),
            ));
        }
        let frames: usize = functions.iter().map(|function| function.frame_bytes).sum();
        let spare = if functions.len() > 1 {
            RECURSION_BYTES
        } else {
            0
        };
        Ok(Self {
            name: kernel.name.clone(),
            cost: AtomicU64::new(linker.instructions.len() as u64),
            instructions: linker.instructions,
            functions,
            uniforms: linker.uniforms,
            thread_specials: linker.thread_specials,
            shared: linker.shared,
            parameter_bytes,
            required_cluster: kernel.required_cluster(),
            stack_bytes: (frames + spare).min(MAX_STACK_BYTES),
            image: Arc::clone(&image),
        })
    }
}

impl<'a> Linker<'a> {
    fn new(image: &'a Image, kernel: &'a syntax::Function) -> Self {
        Self {
            image,
            instructions: Vec::new(),
            reached: vec![kernel],
            numbers: FxHashMap::default(),
            has_reached_all: false,
            uniforms: Vec::new(),
            uniform_slots: FxHashMap::default(),
            thread_specials: Vec::new(),
            shared: SharedLayout::default(),
            shared_addresses: FxHashMap::default(),
        }
    }

    pub(super) fn uniform(&mut self, uniform: Uniform) -> Slot {
        *self.uniform_slots.entry(uniform).or_insert_with(|| {
            self.uniforms.push(uniform);
            Slot::Uniform(self.uniforms.len() as u32 - 1)
        })
    }

    pub(super) fn constant(&mut self, bits: u64) -> Slot {
        self.uniform(Uniform::Constant(bits))
    }

    pub(super) fn constant_in(&self, slot: Slot) -> Option<u64> {
        match slot {
            Slot::Uniform(index) if let Uniform::Constant(bits) = self.uniforms[index as usize] => {
                Some(bits)
            }
            Slot::Uniform(_) | Slot::Thread(_) | Slot::Register(_) => None,
        }
    }

    pub(super) fn special(&mut self, special: Special) -> Slot {
        if special == Special::ReservedSmem {
            self.shared.reserve();
        }
        if !crate::run::differs_between_threads(special) {
            return self.uniform(Uniform::Special(special));
        }
        let index = self
            .thread_specials
            .iter()
            .position(|&s| s == special)
            .unwrap_or_else(|| {
                self.thread_specials.push(special);
                self.thread_specials.len() - 1
            });
        Slot::Thread(index as u32)
    }

    pub(super) fn place_shared(&mut self, variable: &Variable) -> Result<u64, String> {
        self.shared
            .place(variable)
            .ok_or_else(|| format!("shared memory exceeds {MAX_SHARED_BYTES} bytes"))
    }

    /// The state space and address of a module variable or function.
    pub(super) fn module_symbol(&mut self, name: &Name) -> Result<(Space, u64), String> {
        if let Some(address) = self.image.address(name) {
            return Ok((Space::Global, address));
        }
        match self.image.item(name) {
            Some((_, Item::Variable(variable))) if variable.space == Space::Shared => {
                if !self.shared_addresses.contains_key(name) {
                    let address = self.place_shared(variable)?;
                    self.shared_addresses.insert(name.clone(), address);
                }
                Ok((Space::Shared, self.shared_addresses[name]))
            }
            Some(_) => Err(format!("`{name}` is not defined in this module")),
            None => Err(format!("`{name}` is not declared")),
        }
    }

    pub(super) fn callee(&mut self, name: &str) -> Result<Callee, String> {
        if let Some((_, Item::Function(function))) = self.image.item(name)
            && is_callable(function)
        {
            return Ok(Callee::Direct(self.reach(function)));
        }
        Ok(Callee::Builtin(match name {
            "vprintf" => Builtin::Printf,
            "__assertfail" => Builtin::AssertFail,
            "cudaGraphSetConditional" => Builtin::SetConditional,
            "malloc" => Builtin::Malloc,
            "free" => Builtin::Free,
            _ => {
                return Err(format!(
                    "the function `{name}` is not defined in this module"
                ));
            }
        }))
    }

    /// A pointer may come from anywhere in the module.
    pub(super) fn reach_all_functions(&mut self) {
        if std::mem::replace(&mut self.has_reached_all, true) {
            return;
        }
        for function in self
            .image
            .ptx
            .functions()
            .filter(|function| is_callable(function))
        {
            self.reach(function);
        }
    }

    fn reach(&mut self, function: &'a syntax::Function) -> usize {
        *self.numbers.entry(&function.name).or_insert_with(|| {
            self.reached.push(function);
            self.reached.len() - 1
        })
    }
}

fn is_callable(function: &syntax::Function) -> bool {
    function.kind == FunctionKind::Func && function.body.is_some()
}
