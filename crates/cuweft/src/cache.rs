//! Executables by shape, which share one arena and keep within a budget.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use cuweft_ir as ir;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::error::{Error, Result, outside_callback};
use crate::exec::{Draft, Needs, SharedArena};
use crate::{Device, Exec, ExecOptions, Graph, Path, Statistics, ordering};

/// How many replaced executables are kept for each key, in case their structure comes back.
const SPARES_PER_KEY: usize = 3;

/// The limits of an [`ExecCache`], and how it instantiates.
#[derive(Clone, Debug, PartialEq)]
pub struct CacheOptions {
    /// The options of every executable.
    pub exec: ExecOptions,
    /// The most [bytes](CacheStatistics::bytes) that it may hold. By default there is no limit.
    pub budget: u64,
    /// The most executables that it may hold, 256 by default. It bounds the driver's own memory.
    pub capacity: usize,
}

impl Default for CacheOptions {
    fn default() -> Self {
        Self {
            exec: ExecOptions::default(),
            budget: u64::MAX,
            capacity: 256,
        }
    }
}

/// What an [`ExecCache`] holds and has done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStatistics {
    /// Look-ups that found their key.
    pub hits: u64,
    /// Look-ups that did not.
    pub misses: u64,
    /// Entries dropped to keep within the budget or the capacity.
    pub evictions: u64,
    /// Instantiations, launches, updates and errors of all its executables, past and present.
    pub execs: Statistics,
    /// The size of the shared arena.
    pub arena_bytes: u64,
    /// How many times the arena has been allocated. After each but the first, an executable is
    /// instantiated again when it is next used.
    pub arena_allocations: u64,
    /// The buffers that were made while the entries were built, and the temporaries that cannot be
    /// shared.
    pub entry_bytes: u64,
}

impl CacheStatistics {
    /// What counts against the budget.
    pub fn bytes(&self) -> u64 {
        self.arena_bytes + self.entry_bytes
    }
}

/// An entry of an [`ExecCache`].
#[derive(Debug)]
pub struct Cached<S> {
    /// The executable.
    pub exec: Exec,
    /// What building it returned, such as its parameters and buffers.
    pub handles: S,
    own: OwnBuffers,
    last_used: u64,
}

/// The sizes of the buffers that were made for one entry, by id.
type OwnBuffers = FxHashMap<u64, u64>;

impl<S> Cached<S> {
    fn needs(&self) -> Needs {
        with_buffers(self.exec.needs(), &self.own)
    }
}

fn with_buffers(arenas: Needs, own: &OwnBuffers) -> Needs {
    Needs {
        private: arenas.private + own.values().sum::<u64>(),
        ..arenas
    }
}

/// Executables by key, usually a [bucket](crate::Buckets) of shapes.
///
/// Their temporaries share one arena, as large as the largest needs, so their launches run one after
/// another, even on different streams. To keep within its [limits](CacheOptions), the cache drops
/// the entries that were used longest ago. Evicting, and growing the arena, wait for the launches
/// that still use the memory.
///
/// ```
/// # use cuweft::{CacheOptions, Device, ExecCache, Ops};
/// # let device = Device::best()?;
/// # let stream = device.stream()?;
/// let x = device.buffer::<u8>(4)?;
/// let mut cache = ExecCache::new(&device, CacheOptions::default())?;
/// for (len, value) in [(4, 1), (2, 2), (4, 3), (2, 4)] {
///     let entry = cache.get_or_build(len, |path| {
///         let value = path.graph().param("value", 0u8);
///         path.fill(&x.slice(..len)?, &value)?;
///         Ok(value)
///     })?;
///     entry.exec.set(&entry.handles, value)?;
///     entry.exec.launch(&stream)?;
/// }
/// assert_eq!(x.read()?, [4, 4, 3, 3]);
/// assert_eq!((cache.statistics().hits, cache.statistics().misses), (2, 2));
/// # Ok::<(), cuweft::Error>(())
/// ```
pub struct ExecCache<K, S = ()> {
    device: Device,
    options: CacheOptions,
    entries: FxHashMap<K, Cached<S>>,
    /// Replaced entries, oldest first. They are the first to go when room is short.
    spares: Vec<(K, Cached<S>)>,
    arena: Arc<SharedArena>,
    reserved: u64,
    execs: Arc<Mutex<Statistics>>,
    hits: u64,
    misses: u64,
    evictions: u64,
}

impl<K: Clone + Eq + Hash, S> ExecCache<K, S> {
    /// An empty cache that instantiates on `device`.
    pub fn new(device: &Device, options: CacheOptions) -> Result<Self> {
        if options.capacity == 0 {
            return Err(Error::Argument(
                "a cache's capacity must be at least 1".into(),
            ));
        }
        Ok(Self {
            device: device.clone(),
            options,
            entries: FxHashMap::default(),
            spares: Vec::new(),
            arena: Arc::new(SharedArena::new(device)),
            reserved: 0,
            execs: Arc::default(),
            hits: 0,
            misses: 0,
            evictions: 0,
        })
    }

