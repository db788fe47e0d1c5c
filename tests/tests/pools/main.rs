//! Pools of real lab hosts: made by an `exec` driver, or lent by the inventory.

#![cfg(test)]

mod auto_replace;
mod drivers;
mod life;
mod owners;
mod yard;

use noderoll_tests::Shared;

static YARD: Shared<yard::Yard> = Shared::new(yard::Yard::start);
