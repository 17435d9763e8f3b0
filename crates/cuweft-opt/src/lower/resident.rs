//! The steps of a resident kernel, with repeated patterns rolled into loops.

use cuweft_ir::{Conditional, ConditionalKind, NodeId, Op, Target, Test};
use cuweft_ptx::compose::{Branch, BranchKind, Step};

use super::lanes::Lowering;
use super::record::Record;
use crate::passes::absorb::MAX_PERIOD;
use crate::schedule::{Schedule, Task};
use crate::survey::Survey;
use crate::survey::unit::StoreId;

type Piece = (Vec<Step>, Record);

pub(crate) fn conditional<'a>(
    node: NodeId,
    survey: &Survey<'a>,
) -> (&'a Conditional, &'a cuweft_ir::Condition) {
    match &survey.written[node].op {
        Op::Conditional(
            conditional @ Conditional {
                test: Test::Condition(condition),
                ..
            },
        ) => (conditional, condition),
        _ => unreachable!("{node} was absorbed as a conditional"),
    }
}

impl Lowering<'_> {
    pub(super) fn resident(&self, tasks: &[Task], blocks: u32) -> Piece {
        roll(self.pieces(tasks.iter(), blocks, None))
    }

    /// `just_tested` is a condition that some threads may still be about to read.
    fn pieces<'a>(
        &self,
        tasks: impl Iterator<Item = &'a Task>,
        blocks: u32,
        mut just_tested: Option<StoreId>,
    ) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let mut is_after_stage = false;
        for task in tasks {
            let may_disturb = |condition| match task {
                Task::Stage(stage) => (stage
                    .members()
                    .flat_map(|member| &self.survey.unit(member.node).touches))
                .any(|touch| touch.store == condition),
                _ => true,
            };
            let barrier = (is_after_stage || just_tested.take().is_some_and(may_disturb))
                .then_some(Step::Barrier);
            let (step, record) = match task {
                Task::Stage(stage) => {
                    let (stage, record) = self.stage(stage, stage.teams_in(blocks), Some(blocks));
                    (Step::Stage(stage), record)
                }
                Task::Conditional(node, bodies) => {
                    just_tested = Some(conditional(*node, self.survey).1.id());
                    self.branch(*node, bodies, blocks)
                }
                Task::Kept(_) | Task::Join | Task::Resident(..) => {
                    unreachable!("only stages and conditionals are absorbed")
                }
            };
            is_after_stage = just_tested.is_none();
            pieces.push((barrier.into_iter().chain([step]).collect(), record));
        }
        pieces
    }

    fn branch(&self, node: NodeId, bodies: &[Schedule], blocks: u32) -> (Step, Record) {
        let (conditional, condition) = conditional(node, self.survey);
        let mut record = Record::default();
        let value = record.put_reference(Target::View(self.flags[&condition.id()].whole()));
        let body = |body: &Schedule| {
            let tasks = body.items.iter().map(|item| &item.task);
            let (steps, own) = roll(self.pieces(tasks, blocks, Some(condition.id())));
            vec![Step::Repeat(record.put_all([own]), steps), Step::Barrier]
        };
        let bodies = bodies.iter().map(body).collect();
        let kind = match conditional.kind {
            ConditionalKind::If => BranchKind::If,
            ConditionalKind::While => BranchKind::While,
            ConditionalKind::Switch => BranchKind::Switch,
        };
        (
            Step::Branch(Branch {
                value,
                kind,
                bodies,
            }),
            record,
        )
    }
}

fn roll(pieces: Vec<Piece>) -> Piece {
    let are_alike = |a: &Piece, b: &Piece| a.0 == b.0 && a.1.form() == b.1.form();
    let (mut steps, mut record) = (Vec::new(), Record::default());
    let mut rest = pieces.into_iter();
    while rest.len() > 0 {
        let ahead = rest.as_slice();
        let times = |period: usize| {
            1 + ahead
                .iter()
                .zip(&ahead[period..])
                .take_while(|(a, b)| are_alike(a, b))
                .count()
                / period
        };
        let periods = (1..=MAX_PERIOD.min(ahead.len()))
            .rev()
            .map(|period| (period, times(period)));
        let (period, times) = periods
            .max_by_key(|(period, times)| period * (times - 1))
            .unwrap_or((1, 1));
        let mut passes = (0..times).map(|_| joined(rest.by_ref().take(period)));
        let (pass, first) = passes.next().unwrap_or_default();
        let records = record.put_all(std::iter::once(first).chain(passes.map(|pass| pass.1)));
        steps.push(Step::Repeat(records, pass));
    }
    (steps, record)
}

fn joined(pieces: impl Iterator<Item = Piece>) -> Piece {
    let mut record = Record::default();
    (
        pieces
            .map(|(steps, own)| Step::Repeat(record.put_all([own]), steps))
            .collect(),
        record,
    )
}
