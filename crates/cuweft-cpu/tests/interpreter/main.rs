//! The interpreter, launched directly. What instructions compute is tested against a GPU's
//! recorded answers in the `cuweft` crate.

mod control;
mod faults;
mod patterns;

use std::sync::Arc;

use cuweft_cpu::memory::{self, Allocation};
use cuweft_cpu::{Fault, Kernel, Launch, Module};

fn load(text: &str) -> Module {
    Module::load(Arc::new(cuweft_ptx::parse(text).unwrap())).unwrap()
}

/// A module whose kernel `k` runs `body` from line 10 on, with `%out` pointing at the buffer, `%t`
/// and `%b` holding the thread and block, and `%mine` pointing at the thread's own word.
fn text(declarations: &str, body: &str) -> String {
    format!(
        ".version 8.4\n.target sm_90\n.address_size 64\n{}
         .entry k(.param .u64 out) {{
         .reg .b32 %t, %b, %r<9>; .reg .b64 %out, %mine, %rd<9>; .reg .pred %p<9>;
         ld.param.u64 %out, [out]; mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
         mov.u32 %r0, %ntid.x; mad.lo.u32 %r0, %b, %r0, %t;
         mad.wide.u32 %mine, %r0, 4, %out;
         {body} }}",
        declarations.replace('\n', " ")
    )
}

fn module(declarations: &str, body: &str) -> Module {
    load(&text(declarations, body))
}

fn kernel(declarations: &str, body: &str) -> Kernel {
    module(declarations, body).kernel("k").unwrap()
}

fn words(buffer: &Allocation) -> Vec<u32> {
    let mut bytes = vec![0; buffer.size()];
    memory::read(buffer.address(), &mut bytes).unwrap();
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u32::from_le_bytes(word))
        .collect()
}

/// Launches over a zeroed buffer with a word for each thread, and returns the words.
fn run(kernel: &Kernel, shape: Launch<'_>) -> Result<Vec<u32>, Fault> {
    let threads = shape.grid[0] * shape.block.iter().product::<u32>();
    let buffer = Allocation::new(4 * threads as usize, "`out`").unwrap();
    kernel.launch(&Launch {
        parameters: &buffer.address().to_le_bytes(),
        ..shape
    })?;
    Ok(words(&buffer))
}

fn shape(blocks: u32, threads: u32) -> Launch<'static> {
    Launch::new([blocks, 1, 1], [threads, 1, 1], &[])
}
