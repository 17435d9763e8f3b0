//! Makes and loads the kernel for a stage or a resident task.

use cuweft_ir::{Attributes, Kernel, Launch, Shape, Target};
use cuweft_ptx::compose::{Gathering, Recipe, Step};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Builder;
use super::lanes::Lowering;
use super::prefetch::prefetches;
use super::record::Record;
use crate::Devices;
use crate::cost::Machine;
use crate::passes::coarsen;
use crate::schedule::{Scope, Stage, Task};

const MAX_NAME_LENGTH: usize = 200;

/// A kernel before it is compiled.
struct Draft {
    steps: Vec<Step>,
    record: Record,
    threads: u32,
    /// `Err` holds the most blocks of use, for a kernel that has as many as fit on the device.
    blocks: Result<u32, u32>,
    scope: Scope,
}

/// A launch that lacks only its kernel.
pub(super) struct Pending {
    /// Its place among the [`Recipes`].
    pub recipe: usize,
    pub record: Record,
    threads: u32,
    blocks: Result<u32, u32>,
    scope: Scope,
}

impl Pending {
    pub(super) fn launch(
        self,
        kernel: &Kernel,
        devices: &dyn Devices,
        machine: &Machine,
    ) -> Result<Launch, String> {
        let Self {
            record,
            threads,
            blocks,
            scope,
            ..
        } = self;
        let resident = devices.blocks_per_multiprocessor(kernel, threads, 0);
        if resident < scope.resident() {
            return Err(format!(
                "only {resident} blocks of {threads} threads fit on a multiprocessor"
            ));
        }
        let grid = [
            blocks.unwrap_or_else(|most| most.min(resident * machine.multiprocessors)),
            1,
            1,
        ];
        Ok(Launch {
            kernel: kernel.clone(),
            shape: Shape {
                grid,
                block: [threads, 1, 1],
                shared_bytes: 0,
            },
            attributes: Attributes {
                cluster: (scope == Scope::Cluster).then_some(grid),
                cooperative: matches!(scope, Scope::Grid(_)),
                ..Attributes::default()
            },
            arguments: record.bytes.into(),
            references: record.references.into(),
        })
    }
}

/// The distinct kernels of a plan, each with its place in the order of first use and its name.
#[derive(Default)]
pub(super) struct Recipes(FxHashMap<Recipe, (usize, String)>);

impl Recipes {
    /// Compiles them on as many threads as there are cores.
    pub(super) fn compile(&self, devices: &dyn Devices) -> Vec<Result<Kernel, String>> {
        let waiting = Mutex::new(self.0.iter());
        let kernels = Mutex::new(vec![Err(String::new()); self.0.len()]);
        let work = || {
            for (recipe, (place, name)) in std::iter::from_fn(|| waiting.lock().next()) {
                let kernel = devices.compile(devices.main(), name, &recipe.ptx(name));
                kernels.lock()[*place] = kernel;
            }
        };
        std::thread::scope(|scope| {
            let cores = || std::thread::available_parallelism().map_or(1, usize::from);
            let helpers = if self.0.len() > 1 {
                self.0.len().min(cores()) - 1
            } else {
                0
            };
            // A helper that cannot be started leaves its share to the others.
            (0..helpers).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        kernels.into_inner()
    }
}

impl Builder<'_> {
    pub(super) fn generate(&mut self, task: &Task, is_early: bool) -> Pending {
        let Draft {
            steps,
            mut record,
            threads,
            blocks,
            scope,
        } = match task {
            Task::Stage(stage) => self.draft_stage(stage, is_early),
            Task::Resident(scope, tasks) => self.draft_resident(task, *scope, tasks),
            Task::Kept(_) | Task::Join | Task::Conditional(..) => {
                unreachable!("the task has no code")
            }
        };
        let gathering = match scope {
            Scope::Block => Gathering::Block,
            Scope::Cluster => Gathering::Cluster,
            Scope::Grid(_) => {
                let counter = self.placement.scratch("a barrier");
                self.initialize(&counter, 0, record.members[0].0);
                Gathering::Grid(record.put_reference(Target::View(counter.whole())))
            }
        };
        // PTX has no empty arrays.
        record.bytes.resize(record.bytes.len().max(1), 0);
        let early = is_early.then(|| {
            if self.prefetches {
                prefetches(&record, self.survey)
            } else {
                Vec::new()
            }
        });
        let recipe = Recipe {
            threads,
            resident: scope.resident(),
            argument_bytes: record.bytes.len() as u32,
            gathering,
            early,
            steps,
        };
        let names = record
            .members
            .iter()
            .map(|member| self.survey.unit(member.0).code().call.known.name.as_str());
        let next = self.recipes.0.len();
        let recipe = self
            .recipes
            .0
            .entry(recipe)
            .or_insert_with(|| (next, name(names)))
            .0;
        Pending {
            recipe,
            record,
            threads,
            blocks,
            scope,
        }
    }

    fn draft_stage(&self, stage: &Stage, is_early: bool) -> Draft {
        let touches = stage
            .members()
            .flat_map(|member| &self.survey.unit(member.node).touches);
        let written = (!is_early).then(|| {
            touches
                .filter(|touch| touch.writes())
                .map(|touch| touch.store)
                .collect()
        });
        let lowering = Lowering {
            survey: self.survey,
            flags: &self.flags,
            written,
        };
        let geometry = coarsen::geometry(stage, self.survey);
        let (lowered, record) = lowering.stage(stage, geometry.teams, geometry.blocks);
        Draft {
            steps: vec![Step::Stage(lowered)],
            record,
            threads: stage.threads(&self.survey.machine),
            blocks: geometry.blocks.ok_or(stage.blocks() / geometry.teams),
            scope: Scope::Block,
        }
    }

    fn draft_resident(&self, whole: &Task, scope: Scope, tasks: &[Task]) -> Draft {
        let (mut blocks, mut threads) = (1, 32);
        whole.for_each_stage(|stage| blocks = blocks.max(stage.blocks()));
        blocks = blocks.min(scope.blocks(&self.survey.machine));
        whole.for_each_stage(|stage| {
            threads = threads
                .max(stage.prologue.as_ref().map_or(0, |lane| lane.team))
                .max(stage.team * stage.teams_in(blocks))
        });
        let lowering = Lowering {
            survey: self.survey,
            flags: &self.flags,
            written: None,
        };
        let (steps, record) = lowering.resident(tasks, blocks);
        Draft {
            steps,
            record,
            threads,
            blocks: Ok(blocks),
            scope: if blocks == 1 { Scope::Block } else { scope },
        }
    }
}

/// The members' names, each once, as an identifier that profilers show.
fn name<'a>(members: impl Iterator<Item = &'a str>) -> String {
    let mut seen = rustc_hash::FxHashSet::default();
    let parts = std::iter::once("cuweft").chain(members.filter(|name| seen.insert(*name)));
    let joined = parts.collect::<Vec<_>>().join("__");
    joined
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
        .take(MAX_NAME_LENGTH)
        .collect()
}
