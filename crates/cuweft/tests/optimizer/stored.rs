//! Plans that are read from files: when one serves, when it must not, and damaged files.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cuweft::{Detail, Exec, ExecOptions, Level, Node, Ops, Pass, PlanStore};
use tempfile::{TempDir, tempdir};

use crate::fixture::{Fixture, Operands, PTX, device};
use crate::process::in_own_process_with;

const LEN: usize = 512;
const READ_FROM: &str = "The plan was read from";

pub(crate) fn storing(folder: &TempDir, options: &ExecOptions) -> ExecOptions {
    ExecOptions {
        plan_store: PlanStore::In(folder.path().join("plans")),
        ..options.clone()
    }
}

fn was_read(exec: &Exec) -> bool {
    exec.explain().contains(READ_FROM)
}

/// Checks that `read` came from a file, and looks just like the executable that was `made`.
pub(crate) fn same_plan(read: &Exec, made: &Exec) -> Result<()> {
    ensure!(was_read(read) && !was_read(made), "{}", read.explain());
    let [read, made] = [read, made].map(looks);
    let differing = read.lines().zip(made.lines()).find(|(a, b)| a != b);
    ensure!(read == made, "the plans differ at {differing:#?}");
    Ok(())
}

/// All that an executable shows of its plan, but for the ids of conditions, which are its own.
fn looks(exec: &Exec) -> String {
    let report = exec.explain();
    let report = report.lines().filter(|line| !line.starts_with(READ_FROM));
    let picture = exec.plan_to_dot(Detail::all());
    let picture =
        (picture.split("condition #")).map(|rest| rest.trim_start_matches(char::is_numeric));
    let code = exec.generated_ptx();
    let parts = report.chain(picture).chain(code.iter().map(String::as_str));
    parts.collect::<Vec<_>>().join("\n")
}

/// What tells one graph of these tests from another.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Twist {
    None,
    OtherFloat,
    OtherInteger,
    OtherKernel,
    OtherCode,
    OtherBlocks,
    InPlace,
    ShiftedView,
}

/// A chain through temporaries, in a module and buffers of its own, as another process would have.
struct Chain {
    f: Fixture,
    last: Node,
}

impl Chain {
    fn new(twist: Twist) -> Result<Self> {
        let (device, is) = (device()?, |other| twist == other);
        let other_code = PTX.replace("fma.rn.f32", "fma.rz.f32");
        let module = device.load_ptx(if is(Twist::OtherCode) {
            &other_code
        } else {
            PTX
        })?;
        let f = Fixture::with_module(&device, &module)?;
        let (wide, out) = (f.noise(LEN + 4)?, f.noise(LEN)?);
        let x = wide.slice(..LEN)?;
        let mut from = x.clone();
        for _ in 0..12 {
            let to = f.alloc::<f32>(LEN)?.view();
            f.map("axpy", &to, &from, &x)?;
            from = to;
        }
        let mut operands = Operands::new(if is(Twist::InPlace) { &x } else { &out }, &from, &x);
        match twist {
            Twist::OtherFloat => operands.a = 0.5f32.into(),
            Twist::OtherInteger => operands.k = 7i32.into(),
            Twist::ShiftedView => operands.y = wide.slice(4..)?.into(),
            _ => {}
        }
        let kernel = if is(Twist::OtherKernel) {
            "rotated"
        } else {
            "axpy"
        };
        let last = f.in_blocks_of(
            if is(Twist::OtherBlocks) { 64 } else { 128 },
            kernel,
            operands,
        )?;
        Ok(Self { f, last })
    }

    fn checked(&self, folder: &TempDir) -> Result<Exec> {
        self.f.checked(&storing(folder, &ExecOptions::default()))
    }
}

fn files(folder: &TempDir) -> Result<Vec<PathBuf>> {
    let found = fs::read_dir(folder.path().join("plans"))?;
    found.map(|file| Ok(file?.path())).collect()
}

#[test]
fn a_graph_of_other_buffers_gets_the_stored_plan_and_its_guards() -> Result<()> {
    let folder = tempdir()?;
    assert!(!was_read(&Chain::new(Twist::None)?.checked(&folder)?));
    let Chain { f, last } = Chain::new(Twist::None)?;
    let mut exec = f.checked(&storing(&folder, &ExecOptions::default()))?;
    assert!(was_read(&exec));
    assert_eq!(exec.nodes_planned(), 1);

    let mut as_written = f.exec(&ExecOptions::at(Level::None))?;
    exec.set_enabled(&last, false)?;
    as_written.set_enabled(&last, false)?;
    assert!(!was_read(&exec));
    f.compare(&mut exec, &mut as_written)
}

