//! Relax: drops work that nothing reads, and edges between units that share no bytes.

use std::ops::Range;

use cuweft_ir::NodeId;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Pass;
use crate::survey::unit::{StoreId, Unit, contains, hull, overlap};
use crate::survey::{Role, Survey};

/// Marks the units that write only temporaries that nothing reads afterwards.
pub(crate) fn remove_dead_work(survey: &mut Survey<'_>) {
    let written = survey.written;
    let mut bodies: Vec<_> = written.bodies().collect();
    bodies.reverse();
    for &id in bodies
        .iter()
        .flat_map(|&body| written.order().nodes_in(body).iter().rev())
    {
        if matches!(&survey.roles[id.index()], Role::Unit(unit) if is_dead(unit, survey))
            && let Role::Unit(unit) =
                std::mem::replace(&mut survey.roles[id.index()], Role::Nothing)
        {
            survey.roles[id.index()] = Role::Dead(unit);
        }
    }
    let is_alive = |id: &NodeId| !matches!(survey.roles[id.index()], Role::Dead(_));
    for store in survey.stores.values_mut() {
        store.readers.retain(is_alive);
        store.writers.retain(is_alive);
    }
}

/// A kernel that writes nothing at all was launched for some other reason, such as to take time.
fn is_dead(unit: &Unit<'_>, survey: &Survey<'_>) -> bool {
    let mut written = unit
        .touches
        .iter()
        .filter(|touch| touch.writes())
        .peekable();
    let is_dead = |reader: NodeId| {
        reader == unit.node || matches!(survey.roles[reader.index()], Role::Dead(_))
    };
    written.peek().is_some()
        && written
            .all(|touch| !survey.is_read_later(&survey.stores[&touch.store], unit.node, is_dead))
}

/// The units of a region, and what each must follow.
pub(crate) struct Dependences {
    /// In written order.
    pub units: Vec<NodeId>,
    /// For each unit, earlier ones. Every other that it conflicts with comes before one of these.
    pub inputs: Vec<Vec<usize>>,
    /// Whether the written edges put the units in one line.
    pub is_chain: bool,
}

pub(crate) fn dependences(survey: &Survey<'_>, nodes: &[NodeId]) -> Dependences {
    let units: Vec<_> = nodes
        .iter()
        .copied()
        .filter(|id| matches!(survey.roles[id.index()], Role::Unit(_)))
        .collect();
    let ancestors = Ancestors::of(survey, nodes, &units);
    let mut history = FxHashMap::default();
    let mut inputs_of = |(index, &id): (usize, &NodeId)| match survey.runs(Pass::Relax) {
        true => conflicts(survey, id, index, &ancestors, &mut history),
        false => ancestors.nearest(index),
    };
    let inputs = units.iter().enumerate().map(&mut inputs_of).collect();
    let is_chain = (0..units.len()).all(|unit| ancestors.comes_before_the_rest(unit));
    Dependences {
        units,
        inputs,
        is_chain,
    }
}

/// The bytes that a unit reads, or writes, through one reference.
#[derive(Clone)]
struct Claim {
    hull: Range<u64>,
    /// As in [`Pattern::rows`](cuweft_ptx::footprint::Pattern::rows).
    rows: Option<(i64, Range<i64>)>,
}

impl Claim {
    fn meets(&self, other: &Self) -> bool {
        let are_interleaved = match (&self.rows, &other.rows) {
            (Some((pitch, own)), Some((same, theirs))) if pitch == same => {
                let ahead = (theirs.start - own.start).rem_euclid(*pitch);
                ahead >= own.end - own.start && ahead + (theirs.end - theirs.start) <= *pitch
            }
            _ => false,
        };
        overlap(&self.hull, &other.hull) && !are_interleaved
    }

    /// Whether whatever meets the other meets this too.
    fn covers(&self, other: &Self) -> bool {
        contains(&self.hull, &other.hull) && (self.rows.is_none() || self.rows == other.rows)
    }
}

/// The earlier reads, then writes, of a store that no later write has covered.
type Pending = [Vec<(usize, Claim)>; 2];

