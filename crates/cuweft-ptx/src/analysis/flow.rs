//! Basic blocks, loops, and which branches decide whether a block runs.

use std::ops::Range;

use smallvec::SmallVec;

use super::Obstacle;
use super::flat::{Flat, Symbol};
use crate::syntax::{Operand, Statement};

type Blocks = SmallVec<[usize; 2]>;

#[derive(Debug, Default)]
pub(crate) struct Block {
    pub lines: Range<usize>,
    /// After a guarded jump, where it leads and then what follows it.
    pub successors: Blocks,
    pub predecessors: Blocks,
    /// The header of the innermost loop around it; its own number in a header.
    pub in_loop: Option<usize>,
    /// In a header, the header of the next loop out.
    pub outer_loop: Option<usize>,
    /// The blocks whose branches directly decide whether it runs.
    pub controllers: Blocks,
    /// An earlier block that exactly the same threads reach.
    pub twin: Option<usize>,
}

/// The reachable blocks. Every edge leads to a later block or back to a loop's header, and the last
/// block is an empty one that stands for the kernel's end.
#[derive(Debug)]
pub(crate) struct Flow {
    pub blocks: Vec<Block>,
    dominators: Vec<usize>,
}

impl Flow {
    pub(crate) fn of(flat: &Flat) -> Result<Self, Obstacle> {
        let blocks = sorted(split(flat)?)?;
        let forward: Vec<_> = blocks
            .iter()
            .map(|block| block.successors.clone())
            .collect();
        let mut flow = Self {
            dominators: dominators(&forward, 0).ok_or(Obstacle::ControlFlow)?,
            blocks,
        };
        let backward: Vec<_> = (flow.blocks.iter())
            .map(|block| block.predecessors.clone())
            .collect();
        let post = dominators(&backward, flow.blocks.len() - 1).ok_or(Obstacle::ControlFlow)?;
        flow.find_loops()?;
        flow.find_controllers(&post);
        flow.find_twins(&post);
        Ok(flow)
    }

    pub(crate) fn dominates(&self, above: usize, mut below: usize) -> bool {
        while below > above {
            below = self.dominators[below];
        }
        below == above
    }

    /// The headers of the loops around a block, from the inside out.
    pub(crate) fn loops_around(&self, block: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.blocks[block].in_loop, |&header| {
            self.blocks[header].outer_loop
        })
    }

    /// The blocks that jump back to `header`.
    pub(crate) fn latches(&self, header: usize) -> impl Iterator<Item = usize> {
        (self.blocks[header].predecessors.iter().copied()).filter(move |&from| from >= header)
    }

    /// Outer headers come first, so an inner loop overwrites what they claimed.
    fn find_loops(&mut self) -> Result<(), Obstacle> {
        for header in 0..self.blocks.len() {
            let mut pending: Vec<_> = self.latches(header).collect();
            if pending.iter().any(|&latch| !self.dominates(header, latch)) {
                return Err(Obstacle::ControlFlow);
            }
            if !pending.is_empty() {
                self.blocks[header].outer_loop = self.blocks[header].in_loop.replace(header);
            }
            while let Some(member) = pending.pop() {
                if self.blocks[member].in_loop.replace(header) != Some(header) {
                    pending.extend(&self.blocks[member].predecessors);
                }
            }
        }
        Ok(())
    }

    fn find_controllers(&mut self, post_dominators: &[usize]) {
        for branch in 0..self.blocks.len() {
            for mut block in self.blocks[branch].successors.clone() {
                while block != post_dominators[branch] {
                    self.blocks[block].controllers.push(branch);
                    block = post_dominators[block];
                }
            }
        }
    }

    fn find_twins(&mut self, post_dominators: &[usize]) {
        for block in 0..self.blocks.len() - 1 {
            let mut later = post_dominators[block];
            while self.blocks[later].in_loop != self.blocks[block].in_loop
                && later != post_dominators[later]
            {
                later = post_dominators[later];
            }
            let same_loop = self.blocks[later].in_loop == self.blocks[block].in_loop;
            if same_loop && later > block && self.dominates(block, later) {
                self.blocks[later].twin.get_or_insert(block);
            }
        }
    }
}

