//! Power and repair, through the real fence agents and simulators of the controllers that they talk to.

#![cfg(test)]

mod controllers;
mod hosts;
mod loopback;
