//! Named parameters: values that a graph's nodes follow and an executable can change.

use std::fmt;
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;

use bytemuck::Pod;
use cuweft_ir::{self as ir, ViewSource};

use crate::error::{Error, Result};
use crate::memory::AnyView;
use crate::{Graph, View};

/// A named value: a kernel argument, a field of one, a fill's element, or, if it is an unsigned
/// integer, a [`Count`].
#[derive(Clone)]
pub struct Param<T> {
    pub(crate) ir: ir::Parameter,
    pub(crate) default: T,
    range: Option<Arc<RangeCheck<T>>>,
}

type RangeCheck<T> = dyn Fn(&T) -> Result<(), String> + Send + Sync;

/// A named view. It dereferences to a [`View`] that follows it.
#[derive(Clone)]
pub struct ViewParam<T> {
    pub(crate) ir: ir::Parameter,
    view: View<T>,
}

fn data<T: Pod>(value: &T) -> ir::Value {
    ir::Value::Bytes(bytemuck::bytes_of(value).into())
}

fn refuse(parameter: &ir::Parameter, why: String) -> Error {
    let name = parameter.name.clone();
    Error::Parameter { name, why }
}

impl Graph {
    fn declare(&self, name: &str, default: ir::Value) -> ir::Parameter {
        let parameter = ir::Parameter::new(ir::ParameterInfo {
            name: name.to_owned(),
            default,
        });
        self.edit_contents(|graph| Arc::make_mut(&mut graph.parameters).push(parameter.clone()));
        parameter
    }

    /// Declares a parameter that can take any value of its type.
    ///
    /// ```
    /// # use cuweft::{Device, Graph, Ops};
    /// # let device = Device::best()?;
    /// let out = device.buffer::<f32>(3)?;
    /// let graph = Graph::new();
    /// let level = graph.param("level", 1.0f32);
    /// graph.fill(&out, &level)?;
    ///
    /// let mut exec = graph.instantiate(&device)?;
    /// exec.set(&level, 2.5)?;
    /// exec.launch(&device.stream()?)?;
    /// assert_eq!(out.read()?, [2.5; 3]);
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn param<T: Pod>(&self, name: &str, default: T) -> Param<T> {
        let ir = self.declare(name, data(&default));
        Param {
            ir,
            default,
            range: None,
        }
    }

    /// Declares a parameter that takes only values within a range. A kernel that is given it need
    /// only be safe for those.
    pub fn param_in<T>(&self, name: &str, default: T, range: RangeInclusive<T>) -> Result<Param<T>>
    where
        T: Pod + PartialOrd + fmt::Debug + Send + Sync,
    {
        let check = move |value: &T| {
            (range.contains(value).then_some(()))
                .ok_or_else(|| format!("{value:?} is outside {range:?}"))
        };
        check(&default).map_err(|why| Error::Parameter {
            name: name.to_owned(),
            why,
        })?;
        Ok(Param {
            range: Some(Arc::new(check)),
            ..self.param(name, default)
        })
    }

    /// Declares a parameter that stands for a view. It can be set to any view of the same length.
    pub fn view_param<T: Pod>(&self, name: &str, default: &View<T>) -> ViewParam<T> {
        let default = default.any.ir.clone();
        let ir = self.declare(name, ir::Value::View(default.clone()));
        let source = Some(Arc::new(ViewSource::Parameter(ir.clone())));
        let view = View::from_any(AnyView {
            ir: default,
            source,
        });
        ViewParam { ir, view }
    }
}

/// A new value for a parameter, checked against its declaration.
#[derive(Debug)]
pub struct Assignment(pub(crate) ir::Parameter, pub(crate) ir::Value);

/// A parameter that can be set to a `V`.
pub trait Settable<V> {
    /// Checks a new value.
    fn assign(&self, value: V) -> Result<Assignment>;
}

impl<T: Pod> Settable<T> for Param<T> {
    fn assign(&self, value: T) -> Result<Assignment> {
        let checked = self.range.as_ref().map_or(Ok(()), |check| check(&value));
        checked.map_err(|why| refuse(&self.ir, why))?;
        Ok(Assignment(self.ir.clone(), data(&value)))
    }
}

impl<T: Pod, V: AsRef<View<T>>> Settable<V> for ViewParam<T> {
    fn assign(&self, value: V) -> Result<Assignment> {
        let (view, expected) = (value.as_ref(), self.view.len());
        if view.len() != expected {
            let why = format!(
                "the view has {} elements, but must have {expected}",
                view.len()
            );
            return Err(refuse(&self.ir, why));
        }
        Ok(Assignment(
            self.ir.clone(),
            ir::Value::View(view.any.ir.clone()),
        ))
    }
}

impl<T> Param<T> {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.ir.name
    }
}

impl<T: Pod> ViewParam<T> {
    /// The view in a value that such a parameter has.
    pub(crate) fn view_in(value: &ir::Value) -> View<T> {
        match value {
            ir::Value::View(view) => View::from_any(view.clone().into()),
            ir::Value::Bytes(_) => unreachable!("a view parameter takes only views"),
        }
    }
}

impl<T> Deref for ViewParam<T> {
    type Target = View<T>;

    fn deref(&self) -> &View<T> {
        &self.view
    }
}

impl<T: fmt::Debug> fmt::Debug for Param<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({:?}, default {:?})", self.ir.name, self.default)
    }
}

impl<T> fmt::Debug for ViewParam<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ViewParam({:?}, default {:?})", self.ir.name, self.view)
    }
}

/// A length, offset or launch size: an integer, or a multiple of an unsigned [`Param`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Count(pub(crate) ir::Count);

impl Count {
    /// `ceil(self * factor / divisor)`, scaled once however often this is applied.
    pub(crate) fn scaled(self, by: u64, over: u64) -> Self {
        Self(match self.0 {
            ir::Count::Fixed(count) => ir::Count::Fixed(count.saturating_mul(by).div_ceil(over)),
            ir::Count::Scaled {
                parameter,
                factor,
                divisor,
            } => ir::Count::Scaled {
                parameter,
                factor: factor.saturating_mul(by),
                divisor: divisor.saturating_mul(over),
            },
        })
    }
}

macro_rules! counts {
    ($($unsigned:ty),*) => {$(
        impl From<$unsigned> for Count {
            fn from(count: $unsigned) -> Self {
                Self(ir::Count::Fixed(count as u64))
            }
        }

        impl From<&Param<$unsigned>> for Count {
            fn from(param: &Param<$unsigned>) -> Self {
                param.times(1)
            }
        }

        impl Param<$unsigned> {
            /// A multiple of it, such as the offset of the row that it numbers.
            pub fn times(&self, factor: usize) -> Count {
                let (parameter, factor) = (self.ir.clone(), factor as u64);
                Count(ir::Count::Scaled { parameter, factor, divisor: 1 })
            }
        }
    )*};
}

counts!(u32, u64, usize);

/// Lets a plain literal be a count. A negative one is out of every range.
impl From<i32> for Count {
    fn from(count: i32) -> Self {
        u64::try_from(count).unwrap_or(u64::MAX).into()
    }
}
