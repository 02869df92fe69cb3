//! Dividing a message among links, so that it finishes as early as their measured rates allow.

use std::time::Duration;

use crate::wire::MAX_STRIPES;

/// Stripes start on these boundaries, so that none divides an LL128 line.
const ALIGNMENT: u32 = 128;
/// Links with this much queued stay busy without help from small stripes.
const AMPLE_BACKLOG: f32 = (1 << 20) as f32;

/// A link that could take a stripe.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Choice<L> {
    pub link: L,
    /// Its place among the links of its route.
    pub rank: u8,
    /// Bytes sent and not yet arrived.
    pub queued: f32,
    pub rate: f32,
}

impl<L> Choice<L> {
    fn finish(&self, bytes: f32) -> f32 {
        (self.queued + bytes) / self.rate
    }
}

/// The position of the link that would finish `size` bytes first.
pub(crate) fn earliest<L>(choices: &[Choice<L>], size: u32) -> usize {
    let mut best = (0, f32::INFINITY);
    for (position, choice) in choices.iter().enumerate() {
        let finish = choice.finish(size as f32);
        if finish < best.1 {
            best = (position, finish);
        }
    }
    best.0
}

/// Gives `take` the length of the stripe for each link that gets one. They are predicted to finish
/// together. `behind` is how many bytes of other messages will follow at once.
#[inline(always)]
pub(crate) fn divide<L: Copy>(
    choices: &mut [Choice<L>],
    size: u32,
    behind: u64,
    min_stripe: u32,
    mut take: impl FnMut(L, u32),
) {
    let (sharing, level) = if choices.len() == 1 {
        (1, 0.0)
    } else {
        select(choices, size, behind, min_stripe)
    };
    let mut left = size;
    for choice in &choices[1..sharing] {
        let len =
            ((level * choice.rate - choice.queued) as u32).min(left - 1) / ALIGNMENT * ALIGNMENT;
        if len > 0 {
            take(choice.link, len);
            left -= len;
        }
    }
    take(choices[0].link, left);
}

/// Moves the links that should share a message to the front. Returns how many they are and, if
/// several, when they would finish.
#[inline(never)]
fn select<L: Copy>(all: &mut [Choice<L>], size: u32, behind: u64, min_stripe: u32) -> (usize, f32) {
    let mut choices = &mut *all;
    let coming = behind as i64 as f32 / choices.len() as f32;
    let backlog = choices
        .iter()
        .map(|choice| (choice.queued + coming) / 2.0)
        .fold(AMPLE_BACKLOG, f32::min);
    let smallest = (min_stripe.max(2 * ALIGNMENT) as f32).max(backlog);
    let mut sharing = 1;
    let mut level = 0.0;
    if size as f32 >= 2.0 * smallest {
        if choices.len() > MAX_STRIPES {
            // A route's links share its rail, so the fastest route must not take every stripe.
            let finish =
                |choice: &Choice<L>| choice.finish(smallest * (f32::from(choice.rank) + 1.0));
            choices = choices
                .select_nth_unstable_by(MAX_STRIPES, |a, b| finish(a).total_cmp(&finish(b)))
                .0;
        }
        choices.sort_unstable_by(|a, b| a.finish(smallest).total_cmp(&b.finish(smallest)));
        let (mut bytes, mut rate) = (size as f32, 0.0);
        for (count, choice) in choices.iter().enumerate() {
            (bytes, rate) = (bytes + choice.queued, rate + choice.rate);
            if bytes / rate < choice.finish(smallest) * 0.999 {
                break;
            }
            (sharing, level) = (count + 1, bytes / rate);
        }
    }
    if sharing == 1 {
        all.swap(0, earliest(all, size));
    }
    (sharing, level)
}

/// Bytes that arrived over a route, per second during which it had some in flight.
pub(crate) struct Rate {
    bytes: f32,
    seconds: f32,
    in_flight: u64,
    measured_to: Duration,
    /// Something has arrived since `take_activity`.
    active: bool,
}

impl Default for Rate {
    fn default() -> Self {
        Self {
            bytes: 1e5,
            seconds: 1e-4,
            in_flight: 0,
            measured_to: Duration::ZERO,
            active: false,
        }
    }
}

impl Rate {
    /// Seconds of busy time that the estimate remembers.
    const MEMORY: f32 = 0.2;

    #[inline]
    pub fn get(&self) -> f32 {
        self.bytes / self.seconds
    }

    /// Without the time, as in `arrived`, nothing is measured.
    #[inline(always)]
    pub fn sent(&mut self, len: u32, now: Option<Duration>) {
        if let Some(now) = now.filter(|_| self.in_flight == 0) {
            self.measured_to = now;
        }
        self.in_flight += u64::from(len);
    }

