//! `tagwire run`, with real processes.

mod causes;
mod endings;
mod finalizing;
mod habits;
mod joining;
mod stacks;
mod starting;
mod streams;
mod support;
mod terminal;
