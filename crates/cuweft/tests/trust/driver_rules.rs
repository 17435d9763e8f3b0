//! What cuweft must ask of a driver to stay sound, seen from a pretended one.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use cuweft::driver::Table;
use cuweft::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphEdgeData, CUgraphExec, CUgraphNode,
    CUgraphNodeParams, CUgraphNodeType as Type, CUresult, CUstream, CUstreamCaptureMode,
    CUstreamCaptureStatus,
};
use cuweft::{Device, Edge, EdgeKind, Error, Graph, Level, MemoryOp, Ops, Recorder, Result, Shape};
use cuweft_backend::Image;

use crate::fixture::{Counter, Fixture, refused};
use crate::watched_driver::{self, Fault, census, with_fault};
use crate::{in_own_process, pretend_driver};

pub(crate) const OK: CUresult = CUresult::CUDA_SUCCESS;

pub(crate) fn pretending(
    edit: impl FnOnce(&mut Table),
    test: impl Fn(&Fixture) -> Result<()>,
) -> Result<()> {
    in_own_process(|| {
        let mut table = pretend_driver::table();
        edit(&mut table);
        // SAFETY: the pretended driver gives real memory wherever the host touches it.
        let device = unsafe { watched_driver::open(table) }?;
        test(&Fixture::on(&device, Level::None)?)
    })
}

/// Runs a trial with its first call failing, then its second, and so on. It returns the function
/// that failed, and `wanted` must be among those.
fn with_each_fault(
    wanted: &str,
    trial: impl Fn(Fault) -> Result<Option<&'static str>>,
) -> Result<()> {
    let mut struck = Vec::new();
    while let Some(call) = trial(Fault {
        after: struck.len(),
        code: CUresult::CUDA_ERROR_UNKNOWN,
        lasts: false,
    })? {
        struck.push(call);
    }
    assert!(struck.contains(&wanted), "{struck:?}");
    Ok(())
}

#[test]
fn the_host_waits_for_work_that_a_failed_submission_could_not_follow() -> Result<()> {
    let trial = |f: &Fixture, fault| {
        let (x, other, over) = (f.ints(&[0])?, f.device.stream()?, Counter::default());
        f.stream.host(over.holder())?;
        f.stream.fill(&x, 1)?;
        let (_, struck) = with_fault(fault, || other.fill(&x, 2));
        x.write(&[3])?;
        // Either the driver was told of the order, or the host has seen the first stream finish.
        let is_ordered = matches!(struck, None | Some("cuMemsetD32Async")) || over.get() == 1;
        assert!(is_ordered, "{struck:?}");
        Ok(struck)
    };
    pretending(
        |_| (),
        |f| with_each_fault("cuStreamWaitEvent", |fault| trial(f, fault)),
    )
}

#[test]
fn work_on_the_cpu_does_not_hide_gpu_work_that_follows_pointers() -> Result<()> {
    let follow_pointer_to = |f: &Fixture, x: &cuweft::View<i32>| {
        let table = f.device.buffer_from(&[x.address()?])?;
        f.stream.push(f.single("add_through", (&table, 1))?)
    };
    pretending(
        |_| (),
        |gpu| {
            let (cpu, over) = (Fixture::on(&Device::cpu(0), gpu.level)?, Counter::default());
            let (on_gpu, on_cpu) = (gpu.device.pinned_buffer(1)?, cpu.ints(&[0])?);
            gpu.stream.host(over.holder())?;
            follow_pointer_to(gpu, &on_gpu)?;
            follow_pointer_to(&cpu, &on_cpu)?;
            let _lent = on_gpu.borrow_host()?;
            assert_eq!(over.get(), 1, "the borrow has waited for the GPU");
            follow_pointer_to(&cpu, &on_cpu)?;
            assert_eq!(on_cpu.read()?, [2]);
            Ok(())
        },
    )
}