    #[inline]
    pub fn lost(&mut self, bytes: u64) {
        self.in_flight = self.in_flight.saturating_sub(bytes);
    }

    #[inline(always)]
    pub fn arrived(&mut self, len: u32, now: Option<Duration>) {
        self.lost(len.into());
        self.active = true;
        if let Some(now) = now {
            self.measure(len, now);
        }
    }

    #[inline(never)]
    fn measure(&mut self, len: u32, now: Duration) {
        self.bytes += len as f32;
        self.seconds += now
            .saturating_sub(std::mem::replace(&mut self.measured_to, now))
            .as_secs_f32();
        if self.seconds > Self::MEMORY {
            self.bytes *= Self::MEMORY / 2.0 / self.seconds;
            self.seconds = Self::MEMORY / 2.0;
        }
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    pub fn is_active(&self) -> bool {
        self.active
    }

    pub fn take_activity(&mut self) -> bool {
        std::mem::take(&mut self.active)
    }

    /// Raises the estimate of an unused route a little, so that one slow spell is not held
    /// against it for ever.
    pub fn forgive(&mut self, fastest: f32) {
        if self.in_flight == 0 {
            let raised = (self.get() * 1.1).min(fastest);
            self.seconds = (self.seconds / 2.0).max(1e-4);
            self.bytes = raised * self.seconds;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KIB: u32 = 1024;

    fn divide(choices: &mut [Choice<usize>], size: u32, min_stripe: u32) -> Vec<(usize, u32)> {
        let mut stripes = Vec::new();
        super::divide(choices, size, 0, min_stripe, |link, len| {
            stripes.push((link, len))
        });
        stripes
    }

    fn choices(links: &[(u32, f32)]) -> Vec<Choice<usize>> {
        links
            .iter()
            .enumerate()
            .map(|(link, &(queued, rate))| Choice {
                link,
                rank: 0,
                queued: queued as f32,
                rate,
            })
            .collect()
    }

    #[test]
    fn shares_follow_the_rates() {
        let stripes = divide(&mut choices(&[(0, 2e9), (0, 0.5e9)]), 5000 * KIB, 128 * KIB);
        assert_eq!(stripes.len(), 2);
        for (link, len) in stripes {
            assert!(
                len.abs_diff([4000, 1000][link] * KIB) <= ALIGNMENT,
                "{link}: {len}"
            );
        }
    }

    #[test]
    fn a_small_message_goes_whole_to_the_link_that_is_free_first() {
        let stripes = divide(
            &mut choices(&[(4000 * KIB, 2e9), (0, 0.5e9)]),
            128 * KIB,
            128 * KIB,
        );
        assert_eq!(stripes[..], [(1, 128 * KIB)]);
    }

    #[test]
    fn a_message_with_others_behind_it_goes_whole() {
        for (behind, expected) in [(0, 4), (7 * 512, 1)] {
            let (mut links, mut count) = (choices(&[(0, 1e10); 4]), 0);
            super::divide(
                &mut links,
                512 * KIB,
                u64::from(behind * KIB),
                128 * KIB,
                |_, _| count += 1,
            );
            assert_eq!(count, expected);
        }
    }

    #[test]
    fn a_far_slower_link_is_left_out() {
        let stripes = divide(&mut choices(&[(0, 1e8), (0, 1e10)]), 1024 * KIB, 128 * KIB);
        assert_eq!(stripes[..], [(1, 1024 * KIB)]);
    }

    #[test]
    fn a_route_with_many_links_leaves_stripes_for_the_others() {
        let mut links = choices(&[[(0, 1.1e9); 8], [(0, 1e9); 8]].concat());
        links
            .iter_mut()
            .for_each(|choice| choice.rank = choice.link as u8 % 8);
        let stripes = divide(&mut links, 8000 * KIB, 128 * KIB);
        assert_eq!(stripes.iter().filter(|(link, _)| *link >= 8).count(), 4);
    }

    proptest! {
        #[test]
        fn stripes_tile_the_message(
            links in prop::collection::vec((0..1u32 << 30, 1e3..1e11f32), 1..20),
            size in prop_oneof![1..1u32 << 20, 1..1u32 << 31],
            min_stripe in 0..1u32 << 18,
        ) {
            let stripes = divide(&mut choices(&links), size, min_stripe);
            prop_assert_eq!(stripes.iter().map(|stripe| stripe.1).sum::<u32>(), size);
            prop_assert!(stripes.iter().all(|stripe| stripe.1 > 0));
            prop_assert!(stripes.iter().rev().skip(1).all(|stripe| stripe.1 % ALIGNMENT == 0));
        }
    }
}
