//! With many replays in flight, one's input or output is overwritten by another's.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use cuweft::{Buffer, CacheOptions, Error, Exec, ExecCache, Ops, Result, Staging};

use crate::fixture::{Fixture, check, check_alone, gate, refused};

/// A slow graph that adds its input to a total.
fn summing(f: &Fixture) -> Result<(Exec, [Buffer<i32>; 2])> {
    let (input, total, (graph, path)) = (f.ints(&[0])?, f.ints(&[0])?, f.graph());
    f.delay(&path)?;
    path.push(f.single("accumulate", (&total, &input))?)?;
    Ok((f.exec(&graph)?, [input, total]))
}

#[test]
fn every_replay_has_its_own_input_and_output_at_any_depth() -> Result<()> {
    check(|f| {
        for depth in [1, 3, 200] {
            let (mut exec, [input, total]) = summing(f)?;
            let (mut staging, mut replies) = (Staging::new(&f.stream, depth)?, Vec::new());
            for value in 1..=100 {
                staging.send(&input, &[value])?;
                exec.launch(&f.stream)?;
                // Every third reply is dropped at once, and its slot used again.
                let reply = staging.receive(&total)?;
                replies.extend((value % 3 != 0).then_some((value, reply)));
            }
            drop((staging, exec));
            for (value, reply) in replies.into_iter().rev() {
                assert_eq!(reply.wait()?, [value * (value + 1) / 2], "at depth {depth}");
            }
            assert_eq!(total.read()?, [5050]);
        }
        Ok(())
    })
}

#[test]
fn queued_replays_of_a_cached_graph_each_have_their_own_position_and_rate() -> Result<()> {
    check(|f| {
        let (table, weight) = (
            f.device.buffer_from(&[10.0f32, 20.0, 30.0, 40.0])?,
            f.device.buffer_from(&[100.0f32])?,
        );
        let options = CacheOptions {
            exec: f.options(),
            ..CacheOptions::default()
        };
        let (mut cache, mut staging) = (
            ExecCache::new(&f.device, options)?,
            Staging::new(&f.stream, 1)?,
        );
        let mut step = |at: u32, by: f32| {
            let entry = cache.get_or_build((), |path| {
                let (position, rate) = (
                    path.graph().param("position", 0u32),
                    path.graph().param("rate", 0.0f32),
                );
                f.delay(path)?;
                path.push(f.single("saxpy", (&weight, &rate, table.window(&position, 1)?, 1u32))?)?;
                Ok((position, rate))
            })?;
            let (position, rate) = &entry.handles;
            entry
                .exec
                .edit()
                .set(position, at)?
                .set(rate, by)?
                .apply()?;
            entry.exec.launch(&f.stream)?;
            staging.receive(&weight)
        };
        let replies = [
            step(0, -1.0)?,
            step(1, -0.5)?,
            step(2, -0.25)?,
            step(3, -2.0)?,
        ];
        refused(step(4, -1.0), &["4"]);
        for (reply, expected) in replies.into_iter().zip([90.0, 80.0, 72.5, -7.5]) {
            assert_eq!(reply.wait()?, [expected]);
        }
        assert_eq!(cache.statistics().execs.instantiations, 1);
        Ok(())
    })
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[test]
fn sending_within_the_depth_does_not_wait_and_a_reply_can_be_awaited() -> Result<()> {
    check_alone(|f| {
        let (mut exec, [input, total]) = summing(f)?;
        let mut staging = Staging::new(&f.stream, 4)?;
        let closed = gate(&f.stream)?;
        for value in 1..=4 {
            staging.send(&input, &[value])?;
            exec.launch(&f.stream)?;
        }
        let reply = staging.receive(&total)?;
        assert!(!reply.is_done()?);
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let (mut future, mut task) = (pin!(reply.into_future()), Context::from_waker(&waker));
        assert!(future.as_mut().poll(&mut task).is_pending());
        drop(closed);
        let sum = loop {
            match future.as_mut().poll(&mut task) {
                Poll::Ready(sum) => break sum?,
                Poll::Pending => thread::park(),
            }
        };
        assert_eq!(sum, [10]);
        Ok(())
    })
}

#[test]
fn staging_takes_any_size_and_orders_launches_on_other_streams() -> Result<()> {
    check(|f| {
        let (to, from, (graph, path)) = (f.ints(&[0; 5000])?, f.ints(&[0; 5000])?, f.graph());
        f.delay(&path)?;
        path.copy(&to, &from)?;
        let (mut exec, other) = (f.exec(&graph)?, f.device.stream()?);
        let (mut staging, mut replies) = (Staging::new(&f.stream, 2)?, Vec::new());
        for len in [1, 0, 5000, 3, 2000] {
            staging.send(&from.slice(..len)?, &vec![len as i32; len])?;
            exec.launch(&other)?;
            replies.push((len, staging.receive(&to.slice(..len)?)?));
        }
        for (len, reply) in replies {
            assert_eq!(reply.wait()?, vec![len as i32; len]);
        }
        Ok(())
    })
}

#[test]
fn a_reply_reports_the_failure_of_its_launch() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        path.host(|| panic!("unlucky"))?;
        f.exec(&graph)?.launch(&f.stream)?;
        let reply = Staging::new(&f.stream, 1)?.receive(&x)?;
        assert!(matches!(reply.wait(), Err(Error::Panic { .. })));
        Ok(())
    })
}

#[test]
fn staging_refuses_a_wrong_length_and_a_capture_that_would_freeze_its_slot() -> Result<()> {
    check(|f| {
        let (x, mut staging) = (f.ints(&[7; 2])?, Staging::new(&f.stream, 1)?);
        refused(
            staging.send(&x, &[1]),
            &["has 2 elements", "has 1", "send_padded"],
        );
        refused(
            staging.send_padded(&x, &[1; 3], 0),
            &["has 2 elements", "has 3"],
        );
        refused(
            f.stream.capture(|_| staging.send(&x, &[1; 2])),
            &["staging"],
        );
        refused(f.stream.capture(|_| staging.receive(&x)), &["staging"]);
        refused(Staging::new(&f.stream, 0), &["depth", "at least 1"]);
        assert_eq!(staging.receive(&x)?.wait()?, [7; 2]);
        Ok(())
    })
}
