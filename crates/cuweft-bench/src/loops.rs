//! One loop of tiny kernels, in each of the forms that it can take.

use anyhow::{Result, ensure};
use cuweft::{ExecOptions, Level, Pass};

use crate::compare::Bench;
use crate::direct::{Direct, Edges};
use crate::library::Written;
use crate::measure::{Runner, interleave};
use crate::program::Argument::{Float, In, Int, Out};
use crate::program::{Array, Inputs, Outputs, Program, Role, Shape};
use crate::table::{Table, figure, with_spread};
use crate::workloads::ELEMENTWISE;

static PTX: &str = include_str!("../kernels/loops.ptx");
const ELEMENTS: usize = 256;

/// The passes between two checks by the host. It divides every loop's passes, so none is extra.
const BLOCK: usize = 10;

/// Nine kernels that cannot fuse, and one that decides whether to go on.
struct Body {
    vectors: [Array; 3],
    count: Array,
    passes: usize,
}

impl Body {
    fn new(p: &mut Program, passes: usize) -> Self {
        let start: Vec<_> = (0..ELEMENTS).map(|i| i as f32).collect();
        Self {
            vectors: [(); 3].map(|()| p.array(Role::Output, &start)),
            count: p.array(Role::Output, &[0u32]),
            passes,
        }
    }

    fn add(&self, p: &mut Program, running: Array) {
        for step in 0..9 {
            let (x, out) = (self.vectors[step % 3], self.vectors[(step + 1) % 3]);
            let arguments = [Out(out), In(x), Float(0.9999), Int(100), Int(ELEMENTS)];
            p.launch(ELEMENTWISE, "blend", Shape::elements(ELEMENTS), &arguments);
        }
        let arguments = [Out(running), Out(self.count), Int(self.passes)];
        p.launch(PTX, "count_pass", Shape::blocks(1, 1), &arguments);
    }
}

fn device_loop(passes: usize) -> Program {
    let mut p = Program::default();
    let body = Body::new(&mut p, passes);
    p.repeat(|p, running| body.add(p, running));
    p
}

/// Some passes in a row, which leave their verdict in pinned memory.
fn block(passes: usize) -> Program {
    let mut p = Program::default();
    let body = Body::new(&mut p, passes);
    let running = p.poisoned::<u32>(Role::Reply, 1);
    (0..BLOCK).for_each(|_| body.add(&mut p, running));
    p
}

struct CheckedByHost<'a>(Direct<'a>);

impl Runner for CheckedByHost<'_> {
    fn run(&mut self, inputs: &Inputs) -> Result<()> {
        loop {
            self.0.run(inputs)?;
            if self.0.reply() == [0; 4] {
                return Ok(());
            }
        }
    }

    fn outputs(&self) -> Result<Outputs> {
        let mut outputs = self.0.outputs()?;
        outputs.0.pop();
        Ok(outputs)
    }
}

pub(crate) fn print(bench: &Bench, passes: usize) -> Result<()> {
    let (looping, block) = (device_loop(passes), block(passes));
    let mut forms: Vec<(&str, Box<dyn Runner>)> = Vec::new();
    if let Some(gpu) = &bench.gpu {
        let plain = Direct::new(gpu, &looping, Edges::Serial)?;
        let checked = CheckedByHost(Direct::new(gpu, &block, Edges::Serial)?);
        forms.push(("Direct: a `while` node", Box::new(plain)));
        forms.push((
            "Direct: blocks of 10, checked by the host",
            Box::new(checked),
        ));
    }
    let mut unrolled = ExecOptions::at(Level::Aggressive);
    unrolled.optimizer.disabled = vec![Pass::Absorb, Pass::Fuse, Pass::Pack];
    let mut plain = unrolled.clone();
    plain.optimizer.disabled.push(Pass::Unroll);
    for (form, options) in [
        ("cuweft: a `while` node", &plain),
        ("cuweft: a `while` node, unrolled", &unrolled),
        ("cuweft: the default", &bench.options),
    ] {
        let written = Written::new(&bench.session, &looping, &Inputs::default())?;
        forms.push((form, Box::new(written.instantiate(options)?)));
    }

    let mut runners: Vec<&mut dyn Runner> =
        forms.iter_mut().map(|form| &mut *form.1 as _).collect();
    let timings = interleave(
        &mut runners,
        &|_| Inputs::default(),
        bench.budget,
        bench.budget,
    )?;
    let titles = [
        "Form                                     ",
        "   Time, µs",
        "A pass, µs",
    ];
    let table = Table::start(&format!("{passes} passes of 10 tiny kernels"), 1, &titles);
    let expected = forms[0].1.outputs()?;
    for ((form, runner), timing) in forms.iter().zip(timings) {
        ensure!(runner.outputs()? == expected, "`{form}` gives other bits");
        let each = figure(timing.median_us / passes as f64);
        table.row([(*form).to_owned(), with_spread(timing), each]);
    }
    Ok(())
}
