//! The graph optimizer of cuweft.