#[test]
fn nothing_is_submitted_into_the_capture_of_a_shared_stream() -> Result<()> {
    unsafe extern "C" fn captures(_: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult {
        // SAFETY: cuweft passes a valid pointer.
        unsafe { status.write(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE) };
        OK
    }
    pretending(
        |table| table.cuStreamIsCapturing = Some(captures),
        |f| {
            // SAFETY: the pretended driver looks at no handle.
            let shared = unsafe { f.device.stream_from_raw(f.stream.raw()?, ()) }?;
            refused(shared.host(|| ()), &["other code is capturing"]);
            let (graph, path) = f.graph();
            let made = path.alloc_filled(1, 0)?;
            let output = f.run(&graph)?.take_output(&made)?;
            refused(shared.free(output), &["other code is capturing"]);
            Ok(())
        },
    )
}

#[test]
fn no_capture_begins_between_asking_whether_a_stream_captures_and_querying_it() -> Result<()> {
    static ASKED: Barrier = Barrier::new(2);
    static CAPTURES: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static IS_SLOW: Cell<bool> = const { Cell::new(false) });
    extern "C" fn captures(_: CUstream, _: *mut CUstreamCaptureStatus) -> CUresult {
        if IS_SLOW.take() {
            ASKED.wait();
            thread::sleep(Duration::from_millis(100));
        }
        OK
    }
    extern "C" fn begin(_: CUstream, _: CUstreamCaptureMode) -> CUresult {
        CAPTURES.fetch_add(1, Ordering::SeqCst);
        OK
    }
    extern "C" fn query(_: CUstream) -> CUresult {
        match CAPTURES.load(Ordering::SeqCst) {
            0 => OK,
            _ => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
        }
    }
    let edit = |table: &mut Table| {
        table.cuStreamIsCapturing = Some(captures);
        table.cuStreamBeginCapture_v2 = Some(begin);
        table.cuStreamQuery = Some(query);
    };
    pretending(edit, |f| {
        let mut recorder = Recorder::new(&f.stream)?;
        thread::scope(|scope| {
            let trimmed = scope.spawn(|| {
                IS_SLOW.set(true);
                f.device.trim_graph_memory()
            });
            ASKED.wait();
            // SAFETY: the step does nothing.
            let recorded = unsafe { recorder.record(|| Ok::<_, Error>(())) };
            refused(recorded, &["submitted nothing"]);
            trimmed.join().unwrap()
        })
    })
}

