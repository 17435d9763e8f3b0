//! Says what was merged with what, and why the rest was left apart.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cuweft_ir::{EdgeKind, Graph, NodeId, Op};
use serde::{Deserialize, Serialize};

use super::Plan;
use super::history::views;
use crate::schedule::{Lane, Schedule, Scope, Stage, Task, Treatment};
use crate::survey::{Role, Survey};

/// Why a unit did not join the lane of one that it depends on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Apart {
    Because(Cow<'static, str>),
    /// Different blocks of the two may use the same bytes.
    Crosses {
        /// The unit's reference that leads to them.
        reference: usize,
        is_exact: bool,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Separation {
    pub node: NodeId,
    pub from: NodeId,
    pub why: Apart,
}

/// Text, followed by the names of nodes.
#[derive(Clone, Serialize, Deserialize)]
struct Line {
    depth: usize,
    text: String,
    nodes: Vec<NodeId>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct Report {
    /// What each generated kernel holds, by one of its written nodes.
    kernels: Vec<(NodeId, Vec<Line>)>,
    separations: Vec<Separation>,
    as_written: Vec<(NodeId, Cow<'static, str>)>,
    dead: Vec<NodeId>,
    /// Loops, each with the passes in its body.
    unrolled: Vec<(NodeId, u32)>,
    temporaries: usize,
}

impl Report {
    pub(super) fn new(
        survey: &Survey<'_>,
        schedule: &Schedule,
        separations: Vec<Separation>,
    ) -> Self {
        let mut report = Self {
            separations,
            temporaries: survey
                .stores
                .values()
                .filter(|store| store.home.is_some())
                .count(),
            ..Self::default()
        };
        report.describe_kernels(schedule);
        for (id, _) in survey.written.nodes() {
            match &survey.roles[id.index()] {
                Role::Wall(why) => report.as_written.push((id, why.text())),
                Role::Unit(unit) => report
                    .as_written
                    .extend(unit.stays.map(|why| (id, why.into()))),
                Role::Dead(_) => report.dead.push(id),
                Role::Nothing => {}
            }
        }
        report
    }

    fn describe_kernels(&mut self, schedule: &Schedule) {
        for item in schedule.one_pass() {
            match &item.task {
                Task::Kept(_) | Task::Join => {}
                Task::Conditional(node, bodies) => {
                    let unrolled = bodies.iter().filter_map(|body| body.unrolled);
                    self.unrolled
                        .extend(unrolled.map(|body| (*node, body.passes)));
                    bodies.iter().for_each(|body| self.describe_kernels(body))
                }
                task @ (Task::Stage(_) | Task::Resident(..)) => {
                    let mut lines = Vec::new();
                    describe(task, 1, &mut lines);
                    let first = lines.iter().find_map(|line| line.nodes.first().copied());
                    self.kernels.extend(first.map(|first| (first, lines)));
                }
            }
        }
    }
}

impl Apart {
    /// `op` is the unit's.
    fn text(&self, op: &Op) -> String {
        let (reference, is_exact) = match self {
            Self::Because(reason) => return reason.to_string(),
            Self::Crosses {
                reference,
                is_exact,
            } => (reference, is_exact),
        };
        let view = views(op).into_iter().find(|view| view.0 == *reference);
        let name = view.map_or("a condition".to_owned(), |view| view.1.buffer.to_string());
        match is_exact {
            true => format!("different blocks of the two may use the same bytes of {name}"),
            false => {
                format!("one of them finds its place in {name} from data, or from a parameter")
            }
        }
    }
}

fn describe(task: &Task, depth: usize, lines: &mut Vec<Line>) {
    let mut line = |text: &str, nodes: &[NodeId]| {
        lines.push(Line {
            depth,
            text: text.to_owned(),
            nodes: nodes.to_vec(),
        })
    };
    match task {
        Task::Kept(_) | Task::Join => {}
        Task::Stage(stage) => describe_stage(stage, depth, lines),
        Task::Conditional(node, bodies) => {
            line("absorbed: ", &[*node]);
            bodies
                .iter()
                .flat_map(|body| &body.items)
                .for_each(|item| describe(&item.task, depth + 1, lines));
        }
        Task::Resident(scope, tasks, _) => {
            let barriers = match scope {
                Scope::Block => "its one block",
                Scope::Cluster => "its one cluster",
                Scope::Grid(_) => "its cooperative grid",
            };
            line(
                &format!("stages, with a barrier across {barriers} between them:"),
                &[],
            );
            tasks
                .iter()
                .for_each(|task| describe(task, depth + 1, lines));
        }
    }
}

fn describe_stage(stage: &Stage, depth: usize, lines: &mut Vec<Line>) {
    let mut line = |text: &str, lane: &Lane| {
        let treatments = lane.members.iter().flat_map(|member| &member.treatments);
        let kept = treatments
            .filter(|treatment| **treatment != Treatment::Memory)
            .count();
        let saved = if kept > 0 {
            format!(" ({kept} accesses kept on the chip)")
        } else {
            String::new()
        };
        let nodes = lane.members.iter().map(|member| member.node).collect();
        lines.push(Line {
            depth,
            text: format!("{text}{saved}: "),
            nodes,
        });
    };
    stage
        .prologue
        .iter()
        .for_each(|lane| line("repeated in every block", lane));
    for (index, lane) in stage.lanes.iter().enumerate() {
        let text = match (index, lane.members.len()) {
            (0, _) if stage.is_everywhere => "repeated in every block",
            (0, 1) => "runs",
            (0, _) => "fused",
            (_, 1) => "  packed beside it",
            (_, _) => "  packed beside it, fused",
        };
        line(text, lane);
    }
}

/// `n3 "step" axpy`
fn short_name(graph: &Graph, id: NodeId) -> String {
    let label = graph[id]
        .label
        .as_ref()
        .map_or(String::new(), |label| format!(" {label:?}"));
    match &graph[id].op {
        Op::Kernel(launch) => format!("{id}{label} {}", launch.kernel.name),
        op => format!("{id}{label} {}", op.kind()),
    }
}

impl Plan {
    /// What was merged with what, and why the rest was left apart.
    pub fn explain(&self, written: &Graph) -> String {
        let mut text = String::new();
        if let Some(file) = &self.file {
            text += &format!("The plan was read from {}.\n", file.display());
        }
        match &self.report {
            Ok(report) => self
                .write_report(report, written, &mut text)
                .expect("a string takes any text"),
            Err(why_not) => text += &format!("The graph runs as written: {why_not}.\n"),
        }
        text
    }

    fn write_report(&self, report: &Report, written: &Graph, text: &mut String) -> fmt::Result {
        let name = |id: &NodeId| short_name(written, *id);
        for (member, lines) in &report.kernels {
            self.write_heading(*member, text)?;
            for Line {
                depth,
                text: start,
                nodes,
            } in lines
            {
                writeln!(
                    text,
                    "{:1$}{start}{2}",
                    "",
                    2 * depth,
                    nodes.iter().map(name).collect::<Vec<_>>().join(", ")
                )?;
            }
        }
        let is_generated = |id: &NodeId| {
            self.destinations[id.index()]
                .first()
                .is_some_and(|to| to.places.is_some())
        };
        let as_written = report.as_written.iter().filter(|(id, _)| !is_generated(id));
        let sections: [(&str, Vec<String>); 5] = [
            (
                "Given parameters through one table",
                (written.nodes().map(|(id, _)| id))
                    .filter(|&id| self.tabled.of(id).next().is_some())
                    .map(|id| name(&id))
                    .collect(),
            ),
            (
                "Unrolled",
                report
                    .unrolled
                    .iter()
                    .map(|(id, passes)| {
                        format!(
                            "{}: up to {passes} passes for each test by the driver",
                            name(id)
                        )
                    })
                    .collect(),
            ),
            (
                "Not fused",
                report
                    .separations
                    .iter()
                    .map(|Separation { node, from, why }| {
                        let why = why.text(&written[*node].op);
                        format!("{} with {}: {why}", name(node), name(from))
                    })
                    .collect(),
            ),
            (
                "Left as written",
                as_written
                    .map(|(id, why)| format!("{}: {why}", name(id)))
                    .collect(),
            ),
            (
                "Dropped",
                report
                    .dead
                    .iter()
                    .map(|id| format!("{}: nothing reads what it writes", name(id)))
                    .collect(),
            ),
        ];
        for (heading, entries) in sections.iter().filter(|section| !section.1.is_empty()) {
            writeln!(text, "\n{heading}:")?;
            entries
                .iter()
                .try_for_each(|entry| writeln!(text, "  {entry}"))?;
        }
        let placed = self.arenas.iter().flat_map(|arena| &arena.offsets).count();
        let bytes: u64 = self.arenas.iter().map(|arena| arena.bytes).sum();
        match report.temporaries {
            0 => Ok(()),
            count => writeln!(
                text,
                "\n{count} temporaries written; {placed} buffers placed in {bytes} bytes."
            ),
        }
    }

    fn write_heading(&self, member: NodeId, text: &mut String) -> fmt::Result {
        let Some(&planned) = self.destinations(member).first() else {
            return Ok(());
        };
        let Op::Kernel(launch) = &self.graph[planned].op else {
            return Ok(());
        };
        let overlaps = self
            .graph
            .inputs(planned)
            .iter()
            .any(|edge| edge.kind != EdgeKind::Full);
        let (blocks, threads) = (launch.shape.blocks(), launch.shape.threads_per_block());
        let early = if overlaps {
            ", started while the kernel before it finishes"
        } else {
            ""
        };
        writeln!(
            text,
            "\nPlanned node {planned}: a generated kernel of {blocks} × {threads} threads{early}"
        )
    }
}
