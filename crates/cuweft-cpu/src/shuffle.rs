//! Which lane each lane of a shuffle reads.

use cuweft_ptx::code::Shuffle;

use crate::lanes::{LANES, Row};

pub(crate) struct Sources {
    lanes: Row,
    /// Whether each lane reads the one that it asked for, rather than itself.
    pub(crate) valid: Row,
}

impl Sources {
    /// From each lane's `b`, a lane or a distance, and `c`, which holds its bounds.
    #[inline(always)]
    pub(crate) fn of(kind: Shuffle, b: &Row, c: &Row) -> Self {
        let is = |wanted| i64::from(kind == wanted);
        let (direction, is_up) = (is(Shuffle::Down) - is(Shuffle::Up), kind == Shuffle::Up);
        let (flips, picks) = (-is(Shuffle::Butterfly), -is(Shuffle::Index));
        let (numbers, mut lanes, mut valid) = (Row::ramp(1), Row::default(), Row::default());
        // One formula serves all four kinds, so that the loop vectorizes.
        for i in 0..LANES {
            let (lane, b) = (numbers[i] as i64, (b[i] & 31) as i64);
            let segment = (c[i] >> 8 & 31) as i64;
            let bound = lane & segment | (c[i] & 31) as i64 & !segment;
            let source = (lane + direction * b) ^ b & flips ^ (lane ^ b) & !segment & picks;
            let is_within = (source == bound) | ((source > bound) == is_up);
            valid[i] = is_within.into();
            lanes[i] = if is_within { source } else { lane } as u64;
        }
        Self { lanes, valid }
    }

    /// Out of line it gets plain loads, which beat the gather instructions that inlining would bring.
    #[inline(never)]
    pub(crate) fn pick(&self, values: &Row, picked: &mut Row) {
        for lane in 0..LANES {
            picked[lane] = values[self.lanes[lane] as usize % LANES];
        }
    }
}
