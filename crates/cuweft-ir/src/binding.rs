//! Named parameters, and how they rewrite ops.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::verify::Problem;
use crate::{Node, Op, Resource, View};

/// A named value that any number of nodes follow.
pub type Parameter = Resource<ParameterInfo>;

/// The description of a [`Parameter`].
#[derive(Debug)]
pub struct ParameterInfo {
    /// Its name.
    pub name: String,
    /// Its value until it is set.
    pub default: Value,
}

/// The value of a parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// Plain data. As a [`Count`], it is a little-endian unsigned integer of up to eight bytes.
    Bytes(smallvec::SmallVec<[u8; 16]>),
    /// A view.
    View(View),
}

/// The parameters that have been set.
#[derive(Clone, Debug, Default)]
pub struct Values(FxHashMap<Parameter, Value>);

impl Values {
    /// The parameter's current value.
    pub fn get<'a>(&'a self, parameter: &'a Parameter) -> &'a Value {
        self.0.get(parameter).unwrap_or(&parameter.default)
    }

    /// Sets a parameter to a value of its default's kind and size, and returns what it was.
    pub fn set(&mut self, parameter: &Parameter, value: Value) -> Value {
        (self.0.insert(parameter.clone(), value)).unwrap_or_else(|| parameter.default.clone())
    }

    /// The parameters that are not at their defaults.
    pub fn changed(&self) -> impl Iterator<Item = &Parameter> {
        let changed = (self.0.iter()).filter(|(parameter, value)| parameter.default != **value);
        changed.map(|(parameter, _)| parameter)
    }

    /// Forgets the parameters that `keep` rejects.
    pub fn retain(&mut self, mut keep: impl FnMut(&Parameter) -> bool) {
        self.0.retain(|parameter, _| keep(parameter));
    }

    fn bytes<'a>(&'a self, parameter: &'a Parameter) -> &'a [u8] {
        match self.get(parameter) {
            Value::Bytes(bytes) => bytes,
            Value::View(_) => unreachable!("the typed API binds data only to data parameters"),
        }
    }
}

/// A whole number: `ceil(parameter * factor / divisor)`, or a constant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Count {
    /// A constant.
    Fixed(u64),
    /// A multiple of a parameter, rounded up.
    Scaled {
        /// The parameter.
        parameter: Parameter,
        /// What it is multiplied by.
        factor: u64,
        /// What it is then divided by; not zero.
        divisor: u64,
    },
}

impl Count {
    /// Its current value, saturated so that bounds checks catch an overflow.
    pub fn evaluate(&self, values: &Values) -> u64 {
        match self {
            Count::Fixed(count) => *count,
            Count::Scaled {
                parameter,
                factor,
                divisor,
            } => {
                let bytes = values.bytes(parameter).iter();
                let value = bytes.rfold(0, |high, &byte| high << 8 | u128::from(byte));
                let scaled = (value * u128::from(*factor)).div_ceil(u128::from(*divisor));
                u64::try_from(scaled).unwrap_or(u64::MAX)
            }
        }
    }

    /// Its current value within a shape. No limit is as high as the saturated value.
    #[inline]
    pub fn evaluate_as_side(&self, values: &Values) -> u32 {
        u32::try_from(self.evaluate(values)).unwrap_or(u32::MAX)
    }

    /// The parameter that it follows.
    #[inline]
    pub fn parameter(&self) -> Option<&Parameter> {
        match self {
            Count::Fixed(_) => None,
            Count::Scaled { parameter, .. } => Some(parameter),
        }
    }
}

/// A part of a view, counted in elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// Its first element.
    pub start: Count,
    /// Its length; `None` reaches to the end.
    pub len: Option<Count>,
    /// The size of an element.
    pub element_bytes: u64,
}

impl Slice {
    /// This part of `view`.
    pub fn of(&self, view: &View, values: &Values) -> Result<View, Problem> {
        let available = view.bytes / self.element_bytes;
        let start = self.start.evaluate(values);
        let len =
            (self.len.as_ref()).map_or(available.saturating_sub(start), |len| len.evaluate(values));
        let bytes = |count: u64| count.saturating_mul(self.element_bytes);
        view.part(bytes(start), bytes(len))
            .ok_or_else(|| Problem::SliceOutOfBounds {
                buffer: view.buffer.to_string(),
                start,
                len,
                available,
            })
    }
}

/// A view that depends on parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ViewSource {
    /// A view that does not.
    Fixed(View),
    /// The value of a view parameter.
    Parameter(Parameter),
    /// A part of another.
    Slice(Box<ViewSource>, Slice),
}

