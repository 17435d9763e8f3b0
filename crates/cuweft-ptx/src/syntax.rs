//! The syntax tree: owned, generic and easy to rewrite.
//!
//! Keywords are stored without their leading dot and names as written, `%` included.

use crate::types::{Space, Type, keywords};

/// An identifier or keyword. Cloning one does not allocate.
pub type Name = smol_str::SmolStr;

/// A PTX file.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    /// The `.version`.
    pub version: Version,
    /// The words of `.target`, such as `sm_90` and `debug`.
    pub target: Vec<Name>,
    /// The `.address_size` in bits; 32 when the file gives none.
    pub address_size: u32,
    /// Everything after the header, in order.
    pub items: Vec<Item>,
    /// Whether cuweft wrote it. No text can say so. Its volatile loads only pass the caches, and
    /// order nothing.
    pub is_own: bool,
    /// A hash of the text that it was parsed from.
    pub digest: u128,
}

/// A PTX ISA version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The number before the dot.
    pub major: u32,
    /// The number after the dot.
    pub minor: u32,
}

/// A declaration at module level.
#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// A kernel or device function, defined or only declared.
    Function(Function),
    /// A module variable.
    Variable(Variable),
    /// A `.file` directive.
    File {
        /// The number by which `.loc` refers to it.
        index: u32,
        /// The text between the quotes.
        path: String,
    },
    /// A `.section` of debugging data, as written. It may refer to labels in any function.
    Section(String),
    /// A `.pragma` or `.alias`.
    Directive(Verbatim),
}

/// A directive that ends in a semicolon and that nothing here looks into.
#[derive(Clone, Debug, PartialEq)]
pub struct Verbatim {
    /// Its keyword.
    pub name: Name,
    /// What stands between the keyword and the semicolon.
    pub text: String,
}

keywords! {
    /// Who else sees a module-level name.
    Linkage { Extern = "extern", Visible = "visible", Weak = "weak", Common = "common" }
}

keywords! {
    /// A kernel or a device function.
    FunctionKind { Entry = "entry", Func = "func" }
}

/// A kernel or device function.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    /// Its linkage, if it states one.
    pub linkage: Option<Linkage>,
    /// Whether the host can launch it.
    pub kind: FunctionKind,
    /// Its symbol.
    pub name: Name,
    /// A device function's results.
    pub returns: Vec<Variable>,
    /// Its parameters.
    pub params: Vec<Variable>,
    /// What stands between the parameters and the body.
    pub directives: Vec<Directive>,
    /// Its code, or `None` for a declaration.
    pub body: Option<Vec<Statement>>,
    /// The PTX line of its head.
    pub line: u32,
}

/// A directive on a function, such as `.maxntid 256, 1, 1`, `.noreturn` or `.pragma "nounroll";`.
#[derive(Clone, Debug, PartialEq)]
pub enum Directive {
    /// A keyword and its numbers.
    Tuning(Name, Vec<u32>),
    /// A `.pragma`.
    Pragma(Verbatim),
}

/// One declared name. `.reg .b32 a, b;` makes two.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// Its linkage, if it states one.
    pub linkage: Option<Linkage>,
    /// Where it lives.
    pub space: Space,
    /// The text inside `.attribute(...)`.
    pub attribute: Option<Name>,
    /// Its `.align`.
    pub align: Option<u32>,
    /// The `N` of `.vN`, or 1.
    pub lanes: u32,
    /// The type of its elements.
    pub ty: Type,
    /// A kernel parameter's `.ptr` attribute.
    pub pointer: Option<Pointer>,
    /// Its name, or the prefix of its names when there is a `count`.
    pub name: Name,
    /// The `N` of `%r<N>`, which declares `%r0` up to but excluding `%rN`.
    pub count: Option<u32>,
    /// Array dimensions, outermost first; `None` is `[]`.
    pub dims: Vec<Option<u64>>,
    /// What follows `=`.
    pub init: Option<Initializer>,
}

/// What a kernel parameter promises about the memory that it points to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pointer {
    /// The state space, or `None` for a generic address.
    pub space: Option<Space>,
    /// The alignment of the target.
    pub align: Option<u32>,
}

/// A variable's initial value.
#[derive(Clone, Debug, PartialEq)]
pub enum Initializer {
    /// A number.
    Literal(Literal),
    /// `symbol+offset` or `generic(symbol)+offset`, perhaps inside `mask(...)`.
    Address {
        /// A variable or function.
        symbol: Name,
        /// Whether the address is generic, or one in the symbol's own space.
        generic: bool,
        /// Bytes added to the address.
        offset: i64,
        /// Selects one byte of the address.
        mask: Option<u64>,
    },
    /// `{a, b, c}`
    List(Vec<Initializer>),
}

