//! Executables: instantiated graphs that can be launched and updated.

mod arena;
pub mod diagnose;
mod draft;
mod early_edges;
mod edit;
mod expand;
mod inspect;
mod instance;
mod native;
mod outcome;
mod outputs;
mod plan_store;
mod program;
mod shortcut;
mod update;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cuweft_opt::{Level, Options, Pass};
use parking_lot::Mutex;

use crate::error::{Error, Result, same_device, setting};
use crate::ordering::{self, After, Claim, Claims, Footing};
use crate::stream::{Hold, Mark, Work};
use crate::work::Failure;
use crate::{Checking, Device, Event, Graph, Launch, Ops, Statistics, Stream};

pub(crate) use arena::{Needs, SharedArena};
pub(crate) use draft::Draft;
pub use edit::Edit;
pub use inspect::{ExecSnapshot, NodeSnapshot};
use instance::Instance;
pub use native::{DeviceGraph, Export};
pub use outcome::{Refusal, Updated};
use outputs::Output;
pub use plan_store::PlanStore;
use program::Program;

/// How a graph is instantiated. Every flag is off by default, and the optimizer is on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExecOptions {
    /// What the optimizer may do. The environment variable `CUWEFT_OPT` caps its level, so
    /// `CUWEFT_OPT=none` switches it off without a rebuild.
    pub optimizer: Options,
    /// Where plans are kept for later processes.
    pub plan_store: PlanStore,
    /// A launch ends the [outputs](Exec::take_output) of the one before it, rather than being refused.
    pub auto_free: bool,
    /// Kernels may launch the executable. The graph may hold only kernels, copies and fills, and
    /// `auto_free` must be off.
    pub device_launch: bool,
    /// Kernels run at their own [priority](crate::Shape::priority) rather than their stream's.
    pub node_priorities: bool,
    /// Whether launches time their nodes, or note which one is running.
    pub mode: diagnose::Mode,
    /// A loop that reaches this many passes in one launch is ended, and the wait returns
    /// [`Error::Stopped`].
    pub max_passes: Option<u64>,
    /// A flag with which the host ends its loops.
    pub cancel: Option<diagnose::Cancel>,
    /// A stream to [upload](Exec::upload) the executable on at once. The executable does not keep it.
    pub upload: Option<Stream>,
}

impl ExecOptions {
    /// The defaults at another optimization level.
    pub fn at(level: Level) -> Self {
        Self {
            optimizer: Options {
                level,
                ..Options::default()
            },
            ..Self::default()
        }
    }

    /// The options that an executable keeps and is planned with.
    fn in_effect(&self, device: &Device) -> Result<Self> {
        if self.auto_free && self.device_launch {
            return Err(Error::Argument(
                "`auto_free` and `device_launch` exclude each other".into(),
            ));
        }
        let mut options = Self {
            mode: self.mode.in_effect()?,
            upload: None,
            ..self.clone()
        };
        let cap = setting("CUWEFT_OPT", |text| {
            text.parse::<Level>().map_err(|error| error.to_string())
        })?;
        options.optimizer.level =
            cap.map_or(self.optimizer.level, |cap| cap.min(self.optimizer.level));
        if device.checks().checking == Checking::AsWritten || options.mode == diagnose::Mode::Locate
        {
            options.optimizer.level = Level::None;
        }
        options.optimizer.plan_for = device.plans_for(options.optimizer.plan_for);
        if self.device_launch {
            // The driver documents neither programmatic edges nor cooperative grids in graphs that
            // kernels launch.
            options
                .optimizer
                .disabled
                .extend([Pass::Overlap, Pass::Absorb]);
        }
        Ok(options)
    }
}

