//! Switching the CPU device's checking mode.

use cuweft_cpu::{Checking, Checks};
use cuweft_opt::PlanFor;

use super::Device;
use crate::error::{Result, setting};

impl Device {
    /// What it checks as it runs. A GPU checks nothing.
    ///
    /// A CPU device starts with what the environment says: `CUWEFT_CHECK` is `off`, `gpu-plan`,
    /// `written` or `planned`, and `CUWEFT_STEP_LIMIT` is a number.
    pub fn checks(&self) -> Checks {
        if self.is_gpu() {
            Checks::default()
        } else {
            Checks::of(self.id().ordinal)
        }
    }

    /// Changes what a CPU device checks in the executables that it makes, and the stream work that it
    /// is given, from now on.
    ///
    /// ```
    /// use cuweft::{Checking, Checks, Device, Graph, Ops};
    ///
    /// let device = Device::cpu(1);
    /// device.set_checks(Checks { checking: Checking::AsWritten, step_limit: Some(1_000_000) })?;
    /// # let module = device.load_ptx(include_str!("../../tests/kernels/basic.ptx"))?;
    /// # let (saxpy, shape) = (module.kernel("saxpy")?, cuweft::Shape::linear(8, 8));
    /// let graph = Graph::new();
    /// let path = graph.path(&device);
    /// let (x, y) = (path.alloc::<f32>(8)?.named("x"), device.buffer::<f32>(8)?);
    /// // SAFETY: saxpy touches 8 elements of x and y.
    /// unsafe { path.launch(&saxpy, shape, (&y, 2f32, &x, 8u32)) }?;
    ///
    /// let fault = graph.instantiate(&device)?.launch(&device.stream()?)?.wait().unwrap_err();
    /// assert!(fault.to_string().contains("read of uninitialized memory at offset 0 of `x`"));
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    ///
    /// # Errors
    /// The device is a GPU.
    pub fn set_checks(&self, checks: Checks) -> Result<()> {
        if self.is_gpu() {
            let why = "only a CPU device can check what it runs".to_owned();
            return Err(cuweft_backend::Error::Unsupported(why).into());
        }
        checks.apply_to(self.id().ordinal);
        Ok(())
    }

    /// The machine that its plans are made for, given the one that was asked for.
    pub(crate) fn plans_for(&self, asked: PlanFor) -> PlanFor {
        let is_for_speed = !self.is_gpu() && self.checks().checking == Checking::Off;
        match asked {
            PlanFor::Device if is_for_speed => PlanFor::Cpu,
            _ => asked,
        }
    }
}

pub(crate) fn from_environment() -> Result<Checks> {
    let checking = setting("CUWEFT_CHECK", |text| {
        match text.to_ascii_lowercase().as_str() {
            "off" | "0" => Ok(Checking::Off),
            "gpu-plan" => Ok(Checking::GpuPlan),
            "written" | "1" => Ok(Checking::AsWritten),
            "planned" => Ok(Checking::AsPlanned),
            _ => Err(format!("{text:?} is not off, gpu-plan, written or planned")),
        }
    })?;
    let step_limit = setting("CUWEFT_STEP_LIMIT", |text| {
        text.parse()
            .map_err(|_| format!("{text:?} is not a whole number"))
    })?;
    Ok(Checks {
        checking: checking.unwrap_or_default(),
        step_limit,
    })
}
