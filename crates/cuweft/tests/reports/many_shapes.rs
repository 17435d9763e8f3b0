//! A graph for each shape takes too much memory, or too many instantiations.

use cuweft::{
    Buckets, Buffer, CacheOptions, Cached, Error, ExecCache, ExecOptions, Graph, Level, Ops, Param,
    Pass, Path, Result, Shape, Staging, View,
};

use crate::fixture::{Counter, Fixture, check, check_alone, gate, refused};
use crate::repeats;

const STEPS: i32 = 10;

/// The elements in one unit of size: a MiB of them on a GPU.
fn unit(f: &Fixture) -> usize {
    if f.device.is_gpu() { 1 << 18 } else { 1 << 10 }
}

fn bytes(f: &Fixture, units: usize) -> u64 {
    (4 * units * unit(f)) as u64
}

/// The options under which an arena holds only temporaries, so that its size is known exactly.
fn options(f: &Fixture) -> ExecOptions {
    let mut options = f.options();
    options.optimizer.disabled.push(Pass::Table);
    options
}

fn cache_of<S>(f: &Fixture, budget: u64, capacity: usize) -> Result<ExecCache<usize, S>> {
    let options = CacheOptions {
        exec: options(f),
        budget,
        capacity,
    };
    ExecCache::new(&f.device, options)
}

fn unlimited<S>(f: &Fixture) -> Result<ExecCache<usize, S>> {
    cache_of(f, u64::MAX, usize::MAX)
}

/// As `check`, at the level at which temporaries are in arenas rather than memory nodes.
fn check_arenas(test: impl Fn(&Fixture) -> Result<()>) -> Result<()> {
    check_alone(|f| match f.exec(&Graph::new())?.options().optimizer.level {
        Level::None => Ok(()),
        _ => test(f),
    })
}

/// Takes zeros through `STEPS` steps that each add a parameter, from one temporary to the next.
fn chain(f: &Fixture, path: &Path, out: &View<i32>) -> Result<Param<i32>> {
    let module = (f.device).load_ptx(include_str!("../../examples/serve/serve.ptx"))?;
    let (layer, amount, n) = (
        module.kernel("layer")?,
        path.graph().param("amount", 1),
        out.len(),
    );
    let step = |to: &View<i32>, from: &View<i32>| {
        // SAFETY: both views have n elements.
        unsafe { path.launch(&layer, Shape::linear(n, 256), (to, from, &amount, n as u32)) }
    };
    let mut current = path.alloc_filled::<i32>(n, 0)?;
    for _ in 1..STEPS {
        let next = path.alloc::<i32>(n)?;
        step(&next, &current)?;
        path.free(std::mem::replace(&mut current, next))?;
    }
    step(out, &current)?;
    Ok(amount)
}

fn outputs(f: &Fixture, count: usize) -> Result<Vec<Buffer<i32>>> {
    (1..=count)
        .map(|units| f.device.buffer(units * unit(f)))
        .collect()
}

#[track_caller]
fn assert_all(out: &View<i32>, expected: i32) -> Result<()> {
    let wrong = out.read()?.into_iter().find(|&value| value != expected);
    assert_eq!(wrong, None, "among {} elements of {expected}", out.len());
    Ok(())
}

fn sorted_keys<S>(cache: &ExecCache<usize, S>) -> Vec<usize> {
    let mut keys: Vec<_> = cache.keys().copied().collect();
    keys.sort_unstable();
    keys
}

#[test]
fn building_the_same_graph_ten_times_is_one_instantiation_and_nine_updates() -> Result<()> {
    check(|f| {
        let (x, mut cache) = (f.ints(&[0])?, unlimited(f)?);
        for amount in 1..=10 {
            let entry = cache.rebuild(0, |path| {
                let next = path.alloc::<i32>(1)?;
                path.push(f.single("offset", (&next, &x, amount))?)?;
                path.copy(&x, &next).map(drop)
            })?;
            entry.exec.launch(&f.stream)?;
        }
        assert_eq!(x.read()?, [55]);
        let execs = cache.statistics().execs;
        assert_eq!(
            (execs.instantiations, execs.updates, execs.errors),
            (1, 9, 0)
        );
        Ok(())
    })
}

