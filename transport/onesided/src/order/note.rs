//! What ranks tell each other. On the wire a note is eight little-endian words: its kind, the
//! count of transfers that its sender has applied, and six fields.

use ofi_transport::{Error, ErrorKind, Result};

use super::{Signal, Spot};

pub type Words = [u64; 8];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// The first on a link.
    Hello {
        rank: u64,
        ranks: u64,
    },
    /// The sender has registered a window, or (`None`) could not.
    Window {
        id: u32,
        offer: Option<Offer>,
    },
    Transfer(Transfer),
    /// Carries only the count.
    Applied,
    /// The sender is closing with nothing unfinished.
    Goodbye,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub len: u64,
    /// The most that one transfer may move in or out of the window.
    pub longest: u64,
}

/// With a `len` of zero there is no data, and the spots mean nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Put {
        to: Spot,
        len: u64,
        signal: Option<Signal>,
    },
    Get {
        from: Spot,
        len: u64,
        to: Spot,
    },
    Reply {
        to: Spot,
        len: u64,
    },
}

const HELLO: u64 = u64::from_le_bytes(*b"ofi-rma1");
const WINDOW: u64 = 1;
const NO_WINDOW: u64 = 2;
const PUT: u64 = 3;
const PUT_SIGNAL: u64 = 4;
const GET: u64 = 5;
const REPLY: u64 = 6;
const APPLIED: u64 = 7;
const GOODBYE: u64 = 8;

impl Note {
    pub fn encode(self, applied: u64) -> Words {
        let moving = |first: Spot, len, second: Spot, value| {
            let windows = [first.window, second.window].map(u64::from);
            [
                windows[0],
                first.offset,
                len,
                windows[1],
                second.offset,
                value,
            ]
        };
        let none = Spot::default();
        let (kind, [a, b, c, d, e, f]) = match self {
            Self::Hello { rank, ranks } => (HELLO, [rank, ranks, 0, 0, 0, 0]),
            Self::Window { id, offer: None } => (NO_WINDOW, [id.into(), 0, 0, 0, 0, 0]),
            Self::Window {
                id,
                offer: Some(Offer { len, longest }),
            } => (WINDOW, [id.into(), len, longest, 0, 0, 0]),
            Self::Transfer(Transfer::Put { to, len, signal }) => match signal {
                None => (PUT, moving(to, len, none, 0)),
                Some(Signal { at, value }) => (PUT_SIGNAL, moving(to, len, at, value)),
            },
            Self::Transfer(Transfer::Get { from, len, to }) => (GET, moving(from, len, to, 0)),
            Self::Transfer(Transfer::Reply { to, len }) => (REPLY, moving(to, len, none, 0)),
            Self::Applied => (APPLIED, [0; 6]),
            Self::Goodbye => (GOODBYE, [0; 6]),
        };
        [kind, applied, a, b, c, d, e, f].map(u64::to_le)
    }

    /// The note, and its sender's count.
    pub fn decode(words: Words) -> Result<(Self, u64)> {
        let [kind, applied, a, b, len, d, e, value] = words.map(u64::from_le);
        let id = a as u32;
        let [first, second] = [(a, b), (d, e)].map(|(window, offset)| Spot {
            window: window as u32,
            offset,
        });
        let put = |signal| {
            Self::Transfer(Transfer::Put {
                to: first,
                len,
                signal,
            })
        };
        let note = match kind {
            HELLO => Self::Hello { rank: a, ranks: b },
            WINDOW if len > 0 => Self::Window {
                id,
                offer: Some(Offer {
                    len: b,
                    longest: len,
                }),
            },
            NO_WINDOW => Self::Window { id, offer: None },
            PUT => put(None),
            PUT_SIGNAL => put(Some(Signal { at: second, value })),
            GET => Self::Transfer(Transfer::Get {
                from: first,
                len,
                to: second,
            }),
            REPLY => Self::Transfer(Transfer::Reply { to: first, len }),
            APPLIED => Self::Applied,
            GOODBYE => Self::Goodbye,
            _ => return Err(violation("an unknown note")),
        };
        Ok((note, applied))
    }
}

pub(super) fn violation(what: &str) -> Error {
    Error::new(
        ErrorKind::Remote,
        format_args!("it sent {what}; give every rank the same version of the plugin"),
    )
}
