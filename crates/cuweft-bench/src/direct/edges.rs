//! The dependencies that a careful user would draw between steps.

use crate::program::{Access, Step};

/// How a hand-built graph orders its nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edges {
    /// Each step after the one before, as a stream capture gives.
    Serial,
    /// Only between steps that conflict on an array, and none that other edges imply.
    Exact,
}

impl Edges {
    /// For each step, the earlier ones that it directly follows.
    pub(super) fn of(self, steps: &[Step]) -> Vec<Vec<usize>> {
        match self {
            Self::Serial => (0..steps.len())
                .map(|step| step.checked_sub(1).into_iter().collect())
                .collect(),
            Self::Exact => exact(steps),
        }
    }
}

fn exact(steps: &[Step]) -> Vec<Vec<usize>> {
    let accesses: Vec<_> = steps.iter().map(Step::accesses).collect();
    let conflict = |a: usize, b: usize| {
        accesses[a].iter().any(|&(array, access)| {
            accesses[b].contains(&(array, Access::Write))
                || access == Access::Write && accesses[b].contains(&(array, Access::Read))
        })
    };
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    let mut parents_of = |step: usize| {
        let (mut parents, mut reached) = (Vec::new(), vec![false; step]);
        for earlier in (0..step).rev() {
            if !reached[earlier] && conflict(earlier, step) {
                parents.push(earlier);
                reached[earlier] = true;
                let inherited = reached.iter_mut().zip(&ancestors[earlier]);
                inherited.for_each(|(reached, &ancestor)| *reached |= ancestor);
            }
        }
        ancestors.push(reached);
        parents
    };
    (0..steps.len()).map(&mut parents_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::program::Program;

    //  0 ─┬─► 1 ─┬─► 3 (overwrites what 1 and 2 read)
    //     └─► 2 ─┘
    #[test]
    fn readers_run_side_by_side_and_implied_edges_are_left_out() {
        let mut program = Program::default();
        let [a, b, c] = [(); 3].map(|()| program.temporary::<f32>(1));
        program.zero(a);
        program.copy(b, a);
        program.copy(c, a);
        program.zero(a);
        let exact: [&[usize]; 4] = [&[], &[0], &[0], &[2, 1]];
        let serial: [&[usize]; 4] = [&[], &[0], &[1], &[2]];
        assert_eq!(Edges::Exact.of(&program.steps), exact);
        assert_eq!(Edges::Serial.of(&program.steps), serial);
    }
}
