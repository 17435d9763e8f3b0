//! The kernels and wrappers that stand in for what a back end cannot do as written.

use std::fmt::Write;
use std::sync::Arc;

use cuweft_ir::{self as ir, NodeId, Op, Reference, Target};

use crate::Device;
use crate::error::Result;
use crate::work::{Failure, report_panics};

/// The oldest PTX and target that every supported driver takes.
const HEADER: &str = ".version 6.3\n.target sm_50\n.address_size 64\n";

const FILL_THREADS: u32 = 256;

/// The op that a back end runs for a written one, if that is another.
#[inline]
pub(crate) fn op(
    node: &ir::Node,
    id: Option<NodeId>,
    failure: &Arc<Failure>,
) -> Result<Option<Op>> {
    Ok(match &node.op {
        Op::Host(host) => {
            let mut host = host.clone();
            report_panics(&mut host, node.name(id), failure);
            Some(Op::Host(host))
        }
        Op::Fill(fill) if !is_native(fill) => Some(Op::Kernel(fill_kernel(fill)?)),
        _ => None,
    })
}

fn is_native(fill: &ir::Fill) -> bool {
    let width = fill.element.len() as u64;
    matches!(width, 1 | 2 | 4) && fill.to.start().is_multiple_of(width)
}

pub(crate) fn launch(
    kernel: ir::Kernel,
    blocks: u32,
    threads: u32,
    arguments: Vec<u8>,
    targets: Vec<Target>,
) -> ir::Launch {
    let references = targets
        .into_iter()
        .zip((0..).step_by(8))
        .map(|(target, at)| Reference { at, target });
    ir::Launch {
        kernel,
        shape: ir::Shape {
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            shared_bytes: 0,
        },
        attributes: ir::Attributes::default(),
        arguments: arguments.into(),
        references: references.collect(),
    }
}

/// One thread stores one element, in the widest words that its size and place allow.
pub(crate) fn fill_kernel(fill: &ir::Fill) -> Result<ir::Launch> {
    let size = fill.element.len() as u64;
    let word = 1u64 << (size | fill.to.start() | 8).trailing_zeros();
    let (bits, register_bits) = (8 * word, (8 * word).max(16));
    let mut stores = String::new();
    for at in (0..size).step_by(word as usize) {
        let _ = writeln!(
            stores,
            "ld.param.u{bits} %word, [element+{at}];\nst.global.u{bits} [%to+{at}], %word;"
        );
    }
    let ptx = format!(
        "{HEADER}.visible .entry cuweft_fill(.param .u64 to, .param .u64 count, .param .align 8 .b8 element[{size}]) {{
.reg .pred %past; .reg .b32 %block, %thread; .reg .b64 %to, %count, %index, %within; .reg .b{register_bits} %word;
mov.u32 %block, %ctaid.x;
mov.u32 %thread, %tid.x;
cvt.u64.u32 %within, %thread;
mad.wide.u32 %index, %block, {FILL_THREADS}, %within;
ld.param.u64 %count, [count];
setp.ge.u64 %past, %index, %count;
@%past bra done;
ld.param.u64 %to, [to];
cvta.to.global.u64 %to, %to;
mad.lo.u64 %to, %index, {size}, %to;
{stores}done:
ret;
}}\n"
    );
    let kernel = Device::of(fill.to.buffer.device).generated_kernel("cuweft_fill", &ptx)?;
    let count = fill.geometry().width;
    let arguments = [&[0; 8], &count.to_le_bytes()[..], &fill.element].concat();
    let blocks = u32::try_from(count.div_ceil(FILL_THREADS.into())).unwrap_or(u32::MAX);
    Ok(launch(
        kernel,
        blocks,
        FILL_THREADS,
        arguments,
        vec![Target::View(fill.to.clone())],
    ))
}

/// A kernel that computes `%value` with `compute` from its second argument and sets a condition to it.
fn setter(
    device: ir::DeviceId,
    name: &str,
    argument_bits: u32,
    compute: &str,
) -> Result<ir::Kernel> {
    let ptx = format!(
        "{HEADER}.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry {name}(.param .u64 condition, .param .u{argument_bits} source) {{
.reg .b64 %condition, %source, %wide; .reg .b32 %value;
ld.param.u64 %condition, [condition];
{compute}
{{
.param .b64 handle; .param .b32 value;
st.param.b64 [handle], %condition;
st.param.b32 [value], %value;
call.uni cudaGraphSetConditional, (handle, value);
}}
ret;
}}\n"
    );
    Device::of(device).generated_kernel(name, &ptx)
}

/// Sets a condition to a constant.
pub(crate) fn set_condition(
    device: ir::DeviceId,
    condition: &ir::Condition,
    value: u32,
) -> Result<Op> {
    let kernel = setter(
        device,
        "cuweft_reset_condition",
        32,
        "ld.param.u32 %value, [source];",
    )?;
    let arguments = [&[0; 8], &value.to_le_bytes()[..]].concat();
    Ok(Op::Kernel(launch(
        kernel,
        1,
        1,
        arguments,
        vec![Target::Condition(condition.clone())],
    )))
}

/// Sets a condition to an unsigned integer in memory, saturated to 32 bits.
pub(crate) fn load_condition(
    device: ir::DeviceId,
    condition: &ir::Condition,
    value: &ir::View,
) -> Result<Op> {
    let load = match value.bytes {
        8 => "ld.global.u64 %wide, [%source];\nmin.u64 %wide, %wide, 4294967295;\ncvt.u32.u64 %value, %wide;".to_owned(),
        bytes => format!("ld.global.u{} %value, [%source];", 8 * bytes),
    };
    let compute =
        format!("ld.param.u64 %source, [source];\ncvta.to.global.u64 %source, %source;\n{load}");
    let kernel = setter(device, "cuweft_test_value", 64, &compute)?;
    let targets = vec![
        Target::Condition(condition.clone()),
        Target::View(value.clone()),
    ];
    Ok(Op::Kernel(launch(kernel, 1, 1, vec![0; 16], targets)))
}
