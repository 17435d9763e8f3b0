//! Planted bugs. Each must be reported by name, and must pass once it is fixed.

use cuweft::{Buffer, Checking, Checks, Device, Graph, Module, Ops, Path, Result, Shape, View};

const WORDS: usize = 256;

struct Bench {
    device: Device,
    module: Module,
    graph: Graph,
    path: Path,
    /// Holds each word's own index.
    input: Buffer<i32>,
    out: Buffer<i32>,
    fixed: bool,
}

impl Bench {
    fn new(fixed: bool) -> Result<Self> {
        let device = Device::cpu(40);
        device.set_checks(Checks {
            checking: Checking::AsWritten,
            step_limit: Some(100_000),
        })?;
        let graph = Graph::new();
        Ok(Self {
            module: device.load_ptx(include_str!("planted.ptx"))?,
            path: graph.path(&device),
            input: device
                .buffer_from(&Vec::from_iter(0..WORDS as i32))?
                .named("in"),
            out: device.buffer(WORDS)?.named("out"),
            device,
            graph,
            fixed,
        })
    }

    fn buffer(&self) -> Result<Buffer<i32>> {
        self.device.buffer(WORDS)
    }

    fn launch(
        &self,
        on: &Path,
        name: &str,
        out: impl cuweft::KernelArg,
        input: impl cuweft::KernelArg,
    ) -> Result<()> {
        let (kernel, args) = (
            self.module.kernel(name)?,
            (out, input, i32::from(self.fixed)),
        );
        // SAFETY: the CPU device stops a kernel at its first stray access.
        unsafe { on.launch(&kernel, Shape::new(4, 64), args) }.map(drop)
    }

    /// Builds two branches, with an edge from the first to the second only once that is fixed.
    fn branches(
        &self,
        first: impl Fn(&Path) -> Result<()>,
        second: impl Fn(&Path) -> Result<()>,
    ) -> Result<()> {
        let other = self.path.fork();
        first(&self.path)?;
        if self.fixed {
            other.wait_for(&self.path)?;
        }
        second(&other)?;
        self.path.wait_for(&other)
    }
}

/// Checks that the report holds all that is `expected`, and that the fixed program draws none.
#[track_caller]
fn caught(build: impl Fn(&Bench) -> Result<()>, expected: &[&str]) {
    let run = |fixed| {
        let bench = Bench::new(fixed)?;
        build(&bench)?;
        bench
            .graph
            .instantiate(&bench.device)?
            .launch(&bench.device.stream()?)?
            .wait()
    };
    let report = run(false)
        .expect_err(&format!("no report of {expected:?}"))
        .to_string();
    for part in expected {
        assert!(report.contains(part), "{part:?} is not in: {report}");
    }
    run(true).unwrap();
}

#[test]
fn bugs_within_a_kernel() {
    for (kernel, expected) in [
        (
            "write_past_the_end",
            "thread (63, 0, 0) of block (3, 0, 0): out-of-bounds access: 4 bytes at offset 1024 of `out`",
        ),
        (
            "read_before_the_start",
            "out-of-bounds access: 4 bytes at offset -4 of `in`",
        ),
        (
            "shared_overrun",
            "out-of-bounds access: 4 bytes at offset 256 of `_ZZ14shared_overrunE4tile`",
        ),
        (
            "local_overrun",
            "out-of-bounds access: 4 bytes at offset 64 of local memory",
        ),
        (
            "misaligned_vector",
            "misaligned access: 16 bytes at offset 4 of `in`",
        ),
        (
            "heap_after_free",
            "use after free: 4 bytes at offset 0 of memory from `malloc`",
        ),
        ("barrier_expects_too_many", "a barrier can never complete"),
        (
            "shuffle_across_a_barrier",
            "a warp's synchronization can never complete",
        ),
        (
            "runaway_loop",
            "the step limit of 100000 instructions was reached",
        ),
        (
            "uninitialized_shared",
            "read of uninitialized memory at offset 0 of `_ZZ20uninitialized_sharedE4bins`",
        ),
        (
            "read_without_barrier",
            "nothing orders this read and the write at PTX line",
        ),
        (
            "reuse_without_barrier",
            "nothing orders this write and the read at PTX line",
        ),
        (
            "warp_assumed_in_step",
            "thread (1, 0, 0) of block (0, 0, 0)",
        ),
        (
            "warp_barrier_for_a_block",
            "thread (32, 0, 0) of block (0, 0, 0)",
        ),
        (
            "sum_without_atomics",
            "block (1, 0, 0): race on offset 0 of `out`",
        ),
        (
            "shift_in_place",
            "race on offset 256 of `out` (1024 bytes): nothing orders this write and the read",
        ),
        (
            "bytes_overlap",
            "race on offset 0 of `out` (1024 bytes): nothing orders this write and the write",
        ),
        (
            "last_block_without_fence",
            "block (3, 0, 0): race on offset",
        ),
    ] {
        let named = format!("kernel `{kernel}`, PTX line");
        caught(
            |b| b.launch(&b.path, kernel, &b.out, &b.input),
            &[&named, expected],
        );
    }
}

