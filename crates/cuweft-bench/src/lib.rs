//! Benchmarks of cuweft beside direct driver calls.
