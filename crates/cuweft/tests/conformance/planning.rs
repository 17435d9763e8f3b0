//! Tests on the CPU run a GPU's plans, since the CPU's own leave most passes out.

use cuweft::{Checking, Checks, Device, Result};

/// The same device, which from now on plans as for a GPU.
pub(crate) fn as_for_a_gpu(device: Device) -> Result<Device> {
    let checks = device.checks();
    if !device.is_gpu() && checks.checking == Checking::Off {
        let checking = Checking::GpuPlan;
        device.set_checks(Checks { checking, ..checks })?;
    }
    Ok(device)
}
