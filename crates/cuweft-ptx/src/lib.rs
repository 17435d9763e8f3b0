//! PTX parsing, analysis and rewriting for cuweft.