#[test]
fn a_rebuilt_graph_of_another_structure_replaces_the_entry_and_a_failed_one_does_not() -> Result<()>
{
    check(|f| {
        let (x, mut cache) = (f.ints(&[0])?, unlimited(f)?);
        for nodes in [1, 3] {
            let build = |path: &Path| (0..nodes).try_for_each(|_| f.add(path, &x, 1).map(drop));
            cache.rebuild(0, build)?.exec.launch(&f.stream)?;
        }
        refused(
            cache.rebuild(0, |_| Err(Error::other("no luck"))),
            &["no luck"],
        );
        cache.get(&0).expect("kept").exec.launch(&f.stream)?;
        assert_eq!(x.read()?, [7]);
        let execs = cache.statistics().execs;
        assert_eq!((execs.instantiations, execs.updates), (2, 0));
        Ok(())
    })
}

#[test]
fn a_rebuilt_entry_runs_every_node_whichever_executable_it_gets() -> Result<()> {
    check(|f| {
        let (x, mut cache) = (f.ints(&[0])?, unlimited(f)?);
        // New, updated, replaced, and the first one again.
        for nodes in [2, 2, 3, 2] {
            x.write(&[0])?;
            let build = |path: &Path| (0..nodes).map(|_| f.add(path, &x, 1)).collect();
            let entry: &mut Cached<Vec<_>> = cache.rebuild(0, build)?;
            entry.exec.launch(&f.stream)?;
            assert_eq!(x.read()?, [nodes]);
            entry.exec.set_enabled(&entry.handles[0], false)?;
        }
        Ok(())
    })
}

#[test]
fn replaced_executables_are_kept_only_three_deep_and_within_the_capacity() -> Result<()> {
    check(|f| {
        for (capacity, kept) in [(1, 1), (2, 2), (100, 4)] {
            let (x, dropped) = (f.ints(&[0])?, Counter::default());
            let mut cache = cache_of(f, u64::MAX, capacity)?;
            for nodes in 1..=6 {
                cache.rebuild(0, |path| {
                    path.graph().attach(dropped.guard());
                    (0..nodes).try_for_each(|_| f.add(path, &x, 1).map(drop))
                })?;
            }
            assert_eq!((dropped.get(), cache.statistics().evictions), (6 - kept, 0));
            cache.trim()?;
            assert_eq!(dropped.get(), 5);
            f.launch(&mut cache.get(&0).expect("kept").exec)?;
            assert_eq!(x.read()?, [6]);
        }
        Ok(())
    })
}

#[test]
fn eight_shapes_replay_in_any_order_and_on_two_streams() -> Result<()> {
    check(|f| {
        let (outs, mut cache) = (outputs(f, 8)?, unlimited(f)?);
        let (streams, mut random) = (
            [&f.stream, &f.device.stream()?],
            fastrand::Rng::with_seed(8),
        );
        for round in 1..=repeats(f, 20) {
            let mut order: Vec<_> = (0..8).collect();
            random.shuffle(&mut order);
            for (shape, stream) in order.into_iter().zip(streams.iter().cycle()) {
                let entry = cache.get_or_build(shape, |path| chain(f, path, &outs[shape]))?;
                entry.exec.set(&entry.handles, round + shape as i32)?;
                entry.exec.launch(stream)?;
            }
            for (shape, out) in (0..).zip(&outs) {
                assert_all(out, STEPS * (round + shape))?;
            }
        }
        assert_eq!(cache.statistics().misses, 8);
        Ok(())
    })
}

#[test]
fn eight_shapes_take_the_temporaries_of_the_largest_which_are_known_beforehand() -> Result<()> {
    check_arenas(|f| {
        let (outs, mut cache, (graph, path)) = (outputs(f, 8)?, unlimited(f)?, f.graph());
        f.device.trim_graph_memory()?;
        let before = f.device.graph_memory()?.used;
        f.device.reset_graph_memory_peaks()?;
        chain(f, &path, &outs[7])?;
        let largest = graph.arena_bytes(&f.device, &options(f))?;
        assert_eq!(
            (largest, f.device.graph_memory()?.used),
            (2 * bytes(f, 8), before)
        );

        // Rising sizes are the worst order: each one outgrows the arena.
        let other = f.device.stream()?;
        for shape in (0..8).chain(0..8) {
            f.stream.fill(&outs[shape], -1)?;
            let entry = cache.get_or_build(shape, |path| chain(f, path, &outs[shape]))?;
            entry.exec.launch(&other)?;
            entry.exec.launch(&f.stream)?;
        }
        outs.iter().try_for_each(|out| assert_all(out, STEPS))?;
        other.synchronize()?;
        let held = cache.statistics().bytes();
        assert!(
            (largest..=largest * 9 / 8).contains(&held),
            "{held} for {largest}"
        );
        assert!(f.device.graph_memory()?.used_peak <= before + held);
        drop(cache);
        assert_eq!(f.device.graph_memory()?.used, before);
        Ok(())
    })
}

