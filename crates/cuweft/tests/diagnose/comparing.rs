//! The written graph against its plan, and a capture against the eager code.

use cuweft::diagnose::{Cause, Divergence};
use cuweft::driver::Driver;
use cuweft::{AllocOptions, Graph, MemoryKind, Ops, Path, Result, Shape, Stream, View};

use crate::fixture::{Fixture, refused};

fn compare(f: &Fixture, graph: &Graph) -> Result<Option<Divergence>> {
    let mut exec = graph.instantiate(&f.device)?;
    println!("{}", exec.explain());
    exec.compare(&f.stream, &[])
}

/// The label, buffer, element and cause.
#[track_caller]
fn place(found: Option<Divergence>) -> (String, String, usize, Cause) {
    let found = found.expect("a difference");
    println!("{found}");
    let label = found.node.and_then(|node| node.label).unwrap_or_default();
    (label.to_string(), found.buffer, found.element, found.cause)
}

/// Adds `table[i + shift]` to `to[i]`, having promised to read only the table's lower half. So the
/// optimizer merges it with the node that writes that half, ahead of the node that writes the other.
fn reads_past_its_view(f: &Fixture, path: &Path, to: &View<i32>, shift: &View<i64>) -> Result<()> {
    let table = f.ints("table", &[0; 16])?;
    let (lower, upper) = (table.slice(..8)?, table.slice(8..)?);
    f.add(path, &lower, 1)?;
    // A launch attribute keeps it out of any merged kernel.
    let (affine, apart) = (f.module().kernel("affine")?, Shape::new(1, 8).priority(0));
    // SAFETY: each thread is given an element.
    unsafe { path.launch(&affine, apart, (&upper, &lower, 1000, 0)) }?;
    f.run(path, "add_shifted", 8, (to, &lower, shift))?
        .label("stray");
    Ok(())
}

#[test]
fn a_sound_graph_agrees_with_its_plan_and_memory_is_left_as_it_was() -> Result<()> {
    let f = Fixture::new()?;
    let (x, (graph, path)) = (f.ints("x", &[1, 2, 3])?, f.graph("sound")?);
    let amount = graph.param("amount", 1i32);
    let output = path.alloc::<i32>(3)?;
    f.run(&path, "add", 3, (&x, &amount))?;
    f.repeat(&path, 4, &x)?;
    f.affine(&path, [&output, &x], 2, 0)?;
    let mut exec = graph.instantiate(&f.device)?;
    exec.set(&amount, 5)?;
    assert_eq!(exec.compare(&f.stream, &[])?, None);
    assert_eq!(x.read()?, [1, 2, 3]);
    f.launch(&mut exec)?;
    assert_eq!(exec.take_output(&output)?.read()?, [20, 22, 24]);
    Ok(())
}

#[test]
fn a_broken_promise_is_traced_to_its_node_among_many_that_write_the_buffer() -> Result<()> {
    let f = Fixture::new()?;
    let (x, shift) = (f.ints("x", &[0; 8])?, f.device.buffer_from(&[3i64])?);
    let (graph, path) = f.graph("stray")?;
    (0..6).try_for_each(|_| f.add(&path, &x, 1).map(drop))?;
    reads_past_its_view(&f, &path, &x, &shift)?;
    (0..9).try_for_each(|_| f.add(&path, &x, 1).map(drop))?;
    let found = compare(&f, &graph)?;
    let details = found.as_ref().map(|found| (&*found.expected, found.count));
    assert_eq!(details, Some(("1006", 3)));
    assert_eq!(
        place(found),
        ("stray".into(), "buffer \"x\"".into(), 5, Cause::Plan)
    );
    assert_eq!(x.read()?, [0; 8]);
    shift.write(&[0])?;
    assert_eq!(compare(&f, &graph)?, None);
    Ok(())
}

