//! Laying any arguments out as a kernel takes them.

use cuweft_ir::verify::Problem;
use cuweft_ir::{self as ir, Binding, Op, Reference, Target};

use super::args::Link;
use super::{Arg, Binder, Shape, Site};

/// The node of a launch, and the first way in which its arguments do not fit the kernel.
pub(super) fn lay_out(
    kernel: &ir::Kernel,
    shape: &Shape,
    args: &[Arg],
    site: Site,
) -> (ir::Node, Option<Problem>) {
    let extras = shape.extras();
    let mut launch = ir::Launch {
        kernel: kernel.clone(),
        shape: shape.ir,
        attributes: ir::Attributes {
            // It was promised of another call.
            footprint: None,
            ..extras.attributes
        },
        arguments: smallvec::smallvec![0; kernel.facts.argument_bytes() as usize],
        references: Default::default(),
    };
    let mut binder = Binder {
        bindings: extras.bindings,
        views: 0,
    };
    let slots = &kernel.facts.arguments;
    let mut mistake = (slots.len() != args.len()).then(|| Problem::ArgumentCount {
        kernel: kernel.name.clone(),
        expected: slots.len(),
        given: args.len(),
    });
    for ((slot, arg), number) in slots.iter().zip(args).zip(1..) {
        if !arg.given.fits(slot, arg.bytes.len()) {
            mistake.get_or_insert_with(|| misfit(kernel, number, slot, arg));
            continue;
        }
        launch.arguments[slot.offset as usize..][..arg.bytes.len()].copy_from_slice(&arg.bytes);
        for (within, link) in &arg.links {
            add_link(&mut launch, &mut binder, slot.offset + within, link);
        }
    }
    let node = ir::Node {
        bindings: binder.bindings,
        ..ir::Node::at(Op::Kernel(launch), site)
    };
    (node, mistake)
}

fn misfit(kernel: &ir::Kernel, number: usize, slot: &ir::ArgumentSlot, arg: &Arg) -> Problem {
    let (kernel, type_name, given) = (kernel.name.clone(), arg.given.name, arg.bytes.len());
    match slot.number {
        Some(expected) if given == slot.bytes as usize => Problem::ArgumentNumber {
            kernel,
            number,
            type_name,
            expected,
        },
        _ => Problem::ArgumentSize {
            kernel,
            number,
            type_name,
            expected: slot.bytes as usize,
            given,
        },
    }
}

fn add_link(launch: &mut ir::Launch, binder: &mut Binder, at: u32, link: &Link) {
    let mut refer = |target| launch.references.push(Reference { at, target });
    match link {
        Link::Address(view) => refer(Target::View(binder.view(view))),
        Link::Condition(condition) => refer(Target::Condition(condition.clone())),
        Link::Object { object, view } => refer(Target::Object {
            object: object.clone(),
            view: binder.view(&view.clone().into()),
        }),
        Link::Length {
            source,
            element_bytes,
        } => binder.bindings.push(Binding::Length {
            at,
            source: source.clone(),
            element_bytes: *element_bytes,
        }),
        Link::Parameter(parameter) => binder.bindings.push(Binding::Bytes {
            at,
            parameter: parameter.clone(),
        }),
    }
}
