//! Looking at an executable: its plan and its nodes' states.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use cuweft_ir::dot::{Detail, Dot};
use cuweft_ir::{BodyId, NodeName};
use cuweft_opt::{Analysis, Level, Options, PlanFor};

use super::expand::expand;
use super::program::Program;
use super::{Exec, ExecOptions};
use crate::device::ForPlanning;
use crate::error::Result;
use crate::{Device, Graph, Node};

/// The state of one node in an executable. It keeps nothing alive.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeSnapshot {
    /// The node.
    pub node: NodeName,
    /// Whether it is switched on.
    pub enabled: bool,
    /// The other written nodes that share a planned node with it.
    pub merged_with: Vec<NodeName>,
}

/// The states of some nodes of an executable. It keeps nothing alive.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExecSnapshot {
    /// The executable's id.
    pub exec: u64,
    /// Its options.
    pub options: ExecOptions,
    /// The nodes, in the order asked for.
    pub nodes: Vec<NodeSnapshot>,
}

impl ExecSnapshot {
    /// How many of the nodes are switched on.
    pub fn enabled(&self) -> usize {
        self.nodes.iter().filter(|node| node.enabled).count()
    }

    /// How many of the nodes are switched off.
    pub fn disabled(&self) -> usize {
        self.nodes.len() - self.enabled()
    }
}

impl fmt::Display for ExecSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (exec, total) = (self.exec, self.nodes.len());
        writeln!(
            f,
            "executable {exec}: {total} nodes, {} enabled, {} disabled",
            self.enabled(),
            self.disabled()
        )?;
        self.nodes
            .iter()
            .enumerate()
            .try_for_each(|(index, NodeSnapshot { node, enabled, .. })| {
                writeln!(
                    f,
                    "{index}: {node}, {}",
                    if *enabled { "enabled" } else { "disabled" }
                )
            })
    }
}

impl Graph {
    /// Verifies it and gives figures about it, and about what the optimizer would make of it on
    /// `device`. Children count as their contents, and the nodes that cuweft adds count too.
    pub fn analyze(&self, device: &Device, options: &Options) -> Result<Analysis> {
        let program = Program::of(self)?;
        let expanded = expand(
            &program.graph,
            &program.outputs,
            device.id().kind,
            &Arc::default(),
        )?;
        let options = &Options {
            plan_for: device.plans_for(options.plan_for),
            ..options.clone()
        };
        Ok(cuweft_opt::analyze(
            &expanded,
            options,
            &ForPlanning::on(device),
        ))
    }
}

impl Exec {
    /// The number of nodes in the graph as written, in all its bodies.
    pub fn nodes_written(&self) -> usize {
        self.loaded.program.graph.len()
    }

    /// The number of nodes that the device is given, in all bodies and with any probes.
    pub fn nodes_planned(&self) -> usize {
        self.loaded.instance.summary.nodes_lowered
    }

    /// The memory that it holds for graph buffers between launches. In an
    /// [`ExecCache`](crate::ExecCache), it shares that with the others.
    pub fn arena_bytes(&self) -> u64 {
        self.needs().total()
    }

    /// What the optimizer merged with what, and why it left the rest apart.
    pub fn explain(&self) -> String {
        let (instance, program) = (&self.loaded.instance, &self.loaded.program);
        let (written, planned) = (self.nodes_written(), instance.plan.graph().len());
        let mut text = format!("{written} nodes written, {planned} planned.\n");
        text += &instance.plan.explain(&instance.expanded);
        let optimizer = &self.options.optimizer;
        if optimizer.plan_for == PlanFor::Cpu && optimizer.level > Level::Basic {
            text += "\nThis plan is for the CPU, which only fuses. CUWEFT_CHECK=gpu-plan gives a GPU's.\n";
        }
        let mut outputs: Vec<_> = program.outputs.iter().collect();
        outputs.sort_by_key(|buffer| buffer.id());
        if !outputs.is_empty() {
            text += "\nOutputs, which each launch allocates; free those that you do not take:\n";
            text.extend(outputs.iter().map(|buffer| format!("  {buffer}\n")));
        }
        text
    }

    /// The plan as Graphviz DOT.
    pub fn plan_to_dot(&self, detail: Detail) -> String {
        let graph = self.loaded.instance.plan.graph();
        Dot {
            graph,
            body: BodyId::ROOT,
            name: &self.loaded.program.name,
            detail,
        }
        .to_string()
    }

    /// The PTX modules that the optimizer generated for it.
    pub fn generated_ptx(&self) -> Vec<String> {
        let kernels = |graph: &cuweft_ir::Graph| -> Vec<_> {
            let launches = graph.nodes().filter_map(|(_, node)| match &node.op {
                cuweft_ir::Op::Kernel(launch) => Some(launch.kernel.clone()),
                _ => None,
            });
            launches.collect()
        };
        let (written, plan) = (&self.loaded.program.graph, &self.loaded.instance.plan);
        let modules = kernels(written).into_iter().map(|one| one.module.clone());
        let mut seen: rustc_hash::FxHashSet<_> = modules.collect();
        let text = |kernel: cuweft_ir::Kernel| {
            let printed = || kernel.module.ptx.as_ref().map(Arc::to_string);
            plan.ptx_of(&kernel).map(str::to_owned).or_else(printed)
        };
        (kernels(plan.graph()).into_iter())
            .filter(|kernel| seen.insert(kernel.module.clone()))
            .filter_map(text)
            .collect()
    }

    /// The states of these nodes.
    pub fn snapshot(
        &self,
        nodes: impl IntoIterator<Item = impl Borrow<Node>>,
    ) -> Result<ExecSnapshot> {
        let (program, plan) = (&self.loaded.program, &self.loaded.instance.plan);
        let snapshot = |node: &Node| {
            let id = program.find(node)?;
            let mut others: Vec<_> = plan
                .destinations(id)
                .into_iter()
                .flat_map(|planned| plan.origins(planned))
                .collect();
            others.retain(|&other| other != id && program.graph.get(other).is_some());
            others.sort_unstable();
            others.dedup();
            let merged_with = others
                .into_iter()
                .map(|other| program.graph.name_of(other))
                .collect();
            Ok(NodeSnapshot {
                node: program.graph.name_of(id),
                enabled: program.graph[id].enabled,
                merged_with,
            })
        };
        let nodes = nodes
            .into_iter()
            .map(|node| snapshot(node.borrow()))
            .collect::<Result<_>>()?;
        Ok(ExecSnapshot {
            exec: self.id,
            options: self.options.clone(),
            nodes,
        })
    }
}