#[test]
fn the_search_reaches_into_temporaries_loops_and_outputs() -> Result<()> {
    let f = Fixture::new()?;
    let (shift, (graph, path)) = (f.device.buffer_from(&[1i64])?, f.graph("deep")?);
    let (output, left) = (path.alloc::<i32>(8)?, path.alloc_filled(1, 3)?);
    let sum = path.alloc_filled(8, 0)?.named("sum");
    path.while_nonzero(&left, |body| {
        f.add(body, &sum, 1)?;
        reads_past_its_view(&f, body, &sum, &shift)?;
        f.add(body, &sum, 1)?;
        f.add(body, &left, -1)
    })?;
    f.affine(&path, [&output, &sum], 2, 0)?;
    drop((sum, left));
    let expected = ("stray".into(), "buffer \"sum\"".into(), 7, Cause::Plan);
    assert_eq!(place(compare(&f, &graph)?), expected);
    Ok(())
}

#[test]
fn a_node_that_differs_from_itself_is_not_blamed_on_the_plan() -> Result<()> {
    let f = Fixture::new()?;
    let (x, times) = (
        f.ints("x", &[0])?,
        f.device.buffer::<u64>(4)?.named("times"),
    );
    let (graph, path) = f.graph("clock")?;
    f.add(&path, &x, 1)?;
    f.run(&path, "read_clock", 1, (&times.slice(2..3)?,))?
        .label("clock");
    path.copy(&times.slice(..1)?, &times.slice(2..3)?)?;
    let expected = (
        "clock".into(),
        "buffer \"times\"".into(),
        2,
        Cause::Unrepeatable,
    );
    assert_eq!(place(compare(&f, &graph)?), expected);
    Ok(())
}

#[test]
fn reading_a_graph_buffer_before_it_is_written_is_not_blamed_on_the_plan() -> Result<()> {
    let f = Fixture::new()?;
    for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Managed] {
        let (x, (graph, path)) = (f.ints("x", &[0; 8])?, f.graph("unwritten")?);
        let options = AllocOptions {
            kind,
            ..AllocOptions::default()
        };
        let scratch = path.alloc_with::<i32>(8, &options)?;
        path.free(path.alloc_with::<i32>(0, &options)?)?;
        // Pinned, it keeps what each launch adds to it.
        scratch.address()?;
        f.add(&path, &scratch, 1000)?;
        path.fill(&scratch.slice(..5)?, 3)?;
        f.affine(&path, [&x, &scratch], 2, 0)?.label("reader");
        f.add(&path, &x, 1)?;
        path.free(scratch)?;
        let mut exec = graph.instantiate(&f.device)?;
        f.launch(&mut exec)?;
        let expected = ("reader".into(), "buffer \"x\"".into(), 5, Cause::Unwritten);
        assert_eq!(place(exec.compare(&f.stream, &[])?), expected, "{kind:?}");
    }
    Ok(())
}

#[test]
fn a_graph_with_managed_memory_in_a_body_can_be_compared() -> Result<()> {
    let f = Fixture::new()?;
    let (x, (graph, path)) = (f.ints("x", &[0; 8])?, f.graph("managed")?);
    let (left, kind) = (path.alloc_filled(1, 2)?, MemoryKind::Managed);
    path.while_nonzero(&left, |body| {
        let scratch = body.alloc_with::<i32>(
            8,
            &AllocOptions {
                kind,
                ..AllocOptions::default()
            },
        )?;
        f.affine(body, [&scratch, &x], 2, 1)?;
        f.affine(body, [&x, &scratch], 2, 1)?;
        body.free(scratch)?;
        f.add(body, &left, -1)
    })?;
    path.free(left)?;
    assert_eq!(compare(&f, &graph)?, None);
    Ok(())
}

