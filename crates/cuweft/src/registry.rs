//! Graphs by name, each with an executable that is kept between launches.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, ReentrantMutex};
use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::{Device, Exec, ExecOptions, Graph, Launch, Stream, Updated};

/// Graphs by name, each with one executable that is made on first use. Any thread may use it.
///
/// ```
/// # use cuweft::{Device, ExecOptions, Ops, Registry};
/// # let device = Device::best()?;
/// let x = device.buffer::<u8>(1)?;
/// let registry = Registry::new(&device, ExecOptions::default());
/// registry.create("reset")?.fill(&x, 7)?;
/// registry.launch("reset", &device.stream()?)?;
/// assert_eq!(x.read()?, [7]);
/// # Ok::<(), cuweft::Error>(())
/// ```
#[derive(Debug)]
pub struct Registry {
    device: Device,
    options: ExecOptions,
    entries: Mutex<FxHashMap<String, Arc<Entry>>>,
}

#[derive(Debug)]
struct Entry {
    graph: Graph,
    /// With the time of its latest use. A thread that asks for it twice finds it borrowed.
    exec: ReentrantMutex<RefCell<Option<(Exec, Instant)>>>,
}

impl Registry {
    /// An empty registry that instantiates on `device` with `options`.
    pub fn new(device: &Device, options: ExecOptions) -> Self {
        Self {
            device: device.clone(),
            options,
            entries: Mutex::default(),
        }
    }

    /// Adds a graph under its name, which must be free.
    pub fn insert(&self, graph: &Graph) -> Result<()> {
        let name = graph.name().to_owned();
        let mut entries = self.entries.lock();
        if entries.contains_key(&name) {
            return Err(Error::NameTaken {
                what: "graph",
                name,
            });
        }
        entries.insert(
            name,
            Arc::new(Entry {
                graph: graph.clone(),
                exec: ReentrantMutex::default(),
            }),
        );
        Ok(())
    }

    fn inserted(&self, graph: Graph) -> Result<Graph> {
        self.insert(&graph).map(|()| graph)
    }

    /// Adds an empty graph.
    pub fn create(&self, name: &str) -> Result<Graph> {
        let graph = Graph::named(name)?;
        graph.suggest_device(&self.device);
        self.inserted(graph)
    }

    /// Adds a graph of what `record` submits to a stream.
    pub fn capture<R>(
        &self,
        name: &str,
        record: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<Graph> {
        let graph = Graph::named(name)?;
        graph.path(&self.device).capture(record)?;
        self.inserted(graph)
    }

    /// Adds a [duplicate](Graph::duplicate) of a graph under a new name.
    pub fn duplicate(&self, name: &str, new_name: &str) -> Result<Graph> {
        self.inserted(self.get(name)?.duplicate(new_name)?)
    }

    fn entry(&self, name: &str) -> Result<Arc<Entry>> {
        let entry = self.entries.lock().get(name).cloned();
        entry.ok_or_else(|| Error::NotFound {
            what: "graph",
            name: name.to_owned(),
        })
    }

    /// The graph with this name.
    pub fn get(&self, name: &str) -> Result<Graph> {
        Ok(self.entry(name)?.graph.clone())
    }

    /// Lends the graph's executable, instantiating it if there is none. Other users of the same name
    /// wait meanwhile.
    ///
    /// # Errors
    /// This thread has been lent it already.
    pub fn with_exec<R>(
        &self,
        name: &str,
        use_it: impl FnOnce(&mut Exec) -> Result<R>,
    ) -> Result<R> {
        let entry = self.entry(name)?;
        let turn = entry.exec.lock();
        let mut slot = turn.try_borrow_mut().map_err(|_| {
            Error::Argument(format!(
                "this thread is inside `with_exec` for graph {name:?}; use the executable lent there"
            ))
        })?;
        let (exec, used) = match &mut *slot {
            Some(kept) => kept,
            empty => empty.insert((
                entry.graph.instantiate_with(&self.device, &self.options)?,
                Instant::now(),
            )),
        };
        *used = Instant::now();
        use_it(exec)
    }

    /// Launches the graph's executable.
    pub fn launch(&self, name: &str, stream: &Stream) -> Result<Launch> {
        self.with_exec(name, |exec| exec.launch(stream))
    }

    /// Brings the graph's executable up to date with the graph.
    pub fn update(&self, name: &str) -> Result<Updated> {
        let graph = self.get(name)?;
        self.with_exec(name, |exec| exec.update(&graph))
    }

    /// Removes a graph and its executable. Returns whether there was one.
    pub fn remove(&self, name: &str) -> bool {
        let removed = self.entries.lock().remove(name);
        removed.is_some()
    }

    /// Drops the executables that have not been used for `idle`, with the values set on them, and
    /// returns how many. Their graphs stay.
    pub fn evict_idle(&self, idle: Duration) -> usize {
        let entries: Vec<_> = self.entries.lock().values().cloned().collect();
        let evict = |entry: &Arc<Entry>| {
            let turn = entry.exec.try_lock()?;
            (turn.try_borrow_mut().ok()?).take_if(|(_, used)| used.elapsed() >= idle)
        };
        entries.iter().filter_map(evict).count()
    }
}
