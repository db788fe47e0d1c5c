//! The coordinator and the operator's command line.
//!
//! The modules are listed in layers. Each imports only from its own layer and those before it.

// Files, processes, identities and messages.
mod admin_file;
mod credential;
mod json_file;
mod paths;
mod pki;
mod process;
mod proxy;
mod sealing;
mod stamp;
mod trust;
mod users;
mod wake;
mod web;
mod wire;

// The outside world: the database, clusters, agents and vendors' tools.
mod agents;
mod distribution;
mod drivers;
mod fence;
mod kubernetes;
mod notify;
mod store;

// Putting the agent on hosts, through their cluster.
mod install;

// What the leader knows, and the work that it does by itself.
mod jobs;
mod reconciler;
mod state;
mod status;

// What people and hosts ask of it.
mod api;
pub mod cli;
mod metrics;
pub mod report;
mod service;
