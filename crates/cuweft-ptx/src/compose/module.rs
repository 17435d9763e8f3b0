//! The text around the generated code: header, imports and the kernel's head.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use smol_str::format_smolstr;

use super::{Gathering, Place, Recipe, Records};
use crate::analysis::Analysis;
use crate::analysis::class::is_math_table;
use crate::analysis::flat::SET_CONDITION;
use crate::syntax::{Function, Module, Name, Statement, Variable, Version};

/// The most argument bytes that every PTX version allows.
const CLASSIC_ARGUMENT_BYTES: u32 = 4096;

/// Appends one formatted line to a [`Writer`].
macro_rules! emit {
    ($writer:expr, $($format:tt)*) => {{
        use std::fmt::Write;
        writeln!($writer.body, $($format)*).expect("a string takes any text");
    }};
}
pub(super) use emit;

pub(super) struct Writer<'a> {
    pub recipe: &'a Recipe,
    /// What [places](Place) are counted from: so many bytes past the parameter, or past a register
    /// that points into it.
    pub base: (Name, u32),
    /// The size and alignment of the block's shared memory.
    pub shared: (u32, u32),
    pub calls_setter: bool,
    pub uses_cache_policy: bool,
    pub body: String,
    labels: u32,
    /// How many registers of each type it has made.
    registers: BTreeMap<&'static str, u32>,
    /// The members' modules, each with the names taken from it.
    sources: Vec<(Arc<Module>, Vec<Name>)>,
    imports: String,
}

impl<'a> Writer<'a> {
    pub(super) fn new(recipe: &'a Recipe) -> Self {
        Self {
            recipe,
            base: (Name::new_static("arguments"), 0),
            shared: (0, 16),
            calls_setter: false,
            uses_cache_policy: false,
            body: String::new(),
            labels: 0,
            registers: BTreeMap::new(),
            sources: Vec::new(),
            imports: String::new(),
        }
    }

    pub(super) fn label(&mut self) -> Name {
        self.labels += 1;
        format_smolstr!("$at{}", self.labels)
    }

    /// A new register of type `ty`, with the result of `operation`.
    pub(super) fn compute(
        &mut self,
        ty: &'static str,
        operation: &str,
        operands: impl Display,
    ) -> Name {
        let count = self.registers.entry(ty).or_default();
        let result = format_smolstr!("%{ty}_{count}");
        *count += 1;
        emit!(self, "{operation} {result}, {operands};");
        result
    }

    pub(super) fn argument(&mut self, ty: &'static str, place: Place) -> Name {
        let address = format!("[{}+{}]", self.base.0, self.base.1 + place);
        self.compute(ty, &format!("ld.param.{ty}"), address)
    }

    pub(super) fn global_pointer(&mut self, place: Place) -> Name {
        let generic = self.argument("u64", place);
        self.compute("u64", "cvta.to.global.u64", generic)
    }

    /// Jumps if an unsigned 32-bit comparison such as `ge` holds.
    pub(super) fn jump_if(&mut self, a: &str, comparison: &str, b: impl Display, target: &str) {
        let holds = self.compute(
            "pred",
            &format!("setp.{comparison}.u32"),
            format!("{a}, {b}"),
        );
        emit!(self, "@{holds} bra {target};");
    }

    /// Runs `inside` with places counted from the start of one of `records`.
    pub(super) fn with_record(
        &mut self,
        records: Records,
        index: &str,
        inside: impl FnOnce(&mut Self),
    ) {
        let outer = self.base.clone();
        self.base.1 += records.start;
        if records.count > 1 {
            let first = self.compute("u64", "mov.u64", &outer.0);
            self.base.0 = self.compute(
                "u64",
                "mad.wide.u32",
                format!("{index}, {}, {first}", records.stride),
            );
        }
        inside(self);
        self.base = outer;
    }

    /// Copies what a member needs from its module, and returns the prefix of the copies' names.
    pub(super) fn import(&mut self, code: &Analysis) -> String {
        let known = self
            .sources
            .iter()
            .position(|source| Arc::ptr_eq(&source.0, &code.module));
        let source = known.unwrap_or_else(|| {
            self.sources.push((Arc::clone(&code.module), Vec::new()));
            self.sources.len() - 1
        });
        for name in code
            .flat
            .externals
            .iter()
            .filter(|name| *name != SET_CONDITION)
        {
            self.copy(source, name);
        }
        prefix(source)
    }

