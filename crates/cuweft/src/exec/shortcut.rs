//! The quick way to set parameters that are only plain kernel arguments, such as a rate.
//!
//! No rule and no proof looks at such bytes, so they are written straight into the launches that
//! the back end has. The program lags behind until some other change needs it.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use cuweft_ir::{self as ir, Binding, NodeId, Op, Parameter, Value};
use cuweft_opt::ArgumentPlace;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::instance::Instance;
use super::program::Program;
use super::{Exec, Updated};
use crate::error::Result;
use crate::param::Assignment;

/// Where one parameter's bytes go.
struct Route {
    parameter: Parameter,
    /// Its value in the back end.
    value: Value,
    stops: SmallVec<[(NodeId, ArgumentPlace); 1]>,
}

/// A route's place among the shortcuts; `None` for a parameter that has to go the long way.
pub(super) type RouteId = Option<u32>;

/// What is known of the parameters set since the last other change.
#[derive(Default)]
pub(super) struct Shortcuts {
    by_parameter: FxHashMap<u64, RouteId>,
    routes: Vec<Route>,
}

impl Shortcuts {
    /// The values that the program may not have yet.
    pub(super) fn values(&self) -> impl Iterator<Item = (&Parameter, &Value)> {
        self.routes
            .iter()
            .map(|route| (&route.parameter, &route.value))
    }

    /// A parameter's current value.
    pub(super) fn value_of<'a>(
        &'a self,
        parameter: &'a Parameter,
        program: &'a Program,
    ) -> &'a Value {
        match self.by_parameter.get(&parameter.id()) {
            Some(&Some(route)) => &self.routes[route as usize].value,
            _ => program.values.get(parameter),
        }
    }
}

fn route(
    parameter: &Parameter,
    followers: &[NodeId],
    program: &Program,
    instance: &Instance,
) -> Option<Route> {
    let value @ Value::Bytes(bytes) = program.values.get(parameter) else {
        return None;
    };
    let mut stops = SmallVec::new();
    for &id in followers {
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
                            .free_argument(&instance.expanded, id, *at, bytes.len())?,
                    ));
                }
                _ => return None,
            }
        }
    }
    Some(Route {
        parameter: parameter.clone(),
        value: value.clone(),
        stops,
    })
}

impl Exec {
    /// Finds a parameter's route, and refuses one that the executable does not know.
    pub(super) fn route_of(&mut self, parameter: &Parameter) -> Result<RouteId> {
        let Shortcuts {
            by_parameter,
            routes,
        } = &mut self.shortcuts;
        Ok(match by_parameter.entry(parameter.id()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let (program, instance) = (&self.loaded.program, &self.loaded.instance);
                let found = route(parameter, program.followers(parameter)?, program, instance);
                let id = found.as_ref().map(|_| routes.len() as u32);
                routes.extend(found);
                *new.insert(id)
            }
        })
    }

    /// Applies the assignments if all have a route. Otherwise no value has changed.
    pub(super) fn try_shortcut(
        &mut self,
        assignments: &mut [(Assignment, RouteId)],
    ) -> Option<Updated> {
        if self.out_of_step || assignments.iter().any(|(_, route)| route.is_none()) {
            return None;
        }
        let (instance, routes) = (
            &mut self.loaded.parts().0.instance,
            &mut self.shortcuts.routes,
        );
        let (mut written, mut planned) = (
            SmallVec::<[NodeId; 8]>::with_capacity(assignments.len()),
            SmallVec::<[NodeId; 8]>::new(),
        );
        for (Assignment(_, value), route) in &mut *assignments {
            let route = &mut routes[(*route)? as usize];
            std::mem::swap(value, &mut route.value);
            let (Value::Bytes(bytes), true) = (&route.value, *value != route.value) else {
                continue;
            };
            for &(id, place) in &route.stops {
                written.push(id);
                if let ArgumentPlace::At(node, at) = place {
                    instance.overwrite_argument(node, at, bytes);
                    if planned.last() != Some(&node) {
                        planned.push(node);
                    }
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
        self.out_of_step = true;
        for (Assignment(_, value), route) in assignments.iter_mut().rev() {
            std::mem::swap(value, &mut routes[(*route)? as usize].value);
        }
        None
    }
}

impl Instance {
    fn overwrite_argument(&mut self, planned: NodeId, at: u32, bytes: &[u8]) {
        let node: &mut ir::Node = Arc::make_mut(self.lowered_mut(planned));
        let Op::Kernel(launch) = &mut node.op else {
            unreachable!("an argument's place is in a kernel");
        };
        launch.arguments[at as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}
