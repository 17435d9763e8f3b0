//! Copies, fills, host nodes, events and memory operations.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};

use cuweft::{
    Comparison, Graph, HostCall, MemoryKind, MemoryOp, NodeParams, Ops, Result, Rows, Side, Strided,
};

use crate::fixture::{Counter, check, check_alone, refused};

#[test]
fn a_copy_passes_through_every_kind_of_memory_and_reads_back() -> Result<()> {
    check(|f| {
        let source = f.device.pinned_buffer::<u16>(3)?;
        let stops = [
            f.device.buffer(3)?,
            f.device.managed_buffer(3)?,
            f.device.buffer(3)?,
            f.device.pinned_buffer(3)?,
            f.device.pinned_buffer(3)?,
        ];
        let (graph, path) = f.graph();
        let first = path.copy(&stops[0], &source)?;
        stops
            .windows(2)
            .try_for_each(|pair| path.copy(&pair[1], &pair[0]).map(drop))?;
        let NodeParams::Copy { to, from, strided } = first.params()? else {
            panic!("not a copy")
        };
        assert_eq!(
            (to.kind(), from.kind(), from.len(), strided),
            (MemoryKind::Device, MemoryKind::Pinned, 6, None)
        );

        let mut exec = f.exec(&graph)?;
        source.borrow_host_mut()?.copy_from_slice(&[1, 2, 3]);
        exec.launch(&f.stream)?;
        assert_eq!(
            [&*stops[1].borrow_host()?, &*stops[4].borrow_host()?],
            [[1, 2, 3]; 2]
        );
        Ok(())
    })
}

#[test]
fn strided_copies_move_exactly_their_box() -> Result<()> {
    check(|f| {
        let from = f.device.buffer_from(&(0..60).collect::<Vec<u8>>())?;
        let (plane, block) = (f.device.buffer::<u8>(6)?, f.device.pinned_buffer::<u8>(12)?);
        let cube = |origin| Side {
            origin,
            pitch: 5,
            rows: 4,
        };
        let flat = Strided {
            extent: [3, 2, 1],
            to: Side {
                origin: [0; 3],
                pitch: 3,
                rows: 2,
            },
            from: cube([1, 2, 0]),
        };
        let deep = Strided {
            extent: [2, 2, 2],
            to: Side {
                origin: [1, 0, 0],
                pitch: 3,
                rows: 2,
            },
            from: cube([3, 1, 1]),
        };
        let graph = Graph::new();
        graph.copy_strided(&block, &from, deep.clone())?;
        f.run(&graph)?;
        f.stream.copy_strided(&plane, &from, flat)?;
        assert_eq!(plane.read()?, [11, 12, 13, 16, 17, 18]);
        assert_eq!(block.read()?, [0, 28, 29, 0, 33, 34, 0, 48, 49, 0, 53, 54]);
        assert!(
            matches!(graph.nodes()?[0].params()?, NodeParams::Copy { strided, .. } if strided == Some(deep))
        );
        Ok(())
    })
}

#[test]
fn interleaved_columns_of_one_buffer_may_be_copied_and_overlapping_ones_may_not() -> Result<()> {
    check(|f| {
        let x = f.device.buffer_from(&[1u8, 2, 0, 0, 3, 4, 0, 0])?;
        let column = |at| Side {
            origin: [at, 0, 0],
            pitch: 4,
            rows: 2,
        };
        let shift = |by| Strided {
            extent: [2, 2, 1],
            to: column(by),
            from: column(0),
        };
        refused(f.stream.copy_strided(&x, &x, shift(1)), &["overlap"]);
        refused(
            f.stream.copy_strided(&x, &x, shift(3)),
            &["5 bytes", "pitch of 4"],
        );
        f.stream.copy_strided(&x, &x, shift(2))?;
        assert_eq!(x.read()?, [1, 2, 1, 2, 3, 4, 3, 4]);
        Ok(())
    })
}

