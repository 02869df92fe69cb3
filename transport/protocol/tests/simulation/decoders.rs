//! The decoders, against seeded mutations of what the encoders write.

use fastrand::Rng;
use ofi_protocol::wire::{
    Eager, Fields, Frame, Greeting, HANDLE_SIZE, Handle, Header, Record, VERSION,
};
use ofi_protocol::{Address, CommId, ListenerId};
use zerocopy::IntoBytes;

use crate::tamper::mutate;

const ROUNDS: u64 = 50_000;

fn address(rng: &mut Rng) -> Address {
    (0..rng.usize(1..=64)).map(|_| rng.u8(..)).collect()
}

#[test]
fn a_mutated_handle_is_refused_unless_its_checksum_holds() {
    for seed in 0..ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let addresses = (0..rng.usize(1..=8)).map(|_| address(rng)).collect();
        let listener = ListenerId(rng.u32(..));
        let real = Handle {
            profile: 1,
            token: rng.u64(..),
            listener,
            pid: 7,
            addresses,
        }
        .encode();
        let mut bytes = real.to_vec();
        mutate(rng, &mut bytes, 0);
        bytes.resize(HANDLE_SIZE, 0);
        let mut bytes: [u8; HANDLE_SIZE] = bytes.try_into().unwrap();
        assert_eq!(Handle::decode(&bytes).is_ok(), bytes == real, "seed {seed}");

        let (checked, checksum) = bytes.split_at_mut(HANDLE_SIZE - 4);
        checksum.copy_from_slice(&crc32fast::hash(checked).to_le_bytes());
        if let Ok(handle) = Handle::decode(&bytes) {
            assert_eq!(Handle::decode(&handle.encode()), Ok(handle), "seed {seed}");
        }
    }
}

fn real_frame(rng: &mut Rng) -> Vec<u8> {
    if rng.u8(..4) == 0 {
        let greeting = Greeting {
            kind: Greeting::CALL,
            version: VERSION,
            ..Greeting::default()
        };
        return greeting.encode(&address(rng));
    }
    let mut frame = Header {
        kind: Header::KIND,
        ..Header::default()
    }
    .as_bytes()
    .to_vec();
    for index in 0..rng.u32(..4) {
        let start = frame.len();
        frame.resize(start + Eager::SIZE + rng.usize(..40), 0);
        rng.fill(
            Eager {
                comm: CommId(1),
                tag: 0,
                index,
            }
            .encode(&mut frame[start..]),
        );
    }
    frame
}

#[test]
fn a_mutated_frame_decodes_to_parts_of_itself_or_not_at_all() {
    for seed in 0..ROUNDS {
        let rng = &mut Rng::with_seed(seed);
        let mut bytes = real_frame(rng);
        assert!(Frame::decode(&bytes).is_some(), "seed {seed}");
        mutate(rng, &mut bytes, 0);
        match Frame::decode(&bytes) {
            Some(Frame::Greeting(greeting, address)) => {
                assert_eq!(greeting.encode(&address), bytes, "seed {seed}")
            }
            Some(Frame::Records(_, mut rest)) => {
                let mut start = Header::SIZE;
                while let Some((_, payload)) = Record::decode(&mut rest) {
                    let end = bytes.len() - rest.len();
                    assert!(bytes[start + 4..end].ends_with(payload), "seed {seed}");
                    start = end;
                }
            }
            None => {}
        }
    }
}
