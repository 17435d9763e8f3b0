//! Kernel arguments.

use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};
use cuweft_ir::{self as ir, Number};
use smallvec::{SmallVec, smallvec};

use crate::error::{Error, Result};
use crate::memory::AnyView;
use crate::{Buffer, Condition, Param, View, ViewParam};

/// What some bytes of an argument stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Address(AnyView),
    Length {
        source: std::sync::Arc<ir::ViewSource>,
        element_bytes: u64,
    },
    Parameter(ir::Parameter),
    Condition(ir::Condition),
    Object {
        object: ir::Object,
        view: ir::View,
    },
}

impl Link {
    fn bytes(&self) -> usize {
        match self {
            Link::Parameter(parameter) => match &parameter.default {
                ir::Value::Bytes(bytes) => bytes.len(),
                ir::Value::View(_) => 8,
            },
            Link::Address(_) | Link::Length { .. } | Link::Condition(_) | Link::Object { .. } => 8,
        }
    }
}

/// The Rust type of an argument, as far as a kernel's declaration can be held against it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Type {
    pub(super) name: &'static str,
    number: Option<Number>,
}

impl Type {
    pub(super) const UNKNOWN: Self = Self {
        name: "value",
        number: None,
    };

    /// An address or a handle.
    pub(super) const fn word(name: &'static str) -> Self {
        Self {
            name,
            number: Some(Number::Integer),
        }
    }

    #[inline]
    pub(super) fn of<T: 'static>() -> Self {
        macro_rules! is_one_of {
            ($($other:ty),*) => { $(std::any::TypeId::of::<T>() == std::any::TypeId::of::<$other>())||* };
        }
        let is_integer = is_one_of!(u32, i32, u64, i64, usize, isize);
        let number = is_one_of!(f32, f64).then_some(Number::Float);
        Self {
            name: std::any::type_name::<T>(),
            number: number.or(is_integer.then_some(Number::Integer)),
        }
    }

    /// Whether a kernel takes a value of it, of this size, in `slot`.
    #[inline(always)]
    pub(super) fn fits(self, slot: &ir::ArgumentSlot, bytes: usize) -> bool {
        let is_other = matches!(
            (self.number, slot.number),
            (Some(Number::Float), Some(Number::Integer))
                | (Some(Number::Integer), Some(Number::Float))
        );
        bytes == slot.bytes as usize && !is_other
    }
}

/// One kernel argument. Launches take tuples of anything that converts into it:
///
/// | Given | The kernel receives |
/// |---|---|
/// | plain data: a number, a `bool`, a `#[repr(C)]` struct | its bytes |
/// | `&Buffer<T>`, `&View<T>`, `&ViewParam<T>` | `T*` |
/// | [`view.span()`](View::span) | `struct { T* data; size_t len; }`, as `cuda::std::span<T>` |
/// | `&Param<T>` | the parameter's value |
/// | `&Condition` | a `cudaGraphConditionalHandle` |
#[derive(Clone, Debug)]
pub struct Arg {
    pub(super) bytes: SmallVec<[u8; 16]>,
    /// By rising offset, without overlap.
    pub(super) links: SmallVec<[(u32, Link); 1]>,
    pub(super) given: Type,
}