/// An instantiated graph: verified, optimized and ready to launch.
///
/// It does what the graph as written does, with the same bits out at every optimization level. It
/// has its own copy of the graph and keeps alive all that it uses. Its launches never overlap, each
/// uses the values set when it was submitted, and it can be dropped with any number in flight.
pub struct Exec {
    id: u64,
    device: Device,
    options: ExecOptions,
    loaded: Retained,
    /// Where its temporaries are, if it is in a cache.
    arena: Option<Arc<SharedArena>>,
    pending: edit::Pending,
    shortcuts: shortcut::Shortcuts,
    outputs: Vec<Output>,
    failure: Arc<Failure>,
    statistics: Arc<Mutex<Statistics>>,
    launches: u64,
    timers: Option<[Event; 2]>,
    /// The number of pinnings that the instance is known to allow for.
    pins_seen: u64,
    /// The instance could not be brought back in step with the program.
    out_of_step: bool,
    /// Something outside holds the back end's executable, which therefore cannot be replaced.
    irreplaceable: bool,
}

/// What launches in flight use. The instance comes first, so that it dies before the attachments.
struct Loaded {
    instance: Instance,
    program: Program,
}

/// A `Loaded` that outlives its owner until the latest launch is over.
struct Retained {
    loaded: Option<Box<Loaded>>,
    footing: Footing,
}

impl Retained {
    fn parts(&mut self) -> (&mut Loaded, &mut Footing) {
        (
            self.loaded.as_mut().expect("present until dropped"),
            &mut self.footing,
        )
    }

    /// Drops something once the launches so far are over.
    fn retire(&self, old: impl Send + 'static) {
        if let Some(last) = self.footing.unfinished() {
            last.hold(Hold::Any(Box::new(old)));
        }
    }
}

impl std::ops::Deref for Retained {
    type Target = Loaded;

    fn deref(&self) -> &Loaded {
        self.loaded.as_ref().expect("present until dropped")
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        if let Some(loaded) = self.loaded.take() {
            self.retire(cuweft_backend::host::Deferred::new(loaded));
        }
    }
}

/// The times of one launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timed {
    /// From submitting it to seeing it finished, on the host.
    pub wall: Duration,
    /// From its start to its end, on the device.
    pub device: Duration,
    /// How many times the executable has been launched, this time included.
    pub launches: u64,
}

impl Graph {
    /// Verifies, optimizes and lowers it for launches on `device`.
    ///
    /// # Errors
    /// A cycle, a graph buffer used outside its lifetime or a provable race names the node and the
    /// line that added it.
    pub fn instantiate(&self, device: &Device) -> Result<Exec> {
        self.instantiate_with(device, &ExecOptions::default())
    }

    /// As [`instantiate`](Self::instantiate), with options.
    pub fn instantiate_with(&self, device: &Device, options: &ExecOptions) -> Result<Exec> {
        let statistics = self.statistics_cell();
        let mut exec = Draft::new(self, device, options)
            .and_then(|draft| draft.instantiate(None, statistics))
            .inspect_err(|_| statistics.lock().errors += 1)?;
        exec.upload_as_asked(options)?;
        Ok(exec)
    }
}

impl Exec {
    pub(crate) fn upload_as_asked(&mut self, options: &ExecOptions) -> Result<()> {
        (options.upload.iter()).try_for_each(|stream| self.upload(stream))
    }

    pub(crate) fn needs(&self) -> Needs {
        self.loaded.instance.housing.needs
    }

    /// Waits for its launches, and leaves their failures for a wait of the user's.
    pub(crate) fn settle(&self) -> Result<()> {
        (self.loaded.footing.unfinished().iter()).try_for_each(Mark::settle)
    }

    fn count_instantiation(&self) {
        let mut statistics = self.statistics.lock();
        statistics.instantiations += 1;
        statistics.optimized = self.loaded.instance.plan.is_rewritten();
    }

    /// Submits one run to a stream of its device, after its own earlier launches and after any work
    /// that conflicts with it.
    ///
    /// # Errors
    /// The host has borrowed memory that it uses, the previous launch's output is still held, or the
    /// stream is capturing: [`embed`](Ops::embed) the graph there instead.
    #[track_caller]
    pub fn launch(&mut self, stream: &Stream) -> Result<Launch> {
        let submitted = self.submit(stream);
        let mut statistics = self.statistics.lock();
        match submitted {
            Ok(_) => {
                self.launches += 1;
                statistics.launches += 1;
                statistics.last_launch = Some(SystemTime::now());
            }
            Err(_) => statistics.errors += 1,
        }
        submitted.map(Launch::new)
    }

