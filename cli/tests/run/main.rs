//! `tagwire run`, with real processes.

mod endings;
mod joining;
mod starting;
mod streams;
mod support;
mod terminal;
