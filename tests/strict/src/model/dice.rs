//! The seeded choices behind every reordering. With seed 0 each one keeps the natural order.

use fastrand::Rng;

pub struct Dice(Option<Rng>);

impl Dice {
    pub fn new(seed: u64, nic: usize) -> Self {
        Self((seed != 0).then(|| Rng::with_seed(seed ^ ((nic as u64) << 32))))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.as_mut().map_or(0, |rng| rng.usize(..bound))
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 1
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        if let Some(rng) = &mut self.0 {
            rng.shuffle(items);
        }
    }
}