/// Blocks in the order of the text, between an empty entry and an empty exit.
fn split(flat: &Flat) -> Result<Vec<Block>, Obstacle> {
    let mut starts = vec![0, 0];
    let mut labelled = vec![0; flat.labels];
    for (line, statement) in flat.lines.iter().enumerate() {
        match statement {
            Statement::Label(name) => {
                if let Some(Symbol::Label(label)) = flat.symbol(name) {
                    labelled[label] = starts.len();
                }
                starts.push(line);
            }
            Statement::Instruction(jump) if is_jump(&jump.opcode) => starts.push(line + 1),
            _ => {}
        }
    }
    let exit = starts.len();
    starts.push(flat.lines.len());
    let mut blocks = Vec::new();
    for (index, bounds) in starts.windows(2).enumerate() {
        let lines = bounds[0]..bounds[1];
        let mut successors = Blocks::from_slice(&[index + 1]);
        if let Some(Statement::Instruction(jump)) = flat.lines[lines.clone()].last()
            && is_jump(&jump.opcode)
        {
            let target = match &jump.operands[..] {
                [] => exit,
                [Operand::Name(name)] if let Some(Symbol::Label(label)) = flat.symbol(name) => {
                    labelled[label]
                }
                _ => return Err(Obstacle::ControlFlow),
            };
            successors.insert(0, target);
            successors.truncate(1 + usize::from(jump.guard.is_some()));
        }
        blocks.push(Block {
            lines,
            successors,
            ..Block::default()
        });
    }
    blocks.push(Block::default());
    Ok(blocks)
}

pub(crate) fn is_jump(opcode: &str) -> bool {
    matches!(opcode, "bra" | "ret" | "exit" | "trap")
}

/// Renumbers the reachable blocks in reverse postorder, with the exit last.
fn sorted(mut blocks: Vec<Block>) -> Result<Vec<Block>, Obstacle> {
    let exit = blocks.len() - 1;
    let edges: Vec<_> = blocks
        .iter()
        .map(|block| block.successors.clone())
        .collect();
    let mut order = reverse_postorder(&edges, 0);
    let place = (order.iter().position(|&block| block == exit)).ok_or(Obstacle::ControlFlow)?;
    order[place..].rotate_left(1);
    let mut numbers = vec![0; blocks.len()];
    order
        .iter()
        .zip(0..)
        .for_each(|(&old, new)| numbers[old] = new);
    let mut sorted: Vec<_> = order
        .iter()
        .map(|&old| std::mem::take(&mut blocks[old]))
        .collect();
    for from in 0..sorted.len() {
        for side in 0..sorted[from].successors.len() {
            let to = numbers[sorted[from].successors[side]];
            sorted[from].successors[side] = to;
            sorted[to].predecessors.push(from);
        }
    }
    Ok(sorted)
}

fn reverse_postorder(edges: &[Blocks], root: usize) -> Vec<usize> {
    let mut seen = vec![false; edges.len()];
    let mut order = Vec::new();
    let mut stack = vec![(root, edges[root].iter())];
    seen[root] = true;
    while let Some((block, rest)) = stack.last_mut() {
        match rest.find(|&&next| !seen[next]) {
            Some(&next) => {
                seen[next] = true;
                stack.push((next, edges[next].iter()));
            }
            None => {
                order.push(*block);
                stack.pop();
            }
        }
    }
    order.reverse();
    order
}

/// Each block's immediate dominator, by Cooper, Harvey and Kennedy's iteration; `None` if `root`
/// does not reach them all.
fn dominators(edges: &[Blocks], root: usize) -> Option<Vec<usize>> {
    let order = reverse_postorder(edges, root);
    let mut rank = vec![0; edges.len()];
    order
        .iter()
        .zip(0..)
        .for_each(|(&block, place)| rank[block] = place);
    let mut parents = vec![None; edges.len()];
    parents[root] = Some(root);
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &from in &order {
            for &to in edges[from].iter().filter(|&&to| to != root) {
                let (mut a, mut b) = (from, parents[to].unwrap_or(from));
                while a != b {
                    let deeper = if rank[a] > rank[b] { &mut a } else { &mut b };
                    *deeper = parents[*deeper]?;
                }
                changed |= parents[to].replace(a) != Some(a);
            }
        }
    }
    parents.into_iter().collect()
}
