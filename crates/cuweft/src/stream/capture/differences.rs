//! What differs between two recordings of one step: the values that a replay would freeze.

use std::fmt;

use cuweft_ir::update::{self, Counterpart};
use cuweft_ir::{self as ir, ArgumentSlot, Launch, NodeName, Number, Op, Target, View};

use crate::error::{Result, hexadecimal};
use crate::{Buffer, Device, Graph, Stream};

/// The name of every buffer that holds a copy of host bytes.
const UPLOADED: &str = "uploaded elements";
/// How many differing bytes of one value are shown.
const MOST_SHOWN: usize = 16;

/// One thing that differs between two graphs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The node, as the second graph has it; `None` if their numbers of nodes differ.
    pub node: Option<NodeName>,
    /// The place of the kernel's argument, from zero, if it is one. Messages count from one.
    pub argument: Option<usize>,
    /// What differs, with both values.
    pub what: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(node) = &self.node {
            write!(f, "{node}: ")?;
        }
        f.write_str(&self.what)
    }
}

impl Device {
    /// A buffer with a copy of host elements, which nothing is to write.
    #[track_caller]
    pub(crate) fn uploaded<T: bytemuck::Pod>(&self, elements: &[T]) -> Result<Buffer<T>> {
        Ok(self.buffer_from(elements)?.named(UPLOADED))
    }
}

impl Stream {
    /// Captures `step` twice, and returns each value that differs: a replay would repeat one of them
    /// for ever. Make those [parameters](Graph::param), or capture the step anew each time and
    /// [update](crate::Exec::update) the executable. Nothing runs on the device.
    ///
    /// ```
    /// # use cuweft::{Device, Ops};
    /// # let device = Device::best()?;
    /// let (x, mut steps) = (device.buffer::<u32>(4)?, 0);
    /// let frozen = device.stream()?.check_capture(|stream| {
    ///     steps += 1;
    ///     stream.fill(&x, steps)
    /// })?;
    /// assert_eq!(frozen[0].what, "its element is 0x00000001, then 0x00000002");
    /// # Ok::<(), cuweft::Error>(())
    /// ```
    #[track_caller]
    pub fn check_capture<R>(
        &self,
        mut step: impl FnMut(&Stream) -> Result<R>,
    ) -> Result<Vec<Difference>> {
        self.capture(&mut step)?
            .differences(&self.capture(&mut step)?)
    }
}

impl Graph {
    /// Where `other` differs from it, node by node in the order in which they were added. If their
    /// structures differ, only that is returned. Graph buffers in like places count as the same,
    /// uploads are compared by their bytes, and host and foreign nodes are not compared.
    pub fn differences(&self, other: &Graph) -> Result<Vec<Difference>> {
        let (first, second) = (self.to_ir()?, other.to_ir()?);
        let pairing = match update::pair((&first, self.body()), (&second, other.body())) {
            Ok(pairing) => pairing,
            Err(mismatch) => {
                let (counts, reason) = ((first.len(), second.len()), mismatch.reason);
                return Ok(vec![Difference {
                    node: mismatch.node.map(|id| second.name_of(id)),
                    argument: None,
                    what: format!("{reason} ({} nodes, then {})", counts.0, counts.1),
                }]);
            }
        };
        let mut differences = Vec::new();
        for Counterpart { old, new, node } in pairing.nodes {
            let mut found = Found::default();
            found.ops(&first[old].op, &node.op)?;
            differences.extend(found.0.into_iter().map(|(argument, what)| Difference {
                node: Some(second.name_of(new)),
                argument,
                what,
            }));
        }
        Ok(differences)
    }
}

/// The differences within one node, each with its argument.
#[derive(Default)]
struct Found(Vec<(Option<usize>, String)>);

impl Found {
    fn note(&mut self, part: &str, values: Values) {
        (self.0).extend(
            values.map(|[first, second]| (None, format!("{part} is {first}, then {second}"))),
        );
    }

    fn values<T: PartialEq + fmt::Debug>(&mut self, part: &str, first: T, second: T) {
        self.note(
            part,
            (first != second).then(|| [first, second].map(|value| format!("{value:?}"))),
        );
    }

    fn ops(&mut self, first: &Op, second: &Op) -> Result<()> {
        match (first, second) {
            (Op::Kernel(first), Op::Kernel(second)) => self.launches(first, second)?,
            (Op::Copy(first), Op::Copy(second)) => {
                self.note("its destination", views(&first.to, &second.to)?);
                self.note("its source", views(&first.from, &second.from)?);
                self.values("its box", &first.strided, &second.strided);
            }
            (Op::Fill(first), Op::Fill(second)) => {
                self.note("its destination", views(&first.to, &second.to)?);
                self.note("its element", bytes(&first.element, &second.element));
                self.values("its rows", first.rows, second.rows);
            }
            // Each recording makes these anew, and nothing can look inside.
            (Op::Host(_) | Op::Foreign(_), _) => {}
            _ => self.values("its work", first, second),
        }
        Ok(())
    }

