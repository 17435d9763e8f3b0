use cuweft::{Ops, Stream, View};

fn run(stream: &Stream, floats: &View<f32>, integers: &View<u32>) {
    let _ = stream.copy(floats, integers);
}

fn main() {}
