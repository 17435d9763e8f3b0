//! Awaiting launches, on an executor that knows nothing of cuweft.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use cuweft::{Error, LaunchFuture, Ops, Result};

use crate::fixture::{Counter, check, check_alone, gate};

/// Only a lost wake-up takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Sends the number of its task.
struct Task(usize, mpsc::Sender<usize>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

fn poll(future: &mut LaunchFuture, task: usize, woken: &mpsc::Sender<usize>) -> Poll<Result<()>> {
    Pin::new(future).poll(&mut Context::from_waker(&Waker::from(Arc::new(Task(
        task,
        woken.clone(),
    )))))
}

/// Polls a future again only when it has been woken.
pub(crate) fn block_on(mut future: LaunchFuture) -> Result<()> {
    let (wake, woken) = mpsc::channel();
    loop {
        match poll(&mut future, 0, &wake) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => _ = woken.recv_timeout(PATIENCE).expect("a wake-up"),
        }
    }
}

#[test]
fn an_awaited_launch_is_over_and_has_released_what_it_held() -> Result<()> {
    check(|f| {
        let (calls, drops, (graph, path)) = (Counter::default(), Counter::default(), f.graph());
        f.delay(&path)?;
        path.host(calls.raiser())?;
        path.host(drops.holder())?;
        let launch = f.exec(&graph)?.launch(&f.stream)?;
        drop((graph, path));
        std::thread::spawn(move || block_on(launch.into_future()))
            .join()
            .unwrap()?;
        assert_eq!((calls.get(), drops.get()), (1, 1));
        Ok(())
    })
}

#[test]
fn a_panic_in_a_callback_comes_back_from_the_await() -> Result<()> {
    check(|f| {
        let (graph, path) = f.graph();
        f.delay(&path)?;
        path.host(|| panic!("while awaited"))?;
        let outcome = block_on(f.exec(&graph)?.launch(&f.stream)?.into_future());
        assert!(
            matches!(&outcome, Err(Error::Panic { message, .. }) if message == "while awaited"),
            "{outcome:?}"
        );
        Ok(())
    })
}

#[test]
fn a_launch_is_woken_ahead_of_later_work_and_of_other_streams_that_are_held() -> Result<()> {
    check_alone(|f| {
        let (other, (wake, woken)) = (f.device.stream()?, mpsc::channel());
        let [mut held, mut free] = [(); 2].map(|()| {
            let (graph, path) = f.graph();
            f.delay(&path).and_then(|_| f.exec(&graph)).unwrap()
        });
        let early = free.launch(&f.stream)?;
        let open = (gate(&other)?, gate(&f.stream)?);
        let mut waiting = held.launch(&other)?.into_future();
        assert!(poll(&mut waiting, 1, &wake).is_pending());
        block_on(early.into_future())?;
        assert!(woken.try_recv().is_err());
        drop(open);
        assert_eq!(woken.recv_timeout(PATIENCE), Ok(1));
        assert!(matches!(poll(&mut waiting, 1, &wake), Poll::Ready(Ok(()))));
        Ok(())
    })
}

#[test]
fn each_of_many_launches_wakes_its_latest_task_once_unless_it_was_dropped() -> Result<()> {
    const LAUNCHES: usize = 200;
    check_alone(|f| {
        let (x, (graph, path), (wake, woken)) = (f.ints(&[0])?, f.graph(), mpsc::channel());
        f.add(&path, &x, 1)?;
        let (mut exec, open) = (f.exec(&graph)?, gate(&f.stream)?);
        let mut kept = Vec::new();
        for task in 0..LAUNCHES {
            let mut future = exec.launch(&f.stream)?.into_future();
            assert!(
                poll(&mut future, usize::MAX, &wake).is_pending()
                    && poll(&mut future, task, &wake).is_pending()
            );
            kept.extend((task % 2 == 1).then_some(future));
        }
        drop((open, wake));
        let order: Vec<_> = std::iter::from_fn(|| woken.recv_timeout(PATIENCE).ok()).collect();
        assert_eq!(order, (1..LAUNCHES).step_by(2).collect::<Vec<_>>());
        kept.into_iter().try_for_each(block_on)?;
        assert_eq!(x.read()?, [LAUNCHES as i32]);
        Ok(())
    })
}