/// A number in the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Literal {
    /// An integer, or the value of an integer expression.
    Int(i64),
    /// The bits of `0f...`.
    F32(u32),
    /// The bits of `0d...` or of a decimal fraction.
    F64(u64),
}

/// One element of a function's body.
#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// An instruction.
    Instruction(Instruction),
    /// `name:`, visible throughout its scope.
    Label(Name),
    /// A declaration, visible from here to the end of its scope.
    Variable(Variable),
    /// `{ ... }`
    Scope(Vec<Statement>),
    /// The rest of a `.loc` line. It refers to the module's `.file` and `.section` items.
    Loc(String),
    /// `.branchtargets`, named by the label before it.
    BranchTargets(Vec<Name>),
    /// A `.pragma`, or a `.callprototype` or `.calltargets` named by the label before it.
    Directive(Verbatim),
}

/// An instruction, not yet checked against the ISA.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    /// `@p` or `@!p`.
    pub guard: Option<Guard>,
    /// The word before the first dot.
    pub opcode: Name,
    /// The words after it, such as `shared::cluster` and `f32`.
    pub modifiers: Vec<Name>,
    /// Its operands, destination first.
    pub operands: Vec<Operand>,
    /// Its line in the PTX text; 0 in generated code.
    pub line: u32,
    /// The `.loc` in force. Printing ignores it in favour of [`Statement::Loc`].
    pub source: Option<SourceLocation>,
}

/// The predicate under which an instruction runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Guard {
    /// The predicate register.
    pub register: Name,
    /// Whether it runs when the predicate is false.
    pub negated: bool,
}

/// A place in the source that the PTX was compiled from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourceLocation {
    /// The index of an [`Item::File`].
    pub file: u32,
    /// The line in that file.
    pub line: u32,
}

/// An instruction's operand.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// A register, variable, function, label or `_`, with any suffix: `%r1`, `%tid.x`.
    Name(Name),
    /// `!p`
    Not(Name),
    /// `-r`, in video instructions.
    Minus(Name),
    /// A number.
    Literal(Literal),
    /// `symbol+offset`
    Offset(Name, i64),
    /// `symbol[index]`
    Element(Name, i64),
    /// `[base+offset]` or `[offset]`
    Address(Option<Name>, i64),
    /// `[texture, {x, y}]`
    Coordinates(Vec<Operand>),
    /// `{a, b}`
    Vector(Vec<Operand>),
    /// `(a, b)`, in a call.
    List(Vec<Operand>),
    /// `a|p`
    Pair(Box<Operand>, Name),
}

impl Variable {
    /// A plain scalar declaration.
    pub fn new(space: Space, ty: Type, name: impl Into<Name>) -> Self {
        Self {
            linkage: None,
            space,
            attribute: None,
            align: None,
            lanes: 1,
            ty,
            pointer: None,
            name: name.into(),
            count: None,
            dims: Vec::new(),
            init: None,
        }
    }
}

impl Instruction {
    /// An unguarded instruction from a mnemonic such as `ld.global.f32`.
    pub fn new(mnemonic: &str, operands: Vec<Operand>) -> Self {
        let mut words = mnemonic.split('.').map(Name::new);
        Self {
            guard: None,
            opcode: words.next().unwrap_or_default(),
            modifiers: words.collect(),
            operands,
            line: 0,
            source: None,
        }
    }

    /// Whether `modifier` is among its modifiers.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.iter().any(|m| m == modifier)
    }

    /// The opcode and modifiers as written.
    pub fn mnemonic(&self) -> String {
        let words = std::iter::once(&self.opcode).chain(&self.modifiers);
        words.map(Name::as_str).collect::<Vec<_>>().join(".")
    }

    /// Calls `visit` on every name in the guard and the operands.
    pub fn visit_names_mut(&mut self, visit: &mut impl FnMut(&mut Name)) {
        if let Some(guard) = &mut self.guard {
            visit(&mut guard.register);
        }
        for operand in &mut self.operands {
            operand.visit_names_mut(visit);
        }
    }
}

impl Operand {
    /// Calls `visit` on every name inside.
    pub fn visit_names_mut(&mut self, visit: &mut impl FnMut(&mut Name)) {
        match self {
            Self::Name(name)
            | Self::Not(name)
            | Self::Minus(name)
            | Self::Offset(name, _)
            | Self::Element(name, _)
            | Self::Address(Some(name), _) => visit(name),
            Self::Literal(_) | Self::Address(None, _) => {}
            Self::Coordinates(items) | Self::Vector(items) | Self::List(items) => {
                items
                    .iter_mut()
                    .for_each(|item| item.visit_names_mut(visit));
            }
            Self::Pair(first, second) => {
                first.visit_names_mut(visit);
                visit(second);
            }
        }
    }
}
