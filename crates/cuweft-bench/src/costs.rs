//! What the library costs on the host: building, instantiating, launching and updating graphs of
//! growing size beside direct driver calls, and planning large ones.

use std::time::Duration;

use anyhow::Result;
use cuweft::{ExecOptions, Graph, Level, Ops, Param, PlanStore};

use crate::compare::Bench;
use crate::direct::gpu::{self, Call, Gpu, Memory};
use crate::heap;
use crate::library::{Session, Written};
use crate::measure::{Timing, timed};
use crate::program::{Inputs, Shape};
use crate::table::{Table, figure, optional};
use crate::workloads::{ELEMENTWISE, long_program};

const ELEMENTS: usize = 256;
/// How many nodes the larger update changes.
const CHANGED: usize = 100;
const STEPS: [&str; 5] = [
    "Build",
    "Build and instantiate",
    "Launch and wait",
    "Update 1 node",
    "Update 100 nodes",
];

/// Samples of each of [`STEPS`].
type Samples = [Vec<Duration>; STEPS.len()];

/// Times a chain of small kernels at level none, built anew in each of several rounds.
pub(crate) fn print_host_costs(bench: &Bench, node_counts: &[usize]) -> Result<()> {
    let titles = [
        "Step                   ",
        "  Nodes",
        "Direct, µs",
        "cuweft, µs",
        "Ratio",
    ];
    let table = Table::start("Building, launching and updating", 1, &titles);
    let mut heap_uses = Vec::new();
    for &nodes in node_counts {
        let (mut direct, mut ours) = (Samples::default(), Samples::default());
        let (rounds, launches) = ((20_000 / nodes).clamp(1, 45), (10_000 / nodes).clamp(3, 20));
        for round in 0..rounds {
            if let Some(gpu) = &bench.gpu {
                sample_direct(gpu, nodes, launches, &mut direct)?;
            }
            let heap_use = sample_cuweft(&bench.session, nodes, launches, &mut ours)?;
            heap_uses.extend((round == 0).then_some(heap_use));
        }
        for ((step, direct), ours) in STEPS.into_iter().zip(direct).zip(ours) {
            let direct = (!direct.is_empty()).then(|| Timing::of(direct).median_us);
            let ours = Timing::of(ours).median_us;
            let figures = [direct, Some(ours), direct.map(|direct| ours / direct)];
            let labels = [step.to_owned(), nodes.to_string()];
            table.row(
                labels
                    .into_iter()
                    .chain(figures.map(|value| optional(value, figure))),
            );
        }
    }
    let titles = [
        "  Nodes",
        "Graph, bytes a node",
        "Exec, bytes a node",
        "Allocations a launch",
    ];
    let table = Table::start("Host memory", 0, &titles);
    for (&nodes, used) in node_counts.iter().zip(heap_uses) {
        let cells = [
            nodes,
            used.graph_bytes / nodes,
            used.exec_bytes / nodes,
            used.launch_allocations,
        ];
        table.row(cells.map(|cell| cell.to_string()));
    }
    Ok(())
}

fn sample_direct(gpu: &Gpu, nodes: usize, launches: usize, samples: &mut Samples) -> Result<()> {
    let x = Memory::device(gpu, ELEMENTS * size_of::<f32>())?;
    let function = gpu.function(ELEMENTWISE, "affine")?;
    let arguments = [x.address, x.address, 0, 0, ELEMENTS as u64];
    // SAFETY: the kernel keeps to the elements of `x`, which outlives the executable.
    let mut call = unsafe { Call::new(function, Shape::elements(ELEMENTS), arguments.into()) };

    let mut chain = Vec::with_capacity(nodes);
    let (graph, build) = timed(|| {
        let graph = gpu::Graph::new(gpu)?;
        for index in 0..nodes {
            chain.push(graph.add_kernel(&chain[index.saturating_sub(1)..], &call)?);
        }
        anyhow::Ok(graph)
    })?;
    let (exec, instantiate) = timed(|| graph.instantiate())?;
    samples[0].push(build);
    samples[1].push(build + instantiate);
    sample_runs(launches, samples, |step| match step {
        Run::Launch => exec.launch_and_wait(),
        Run::Update(count, value) => chain[..count].iter().try_for_each(|&node| {
            call.set_float(2, value);
            exec.update(node, &call)
        }),
    })
}

/// The library's own use of the heap. The driver's is not counted.
struct HeapUse {
    graph_bytes: usize,
    exec_bytes: usize,
    launch_allocations: usize,
}

