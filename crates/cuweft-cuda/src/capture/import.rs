//! From what was read of a capture to nodes of ours.

use std::sync::Arc;

use cuweft_backend::{Error, Result, native};
use cuweft_ir::{self as ir, BodyId, Edge, NodeId, Op, Rows, Side, Strided, View, verify};
use rustc_hash::FxHashMap;

use super::adopt::opaque_module;
use super::foreign::{Contents, ForeignGraph};
use super::read::{Captured, KernelWork, Work, read};
use super::{Imported, held};
use crate::context::Context;
use crate::driver::sys::{CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUfunction, CUmemorytype};
use crate::graph::{Node, OwnedGraph};
use crate::memory::placed_address;

/// What imported nodes keep alive.
#[derive(Default)]
pub(crate) struct Kept {
    /// Libraries hang state of their own on the graph that they were captured into.
    _captured: Option<OwnedGraph>,
    views: Vec<View>,
}

pub(super) fn import(mut graph: OwnedGraph, uses: &[View]) -> Result<Imported> {
    let (context, captured) = (graph.context, read(&mut graph)?);
    let allocations = allocations(&captured.nodes)?;
    let mut views = uses.to_vec();
    if let Some(contents) = contents_unless_understood(&captured)? {
        let op = ForeignGraph::op(
            graph,
            contents,
            Arc::new(Kept {
                _captured: None,
                views,
            }),
        );
        let mut graph = ir::Graph::default();
        graph.add(BodyId::ROOT, ir::Node::new(op), &[]);
        return Ok(Imported {
            graph,
            temporaries: Vec::new(),
        });
    }
    let (temporaries, _captured) = match allocations.is_empty() {
        true => (Vec::new(), Some(graph)),
        false => (held::hold(graph, allocations)?, None),
    };
    views.extend(temporaries.iter().map(ir::Buffer::whole));
    let graph = rebuild(context, captured, Arc::new(Kept { _captured, views }))?;
    Ok(Imported { graph, temporaries })
}

/// The ranges that can be held. A replay could not repeat an allocation or a free without its partner.
fn allocations(nodes: &[Work]) -> Result<Vec<std::ops::Range<u64>>> {
    let (mut ranges, mut balance) = (Vec::new(), 0);
    for work in nodes {
        match work {
            Work::Alloc(range) => {
                balance += 1;
                ranges.extend(range.clone());
            }
            Work::Free => balance -= 1,
            _ => {}
        }
    }
    if balance != 0 {
        let why = "captured calls must free exactly the memory that they allocate; give them a buffer for what outlives them";
        return Err(Error::Unsupported(why.into()));
    }
    Ok(ranges)
}

fn contents_unless_understood(captured: &Captured) -> Result<Option<Contents>> {
    let any = |is: fn(&Work) -> bool| captured.nodes.iter().any(is);
    if any(|work| matches!(work, Work::Conditional)) {
        let why = "the driver can neither read back nor embed a captured conditional node; build it with cuweft, and capture its body";
        return Err(Error::Unsupported(why.into()));
    }
    let is_understood = captured.edges.iter().all(|(_, _, kind)| kind.is_some())
        && !any(|work| matches!(work, Work::Other | Work::OddKernel | Work::Alloc(None)));
    Ok(if is_understood {
        None
    } else if any(|work| matches!(work, Work::Alloc(_))) {
        Some(Contents::Allocating)
    } else if any(|work| matches!(work, Work::Other)) {
        Some(Contents::Mixed)
    } else {
        Some(Contents::Plain)
    })
}

fn rebuild(context: &'static Context, captured: Captured, kept: Arc<Kept>) -> Result<ir::Graph> {
    let Captured { nodes, edges, code } = captured;
    let module = opaque_module(context, native::wrap(Box::new(Arc::clone(&kept))));
    let kernels = code
        .into_iter()
        .map(|(raw, code)| (raw, code.into_kernel(&module)))
        .collect();
    let importer = Importer {
        context,
        kept,
        kernels,
    };
    let mut graph = ir::Graph::default();
    let mut add = |work| Ok(graph.add(BodyId::ROOT, ir::Node::new(importer.op(work)?), &[]));
    let ids = nodes
        .into_iter()
        .map(&mut add)
        .collect::<Result<Vec<NodeId>>>()?;
    for (from, to, kind) in edges {
        graph.add_edge(
            Edge {
                from: ids[from],
                kind: kind.unwrap_or_default(),
            },
            ids[to],
        );
    }
    Ok(graph)
}

