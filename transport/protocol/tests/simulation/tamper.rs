//! Damaged and forged frames, made from real ones.

use fastrand::Rng;
use ofi_protocol::wire::{Frame, Greeting, Header, Record};
use zerocopy::IntoBytes;

use crate::cluster::Cluster;
use crate::plan::{Scenario, percent, pick};
use crate::world::{EndpointId, Notice};

/// No endpoint has this id, and the fabric asserts that it is never accepted.
const STRANGER: EndpointId = usize::MAX;

/// Changes a few bytes or words from `start` on, mostly to values near a limit or the original.
pub fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, start: usize) {
    for _ in 0..rng.usize(1..3) {
        if bytes.len() < start + 4 {
            return bytes.push(rng.u8(..));
        }
        // Fields are near the front, and payloads behind them.
        let reach = (bytes.len() - start - 3).min(pick(rng, &[24, 64, usize::MAX]));
        let at = start + rng.usize(..reach) / 4 * 4;
        let word = u32::from_le_bytes(*bytes[at..].first_chunk().unwrap());
        let changed = match rng.u8(..10) {
            0 => return bytes.truncate(at + rng.usize(..4)),
            1 => return bytes.extend_from_within(start..),
            2 => word & !0xff | rng.u32(1..=16),
            3 => rng.u32(..),
            4 | 5 => pick(rng, &[0, 1, 7, 8, 255, 1 << 20, 1 << 31, u32::MAX]),
            6 | 7 => word.wrapping_add_signed(rng.i32(-3..=3)),
            _ => word ^ 1 << rng.u8(..32),
        };
        bytes[at..at + 4].copy_from_slice(&changed.to_le_bytes());
    }
}

/// The same frame from somebody who knows everything but the token and the secrets.
fn forge(rng: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    match Frame::decode(bytes).filter(|_| percent(rng, 80)) {
        Some(Frame::Records(header, records)) => {
            let secret = header.secret ^ 1 << rng.u8(..64);
            let header = Header {
                secret,
                flags: rng.u8(..8),
                sequence: header.sequence.wrapping_add(rng.u32(..3)),
                ..header
            };
            [header.as_bytes(), records].concat()
        }
        Some(Frame::Greeting(greeting, address)) => Greeting {
            to_token: greeting.to_token ^ 1 << rng.u8(..64),
            known_secret: pick(rng, &[0, greeting.known_secret ^ 1]),
            incarnation: greeting.incarnation + 1,
            ..greeting
        }
        .encode(&address),
        None => {
            let mut noise = vec![0; rng.usize(1..200)];
            rng.fill(&mut noise);
            noise[0] = pick(
                rng,
                &[Header::KIND, Greeting::CALL, Greeting::REPLY, noise[0]],
            );
            noise
        }
    }
}

impl Cluster {
    pub fn tamper(&mut self, node: usize, notice: &mut Notice) {
        let (Notice::Frame(rail, bytes) | Notice::Call(rail, bytes, _)) = notice else {
            return;
        };
        let mut world = self.world.borrow_mut();
        let (scenario, rng) = (world.plan.scenario, &mut world.rng.fork());
        drop(world);
        if scenario == Scenario::Strangers {
            let forged = forge(rng, bytes);
            self.nodes[node].on_frame(*rail, &forged);
            self.nodes[node].on_call(*rail, &forged, STRANGER);
        } else if scenario == Scenario::Mutation && percent(rng, 4) {
            // Past the secret the frame stays authentic.
            let start = pick(rng, &[0, 16, Header::SIZE, Header::SIZE, Header::SIZE]);
            mutate(rng, bytes, start);
        }
    }
}

pub fn describe(notice: &Notice) -> String {
    let (Notice::Frame(rail, bytes) | Notice::Call(rail, bytes, _)) = notice else {
        return format!("{notice:?}");
    };
    match Frame::decode(bytes) {
        Some(Frame::Records(header, mut bytes)) => {
            let records: Vec<_> =
                std::iter::from_fn(|| Some(Record::decode(&mut bytes)?.0)).collect();
            format!("rail {rail} {header:?} {records:?}")
        }
        other => format!("rail {rail} {other:?}"),
    }
}
