//! Keeps floating-point results the same in new surroundings.
//!
//! The assembler may contract a `mul` and an `add` that name no rounding into one `fma`, and
//! whether it does depends on the code around them. Where a kernel gives it no such pair, naming
//! the rounding changes nothing and stops it from finding one across two kernels. Where it has a
//! pair, what the choice rests on must stay as it is.

use super::class;
use super::flat::Flat;
use super::values::{Kind, ValueId, Values};
use crate::footprint::Use;
use crate::syntax::{Instruction, Name, Statement};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// A multiplication, or something that the assembler ends with one.
    Product,
    Sum,
    /// Moves bits, or changes only a sign.
    Carrier,
    Other,
}

fn is_unrounded(instruction: &Instruction) -> bool {
    class::types_of(instruction).any(crate::Type::is_float)
        && !["rn", "rz", "rm", "rp"]
            .iter()
            .any(|mode| instruction.has(mode))
}

fn role(instruction: &Instruction) -> Role {
    match instruction.opcode.as_str() {
        "mul" | "div" | "sqrt" if is_unrounded(instruction) => Role::Product,
        "add" | "sub" if is_unrounded(instruction) => Role::Sum,
        "mov" | "neg" | "abs" | "prmt" => Role::Carrier,
        _ => Role::Other,
    }
}

/// Names the rounding wherever that is safe, and marks the sites that must stay in memory. Returns
/// whether some pair's fate may depend on the kernel's branches and stores.
pub(super) fn settle(flat: &mut Flat, values: &mut Values) -> bool {
    let mut roles: Vec<_> = (values.nodes.iter())
        .map(|node| match node.kind {
            Kind::Merge(_) | Kind::Select => Role::Carrier,
            _ => Role::Other,
        })
        .collect();
    for &(line, id) in &values.arithmetic {
        if let Statement::Instruction(instruction) = &flat.lines[line] {
            roles[id] = role(instruction);
        }
    }
    let uses = use_counts(values);
    let block_of = |id| values.blocks.partition_point(|block| block.nodes.end <= id);
    let mut in_pair = vec![false; values.nodes.len()];
    let mut fragile = false;
    for sum in (0..roles.len()).filter(|&id| roles[id] == Role::Sum) {
        let feeding = feeding(values, &roles, sum);
        if feeding.iter().any(|&id| roles[id] == Role::Product) {
            in_pair[sum] = true;
            for &id in &feeding {
                in_pair[id] = true;
                let is_merge = matches!(values.nodes[id].kind, Kind::Merge(_));
                let is_exposed = uses[id] > 1 || block_of(id) != block_of(sum);
                fragile |=
                    is_merge || matches!(roles[id], Role::Product | Role::Carrier) && is_exposed;
            }
        }
    }
    for &(line, id) in &values.arithmetic {
        if let Statement::Instruction(instruction) = &mut flat.lines[line]
            && matches!(roles[id], Role::Product | Role::Sum)
            && matches!(&*instruction.opcode, "mul" | "add" | "sub")
            && !in_pair[id]
        {
            instruction.modifiers.insert(0, Name::new_static("rn"));
        }
    }
    let literal = literals(values);
    for site in &mut values.sites {
        // The assembler would fold a forwarded literal by its own arithmetic, not the device's.
        let is_kept = |&id: &ValueId| match site.usage {
            Use::Read => in_pair[id],
            Use::Write | Use::Update => fragile || literal[id],
        };
        site.forwardable &= !site.data.iter().any(is_kept);
    }
    fragile
}

/// The values that reach `sum` unchanged but for their sign, and the carriers on the way.
fn feeding(values: &Values, roles: &[Role], sum: ValueId) -> Vec<ValueId> {
    let mut found = rustc_hash::FxHashSet::default();
    let mut pending = values.nodes[sum].inputs.to_vec();
    while let Some(id) = pending.pop() {
        if found.insert(id) && roles[id] == Role::Carrier {
            let node = &values.nodes[id];
            pending.extend(
                node.inputs
                    .iter()
                    .skip(usize::from(node.kind == Kind::Select)),
            );
        }
    }
    found.into_iter().collect()
}

fn use_counts(values: &Values) -> Vec<u32> {
    let live = values.slice(values.escaping.iter().copied());
    let mut uses = vec![0; values.nodes.len()];
    let users = values.nodes.iter().zip(live).filter(|(_, live)| *live);
    for &id in users
        .flat_map(|(node, _)| &node.inputs)
        .chain(&values.escaping)
    {
        uses[id] += 1;
    }
    uses
}

/// Which values follow from literals alone.
fn literals(values: &Values) -> Vec<bool> {
    let mut literal = vec![false; values.nodes.len()];
    for (id, node) in values.nodes.iter().enumerate() {
        let is_input = matches!(
            node.kind,
            Kind::Argument(..) | Kind::Coordinate(..) | Kind::Loaded(..)
        );
        literal[id] = !is_input && node.inputs.iter().all(|&input| literal[input]);
    }
    literal
}
