#![doc = include_str!("../README.md")]

// The boundary with C.
mod abi;
mod error;
mod object;

// The functions of the standard.
mod api;
mod tool;

// What they are made of.
mod attribute;
mod collective;
mod comm;
mod datatype;
mod deaths;
mod group;
mod link;
mod mode;
mod op;
mod orphans;
mod request;
mod runtime;
mod transfer;
