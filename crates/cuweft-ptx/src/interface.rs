//! What a module shows to the host: kernels, parameter layouts, launch bounds and variables.

use crate::syntax::{Directive, Function, FunctionKind, Initializer, Item, Module, Name, Variable};

/// A kernel parameter's place in the packed argument bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its name in the PTX.
    pub name: Name,
    /// Its first byte.
    pub offset: usize,
    /// Its length in bytes.
    pub size: usize,
}

impl Module {
    /// Every kernel and device function, declarations included.
    pub fn functions(&self) -> impl Iterator<Item = &Function> {
        self.items.iter().filter_map(|item| match item {
            Item::Function(function) => Some(function),
            _ => None,
        })
    }

    /// The kernels that the module defines.
    pub fn kernels(&self) -> impl Iterator<Item = &Function> {
        self.functions()
            .filter(|f| f.kind == FunctionKind::Entry && f.body.is_some())
    }

    /// The kernel called `name`.
    pub fn kernel(&self, name: &str) -> Option<&Function> {
        self.kernels().find(|kernel| kernel.name == name)
    }

    /// The module-level variables of every state space.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.items.iter().filter_map(|item| match item {
            Item::Variable(variable) => Some(variable),
            _ => None,
        })
    }

    /// The path that `.file` gives to `index`.
    pub fn source_file(&self, index: u32) -> Option<&str> {
        self.items.iter().find_map(|item| match item {
            Item::File { index: i, path } if *i == index => Some(path.as_str()),
            _ => None,
        })
    }

    /// The number in the target's `sm_NN`, without a suffix such as `a`.
    pub fn architecture(&self) -> Option<u32> {
        let name = self.target.iter().find_map(|t| t.strip_prefix("sm_"))?;
        name.trim_end_matches(char::is_alphabetic).parse().ok()
    }
}

impl Function {
    /// Where each parameter lies in the packed argument bytes.
    pub fn parameters(&self) -> Vec<Parameter> {
        let mut end = 0usize;
        let place = |param: &Variable| {
            let offset = end.next_multiple_of(param.alignment() as usize);
            let size = param.size() as usize;
            end = offset + size;
            Parameter {
                name: param.name.clone(),
                offset,
                size,
            }
        };
        self.params.iter().map(place).collect()
    }

    /// The length of the packed argument bytes.
    pub fn parameter_bytes(&self) -> usize {
        self.parameters().last().map_or(0, |p| p.offset + p.size)
    }

    /// The numbers after the directive `name`, such as `maxnreg` or `explicitcluster`.
    pub fn directive(&self, name: &str) -> Option<&[u32]> {
        self.directives
            .iter()
            .find_map(|directive| match directive {
                Directive::Tuning(keyword, values) if keyword == name => Some(values.as_slice()),
                _ => None,
            })
    }

    /// `.maxntid`: the product bounds the threads of a block.
    pub fn max_block(&self) -> Option<[u32; 3]> {
        self.shape("maxntid")
    }

    /// `.reqntid`: the only block shape allowed.
    pub fn required_block(&self) -> Option<[u32; 3]> {
        self.shape("reqntid")
    }

    /// `.reqnctapercluster`: the only cluster shape allowed.
    pub fn required_cluster(&self) -> Option<[u32; 3]> {
        self.shape("reqnctapercluster")
    }

    fn shape(&self, name: &str) -> Option<[u32; 3]> {
        let values = self.directive(name)?;
        Some(std::array::from_fn(|i| values.get(i).copied().unwrap_or(1)))
    }
}

impl Variable {
    /// Its size in bytes. An open dimension takes its length from the initializer, or is 0.
    pub fn size(&self) -> u64 {
        let open = match &self.init {
            Some(Initializer::List(items)) => items.len() as u64,
            _ => 0,
        };
        let lengths = self.dims.iter().map(|dim| dim.unwrap_or(open));
        lengths.fold(self.element_bytes().into(), u64::saturating_mul)
    }

    /// Its alignment in bytes, stated or natural.
    pub fn alignment(&self) -> u32 {
        self.align.unwrap_or(1).max(self.element_bytes())
    }

    /// The size of one array element, which may be a vector.
    pub fn element_bytes(&self) -> u32 {
        self.ty.bytes() * self.lanes
    }
}
