use cuweft::{Kernel, KernelCall, Ops, Shape, Stream};

fn run(stream: &Stream, kernel: &Kernel, call: KernelCall) {
    let _ = stream.launch(kernel, Shape::new(1, 1), ());
    let _ = call.with_shape(Shape::new(2, 1));
}

fn main() {}