impl Arg {
    /// An argument with these bytes.
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self {
            bytes: SmallVec::from_slice(bytes),
            links: SmallVec::new(),
            given: Type::UNKNOWN,
        }
    }

    pub(crate) fn word(value: u64, link: Link, type_name: &'static str) -> Self {
        Self {
            links: smallvec![(0, link)],
            given: Type::word(type_name),
            ..value.into()
        }
    }

    /// Replaces the field at `offset` of a by-value struct, so that it can be a pointer or follow a
    /// parameter.
    ///
    /// ```
    /// # use cuweft::{Arg, Device, Graph};
    /// # use std::mem::offset_of;
    /// #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
    /// #[repr(C)]
    /// struct Step { weights: u64, rate: f32, decay: f32 }
    ///
    /// # let weights = Device::best()?.buffer::<f32>(8)?;
    /// let rate = Graph::new().param("rate", 0.1f32);
    /// let step = Arg::from(Step { decay: 0.9, ..Step::default() })
    ///     .with_field(offset_of!(Step, weights), &weights)?
    ///     .with_field(offset_of!(Step, rate), &rate)?;
    /// assert_eq!(step.as_bytes()[8..12], 0.1f32.to_ne_bytes());
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    pub fn with_field(mut self, offset: usize, field: impl Into<Arg>) -> Result<Self> {
        let field: Arg = field.into();
        let (size, end) = (field.bytes.len(), offset.saturating_add(field.bytes.len()));
        let refuse = |why| {
            Error::Argument(format!(
                "a field of {size} bytes at offset {offset} {why} the {}",
                self.given.name
            ))
        };
        if end > self.bytes.len() {
            return Err(refuse("reaches past the end of"));
        }
        if (self.links.iter())
            .any(|(at, link)| (*at as usize) < end && offset < *at as usize + link.bytes())
        {
            return Err(refuse("overlaps a pointer or parameter in"));
        }
        self.bytes[offset..end].copy_from_slice(&field.bytes);
        let place = self
            .links
            .partition_point(|(at, _)| (*at as usize) < offset);
        let links = field
            .links
            .into_iter()
            .map(|(at, link)| (at + offset as u32, link));
        self.links.insert_many(place, links);
        Ok(self)
    }

    /// Its bytes, with parameters at their defaults and zeros for pointers and conditions.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The view that it points to, if it starts with a pointer.
    pub fn as_view(&self) -> Option<View<u8>> {
        match self.links.first()? {
            (0, Link::Address(view)) => Some(View::from_any(view.clone())),
            _ => None,
        }
    }
}

impl<T: NoUninit> From<T> for Arg {
    fn from(value: T) -> Self {
        Self {
            given: Type::of::<T>(),
            ..Self::from_bytes(bytemuck::bytes_of(&value))
        }
    }
}

impl<T: Pod> From<View<T>> for Arg {
    fn from(view: View<T>) -> Self {
        Self::word(0, Link::Address(view.any), "pointer")
    }
}

impl<T: Pod> From<&View<T>> for Arg {
    fn from(view: &View<T>) -> Self {
        view.clone().into()
    }
}

impl<T: Pod> From<&Buffer<T>> for Arg {
    fn from(buffer: &Buffer<T>) -> Self {
        buffer.view().into()
    }
}

impl<T: Pod> From<&ViewParam<T>> for Arg {
    fn from(param: &ViewParam<T>) -> Self {
        View::clone(param).into()
    }
}

impl<T: Pod> From<&Param<T>> for Arg {
    fn from(param: &Param<T>) -> Self {
        let links = smallvec![(0, Link::Parameter(param.ir.clone()))];
        Self {
            links,
            ..param.default.into()
        }
    }
}

impl From<&Condition> for Arg {
    fn from(condition: &Condition) -> Self {
        Self::word(0, Link::Condition(condition.0.clone()), "condition")
    }
}

impl<T: Pod> View<T> {
    /// It as a pointer and a length in one argument, laid out as `cuda::std::span<T>`.
    pub fn span(&self) -> Arg {
        let mut links = smallvec![(0, Link::Address(self.any.clone()))];
        if let Some(source) = &self.any.source {
            let source = source.clone();
            SmallVec::push(
                &mut links,
                (
                    8,
                    Link::Length {
                        source,
                        element_bytes: Self::ELEMENT_BYTES,
                    },
                ),
            );
        }
        Arg {
            links,
            given: Type::UNKNOWN,
            ..[0, self.len() as u64].into()
        }
    }
}

/// What a view of `T` is filled with: a `T`, or a `&Param<T>`.
#[derive(Clone, Debug)]
pub struct Element<T>(pub(crate) Arg, PhantomData<T>);

impl<T: Pod> From<T> for Element<T> {
    fn from(value: T) -> Self {
        Self(value.into(), PhantomData)
    }
}

impl<T: Pod> From<&Param<T>> for Element<T> {
    fn from(param: &Param<T>) -> Self {
        Self(param.into(), PhantomData)
    }
}
