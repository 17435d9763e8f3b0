use cuweft::{Graph, Ops};

fn build(graph: &Graph) {
    let mut calls = 0;
    let _ = graph.host(|| calls += 1);
}

fn main() {}
