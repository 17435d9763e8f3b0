//! Making a graph faster changes its result.

use cuweft::{NodeParams, Ops, Result, Shape};

use crate::fixture::check;
use crate::{repeats, reported};

#[test]
fn a_device_loop_makes_no_extra_pass() -> Result<()> {
    check(|f| {
        let (x, passes, (graph, path)) = (f.ints(&[0])?, f.ints(&[0])?, f.graph());
        let more = path.alloc::<u32>(1)?;
        path.fill(&passes, 0)?;
        path.push(reported(f, "above_one", Shape::new(1, 1), (&more, &x))?)?;
        path.while_nonzero(&more, |body| {
            body.push(reported(
                f,
                "halve",
                Shape::new(1, 1),
                (&x, &passes, &more),
            )?)
        })?;
        path.free(more)?;
        let mut exec = f.exec(&graph)?;
        for (start, expected) in [(1024, 10), (1, 0), (8, 3)] {
            x.write(&[start])?;
            exec.launch(&f.stream)?;
            assert_eq!((x.read()?, passes.read()?), (vec![1], vec![expected]));
        }
        Ok(())
    })
}

#[test]
fn a_restrict_consumer_sees_a_producer_that_signals_early() -> Result<()> {
    check(|f| {
        for consumer in ["consume", "consume_after_wait"] {
            let [x, next, noise, failures] = [(); 4].map(|()| f.ints(&[0]).unwrap());
            let (graph, path) = f.graph();
            let (value, expected) = (graph.param("value", 0i32), graph.param("expected", 1i32));
            path.push(reported(
                f,
                "produce_late",
                Shape::new(1, 1),
                (&x, &noise, repeats(f, 10_000), &value),
            )?)?;
            path.push(reported(f, consumer, Shape::new(1, 1), (&next, &x))?)?;
            path.push(f.single("expect", (&failures, &next, &expected))?)?;
            let (mut exec, replays) = (f.exec(&graph)?, repeats(f, 10_000));
            for replay in 1..=replays {
                exec.edit()
                    .set(&value, replay)?
                    .set(&expected, replay + 1)?
                    .apply()?;
                exec.launch(&f.stream)?;
            }
            assert_eq!(
                (failures.read()?, next.read()?),
                (vec![0], vec![replays + 1]),
                "{consumer}"
            );
        }
        Ok(())
    })
}

#[test]
fn a_result_written_back_over_its_input_at_an_offset_is_not_fused_into_a_race() -> Result<()> {
    check(|f| {
        let n = if f.device.is_gpu() { 1 << 20 } else { 1 << 12 };
        let (input, shape): (Vec<i32>, _) = ((0..=n as i32).collect(), Shape::linear(n, 256));
        for shift in [1, 0] {
            let (fresh, buffer, (graph, path)) = (f.ints(&input)?, f.ints(&input)?, f.graph());
            let doubled = path.alloc::<i32>(n)?;
            path.push(reported(
                f,
                "twice",
                shape.clone(),
                (&doubled, buffer.slice(..n)?),
            )?)?;
            path.push(NodeParams::Kernel(f.call(
                "offset",
                shape.clone(),
                (buffer.window(shift, n)?, &doubled, 1),
            )?))?;
            path.free(doubled)?;
            let (mut exec, mut expected) = (f.exec(&graph)?, input.clone());
            (expected[shift..].iter_mut().zip(&input[..n]))
                .for_each(|(to, from)| *to = 2 * from + 1);
            for _ in 0..repeats(f, 100) {
                f.stream.copy(&buffer, &fresh)?;
                exec.launch(&f.stream)?;
                assert!(
                    buffer.read()? == expected,
                    "shifted by {shift}:\n{}",
                    exec.explain()
                );
            }
        }
        Ok(())
    })
}
