//! Reading and editing systemd's unit files.

pub mod syntax;
pub mod unit;
