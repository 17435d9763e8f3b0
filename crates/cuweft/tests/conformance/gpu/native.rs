//! The driver's handles.

use std::ptr;

use cuweft::driver::output;
use cuweft::driver::sys::{CUgraphNodeType, CUstreamCaptureMode};
use cuweft::{CaptureMode, Ops, Result, Shape};

use super::{driver, raw_add};
use crate::fixture::{Counter, check, check_alone, refusal, refused};

#[test]
#[ignore = "needs a GPU"]
fn raw_handles_are_the_primary_context_and_our_stream_and_event() -> Result<()> {
    check_alone(|f| {
        let (driver, x, event) = (driver(), f.ints(&[1])?, f.device.event()?);
        // SAFETY: the handles are live, and the work is over before anything is dropped.
        unsafe {
            let ordinal = f.device.id().ordinal.into();
            let primary = output(|context| driver.cuDevicePrimaryCtxRetain(context, ordinal))?;
            assert_eq!(f.device.raw_context()?, primary);
            f.delay(&f.stream)?;
            f.affine(&f.stream, &x, 10, 0)?;
            raw_add(f, f.stream.raw()?, x.address()?, 5)?;
            driver.cuEventRecord(event.raw()?, f.stream.raw()?)?;
        }
        event.synchronize()?;
        assert_eq!(x.read()?, [15]);
        refused(
            f.device.begin_capture(CaptureMode::Relaxed)?.raw(),
            &["raw handle"],
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_executable_whose_handle_is_out_changes_only_in_place() -> Result<()> {
    check(|f| {
        let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
        let amount = graph.param("amount", 1i32);
        path.push(f.single("add", (&x, &amount))?)?;
        let mut exec = f.exec(&graph)?;
        let raw = exec.raw()?;
        exec.set(&amount, 7)?;
        path.fill(&x, 0)?;
        refusal(exec.update(&graph));
        // SAFETY: the handles are live, and the work is over before anything is dropped.
        unsafe {
            driver().cuGraphLaunch(raw, f.stream.raw()?)?;
            driver().cuStreamSynchronize(f.stream.raw()?)?;
        }
        assert_eq!((exec.raw()?, x.read()?), (raw, vec![7]));
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn an_export_has_the_nodes_as_written_and_runs_through_the_driver_alone() -> Result<()> {
    check(|f| {
        let (driver, x, (graph, path)) = (driver(), f.ints(&[0])?, f.graph());
        let scratch = path.alloc::<i32>(1)?;
        let written = [
            (
                scratch.node(),
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            ),
            (
                path.fill(&scratch, 4)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            ),
            (
                f.add(&path, &scratch, 1)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            ),
            (
                f.add(&path, &scratch, 1)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            ),
            (
                path.copy(&x, &scratch)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMCPY,
            ),
            (
                path.free(scratch)?,
                CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE,
            ),
        ];
        let export = graph.export(&f.device)?;
        // SAFETY: the handles are live, and the executable is destroyed before the export.
        unsafe {
            assert_eq!(
                output(|count| driver.cuGraphGetNodes(export.raw(), ptr::null_mut(), count))?,
                written.len()
            );
            for (node, expected) in &written {
                let mut found = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                driver.cuGraphNodeGetType(export.raw_node(node)?, &mut found)?;
                assert_eq!(found, *expected);
            }
            refused(export.raw_node(&path.empty()?), &["is not in"]);
            graph.dispose();
            let exec = output(|exec| driver.cuGraphInstantiateWithFlags(exec, export.raw(), 0))?;
            driver.cuGraphLaunch(exec, f.stream.raw()?)?;
            driver.cuStreamSynchronize(f.stream.raw()?)?;
            driver.cuGraphExecDestroy(exec)?;
        }
        assert_eq!(x.read()?, [6]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn raw_memory_streams_and_functions_are_taken_in_and_their_owners_kept() -> Result<()> {
    check_alone(|f| {
        // Other objects of ours stand in for those of another library.
        let (memory, their_stream, function) = (
            f.ints(&[1, 2])?,
            f.device.stream()?,
            f.module.kernel("add")?,
        );
        let (address, drops, (graph, path)) = (memory.address()?, Counter::default(), f.graph());
        // SAFETY: each owner keeps its object, which is not used otherwise, and the kernel keeps within x.
        let (x, stream) = unsafe {
            refused(
                f.device.buffer_from_raw::<i32>(address + 1, 1, ()),
                &["cannot start at address"],
            );
            refused(f.device.buffer_from_raw::<i32>(0, 1, ()), &["address 0x0"]);
            let x = f
                .device
                .buffer_from_raw::<i32>(address + 4, 1, (memory, drops.guard()))?;
            let add = f
                .device
                .kernel_from_raw(function.raw()?, (function, drops.guard()))?;
            path.launch(&add, Shape::new(1, 1), (&x, 40))?;
            (
                x,
                f.device
                    .stream_from_raw(their_stream.raw()?, their_stream)?,
            )
        };
        f.exec(&graph)?.launch(&stream)?;
        assert_eq!((x.read()?, drops.get()), (vec![42], 0));
        drop((x, stream, graph, path));
        f.device.synchronize()?;
        assert_eq!(drops.get(), 2);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_raw_graph_is_taken_in_between_nodes_of_ours() -> Result<()> {
    check_alone(|f| {
        let (driver, x, (graph, path)) = (driver(), f.ints(&[0])?, f.graph());
        path.fill(&x, 3)?;
        // SAFETY: the graph is new, and its kernels touch one integer.
        unsafe {
            let stream = f.stream.raw()?;
            driver.cuStreamBeginCapture_v2(
                stream,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            )?;
            (0..2).try_for_each(|_| raw_add(f, stream, x.address()?, 2))?;
            path.import_raw(
                output(|raw| driver.cuStreamEndCapture(stream, raw))?,
                &[x.as_bytes()],
            )?;
            path.import_raw(output(|raw| driver.cuGraphCreate(raw, 0))?, &[])?;
        }
        f.affine(&path, &x, 10, 0)?;
        f.run(&graph)?;
        assert_eq!((graph.len(), x.read()?), (4, vec![70]));
        Ok(())
    })
}
