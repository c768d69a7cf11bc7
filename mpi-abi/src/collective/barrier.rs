//! Barrier, by dissemination.

use super::Team;
use crate::datatype::Data;
use crate::error::Result;

impl Team {
    pub(crate) fn barrier(&self) -> Result<()> {
        self.doublings().try_for_each(|distance| {
            self.exchange(self.ahead(distance), &Data::EMPTY, self.behind(distance), &Data::EMPTY)
        })
    }
}
