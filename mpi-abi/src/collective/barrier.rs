//! Barrier, by dissemination.

use super::{Collective, NO_DATA};

impl Collective {
    pub(crate) fn barrier(&self) {
        for distance in self.doublings() {
            self.exchange(self.ahead(distance), &NO_DATA, self.behind(distance), &NO_DATA);
        }
    }
}
