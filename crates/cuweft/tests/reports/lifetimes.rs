//! Something that a graph uses is dropped too early.

use std::mem;

use cuweft::{Buffer, Error, Exec, Graph, NodeParams, Ops, Result, Shape};

use crate::fixture::{Counter, Fixture, check, refused};
use crate::reported;

/// Takes any memory of this size that has been freed, which would otherwise keep its contents.
fn canaries(f: &Fixture) -> Result<Vec<Buffer<i32>>> {
    (0..8).map(|_| f.ints(&[77; 4])).collect()
}

fn doubling(f: &Fixture, x: &Buffer<i32>) -> Result<(Exec, Buffer<i32>)> {
    let (y, graph) = (f.ints(&[0; 4])?, Graph::new());
    graph.push(reported(f, "twice", Shape::new(1, 4), (&y, x))?)?;
    Ok((f.exec(&graph)?, y))
}

#[test]
fn a_buffer_that_is_swapped_away_and_dropped_is_still_read_by_a_forgotten_launch() -> Result<()> {
    check(|f| {
        let (mut x, mut other) = (f.ints(&[1, 2, 3, 4])?, f.ints(&[9; 4])?);
        let (mut exec, y) = doubling(f, &x)?;
        mem::swap(&mut x, &mut other);
        drop((x, other));
        let before = canaries(f)?;
        f.delay(&f.stream)?;
        mem::forget(exec.launch(&f.stream)?);
        drop(exec);
        let during = canaries(f)?;
        assert_eq!(y.read()?, [2, 4, 6, 8]);
        for canary in before.iter().chain(&during) {
            assert_eq!(canary.read()?, [77; 4]);
        }
        Ok(())
    })
}

#[test]
fn two_graphs_and_the_buffer_that_they_share_live_in_one_struct() -> Result<()> {
    struct Model {
        x: Buffer<i32>,
        steps: [(Exec, Buffer<i32>); 2],
    }
    check(|f| {
        let x = f.ints(&[0; 4])?;
        let mut model = Box::new(Model {
            steps: [doubling(f, &x)?, doubling(f, &x)?],
            x,
        });
        model.x.write(&[1, 2, 3, 4])?;
        for (exec, y) in &mut model.steps {
            exec.launch(&f.stream)?;
            assert_eq!(y.read()?, [2, 4, 6, 8]);
        }
        Ok(())
    })
}

#[test]
fn a_temporary_vector_uploaded_while_recording_is_copied_then() -> Result<()> {
    check(|f| {
        let (shape, total) = (f.ints(&[0; 4])?, f.ints(&[0])?);
        let graph = f.stream.capture(|stream| {
            let temporary = vec![2, 3, 1, 2].into_boxed_slice();
            stream.upload(&shape, &temporary)?;
            stream.push(f.single("sum_span", (&total, shape.span()))?)
        })?;
        let _host_canaries: Vec<_> = (0..1000).map(|_| Box::new([77; 4])).collect();
        let (_canaries, mut exec) = (canaries(f)?, f.exec(&graph)?);
        for _ in 0..3 {
            shape.write(&[0; 4])?;
            exec.launch(&f.stream)?;
            assert_eq!(total.read()?, [8]);
        }
        Ok(())
    })
}

/// Notes, when dropped, how many calls there have been.
struct Witness {
    calls: Counter,
    seen: std::sync::mpsc::Sender<usize>,
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.seen.send(self.calls.get()).unwrap();
    }
}

#[test]
fn a_callback_runs_in_every_queued_launch_and_is_dropped_after_the_last_even_if_it_panics()
-> Result<()> {
    check(|f| {
        for panics_at in [None, Some(3)] {
            let (calls, (seen, sightings), (graph, path)) =
                (Counter::default(), std::sync::mpsc::channel(), f.graph());
            let witness = Witness {
                calls: calls.clone(),
                seen,
            };
            f.delay(&path)?;
            path.host(move || {
                let witness = &witness;
                witness.calls.raise();
                assert_ne!(Some(witness.calls.get()), panics_at, "unlucky");
            })?;
            let mut exec = f.exec(&graph)?;
            (0..5).try_for_each(|_| exec.launch(&f.stream).map(drop))?;
            drop((exec, graph, path));
            let outcome = f.stream.synchronize();
            assert_eq!(
                matches!(outcome, Err(Error::Panic { .. })),
                panics_at.is_some(),
                "{outcome:?}"
            );
            assert_eq!(sightings.try_iter().collect::<Vec<_>>(), [5]);
        }
        Ok(())
    })
}

/// The witness stands for a communicator, whose destruction hangs while a graph still uses it.
#[test]
fn an_attached_resource_outlives_the_graph_and_its_launches() -> Result<()> {
    check(|f| {
        let (ends, (seen, sightings), (graph, path)) =
            (Counter::default(), std::sync::mpsc::channel(), f.graph());
        graph.attach(Witness {
            calls: ends.clone(),
            seen,
        });
        f.delay(&path)?;
        // Raised once by the launch, and once when the last node that holds the closure goes.
        path.host(ends.raiser())?;
        path.host(ends.holder())?;
        f.exec(&graph)?.launch(&f.stream)?;
        drop((graph, path));
        f.stream.synchronize()?;
        assert_eq!(sightings.try_iter().collect::<Vec<_>>(), [2]);
        Ok(())
    })
}

#[test]
fn a_node_addresses_an_executable_after_its_graph_is_dropped_and_no_other_does() -> Result<()> {
    check(|f| {
        let (x, graph, other) = (f.device.buffer::<u32>(1024)?, Graph::new(), Graph::new());
        let fill = |byte: u8| NodeParams::Fill {
            to: x.as_bytes(),
            element: byte.into(),
            rows: None,
        };
        let (node, stranger) = (graph.push(fill(0x01))?, other.push(fill(0x02))?);
        let mut exec = f.exec(&graph)?;
        drop(graph);
        refused(
            exec.set_node(&stranger, fill(0x02)),
            &["is not in this executable"],
        );
        exec.launch(&f.stream)?;
        assert_eq!(x.read()?, [0x0101_0101; 1024]);
        exec.set_node(&node, fill(0x0f))?;
        exec.launch(&f.stream)?;
        assert_eq!(x.read()?, [0x0f0f_0f0f; 1024]);
        Ok(())
    })
}