#[test]
fn memory_behind_raw_pointers_has_to_be_listed() -> Result<()> {
    let f = Fixture::new()?;
    let (x, (graph, path)) = (f.ints("x", &[7])?, f.graph("raw")?);
    f.run(&path, "add", 1, (x.address()?, 1))?.label("raw");
    let mut exec = graph.instantiate(&f.device)?;
    refused(
        exec.compare(&f.stream, &[]),
        &["\"raw\"", "list that memory"],
    );
    assert_eq!(exec.compare(&f.stream, &[x.as_bytes()])?, None);
    assert_eq!(x.read()?, [7]);
    Ok(())
}

#[test]
fn the_eager_code_on_fresh_input_shows_a_kernel_that_escaped_the_capture() -> Result<()> {
    let f = Fixture::new()?;
    let [x, a, b, c] = ["x", "a", "b", "c"].map(|name| f.ints(name, &[0]));
    let (x, a, b, c, elsewhere) = (x?, a?, b?, c?, f.device.stream()?);
    // Raw addresses hide from cuweft what a library would hide.
    let doubling = (b.address()?, a.address()?, 2, 0);
    let step = |stream: &Stream, other: &Stream| {
        f.affine(stream, [&a, &x], 1, 1)?;
        f.run(other, "affine", 1, doubling)?;
        Ok(f.affine(stream, [&c, &b], 1, 1)?.label("last"))
    };
    let mut escaped =
        (f.stream.capture(|stream| step(stream, &elsewhere))?).instantiate(&f.device)?;
    let mut whole = (f.stream.capture(|stream| step(stream, stream))?).instantiate(&f.device)?;
    x.write(&[5])?;

    let found = escaped.compare_with_eager(&f.stream, &[], |stream| step(stream, &elsewhere))?;
    assert_eq!(found.as_ref().map(|found| &*found.expected), Some("12"));
    assert_eq!(
        place(found),
        ("last".into(), "buffer \"b\"".into(), 0, Cause::Escaped)
    );
    let found =
        whole.compare_with_eager(&f.stream, &[b.as_bytes()], |stream| step(stream, stream))?;
    assert_eq!(found, None);
    f.launch(&mut whole)?;
    assert_eq!(c.read()?, [13]);
    Ok(())
}

#[test]
fn the_eager_code_shows_a_value_that_the_capture_froze() -> Result<()> {
    let f = Fixture::new()?;
    let (x, y, mut rate) = (
        f.device.buffer::<f32>(2)?.named("x"),
        f.device.buffer(2)?,
        0.0,
    );
    let mut step = |stream: &Stream| {
        rate += 0.5;
        stream.fill(&x, rate)?.label("rate");
        stream.copy(&y, &x)
    };
    let mut exec = f.stream.capture(&mut step)?.instantiate(&f.device)?;
    let found = exec.compare_with_eager(&f.stream, &[], step)?;
    let text = found.as_ref().map(ToString::to_string).unwrap_or_default();
    assert!(
        text.contains("is 1.0 in the eager code, but 0.5 in the replay (2 elements differ)"),
        "{text}"
    );
    assert_eq!(
        place(found),
        ("rate".into(), "buffer \"x\"".into(), 0, Cause::Capture)
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn the_eager_code_shows_work_on_the_default_stream_of_a_gpu() -> Result<()> {
    let f = Fixture::new()?;
    let (a, b, c) = (f.ints("a", &[0])?, f.ints("b", &[0])?, f.ints("c", &[0])?);
    let (driver, to, from) = (Driver::system()?, b.address()?, a.address()?);
    let step = |stream: &Stream| {
        // SAFETY: both ends have four bytes, and this thread has the device's context.
        unsafe { driver.cuMemcpyAsync(to, from, 4, std::ptr::null_mut()) }?;
        Ok(stream.copy(&c, &b)?.label("last"))
    };
    let mut exec = f.stream.capture(step)?.instantiate(&f.device)?;
    a.write(&[5])?;
    let found = exec.compare_with_eager(&f.stream, &[], step)?;
    assert_eq!(
        place(found),
        ("last".into(), "buffer \"b\"".into(), 0, Cause::Escaped)
    );
    Ok(())
}
