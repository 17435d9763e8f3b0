//! A GPU that has faulted, or whose work waits for the host, seen from a pretended driver.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use cuweft::diagnose::Mode;
use cuweft::driver::sys::{CUevent, CUfunction, CUlaunchConfig, CUresult, CUstream};
use cuweft::driver::{Driver, Table};
use cuweft::{Comparison, Error, ExecOptions, Graph, MemoryOp, Ops, Result};

use crate::driver_rules::{OK, pretending};
use crate::fixture::refused;

#[test]
fn a_fault_that_a_raw_call_finds_ends_the_gpu_too() -> Result<()> {
    extern "C" fn faulted() -> CUresult {
        CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
    }
    pretending(
        |table| table.cuCtxSynchronize = Some(faulted),
        |f| {
            // SAFETY: the call takes no arguments.
            let found = unsafe { Driver::system()?.cuCtxSynchronize() };
            refused(
                found.map_err(Error::from),
                &["cuCtxSynchronize", "unusable"],
            );
            refused(f.ints(&[0]), &["cuCtxSynchronize", "unusable"]);
            Ok(())
        },
    )
}

#[test]
fn a_fault_is_not_pinned_on_one_of_two_nodes_that_were_running() -> Result<()> {
    static WORDS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];
    unsafe extern "C" fn next_word(to: *mut *mut c_void, _: usize, _: c_uint) -> CUresult {
        static GIVEN: AtomicUsize = AtomicUsize::new(0);
        let word = &WORDS[GIVEN.fetch_add(1, Ordering::SeqCst)];
        // SAFETY: cuweft passes a valid pointer, and pins one word for each executable.
        unsafe { to.write(word.as_ptr().cast()) };
        OK
    }
    extern "C" fn faulted(_: CUstream) -> CUresult {
        match WORDS[0].load(Ordering::SeqCst) {
            0 => OK,
            _ => CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
        }
    }
    let edit = |table: &mut Table| {
        table.cuMemHostAlloc = Some(next_word);
        table.cuStreamSynchronize = Some(faulted);
    };
    pretending(edit, |f| {
        let options = ExecOptions {
            mode: Mode::Locate,
            ..ExecOptions::default()
        };
        let other = f.device.stream()?;
        for (label, stream) in [("left", &f.stream), ("right", &other)] {
            let (x, graph) = (f.ints(&[0])?, Graph::new());
            f.add(&graph, &x, 1)?.label(label);
            let mut exec = graph.instantiate_with(&f.device, &options)?;
            (0..2).try_for_each(|_| exec.launch(stream).map(drop))?;
        }
        // The probe before each graph's first node has run.
        WORDS
            .iter()
            .for_each(|word| word.store(1, Ordering::SeqCst));
        refused(other.synchronize(), &["2 nodes", "\"left\"", "\"right\""]);
        Ok(())
    })
}

#[test]
fn code_is_not_loaded_behind_work_that_waits_for_a_word() -> Result<()> {
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn query(_: CUevent) -> CUresult {
        match IS_HELD.load(Ordering::SeqCst) {
            true => CUresult::CUDA_ERROR_NOT_READY,
            false => OK,
        }
    }
    pretending(
        |table| table.cuEventQuery = Some(query),
        |f| {
            let (x, flag, graph) = (f.ints(&[0])?, f.ints(&[0])?, Graph::new());
            let load = || f.device.load_ptx(include_str!("../kernels/reports.ptx"));
            let wait = MemoryOp::Wait {
                word: flag.as_bytes(),
                comparison: Comparison::Equal,
                value: 1,
            };
            graph.memory_ops([wait.clone()])?;
            let (mut exec, (chain, path)) = (f.exec(&graph)?, f.graph());
            (0..2).try_for_each(|_| f.add(&path, &x, 1).map(drop))?;

            IS_HELD.store(true, Ordering::SeqCst);
            f.add(&f.stream, &x, 1)?;
            load()?;
            exec.launch(&f.stream)?;
            refused(load(), &["waits for a semaphore or a word"]);
            let report = chain.instantiate(&f.device)?.explain().to_string();
            assert!(report.contains("a semaphore or a word"), "{report}");

            let release_soon = || {
                thread::spawn(|| {
                    thread::sleep(Duration::from_millis(20));
                    IS_HELD.store(false, Ordering::SeqCst);
                })
            };
            let loads_once_released = || {
                release_soon();
                load().inspect(|_| assert!(!IS_HELD.load(Ordering::SeqCst)))
            };
            // A refusal is not held against the next try.
            loads_once_released()?;

            f.stream.synchronize()?;
            IS_HELD.store(true, Ordering::SeqCst);
            f.stream.memory_ops([wait.clone()])?;
            let module = loads_once_released()?;

            f.stream.synchronize()?;
            IS_HELD.store(true, Ordering::SeqCst);
            f.stream.memory_ops([wait])?;
            release_soon();
            module.kernel("twice")?;
            assert!(!IS_HELD.load(Ordering::SeqCst));
            Ok(())
        },
    )
}

#[test]
fn long_work_after_a_wait_that_is_over_does_not_refuse_a_load() -> Result<()> {
    static HAS_LAUNCHED: AtomicBool = AtomicBool::new(false);
    static EVENT_FOLLOWS_KERNEL: AtomicBool = AtomicBool::new(false);
    type Pointers = *mut *mut c_void;
    extern "C" fn launch(
        _: *const CUlaunchConfig,
        _: CUfunction,
        _: Pointers,
        _: Pointers,
    ) -> CUresult {
        HAS_LAUNCHED.store(true, Ordering::SeqCst);
        OK
    }
    extern "C" fn record(_: CUevent, _: CUstream) -> CUresult {
        EVENT_FOLLOWS_KERNEL.store(HAS_LAUNCHED.load(Ordering::SeqCst), Ordering::SeqCst);
        OK
    }
    // Only the kernel never ends.
    extern "C" fn query(_: CUevent) -> CUresult {
        match EVENT_FOLLOWS_KERNEL.load(Ordering::SeqCst) {
            true => CUresult::CUDA_ERROR_NOT_READY,
            false => OK,
        }
    }
    let edit = |table: &mut Table| {
        table.cuLaunchKernelEx = Some(launch);
        table.cuEventRecord = Some(record);
        table.cuEventQuery = Some(query);
    };
    pretending(edit, |f| {
        let (x, flag) = (f.ints(&[0])?, f.ints(&[1])?);
        f.stream.memory_ops([MemoryOp::Wait {
            word: flag.as_bytes(),
            comparison: Comparison::Equal,
            value: 1,
        }])?;
        f.add(&f.stream, &x, 1)?;
        (f.device.load_ptx(include_str!("../kernels/reports.ptx"))).map(drop)
    })
}