#[test]
fn fills_by_rows_skip_the_padding_and_read_back() -> Result<()> {
    check(|f| {
        let (bytes, shorts, words) = (
            f.device.buffer::<u8>(6)?,
            f.device.buffer::<u16>(6)?,
            f.device.buffer::<u32>(5)?,
        );
        let rows = |pitch| Rows {
            width: 2,
            height: 2,
            pitch,
        };
        let graph = Graph::new();
        graph.fill_rows(&bytes, 1, rows(3))?;
        graph.fill_rows(&shorts, 0x0102, rows(6))?;
        let node = graph.fill_rows(&words, 0x0102_0304, rows(12))?;
        refused(
            graph.fill_rows(&words, 0, rows(16)),
            &["needs 24 bytes", "has 20"],
        );
        let NodeParams::Fill {
            to,
            element,
            rows: read,
        } = node.params()?
        else {
            panic!("not a fill")
        };
        assert_eq!(
            (to, element.as_bytes(), read),
            (words.as_bytes(), &[4, 3, 2, 1][..], Some(rows(12)))
        );
        f.run(&graph)?;
        assert_eq!(bytes.read()?, [1, 1, 0, 1, 1, 0]);
        assert_eq!(shorts.read()?, [0x0102, 0x0102, 0, 0x0102, 0x0102, 0]);
        assert_eq!(
            words.read()?,
            [0x0102_0304, 0x0102_0304, 0, 0x0102_0304, 0x0102_0304]
        );
        Ok(())
    })
}

#[test]
fn a_fill_at_an_odd_offset_touches_only_its_view() -> Result<()> {
    check(|f| {
        let bytes = f.device.buffer::<u8>(10)?;
        f.stream
            .fill(&bytes.slice(1..9)?.cast::<[u8; 4]>()?, [1, 2, 3, 4])?;
        assert_eq!(bytes.read()?, [0, 1, 2, 3, 4, 1, 2, 3, 4, 0]);
        Ok(())
    })
}

#[test]
fn a_host_node_sits_between_two_kernels() -> Result<()> {
    check(|f| {
        let (x, failures, calls) = (
            f.device.pinned_buffer::<i32>(1)?,
            f.ints(&[0])?,
            Counter::default(),
        );
        let (graph, path) = f.graph();
        path.push(f.single("store", (&x, 42))?)?;
        let host = path.host_with(x.writes(), |x| x[0] += 1)?;
        path.push(f.single("expect", (&failures, &x, 43))?)?;
        path.host(calls.raiser())?;
        assert!(
            matches!(host.params()?, NodeParams::Host(call) if call.views() == [(x.as_bytes(), cuweft::Access::Write)])
        );
        let mut exec = f.exec(&graph)?;
        (0..5).try_for_each(|_| exec.launch(&f.stream).map(drop))?;
        assert_eq!(
            (failures.read()?, x.read()?, calls.get()),
            (vec![0], vec![43], 5)
        );
        Ok(())
    })
}

#[test]
fn c_functions_receive_their_pointer_or_their_copy_of_the_bytes() -> Result<()> {
    static TOTAL: AtomicU32 = AtomicU32::new(0);
    unsafe extern "C" fn add(amount: *mut c_void) {
        // SAFETY: both nodes pass a pointer to a `u32`.
        TOTAL.fetch_add(unsafe { *amount.cast::<u32>() }, Ordering::SeqCst);
    }
    check(|f| {
        static THREE: u32 = 3;
        let graph = Graph::new();
        // SAFETY: `add` only reads four bytes, of a static or of the node's copy.
        let calls = unsafe {
            [
                HostCall::from_raw(add, (&raw const THREE).cast_mut().cast()),
                HostCall::from_raw_with_bytes(add, &40u32.to_ne_bytes()),
            ]
        };
        calls
            .into_iter()
            .try_for_each(|call| graph.push(NodeParams::Host(call)).map(drop))?;
        f.run(&graph)?;
        assert_eq!(TOTAL.swap(0, Ordering::SeqCst), 43);
        Ok(())
    })
}

#[test]
fn event_nodes_order_two_graphs_and_read_back() -> Result<()> {
    check(|f| {
        let (event, calls, other) = (f.device.event()?, Counter::default(), f.device.stream()?);
        let (producer, consumer) = (Graph::new(), Graph::new());
        let record = f
            .delay(&producer)?
            .host(calls.raiser())?
            .record_event(&event)?;
        let wait = consumer.wait_event(&event)?;
        let seen = calls.clone();
        wait.host(move || assert_eq!(seen.get(), 1))?;
        assert!(matches!(record.params()?, NodeParams::RecordEvent(read) if read == event));
        assert!(matches!(wait.params()?, NodeParams::WaitEvent(read) if read == event));
        let (mut producer, mut consumer) = (f.exec(&producer)?, f.exec(&consumer)?);
        assert!(event.has_happened()?);
        producer.launch(&f.stream)?;
        consumer.launch(&other)?.wait()
    })
}

