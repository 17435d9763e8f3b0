//! Copies: small copies and fills become kernels, so that they can join their neighbours.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use cuweft_ir::{MemoryKind, Op, Reference, Shape, Target, View};

use crate::survey::kernels::{Call, Known, low_bits};
use crate::{Options, Pass};

/// Past these sizes the driver's own copies are as fast.
const MAX_DEVICE_BYTES: u64 = 1 << 20;
const MAX_PINNED_BYTES: u64 = 64 << 10;

const THREADS: u32 = 256;

const WIDTHS: [u64; 3] = [4, 2, 1];

/// The copy or the fill for one of [`WIDTHS`].
fn kernel(width: usize, is_fill: bool) -> &'static Known {
    static KERNELS: [[OnceLock<Known>; 2]; 3] = [const { [const { OnceLock::new() }; 2] }; 3];
    KERNELS[width][usize::from(is_fill)].get_or_init(|| {
        let bytes = WIDTHS[width];
        let text = include_str!("copies.ptx.in").replace("BYTES", &bytes.to_string());
        let text = text.replace("TYPE", &format!("u{}", bytes * 8));
        let module = Arc::new(cuweft_ptx::parse(&text).expect("the text is valid"));
        let name = if is_fill { "fill" } else { "copy" };
        Known::analyse(&module, name).expect("the kernels are plain")
    })
}

/// The call that does a copy's or a fill's work, or why there is none.
pub(crate) fn as_kernel(op: &Op, options: &Options) -> Result<Call<'static>, &'static str> {
    let (views, bytes, element) = match op {
        _ if !options.runs(Pass::Copies) => {
            return Err("copies and fills are not turned into kernels");
        }
        Op::Copy(copy) if copy.strided.is_none() => {
            (vec![&copy.to, &copy.from], copy.bytes(), None)
        }
        Op::Fill(fill) if fill.rows.is_none() && fill.element.len() <= 4 => {
            (vec![&fill.to], fill.to.bytes, Some(&fill.element))
        }
        _ => return Err("it is strided"),
    };
    for view in &views {
        let limit = match view.buffer.kind {
            MemoryKind::Device if Some(view.buffer.device) == op.device() => MAX_DEVICE_BYTES,
            MemoryKind::Pinned => MAX_PINNED_BYTES,
            MemoryKind::Device | MemoryKind::Managed | MemoryKind::Array => {
                return Err("it uses managed memory, an array or another device's memory");
            }
        };
        if bytes > limit {
            return Err("it is large enough for the driver to do it as fast");
        }
    }
    let fits = |width| {
        bytes.is_multiple_of(width)
            && views
                .iter()
                .all(|view| u64::from(low_bits(view)).is_multiple_of(width))
    };
    let choice = WIDTHS.into_iter().position(fits).unwrap_or(2);
    let count = (bytes / WIDTHS[choice]) as u32;
    let mut arguments = vec![0; 8 * views.len()];
    arguments.extend(
        element
            .into_iter()
            .flat_map(|element| element.iter().cycle().take(4)),
    );
    arguments.extend(count.to_le_bytes());
    let reference = |(view, at): (&View, u32)| Reference {
        at: 8 * at,
        target: Target::View(view.clone()),
    };
    Ok(Call {
        known: kernel(choice, element.is_some()),
        shape: Shape {
            grid: [count.div_ceil(THREADS), 1, 1],
            block: [count.min(THREADS), 1, 1],
            shared_bytes: 0,
        },
        arguments: Cow::Owned(arguments),
        references: views.into_iter().zip(0..).map(reference).collect(),
    })
}
