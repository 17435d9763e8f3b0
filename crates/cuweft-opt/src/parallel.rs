//! Spreads a few long jobs over the cores.

use std::sync::{LazyLock, mpsc};

use parking_lot::Mutex;

/// Asking the system takes longer than starting a thread.
static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Runs the jobs that `produce` submits, while it goes on. All are done on return.
pub(crate) fn with_helpers<Job: Send, R>(
    run: impl Fn(Job) + Sync,
    produce: impl FnOnce(&mut dyn FnMut(Job)) -> R,
) -> R {
    let (sender, waiting) = mpsc::channel();
    let waiting = Mutex::new(waiting);
    let work = || std::iter::from_fn(|| waiting.lock().recv().ok()).for_each(&run);
    std::thread::scope(|scope| {
        let (sender, mut submitted) = (sender, 0);
        let result = produce(&mut |job| {
            sender.send(job).expect("the receiver outlives the scope");
            submitted += 1;
            // This thread takes one job itself, and the share of a helper that cannot be started.
            if submitted > 1 && submitted <= *CORES {
                drop(std::thread::Builder::new().spawn_scoped(scope, work));
            }
        });
        drop(sender);
        work();
        result
    })
}