#[test]
fn an_output_is_freed_by_a_node_unless_that_fails() -> Result<()> {
    thread_local!(static FREES: RefCell<Vec<&'static str>> = const { RefCell::new(Vec::new()) });
    extern "C" fn launch(_: CUgraphExec, _: CUstream) -> CUresult {
        FREES.with_borrow_mut(|frees| frees.push("by a node"));
        OK
    }
    extern "C" fn free(_: u64, _: CUstream) -> CUresult {
        FREES.with_borrow_mut(|frees| frees.push("directly"));
        OK
    }
    let trial = |f: &Fixture, fault| {
        let (graph, path) = f.graph();
        let made = path.alloc_filled(1, 0)?;
        let output = f.run(&graph)?.take_output(&made)?;
        FREES.take();
        let (_, struck) = with_fault(fault, || drop(output));
        let way = match struck {
            None | Some("cuGraphDestroy" | "cuGraphExecDestroy" | "cuStreamSynchronize") => {
                "by a node"
            }
            Some(_) => "directly",
        };
        assert_eq!(FREES.take(), [way], "{struck:?}");
        // A drop leaves its failure for the next wait.
        let _ = f.stream.synchronize();
        Ok(struck)
    };
    let edit = |table: &mut Table| {
        table.cuGraphLaunch = Some(launch);
        table.cuMemFreeAsync = Some(free);
    };
    pretending(edit, |f| {
        with_each_fault("cuGraphInstantiateWithParams", |fault| trial(f, fault))
    })
}

#[test]
fn foreign_calls_that_would_wait_for_themselves_are_refused() -> Result<()> {
    pretending(
        |_| (),
        |f| {
            let (used, exposed, apart) = (f.ints(&[0])?, f.ints(&[0])?, f.ints(&[0])?);
            let other = f.device.stream()?;
            exposed.address()?;
            let calls = |_| {
                refused(f.stream.fill(&apart, 1), &["have not returned"]);
                refused(other.fill(&used, 1), &["have not returned"]);
                refused(exposed.read(), &["have not returned"]);
                other.fill(&apart, 1)?;
                apart.read()
            };
            // SAFETY: the calls submit nothing to the raw stream.
            unsafe { f.stream.foreign(&[used.as_bytes()], calls) }?;
            exposed.read().map(drop)
        },
    )
}

#[test]
fn what_the_drivers_graph_names_outlives_an_update_of_its_executable() -> Result<()> {
    pretending(
        |_| (),
        |f| {
            let (x, event) = (f.ints(&[0])?, f.device.event()?);
            let build = |f: &Fixture, event: &cuweft::Event| {
                let (graph, path) = f.graph();
                f.add(&path, &x, 1)?;
                path.record_event(event).map(|_| graph)
            };
            let held = || census(&f.device).map(|live| (live["modules"], live["events"]));
            let first = build(&Fixture::on(&f.device, f.level)?, &f.device.event()?)?;
            let mut exec = f.exec(&first)?;
            drop(first);
            exec.update_in_place(&build(f, &event)?)?;
            assert_eq!(held()?, (2, 2));
            drop(exec);
            assert_eq!(held()?, (1, 1));
            Ok(())
        },
    )
}

#[test]
fn alignment_is_that_of_the_address_in_memory_that_starts_anywhere() -> Result<()> {
    pretending(
        |_| (),
        |f| {
            // SAFETY: the pretended driver touches no device memory.
            let odd = unsafe { f.device.buffer_from_raw::<u8>(0x1001, 8, ()) }?;
            let store_at = |start| {
                let word = odd.window(start, 4)?;
                f.stream.memory_ops([MemoryOp::Write { word, value: 1 }])
            };
            refused(store_at(0), &["multiple of 4"]);
            store_at(3).map(drop)
        },
    )
}

#[test]
fn a_function_of_the_back_end_keeps_its_module() -> Result<()> {
    pretending(
        |_| (),
        |f| {
            let text = include_str!("../kernels/basic.ptx");
            let parsed = &Arc::new(cuweft_ptx::parse(text)?);
            // SAFETY: only a binary image carries a promise.
            let module = unsafe { cuweft_cuda::device(0)?.load(Image::Ptx { text, parsed }) }?;
            let function = module.kernel("add")?;
            drop(module);
            assert_eq!(census(&f.device)?["modules"], 2);
            drop(function);
            assert_eq!(census(&f.device)?["modules"], 1);
            Ok(())
        },
    )
}

#[test]
fn a_fill_that_is_off_never_reaches_its_view_whichever_call_of_an_update_fails() -> Result<()> {
    thread_local! {
        static TARGET: Cell<u64> = const { Cell::new(0) };
        static RUNS: Cell<bool> = const { Cell::new(true) };
    }
    unsafe extern "C" fn set(
        _: CUgraphExec,
        _: CUgraphNode,
        to: *mut CUgraphNodeParams,
    ) -> CUresult {
        // SAFETY: cuweft passes a valid pointer, and the only node is a fill.
        TARGET.set(unsafe { (*to).__bindgen_anon_1.memset.dst });
        OK
    }
    extern "C" fn switch(_: CUgraphExec, _: CUgraphNode, runs: u32) -> CUresult {
        RUNS.set(runs != 0);
        OK
    }
    let trial = |f: &Fixture, fault| {
        let (x, graph) = (f.device.buffer::<u8>(1 << 20)?, Graph::new());
        let len = graph.param("len", 1u32);
        let fill = graph.fill(&x.window(0, &len)?, 1)?;
        let mut exec = f.exec(&graph)?;
        RUNS.set(true);
        exec.set_enabled(&fill, false)?;
        let (_, struck) = with_fault(fault, || exec.edit().set(&len, 1 << 20)?.apply_in_place());
        assert!(!RUNS.get() || TARGET.get() != x.address()?, "{struck:?}");
        Ok(struck)
    };
    pretending(
        |table| {
            table.cuGraphExecNodeSetParams = Some(set);
            table.cuGraphNodeSetEnabled = Some(switch);
        },
        |f| with_each_fault("cuGraphNodeSetEnabled", |fault| trial(f, fault)),
    )
}

//  alloc ──► first ┄launch order┄► second ──► host
//                                      └────► free
#[test]
fn host_and_free_nodes_wait_for_a_kernel_that_an_early_edge_leaves_running() -> Result<()> {
    thread_local! {
        static INPUTS: RefCell<Vec<(Type, usize)>> = const { RefCell::new(Vec::new()) };
    }
    unsafe extern "C" fn add_node(
        node: *mut CUgraphNode,
        graph: CUgraph,
        inputs: *const CUgraphNode,
        edges: *const CUgraphEdgeData,
        count: usize,
        params: *mut CUgraphNodeParams,
    ) -> CUresult {
        let add = pretend_driver::table().cuGraphAddNode_v2.unwrap();
        // SAFETY: cuweft passes valid pointers.
        unsafe {
            INPUTS.with_borrow_mut(|list| list.push(((*params).type_, count)));
            add(node, graph, inputs, edges, count, params)
        }
    }
    pretending(
        |table| table.cuGraphAddNode_v2 = Some(add_node),
        |f| {
            let (lent, (graph, path)) = (f.device.pinned_buffer::<i32>(1)?, f.graph());
            let scratch = path.alloc::<i32>(2)?;
            let from = path.push(f.single("offset", (&lent, &scratch, 1))?)?;
            let to = f.add(&path, &scratch.slice(1..)?, 1)?;
            to.host_with(lent.reads(), |_| ())?;
            path.free(scratch)?;
            let kind = EdgeKind::LaunchOrder;
            // SAFETY: the kernels share no element.
            unsafe { graph.add_edges_of_any_kind([Edge { from, to, kind }]) }?;
            f.exec(&graph)?;
            for waiting in [
                Type::CU_GRAPH_NODE_TYPE_HOST,
                Type::CU_GRAPH_NODE_TYPE_MEM_FREE,
            ] {
                INPUTS.with_borrow(|list| assert!(list.contains(&(waiting, 2)), "{list:?}"));
            }
            Ok(())
        },
    )
}

#[test]
fn memory_is_not_released_under_its_zeroing_when_the_wait_for_that_fails() -> Result<()> {
    thread_local! {
        /// How many more times the stream will answer that it is busy.
        static BUSY: Cell<u32> = const { Cell::new(0) };
    }
    extern "C" fn zero(_: u64, _: u8, _: usize, _: CUstream) -> CUresult {
        BUSY.set(3);
        OK
    }
    extern "C" fn wait(_: CUstream) -> CUresult {
        BUSY.set(0);
        OK
    }
    extern "C" fn ask(_: CUstream) -> CUresult {
        match BUSY.replace(BUSY.get().saturating_sub(1)) {
            0 => OK,
            _ => CUresult::CUDA_ERROR_NOT_READY,
        }
    }
    let edit = |table: &mut Table| {
        table.cuMemsetD8Async = Some(zero);
        table.cuStreamSynchronize = Some(wait);
        table.cuStreamQuery = Some(ask);
    };
    pretending(edit, |f| {
        with_each_fault("cuStreamSynchronize", |fault| {
            let (_, struck) = with_fault(fault, || f.device.buffer::<u8>(8 << 20));
            assert_eq!(BUSY.get(), 0, "{struck:?}");
            Ok(struck)
        })
    })
}

#[test]
fn an_argument_that_the_assembler_has_moved_is_given_by_a_pointer_of_its_own() -> Result<()> {
    const PTX: &str = "
        .version 8.0 .target sm_75 .address_size 64
        .entry aligned_16(.param .u64 first, .param .align 16 .b8 wide[32]) { ret; }
        .entry aligned_32(.param .u64 first, .param .align 32 .b8 wide[32]) { ret; }";
    /// For sm_90, ptxas puts `wide` at offset 16 in both kernels.
    unsafe extern "C" fn place(
        _: CUfunction,
        index: usize,
        offset: *mut usize,
        bytes: *mut usize,
    ) -> CUresult {
        // SAFETY: cuweft passes valid pointers.
        unsafe { (*offset, *bytes) = [(0, 8), (16, 32)][index] };
        CUresult::CUDA_SUCCESS
    }
    thread_local!(static WIDE: RefCell<Vec<Option<[u8; 32]>>> = const { RefCell::new(Vec::new()) });
    unsafe extern "C" fn add_kernel(
        node: *mut CUgraphNode,
        graph: CUgraph,
        inputs: *const CUgraphNode,
        count: usize,
        params: *const CUDA_KERNEL_NODE_PARAMS,
    ) -> CUresult {
        let add = pretend_driver::table().cuGraphAddKernelNode_v2.unwrap();
        // SAFETY: cuweft passes valid pointers, and a list of arguments has one for each.
        unsafe {
            let each = std::ptr::NonNull::new((*params).kernelParams);
            let wide = each.map(|each| each.add(1).read().cast::<[u8; 32]>().read());
            WIDE.with_borrow_mut(|seen| seen.push(wide));
            add(node, graph, inputs, count, params)
        }
    }
    pretending(
        |table| {
            table.cuFuncGetParamInfo = Some(place);
            table.cuGraphAddKernelNode_v2 = Some(add_kernel);
        },
        |f| {
            let (module, (graph, path)) = (f.device.load_ptx(PTX)?, f.graph());
            for name in ["aligned_16", "aligned_32"] {
                // SAFETY: the kernels do nothing.
                unsafe { path.launch(&module.kernel(name)?, Shape::new(1, 1), (1u64, [7u8; 32])) }?;
            }
            f.exec(&graph)?;
            assert_eq!(WIDE.take(), [None, Some([7; 32])]);
            Ok(())
        },
    )
}
