//! Barrier, by dissemination.

use super::{NO_DATA, Team};

impl Team {
    pub(crate) fn barrier(&self) {
        for distance in self.doublings() {
            self.exchange(self.ahead(distance), &NO_DATA, self.behind(distance), &NO_DATA);
        }
    }
}
