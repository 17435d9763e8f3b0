//! The SIMD video instructions, such as `vabsdiff4`, without selectors on their operands.

use super::modifiers::Modifiers;
use super::operands::Values;
use super::{Decoded, Decoder};
use crate::code::Value;
use crate::semantics::{IntOp, Mode, Operation};
use crate::syntax::Operand;
use crate::types::Type;

/// The operation, and the number of fields in a word. [`IntOp::Sad`] is the absolute difference.
pub(super) fn simd_op(opcode: &str) -> Option<(IntOp, usize)> {
    let (name, count) = opcode
        .strip_suffix('2')
        .zip(Some(2))
        .or(opcode.strip_suffix('4').zip(Some(4)))?;
    let op = match name {
        "vadd" => IntOp::Add,
        "vsub" => IntOp::Sub,
        "vabsdiff" => IntOp::Sad,
        "vmin" => IntOp::Min,
        "vmax" => IntOp::Max,
        _ => return None,
    };
    Some((op, count))
}

impl Decoder<'_> {
    pub(super) fn simd(
        &mut self,
        (op, count): (IntOp, usize),
        m: &mut Modifiers<'_>,
        operands: &[Operand],
    ) -> Decoded {
        let field_type = |word: Type| match (word.is_signed(), count) {
            (true, 2) => Type::S16,
            (false, 2) => Type::U16,
            (true, _) => Type::S8,
            (false, _) => Type::U8,
        };
        let [result, a, b] = [m.ty()?, m.ty()?, m.ty()?].map(field_type);
        let mode = Mode {
            saturate: m.take("sat"),
            ..Mode::default()
        };
        let args = self.sources(operands, &[Type::B32; 3])?;
        let mut fields: Values = (0..count)
            .map(|i| {
                let [a, b] = [(args[0], a), (args[1], b)].map(|(word, from)| {
                    let field = self.field(word, from, i);
                    self.compute(
                        Operation::Convert {
                            to: Type::S32,
                            from,
                            mode: Mode::default(),
                        },
                        &[field],
                    )
                });
                self.int(
                    op,
                    Type::S32,
                    &[a, b, Value::Constant(0)][..2 + usize::from(op == IntOp::Sad)],
                )
            })
            .collect();
        let word = if m.take("add") {
            fields.iter().fold(args[2], |sum, &field| {
                self.int(IntOp::Add, Type::S32, &[sum, field])
            })
        } else {
            for field in &mut fields {
                *field = self.compute(
                    Operation::Convert {
                        to: result,
                        from: Type::S32,
                        mode,
                    },
                    &[*field],
                );
            }
            self.pack(result, &fields)
        };
        self.deliver(&operands[0], Type::B32, word)
    }
}
