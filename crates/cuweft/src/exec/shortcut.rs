//! The quick way to set parameters that are only plain kernel arguments, such as a rate.
//!
//! No rule and no proof looks at such bytes, so they are written straight into the launches that
//! the back end has. The written nodes lag behind until some other change needs them.

use std::sync::Arc;

use cuweft_ir::{self as ir, Binding, NodeId, Op, Parameter};
use cuweft_opt::ArgumentPlace;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::instance::Instance;
use super::program::Program;
use super::{Exec, Loaded, Updated};
use crate::param::Assignment;

/// Where one parameter's bytes go.
struct Route {
    stops: SmallVec<[(NodeId, ArgumentPlace); 1]>,
    is_lagging: bool,
}

/// What is known of the parameters set since the last other change.
#[derive(Default)]
pub(super) struct Shortcuts {
    /// By the parameter's id; `None` if it has to go the long way.
    routes: FxHashMap<u64, Option<Route>>,
    /// The parameters whose values the written nodes do not have yet.
    lagging: Vec<Parameter>,
}

impl Shortcuts {
    pub(super) fn lagging(&self) -> &[Parameter] {
        &self.lagging
    }
}

fn route(parameter: &Parameter, program: &Program, instance: &Instance) -> Option<Route> {
    let ir::Value::Bytes(value) = &parameter.default else {
        return None;
    };
    let mut stops = SmallVec::new();
    for &id in program.followers(parameter).ok()? {
        let node = &program.graph[id];
        for binding in &node.bindings {
            let mut follows = false;
            binding.for_each_parameter(|other| follows |= other == parameter);
            match (binding, &node.op) {
                _ if !follows => {}
                (Binding::Bytes { at, .. }, Op::Kernel(_)) => {
                    stops.push((
                        id,
                        instance
                            .plan
                            .free_argument(&instance.expanded, id, *at, value.len())?,
                    ));
                }
                _ => return None,
            }
        }
    }
    Some(Route {
        stops,
        is_lagging: false,
    })
}

impl Exec {
    /// Applies the assignments if all have a shortcut. Otherwise no value has changed.
    pub(super) fn try_shortcut(&mut self, assignments: &[Assignment]) -> Option<Updated> {
        let (Loaded { instance, program }, _) = self.loaded.parts();
        let Shortcuts { routes, lagging } = &mut self.shortcuts;
        let mut has_route = |Assignment(parameter, _): &Assignment| {
            (routes
                .entry(parameter.id())
                .or_insert_with(|| route(parameter, program, instance)))
            .is_some()
        };
        if self.out_of_step || !assignments.iter().all(&mut has_route) {
            return None;
        }

        let (mut written, mut planned) = (
            SmallVec::<[NodeId; 8]>::new(),
            SmallVec::<[NodeId; 8]>::new(),
        );
        let mut olds = SmallVec::<[(&Parameter, ir::Value); 2]>::with_capacity(assignments.len());
        for Assignment(parameter, value) in assignments {
            let (ir::Value::Bytes(bytes), Some(Some(route))) =
                (value, routes.get_mut(&parameter.id()))
            else {
                unreachable!("only plain data has a route");
            };
            let old = program.values.set(parameter, value.clone());
            if old == *value {
                continue;
            }
            olds.push((parameter, old));
            if !std::mem::replace(&mut route.is_lagging, true) {
                lagging.push(parameter.clone());
            }
            for &(id, place) in &route.stops {
                written.push(id);
                if let ArgumentPlace::At(node, at) = place {
                    instance.overwrite_argument(node, at, bytes);
                    planned.extend((planned.last() != Some(&node)).then_some(node));
                }
            }
        }
        for ids in [&mut written, &mut planned] {
            ids.sort_unstable();
            ids.dedup();
        }
        if planned.iter().all(|&id| instance.resend(id).is_ok()) {
            return Some(Updated::InPlace {
                nodes: written.len(),
            });
        }
        olds.into_iter()
            .rev()
            .for_each(|(parameter, old)| drop(program.values.set(parameter, old)));
        self.out_of_step = true;
        None
    }
}

impl Instance {
    fn overwrite_argument(&mut self, planned: NodeId, at: u32, bytes: &[u8]) {
        let Op::Kernel(launch) = &mut Arc::make_mut(self.lowered_mut(planned)).op else {
            unreachable!("an argument's place is in a kernel");
        };
        launch.arguments[at as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}
