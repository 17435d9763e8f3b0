//! A driver whose objects are counted, and whose calls can be made to fail.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use cuweft::driver::sys::CUresult;
use cuweft::driver::{Driver, Table};
use cuweft::{Device, Result};

/// Each kind of object, the calls that make one, and the calls that destroy one.
const OBJECTS: [(&str, &[&str], &[&str]); 13] = [
    (
        "memory",
        &["cuMemAlloc_v2", "cuMemAllocManaged"],
        &["cuMemFree_v2"],
    ),
    ("pinned memory", &["cuMemHostAlloc"], &["cuMemFreeHost"]),
    ("pages", &["cuMemCreate"], &["cuMemRelease"]),
    ("addresses", &["cuMemAddressReserve"], &["cuMemAddressFree"]),
    ("mappings", &["cuMemMap"], &["cuMemUnmap"]),
    ("arrays", &["cuArray3DCreate_v2"], &["cuArrayDestroy"]),
    ("textures", &["cuTexObjectCreate"], &["cuTexObjectDestroy"]),
    ("modules", &["cuModuleLoadDataEx"], &["cuModuleUnload"]),
    ("libraries", &["cuLibraryLoadData"], &["cuLibraryUnload"]),
    ("streams", &["cuStreamCreate"], &["cuStreamDestroy_v2"]),
    ("events", &["cuEventCreate"], &["cuEventDestroy_v2"]),
    (
        "graphs",
        &["cuGraphCreate", "cuStreamBeginCapture_v2"],
        &["cuGraphDestroy"],
    ),
    (
        "executables",
        &["cuGraphInstantiateWithParams"],
        &["cuGraphExecDestroy"],
    ),
];

/// The number of live objects of each kind.
pub(crate) type Census = BTreeMap<&'static str, i64>;

static LIVE: Mutex<Census> = Mutex::new(BTreeMap::new());

/// A failure that waits for its call.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    /// How many calls succeed before it.
    pub(crate) after: usize,
    pub(crate) code: CUresult,
    /// Whether later calls of the same function fail too, so that a retry does not help.
    pub(crate) lasts: bool,
}

thread_local! {
    static ARMED: Cell<Option<Fault>> = const { Cell::new(None) };
    static STRUCK: Cell<Option<&'static str>> = const { Cell::new(None) };
    /// Whether the calls that surround every other one fail too, which triples the number of cases.
    pub(crate) static FAIL_THREAD_STATE: Cell<bool> = const { Cell::new(false) };
}

/// Opens the first GPU of `table`, which becomes the process's driver.
///
/// # Safety
/// The tests touch no memory that the table's functions fail to provide.
pub(crate) unsafe fn open(table: Table) -> Result<Device> {
    // SAFETY: the caller's promise, and `intercept` only ever turns a success into a failure.
    unsafe { Driver::install(table, intercept) }?;
    Device::cuda(0)
}

/// The objects that are alive once the device has given back all that it can.
pub(crate) fn census(device: &Device) -> Result<Census> {
    device.synchronize()?;
    device.trim_graph_memory()?;
    let mut live = LIVE.lock().unwrap().clone();
    live.insert("bytes of graph memory", device.graph_memory()?.used as i64);
    live.retain(|_, count| *count != 0);
    Ok(live)
}

/// Runs `job` with a fault in this thread's calls, and returns the function that failed, if any.
pub(crate) fn with_fault<R>(fault: Fault, job: impl FnOnce() -> R) -> (R, Option<&'static str>) {
    ARMED.set(Some(fault));
    let outcome = job();
    ARMED.set(None);
    (outcome, STRUCK.take())
}

fn failure_of(name: &'static str) -> Option<CUresult> {
    let fault = ARMED.get().filter(|_| may_fail(name))?;
    match STRUCK.get() {
        Some(struck) => (fault.lasts && struck == name).then_some(fault.code),
        None if fault.after == 0 => {
            STRUCK.set(Some(name));
            Some(fault.code)
        }
        None => {
            let after = fault.after - 1;
            ARMED.set(Some(Fault { after, ..fault }));
            None
        }
    }
}

fn may_fail(name: &str) -> bool {
    match name {
        "cuCtxGetCurrent" | "cuThreadExchangeStreamCaptureMode" => FAIL_THREAD_STATE.get(),
        // A real failure ends the capture and gives no graph, which a status cannot imitate.
        "cuStreamEndCapture" => false,
        _ => true,
    }
}

fn intercept(name: &'static str, call: &dyn Fn() -> CUresult) -> CUresult {
    let change = OBJECTS.iter().find_map(|&(kind, makers, destroyers)| {
        let made = makers.contains(&name).then_some((kind, 1));
        made.or(destroyers.contains(&name).then_some((kind, -1)))
    });
    let failure = failure_of(name);
    // Nobody could mend a refusal to destroy, so such a call does its work and then reports one.
    let ends_something = matches!(change, Some((_, -1)));
    if let Some(code) = failure.filter(|_| !ends_something) {
        return code;
    }
    let status = call();
    if let (Some((kind, change)), CUresult::CUDA_SUCCESS) = (change, status) {
        *LIVE.lock().unwrap().entry(kind).or_default() += change;
    }
    failure.unwrap_or(status)
}
