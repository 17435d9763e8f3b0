//! The driver's handles.

use std::ptr;

use cuweft::driver::output;
use cuweft::driver::sys::CUgraphNodeType;
use cuweft::{CaptureMode, Ops, Result};

use super::{driver, raw_add};
use crate::fixture::{check, check_alone, refusal, refused};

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
