//! Judging a solve on the host, and printing the result.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use cuweft::Device;
use serde::Serialize;

use crate::TOLERANCE;
use crate::matrix::System;

/// The outcome at one optimization level.
pub(crate) struct Run {
    pub(crate) x: Vec<f64>,
    pub(crate) iterations: u32,
    pub(crate) nodes_written: usize,
    pub(crate) nodes_planned: usize,
    pub(crate) time: Duration,
}

impl Run {
    pub(crate) fn check_convergence(&self, system: &System, limit: u32) -> Result<()> {
        let (residual, iterations) = (system.relative_residual(&self.x), self.iterations);
        // The device tests a recurrence, which rounding moves a little from the true residual.
        if residual <= 1.01 * TOLERANCE {
            return Ok(());
        }
        let cause = if iterations == limit {
            "it reached the limit on iterations"
        } else {
            "the matrix is indefinite, singular or too ill-conditioned"
        };
        bail!(
            "no convergence: {cause}. After iteration {iterations} the relative residual is \
             {residual:.1e}, and the goal is {TOLERANCE:.0e}"
        )
    }

    fn microseconds_per_iteration(&self) -> f64 {
        self.time.as_secs_f64() * 1e6 / f64::from(self.iterations)
    }

    fn bits(&self) -> impl Iterator<Item = u64> {
        let x = self.x.iter().map(|value| value.to_bits());
        x.chain([self.iterations.into()])
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    /// `cpu` or `cuda`.
    pub(crate) device: &'static str,
    device_name: String,
    pub(crate) rows: usize,
    pub(crate) iterations: u32,
    pub(crate) relative_residual: f64,
    pub(crate) nodes_written: usize,
    pub(crate) nodes_planned: usize,
    unoptimized_us_per_iteration: f64,
    optimized_us_per_iteration: f64,
}

impl Report {
    pub(crate) fn new(
        device: &Device,
        system: &System,
        unoptimized: &Run,
        optimized: &Run,
    ) -> Result<Self> {
        ensure!(
            unoptimized.bits().eq(optimized.bits()),
            "the optimizer changed the result, which is a bug in cuweft"
        );
        Ok(Self {
            device: if device.is_gpu() { "cuda" } else { "cpu" },
            device_name: device.info().name.clone(),
            rows: system.rows(),
            iterations: optimized.iterations,
            relative_residual: system.relative_residual(&optimized.x),
            nodes_written: optimized.nodes_written,
            nodes_planned: optimized.nodes_planned,
            unoptimized_us_per_iteration: unoptimized.microseconds_per_iteration(),
            optimized_us_per_iteration: optimized.microseconds_per_iteration(),
        })
    }

    pub(crate) fn print(&self, json: bool) -> Result<()> {
        let text = match json {
            true => serde_json::to_string(self)?,
            false => self.text(),
        };
        Ok(writeln!(std::io::stdout(), "{text}")?)
    }

    fn text(&self) -> String {
        let why_cpu = Device::why_no_gpu().filter(|_| self.device == "cpu");
        format!(
            "device             {}{}\n\
             rows               {}\n\
             iterations         {}\n\
             relative residual  {:.2e}\n\
             nodes              {} written, {} planned\n\
             per iteration      {:.1} µs unoptimized, {:.1} µs optimized, with identical bits",
            self.device_name,
            why_cpu.map_or_else(String::new, |why| format!(", since {why}")),
            self.rows,
            self.iterations,
            self.relative_residual,
            self.nodes_written,
            self.nodes_planned,
            self.unoptimized_us_per_iteration,
            self.optimized_us_per_iteration,
        )
    }
}