    fn launches(&mut self, first: &Launch, second: &Launch) -> Result<()> {
        let code = |launch: &'_ Launch| {
            (
                launch.kernel.name.clone(),
                launch.kernel.facts.arguments.clone(),
            )
        };
        if code(first) != code(second) {
            let names = [first, second].map(|launch| launch.kernel.name.clone());
            self.note("its kernel", Some(names));
            return Ok(());
        }
        self.values("its shape", first.shape, second.shape);
        // A footprint follows from the arguments.
        let [before, after] = [first, second].map(|launch| ir::Attributes {
            footprint: None,
            ..launch.attributes.clone()
        });
        self.values("its set of attributes", before, after);
        for (index, slot) in first.kernel.facts.arguments.iter().enumerate() {
            let values = arguments(slot, first, second)?;
            self.0.extend(values.map(|[first, second]| {
                (
                    Some(index),
                    format!("argument {} is {first}, then {second}", index + 1),
                )
            }));
        }
        Ok(())
    }
}

/// Two values that differ, in words.
type Values = Option<[String; 2]>;

fn arguments(slot: &ArgumentSlot, first: &Launch, second: &Launch) -> Result<Values> {
    let place = slot.offset..slot.offset + slot.bytes;
    let references = first.references.iter().chain(&second.references);
    for at in references
        .map(|reference| reference.at)
        .filter(|at| place.contains(at))
    {
        if let Some(values) = targets(target_at(first, at), target_at(second, at))? {
            return Ok(Some(values));
        }
    }
    let both =
        [first, second].map(|launch| &launch.arguments[place.start as usize..place.end as usize]);
    let number = |value: &[u8]| match (slot.number?, value.len()) {
        (Number::Float, 4) => Some(format!("{:?}", bytemuck::pod_read_unaligned::<f32>(value))),
        (Number::Float, _) => Some(format!("{:?}", bytemuck::pod_read_unaligned::<f64>(value))),
        (Number::Integer, 4) => Some(bytemuck::pod_read_unaligned::<i32>(value).to_string()),
        (Number::Integer, _) => Some(bytemuck::pod_read_unaligned::<i64>(value).to_string()),
    };
    let numbers = || Some([number(both[0])?, number(both[1])?]);
    Ok(bytes(both[0], both[1]).map(|raw| numbers().unwrap_or(raw)))
}

fn target_at(launch: &Launch, at: u32) -> Option<&Target> {
    let reference = launch
        .references
        .iter()
        .find(|reference| reference.at == at);
    reference.map(|reference| &reference.target)
}

fn targets(first: Option<&Target>, second: Option<&Target>) -> Result<Values> {
    if let (Some(Target::View(first)), Some(Target::View(second))) = (first, second) {
        return views(first, second);
    }
    let show = |target: Option<&Target>| match target {
        Some(Target::View(view)) => view.to_string(),
        Some(other) => format!("{other:?}"),
        None => "a plain value".to_owned(),
    };
    Ok((first != second).then(|| [first, second].map(show)))
}

fn views(first: &View, second: &View) -> Result<Values> {
    let are_named = |name: &str| {
        let is_named = |view: &&View| view.buffer.name.get().is_some_and(|own| own == name);
        [first, second].iter().all(is_named)
    };
    // Each recording has its held temporaries at other addresses.
    if first == second || are_named(cuweft_cuda::HELD_TEMPORARIES) && first.bytes == second.bytes {
        return Ok(None);
    }
    if !are_named(UPLOADED) {
        return Ok(Some([first, second].map(View::to_string)));
    }
    let read = |view: &View| crate::View::<u8>::from_any(view.clone().into()).read();
    let contents = bytes(&read(first)?, &read(second)?);
    Ok(contents.map(|both| both.map(|one| format!("an upload of {one}"))))
}

/// Both values, if they differ: short ones as numbers, long ones from their first difference on.
fn bytes(first: &[u8], second: &[u8]) -> Values {
    let start = first.iter().zip(second).take_while(|(a, b)| a == b).count();
    let show = |value: &[u8]| match value.len() {
        ..=8 => hexadecimal(value),
        len => format!(
            "{:02x?} at byte {start} of {len}",
            &value[start..len.min(start + MOST_SHOWN)]
        ),
    };
    (first != second).then(|| [first, second].map(show))
}