impl ViewSource {
    /// The view that it currently stands for.
    pub fn evaluate(&self, values: &Values) -> Result<View, Problem> {
        match self {
            ViewSource::Fixed(view) => Ok(view.clone()),
            ViewSource::Parameter(parameter) => match values.get(parameter) {
                Value::View(view) => Ok(view.clone()),
                Value::Bytes(_) => {
                    unreachable!("the typed API binds views only to view parameters")
                }
            },
            ViewSource::Slice(whole, slice) => slice.of(&whole.evaluate(values)?, values),
        }
    }

    fn for_each_parameter<'a>(&'a self, visit: &mut impl FnMut(&'a Parameter)) {
        match self {
            ViewSource::Fixed(_) => {}
            ViewSource::Parameter(parameter) => visit(parameter),
            ViewSource::Slice(whole, slice) => {
                whole.for_each_parameter(visit);
                let counts = std::iter::once(&slice.start).chain(&slice.len);
                counts.filter_map(Count::parameter).for_each(visit);
            }
        }
    }

    /// The view at its root, if that is fixed.
    pub(crate) fn fixed_root_mut(&mut self) -> Option<&mut View> {
        match self {
            ViewSource::Fixed(view) => Some(view),
            ViewSource::Parameter(_) => None,
            ViewSource::Slice(whole, _) => whole.fixed_root_mut(),
        }
    }
}

/// The bindings of one node, which mostly has one at most.
pub type Bindings = smallvec::SmallVec<[Binding; 1]>;

/// A part of an op that follows parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Bytes among a kernel's arguments, or a fill's element.
    Bytes {
        /// Their offset.
        at: u32,
        /// The parameter that supplies them.
        parameter: Parameter,
    },
    /// One of the op's views.
    View {
        /// Its place in the order of [`Op::for_each_view`].
        index: usize,
        /// What it is.
        source: Arc<ViewSource>,
    },
    /// Eight bytes among a kernel's arguments that hold the number of elements in a view.
    Length {
        /// Their offset.
        at: u32,
        /// The view.
        source: Arc<ViewSource>,
        /// The size of an element.
        element_bytes: u64,
    },
    /// One side of a kernel's grid.
    Grid(usize, Count),
    /// One side of a kernel's blocks.
    Block(usize, Count),
    /// A kernel's dynamic shared memory.
    SharedBytes(Count),
}

impl Binding {
    /// Visits the parameters that it follows.
    pub fn for_each_parameter<'a>(&'a self, mut visit: impl FnMut(&'a Parameter)) {
        match self {
            Binding::Bytes { parameter, .. } => visit(parameter),
            Binding::View { source, .. } | Binding::Length { source, .. } => {
                source.for_each_parameter(&mut visit);
            }
            Binding::Grid(_, count) | Binding::Block(_, count) | Binding::SharedBytes(count) => {
                count.parameter().into_iter().for_each(visit);
            }
        }
    }

    fn apply(&self, op: &mut Op, values: &Values) -> Result<(), Problem> {
        let overwrite = |bytes: &mut [u8], at: u32, with: &[u8]| {
            bytes[at as usize..][..with.len()].copy_from_slice(with);
        };
        let narrow = |count: &Count| count.evaluate_as_side(values);
        match (self, op) {
            (Binding::View { index, source }, op) => {
                let (new, mut position) = (source.evaluate(values)?, 0);
                op.for_each_view_mut(|view, _| {
                    if position == *index {
                        view.clone_from(&new);
                    }
                    position += 1;
                });
            }
            (Binding::Bytes { at, parameter }, Op::Fill(fill)) => {
                overwrite(&mut fill.element, *at, values.bytes(parameter));
            }
            (Binding::Bytes { at, parameter }, Op::Kernel(launch)) => {
                overwrite(&mut launch.arguments, *at, values.bytes(parameter));
            }
            (
                Binding::Length {
                    at,
                    source,
                    element_bytes,
                },
                Op::Kernel(launch),
            ) => {
                let len = source.evaluate(values)?.bytes / element_bytes;
                overwrite(&mut launch.arguments, *at, &len.to_le_bytes());
            }
            (Binding::Grid(axis, count), Op::Kernel(launch)) => {
                launch.shape.grid[*axis] = narrow(count)
            }
            (Binding::Block(axis, count), Op::Kernel(launch)) => {
                launch.shape.block[*axis] = narrow(count)
            }
            (Binding::SharedBytes(count), Op::Kernel(launch)) => {
                launch.shape.shared_bytes = narrow(count)
            }
            (binding, op) => unreachable!("{binding:?} on a {} node", op.kind()),
        }
        Ok(())
    }
}

impl Node {
    /// Rewrites the op to follow `values`.
    pub fn bind(&mut self, values: &Values) -> Result<(), Problem> {
        (self.bindings.iter()).try_for_each(|binding| binding.apply(&mut self.op, values))
    }
}
