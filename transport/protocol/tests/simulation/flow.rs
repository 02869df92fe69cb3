//! The script of one comm: its messages, and how each of its ends behaves.

use std::ops::Range;

use fastrand::Rng;
use ofi_protocol::wire::HANDLE_SIZE;
use ofi_protocol::{CommId, Error, ListenerId};

use crate::ledger::{LARGEST, Message, RECEIVER, SENDER};
use crate::plan::{Time, percent, pick};
use crate::world::{Event, World};

#[derive(Clone, Copy)]
pub struct Shape {
    /// By side.
    pub nodes: [usize; 2],
    pub start: Time,
    pub groups: usize,
    /// The longest pause between one end's bursts.
    pub pace: Time,
    pub sizes: (u32, u32),
    pub oversize: bool,
    /// One message at a time, so that traffic lasts as long as planned.
    pub steady: bool,
    /// Runs of tiny messages and of larger ones, in buffers too large to be filled eagerly.
    pub moody: bool,
}

#[derive(Debug, Default)]
pub struct End {
    pub node: usize,
    pub comm: Option<CommId>,
    /// How many sends or groups are posted.
    pub posted: usize,
    /// How many buffers may be unfinished, and how many requests are posted between polls.
    pub window: usize,
    pub burst: usize,
    pub pace: Time,
    pub backoff: Time,
    pub quiet_until: Time,
    pub last_call: Time,
    pub abort_at: Option<Time>,
    pub aborted: bool,
    pub error: Option<Error>,
    pub closed: bool,
}

pub struct Flow {
    pub ends: [End; 2],
    pub listener: Option<(ListenerId, [u8; HANDLE_SIZE])>,
    pub messages: Range<usize>,
    /// Each group's messages, and whether it is flagged.
    pub groups: Vec<(Range<usize>, bool)>,
    pub send_order: Vec<usize>,
    pub oversize: bool,
    /// One of its nodes is, or will be, killed or cut off.
    pub doomed: bool,
}

/// Every order of magnitude is as likely, and so is a limit's very edge.
fn size(rng: &mut Rng, (least, most): (u32, u32)) -> u32 {
    let size = match rng.u8(..8) {
        0 => pick(
            rng,
            &[0, 1, 256, 257, 976, 977, 2048, 2049, 8192, 8193, 65_536],
        ),
        _ => rng.u32(..=most) >> rng.u8(..12),
    };
    if (least..=most).contains(&size) {
        size
    } else {
        rng.u32(least..=most)
    }
}

impl Flow {
    pub fn new(world: &mut World, shape: Shape) -> Self {
        let (index, first) = (world.ledger.pending.len(), world.ledger.messages.len());
        world.ledger.pending.push([0; 2]);
        let mut flow = Self {
            ends: shape
                .nodes
                .map(|node| End::new(node, &mut world.rng, shape)),
            listener: None,
            messages: first..first,
            groups: Vec::new(),
            send_order: Vec::new(),
            oversize: shape.oversize,
            doomed: false,
        };
        let widest = if shape.steady {
            1
        } else {
            pick(&mut world.rng, &[1, 1, 3, 8])
        };
        for _ in 0..shape.groups {
            flow.add_group(world, index, shape, widest);
        }
        if shape.oversize {
            let message = &mut world.ledger.messages[world.rng.usize(flow.messages.clone())];
            message.size = message.capacity + 1 + size(&mut world.rng, (0, 20_000));
        }
        for side in [SENDER, RECEIVER] {
            let delay = shape.start + world.rng.u64(..=world.plan.jitter);
            world.after(delay, Event::Step(index, side));
        }
        flow
    }

    /// A group's tags differ, and its sends go in any order.
    fn add_group(&mut self, world: &mut World, flow: usize, shape: Shape, widest: usize) {
        let rng = &mut world.rng;
        let mut tags = [0, 1, 2, 3, 7, -1, i32::MAX, i32::MIN];
        rng.shuffle(&mut tags[..widest]);
        let group = self.messages.end..self.messages.end + rng.usize(1..=widest);
        let flagged = percent(rng, 10);
        let [theirs, ours] = shape.nodes.map(|node| world.plan.nodes[node].copying);
        for &tag in &tags[..group.len()] {
            let size = size(rng, shape.sizes);
            let spare = if percent(rng, 30) {
                self::size(rng, (0, shape.sizes.1))
            } else {
                0
            };
            let (size, capacity) = match self.groups.len() % 50 {
                _ if !shape.moody => (size, (size + spare).min(LARGEST)),
                ..47 => (size % 200, LARGEST),
                _ => (70_000, LARGEST),
            };
            let guarded = theirs
                .and(ours)
                .is_some_and(|ours| flagged || capacity < ours.guarded_below);
            let group = group.clone();
            let message = Message {
                flow,
                group,
                tag,
                size,
                capacity,
                guarded,
                ..Message::default()
            };
            world.ledger.messages.push(message);
        }
        self.send_order.extend(group.clone());
        rng.shuffle(&mut self.send_order[group.start - self.messages.start..]);
        self.messages.end = group.end;
        self.groups.push((group, flagged));
    }
}

impl End {
    fn new(node: usize, rng: &mut Rng, shape: Shape) -> Self {
        Self {
            node,
            window: pick(rng, &[8, 16, 256, 256]),
            burst: if shape.steady {
                1
            } else {
                pick(rng, &[1, 4, 300])
            },
            pace: if shape.steady {
                shape.pace
            } else {
                shape.pace >> pick(rng, &[0, 0, 4, 20])
            },
            ..Self::default()
        }
    }
}
