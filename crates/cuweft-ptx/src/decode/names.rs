//! Scopes. Registers get their numbers on first use, so `%r<1000000>` costs nothing.

use rustc_hash::FxHashMap;

use super::{Decoded, Decoder};
use crate::code::{Reg, Register, Special, Symbol, SymbolId, Value};
use crate::syntax::{Name, Statement, Variable};
use crate::types::{Space, Type};

#[derive(Default)]
pub(super) struct Names<'a> {
    scopes: Vec<Scope<'a>>,
    module: FxHashMap<Name, SymbolId>,
}

#[derive(Default)]
struct Scope<'a> {
    bindings: FxHashMap<Name, Binding<'a>>,
    /// Declarations such as `%r<9>`, by prefix.
    families: FxHashMap<&'a str, &'a Variable>,
}

#[derive(Clone, Copy)]
enum Binding<'a> {
    /// Consecutive registers: several for a vector or a 128-bit value.
    Registers(Reg, u32),
    Symbol(SymbolId),
    Label(usize),
    Targets(&'a [Name]),
}

impl<'a> Names<'a> {
    pub(super) fn enter(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub(super) fn leave(&mut self) {
        self.scopes.pop();
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("a function has a scope")
    }
}

impl<'a> Scope<'a> {
    fn family(&self, name: &str) -> Option<&'a Variable> {
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
        (stem..name.len()).take(10).find_map(|split| {
            let (prefix, digits) = name.split_at(split);
            let variable = *self.families.get(prefix)?;
            (digits.parse::<u32>().ok()? < variable.count?).then_some(variable)
        })
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn temporary(&mut self, ty: Type) -> Reg {
        self.new_register(Name::default(), ty)
    }

    fn new_register(&mut self, name: Name, ty: Type) -> Reg {
        self.code.registers.push(Register { name, ty });
        Reg(self.code.registers.len() as u32 - 1)
    }

    fn new_symbol(&mut self, symbol: Symbol) -> SymbolId {
        self.code.symbols.push(symbol);
        SymbolId(self.code.symbols.len() as u32 - 1)
    }

    fn bind(
        &mut self,
        name: &Name,
        variable: &Variable,
        symbol: impl FnOnce() -> Symbol,
    ) -> Binding<'a> {
        if variable.space != Space::Reg {
            return Binding::Symbol(self.new_symbol(symbol()));
        }
        let (ty, parts) = if variable.ty == Type::B128 {
            (Type::B64, 2)
        } else {
            (variable.ty, 1)
        };
        let first = Reg(self.code.registers.len() as u32);
        for _ in 0..variable.lanes * parts {
            self.new_register(name.clone(), ty);
        }
        Binding::Registers(first, variable.lanes * parts)
    }

    pub(super) fn declare(&mut self, variable: &'a Variable, symbol: Symbol) {
        if variable.count.is_some() {
            self.names
                .innermost()
                .families
                .insert(&variable.name, variable);
        } else {
            let binding = self.bind(&variable.name, variable, || symbol);
            self.names
                .innermost()
                .bindings
                .insert(variable.name.clone(), binding);
        }
    }

    pub(super) fn declare_label(&mut self, name: &Name, next: Option<&'a Statement>) {
        let binding = match next {
            Some(Statement::BranchTargets(labels)) => Binding::Targets(labels),
            _ => Binding::Label(self.labels.len()),
        };
        self.labels.push(0);
        self.names
            .innermost()
            .bindings
            .insert(name.clone(), binding);
    }

