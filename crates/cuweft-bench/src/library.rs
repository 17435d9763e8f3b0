//! Running a program through cuweft's public API: as a graph, or eagerly on a stream.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};
use std::time::Duration;

use anyhow::Result;
use cuweft::{Arg, Buffer, Device, Error, Exec, ExecOptions, Graph, Kernel, Module, Ops, Param};
use cuweft::{Path, Shape, Stream, View};

use crate::cublas;
use crate::measure::{Runner, timed};
use crate::program::{Argument, Array, Gemm, Inputs, Launch, Outputs, Program, Role, Step};

/// A device, a stream, and the modules loaded so far.
pub(crate) struct Session {
    pub(crate) device: Device,
    pub(crate) stream: Stream,
    modules: RefCell<HashMap<*const u8, Module>>,
}

impl Session {
    pub(crate) fn new(device: Device) -> Result<Self> {
        Ok(Self {
            stream: device.stream()?,
            modules: RefCell::default(),
            device,
        })
    }

    pub(crate) fn kernel(&self, ptx: &'static str, name: &str) -> cuweft::Result<Kernel> {
        match self.modules.borrow_mut().entry(ptx.as_ptr()) {
            Entry::Occupied(loaded) => loaded.get().kernel(name),
            Entry::Vacant(place) => place.insert(self.device.load_ptx(ptx)?).kernel(name),
        }
    }
}

/// A program's arrays. All their sizes are multiples of four bytes.
struct Arrays<'a> {
    session: &'a Session,
    program: &'a Program,
    /// `None` for a temporary that has no buffer at present.
    views: Vec<Option<View<u32>>>,
    request: Option<Array>,
    reply: Option<(Array, Vec<u8>)>,
}

impl<'a> Arrays<'a> {
    /// Allocates all but the temporaries.
    fn new(session: &'a Session, program: &'a Program) -> Result<Self> {
        let views = program.arrays.iter().map(|storage| {
            let buffer: Buffer<u32> = match storage.role {
                Role::Temporary => return Ok(None),
                Role::Request | Role::Reply => session.device.pinned_buffer(storage.bytes / 4)?,
                Role::Constant | Role::Output => session.device.buffer(storage.bytes / 4)?,
            };
            buffer.as_bytes().write(&storage.contents)?;
            Ok(Some(buffer.view()))
        });
        Ok(Self {
            views: views.collect::<Result<_>>()?,
            request: program.with_role(Role::Request).next(),
            reply: program.reply(),
            session,
            program,
        })
    }

    fn view(&self, array: Array) -> &View<u32> {
        self.views[array.0].as_ref().expect("the array is live")
    }

    fn words(&self, array: Array) -> usize {
        self.program.arrays[array.0].bytes / 4
    }

    fn launch(
        &self,
        on: &impl Ops,
        launch: &Launch,
        changing: impl Fn(usize) -> Arg,
    ) -> cuweft::Result<()> {
        let kernel = self.session.kernel(launch.ptx, &launch.kernel)?;
        let [grid, block] = [launch.shape.grid, launch.shape.block].map(|[x, y]| [x, y, 1]);
        let arguments = launch.arguments.iter().map(|argument| match *argument {
            Argument::In(array) | Argument::Out(array) => self.view(array).into(),
            Argument::Int(value) => (value as u32).into(),
            Argument::Float(value) => value.into(),
            Argument::Double(value) => value.into(),
            Argument::Changing(input) => changing(input),
        });
        let arguments: Vec<Arg> = arguments.collect();
        // SAFETY: a workload gives its kernels arrays of the right size.
        unsafe { on.launch(&kernel, Shape::new(grid, block), arguments) }.map(drop)
    }

    fn gemm(&self, on: &impl Ops, gemm: &Gemm) -> cuweft::Result<()> {
        let uses = gemm.arrays.map(|array| self.view(array).as_bytes());
        let [out, workspace, a, b] = uses.each_ref().map(View::address);
        let addresses = [out?, workspace?, a?, b?];
        cublas::prepare().map_err(Error::other)?;
        // SAFETY: cuBLAS touches only `uses`, which the work keeps.
        unsafe {
            on.foreign(&uses, |stream| {
                cublas::submit(stream, gemm, addresses).map_err(Error::other)
            })
        }
    }

    fn write_request(&self, inputs: &Inputs) -> Result<()> {
        let request = self.request.map(|array| self.view(array).as_bytes());
        Ok(request.map_or(Ok(()), |view| view.write(&inputs.request))?)
    }

    fn read_reply(&mut self) -> Result<()> {
        let view = |array: Array| self.views[array.0].as_ref().expect("a reply stays live");
        match &mut self.reply {
            Some((array, bytes)) => Ok(view(*array).as_bytes().read_into(bytes)?),
            None => Ok(()),
        }
    }

    fn outputs(&self) -> Result<Outputs> {
        (self.program).outputs(|array, bytes| Ok(self.view(array).as_bytes().read_into(bytes)?))
    }
}

/// A program as a graph: one path, in stream order, with its temporaries as graph buffers.
pub(crate) struct Written<'a> {
    graph: Graph,
    arrays: Arrays<'a>,
    parameters: Vec<Param<f32>>,
}

