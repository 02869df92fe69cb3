//! Drives the built provider through the installed libfabric.

mod attributes;
mod client;
mod faults;
mod gpu;
mod processes;
mod reordering;
mod rules;
mod sandbox;
mod transfers;