#[test]
fn two_executables_that_share_the_arena_take_turns_across_streams() -> Result<()> {
    check_arenas(|f| {
        let (outs, mut cache, other) = (outputs(f, 2)?, unlimited(f)?, f.device.stream()?);
        for shape in [1, 0] {
            cache.get_or_build(shape, |path| chain(f, path, &outs[shape]))?;
        }
        let closed = gate(&f.stream)?;
        cache.get(&0).expect("built").exec.launch(&f.stream)?;
        let second = cache.get(&1).expect("built").exec.launch(&other)?;
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert!(!second.is_done()?);
        drop(closed);
        outs.iter().try_for_each(|out| assert_all(out, STEPS))
    })
}

#[test]
fn an_executable_keeps_its_values_and_states_when_the_arena_moves() -> Result<()> {
    check(|f| {
        let (outs, calls, mut cache) = (outputs(f, 8)?, f.ints(&[0])?, unlimited(f)?);
        let mut counting = None;
        let small = cache.get_or_build(0, |path| {
            counting = Some(f.add(path, &calls, 1)?);
            chain(f, path, &outs[0])
        })?;
        let counting = counting.expect("built");
        small.exec.set_enabled(&counting, false)?;
        small.exec.set(&small.handles, 3)?;
        for (larger, expected) in [(3, 0), (7, 1)] {
            cache.get_or_build(larger, |path| chain(f, path, &outs[larger]))?;
            let small = cache.get(&0).expect("kept");
            if expected == 1 {
                small.exec.set_enabled(&counting, true)?;
            }
            f.stream.fill(&outs[0], -1)?;
            small.exec.launch(&f.stream)?;
            assert_all(&outs[0], 3 * STEPS)?;
            assert_eq!(calls.read()?, [expected]);
        }
        Ok(())
    })
}

#[test]
fn a_reserved_arena_never_moves_and_a_trimmed_one_fits_what_is_left() -> Result<()> {
    check_arenas(|f| {
        let (outs, mut cache) = (outputs(f, 4)?, unlimited(f)?);
        cache.reserve(2 * bytes(f, 4))?;
        for shape in (0..4).chain(0..4) {
            let entry = cache.get_or_build(shape, |path| chain(f, path, &outs[shape]))?;
            entry.exec.launch(&f.stream)?;
        }
        let statistics = cache.statistics();
        assert_eq!(
            (
                statistics.arena_allocations,
                statistics.execs.instantiations
            ),
            (1, 4)
        );

        assert!(cache.remove(&3)? && !cache.remove(&3)?);
        cache.trim()?;
        assert_eq!(cache.statistics().arena_bytes, 0);
        f.stream.fill(&outs[1], -1)?;
        cache.get(&1).expect("kept").exec.launch(&f.stream)?;
        assert_eq!(cache.statistics().arena_bytes, 2 * bytes(f, 3));
        assert_all(&outs[1], STEPS)
    })
}

#[test]
fn a_budget_evicts_what_was_used_longest_ago_and_refuses_what_could_never_fit() -> Result<()> {
    check_arenas(|f| {
        // An entry of n units has an output of n, and shares temporaries of 2n.
        let budget = bytes(f, 16);
        let mut cache = cache_of(f, budget, usize::MAX)?;
        let build = |units: usize| {
            move |path: &Path| {
                let out = f.device.buffer(units * unit(f))?;
                chain(f, path, &out).map(|_| out)
            }
        };
        let requests: [(usize, &[usize]); 7] = [
            (1, &[1]),
            (2, &[1, 2]),
            (3, &[1, 2, 3]),
            (1, &[1, 2, 3]),
            (4, &[1, 3, 4]),
            (5, &[5]),
            (2, &[2]),
        ];
        for (units, kept) in requests {
            let entry = cache.get_or_build(units, build(units))?;
            entry.exec.launch(&f.stream)?;
            assert_all(&entry.handles, STEPS)?;
            assert_eq!(sorted_keys(&cache), kept);
            assert!(cache.statistics().bytes() <= budget);
        }
        let (needed, available) = (bytes(f, 18).to_string(), budget.to_string());
        refused(cache.get_or_build(6, build(6)), &[&needed, &available]);
        refused(cache.reserve(budget + 1), &[&available]);
        assert_eq!(sorted_keys(&cache), [2]);
        let statistics = cache.statistics();
        assert_eq!(
            (statistics.hits, statistics.misses, statistics.evictions),
            (1, 7, 5)
        );
        assert_eq!(statistics.entry_bytes, bytes(f, 2));
        Ok(())
    })
}

