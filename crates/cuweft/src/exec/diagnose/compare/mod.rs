//! Running one step in two ways from the same memory, and finding where they part.
//!
//! A plan keeps most values out of memory, so they cannot be watched as it runs. Instead, ever
//! shorter beginnings of the graph are planned and compared, down to the first that differs.

mod memory;
mod prefix;
mod report;

use cuweft_ir::{self as ir, Access, NodeId, Op};
use rustc_hash::FxHashMap;

use super::Mode;
use crate::error::{Error, Result};
use crate::stream::waits_for_outside;
use crate::{Exec, ExecOptions, Graph, Level, PlanStore, Stream, View};
use memory::{Memory, Mismatch, for_each_access};
use prefix::{Step, Steps, Temporaries};
pub use report::{Cause, Divergence};

impl Exec {
    /// Runs the graph as written, node by node, and then launches the executable from the same
    /// memory. Returns the first node, buffer and element whose bits differ, if any do.
    ///
    /// The buffers are put back as they were. `also` lists the memory that nodes reach without being
    /// given it: through raw pointers, or as a module's variables. Host nodes are called in each run,
    /// and finding a node takes a number of runs that grows as the logarithm of the graph's size.
    ///
    /// # Errors
    /// A node may reach such memory and `also` is empty, or a node cannot run twice: it frees an
    /// output, uses a semaphore or waits on a word.
    #[track_caller]
    pub fn compare(&mut self, stream: &Stream, also: &[View<u8>]) -> Result<Option<Divergence>> {
        // A promise may be what is wrong, so only code that has been read counts as only reading.
        let may_change = |op: &Op, access| {
            access == Access::Write
                || matches!(op, Op::Kernel(launch) if launch.attributes.footprint.is_some())
        };
        let memory = self.memory_to_compare(stream, also, may_change)?;
        let launched = memory.after(|| self.launch(stream)?.wait())?;

        let program = &self.loaded.program;
        let steps = Steps::of(program);
        let mut search = Search {
            steps: &steps,
            memory: &memory,
            stream,
            options: ExecOptions {
                mode: Mode::Off,
                // The plans of its many prefixes would crowd out those worth keeping.
                plan_store: PlanStore::Off,
                ..self.options.clone()
            },
            cause: Cause::Plan,
        };
        let all = steps.cut(steps.len(), Temporaries::Hidden)?;
        let written = memory.after(|| search.run_as_written(&all.graph, 0))?;
        let found = memory.mismatches(&written, &launched);
        // What the launch leaves in its outputs is compared through a plan that writes to buffers.
        let outputs_agree =
            || Ok::<_, Error>(search.at(steps.len(), Temporaries::Hidden)?.is_empty());
        if found.is_empty() && (program.outputs.is_empty() || outputs_agree()?) {
            return Ok(None);
        }
        for cause in [Cause::Unrepeatable, Cause::Unwritten, Cause::Plan] {
            search.cause = cause;
            if let Some(divergence) = search.first_divergence()? {
                return Ok(Some(divergence));
            }
        }
        Ok(blame(&steps, steps.len(), found, Cause::Plan))
    }

    /// Runs the code that was captured, eagerly, and then launches the executable from the same
    /// memory. Returns the first node, buffer and element whose bits differ, if any do.
    ///
    /// Call it with inputs other than those at the capture. It then finds work that escaped the
    /// capture, and values that the capture froze. It waits for the whole device. In all else it is
    /// like [`compare`](Self::compare); what `step` changes beyond the graph's buffers and `also`
    /// stays changed.
    #[track_caller]
    pub fn compare_with_eager<R>(
        &mut self,
        stream: &Stream,
        also: &[View<u8>],
        step: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<Option<Divergence>> {
        let memory = self.memory_to_compare(stream, also, |_, _| true)?;
        let eager = memory.after(|| step(stream).and_then(|_| self.wait_for_any_stream()))?;
        let launched = memory.after(|| self.launch(stream)?.wait())?;
        let steps = Steps::of(&self.loaded.program);
        let found = memory.mismatches(&eager, &launched);
        Ok(blame(&steps, steps.len(), found, Cause::Capture))
    }

    /// Waits for the streams of other libraries too, since escaped work is often on one.
    fn wait_for_any_stream(&self) -> Result<()> {
        if self.device.is_gpu() {
            self.device.gpu("a comparison")?.synchronize_context()?;
        }
        self.device.synchronize()
    }

    #[track_caller]
    fn memory_to_compare(
        &mut self,
        stream: &Stream,
        also: &[View<u8>],
        may_change: impl Fn(&Op, Access) -> bool,
    ) -> Result<Memory> {
        stream.timeline("given an executable to compare")?;
        self.bind_lagging()?;
        let graph = &self.loaded.program.graph;
        let mut buffers: Vec<_> = also.iter().map(|view| &view.any.ir.buffer).collect();
        for (id, node) in graph.nodes().filter(|(_, node)| node.enabled) {
            let reaches_further = for_each_access(&node.op, |view, access| {
                buffers.extend(may_change(&node.op, access).then_some(&view.buffer));
            });
            let why = if !can_run_twice(&node.op) {
                "cannot be run twice from the same state"
            } else if reaches_further && also.is_empty() {
                "may reach memory that it is not given; list that memory, so that it can be put back"
            } else {
                continue;
            };
            return Err(Error::Argument(format!("{} {why}", graph.name_of(id))));
        }
        Memory::of(buffers)
    }
}

fn can_run_twice(op: &Op) -> bool {
    match op {
        Op::Free(buffer) => buffer.is_graph_buffer(),
        Op::SignalSemaphores(_) => false,
        _ => !waits_for_outside(op),
    }
}

/// The search for the shortest beginning of a graph that differs.
struct Search<'a> {
    steps: &'a Steps<'a>,
    memory: &'a Memory,
    stream: &'a Stream,
    options: ExecOptions,
    /// What the written graph is compared with: its plan, or itself.
    cause: Cause,
}

