//! Small whole programs that mix several kinds of node.

use std::sync::mpsc;

use cuweft::{Graph, NodeParams, Ops, Result, Shape};

use crate::fixture::check;

#[test]
fn a_heat_bar_in_a_device_loop_matches_the_host() -> Result<()> {
    const CELLS: usize = 32;
    const ALPHA: f32 = 0.4;
    let mut expected = [0.0; CELLS];
    expected[0] = 100.0;
    for _ in 0..50 {
        let old = expected;
        for cell in 1..CELLS - 1 {
            expected[cell] += ALPHA * (old[cell - 1] - 2.0 * old[cell] + old[cell + 1]);
        }
    }
    check(|f| {
        let (graph, path) = f.graph();
        let (bar, left) = (path.alloc_filled(CELLS, 0.0f32)?, path.alloc_filled(1, 50)?);
        let ends = Graph::new();
        ends.fill(&bar.slice(..1)?, 100.0)?;
        ends.fill(&bar.slice(CELLS - 1..)?, 0.0)?;
        path.embed(&ends)?;
        let again = graph.condition(Some(1))?;
        path.while_nonzero(&again, |body| {
            let next = body.alloc::<f32>(CELLS)?;
            body.push(f.block("heat_step", CELLS, (&next, &bar, ALPHA, CELLS as u32))?)?;
            body.copy(&bar, &next)?;
            body.push(f.single("count_down", (&again, &left))?)
        })?;
        let (result, (send, receive)) = (f.device.pinned_buffer(CELLS)?, mpsc::channel());
        path.copy(&result, &bar)?;
        path.record_event(&f.device.event()?)?;
        path.host_with(result.reads(), move |cells| {
            send.send(cells.to_vec()).expect("the test listens")
        })?;
        path.free(bar).and(path.free(left))?;

        f.run(&graph)?;
        let seen = receive.try_recv().expect("the callback ran");
        assert!(
            seen.iter()
                .zip(expected)
                .all(|(seen, expected)| (seen - expected).abs() <= 1e-5 * expected),
            "{seen:?}"
        );
        Ok(())
    })
}

#[test]
fn explicit_captured_and_duplicated_reductions_give_one_sum() -> Result<()> {
    const BLOCKS: usize = 64;
    check(|f| {
        // A debug build of the interpreter would take a minute over the full size.
        let is_fast = f.device.is_gpu() || !cfg!(debug_assertions);
        let len: usize = if is_fast { 1 << 24 } else { 1 << 16 };
        let input = f.device.pinned_buffer::<f32>(len)?;
        let mut borrowed = input.borrow_host_mut()?;
        borrowed
            .chunks_mut(4)
            .for_each(|chunk| chunk.copy_from_slice(&[0.25, 1.0, 2.5, 0.25]));
        drop(borrowed);
        let (floats, partial) = (
            f.device.buffer::<f32>(len)?,
            f.device.buffer::<f64>(BLOCKS)?,
        );
        let (sum, result) = (
            f.device.buffer::<f64>(1)?,
            f.device.pinned_buffer::<f64>(1)?,
        );
        let shape = |blocks: usize| Shape::new(blocks, 512).shared_bytes(512 * 8);
        let first = NodeParams::Kernel(f.call(
            "sum_floats",
            shape(BLOCKS),
            (&partial, &floats, len as u32),
        )?);
        let second =
            NodeParams::Kernel(f.call("sum_doubles", shape(1), (&sum, &partial, BLOCKS as u32))?);
        let (send, sums) = mpsc::channel();
        let report = move |result: &[f64]| send.send(result[0]).expect("the test listens");

        let explicit = Graph::new();
        let stage = explicit.add(
            first.clone(),
            [
                explicit.copy(&floats, &input)?,
                explicit.fill(&partial, 0.0)?,
            ],
        )?;
        let stage = explicit.add(second.clone(), [stage, explicit.fill(&sum, 0.0)?])?;
        stage
            .copy(&result, &sum)?
            .host_with(result.reads(), report.clone())?;
        assert_eq!(explicit.len(), 7);
        let captured = f.stream.capture(|stream| {
            stream.copy(&floats, &input)?;
            stream.push(first).and(stream.push(second))?;
            stream.copy(&result, &sum)?;
            stream.host_with(result.reads(), report)
        })?;

        for graph in [&explicit, &captured, &explicit.duplicate("copy")?] {
            let mut exec = f.exec(graph)?;
            (0..3).try_for_each(|_| f.launch(&mut exec))?;
        }
        assert_eq!(sums.try_iter().collect::<Vec<_>>(), vec![len as f64; 9]);
        Ok(())
    })
}