/// Units that may conflict but were written without an order stay without one.
fn conflicts(
    survey: &Survey<'_>,
    id: NodeId,
    index: usize,
    ancestors: &Ancestors,
    history: &mut FxHashMap<StoreId, Pending>,
) -> Vec<usize> {
    let mut uses = SmallVec::<[((StoreId, usize, bool), Claim); 4]>::new();
    let unit = survey.unit(id);
    for touch in survey.contested(unit) {
        let key = (touch.store, touch.reference, touch.writes());
        let rows = unit.pattern(touch).and_then(|pattern| pattern.rows());
        match uses.iter_mut().find(|known| known.0 == key) {
            Some((_, known)) => {
                known.hull = hull(&known.hull, &touch.range);
                known.rows.take_if(|known| Some(&*known) != rows.as_ref());
            }
            None => uses.push((
                key,
                Claim {
                    hull: touch.range.clone(),
                    rows,
                },
            )),
        }
    }
    let mut inputs = Vec::new();
    for ((store, _, writes), claim) in &uses {
        for pending in &mut history.entry(*store).or_default()[usize::from(!writes)..] {
            pending.retain(|(earlier, other)| {
                let follows = claim.meets(other) && ancestors.precedes(*earlier, index);
                inputs.extend(follows.then_some(*earlier));
                !(follows
                    && *writes
                    && claim.covers(other)
                    && ancestors.comes_before_the_rest(index))
            });
        }
    }
    for ((store, _, writes), claim) in uses {
        history.entry(store).or_default()[usize::from(writes)].push((index, claim));
    }
    inputs.sort_unstable();
    inputs.dedup();
    inputs
}

/// Drops the edges that others imply. Each list of inputs is sorted, and names earlier entries.
pub(crate) fn without_implied(mut inputs: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let words = inputs.len().div_ceil(64);
    let mut ancestors = vec![0u64; inputs.len() * words];
    for (index, inputs) in inputs.iter_mut().enumerate() {
        let (earlier, own) = ancestors.split_at_mut(index * words);
        inputs.reverse();
        inputs.retain(|&input| {
            let is_new = own[input / 64] >> (input % 64) & 1 == 0;
            if is_new {
                own[input / 64] |= 1 << (input % 64);
                own.iter_mut()
                    .zip(&earlier[input * words..][..words])
                    .for_each(|(own, theirs)| *own |= theirs);
            }
            is_new
        });
        inputs.reverse();
    }
    inputs
}

/// Which units the written edges put before which.
struct Ancestors {
    words: usize,
    bits: Vec<u64>,
    /// The units that come before every later one.
    gates: Vec<u64>,
}

impl Ancestors {
    /// A path between two nodes of a region never leaves it.
    fn of(survey: &Survey<'_>, nodes: &[NodeId], units: &[NodeId]) -> Self {
        let words = units.len().div_ceil(64);
        let places: FxHashMap<_, _> = nodes.iter().copied().zip(0..).collect();
        let mut through = vec![0u64; nodes.len() * words];
        let mut bits = Vec::with_capacity(units.len() * words);
        let mut count = 0;
        for (place, &id) in nodes.iter().enumerate() {
            let (earlier, own) = through.split_at_mut(place * words);
            for from in survey
                .written
                .inputs(id)
                .iter()
                .filter_map(|edge| places.get(&edge.from))
            {
                let from: &usize = from;
                own.iter_mut()
                    .zip(&earlier[from * words..][..words])
                    .for_each(|(own, from)| *own |= from);
            }
            if units.get(count) == Some(&id) {
                bits.extend_from_slice(&own[..words]);
                own[count / 64] |= 1 << (count % 64);
                count += 1;
            }
        }
        let mut gates = vec![u64::MAX; words];
        for (unit, own) in bits.chunks(words.max(1)).enumerate() {
            for (word, gate) in gates.iter_mut().enumerate().take(unit.div_ceil(64)) {
                let not_earlier = u64::MAX.checked_shl((unit - word * 64) as u32).unwrap_or(0);
                *gate &= own[word] | not_earlier;
            }
        }
        Self { words, bits, gates }
    }

    fn comes_before_the_rest(&self, unit: usize) -> bool {
        self.gates[unit / 64] >> (unit % 64) & 1 == 1
    }

    fn precedes(&self, earlier: usize, later: usize) -> bool {
        self.bits[later * self.words + earlier / 64] >> (earlier % 64) & 1 == 1
    }

    /// The ancestors of a unit that come before no other of them.
    fn nearest(&self, unit: usize) -> Vec<usize> {
        let mut nearest: Vec<usize> = Vec::new();
        for earlier in (0..unit)
            .rev()
            .filter(|&earlier| self.precedes(earlier, unit))
        {
            if !nearest.iter().any(|&later| self.precedes(earlier, later)) {
                nearest.push(earlier);
            }
        }
        nearest
    }
}
