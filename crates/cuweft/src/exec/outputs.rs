//! Graph buffers that outlive a launch.

use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cuweft_backend::{Memory, Purpose, Queue};
use cuweft_ir::{self as ir, Op};

use super::Exec;
use super::instance::Instance;
use crate::error::{Error, Result};
use crate::memory::Lent;
use crate::ordering::{Claim, Footing, Usage};
use crate::stream::{Hold, Mark};
use crate::{Buffer, Device};

/// What the latest launch left in one graph buffer.
pub(super) struct Output {
    graph_buffer: ir::Buffer,
    usage: Arc<Usage>,
    /// The buffer that owns the memory, until the user takes it.
    untaken: Option<ir::Buffer>,
}

/// Frees an output when the last reference to its buffer goes.
struct Owner(Arc<OnceLock<Arc<Usage>>>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.get().inspect(|usage| usage.drop_output());
    }
}

impl Output {
    /// Takes charge of what the launch at `mark`, just submitted to `queue`, leaves in a graph buffer.
    pub(super) fn of_launch(
        graph_buffer: &ir::Buffer,
        instance: &mut Instance,
        queue: &dyn Queue,
        mark: &Mark,
    ) -> Result<Self> {
        let is_pinned = instance.addresses.of(graph_buffer).is_some();
        let memory: Box<dyn Memory> = if is_pinned {
            // The next launch of any executable overwrites a pinned buffer, so its output is a copy.
            let name = graph_buffer.to_string();
            (Device::of(graph_buffer.device).backend()?).allocate(
                graph_buffer.bytes,
                graph_buffer.kind,
                Purpose::Buffer,
                &name,
            )?
        } else {
            instance.executable.output(graph_buffer)?
        };
        let usage_cell = Arc::new(OnceLock::new());
        let storage = Lent::new(
            memory.address(),
            memory.host_pointer(),
            Owner(Arc::clone(&usage_cell)),
        )
        .into_storage();
        let buffer = ir::Buffer::with_storage(
            graph_buffer.device,
            graph_buffer.kind,
            graph_buffer.bytes,
            storage,
        );
        buffer.name_after(graph_buffer);
        let usage = Arc::clone(usage_cell.get_or_init(|| Usage::of_output(&buffer, memory, mark)));
        mark.hold(Hold::Any(Box::new(buffer.clone())));
        if is_pinned {
            let copy = Op::Copy(ir::Copy {
                to: buffer.whole(),
                from: graph_buffer.whole(),
                strided: None,
            });
            // SAFETY: the launch has claimed the pinned buffer and holds both, and nothing else knows
            // the new one yet.
            unsafe { queue.run(&copy) }?;
        }
        Ok(Self {
            graph_buffer: graph_buffer.clone(),
            usage,
            untaken: Some(buffer),
        })
    }

    /// Refuses a relaunch that would end it and then use it.
    pub(super) fn check_unused(&self, footing: &Footing) -> Result<()> {
        if footing.uses(&self.usage) {
            let why = "cannot be an input of the launch that ends it; copy the output first";
            return Err(Error::Lifetime {
                buffer: self.graph_buffer.to_string(),
                why,
            });
        }
        Ok(())
    }

    /// Refuses a relaunch that would end it while the user still refers to it.
    pub(super) fn check_released(&self) -> Result<()> {
        let is_held = || self.untaken.is_none() && self.usage.is_live_output();
        if is_held() {
            // Work in flight may be all that holds it.
            self.usage.wait_for_users()?;
        }
        if is_held() {
            let why = "still has the previous launch's output; free or drop that, or instantiate with `auto_free`";
            return Err(Error::Lifetime {
                buffer: self.graph_buffer.to_string(),
                why,
            });
        }
        Ok(())
    }

    pub(super) fn claim(&self) -> Claim<'_> {
        Claim::replacing(&self.usage, &self.graph_buffer)
    }

    /// Frees it after the work now on `queue`.
    ///
    /// # Safety
    /// The submission in progress on `queue` has entered its [`claim`](Self::claim).
    pub(super) unsafe fn free(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.usage.free_output(queue) }
    }
}

impl Exec {
    /// Takes what the latest launch leaves in a graph buffer that no node frees. Like any buffer,
    /// it can be used at once: readers wait for the launch.
    ///
    /// The next launch needs the memory back. It is refused while anything refers to the output,
    /// unless that has been [freed](crate::Ops::free) or the executable has
    /// [`auto_free`](crate::ExecOptions::auto_free), which ends it. An output that is never taken is
    /// freed by the next launch, or with the executable.
    ///
    /// ```
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::best()?;
    /// let graph = Graph::new();
    /// let primes = graph.path(&device).alloc_from(&[2u8, 3, 5])?;
    /// let mut exec = graph.instantiate(&device)?;
    /// exec.launch(&device.stream()?)?;
    /// assert_eq!(exec.take_output(&primes)?.read()?, [2, 3, 5]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn take_output<T: Pod>(&mut self, graph_buffer: &Buffer<T>) -> Result<Buffer<T>> {
        if graph_buffer.is_empty() {
            return graph_buffer.device().buffer(0);
        }
        let program = &self.loaded.program;
        let wanted = program.own_buffer(graph_buffer.ir());
        let output = self
            .outputs
            .iter_mut()
            .find(|output| output.graph_buffer == *wanted);
        let why = match output.map(|output| output.untaken.take()) {
            Some(Some(buffer)) => return Ok(Buffer::of(&buffer)),
            Some(None) => "has had the latest launch's output taken already",
            None if program.outputs.contains(wanted) => {
                "has no output until the executable is launched"
            }
            None => {
                "is not an output of this executable: it is freed in the graph, allocated in a conditional, or another graph's"
            }
        };
        Err(Error::Lifetime {
            buffer: graph_buffer.ir().to_string(),
            why,
        })
    }
}