#[test]
fn a_stale_pointer_to_a_dropped_buffer() {
    let stale = |b: &Bench| {
        let old = b.buffer()?.named("old");
        let address = old.address()?;
        if b.fixed {
            b.graph.attach(old);
        }
        b.launch(&b.path, "copy", &b.out, address)
    };
    caught(stale, &["use after free: 4 bytes at offset 0 of `old`"]);
}

#[test]
fn an_overrun_from_one_graph_buffer_into_the_next() {
    let overrun = |b: &Bench| {
        let [first, second] = [
            b.path.alloc::<i32>(WORDS)?.named("first"),
            b.path.alloc(WORDS)?,
        ];
        b.launch(&b.path, "write_past_the_end", &first, &second)
    };
    caught(overrun, &["offset 1024 of `first`"]);
}

#[test]
fn memory_without_a_name_is_described_without_backticks() {
    let ordinary = |b: &Bench| b.launch(&b.path, "write_past_the_end", &b.buffer()?, &b.input);
    caught(ordinary, &["offset 1024 of the buffer of 256 "]);
    let temporary = |b: &Bench| {
        let temporary = b.path.alloc::<i32>(WORDS)?;
        b.launch(&b.path, "write_past_the_end", &temporary, &b.input)
    };
    caught(temporary, &["offset 1024 of buffer #"]);
}

#[test]
fn a_graph_buffer_that_is_only_partly_written() {
    let partial = |b: &Bench| {
        let [first, second] = [
            b.path.alloc::<i32>(WORDS)?,
            b.path.alloc(WORDS)?.named("second"),
        ];
        b.path
            .fill(&first.slice(..if b.fixed { WORDS } else { 200 })?, 1)?;
        b.path.copy(&second, &first)?;
        b.launch(&b.path, "copy", &b.out, &second)
    };
    caught(
        partial,
        &[
            "thread (8, 0, 0) of block (3, 0, 0): read of uninitialized memory at offset 800 of `second`",
        ],
    );
}

/// scatter ─?─► gather, in either order of running. Which words they touch depends on data.
#[test]
fn a_missing_edge_is_found_whichever_node_runs_first() {
    let write = |b: &Bench, on: &Path| b.launch(on, "scatter", &b.out, &b.input);
    let read = |b: &Bench, on: &Path| b.launch(on, "gather", &b.buffer()?, &b.out);
    let expected = [
        "race on offset 0 of `out`",
        "the write by kernel node",
        "(scatter,",
        "the read by kernel node",
        "(gather,",
        "PTX line",
    ];
    caught(
        |b| b.branches(|on| write(b, on), |on| read(b, on)),
        &expected,
    );
    caught(
        |b| b.branches(|on| read(b, on), |on| write(b, on)),
        &expected,
    );
}

/// gather ─?─► gather ──► scatter: the write follows only the later of two readers.
#[test]
fn a_write_must_follow_every_reader() {
    let readers = |b: &Bench| {
        let read = |on: &Path| b.launch(on, "gather", &b.buffer()?, &b.out);
        b.branches(read, |on| {
            read(on).and_then(|()| b.launch(on, "scatter", &b.out, &b.input))
        })
    };
    caught(
        readers,
        &["race on offset 0 of `out`", "the read by kernel node"],
    );
}

#[test]
fn a_fill_races_with_a_kernel_and_the_thread_is_named() {
    let clear = |b: &Bench| {
        let tail: View<i32> = b.out.slice(70..)?;
        b.branches(
            |on| on.fill(&tail, 0).map(drop),
            |on| b.launch(on, "scatter", &b.out, &b.input),
        )
    };
    caught(
        clear,
        &[
            "race on offset 280 of `out`",
            "fill node",
            "thread (6, 0, 0) of block (1, 0, 0)",
        ],
    );
}

#[test]
fn a_loop_body_races_with_a_node_beside_the_loop() {
    let beside = |b: &Bench| {
        let running = b.device.buffer_from(&[1u32])?;
        let body = |body: &Path| {
            b.launch(body, "scatter", &b.out, &b.input)?;
            body.fill(&running, 0)
        };
        b.branches(
            |on| on.while_nonzero(&running, body).map(drop),
            |on| on.copy(&*b.buffer()?, &b.out).map(drop),
        )
    };
    caught(
        beside,
        &[
            "race on offset 0 of `out`",
            "(scatter,",
            "the read by copy node",
        ],
    );
}

/// count ═╦═?═► gather
/// count ═╝        Unordered atomics are no race, but a plain read of their sum is.
#[test]
fn atomics_may_be_unordered_but_their_reader_may_not() {
    let counted = |b: &Bench| {
        let count_twice = |on: &Path| {
            let beside = on.fork();
            b.launch(on, "count", &b.out, &b.input)?;
            b.launch(&beside, "count", &b.out, &b.input)?;
            on.wait_for(&beside)
        };
        b.branches(count_twice, |on| {
            b.launch(on, "gather", &b.buffer()?, &b.out)
        })
    };
    caught(
        counted,
        &["race on offset 0 of `out`", "(count,", "(gather,"],
    );
}