#[test]
fn memory_operations_write_and_wait_in_order_and_update() -> Result<()> {
    check(|f| {
        let (narrow, wide) = (
            f.device.buffer::<u32>(1)?,
            f.device.pinned_buffer::<u64>(1)?,
        );
        let steps = |value: u64| {
            let write = |word: cuweft::View<u8>, value| MemoryOp::Write { word, value };
            let wait = |word: cuweft::View<u8>, comparison, value| MemoryOp::Wait {
                word,
                comparison,
                value,
            };
            vec![
                write(narrow.as_bytes(), value),
                wait(narrow.as_bytes(), Comparison::Equal, value),
                // The comparison wraps, so a small word is at least the largest value.
                wait(narrow.as_bytes(), Comparison::AtLeast, u32::MAX.into()),
                wait(narrow.as_bytes(), Comparison::And, 4),
                wait(narrow.as_bytes(), Comparison::Nor, 1),
                MemoryOp::Barrier,
                write(wide.as_bytes(), value << 32),
                wait(wide.as_bytes(), Comparison::AtLeast, 1 << 32),
            ]
        };
        let graph = Graph::new();
        let node = graph.memory_ops(steps(6))?;
        assert!(matches!(node.params()?, NodeParams::MemoryOps(read) if read == steps(6)));
        let mut exec = f.run(&graph)?;
        assert_eq!((narrow.read()?, wide.read()?), (vec![6], vec![6 << 32]));
        exec.edit()
            .set_node(&node, NodeParams::MemoryOps(steps(12)))?
            .apply_in_place()?;
        f.launch(&mut exec)?;
        assert_eq!((narrow.read()?, wide.read()?), (vec![12], vec![12 << 32]));
        refused(
            graph.memory_ops(vec![MemoryOp::Barrier; 256]),
            &["256", "255"],
        );
        Ok(())
    })
}

#[test]
fn a_wait_on_memory_holds_a_graph_until_another_stream_writes() -> Result<()> {
    check_alone(|f| {
        let (flag, x, other) = (
            f.device.buffer::<u32>(1)?,
            f.ints(&[0])?,
            f.device.stream()?,
        );
        let graph = Graph::new();
        let wait = MemoryOp::Wait {
            word: flag.as_bytes(),
            comparison: Comparison::Equal,
            value: 1,
        };
        f.add(&graph.memory_ops([wait])?, &x, 1)?;
        let launch = f.exec(&graph)?.launch(&f.stream)?;
        assert!(!launch.is_done()?);
        other.memory_ops([MemoryOp::Write {
            word: flag.as_bytes(),
            value: 1,
        }])?;
        launch.wait()?;
        assert_eq!(x.read()?, [1]);
        Ok(())
    })
}

#[test]
fn memory_operations_reach_large_and_graph_buffers_and_refuse_outputs() -> Result<()> {
    check(|f| {
        let write = |word: &cuweft::View<u32>, value| MemoryOp::Write {
            word: word.as_bytes(),
            value,
        };
        let (large, (graph, path)) = (f.device.buffer::<u32>(3 << 20)?, f.graph());
        let (last, word) = (large.slice(large.len() - 1..)?, path.alloc::<u32>(1)?);
        path.memory_ops([write(&last, 5), write(&word, 6)])?;
        let output = f.run(&graph)?.take_output(&word)?;
        assert_eq!((last.read()?, output.read()?), (vec![5], vec![6]));
        refused(f.stream.memory_ops([write(&output, 7)]), &["not an output"]);
        Ok(())
    })
}

#[test]
fn a_copy_between_pinned_buffers_is_queued_like_any_other() -> Result<()> {
    check_alone(|f| {
        let [first, second, third] = [(); 3].map(|()| f.device.pinned_buffer::<u8>(4).unwrap());
        first.write(&[1, 2, 3, 4])?;
        let column = |x| Side {
            origin: [x, 0, 0],
            pitch: 2,
            rows: 2,
        };
        let open = crate::fixture::gate(&f.stream)?;
        f.stream.copy(&second, &first)?;
        f.stream.copy_strided(
            &third,
            &second,
            Strided {
                extent: [1, 2, 1],
                to: column(0),
                from: column(1),
            },
        )?;
        drop(open);
        assert_eq!(third.read()?, [2, 0, 4, 0]);
        Ok(())
    })
}

#[test]
fn a_flush_runs_or_is_refused_as_something_that_the_device_lacks() -> Result<()> {
    check(|f| {
        let (word, graph) = (f.device.buffer::<u32>(1)?, Graph::new());
        graph.memory_ops([
            MemoryOp::Flush,
            MemoryOp::Write {
                word: word.as_bytes(),
                value: 9,
            },
        ])?;
        match f.run(&graph) {
            Err(lacking) if f.device.is_gpu() => {
                refused(Err::<(), _>(lacking), &["flushing remote writes"])
            }
            ran => assert_eq!(ran.and_then(|_| word.read())?, [9]),
        }
        Ok(())
    })
}
