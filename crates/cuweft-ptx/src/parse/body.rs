//! Statements, instructions and operands.

use winnow::token::take_till;

use super::declaration::{variables, verbatim};
use super::number::{constant, integer, offset};
use super::token::{
    Input, Parsed, Problem, dotted, eat, eat_keyword, expect, keyword, line, list, name, nested,
    peek, starts_name, token,
};
use crate::syntax::{Guard, Instruction, Linkage, Name, Operand, SourceLocation, Statement};

/// Statements between braces.
pub(super) fn scope(input: &mut Input<'_>) -> Parsed<Vec<Statement>> {
    expect(input, '{')?;
    let mut body = Vec::new();
    while !eat(input, '}') {
        match peek(input) {
            b'{' => body.push(Statement::Scope(nested(input, scope)?)),
            b'.' => directive(input, &mut body)?,
            // Inline assembly leaves stray semicolons.
            b';' => expect(input, ';')?,
            _ => body.push(label_or_instruction(input)?),
        }
    }
    Ok(body)
}

fn directive(input: &mut Input<'_>, body: &mut Vec<Statement>) -> Parsed<()> {
    if eat_keyword(input, "loc") {
        body.push(loc(input)?);
    } else if eat_keyword(input, "branchtargets") {
        body.push(Statement::BranchTargets(list(input, ';', name)?));
    } else if let Some(other) = verbatim(input, &["pragma", "callprototype", "calltargets"])? {
        body.push(Statement::Directive(other));
    } else {
        let linkage = keyword(input, Linkage::from_keyword);
        variables(input, linkage, |variable| {
            body.push(Statement::Variable(variable))
        })?;
    }
    Ok(())
}

fn loc(input: &mut Input<'_>) -> Parsed<Statement> {
    let start = input.input;
    let text = token(input, take_till(0.., ['\n', '/', ';', '}'])).unwrap_or_default();
    let mut numbers = text.split_ascii_whitespace().map(str::parse);
    let (Some(Ok(file)), Some(Ok(line))) = (numbers.next(), numbers.next()) else {
        input.input = start;
        return Err(Problem::Expected("a file number and a line number"));
    };
    input.state.source = Some(SourceLocation { file, line });
    Ok(Statement::Loc(text.trim_end().to_owned()))
}

fn label_or_instruction(input: &mut Input<'_>) -> Parsed<Statement> {
    let line = line(input);
    let mut guard = None;
    if eat(input, '@') {
        let negated = eat(input, '!');
        guard = Some(Guard {
            register: name(input)?,
            negated,
        });
    }
    let word = dotted(input, "an instruction or `}`")?;
    if guard.is_none() && eat(input, ':') {
        return Ok(Statement::Label(Name::new(word)));
    }
    let mut instruction = Instruction::new(word, Vec::new());
    while let Some(modifier) = keyword(input, |word| Some(Name::new(word))) {
        instruction.modifiers.push(modifier);
    }
    let is_call = instruction.opcode == "call";
    let operands = list(input, ';', if is_call { call_operand } else { operand })?;
    let source = input.state.source;
    Ok(Statement::Instruction(Instruction {
        guard,
        operands,
        line,
        source,
        ..instruction
    }))
}

fn call_operand(input: &mut Input<'_>) -> Parsed<Operand> {
    if eat(input, '(') {
        list(input, ')', operand).map(Operand::List)
    } else {
        operand(input)
    }
}

fn operand(input: &mut Input<'_>) -> Parsed<Operand> {
    let first = match peek(input) {
        byte if starts_name(byte) => named(input)?,
        b'0'..=b'9' | b'(' | b'~' | b'+' | b'.' => Operand::Literal(constant(input)?),
        b'-' if input
            .as_bytes()
            .get(1)
            .is_some_and(|&byte| starts_name(byte)) =>
        {
            expect(input, '-')?;
            Operand::Minus(name(input)?)
        }
        b'-' => Operand::Literal(constant(input)?),
        _ if eat(input, '[') => bracketed(input)?,
        _ if eat(input, '{') => Operand::Vector(list(input, '}', operand)?),
        _ if eat(input, '!') => Operand::Not(name(input)?),
        _ => return Err(Problem::Expected("an operand")),
    };
    Ok(if eat(input, '|') {
        Operand::Pair(Box::new(first), name(input)?)
    } else {
        first
    })
}

fn named(input: &mut Input<'_>) -> Parsed<Operand> {
    let name = name(input)?;
    if matches!(peek(input), b'+' | b'-') {
        Ok(Operand::Offset(name, offset(input)?))
    } else if eat(input, '[') {
        let index = integer(input)?;
        expect(input, ']').map(|()| Operand::Element(name, index))
    } else {
        Ok(Operand::Name(name))
    }
}

fn bracketed(input: &mut Input<'_>) -> Parsed<Operand> {
    let address = if starts_name(peek(input)) {
        let base = name(input)?;
        if eat(input, ',') {
            let mut items = list(input, ']', operand)?;
            items.insert(0, Operand::Name(base));
            return Ok(Operand::Coordinates(items));
        }
        Operand::Address(Some(base), offset(input)?)
    } else {
        Operand::Address(None, integer(input)?)
    };
    expect(input, ']').map(|()| address)
}
