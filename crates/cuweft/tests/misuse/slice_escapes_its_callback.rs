use std::sync::mpsc::Sender;

use cuweft::{Graph, Ops, View};

fn build(graph: &Graph, view: &View<u8>, out: Sender<&'static [u8]>) {
    let _ = graph.host_with(view.reads(), move |bytes| out.send(bytes).unwrap());
}

fn main() {}
