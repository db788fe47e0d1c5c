//! The coordinator and the operator's command line.

mod admin_file;
mod api;
pub mod cli;
mod cluster;
mod control;
mod credential;
mod drivers;
mod hub;
mod jobs;
mod membership;
mod pki;
mod record;
mod store;
mod vault;
mod wire;
