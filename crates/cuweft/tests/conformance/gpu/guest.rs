//! cuweft shares a process with other users of the driver, and with the driver's failures.

use std::thread;

use cuweft::driver::sys::CUresult;
use cuweft::{
    ArrayShape, CaptureMode, Comparison, Device, DeviceError, Error, Level, MemoryOp, Ops, Result,
    Sampling, Updated,
};

use super::{driver, gpu_only, raw_add};
use crate::awaiting::block_on;
use crate::fixture::{Fixture, check, check_alone, gate, refused};

/// One of everything that has to be freed, all of it used and idle.
fn everything(f: &Fixture) -> Result<impl Sized + use<>> {
    let own = Fixture::on(&f.device, f.level)?;
    let (graph, path) = own.graph();
    let output = path.alloc_filled::<i32>(1, 1)?;
    own.add(&path, &output, 1)?;
    let mut exec = own.run(&graph)?;
    let memory = (
        own.ints(&[0; 1 << 16])?,
        f.device.buffer::<u8>(100 << 20)?,
        f.device.pinned_buffer::<u8>(1 << 20)?,
        f.device.managed_buffer::<u8>(1 << 20)?,
    );
    let texture = f
        .device
        .array::<f32>(ArrayShape::Plane(64, 64))?
        .texture(&Sampling::default())?;
    Ok((
        exec.take_output(&output)?,
        memory,
        texture,
        f.device.event()?,
        exec,
        graph,
        own,
    ))
}

#[test]
#[ignore = "needs a GPU"]
fn dropping_allocating_and_reading_do_not_wait_for_unrelated_work() -> Result<()> {
    check_alone(|f| {
        let things = everything(f)?;
        let open = gate(&f.stream)?;
        drop(things);
        assert_eq!(f.ints(&[1, 2])?.read()?, [1, 2]);
        f.device.trim_graph_memory()?;
        assert!(!f.stream.is_idle()?);
        drop(open);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn nothing_that_cuweft_does_on_any_thread_breaks_a_global_capture() -> Result<()> {
    check_alone(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let churn = || {
            drop(everything(f)?);
            f.device.trim_graph_memory()?;
            f.device.synchronize()
        };
        let calls = |raw| {
            // SAFETY: the integer outlives the graph.
            unsafe { raw_add(f, raw, x.address()?, 1) }?;
            thread::scope(|scope| scope.spawn(churn).join().unwrap())?;
            churn()
        };
        // SAFETY: as above.
        path.capture_with(CaptureMode::Global, |stream| unsafe {
            stream.foreign(&[x.as_bytes()], calls)
        })?;
        f.run(&graph)?;
        assert_eq!(x.read()?, [1]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn memory_that_is_handed_out_again_is_zeros_and_too_much_is_refused() -> Result<()> {
    check(|f| {
        for _ in 0..3 {
            for buffer in [
                f.device.buffer::<u8>(777)?,
                f.device.pinned_buffer(777)?,
                f.device.managed_buffer(777)?,
            ] {
                assert_eq!(buffer.read()?, [0; 777]);
                buffer.write(&[77; 777])?;
            }
        }
        refused(
            f.device.buffer::<u8>(1 << 42),
            &["4398046511104 bytes", "OUT_OF_MEMORY"],
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn large_buffers_go_back_to_the_system_when_dropped_and_are_swapped_in_place() -> Result<()> {
    const BYTES: usize = 1 << 30;
    check_alone(|f| {
        let [from, first, second] = [(); 3].map(|()| f.device.buffer::<u8>(BYTES).unwrap());
        let (graph, path) = f.graph();
        let to = graph.view_param("to", &first);
        path.fill(&from, 9)?;
        path.copy(&to, &from)?;
        let mut exec = f.exec(&graph)?;
        let updated = exec.set(&to, &second)?;
        assert!(matches!(updated, Updated::InPlace { .. }), "{updated:?}");
        f.launch(&mut exec)?;
        assert_eq!(
            (
                first.slice(BYTES - 1..)?.read()?,
                second.slice(BYTES - 1..)?.read()?
            ),
            (vec![0], vec![9])
        );
        let address = second.address()?;
        drop((exec, second));
        // SAFETY: the call only asks about the address.
        let still_there = unsafe { driver().cuMemGetAddressRange_v2(&mut 0, &mut 0, address) };
        assert_eq!(
            still_there.map_err(|error| error.code()),
            Err(Some(CUresult::CUDA_ERROR_NOT_FOUND))
        );
        Ok(())
    })
}

/// The wait would refuse other tests' loads too, so it runs in a process of its own.
#[test]
#[ignore = "needs a GPU"]
fn a_load_behind_a_wait_for_a_word_is_refused_and_works_once_that_is_written() -> Result<()> {
    crate::process::in_own_process_with(&[], || {
        let f = Fixture::on(&Device::best()?, Level::None)?;
        let (word, other) = (f.ints(&[0])?.as_bytes(), f.device.stream()?);
        let load = || f.device.load_ptx(include_str!("../../kernels/reports.ptx"));
        f.stream.memory_ops([MemoryOp::Wait {
            word: word.clone(),
            comparison: Comparison::Equal,
            value: 1,
        }])?;
        refused(load(), &["waits for a semaphore or a word"]);
        other.memory_ops([MemoryOp::Write { word, value: 1 }])?;
        load()?;
        f.stream.synchronize()
    })
}

/// The fault ends CUDA for its process, so the test runs itself again in one of its own.
#[test]
#[ignore = "needs a GPU"]
fn a_fault_is_reported_by_the_wait_and_by_all_that_follows() -> Result<()> {
    crate::process::in_own_process_with(&[], fault_and_go_on)
}

fn fault_and_go_on() -> Result<()> {
    let f = Fixture::on(&Device::best()?, Level::None)?;
    let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
    f.delay(&path)?;
    path.push(gpu_only(&f, "write_nowhere", 1, ())?)?;
    f.add(&path, &x, 1)?;
    refused(
        block_on(f.exec(&graph)?.launch(&f.stream)?.into_future()),
        &["CUDA_ERROR_ILLEGAL_ADDRESS", "until the process restarts"],
    );
    refused(f.stream.synchronize(), &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    refused(x.read(), &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    assert!(matches!(
        f.ints(&[0]),
        Err(Error::Device(DeviceError::Lost(_)))
    ));
    Ok(())
}
