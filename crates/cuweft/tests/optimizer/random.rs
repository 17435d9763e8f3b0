//! Random graphs give the same bits at every level, and after every update.
//!
//! `CUWEFT_TEST_SEED` is the first seed and `CUWEFT_TEST_GRAPHS` the number of graphs.

use anyhow::{Context, Result};
use cuweft::{Checks, Device, ExecOptions, Level};

use crate::fixture::{Fixture, PTX, device, same_bits};
use crate::random_program::{LARGE, Program};
use crate::stored::{same_plan, storing};

fn check_bits(f: &Fixture, seed: u64) -> Result<()> {
    let mut program = Program::build(f, seed)?;
    let updates = (0..3)
        .map(|_| program.update())
        .collect::<Result<Vec<_>>>()?;
    let mut as_written = f.exec(&ExecOptions::at(Level::None))?;
    let mut expected = vec![f.results(&mut as_written).context("as written")?];
    for update in &updates {
        program.apply(update, &mut as_written)?;
        expected.push(
            f.results(&mut as_written)
                .context("as written, after an update")?,
        );
    }
    let (folder, options) = (tempfile::tempdir()?, program.options());
    let mut execs = (options.iter().map(|options| f.exec(options))).collect::<Result<Vec<_>>>()?;
    // One of the plans also goes through a file, if the graph is large enough for that.
    let through_file = storing(&folder, &program.random.pick(&options));
    let made = f.exec(&through_file)?;
    if folder.path().read_dir()?.next().is_some() {
        execs.push(f.exec(&through_file)?);
        same_plan(&execs[options.len()], &made)?;
    }
    for (mut exec, options) in execs.into_iter().zip(options.iter().chain([&through_file])) {
        for (step, expected) in expected.iter().enumerate() {
            let context = || format!("after {step} updates with {:?}", options.optimizer);
            updates[..step]
                .last()
                .map_or(Ok(()), |update| program.apply(update, &mut exec))
                .with_context(context)?;
            same_bits(&f.results(&mut exec), expected, &exec).with_context(context)?;
        }
    }
    Ok(())
}

fn setting(name: &str, default: u64) -> Result<u64> {
    std::env::var(name).map_or(Ok(default), |text| {
        text.parse().with_context(|| format!("{name} is {text:?}"))
    })
}

fn for_each_seed(
    device: &Device,
    usual_count: u64,
    check: fn(&Fixture, u64) -> Result<()>,
) -> Result<()> {
    let (first, count) = (
        setting("CUWEFT_TEST_SEED", 0)?,
        setting("CUWEFT_TEST_GRAPHS", usual_count)?,
    );
    let module = device.load_ptx(PTX)?;
    (first..first + count).try_for_each(|seed| {
        check(&Fixture::with_module(device, &module)?, seed)
            .with_context(|| format!("with seed {seed}"))
    })
}

#[test]
fn random_graphs_give_the_same_bits_at_every_level() -> Result<()> {
    for_each_seed(&device()?, 40, check_bits)
}

/// Only without the checker does the CPU make its own plans and take its short ways to memory.
#[test]
fn random_graphs_give_the_same_bits_on_the_cpu_as_users_have_it() -> Result<()> {
    let cpu = Device::cpu(2);
    cpu.set_checks(Checks::default())?;
    for_each_seed(&cpu, 15, check_bits)
}

/// Each plan is verified as it is made, which needs no GPU.
#[test]
fn random_graphs_that_fill_a_gpu_have_valid_plans() -> Result<()> {
    for_each_seed(&device()?, 15, |f, seed| {
        let mut program = Program::with_lengths(f, seed, LARGE)?;
        program.options().iter().try_for_each(|options| {
            let (mut exec, update) = (f.exec(options)?, program.update()?);
            Ok(program.apply(&update, &mut exec)?)
        })
    })
}
