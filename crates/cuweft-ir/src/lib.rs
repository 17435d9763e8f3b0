//! The graph representation behind cuweft.
