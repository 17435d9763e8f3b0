//! CUDA Graphs for Rust.
