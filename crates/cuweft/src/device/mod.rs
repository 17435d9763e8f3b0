//! Choosing and opening a device.

pub(crate) mod checks;
mod generated;
mod graph_memory;

use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use cuweft_backend as backend;
use cuweft_ir::{DeviceId, DeviceInfo, DeviceKind};
use parking_lot::Mutex;

use crate::error::{Error, Result, outside_callback, setting};
use crate::stream::{Mark, Timeline};

pub(crate) use generated::ForPlanning;

/// A GPU, or the CPU running the same PTX.
///
/// A device is opened once and stays open for the life of the process, so this handle is cheap to
/// copy. A GPU is used through its primary context, which other CUDA libraries share.
#[derive(Clone)]
pub struct Device(&'static Opened);

struct Opened {
    backend: Box<dyn backend::Device>,
    timelines: Mutex<Vec<Weak<Timeline>>>,
    /// The last work of dropped streams that could not be waited for.
    unsettled: Mutex<Vec<Mark>>,
    generated: generated::Cache,
    arenas: Mutex<graph_memory::Counter>,
}

static OPENED: Mutex<Vec<Device>> = Mutex::new(Vec::new());

impl Device {
    /// The first GPU if there is one, else the CPU. [`why_no_gpu`](Self::why_no_gpu) tells why.
    ///
    /// The environment variable `CUWEFT_DEVICE` forces the choice: `cpu` or `cuda`, optionally with
    /// an ordinal as in `cuda:1`. A forced GPU that is missing is an error.
    ///
    /// ```
    /// let device = cuweft::Device::best()?;
    /// println!("running on {device}");
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn best() -> Result<Self> {
        outside_callback()?;
        match setting("CUWEFT_DEVICE", parse_id)? {
            Some(id) => Self::open(id),
            None if Self::why_no_gpu().is_some() => Ok(Self::cpu(0)),
            None => Self::cuda(0),
        }
    }

    /// Why there is no usable GPU, or `None` if there is one.
    pub fn why_no_gpu() -> Option<&'static str> {
        static REASON: OnceLock<Option<String>> = OnceLock::new();
        let probe = || match cuweft_cuda::device_count() {
            Ok(0) => Some("the CUDA driver finds no GPU".to_owned()),
            Ok(_) => None,
            Err(error) => Some(error.to_string()),
        };
        REASON.get_or_init(probe).as_deref()
    }

    /// A CPU device. Each ordinal is a device of its own, for testing graphs that span several.
    pub fn cpu(ordinal: u16) -> Self {
        let kind = DeviceKind::Cpu;
        Self::open(DeviceId { kind, ordinal }).expect("the CPU is always there")
    }

    /// A GPU.
    pub fn cuda(ordinal: u16) -> Result<Self> {
        outside_callback()?;
        let kind = DeviceKind::Cuda;
        Self::open(DeviceId { kind, ordinal })
    }

    fn open(id: DeviceId) -> Result<Self> {
        let mut opened = OPENED.lock();
        if let Some(device) = opened.iter().find(|device| device.id() == id) {
            return Ok(device.clone());
        }
        let backend = match id.kind {
            DeviceKind::Cpu => {
                // Opening the CPU cannot fail, so a bad setting is reported with the first stream.
                checks::from_environment()
                    .unwrap_or_default()
                    .apply_to(id.ordinal);
                cuweft_cpu::device(id.ordinal)
            }
            DeviceKind::Cuda => cuweft_cuda::device(id.ordinal).map_err(Error::Device)?,
        };
        let device = Self(Box::leak(Box::new(Opened {
            backend,
            timelines: Mutex::default(),
            unsettled: Mutex::default(),
            generated: generated::Cache::default(),
            arenas: Mutex::default(),
        })));
        opened.push(device.clone());
        Ok(device)
    }

    pub(crate) fn opened() -> Vec<Self> {
        OPENED.lock().clone()
    }

    /// The device that a resource was made on.
    pub(crate) fn of(id: DeviceId) -> Self {
        Self::open(id).expect("a resource's device is open")
    }

    /// Its back end and ordinal.
    pub fn id(&self) -> DeviceId {
        self.info().id
    }

    /// Its name and limits.
    pub fn info(&self) -> &'static DeviceInfo {
        self.0.backend.info()
    }

    /// Whether it is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.id().kind == DeviceKind::Cuda
    }

    /// Waits for all work on its streams, and returns the first failure among it. A stream that is
    /// capturing is waited for like any other, and its capture goes on.
    pub fn synchronize(&self) -> Result<()> {
        self.usable()?;
        let mut outcome = Ok(());
        for timeline in self.timelines() {
            outcome = outcome.and(timeline.wait_for_all());
        }
        let is_over = |mark: &mut Mark| mark.is_finished();
        let _over: Vec<_> = self.0.unsettled.lock().extract_if(.., is_over).collect();
        outcome
    }

    /// The back end, unless this thread is inside a host callback or the GPU is lost.
    pub(crate) fn backend(&self) -> Result<&'static dyn backend::Device> {
        self.usable()?;
        Ok(&*self.0.backend)
    }

    /// Keeps a dropped stream, with all that its work holds, until a wait finds that work over.
    pub(crate) fn keep_until_over(&self, last: Mark) {
        self.0.unsettled.lock().push(last);
    }

    pub(crate) fn adopt(&self, timeline: &Arc<Timeline>) {
        let mut timelines = self.0.timelines.lock();
        timelines.retain(|timeline| timeline.strong_count() > 0);
        timelines.push(Arc::downgrade(timeline));
    }

    pub(crate) fn timelines(&self) -> Vec<Arc<Timeline>> {
        (self.0.timelines.lock().iter().filter_map(Weak::upgrade)).collect()
    }

    /// Has its streams let go of what only finished work holds.
    pub(crate) fn release_finished(&self) -> Result<()> {
        (self.timelines().iter()).try_for_each(|timeline| timeline.release_finished())?;
        crate::ordering::forget_finished_pointer_users();
        Ok(())
    }

    /// Allocates. Memory that only finished work still holds is released before giving up.
    pub(crate) fn allocate(
        &self,
        bytes: u64,
        kind: cuweft_ir::MemoryKind,
        purpose: backend::Purpose<'_>,
        name: &str,
    ) -> Result<Box<dyn backend::Memory>> {
        let attempt = || Ok(self.backend()?.allocate(bytes, kind, purpose, name)?);
        match attempt() {
            Err(Error::Device(backend::Error::OutOfMemory(_))) => {
                self.release_finished()?;
                attempt()
            }
            other => other,
        }
    }
}

fn parse_id(text: &str) -> Result<DeviceId, String> {
    let (kind, ordinal) = text.split_once(':').unwrap_or((text, "0"));
    let kind = match kind.to_ascii_lowercase().as_str() {
        "cpu" => Some(DeviceKind::Cpu),
        "cuda" => Some(DeviceKind::Cuda),
        _ => None,
    };
    let id = kind.zip(ordinal.parse().ok());
    id.map(|(kind, ordinal)| DeviceId { kind, ordinal })
        .ok_or_else(|| format!("{text:?} is not cpu, cuda, or either with an ordinal as in cuda:1"))
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.info().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id())
    }
}
