//! An instruction's modifiers, consumed one by one.

use smallvec::SmallVec;

use super::Decoded;
use crate::semantics::{Mode, Rounding};
use crate::syntax::Name;
use crate::types::Type;

pub(super) struct Modifiers<'a>(SmallVec<[&'a str; 8]>);

impl<'a> Modifiers<'a> {
    pub(super) fn new(words: &'a [Name]) -> Self {
        Self(words.iter().map(Name::as_str).collect())
    }

    /// Consumes the first modifier that `accept` knows.
    pub(super) fn pick<T>(&mut self, accept: impl Fn(&str) -> Option<T>) -> Option<T> {
        let mut words = self.0.iter().enumerate();
        let (index, value) = words.find_map(|(i, word)| Some((i, accept(word)?)))?;
        self.0.remove(index);
        Some(value)
    }

    pub(super) fn require<T>(
        &mut self,
        what: &str,
        accept: impl Fn(&str) -> Option<T>,
    ) -> Decoded<T> {
        self.pick(accept)
            .ok_or_else(|| format!("expected {what} among the modifiers"))
    }

    pub(super) fn has(&self, wanted: &str) -> bool {
        self.0.contains(&wanted)
    }

    pub(super) fn take(&mut self, wanted: &str) -> bool {
        self.pick(|word| (word == wanted).then_some(())).is_some()
    }

    /// Consumes modifiers that change no result.
    pub(super) fn ignore(&mut self, words: &[&str]) {
        self.0.retain(|word| !words.contains(word));
    }

    pub(super) fn ignore_all(&mut self) {
        self.0.clear();
    }

    pub(super) fn ty(&mut self) -> Decoded<Type> {
        self.require("a type", Type::from_keyword)
    }

    /// The `N` of `.vN`, or 1.
    pub(super) fn lanes(&mut self) -> usize {
        let lanes = |word: &str| ["v2", "v4", "v8"].iter().position(|v| *v == word);
        self.pick(lanes).map_or(1, |position| 2 << position)
    }

    pub(super) fn mode(&mut self) -> Mode {
        let integral = self.pick(|word| Rounding::from_keyword(word.strip_suffix('i')?));
        Mode {
            rounding: integral.or_else(|| self.pick(Rounding::from_keyword)),
            integral: integral.is_some(),
            approximate: self.take("approx"),
            flush: self.take("ftz"),
            saturate: self.take("sat"),
            finite: self.take("satfinite"),
            relu: self.take("relu"),
        }
    }

    pub(super) fn finish(self) -> Decoded {
        self.0.first().map_or(Ok(()), |word| {
            Err(format!("the modifier `.{word}` is not supported"))
        })
    }
}
