//! What a kernel may do through each of its parameters.

use cuweft_ptx::analysis::Analysis;
use cuweft_ptx::code::{AddressOp, Op, Symbol, Value};
use cuweft_ptx::semantics::Operation;
use cuweft_ptx::{Function, Parameter, Space};

#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub(crate) reads: bool,
    pub(crate) writes: bool,
}

/// The usage of each parameter, or `None` if some address comes from elsewhere.
pub(crate) fn of(kernel: &Function, analysis: &Analysis) -> Option<Vec<Usage>> {
    let parameters = kernel.parameters();
    let words = |parameter: &Parameter| {
        let first = parameter.offset.next_multiple_of(8);
        (first..(parameter.offset + parameter.size).saturating_sub(7))
            .step_by(8)
            .map(|at| at as u32)
    };
    // PTX gives a pointer and a 64-bit size the same type, so the evident pointers are tried first.
    let candidates = [
        evident_pointers(kernel, &parameters),
        parameters.iter().flat_map(words).collect(),
    ];
    let mut summaries = candidates
        .iter()
        .map(|pointers| (pointers, analysis.summary(pointers)));
    let (pointers, summary) = summaries.find(|(_, summary)| !summary.touches_elsewhere)?;
    let usage = |parameter| {
        let own = || words(parameter).filter_map(|word| pointers.iter().position(|&at| at == word));
        Usage {
            reads: own().any(|index| summary.reads.contains(index)),
            writes: own().any(|index| summary.writes.contains(index)),
        }
    };
    Some(parameters.iter().map(usage).collect())
}

/// The offsets of the words that are declared `.ptr`, or converted to global addresses.
fn evident_pointers(kernel: &Function, parameters: &[Parameter]) -> Vec<u32> {
    let declared = kernel
        .params
        .iter()
        .zip(parameters)
        .filter(|(param, _)| param.pointer.is_some());
    let mut pointers: Vec<_> = declared
        .map(|(_, parameter)| parameter.offset as u32)
        .collect();
    let code = cuweft_ptx::decode(kernel);
    let mut held = vec![None; code.registers.len()];
    for step in &code.steps {
        let offset_in = |value: Value| held[value.register()?.0 as usize];
        match &step.op {
            Op::Load { address, dst, .. }
                if let Value::Symbol(symbol, _) = address.base
                    && let Symbol::Param(index) = code.symbols[symbol.0 as usize] =>
            {
                let offset = (parameters[index].offset as i64).saturating_add(address.offset);
                held[dst[0].0 as usize] = u16::try_from(offset).ok().map(u32::from);
            }
            Op::Compute {
                operation: Operation::Move(_),
                dst,
                args,
            } => held[dst.0 as usize] = offset_in(args[0]),
            Op::Address {
                op: AddressOp::FromGeneric(Space::Global),
                args,
                ..
            } => pointers.extend(offset_in(args[0])),
            _ => {}
        }
    }
    pointers.sort_unstable();
    pointers.dedup();
    pointers
}
