//! Stands in for the lock's policy. It always grants the bias and never waits, which makes for the
//! most races.

pub(crate) struct Policy;

impl Policy {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn grants_bias(&mut self, _again: bool) -> bool {
        true
    }

    pub(crate) fn wait_for_turn(&mut self, _: impl Fn() -> bool, _: impl Fn() -> bool) {}

    pub(crate) fn wait_while(&self, is_inside: impl Fn() -> bool) {
        while is_inside() {
            loom::thread::yield_now();
        }
    }

    pub(crate) fn heavy_fence(&mut self) {
        loom::sync::atomic::fence(super::FENCE);
    }
}