#[test]
fn an_update_cannot_grow_the_arena_past_the_budget() -> Result<()> {
    check_arenas(|f| {
        let (outs, (larger, path)) = (outputs(f, 3)?, f.graph());
        let mut cache = cache_of(f, bytes(f, 4), usize::MAX)?;
        let entry = cache.get_or_build(0, |path| chain(f, path, &outs[0]))?;
        chain(f, &path, &outs[2])?;
        assert!(matches!(
            entry.exec.update(&larger),
            Err(Error::OverBudget { .. })
        ));
        entry.exec.launch(&f.stream)?;
        assert_all(&outs[0], STEPS)
    })
}

#[test]
fn a_full_cache_drops_an_entry_after_its_launch() -> Result<()> {
    check(|f| {
        let (x, dropped, mut cache) =
            (f.ints(&[0])?, Counter::default(), cache_of(f, u64::MAX, 2)?);
        for key in [1, 2, 1, 3] {
            let entry = cache.get_or_build(key, |path| {
                path.graph().attach(dropped.guard());
                f.delay(path)?;
                f.affine(path, &x, 10, key as i32).map(drop)
            })?;
            entry.exec.launch(&f.stream)?;
        }
        assert_eq!((sorted_keys(&cache), dropped.get()), (vec![1, 3], 1));
        assert_eq!(x.read()?, [1213]);
        refused(cache_of::<()>(f, 0, 0), &["capacity", "at least 1"]);
        Ok(())
    })
}

#[test]
fn a_bucket_keeps_nothing_of_an_earlier_batch() -> Result<()> {
    check(|f| {
        let (buckets, total) = (Buckets::new([16, 8]), f.ints(&[-1])?);
        let (mut cache, mut staging) = (unlimited(f)?, Staging::new(&f.stream, 2)?);
        let batches = [&[1, 2, 3, 4, 5, 6, 7, 8][..], &[1; 5], &[], &[1; 9]];
        let mut replies = Vec::new();
        for batch in batches {
            let bucket = buckets.fit(batch.len())?;
            let entry = cache.get_or_build(bucket, |path| {
                let rows = f.device.buffer::<i32>(bucket)?;
                path.push(f.single("sum_span", (&total, rows.span()))?)?;
                Ok(rows)
            })?;
            staging.send_padded(&entry.handles, batch, 0)?;
            entry.exec.launch(&f.stream)?;
            replies.push(staging.receive(&total)?);
        }
        for (reply, sum) in replies.into_iter().zip([36, 5, 0, 9]) {
            assert_eq!(reply.wait()?, [sum]);
        }
        assert_eq!(sorted_keys(&cache), [8, 16]);
        refused(buckets.fit(17), &["17", "16"]);
        Ok(())
    })
}

#[test]
fn a_copy_that_is_empty_every_other_request_does_not_thrash_the_cache() -> Result<()> {
    check(|f| {
        let (x, to, from) = (f.ints(&[0])?, f.ints(&[0; 1024])?, f.ints(&[5; 1024])?);
        let (mut cache, replays) = (unlimited(f)?, repeats(f, 1000));
        for replay in 0..replays {
            let entry = cache.rebuild(0, |path| {
                (0..100).try_for_each(|_| f.add(path, &x, 1).map(drop))?;
                path.copy(&to, &from.slice(..replay as usize % 2 * 1024)?)
                    .map(drop)
            })?;
            entry.exec.launch(&f.stream)?;
        }
        assert_eq!(
            (x.read()?, to.read()?),
            (vec![100 * replays], vec![5; 1024])
        );
        let execs = cache.statistics().execs;
        assert!(execs.instantiations <= 2, "{execs:?}");
        assert_eq!(execs.instantiations + execs.updates, replays as u64);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_executable_of_a_cache_keeps_its_gpu_handle_to_itself() -> Result<()> {
    check(|f| {
        let (x, mut cache) = (f.ints(&[0])?, unlimited(f)?);
        let entry = cache.get_or_build(0, |path| f.add(path, &x, 1).map(drop))?;
        refused(entry.exec.raw(), &["shares its arena"]);
        Ok(())
    })
}
