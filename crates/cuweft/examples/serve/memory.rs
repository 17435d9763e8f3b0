//! Memory as the system sees it, so that what the driver takes counts too.

use cuweft::{Device, Error, Result};
use libloading::Library;

const DRIVER: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

type MemGetInfo = unsafe extern "C" fn(free: *mut usize, total: *mut usize) -> u32;

/// The bytes of this process that are in host memory. Only Linux says.
pub(crate) fn resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The bytes that a GPU which this thread has used has given out, to any process. On the CPU device,
/// those of graph buffers.
pub(crate) fn in_use(device: &Device) -> Result<u64> {
    if !device.is_gpu() {
        return Ok(device.graph_memory()?.used);
    }
    let (mut free, mut total) = (0, 0);
    // SAFETY: cuweft has loaded this library already, and that is the function's type.
    let status = unsafe {
        let driver = Library::new(DRIVER).map_err(Error::other)?;
        let ask = driver.get::<MemGetInfo>(b"cuMemGetInfo_v2");
        ask.map_err(Error::other)?(&mut free, &mut total)
    };
    match status {
        0 => Ok((total - free) as u64),
        _ => Err(Error::other(format!("cuMemGetInfo failed with {status}"))),
    }
}
