#![doc = include_str!("../README.md")]

// The modules are in layers, lowest first, with an empty line between layers. A module imports only
// from the layers that come before its own. The test in `layers.rs` checks that.

// C's types and the standard's constants, and locking.
mod abi;
mod threads;

// The ranks that are known to have died, and the predefined reduction operations.
mod deaths;
mod kernels;

mod error;

// Attributes, the slots that handles point to, and C's pointers.
mod attribute;
mod object;
mod pointer;

// Objects that need no communication, and a send or receive under way.
mod datatype;
mod group;
mod transfer;

// Transfers that nobody waits for, and `pml`'s worker.
mod background;
mod worker;

// Packing into a program's buffer, `coll`'s groups, and then the communicators that have one each.
mod any_group;
mod pack;

mod comm;

// Send modes, reductions, the state between `MPI_Init` and `MPI_Finalize`, and the fast path.
mod mode;
mod op;
mod runtime;
mod token;

// What runs on that state: collectives, requests and `MPI_T`.
mod collective;
mod request;
mod tool;

mod lifecycle;

// One Rust function for each function of the standard.
mod api;

// The symbols that C links to.
mod exports;

#[cfg(test)]
mod layers;