struct Importer {
    context: &'static Context,
    kept: Arc<Kept>,
    kernels: FxHashMap<CUfunction, ir::Kernel>,
}

impl Importer {
    fn op(&self, work: Work) -> Result<Op> {
        let context = self.context.raw();
        let (known, mut as_captured) = match work {
            Work::Kernel(KernelWork {
                function,
                shape,
                attributes,
                arguments,
            }) => {
                let kernel = self.kernels[&function].clone();
                return Ok(Op::Kernel(ir::Launch {
                    kernel,
                    shape,
                    attributes,
                    arguments: arguments.into(),
                    references: Default::default(),
                }));
            }
            Work::Empty | Work::Alloc(_) | Work::Free => return Ok(Op::Empty),
            Work::Copy(copy) => (self.copy(&copy), Node::copy(&copy, context)),
            Work::Fill(fill) => (self.fill(&fill), Node::fill(&fill, context)),
            Work::Conditional | Work::OddKernel | Work::Other => {
                unreachable!("such a capture stays whole")
            }
        };
        if let Some(op) = known.filter(|op| verify::op(op).is_ok()) {
            return Ok(op);
        }
        // It reaches memory that no view stands for.
        let mut graph = OwnedGraph::new(self.context)?;
        // SAFETY: the driver has accepted this description once, and its memory outlives the nodes.
        unsafe { graph.add_root(&mut as_captured) }?;
        Ok(ForeignGraph::op(
            graph,
            Contents::Plain,
            Arc::clone(&self.kept),
        ))
    }

    /// The view of these bytes, if one of the known views holds them all.
    fn view(&self, address: u64, bytes: u64) -> Option<View> {
        let linear = self
            .kept
            .views
            .iter()
            .filter(|view| view.buffer.kind != ir::MemoryKind::Array);
        linear
            .into_iter()
            .find_map(|view| view.part(address.checked_sub(placed_address(view))?, bytes))
    }

    fn copy(&self, copy: &CUDA_MEMCPY3D) -> Option<Op> {
        let extent = [copy.WidthInBytes, copy.Height, copy.Depth].map(|side| side as u64);
        let end = |type_, host: usize, device, origin: [usize; 3], pitch: usize, rows: usize| {
            let start = match type_ {
                CUmemorytype::CU_MEMORYTYPE_HOST => host as u64,
                CUmemorytype::CU_MEMORYTYPE_DEVICE | CUmemorytype::CU_MEMORYTYPE_UNIFIED => device,
                _ => return None,
            };
            let (pitch, rows) = (extent[0].max(pitch as u64), extent[1].max(rows as u64));
            let corner = Side {
                origin: origin.map(|side| side as u64),
                pitch,
                rows,
            }
            .row_offset(0, 0);
            let side = Side {
                origin: [0; 3],
                pitch,
                rows,
            };
            let bytes =
                side.row_offset(extent[1].checked_sub(1)?, extent[2].checked_sub(1)?) + extent[0];
            Some((self.view(start + corner, bytes)?, side))
        };
        let (to, to_side) = end(
            copy.dstMemoryType,
            copy.dstHost.addr(),
            copy.dstDevice,
            [copy.dstXInBytes, copy.dstY, copy.dstZ],
            copy.dstPitch,
            copy.dstHeight,
        )?;
        let (from, from_side) = end(
            copy.srcMemoryType,
            copy.srcHost.addr(),
            copy.srcDevice,
            [copy.srcXInBytes, copy.srcY, copy.srcZ],
            copy.srcPitch,
            copy.srcHeight,
        )?;
        let strided = (extent[1..] != [1, 1]).then(|| {
            Box::new(Strided {
                extent,
                to: to_side,
                from: from_side,
            })
        });
        Some(Op::Copy(ir::Copy { to, from, strided }))
    }

    fn fill(&self, fill: &CUDA_MEMSET_NODE_PARAMS) -> Option<Op> {
        let rows = Rows {
            width: fill.width as u64,
            height: fill.height as u64,
            pitch: fill.pitch as u64,
        };
        let bytes =
            rows.height.checked_sub(1)? * rows.pitch + rows.width * u64::from(fill.elementSize);
        Some(Op::Fill(ir::Fill {
            to: self.view(fill.dst, bytes)?,
            element: fill
                .value
                .to_le_bytes()
                .get(..fill.elementSize as usize)?
                .into(),
            rows: (rows.height > 1).then_some(rows),
        }))
    }
}
