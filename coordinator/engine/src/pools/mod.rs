//! The runs that keep each pool at its count. Whatever changes a pool becomes a run like any other.

mod advice;
mod change;
mod controller;
mod health;
mod members;

pub(crate) use advice::advice;
pub(crate) use change::{PoolChange, Reach, change, roll_back};
pub(crate) use controller::clean_revoked_host;
pub use controller::{Need, REVOKED_HOSTS, need};
pub use health::{Health, health};
pub(crate) use members::{adopt, machine_named};
