//! The CUDA driver back end of cuweft.
