//! Prints the syntax tree as PTX that assembles to the same machine code.

use std::fmt::{Display, Formatter, Result};

use crate::syntax::{
    Directive, Function, Initializer, Instruction, Item, Literal, Module, Operand, Statement,
    Variable, Verbatim, Version,
};

/// Items with a separator between them.
struct Joined<'a, T>(&'a [T], &'a str);

impl<T: Display> Display for Joined<'_, T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        for (i, item) in self.0.iter().enumerate() {
            if i > 0 {
                f.write_str(self.1)?;
            }
            item.fmt(f)?;
        }
        Ok(())
    }
}

/// Writes `item` between two affixes, if it is there.
fn optional(
    f: &mut Formatter<'_>,
    before: &str,
    item: Option<impl Display>,
    after: &str,
) -> Result {
    item.map_or(Ok(()), |item| write!(f, "{before}{item}{after}"))
}

fn offset(f: &mut Formatter<'_>, offset: i64) -> Result {
    optional(f, "+", (offset != 0).then_some(offset), "")
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        writeln!(f, ".version {}", self.version)?;
        writeln!(f, ".target {}", Joined(&self.target, ", "))?;
        writeln!(f, ".address_size {}\n", self.address_size)?;
        self.items.iter().try_for_each(|item| writeln!(f, "{item}"))
    }
}

impl Display for Version {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl Display for Item {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Function(function) => function.fmt(f),
            Self::Variable(variable) => write!(f, "{variable};"),
            Self::File { index, path } => write!(f, ".file {index} \"{path}\""),
            Self::Section(text) => write!(f, ".section {text}"),
            Self::Directive(directive) => directive.fmt(f),
        }
    }
}

impl Display for Verbatim {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, ".{} {};", self.name, self.text)
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        optional(f, ".", self.linkage, " ")?;
        write!(f, ".{} ", self.kind)?;
        if !self.returns.is_empty() {
            write!(f, "({}) ", Joined(&self.returns, ", "))?;
        }
        writeln!(f, "{}(\n\t{}\n)", self.name, Joined(&self.params, ",\n\t"))?;
        for directive in &self.directives {
            match directive {
                Directive::Tuning(name, values) => writeln!(f, ".{name} {}", Joined(values, ", "))?,
                Directive::Pragma(pragma) => writeln!(f, "{pragma}")?,
            }
        }
        match &self.body {
            Some(body) => writeln!(f, "{{\n{}\n}}", Joined(body, "\n")),
            None => f.write_str(";"),
        }
    }
}

impl Display for Variable {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        optional(f, ".", self.linkage, " ")?;
        write!(f, ".{} ", self.space)?;
        optional(f, ".attribute(", self.attribute.as_ref(), ") ")?;
        optional(f, ".align ", self.align, " ")?;
        optional(f, ".v", (self.lanes > 1).then_some(self.lanes), " ")?;
        write!(f, ".{} ", self.ty)?;
        if let Some(pointer) = self.pointer {
            f.write_str(".ptr ")?;
            optional(f, ".", pointer.space, " ")?;
            optional(f, ".align ", pointer.align, " ")?;
        }
        f.write_str(&self.name)?;
        optional(f, "<", self.count, ">")?;
        for &dim in &self.dims {
            f.write_str("[")?;
            optional(f, "", dim, "")?;
            f.write_str("]")?;
        }
        optional(f, " = ", self.init.as_ref(), "")
    }
}

impl Display for Initializer {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Literal(literal) => literal.fmt(f),
            Self::List(items) => write!(f, "{{{}}}", Joined(items, ", ")),
            Self::Address {
                symbol,
                generic,
                offset: bytes,
                mask,
            } => {
                mask.map_or(Ok(()), |mask| write!(f, "{mask:#X}("))?;
                if *generic {
                    write!(f, "generic({symbol})")?;
                } else {
                    f.write_str(symbol)?;
                }
                offset(f, *bytes)?;
                mask.map_or(Ok(()), |_| f.write_str(")"))
            }
        }
    }
}

impl Display for Literal {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::F32(bits) => write!(f, "0f{bits:08X}"),
            Self::F64(bits) => write!(f, "0d{bits:016X}"),
        }
    }
}

impl Display for Statement {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Instruction(instruction) => write!(f, "\t{instruction}"),
            Self::Label(name) => write!(f, "{name}:"),
            Self::Variable(variable) => write!(f, "\t{variable};"),
            Self::Scope(body) => write!(f, "\t{{\n{}\n\t}}", Joined(body, "\n")),
            Self::Loc(text) => write!(f, "\t.loc {text}"),
            Self::BranchTargets(labels) => write!(f, "\t.branchtargets {};", Joined(labels, ", ")),
            Self::Directive(directive) => write!(f, "\t{directive}"),
        }
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if let Some(guard) = &self.guard {
            let not = if guard.negated { "!" } else { "" };
            write!(f, "@{not}{} ", guard.register)?;
        }
        f.write_str(&self.opcode)?;
        self.modifiers.iter().try_for_each(|m| write!(f, ".{m}"))?;
        if !self.operands.is_empty() {
            write!(f, " {}", Joined(&self.operands, ", "))?;
        }
        f.write_str(";")
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Not(name) => write!(f, "!{name}"),
            Self::Minus(name) => write!(f, "-{name}"),
            Self::Literal(literal) => literal.fmt(f),
            Self::Offset(name, bytes) => write!(f, "{name}+{bytes}"),
            Self::Element(name, index) => write!(f, "{name}[{index}]"),
            Self::Address(None, address) => write!(f, "[{address}]"),
            // nvcc spells it so, and in a debug build ptxas keeps even that addition.
            Self::Address(Some(base), 0) if base == "%SP" => f.write_str("[%SP+0]"),
            Self::Address(Some(base), bytes) => {
                write!(f, "[{base}")?;
                offset(f, *bytes)?;
                f.write_str("]")
            }
            Self::Coordinates(items) => write!(f, "[{}]", Joined(items, ", ")),
            Self::Vector(items) => write!(f, "{{{}}}", Joined(items, ", ")),
            Self::List(items) => write!(f, "({})", Joined(items, ", ")),
            Self::Pair(first, second) => write!(f, "{first}|{second}"),
        }
    }
}
