//! Shows the checker an access, and turns what it finds into a fault.

use super::geometry::BlockId;
use super::grid::Grid;
use super::window::Window;
use super::{Stepped, stumble};
use crate::check::{Checker, Finding, Visit};
use crate::lanes::{LANES, Row};
use crate::{Cause, Use};

/// The checker, and what it needs to know of the running instruction.
pub(super) struct Watch<'a> {
    pub(super) checker: &'a mut Checker,
    pub(super) grid: &'a Grid<'a>,
    pub(super) block: BlockId,
    pub(super) pc: usize,
}

impl Watch<'_> {
    /// A plain access by the running instruction.
    pub(super) fn visit<'r>(
        &self,
        kind: Use,
        bytes: usize,
        positions: &'r Row,
        warp: usize,
        lanes: u32,
    ) -> Visit<'r> {
        Visit {
            block: self.block,
            pc: self.pc,
            warp,
            lanes,
            positions,
            bytes,
            kind,
            is_strong: false,
            unchanged: 0,
        }
    }

    pub(super) fn check(&mut self, window: &Window<'_>, visit: &Visit<'_>) -> Stepped {
        self.checker
            .visit(window.target, visit)
            .map_err(|(lane, finding)| {
                let place = window.place_of_position(visit.positions[lane]);
                let cause = match finding {
                    Finding::Undefined => Cause::Uninitialized(place),
                    Finding::Race(other, actor) => {
                        let site = self.grid.geometry.site(self.grid.program, actor);
                        Cause::Race {
                            place,
                            this: visit.kind,
                            other,
                            site,
                        }
                    }
                };
                stumble(visit.warp * LANES + lane, cause)
            })
    }
}
