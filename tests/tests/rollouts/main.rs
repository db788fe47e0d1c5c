//! Whole rollouts on one kubeadm cluster of a server and three workers.

#![cfg(test)]

mod control;
mod crashes;
mod diagnosis;
mod failover;
mod matrix;
mod methods;
mod recovery;
mod refusals;
mod security;
mod steering;
mod troubles;
mod tuned;
mod unattended;
mod upgrade;

use noderoll_tests::{Fleet, Shared};

static FLEET: Shared<Fleet> = Shared::new(|lab| Fleet::start(lab, 3));
