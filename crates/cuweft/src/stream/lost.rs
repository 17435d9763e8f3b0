//! After a fatal fault of a GPU, every call that needs one returns that fault.
//!
//! The driver says that the process must restart, so the fault counts for all its GPUs. Whatever was
//! in flight is never released: the driver does not say that its host functions have ended.

use std::sync::{Arc, OnceLock};

use cuweft_ir::NodeName;

use crate::error::{Error, Result, outside_callback};
use crate::exec::diagnose::Watch;
use crate::{Device, DeviceError};

/// The most graphs, or nodes, that the error names.
const MOST_NAMED: usize = 8;

static LOSS: OnceLock<Loss> = OnceLock::new();

struct Loss {
    node: Option<NodeName>,
    message: String,
}

impl Loss {
    /// The driver does not say which work faulted, so this names all that was not known to be over.
    fn blamed_on_launches(message: &str) -> Self {
        let gpus = Device::opened().into_iter().filter(Device::is_gpu);
        let timelines = gpus.flat_map(|gpu| gpu.timelines());
        let mut watches: Vec<_> = timelines.flat_map(|it| it.launches_in_flight()).collect();
        watches.sort_unstable_by_key(Arc::as_ptr);
        watches.dedup_by_key(|watch| Arc::as_ptr(watch));
        let running: Vec<_> = (watches.iter())
            .filter_map(|watch| Some((watch.running()?, &watch.graph)))
            .collect();
        let (node, message) = match &running[..] {
            [] => (None, among_graphs(&watches, message)),
            [(node, graph)] => (Some(node.clone()), format!("in graph {graph:?}: {message}")),
            several => {
                let name = |(node, graph): &(NodeName, _)| format!("{node} in graph {graph:?}");
                let names: Vec<_> = several.iter().take(MOST_NAMED).map(name).collect();
                let (count, names) = (several.len(), names.join(" and "));
                let text =
                    format!("while {count} nodes were running, among them {names}: {message}");
                (None, text)
            }
        };
        Self { node, message }
    }

    fn error(&self) -> Error {
        let error = DeviceError::Lost(self.message.clone());
        match self.node.clone().map(Box::new) {
            Some(node) => Error::DeviceAt { node, error },
            None => Error::Device(error),
        }
    }
}

fn among_graphs(watches: &[Arc<Watch>], message: &str) -> String {
    let mut graphs: Vec<_> = watches.iter().map(|watch| &watch.graph).collect();
    graphs.sort_unstable();
    graphs.dedup();
    let hint = "; run with CUWEFT_LOCATE=1 to find the node";
    match graphs[..] {
        [] => message.to_owned(),
        [graph] => format!("while graph {graph:?} was in flight: {message}{hint}"),
        _ => format!(
            "while {} graphs were in flight, among them {:?}: {message}{hint}",
            graphs.len(),
            &graphs[..graphs.len().min(MOST_NAMED)]
        ),
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Lost(message) => {
                let loss = Loss::blamed_on_launches(&message);
                LOSS.get_or_init(|| loss).error()
            }
            other => Self::Device(other),
        }
    }
}

impl Device {
    /// Refuses to go on inside a host callback, or on a GPU that is lost.
    #[inline]
    pub(crate) fn usable(&self) -> Result<()> {
        outside_callback()?;
        match LOSS.get() {
            Some(loss) if self.is_gpu() => Err(loss.error()),
            _ => Ok(()),
        }
    }
}