#[test]
fn any_difference_in_the_graph_or_the_options_makes_another_plan() -> Result<()> {
    let folder = tempdir()?;
    let plain = Chain::new(Twist::None)?;
    plain.checked(&folder)?;
    for twist in [
        Twist::OtherFloat,
        Twist::OtherInteger,
        Twist::OtherKernel,
        Twist::OtherCode,
        Twist::OtherBlocks,
        Twist::InPlace,
        Twist::ShiftedView,
    ] {
        assert!(
            !was_read(&Chain::new(twist)?.checked(&folder)?),
            "{twist:?}"
        );
        assert!(was_read(&Chain::new(twist)?.checked(&folder)?), "{twist:?}");
    }
    let changes: [fn(&mut cuweft::OptimizerOptions); 5] = [
        |options| options.level = Level::Basic,
        |options| options.disabled.push(Pass::Fuse),
        |options| options.plan_for = cuweft::PlanFor::Gpu(80),
        |options| options.max_fused = Some(2),
        |options| options.min_benefit = 0.99,
    ];
    for change in changes {
        let mut options = storing(&folder, &ExecOptions::default());
        change(&mut options.optimizer);
        assert!(!was_read(&plain.f.checked(&options)?), "{options:?}");
    }
    Ok(())
}

#[test]
fn a_stored_plan_hides_no_race_in_a_graph_that_lacks_an_edge() -> Result<()> {
    let folder = tempdir()?;
    let instantiate = |is_ordered: bool| {
        let Chain { f, last } = Chain::new(Twist::None)?;
        let shared = f.noise(LEN)?;
        let first = last.fill(&shared, 1.0)?;
        if is_ordered { &first } else { &last }.fill(&shared, 2.0)?;
        f.exec(&storing(&folder, &ExecOptions::default()))
    };
    instantiate(true)?;
    assert!(was_read(&instantiate(true)?));
    for _ in 0..2 {
        let error = instantiate(false).err().map(|error| error.to_string());
        assert!(
            error.as_ref().is_some_and(|text| text.contains("race")),
            "{error:?}"
        );
    }
    Ok(())
}

#[test]
fn a_damaged_or_foreign_file_is_ignored_and_replaced() -> Result<()> {
    let (folder, elsewhere) = (tempdir()?, tempdir()?);
    let chain = Chain::new(Twist::None)?;
    chain.checked(&folder)?;
    Chain::new(Twist::OtherFloat)?.checked(&elsewhere)?;
    let file = files(&folder)?.remove(0);
    let whole = fs::read(&file)?;
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        bytes
    };
    for damaged in [
        Vec::new(),
        whole[..whole.len() - 1].to_vec(),
        [&whole[..], b"\n"].concat(),
        flipped(0),
        flipped(whole.len() / 2),
        flipped(whole.len() - 1),
        fs::read(&files(&elsewhere)?[0])?,
    ] {
        fs::write(&file, damaged)?;
        assert!(!was_read(&chain.checked(&folder)?));
        assert!(was_read(&chain.checked(&folder)?));
    }
    assert_eq!(files(&folder)?, [file]);
    Ok(())
}

#[test]
fn a_folder_that_cannot_be_made_only_means_planning_each_time() -> Result<()> {
    let (folder, chain) = (tempdir()?, Chain::new(Twist::None)?);
    fs::write(folder.path().join("plans"), "a file")?;
    chain.checked(&folder)?;
    assert!(!was_read(&chain.checked(&folder)?));
    Ok(())
}

#[test]
fn threads_that_store_one_plan_at_once_leave_one_file() -> Result<()> {
    let folder = tempdir()?;
    let run = || Chain::new(Twist::None)?.checked(&folder);
    std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| run().map(drop)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    assert!(was_read(&run()?));
    assert_eq!(files(&folder)?.len(), 1);
    Ok(())
}

/// Runs `test` where the user's cache is a new folder. `CUWEFT_PLANS` is `plans`, with that folder
/// for `{}`. The test is given the folder, and the report of a graph's second instantiation.
fn with_variable(plans: &str, test: impl FnOnce(&Path, &str) -> Result<()>) -> Result<()> {
    const CACHE: &str = if cfg!(windows) {
        "LOCALAPPDATA"
    } else {
        "XDG_CACHE_HOME"
    };
    let folder = tempdir()?;
    let cache = folder.path().to_string_lossy();
    let variables = [
        (CACHE, &*cache),
        ("CUWEFT_PLANS", &plans.replace("{}", &cache)),
    ];
    let inside = || {
        let report = || {
            anyhow::Ok(
                Chain::new(Twist::None)?
                    .f
                    .checked(&ExecOptions::default())?
                    .explain(),
            )
        };
        report()?;
        test(std::env::var(CACHE)?.as_ref(), &report()?)
    };
    Ok(in_own_process_with(&variables, || {
        inside().map_err(cuweft::Error::other)
    })?)
}

#[test]
fn the_variable_names_the_folder() -> Result<()> {
    with_variable("{}/chosen", |cache, report| {
        let expected = format!("{READ_FROM} {}/chosen", cache.display());
        ensure!(report.contains(&expected), "{report}");
        Ok(())
    })
}

#[test]
fn the_variable_switches_storing_off() -> Result<()> {
    with_variable("off", |cache, report| {
        ensure!(
            !report.contains(READ_FROM) && cache.read_dir()?.count() == 0,
            "{report}"
        );
        Ok(())
    })
}

#[test]
fn without_the_variable_only_a_gpus_plans_go_to_the_users_cache() -> Result<()> {
    with_variable("", |cache, report| {
        let is_stored = [report.contains(READ_FROM), cache.join("cuweft").exists()];
        ensure!(is_stored == [device()?.is_gpu(); 2], "{report}");
        Ok(())
    })
}
