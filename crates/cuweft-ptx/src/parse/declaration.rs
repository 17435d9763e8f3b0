//! The module, its functions' heads and its variables.

use winnow::ascii::digit1;

use super::number::{constant, integer, offset, plain_integer};
use super::token::{
    Input, Parsed, Problem, eat, eat_keyword, expect, keyword, line, list, name, peek, starts_name,
    string, text_until, token,
};
use super::{MAX_VARIABLE_BYTES, body};
use crate::syntax::{
    Directive, Function, FunctionKind, Initializer, Item, Linkage, Literal, Module, Name, Pointer,
    Variable, Verbatim, Version,
};
use crate::types::{Space, Type};

pub(super) fn module(input: &mut Input<'_>, digest: u128) -> Parsed<Module> {
    let version = version(input).ok_or(Problem::Expected("`.version` and a number such as 8.4"))?;
    if !eat_keyword(input, "target") {
        return Err(Problem::Expected("`.target`"));
    }
    let mut target = vec![name(input)?];
    while eat(input, ',') {
        target.push(name(input)?);
    }
    let address_size = if eat_keyword(input, "address_size") {
        plain_integer(input)?
    } else {
        32
    };
    let mut items = Vec::new();
    while !input.is_empty() {
        item(input, &mut items)?;
    }
    Ok(Module {
        is_own: false,
        digest,
        version,
        target,
        address_size,
        items,
    })
}

fn version(input: &mut Input<'_>) -> Option<Version> {
    eat_keyword(input, "version").then_some(())?;
    let (major, minor) = token(input, (digit1, '.', digit1))?.split_once('.')?;
    Some(Version {
        major: major.parse().ok()?,
        minor: minor.parse().ok()?,
    })
}

fn item(input: &mut Input<'_>, items: &mut Vec<Item>) -> Parsed<()> {
    if eat_keyword(input, "file") {
        let (index, path) = (plain_integer(input)?, string(input)?.to_owned());
        // A timestamp and a size may follow; only debuggers read them.
        while eat(input, ',') {
            plain_integer::<i64>(input)?;
        }
        items.push(Item::File { index, path });
    } else if eat_keyword(input, "section") {
        items.push(Item::Section(text_until(input, '}')? + "\n}"));
    } else if let Some(directive) = verbatim(input, &["pragma", "alias"])? {
        items.push(Item::Directive(directive));
    } else {
        let linkage = keyword(input, Linkage::from_keyword);
        match keyword(input, FunctionKind::from_keyword) {
            Some(kind) => items.push(Item::Function(function(input, linkage, kind)?)),
            None => variables(input, linkage, |variable| {
                items.push(Item::Variable(variable))
            })?,
        }
    }
    Ok(())
}

/// One of the directives `names`, if it is next.
pub(super) fn verbatim(input: &mut Input<'_>, names: &[&str]) -> Parsed<Option<Verbatim>> {
    let Some(name) = keyword(input, |word| names.contains(&word).then(|| Name::new(word))) else {
        return Ok(None);
    };
    Ok(Some(Verbatim {
        name,
        text: text_until(input, ';')?,
    }))
}

fn function(
    input: &mut Input<'_>,
    linkage: Option<Linkage>,
    kind: FunctionKind,
) -> Parsed<Function> {
    let line = line(input);
    let returns = parameters(input)?;
    let name = name(input)?;
    let params = parameters(input)?;
    let mut directives = Vec::new();
    while let Some(directive) = directive(input)? {
        directives.push(directive);
    }
    input.state.source = None;
    let body = if eat(input, ';') {
        None
    } else {
        Some(body::scope(input)?)
    };
    Ok(Function {
        linkage,
        kind,
        name,
        returns,
        params,
        directives,
        body,
        line,
    })
}

fn parameters(input: &mut Input<'_>) -> Parsed<Vec<Variable>> {
    if !eat(input, '(') {
        return Ok(Vec::new());
    }
    list(input, ')', |input| {
        let head = variable_head(input, None)?;
        declarator(input, head)
    })
}