    fn copy(&mut self, source: usize, name: &Name) {
        let (module, copied) = &mut self.sources[source];
        if copied.contains(name) {
            return;
        }
        copied.push(name.clone());
        let module = Arc::clone(module);
        let renamed = format_smolstr!("{}{name}", prefix(source));
        if let Some(table) = module.variables().find(|variable| variable.name == *name) {
            let copy = Variable {
                linkage: None,
                name: renamed,
                ..table.clone()
            };
            self.imports += &format!("{copy};\n");
        } else if let Some(function) = module
            .functions()
            .find(|f| f.name == *name && f.body.is_some())
        {
            let mut copy = Function {
                linkage: None,
                name: renamed,
                ..function.clone()
            };
            copy.body
                .iter_mut()
                .for_each(|body| self.relocate(source, body));
            self.imports += &format!("{copy}\n");
        }
    }

    fn relocate(&mut self, source: usize, body: &mut Vec<Statement>) {
        body.retain(|statement| !matches!(statement, Statement::Loc(_)));
        for statement in body {
            match statement {
                Statement::Scope(inner) => self.relocate(source, inner),
                Statement::Instruction(instruction) => instruction.visit_names_mut(&mut |name| {
                    if is_math_table(name) {
                        self.copy(source, name);
                        *name = format_smolstr!("{}{name}", prefix(source));
                    }
                }),
                _ => {}
            }
        }
    }

    /// The oldest version and target that have everything used.
    fn header(&self) -> String {
        let version = |major, minor| Version { major, minor };
        let needs_hopper =
            self.recipe.early.is_some() || self.recipe.gathering == Gathering::Cluster;
        let mut needs = vec![match self.recipe.gathering {
            _ if needs_hopper => (version(7, 8), 90, "sm_90"),
            Gathering::Grid(_) => (version(6, 3), 70, "sm_70"),
            Gathering::Block | Gathering::Cluster => (version(6, 0), 50, "sm_50"),
        }];
        if self.uses_cache_policy {
            needs.push((version(7, 4), 80, "sm_80"));
        }
        if self.recipe.argument_bytes > CLASSIC_ARGUMENT_BYTES {
            needs.push((version(8, 1), 70, "sm_70"));
        }
        for (module, _) in &self.sources {
            let target = module.target.iter().find(|word| word.starts_with("sm_"));
            needs.push((
                module.version,
                module.architecture().unwrap_or(0),
                target.map_or("", Name::as_str),
            ));
        }
        let version = needs.iter().map(|need| need.0).fold(needs[0].0, Ord::max);
        let target = needs
            .iter()
            .map(|need| (need.1, need.2))
            .max()
            .unwrap_or_default()
            .1;
        format!(".version {version}\n.target {target}\n.address_size 64\n")
    }

    pub(super) fn finish(mut self, name: &str) -> String {
        self.kernel();
        let mut text = self.header() + &self.imports;
        if self.calls_setter {
            text +=
                &format!(".extern .func {SET_CONDITION}(.param .b64 handle, .param .b32 value);\n");
        }
        let Recipe {
            threads,
            argument_bytes,
            ..
        } = self.recipe;
        text +=
            &format!(".visible .entry {name}(.param .align 16 .b8 arguments[{argument_bytes}])\n");
        text += &format!(".maxntid {threads}, 1, 1\n");
        if self.recipe.resident > 1 {
            text += &format!(".minnctapersm {}\n", self.recipe.resident);
        }
        text += "{\n";
        if let (bytes @ 1.., alignment) = self.shared {
            text += &format!(".shared .align {alignment} .b8 on_chip[{bytes}];\n");
        }
        if let Some(mirror) = &self.recipe.mirror {
            text += &format!(".shared .align 16 .b8 mirror[{}];\n", mirror.bytes);
        }
        for (ty, count) in &self.registers {
            text += &format!(".reg .{ty} %{ty}_<{count}>;\n");
        }
        text + &self.body + "ret;\n}\n"
    }
}

/// The [text of a recipe](Recipe::ptx) without its kernel's code: enough to call that kernel, and
/// far quicker to parse.
pub fn outline(ptx: &str) -> String {
    let is_declaration = |line: &&str| !line.starts_with(".maxntid ");
    let head = ptx.find("\n.visible .entry ").unwrap_or(0);
    let (before, kernel) = ptx.split_at(head);
    let declaration: String = kernel
        .split_inclusive('\n')
        .take_while(is_declaration)
        .collect();
    format!("{before}{declaration}{{}}")
}

fn prefix(source: usize) -> String {
    format!("from{source}_")
}
