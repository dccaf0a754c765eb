//! The two choices behind each call: which entry, and which copy of its server. Neither is random, so runs repeat.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// Stride scheduling: each entry comes round in proportion to its weight, spread evenly among the others.
pub struct Mix {
    /// When it is next up, its index, and its stride.
    turns: BinaryHeap<Reverse<(u128, usize, u128)>>,
}

impl Mix {
    pub fn new(weights: impl Iterator<Item = u32>) -> Self {
        let strides = weights.map(|weight| (1 << 64) / u128::from(weight.max(1)));
        Self { turns: strides.enumerate().map(|(index, stride)| Reverse((stride / 2, index, stride))).collect() }
    }

    pub fn pick(&mut self) -> usize {
        let Reverse((turn, index, stride)) = &mut *self.turns.peek_mut().expect("a mix has an entry");
        *turn += *stride;
        *index
    }
}

/// The running copies of one server. Calls go to the least busy, so a copy that hangs holds no more than its share;
/// among equals, to the one left alone the longest, so that a few callers reach many copies.
pub struct Pool {
    order: BTreeSet<Place>,
    places: Vec<Option<Place>>,
    moves: u64,
}

/// Calls in flight, when it was placed, and the copy.
type Place = (usize, u64, usize);

impl Pool {
    pub fn new(copies: usize) -> Self {
        Self { order: BTreeSet::new(), places: vec![None; copies], moves: 0 }
    }

    pub fn least_busy(&self) -> Option<usize> {
        self.order.first().map(|&(.., copy)| copy)
    }

    pub fn place(&mut self, copy: usize, in_flight: usize) {
        self.remove(copy);
        self.moves += 1;
        self.order.insert(*self.places[copy].insert((in_flight, self.moves, copy)));
    }

    pub fn remove(&mut self, copy: usize) {
        if let Some(place) = self.places[copy].take() {
            self.order.remove(&place);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::rpc::seeded())]

        #[test]
        fn each_round_holds_every_weight_exactly(weights in prop::collection::vec(1..50_u32, 1..8)) {
            let mut mix = Mix::new(weights.iter().copied());
            for _ in 0..3 {
                let mut picked = vec![0; weights.len()];
                (0..weights.iter().sum()).for_each(|_: u32| picked[mix.pick()] += 1);
                prop_assert_eq!(&picked, &weights);
            }
        }
    }

    #[test]
    fn one_caller_visits_every_copy_that_is_free() {
        let mut pool = Pool::new(4);
        [0, 1, 0, 0].into_iter().enumerate().for_each(|(copy, in_flight)| pool.place(copy, in_flight));
        pool.remove(3);
        let visit = |_| pool.least_busy().inspect(|&copy| pool.place(copy, 0)).unwrap();
        assert_eq!((0..4).map(visit).collect::<Vec<_>>(), [0, 2, 0, 2]);
    }
}