fn directive(input: &mut Input<'_>) -> Parsed<Option<Directive>> {
    if let Some(pragma) = verbatim(input, &["pragma"])? {
        return Ok(Some(Directive::Pragma(pragma)));
    }
    let Some(name) = keyword(input, |word| Some(Name::new(word))) else {
        return Ok(None);
    };
    let mut values = Vec::new();
    while peek(input).is_ascii_digit() || (!values.is_empty() && eat(input, ',')) {
        values.push(integer(input)?);
    }
    Ok(Some(Directive::Tuning(name, values)))
}

/// A declaration of one or more variables, with its semicolon.
pub(super) fn variables(
    input: &mut Input<'_>,
    linkage: Option<Linkage>,
    mut declare: impl FnMut(Variable),
) -> Parsed<()> {
    let head = variable_head(input, linkage)?;
    loop {
        declare(declarator(input, head.clone())?);
        if !eat(input, ',') {
            return expect(input, ';');
        }
    }
}

/// Everything before a variable's name.
fn variable_head(input: &mut Input<'_>, linkage: Option<Linkage>) -> Parsed<Variable> {
    let space = keyword(input, Space::from_keyword).ok_or(Problem::Expected("a declaration"))?;
    let mut head = Variable {
        linkage,
        ..Variable::new(space, Type::B8, "")
    };
    let mut ty = None;
    loop {
        if let Some(found) = keyword(input, Type::from_keyword) {
            ty = Some(found);
        } else if let Some(lanes) = keyword(input, vector_lanes) {
            head.lanes = lanes;
        } else if let Some(align) = alignment(input)? {
            head.align = Some(align);
        } else if eat_keyword(input, "ptr") {
            let space = keyword(input, Space::from_keyword);
            head.pointer = Some(Pointer {
                space,
                align: alignment(input)?,
            });
        } else if eat_keyword(input, "attribute") {
            expect(input, '(')?;
            head.attribute = Some(text_until(input, ')')?.into());
        } else {
            head.ty = ty.ok_or(Problem::Expected("a type"))?;
            return Ok(head);
        }
    }
}

fn vector_lanes(word: &str) -> Option<u32> {
    word.strip_prefix('v')?
        .parse()
        .ok()
        .filter(|lanes| [2, 4, 8].contains(lanes))
}

fn alignment(input: &mut Input<'_>) -> Parsed<Option<u32>> {
    if !eat_keyword(input, "align") {
        return Ok(None);
    }
    let start = input.input;
    let align: u32 = plain_integer(input)?;
    if !align.is_power_of_two() {
        input.input = start;
        return Err(Problem::Expected("a power of two"));
    }
    Ok(Some(align))
}

/// A variable's name and what follows it.
fn declarator(input: &mut Input<'_>, mut variable: Variable) -> Parsed<Variable> {
    let start = input.input;
    variable.name = name(input)?;
    if eat(input, '<') {
        variable.count = Some(plain_integer(input)?);
        expect(input, '>')?;
    }
    while eat(input, '[') {
        variable
            .dims
            .push((peek(input) != b']').then(|| integer(input)).transpose()?);
        expect(input, ']')?;
    }
    if eat(input, '=') {
        variable.init = Some(initializer(input)?);
    }
    if variable.size() > MAX_VARIABLE_BYTES {
        input.input = start;
        return Err(Problem::TooLarge);
    }
    Ok(variable)
}

fn initializer(input: &mut Input<'_>) -> Parsed<Initializer> {
    if eat(input, '{') {
        return list(input, '}', initializer).map(Initializer::List);
    }
    if starts_name(peek(input)) {
        return address(input, None);
    }
    match constant(input)? {
        Literal::Int(mask) if eat(input, '(') => {
            let byte = address(input, Some(mask as u64))?;
            expect(input, ')').map(|()| byte)
        }
        literal => Ok(Initializer::Literal(literal)),
    }
}

fn address(input: &mut Input<'_>, mask: Option<u64>) -> Parsed<Initializer> {
    let mut symbol = name(input)?;
    let generic = symbol == "generic" && eat(input, '(');
    if generic {
        symbol = name(input)?;
        expect(input, ')')?;
    }
    Ok(Initializer::Address {
        symbol,
        generic,
        offset: offset(input)?,
        mask,
    })
}
