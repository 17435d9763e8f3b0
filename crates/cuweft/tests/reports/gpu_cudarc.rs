//! cudarc, with its default settings, beside cuweft.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DevicePtr, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use cuweft::{CaptureMode, Device, NodeKind, Ops, Result, SharedStream};

use crate::fixture::{Fixture, check_alone, refused};

const ONE_THREAD: LaunchConfig = LaunchConfig {
    grid_dim: (1, 1, 1),
    block_dim: (1, 1, 1),
    shared_mem_bytes: 0,
};

/// A cudarc program with two streams, which turns its event tracking on.
struct Program {
    context: Arc<CudaContext>,
    streams: [Arc<CudaStream>; 2],
    add: CudaFunction,
    churn: CudaFunction,
}

impl Program {
    fn new(f: &Fixture) -> Result<Self> {
        let context = CudaContext::new(f.device.id().ordinal.into())?;
        let module = context.load_module(Ptx::from_src(include_str!("../kernels/basic.ptx")))?;
        let (add, churn) = (module.load_function("add")?, module.load_function("churn")?);
        Ok(Self {
            streams: [context.new_stream()?, context.new_stream()?],
            context,
            add,
            churn,
        })
    }

    /// Keeps a stream busy for some milliseconds, so that unordered work would overtake.
    fn delay(&self, stream: &Arc<CudaStream>) -> Result<()> {
        let mut state = stream.alloc_zeros::<u32>(1)?;
        // SAFETY: the kernel touches one integer.
        unsafe {
            stream
                .launch_builder(&self.churn)
                .arg(&mut state)
                .arg(&1_000_000u32)
                .launch(ONE_THREAD)
        }?;
        Ok(())
    }

    fn finish(self) -> Result<()> {
        assert!(self.context.is_managing_stream_synchronization());
        self.streams[0].alloc_zeros::<i32>(1)?;
        self.context.synchronize()?;
        Ok(self.context.check_err()?)
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cudarc_code_is_captured_and_replayed_with_event_tracking_left_on() -> Result<()> {
    check_alone(|f| {
        let program = Program::new(f)?;
        let [first, second] = &program.streams;
        let (reader, replayer) = (SharedStream::new(first)?, SharedStream::new(second)?);
        let mut x = first.alloc_zeros::<i32>(1)?;
        program.delay(first)?;
        // SAFETY: the kernel touches one integer.
        unsafe {
            first
                .launch_builder(&program.add)
                .arg(&mut x)
                .arg(&1)
                .launch(ONE_THREAD)
        }?;
        let x = replayer.adopt(x)?;

        let capture = replayer.begin_capture(CaptureMode::Global)?;
        // SAFETY: the kernels touch x and memory of their own, and the program outlives the graph.
        unsafe {
            capture.cudarc(&[x.as_bytes()], |scope| {
                program.delay(scope.stream())?;
                let mut x = scope.slice(&x)?;
                Ok(scope
                    .stream()
                    .launch_builder(&program.add)
                    .arg(&mut x.as_view_mut())
                    .arg(&1)
                    .launch(ONE_THREAD)?)
            })?;
        }
        let graph = capture.end()?;
        assert!(
            graph
                .nodes()?
                .iter()
                .all(|node| node.params().unwrap().kind() != NodeKind::Foreign),
            "{graph}"
        );
        let mut exec = f.exec(&graph)?;
        (0..3).try_for_each(|_| exec.launch(&replayer).map(drop))?;
        assert_eq!(first.clone_dtoh(&*reader.lend(&x)?)?, [4]);
        drop((exec, graph, x, reader, replayer));
        program.finish()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_loan_is_ordered_both_ways_on_streams_that_neither_side_shares() -> Result<()> {
    check_alone(|f| {
        let program = Program::new(f)?;
        let (shared, elsewhere) = (SharedStream::new(&program.streams[0])?, &program.streams[1]);
        let (x, (graph, path)) = (f.ints(&[5, 1])?, f.graph());
        f.delay(&path)?;
        f.affine(&path, &x, 10, 0)?;
        let mut exec = f.exec(&graph)?;
        for is_slow in [false, true] {
            exec.launch(&f.stream)?;
            let mut second = shared.lend(&x.slice(1..)?)?;
            refused(exec.launch(&f.stream), &["borrowed"]);
            if is_slow {
                program.delay(elsewhere)?;
            }
            // SAFETY: the kernel touches one integer.
            unsafe {
                elsewhere
                    .launch_builder(&program.add)
                    .arg(&mut second.as_view_mut())
                    .arg(&2)
                    .launch(ONE_THREAD)
            }?;
        }
        exec.launch(&f.stream)?;
        assert_eq!(x.read()?, [5000, 1220]);
        program.finish()
    })
}

#[test]
#[ignore = "needs a GPU"]
fn a_function_and_a_slice_of_the_default_stream_outlive_their_program_without_a_copy() -> Result<()>
{
    check_alone(|f| {
        let context = CudaContext::new(f.device.id().ordinal.into())?;
        let (theirs, (graph, path)) = (context.default_stream(), f.graph());
        let module = context.load_module(Ptx::from_src(include_str!("../kernels/basic.ptx")))?;
        let (stream, slice) = (SharedStream::new(&theirs)?, theirs.clone_htod(&[40i32])?);
        let address = slice.device_ptr(&theirs).0;
        let x = stream.adopt(slice)?;
        // SAFETY: the module is of that context, and the kernel touches one integer.
        unsafe {
            let add = stream.kernel(&module.load_function("add")?)?;
            refused(path.launch(&add, ONE_THREAD, (&x,)), &["add", "2"]);
            path.launch(&add, ONE_THREAD, (&x, 2))?;
        }
        drop(module);
        f.exec(&graph)?.launch(&stream)?;
        f.device.trim_graph_memory()?;
        assert_eq!((x.read()?, x.address()?), (vec![42], address));
        std::thread::spawn(move || drop((x, graph, path, stream)))
            .join()
            .unwrap();
        Ok(context.check_err()?)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn what_cannot_be_shared_is_refused() -> Result<()> {
    check_alone(|f| {
        let program = Program::new(f)?;
        let (shared, x, (_graph, path)) = (
            SharedStream::new(&program.streams[0])?,
            f.ints(&[0; 2])?,
            f.graph(),
        );
        refused(
            SharedStream::new(&program.context.per_thread_stream()),
            &["per-thread"],
        );
        refused(shared.lend(&path.alloc::<i32>(1)?.view()), &["buffer"]);
        // SAFETY: nothing is submitted.
        let undeclared = unsafe {
            f.stream.cudarc(&[x.slice(..1)?.as_bytes()], |scope| {
                scope.slice(&x).map(drop)
            })
        };
        refused(undeclared, &["not among the views"]);
        let escaping = f
            .stream
            .capture(|stream| f.add(stream, &x, 1).and_then(|_| shared.lend(&x).map(drop)));
        refused(escaping, &["a capture cannot go on"]);
        assert_eq!(Device::from_cudarc(&program.context)?, f.device);
        program.finish()
    })
}