    fn look_up(&mut self, name: &str) -> Option<Binding<'a>> {
        for depth in (0..self.names.scopes.len()).rev() {
            let scope = &self.names.scopes[depth];
            if let Some(&binding) = scope.bindings.get(name) {
                return Some(binding);
            }
            if let Some(family) = scope.family(name) {
                let name = Name::new(name);
                let member = || Variable {
                    name: name.clone(),
                    count: None,
                    ..family.clone()
                };
                let binding = self.bind(&name, family, || Symbol::Declared(Box::new(member())));
                self.names.scopes[depth].bindings.insert(name, binding);
                return Some(binding);
            }
        }
        None
    }

    /// The scalar that `name` stands for.
    pub(super) fn named(&mut self, name: &Name) -> Decoded<Value> {
        let (stem, suffix) = name.split_once('.').unwrap_or((name, ""));
        let lane = ["x", "y", "z", "w", "r", "g", "b", "a"]
            .iter()
            .position(|&s| s == suffix);
        let lane = lane.map(|position| position as u32 % 4);
        match (self.look_up(stem), lane) {
            (Some(Binding::Registers(register, 1)), _) if suffix.is_empty() => {
                Ok(Value::Reg(register))
            }
            (Some(Binding::Registers(first, count)), Some(lane)) if lane < count => {
                Ok(Value::Reg(Reg(first.0 + lane)))
            }
            (Some(Binding::Symbol(symbol)), _) if suffix.is_empty() => Ok(Value::Symbol(symbol, 0)),
            (Some(_), _) => Err(format!("`{name}` is not a scalar")),
            (None, _) if name == "WARP_SZ" => Ok(Value::Constant(32)),
            (None, _) if name.starts_with('%') => {
                special(stem, lane).map(Value::Special).ok_or_else(|| {
                    format!("`{name}` is neither declared nor a supported special register")
                })
            }
            (None, _) => Ok(Value::Symbol(self.module_symbol(name), 0)),
        }
    }

    fn module_symbol(&mut self, name: &Name) -> SymbolId {
        if let Some(&symbol) = self.names.module.get(name) {
            return symbol;
        }
        let symbol = self.new_symbol(Symbol::Module(name.clone()));
        self.names.module.insert(name.clone(), symbol);
        symbol
    }

    pub(super) fn register(&mut self, name: &Name) -> Decoded<Reg> {
        self.named(name)?
            .register()
            .ok_or_else(|| format!("`{name}` is not a declared register"))
    }

    /// The parts of a vector or 128-bit register.
    pub(super) fn parts(&mut self, name: &str) -> Option<impl Iterator<Item = Reg> + use<>> {
        match self.look_up(name)? {
            Binding::Registers(first, count @ 2..) => Some((first.0..first.0 + count).map(Reg)),
            _ => None,
        }
    }

    pub(super) fn label(&mut self, name: &str) -> Decoded<usize> {
        match self.look_up(name) {
            Some(Binding::Label(label)) => Ok(label),
            _ => Err(format!("`{name}` is not a label")),
        }
    }

    pub(super) fn branch_targets(&mut self, name: &str) -> Decoded<Vec<usize>> {
        match self.look_up(name) {
            Some(Binding::Targets(labels)) => {
                labels.iter().map(|label| self.label(label)).collect()
            }
            _ => Err(format!("`{name}` is not a list of branch targets")),
        }
    }
}

fn special(name: &str, lane: Option<u32>) -> Option<Special> {
    use Special::*;
    let axis = lane.filter(|&lane| lane < 3).map(|lane| lane as u8);
    Some(match name {
        "%tid" => Tid(axis?),
        "%ntid" => Ntid(axis?),
        "%ctaid" => Ctaid(axis?),
        "%nctaid" => Nctaid(axis?),
        "%clusterid" => ClusterId(axis?),
        "%nclusterid" => NclusterId(axis?),
        "%cluster_ctaid" => ClusterCtaid(axis?),
        "%cluster_nctaid" => ClusterNctaid(axis?),
        "%cluster_ctarank" => ClusterCtaRank,
        "%cluster_nctarank" => ClusterNctaRank,
        "%is_explicit_cluster" => IsExplicitCluster,
        "%laneid" => LaneId,
        "%warpid" => WarpId,
        "%nwarpid" => NwarpId,
        "%lanemask_eq" => LaneMaskEq,
        "%lanemask_lt" => LaneMaskLt,
        "%lanemask_le" => LaneMaskLe,
        "%lanemask_gt" => LaneMaskGt,
        "%lanemask_ge" => LaneMaskGe,
        "%smid" => SmId,
        "%nsmid" => NsmId,
        "%gridid" => GridId,
        "%dynamic_smem_size" => DynamicSmemSize,
        "%total_smem_size" => TotalSmemSize,
        "%reserved_smem_offset_1" => ReservedSmem,
        "%clock" | "%clock64" | "%globaltimer" | "%globaltimer_lo" => Clock { high: false },
        "%clock_hi" | "%globaltimer_hi" => Clock { high: true },
        _ => EnvReg(
            name.strip_prefix("%envreg")?
                .parse()
                .ok()
                .filter(|&n| n < 32)?,
        ),
    })
}