impl<'a> Written<'a> {
    pub(crate) fn new(session: &'a Session, program: &'a Program, first: &Inputs) -> Result<Self> {
        let graph = Graph::new();
        let declare = |(index, &value)| graph.param(&format!("changing {index}"), value);
        let mut written = Self {
            arrays: Arrays::new(session, program)?,
            parameters: first.changing.iter().enumerate().map(declare).collect(),
            graph,
        };
        let path = written.graph.path(&session.device);
        let mut lifetimes = program.lifetimes().into_iter().peekable();
        for (index, step) in program.steps.iter().enumerate() {
            while let Some((array, _)) = lifetimes.next_if(|(_, steps)| *steps.start() == index) {
                // With its handle dropped, a graph buffer is freed after its last use.
                let buffer = path.alloc(written.arrays.words(array))?;
                written.arrays.views[array.0] = Some(buffer.view());
            }
            written.add(&path, std::slice::from_ref(step))?;
        }
        Ok(written)
    }

    fn add(&self, path: &Path, steps: &[Step]) -> cuweft::Result<()> {
        let view = |array: &Array| self.arrays.view(*array);
        steps.iter().try_for_each(|step| match step {
            Step::Launch(launch) => {
                (self.arrays).launch(path, launch, |input| (&self.parameters[input]).into())
            }
            Step::Gemm(gemm) => self.arrays.gemm(path, gemm),
            Step::Copy { to, from } => path.copy(view(to), view(from)).map(drop),
            Step::Zero(array) => path.fill(view(array), 0).map(drop),
            Step::If { flag, body } => {
                (path.if_nonzero(view(flag), |path| self.add(path, body))).map(drop)
            }
            Step::Repeat { flag, body } => {
                path.fill(view(flag), 1)?;
                (path.while_nonzero(view(flag), |path| self.add(path, body))).map(drop)
            }
        })
    }

    pub(crate) fn instantiate(self, options: &ExecOptions) -> Result<Planned<'a>> {
        let device = &self.arrays.session.device;
        let (exec, instantiation) = timed(|| self.graph.instantiate_with(device, options))?;
        Ok(Planned {
            written: self,
            exec,
            instantiation,
        })
    }
}

pub(crate) struct Planned<'a> {
    written: Written<'a>,
    pub(crate) exec: Exec,
    pub(crate) instantiation: Duration,
}

impl Runner for Planned<'_> {
    fn run(&mut self, inputs: &Inputs) -> Result<()> {
        let Written {
            arrays, parameters, ..
        } = &mut self.written;
        arrays.write_request(inputs)?;
        if !parameters.is_empty() {
            let mut changes = parameters.iter().zip(&inputs.changing);
            let edit = self.exec.edit();
            (changes.try_fold(edit, |edit, (parameter, &value)| edit.set(parameter, value))?)
                .apply()?;
        }
        self.exec.launch(&arrays.session.stream)?.wait()?;
        arrays.read_reply()
    }

    fn outputs(&self) -> Result<Outputs> {
        self.written.arrays.outputs()
    }
}

/// A program submitted step by step, with the host reading each flag.
pub(crate) struct Eager<'a>(Arrays<'a>);

impl<'a> Eager<'a> {
    pub(crate) fn new(session: &'a Session, program: &'a Program) -> Result<Self> {
        let mut arrays = Arrays::new(session, program)?;
        let owners = program.reused_memory();
        for (array, _) in program.lifetimes() {
            arrays.views[array.0] = Some(match &arrays.views[owners[array.0].0] {
                Some(reused) => reused.clone(),
                None => session.device.buffer(arrays.words(array))?.view(),
            });
        }
        Ok(Self(arrays))
    }

    fn submit(&self, steps: &[Step], inputs: &Inputs) -> cuweft::Result<()> {
        let (stream, view) = (&self.0.session.stream, |array: &Array| self.0.view(*array));
        let is_set = |flag| view(flag).read().map(|words| words[0] != 0);
        steps.iter().try_for_each(|step| match step {
            Step::Launch(launch) => {
                (self.0).launch(stream, launch, |input| inputs.changing[input].into())
            }
            Step::Gemm(gemm) => self.0.gemm(stream, gemm),
            Step::Copy { to, from } => stream.copy(view(to), view(from)).map(drop),
            Step::Zero(array) => stream.fill(view(array), 0).map(drop),
            Step::If { flag, body } if is_set(flag)? => self.submit(body, inputs),
            Step::If { .. } => Ok(()),
            Step::Repeat { flag, body } => loop {
                self.submit(body, inputs)?;
                if !is_set(flag)? {
                    return Ok(());
                }
            },
        })
    }
}

impl Runner for Eager<'_> {
    fn run(&mut self, inputs: &Inputs) -> Result<()> {
        self.0.write_request(inputs)?;
        self.submit(&self.0.program.steps, inputs)?;
        self.0.session.stream.synchronize()?;
        self.0.read_reply()
    }

    fn outputs(&self) -> Result<Outputs> {
        self.0.outputs()
    }
}
