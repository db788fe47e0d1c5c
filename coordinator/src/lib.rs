//! The coordinator and the operator's command line.

pub mod membership;
