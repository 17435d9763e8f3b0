//! Graphs that are far longer or wider than the rest.

use cuweft::{Level, Ops, Result};

use crate::fixture::check;

#[test]
fn a_long_chain_with_many_live_temporaries() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let count = if f.level == Level::None { 2_000 } else { 500 };
        let temporaries = (0..count)
            .map(|value| path.alloc_filled(1, value))
            .collect::<Result<Vec<_>>>()?;
        (0..50_000).try_for_each(|_| path.empty().map(drop))?;
        for temporary in temporaries {
            path.push(f.single("accumulate", (&x, &temporary))?)?;
            path.free(temporary)?;
        }
        f.run(&graph)?;
        assert_eq!(x.read()?, [count * (count - 1) / 2]);
        Ok(())
    })
}

#[test]
fn a_wide_fan_between_an_alloc_and_its_free() -> Result<()> {
    const WIDTH: usize = 5_000;
    check(|f| {
        let (out, (graph, path)) = (f.ints(&[0; WIDTH])?, f.graph());
        let scratch = path.alloc::<i32>(WIDTH)?;
        let start = path.fork();
        for index in 0..WIDTH {
            let branch = start.fork();
            branch.push(f.single("store", (scratch.window(index, 1)?, index as i32))?)?;
            path.wait_for(&branch)?;
        }
        assert_eq!(path.copy(&out, &scratch)?.predecessors()?.len(), WIDTH + 1);
        path.free(scratch)?;
        f.run(&graph)?;
        assert_eq!(out.read()?, (0..WIDTH as i32).collect::<Vec<_>>());
        Ok(())
    })
}
