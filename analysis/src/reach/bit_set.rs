//! A set of capabilities, by their positions in the file.

/// A bit set in which each bit stands for one capability.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct BitSet(Box<[u64]>);

impl BitSet {
    /// Creates a set of `members`, each of which must be less than `size`.
    pub(crate) fn from_members(size: usize, members: impl IntoIterator<Item = usize>) -> Self {
        let mut bits = Self(vec![0; size.div_ceil(64)].into());
        for member in members {
            bits.insert(member);
        }
        bits
    }

    pub(crate) fn insert(&mut self, member: usize) {
        if let Some(word) = self.0.get_mut(member / 64) {
            *word |= 1 << (member % 64);
        }
    }

    #[cfg(test)]
    pub(crate) fn contains(&self, member: usize) -> bool {
        self.0.get(member / 64).is_some_and(|word| word >> (member % 64) & 1 == 1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|word| *word == 0)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(position, word)| {
            let rests =
                std::iter::successors(Some(*word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests
                .take_while(|rest| *rest != 0)
                .map(move |rest| position * 64 + rest.trailing_zeros() as usize)
        })
    }

    pub(crate) fn intersection(&self, other: &Self) -> Self {
        Self(self.zip_words(other).map(|(own, other)| own & other).collect())
    }

    pub(crate) fn difference(&self, other: &Self) -> Self {
        Self(self.zip_words(other).map(|(own, other)| own & !other).collect())
    }

    pub(crate) fn union_with(&mut self, other: &Self) {
        for (own, other) in self.0.iter_mut().zip(&other.0) {
            *own |= other;
        }
    }

    /// Adds the members of `other`, and returns whether any was new.
    pub(crate) fn union_changed(&mut self, other: &Self) -> bool {
        let grows = !self.is_superset(other);
        self.union_with(other);
        grows
    }

    pub(crate) fn is_superset(&self, other: &Self) -> bool {
        self.zip_words(other).all(|(own, other)| other & !own == 0)
    }

    pub(crate) fn first_common(&self, other: &Self) -> Option<usize> {
        let common = self
            .zip_words(other)
            .map(|(own, other)| own & other)
            .enumerate()
            .find(|(_, word)| *word != 0);
        common.map(|(position, word)| position * 64 + word.trailing_zeros() as usize)
    }

    pub(crate) fn intersects(&self, other: &Self) -> bool {
        self.first_common(other).is_some()
    }

    fn zip_words(&self, other: &Self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().copied().zip(other.0.iter().copied())
    }
}