    /// The entry for `key`, if there is one.
    pub fn get(&mut self, key: &K) -> Option<&mut Cached<S>> {
        let now = self.hits + self.misses;
        let Some(entry) = self.entries.get_mut(key) else {
            self.misses += 1;
            return None;
        };
        self.hits += 1;
        entry.last_used = now;
        Some(entry)
    }

    /// The entry for `key`. If there is none, `build` writes its graph on a new path.
    ///
    /// # Errors
    /// [`Error::OverBudget`] if the entry alone is too large. That is known before its temporaries
    /// are allocated, and evicts nothing.
    pub fn get_or_build(
        &mut self,
        key: K,
        build: impl FnOnce(&Path) -> Result<S>,
    ) -> Result<&mut Cached<S>> {
        if self.get(&key).is_none() {
            let (graph, handles, own) = self.write(&key, build)?;
            self.insert(&key, &graph, handles, own)?;
        }
        Ok(self.entries.get_mut(&key).expect("found or inserted"))
    }

    /// As [`get_or_build`](Self::get_or_build), but `build` always runs. An executable that is there
    /// already is [updated in place](Exec::update_in_place) if it can be, and replaced otherwise.
    /// The last three that were replaced are tried too, so structures that alternate are each
    /// instantiated once. Either way, every node is enabled afterwards.
    pub fn rebuild(
        &mut self,
        key: K,
        build: impl FnOnce(&Path) -> Result<S>,
    ) -> Result<&mut Cached<S>> {
        let old = self.get(&key).map(|entry| entry.exec.needs());
        let (graph, handles, own) = self.write(&key, build)?;
        let is_updated = match old {
            Some(arenas) => self.update(&key, &graph, with_buffers(arenas, &own))?,
            None => false,
        };
        match self.entries.get_mut(&key) {
            Some(entry) if is_updated => (entry.handles, entry.own) = (handles, own),
            _ => match self.updated_spare(&key, &graph)? {
                Some(exec) => self.put(&key, exec.needs(), handles, own, |_| Ok(exec))?,
                None => self.insert(&key, &graph, handles, own)?,
            },
        }
        Ok(self.entries.get_mut(&key).expect("updated or inserted"))
    }

    /// Runs `build`, and finds the buffers that it or an earlier build for `key` made.
    fn write(
        &self,
        key: &K,
        build: impl FnOnce(&Path) -> Result<S>,
    ) -> Result<(Graph, S, OwnBuffers)> {
        outside_callback()?;
        let (graph, first_new) = (Graph::new(), ir::Resource::new(()).id());
        let handles = build(&graph.path(&self.device))?;
        let was_own = |id| (self.entries.get(key)).is_some_and(|old| old.own.contains_key(&id));
        let mut own = OwnBuffers::default();
        for (_, node) in graph.to_ir()?.nodes() {
            ordering::for_each_use(&node.op, |buffer, _| {
                if buffer.id() > first_new || was_own(buffer.id()) {
                    own.insert(buffer.id(), buffer.bytes);
                }
            });
        }
        Ok((graph, handles, own))
    }

    /// Whether the entry's executable has taken the graph in place.
    fn update(&mut self, key: &K, graph: &Graph, needs: Needs) -> Result<bool> {
        let updated = self.with_room(Some(key), needs, |cache| {
            let entry = cache.entries.get_mut(key).expect("never its own victim");
            entry.exec.try_update(graph)
        });
        match updated {
            // The new graph's temporaries may be smaller than the old one's.
            Err(Error::OverBudget { .. }) => Ok(false),
            other => other,
        }
    }

    /// Takes out a spare for `key` that has taken the graph in place.
    fn updated_spare(&mut self, key: &K, graph: &Graph) -> Result<Option<Exec>> {
        for (index, (other, spare)) in self.spares.iter_mut().enumerate().rev() {
            if other == key && spare.exec.try_update(graph)? {
                return Ok(Some(self.spares.remove(index).1.exec));
            }
        }
        Ok(None)
    }

    fn insert(&mut self, key: &K, graph: &Graph, handles: S, own: OwnBuffers) -> Result<()> {
        let draft = Draft::new(graph, &self.device, &self.options.exec)?;
        self.put(key, draft.needs(), handles, own, |cache| {
            let mut exec = draft.instantiate(Some(Arc::clone(&cache.arena)), &cache.execs)?;
            exec.upload_as_asked(&cache.options.exec)?;
            Ok(exec)
        })
    }

