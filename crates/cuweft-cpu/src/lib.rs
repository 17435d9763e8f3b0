//! The CPU back end of cuweft.
