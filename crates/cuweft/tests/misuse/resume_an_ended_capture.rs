use cuweft::{Capture, Ops};

fn record(capture: Capture) {
    let _ = capture.end();
    let _ = capture.empty();
}

fn main() {}