    /// Makes room for an executable with these arenas, makes it, and enters it for `key`.
    fn put(
        &mut self,
        key: &K,
        arenas: Needs,
        handles: S,
        own: OwnBuffers,
        make: impl FnOnce(&mut Self) -> Result<Exec>,
    ) -> Result<()> {
        let entry = Cached {
            exec: self.with_room(Some(key), with_buffers(arenas, &own), make)?,
            handles,
            own,
            last_used: self.hits + self.misses - 1,
        };
        let Some(replaced) = self.entries.insert(key.clone(), entry) else {
            return Ok(());
        };
        let is_alike = |(other, _): &(K, _)| other == key;
        if self.spares.iter().filter(|spare| is_alike(spare)).count() == SPARES_PER_KEY {
            let oldest = self.spares.iter().position(is_alike);
            self.spares.remove(oldest.expect("counted"));
        }
        self.spares.push((key.clone(), replaced));
        self.with_room(None, Needs::default(), |_| Ok(()))
    }

    /// Evicts until there is room for `needs`, in place of the entry for `key` if that is given, and
    /// then runs `take`.
    fn with_room<R>(
        &mut self,
        key: Option<&K>,
        needs: Needs,
        take: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let (budget, alone) = (self.options.budget, self.beside([], needs));
        if alone.total() > budget {
            return Err(Error::OverBudget {
                needed: alone.total(),
                available: budget,
            });
        }
        let most_others = self.options.capacity - usize::from(key.is_some());
        let total = loop {
            let others = || self.entries.iter().filter(|(other, _)| Some(*other) != key);
            let staying = || others().map(|(_, entry)| entry).chain(self.spare_entries());
            let total = self.beside(staying(), needs);
            if total.total() <= budget && staying().count() <= most_others {
                break total;
            }
            let victim = if self.spares.is_empty() {
                let oldest = others().min_by_key(|(_, entry)| entry.last_used);
                let oldest = oldest.expect("it fits alone").0.clone();
                self.evictions += 1;
                self.entries.remove(&oldest).expect("found")
            } else {
                self.spares.remove(0).1
            };
            victim.exec.settle()?;
        };
        let taken = self.bound_arena(total).and_then(|()| take(self));
        if taken.is_err() {
            self.bound_arena(self.needs())?;
        }
        taken
    }

    fn spare_entries(&self) -> impl Iterator<Item = &Cached<S>> {
        self.spares.iter().map(|(_, spare)| spare)
    }

    /// What these entries and one more take together.
    fn beside<'a>(&self, entries: impl IntoIterator<Item = &'a Cached<S>>, more: Needs) -> Needs
    where
        S: 'a,
    {
        let mut total = more;
        total.shareable = total.shareable.max(self.reserved);
        for needs in entries.into_iter().map(Cached::needs) {
            total.shareable = total.shareable.max(needs.shareable);
            total.private += needs.private;
        }
        total
    }

    fn needs(&self) -> Needs {
        let all = self.entries.values().chain(self.spare_entries());
        self.beside(all, Needs::default())
    }

    /// Leaves the arena what the entries' own memory does not take of the budget.
    fn bound_arena(&self, total: Needs) -> Result<()> {
        let most = self.options.budget.saturating_sub(total.private);
        self.arena.bound(total.shareable, most)
    }

    /// Makes the arena at least this large, now and until [`trim`](Self::trim), so that no executable
    /// has to move later. [`Graph::arena_bytes`] says what a graph needs.
    pub fn reserve(&mut self, bytes: u64) -> Result<()> {
        let needs = Needs {
            shareable: bytes,
            private: 0,
        };
        self.with_room(None, needs, |cache| cache.arena.grow_to(bytes))?;
        self.reserved = self.reserved.max(bytes);
        Ok(())
    }

    /// Drops the entry for `key`, and returns whether there was one.
    pub fn remove(&mut self, key: &K) -> Result<bool> {
        self.spares.retain(|(other, _)| other != key);
        let was_there = self.entries.remove(key).is_some();
        self.bound_arena(self.needs()).map(|()| was_there)
    }

    /// Drops the executables that have been replaced, and gives the arena back if it is larger than
    /// the entries need. Their next use allocates it again.
    pub fn trim(&mut self) -> Result<()> {
        self.reserved = 0;
        self.spares.clear();
        let needs = self.needs();
        self.arena.bound(0, needs.shareable)?;
        self.bound_arena(needs)
    }

    /// The keys that have an entry, in no order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.entries.keys()
    }

    /// What it holds and has done.
    pub fn statistics(&self) -> CacheStatistics {
        CacheStatistics {
            hits: self.hits,
            misses: self.misses,
            evictions: self.evictions,
            execs: self.execs.lock().clone(),
            arena_bytes: self.arena.bytes(),
            arena_allocations: self.arena.allocations(),
            entry_bytes: self.needs().private,
        }
    }
}

impl<K, S> fmt::Debug for ExecCache<K, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (entries, device) = (self.entries.len(), self.device.id());
        write!(f, "ExecCache({entries} entries on {device})")
    }
}