    #[track_caller]
    fn submit(&mut self, stream: &Stream) -> Result<Mark> {
        let timeline = stream.timeline("given an executable to launch")?;
        same_device("stream", stream.device().id(), self.device.id())?;
        self.catch_up()?;
        let block = self.follow_arena()?;
        (self.outputs.iter()).try_for_each(|output| output.check_unused(&self.loaded.footing))?;
        if !self.options.auto_free {
            self.outputs.iter().try_for_each(Output::check_released)?;
        }
        let (Loaded { instance, program }, footing) = self.loaded.parts();
        let frees = instance.summary.frees.clone();
        let claims: Claims<'_> = (self.outputs.iter().map(Output::claim))
            .chain(frees.iter().map(Claim::ending))
            .chain(block.iter().map(|block| Claim::turn(&block.turns)))
            .collect();
        let mut outputs = None;
        let enter = |mark: &Mark| footing.enter_launch(mark, &claims);
        let submitted = timeline.submit(Work::Launch(self.id), enter, |queue, mark| {
            if let Some(block) = &block {
                mark.hold(Hold::Shared(block.clone()));
            }
            mark.hold(Hold::Launch(Arc::clone(&instance.watch)));
            let outputs = outputs.insert(Vec::new());
            for output in &self.outputs {
                // SAFETY: its claim has been entered.
                unsafe { output.free(queue) }?;
            }
            // SAFETY: the plan is verified and ordered by the footing's claims, `Retained` keeps it
            // until it is over, the outputs are freed, and the makers of its kernel calls have
            // answered for them.
            unsafe { instance.executable.launch(queue) }?;
            if instance.summary.has_host_nodes {
                mark.hold(Hold::Failure(Arc::clone(&self.failure)));
            }
            for buffer in &program.outputs {
                outputs.push(Output::of_launch(buffer, instance, queue, mark)?);
            }
            for output in &frees {
                // SAFETY: its claim has been entered.
                unsafe { ordering::usage(output).free_output(queue) }?;
            }
            Ok(())
        });
        drop(claims);
        if let Some(outputs) = outputs {
            self.outputs = outputs;
        }
        submitted
    }

    /// Launches it, waits, and adds its time to the graph's [statistics](Graph::statistics).
    #[track_caller]
    pub fn launch_timed(&mut self, stream: &Stream) -> Result<Timed> {
        stream.timeline("given an executable to launch")?;
        let [start, end] = match &self.timers {
            Some(timers) => timers.clone(),
            None => self
                .timers
                .insert([self.device.timing_event()?, self.device.timing_event()?])
                .clone(),
        };
        let began = Instant::now();
        stream.record_event(&start)?;
        let launch = self.launch(stream)?;
        stream.record_event(&end)?;
        launch
            .wait()
            .inspect_err(|_| self.statistics.lock().errors += 1)?;
        let (wall, device) = (began.elapsed(), end.since(&start)?);
        let mut statistics = self.statistics.lock();
        statistics.timed_launches += 1;
        statistics.total_time += device;
        statistics.last_time = Some(device);
        Ok(Timed {
            wall,
            device,
            launches: self.launches,
        })
    }

    /// Prepares the device for its first launch on `stream`, and runs no node.
    #[track_caller]
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        let timeline = stream.timeline("given an executable to upload")?;
        same_device("stream", stream.device().id(), self.device.id())?;
        let _block = self.follow_arena()?;
        let (Loaded { instance, .. }, footing) = self.loaded.parts();
        let enter = |mark: &Mark| -> Result<After> { Ok(footing.enter_upload(mark)) };
        timeline.submit(Work::Plain, enter, |queue, _| {
            Ok(instance.executable.upload(queue)?)
        })?;
        Ok(())
    }

    /// A number that no other executable of this process has. Updates keep it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The device that it launches on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The options in effect.
    pub fn options(&self) -> &ExecOptions {
        &self.options
    }
}

impl fmt::Debug for Exec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Exec({} of {:?} on {})",
            self.id,
            self.loaded.program.name,
            self.device.id()
        )
    }
}
