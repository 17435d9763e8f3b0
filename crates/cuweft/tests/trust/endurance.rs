//! Long runs leave host and device memory flat.

use cuweft::driver::Table;
use cuweft::{Device, Level, Ops, Result};

use crate::fixture::Fixture;
use crate::watched_driver::{self, Census};
use crate::{heap, in_own_process, memory};

/// What the process holds.
#[derive(Debug)]
struct Holdings {
    heap_bytes: usize,
    /// With the driver's own memory; zero where the system does not say.
    resident_bytes: usize,
    objects: Census,
    device_bytes: usize,
}

impl Holdings {
    fn now(device: &Device) -> Result<Self> {
        Ok(Self {
            objects: watched_driver::census(device)?,
            heap_bytes: heap::live_bytes(),
            resident_bytes: memory::resident().unwrap_or(0) as usize,
            device_bytes: memory::in_use(device)? as usize,
        })
    }
}

/// Repeats a job, and compares what is held after a fifth of the repeats with what is at the end.
/// Returns the growth on the device.
fn stays_flat(
    what: &str,
    device: &Device,
    repeats: usize,
    mut job: impl FnMut(usize) -> Result<()>,
) -> Result<isize> {
    (0..repeats / 5).try_for_each(&mut job)?;
    let early = Holdings::now(device)?;
    (repeats / 5..repeats).try_for_each(&mut job)?;
    let late = Holdings::now(device)?;
    let growth = |of: fn(&Holdings) -> usize| of(&late).cast_signed() - of(&early).cast_signed();
    let (heap, resident, on_device) = (
        growth(|held| held.heap_bytes),
        growth(|held| held.resident_bytes),
        growth(|held| held.device_bytes),
    );
    eprintln!("{repeats} {what}: heap {heap:+} B, resident {resident:+} B, device {on_device:+} B");
    assert_eq!(late.objects, early.objects);
    // Queues keep the room of their longest backlog, which differs from run to run.
    assert!(heap < 32 << 10, "{early:?} to {late:?}");
    Ok(on_device)
}

/// Returns the larger growth on the device.
fn endure(launches: usize, cycles: usize) -> Result<isize> {
    if let Ok(table) = Table::system() {
        // SAFETY: it is the real driver. One without a GPU fails, and leaves the CPU to be chosen.
        let _ = unsafe { watched_driver::open(table) };
    }
    let device = &Device::best()?;
    let f = Fixture::on(device, Level::default())?;
    let (x, (graph, path)) = (f.ints(&[0])?, f.graph());
    let amount = graph.param("amount", 0);
    path.push(f.single("add", (&x, &amount))?)?;
    f.add(&path, &x, 1)?;
    let mut exec = f.exec(&graph)?;
    let by_launches = stays_flat("launches", device, launches, |index| {
        exec.set(&amount, index as i32 % 2)?;
        let launch = exec.launch(&f.stream)?;
        if index % 100 == 0 {
            launch.wait()
        } else {
            Ok(())
        }
    })?;
    assert_eq!(x.read()?, [(launches + launches / 2) as i32]);

    x.write(&[0])?;
    // The CPU device remembers the latest 4,096 freed buffers, to name a use after free.
    (0..4096).try_for_each(|_| f.ints(&[0]).map(drop))?;
    let by_graphs = stays_flat("graphs built and dropped", device, cycles, |index| {
        let (graph, path) = f.graph();
        let (left, input) = (path.alloc_filled(1, 2)?, f.ints(&[1])?);
        path.while_nonzero(&left, |body| {
            body.push(f.single("accumulate", (&x, &input))?)?;
            f.add(body, &left, -1)
        })?;
        path.free(left)?;
        path.host(|| ())?;
        let level = [Level::None, Level::default()][index % 2];
        let mut exec = graph.instantiate_with(device, &cuweft::ExecOptions::at(level))?;
        exec.launch(&device.stream()?).map(drop)
    })?;
    assert_eq!(x.read()?, [2 * cycles as i32]);
    Ok(by_launches.max(by_graphs))
}

#[test]
fn launches_and_graphs_leave_nothing_behind() -> Result<()> {
    in_own_process(|| endure(20_000, 300).map(drop))
}

/// The GPU counts memory for all processes together, so nothing else may use it meanwhile.
#[test]
#[ignore = "takes long"]
fn full_million_launches_and_ten_thousand_graphs() -> Result<()> {
    in_own_process(|| endure(1_000_000, 10_000).map(|growth| assert!(growth <= 0)))
}
