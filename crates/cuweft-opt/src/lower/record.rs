//! The arguments of a generated kernel, built up from its members'.

use cuweft_ir::{NodeId, Reference, Target};
use cuweft_ptx::compose::{Place, Records};

use crate::survey::kernels::low_bits;

/// What a pointer to an elided temporary holds: aligned as its view is, not null, and never followed.
pub(crate) fn no_address(target: &Target) -> [u8; 8] {
    let low = if let Target::View(view) = target {
        low_bits(view)
    } else {
        0
    };
    (256 + u64::from(low)).to_le_bytes()
}

#[derive(Default)]
pub(crate) struct Record {
    pub bytes: Vec<u8>,
    pub references: Vec<Reference>,
    /// The place of each parameter of each member.
    pub members: Vec<(NodeId, Vec<Place>)>,
    alignment: usize,
}

impl Record {
    pub(super) fn put(&mut self, bytes: &[u8], alignment: usize) -> Place {
        self.alignment = self.alignment.max(alignment);
        self.bytes
            .resize(self.bytes.len().next_multiple_of(alignment), 0);
        self.bytes.extend_from_slice(bytes);
        (self.bytes.len() - bytes.len()) as Place
    }

    pub(super) fn put_reference(&mut self, target: Target) -> Place {
        let at = self.put(&[0; 8], 8);
        self.references.push(Reference { at, target });
        at
    }

    /// Appends records of one size.
    pub(super) fn put_all(&mut self, records: impl IntoIterator<Item = Record>) -> Records {
        let mut placed = Records {
            start: 0,
            stride: 0,
            count: 0,
        };
        for record in records {
            let alignment = record.alignment.max(1);
            let start = self.put(&record.bytes, alignment);
            if placed.count == 0 {
                (placed.start, placed.stride) =
                    (start, record.bytes.len().next_multiple_of(alignment) as u32);
            }
            placed.count += 1;
            let moved = |reference: Reference| Reference {
                at: start + reference.at,
                ..reference
            };
            self.references
                .extend(record.references.into_iter().map(moved));
            for (node, mut places) in record.members {
                places.iter_mut().for_each(|place| *place += start);
                self.members.push((node, places));
            }
        }
        placed
    }

    /// Equal for records that can be laid side by side for one piece of code.
    pub(super) fn form(&self) -> (usize, usize) {
        (self.bytes.len(), self.alignment)
    }
}
