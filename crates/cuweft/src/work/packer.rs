//! Tuples and lists of arguments, and the quick way to lay out the usual ones.
//!
//! Building a graph is mostly this. Data, fixed views and parameters are only borrowed, into a
//! [`PlainLaunch`]. Anything else, a mistake too, goes [the general way](super::layout).

use bytemuck::{NoUninit, Pod};
use cuweft_ir::{self as ir, PlainLaunch};

use super::args::{Link, Type};
use super::{Arg, Shape};
use crate::memory::AnyView;
use crate::{Buffer, Condition, Param, View, ViewParam};

/// Takes a launch's arguments one by one, and answers `None` to one that is not plain.
pub struct Packer<'a, 'b> {
    launch: &'b mut PlainLaunch<'a>,
    slots: std::slice::Iter<'a, ir::ArgumentSlot>,
}

/// Gives a launch its arguments, if they and the shape are plain and they fit the kernel.
#[inline(always)]
pub(crate) fn pack_plain<'a>(
    launch: &mut PlainLaunch<'a>,
    shape: &Shape,
    args: &'a impl IntoArgs,
) -> bool {
    let slots = launch.kernel.facts.arguments.iter();
    shape.is_plain()
        && slots.len() == args.count()
        && args.pack(&mut Packer { launch, slots }).is_some()
}

impl<'a> Packer<'a, '_> {
    /// The offset of the next argument, and its bytes to write.
    #[inline(always)]
    fn next(&mut self, len: usize, given: Type) -> Option<(u32, &mut [u8])> {
        let slot = (self.slots.next()).filter(|slot| given.fits(slot, len))?;
        let start = slot.offset as usize;
        Some((
            slot.offset,
            self.launch.arguments.get_mut(start..start + len)?,
        ))
    }

    /// Writes the next argument and returns its offset.
    #[inline(always)]
    fn place(&mut self, bytes: &[u8], given: Type) -> Option<u32> {
        let (at, room) = self.next(bytes.len(), given)?;
        room.copy_from_slice(bytes);
        Some(at)
    }

    #[inline(always)]
    fn address(&mut self, at: u32, view: &'a AnyView) -> Option<()> {
        let fixed = view.source.is_none().then_some(&view.ir)?;
        self.launch.views.try_push((at, fixed)).ok()
    }

    #[inline(always)]
    fn parameter(&mut self, at: u32, parameter: &'a ir::Parameter) -> Option<()> {
        self.launch.parameters.try_push((at, parameter)).ok()
    }
}

/// What can stand in a launch's tuple of arguments: whatever converts into an [`Arg`].
pub trait KernelArg: Into<Arg> {
    #[doc(hidden)]
    fn pack<'a>(&'a self, _: &mut Packer<'a, '_>) -> Option<()> {
        None
    }
}

impl<T: NoUninit> KernelArg for T {
    #[inline(always)]
    fn pack(&self, packer: &mut Packer<'_, '_>) -> Option<()> {
        packer
            .place(bytemuck::bytes_of(self), Type::of::<T>())
            .map(drop)
    }
}

impl KernelArg for Arg {
    fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()> {
        let start = packer.place(&self.bytes, self.given)?;
        self.links.iter().try_for_each(|(within, link)| match link {
            Link::Address(view) => packer.address(start + within, view),
            Link::Parameter(parameter) => packer.parameter(start + within, parameter),
            Link::Length { .. } | Link::Condition(_) | Link::Object { .. } => None,
        })
    }
}

impl KernelArg for &Condition {}

impl<T: Pod> KernelArg for &Param<T> {
    #[inline(always)]
    fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()> {
        let at = packer.place(bytemuck::bytes_of(&self.default), Type::of::<T>())?;
        packer.parameter(at, &self.ir)
    }
}

macro_rules! views {
    ($($view:ty),*) => {$(
        impl<T: Pod> KernelArg for $view {
            #[inline(always)]
            fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()> {
                let (at, _) = packer.next(8, Type::word("pointer"))?;
                packer.address(at, &self.any)
            }
        }
    )*};
}

views!(View<T>, &View<T>, &Buffer<T>, &ViewParam<T>);

/// The arguments of a launch: a tuple of up to 24 [`KernelArg`]s, or a list of [`Arg`]s.
pub trait IntoArgs {
    #[doc(hidden)]
    fn count(&self) -> usize;

    #[doc(hidden)]
    fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()>;

    #[doc(hidden)]
    fn with_list<R>(self, read: impl FnOnce(&[Arg]) -> R) -> R;
}

macro_rules! lists {
    ($($list:ty),*) => {$(
        impl IntoArgs for $list {
            fn count(&self) -> usize {
                self.len()
            }

            fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()> {
                self.iter().try_for_each(|arg| arg.pack(packer))
            }

            fn with_list<R>(self, read: impl FnOnce(&[Arg]) -> R) -> R {
                read(&self)
            }
        }
    )*};
}

lists!(&[Arg], Vec<Arg>);

macro_rules! tuples {
    () => {
        impl IntoArgs for () {
            fn count(&self) -> usize {
                0
            }

            fn pack(&self, _: &mut Packer<'_, '_>) -> Option<()> {
                Some(())
            }

            fn with_list<R>(self, read: impl FnOnce(&[Arg]) -> R) -> R {
                read(&[])
            }
        }
    };
    ($first:ident $($rest:ident)*) => {
        #[expect(non_snake_case, reason = "each element is named after its type")]
        impl<$first: KernelArg, $($rest: KernelArg),*> IntoArgs for ($first, $($rest,)*) {
            #[inline(always)]
            fn count(&self) -> usize {
                [stringify!($first), $(stringify!($rest)),*].len()
            }

            #[inline(always)]
            fn pack<'a>(&'a self, packer: &mut Packer<'a, '_>) -> Option<()> {
                let ($first, $($rest,)*) = self;
                $first.pack(packer)?;
                $($rest.pack(packer)?;)*
                Some(())
            }

            fn with_list<Read>(self, read: impl FnOnce(&[Arg]) -> Read) -> Read {
                let ($first, $($rest,)*) = self;
                read(&[$first.into(), $($rest.into()),*])
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P Q R S T U V W X);