impl Search<'_> {
    fn run(&self, contents: ir::Graph, level: Level) -> Result<()> {
        let graph = Graph::named(self.steps.graph_name())?;
        graph.edit_contents(|empty| *empty = contents);
        let mut options = self.options.clone();
        options.optimizer.level = level;
        let mut exec = graph.instantiate_with(self.stream.device(), &options)?;
        exec.launch(self.stream)?.wait()
    }

    fn run_as_written(&self, graph: &ir::Graph, unwritten: u8) -> Result<()> {
        self.run(self.steps.node_by_node(graph, unwritten)?, Level::None)
    }

    /// What differs after the first `count` steps.
    fn at(&self, count: usize, temporaries: Temporaries) -> Result<Vec<Mismatch>> {
        let prefix = self.steps.cut(count, temporaries)?;
        let memory = self.memory.and(Memory::of(&prefix.stand_ins)?);
        let written = memory.after(|| self.run_as_written(&prefix.graph, 0))?;
        let other = memory.after(|| match self.cause {
            Cause::Unrepeatable => self.run_as_written(&prefix.graph, 0),
            Cause::Unwritten => self.run_as_written(&prefix.graph, u8::MAX),
            _ => self.run(prefix.graph.clone(), self.options.optimizer.level),
        })?;
        Ok(memory.mismatches(&written, &other))
    }

    /// A count up to `most` at which something differs, while nothing does one step earlier.
    fn bisect(
        &self,
        most: usize,
        temporaries: Temporaries,
    ) -> Result<Option<(usize, Vec<Mismatch>)>> {
        let (mut same, mut different) = (0, most);
        let mut found = self.at(most, temporaries)?;
        if found.is_empty() {
            return Ok(None);
        }
        while different - same > 1 {
            let middle = same.midpoint(different);
            match self.at(middle, temporaries)? {
                none if none.is_empty() => same = middle,
                some => (different, found) = (middle, some),
            }
        }
        Ok(Some((different, found)))
    }

    /// Looking at temporaries changes the plan, and may hide the difference. So the search first
    /// finds where it shows without them, and then looks at them before that place.
    fn first_divergence(&self) -> Result<Option<Divergence>> {
        let Some(shown) = self.bisect(self.steps.len(), Temporaries::Hidden)? else {
            return Ok(None);
        };
        let earlier = match self.cause {
            // A temporary that is shown starts as zeros in both runs.
            Cause::Unwritten => None,
            _ => self.bisect(shown.0.saturating_sub(1), Temporaries::Shown)?,
        };
        let (count, found) = earlier.unwrap_or(shown);
        let Some(Step::Node(id)) = self.steps.last_of(count) else {
            return Ok(blame(self.steps, count, found, self.cause));
        };
        let node = self.steps.graph().name_of(id);
        Ok((found.first()).map(|first| Divergence::new(Some(node), first, self.cause)))
    }
}

/// Picks the mismatch whose element is settled first: by its last writer among the first `count`
/// steps, or by its first reader if nothing there writes it.
fn blame(
    steps: &Steps<'_>,
    count: usize,
    found: Vec<Mismatch>,
    cause: Cause,
) -> Option<Divergence> {
    let places: FxHashMap<_, _> = (found.iter().zip(0..))
        .map(|(mismatch, place)| (&mismatch.buffer, place))
        .collect();
    let mut users: Vec<Option<(usize, NodeId, Access)>> = vec![None; found.len()];
    for (position, id) in steps.nodes_before(count).enumerate() {
        for_each_access(&steps.graph()[id].op, |view, access| {
            if let Some(&place) = places.get(&view.buffer)
                && (view.offset..view.end()).contains(&Mismatch::offset(&found[place]))
                && (access == Access::Write || users[place].is_none())
            {
                users[place] = Some((position, id, access));
            }
        });
    }
    let rank = |user: Option<(usize, NodeId, Access)>| {
        user.map_or((usize::MAX, Access::Read), |user| (user.0, user.2))
    };
    let (mismatch, user) = found
        .iter()
        .zip(users)
        .min_by_key(|(_, user)| rank(*user))?;
    let cause = match (cause, rank(user).1) {
        (Cause::Capture, Access::Read) => Cause::Escaped,
        _ => cause,
    };
    let node = user.map(|(_, id, _)| steps.graph().name_of(id));
    Some(Divergence::new(node, mismatch, cause))
}
