//! Runs a launch: shares its clusters among workers, each of which interprets blocks.

mod access;
mod barrier;
mod block;
mod builtin;
mod call;
mod cluster;
mod geometry;
mod grid;
mod operands;
mod registers;
mod step;
mod strided;
mod warp;
mod watch;
mod window;
mod worker;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use crate::check::Checker;
use crate::program::Program;
use crate::{Cause, Fault};
pub(crate) use geometry::{BlockId, Locator};
use grid::Grid;
pub(crate) use grid::differs_between_threads;

/// Waking a helper takes about as long as this many thread-instructions.
const WORK_FOR_A_HELPER: u64 = 300_000;

/// How to run a kernel.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The blocks along each axis.
    pub grid: [u32; 3],
    /// The threads of a block along each axis.
    pub block: [u32; 3],
    /// The blocks of a cluster along each axis. `None` leaves it to the kernel.
    pub cluster: Option<[u32; 3]>,
    /// Whether all blocks may wait for each other.
    pub cooperative: bool,
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
    /// The arguments, packed as [`cuweft_ptx::Function::parameters`] says.
    pub parameters: &'a [u8],
    /// Carries out `cudaGraphSetConditional`, and says whether the handle is known.
    pub set_conditional: &'a (dyn Fn(u64, u32) -> bool + Sync),
    /// Receives the text of each `printf`.
    pub print: &'a (dyn Fn(&str) + Sync),
    /// The most instructions that a block may run, counting one for all threads that run together.
    pub step_limit: Option<u64>,
    /// Whether to look for races and reads of uninitialized memory, on one host thread.
    pub checked: bool,
    /// The most host threads that may join the one that launches.
    pub max_helpers: usize,
}

impl<'a> Launch<'a> {
    /// A plain launch that knows no conditions and prints to standard output.
    pub fn new(grid: [u32; 3], block: [u32; 3], parameters: &'a [u8]) -> Self {
        Self {
            grid,
            block,
            cluster: None,
            cooperative: false,
            shared_bytes: 0,
            parameters,
            set_conditional: &|_, _| false,
            print: &|text| print!("{text}"),
            step_limit: None,
            checked: false,
            max_helpers: usize::MAX,
        }
    }
}

/// A fault whose block and instruction the caller knows.
struct Stumble {
    thread: usize,
    cause: Cause,
}

type Stepped<T = ()> = Result<T, Box<Stumble>>;

#[cold]
fn stumble(thread: usize, cause: impl Into<Cause>) -> Box<Stumble> {
    Box::new(Stumble {
        thread,
        cause: cause.into(),
    })
}

/// Threads that join the launching thread.
struct Helpers {
    pool: rayon::ThreadPool,
    /// A launch takes only idle helpers, so that it never waits for another launch.
    idle: AtomicUsize,
}

static HELPERS: LazyLock<Option<Helpers>> = LazyLock::new(|| {
    let count = std::thread::available_parallelism().ok()?.get() - 1;
    let builder = rayon::ThreadPoolBuilder::new().thread_name(|i| format!("cuweft-cpu-{i}"));
    let pool = (count > 0)
        .then(|| builder.num_threads(count).build())?
        .ok()?;
    Some(Helpers {
        pool,
        idle: AtomicUsize::new(count),
    })
});

impl Helpers {
    /// Runs `work` on this thread and on up to `wanted` others.
    fn share(&self, wanted: usize, work: impl Fn() + Sync) {
        let before = self
            .idle
            .update(Relaxed, Relaxed, |idle| idle.saturating_sub(wanted));
        self.pool.in_place_scope(|scope| {
            for _ in 0..before.min(wanted) {
                scope.spawn(|_| {
                    work();
                    self.idle.fetch_add(1, Relaxed);
                });
            }
            work();
        });
    }
}

/// A launch that ran to its end.
#[derive(Default)]
pub(crate) struct Finished {
    /// The PTX instructions that its threads executed.
    pub(crate) executed: u64,
    pub(crate) checked: Option<(Checker, Locator)>,
}

pub(crate) fn launch(program: &Arc<Program>, launch: &Launch<'_>) -> Result<Finished, Fault> {
    let grid = Grid::new(program, launch).map_err(|cause| Fault::before_start(program, cause))?;
    let threads = grid.total_threads();
    if threads == 0 {
        return Ok(Finished::default());
    }
    let work = threads.saturating_mul(program.cost.load(Relaxed));
    let wanted = (work / WORK_FOR_A_HELPER).min(grid.cluster_count - 1) as usize;
    let wanted = wanted.min(launch.max_helpers);
    let checker = match (wanted > 0 && !launch.checked)
        .then(|| HELPERS.as_ref())
        .flatten()
    {
        Some(helpers) => {
            helpers.share(wanted, || drop(worker::work(&grid)));
            None
        }
        None => worker::work(&grid),
    };
    let executed = grid.executed.load(Relaxed);
    program.cost.store(executed / threads, Relaxed);
    let locator = || Locator {
        program: Arc::clone(program),
        geometry: grid.geometry,
    };
    let checked = checker.map(|checker| (checker, locator()));
    grid.fault
        .into_inner()
        .map_or(Ok(Finished { executed, checked }), Err)
}

impl Fault {
    fn before_start(program: &Program, cause: Cause) -> Self {
        Self {
            kernel: program.name.to_string(),
            site: None,
            cause: Box::new(cause),
        }
    }
}