fn sample_cuweft(
    session: &Session,
    nodes: usize,
    launches: usize,
    samples: &mut Samples,
) -> Result<HeapUse> {
    let Session { device, stream, .. } = session;
    let x = device.buffer::<f32>(ELEMENTS)?;
    let kernel = session.kernel(ELEMENTWISE, "affine")?;
    let shape = cuweft::Shape::new(1, ELEMENTS);
    let (graph, create) = timed(|| anyhow::Ok(Graph::new()))?;
    let declare = |index| graph.param(&format!("scale {index}"), 0f32);
    let scales: Vec<Param<f32>> = (0..CHANGED).map(declare).collect();

    let build = || {
        let path = graph.path(device);
        (0..nodes).try_for_each(|index| {
            let length = ELEMENTS as u32;
            // SAFETY: the kernel keeps to the elements of `x`.
            let added = unsafe {
                match scales.get(index) {
                    Some(scale) => path.launch(&kernel, &shape, (&x, &x, scale, 0f32, length)),
                    None => path.launch(&kernel, &shape, (&x, &x, 0f32, 0f32, length)),
                }
            };
            added.map(drop)
        })
    };
    let (built, graph_heap) = heap::watch(|| timed(build));
    let instantiate = || graph.instantiate_with(device, &ExecOptions::at(Level::None));
    let (instantiated, exec_heap) = heap::watch(|| timed(instantiate));
    let (((), build), (mut exec, instantiate)) = (built?, instantiated?);
    samples[0].push(create + build);
    samples[1].push(create + build + instantiate);
    sample_runs(launches, samples, |step| match step {
        Run::Launch => Ok(exec.launch(stream)?.wait()?),
        Run::Update(count, value) => {
            let edit = (scales[..count].iter())
                .try_fold(exec.edit(), |edit, scale| edit.set(scale, value));
            Ok(edit?.apply().map(drop)?)
        }
    })?;

    exec.launch(stream)?.wait()?;
    let (launched, launch_heap) = heap::watch(|| exec.launch(stream)?.wait());
    launched?;
    Ok(HeapUse {
        graph_bytes: graph_heap.kept,
        exec_bytes: exec_heap.kept,
        launch_allocations: launch_heap.allocations,
    })
}

#[derive(Clone, Copy)]
enum Run {
    Launch,
    /// Gives this many nodes a new value.
    Update(usize, f32),
}

fn sample_runs(
    count: usize,
    samples: &mut Samples,
    mut run: impl FnMut(Run) -> Result<()>,
) -> Result<()> {
    run(Run::Launch)?;
    for _ in 0..count {
        samples[2].push(timed(|| run(Run::Launch))?.1);
    }
    for value in (1..=count).map(|number| number as f32) {
        samples[3].push(timed(|| run(Run::Update(1, value)))?.1);
        samples[4].push(timed(|| run(Run::Update(CHANGED, -value)))?.1);
    }
    Ok(())
}

/// Times the instantiation of long programs with the optimizer on. It takes the faster of two, which
/// compiles nothing, so what grows is the planning and the driver's own instantiation.
pub(crate) fn print_planning(bench: &Bench, kernel_counts: &[usize]) -> Result<()> {
    let titles = [
        "Kernels",
        "Nodes planned",
        "Instantiate, ms",
        "Peak heap, MiB",
        "From a stored plan, ms",
    ];
    let table = Table::start("Planning", 0, &titles);
    let folder = tempfile::tempdir()?;
    let stores = [PlanStore::Off, PlanStore::In(folder.path().into())];
    let [afresh, storing] = &stores.map(|plan_store| ExecOptions {
        plan_store,
        ..bench.options.clone()
    });
    for &kernels in kernel_counts {
        let program = long_program(kernels);
        let plan = |options| {
            let written = Written::new(&bench.session, &program, &Inputs::default())?;
            let (planned, heap) = heap::watch(|| written.instantiate(options));
            planned.map(|planned| {
                (
                    planned.instantiation,
                    planned.exec.nodes_planned(),
                    heap.peak,
                )
            })
        };
        let (time, nodes, peak) = plan(afresh)?.min(plan(afresh)?);
        plan(storing)?;
        let (from_file, ..) = plan(storing)?;
        table.row([
            kernels.to_string(),
            nodes.to_string(),
            figure(time.as_secs_f64() * 1e3),
            figure(peak as f64 / f64::from(1 << 20)),
            figure(from_file.as_secs_f64() * 1e3),
        ]);
    }
    Ok(())
}
