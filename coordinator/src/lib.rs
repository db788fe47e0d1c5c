//! The coordinator and the operator's command line.

mod admin_file;
mod api;
mod child;
pub mod cli;
mod cluster;
mod control;
mod credential;
mod drivers;
mod herald;
mod hub;
mod jobs;
mod membership;
mod metrics;
mod pki;
mod record;
pub mod report;
mod store;
mod users;
mod vault;
mod wire;
