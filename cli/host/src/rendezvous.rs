//! The out-of-band channel between ranks: a star of TCP connections around rank 0.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The most bytes that one rank may contribute to an all-gather.
pub const MAX_CONTRIBUTION: usize = 64 << 20;

const MAGIC: [u8; 8] = *b"ncclrdv1";
/// The magic, the rank and the number of ranks.
const HELLO_LEN: usize = 16;
const RETRY: Duration = Duration::from_millis(2);
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

/// A frame is one of these, a 32-bit length, and that many bytes.
const DATA: u8 = 0;
const ABORT: u8 = 1;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("ranks {missing:?} did not reach the rendezvous within {timeout:?}")]
    Absent {
        missing: Vec<usize>,
        timeout: Duration,
    },
    #[error("cannot reach rank 0 at {addresses:?} within {timeout:?}: {cause}")]
    Unreachable {
        addresses: Vec<SocketAddr>,
        timeout: Duration,
        cause: io::Error,
    },
    #[error(
        "a process joined as rank {rank} of {of}, which is taken or not one of these {ranks} ranks"
    )]
    Misfit {
        rank: usize,
        of: usize,
        ranks: usize,
    },
    #[error("rank {0} is gone")]
    Gone(usize),
    #[error("rank {0} did not answer in time")]
    Silent(usize),
    /// Another rank called [`Rendezvous::abort`] with this cause.
    #[error("{0}")]
    Aborted(String),
    #[error("a rendezvous message of {0} bytes is over the limit of {MAX_CONTRIBUTION}")]
    TooLarge(usize),
    #[error("rendezvous: {0}")]
    Io(#[from] io::Error),
}

/// One rank's membership of the group. No call waits longer than the timeout for a peer.
#[derive(Debug)]
pub struct Rendezvous {
    rank: usize,
    ranks: usize,
    timeout: Duration,
    /// Every other rank in order at rank 0; rank 0 alone elsewhere.
    peers: Vec<Peer>,
}

impl Rendezvous {
    /// Becomes rank 0, and waits for the others to [`join`](Self::join) at `listener`.
    pub fn host(listener: TcpListener, ranks: usize, timeout: Duration) -> Result<Self> {
        let mut group = Self {
            rank: 0,
            ranks,
            timeout,
            peers: Vec::new(),
        };
        group
            .admit(&listener)
            .inspect_err(|error| group.abort(&error.to_string()))?;
        group.peers.sort_by_key(|peer| peer.rank);
        group.barrier()?;
        Ok(group)
    }

    /// Joins rank 0 at `address`, which need not be listening yet, and waits for all ranks.
    pub fn join(
        address: impl ToSocketAddrs,
        rank: usize,
        ranks: usize,
        timeout: Duration,
    ) -> Result<Self> {
        let mut stream = dial(address.to_socket_addrs()?.collect(), timeout)?;
        let numbers = [rank, ranks].map(|number| (number as u32).to_le_bytes());
        stream.write_all(&[&MAGIC, numbers.as_flattened()].concat())?;
        // Rank 0 knows who is late, so it gets the time to say so.
        let timeout = timeout + ABORT_TIMEOUT;
        let mut group = Self {
            rank,
            ranks,
            timeout,
            peers: vec![Peer::new(0, stream, timeout)?],
        };
        group.barrier()?;
        Ok(group)
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Returns what each rank passed, in rank order. Lengths may differ.
    pub fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        if mine.len() > MAX_CONTRIBUTION {
            return Err(Error::TooLarge(mine.len()));
        }
        let deadline = Instant::now() + self.timeout;
        if self.rank == 0 {
            return self
                .collect(mine, deadline)
                .inspect_err(|error| self.abort(&error.to_string()));
        }
        let root = &mut self.peers[0];
        root.send(&frame(DATA, mine))?;
        (0..self.ranks).map(|_| root.receive(deadline)).collect()
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }

    /// Fails, without waiting, if a peer has aborted or gone. Rank 0 passes an abort on.
    pub fn check(&mut self) -> Result<()> {
        let result = self.peers.iter_mut().try_for_each(Peer::check);
        if let (0, Err(Error::Aborted(cause))) = (self.rank, &result) {
            self.abort(cause);
        }
        result
    }

    /// Makes the other ranks' current or next call fail with `cause`, as far as they can be told.
    pub fn abort(&mut self, cause: &str) {
        let frame = frame(ABORT, cause.as_bytes());
        for peer in &mut self.peers {
            let _ = peer.stream.set_write_timeout(Some(ABORT_TIMEOUT));
            let _ = peer.stream.write_all(&frame);
        }
    }

    fn collect(&mut self, mine: &[u8], deadline: Instant) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![mine.to_vec()];
        for peer in &mut self.peers {
            all.push(peer.receive(deadline)?);
        }
        let frames = all
            .iter()
            .map(|bytes| frame(DATA, bytes))
            .collect::<Vec<_>>()
            .concat();
        self.peers
            .iter_mut()
            .try_for_each(|peer| peer.send(&frames))?;
        Ok(all)
    }

    /// Accepts until every rank is there. A connection that never says hello holds nobody up.
    fn admit(&mut self, listener: &TcpListener) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        listener.set_nonblocking(true)?;
        let mut callers = Vec::new();
        while self.peers.len() + 1 < self.ranks {
            match listener.accept() {
                Ok((stream, _)) => {
                    stream.set_nonblocking(true)?;
                    callers.push(stream);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(RETRY),
                Err(error) => return Err(error.into()),
            }
            let spoke = |stream: &mut TcpStream| {
                stream
                    .peek(&mut [0; HELLO_LEN])
                    .is_ok_and(|n| n == HELLO_LEN)
            };
            for stream in callers.extract_if(.., spoke) {
                self.greet(stream)?;
            }
            if Instant::now() > deadline {
                let missing = (1..self.ranks).filter(|&rank| !self.has(rank)).collect();
                return Err(Error::Absent {
                    missing,
                    timeout: self.timeout,
                });
            }
        }
        Ok(())
    }

    fn greet(&mut self, mut stream: TcpStream) -> Result<()> {
        let mut hello = [[0; 4]; HELLO_LEN / 4];
        stream.read_exact(hello.as_flattened_mut())?;
        if hello[..2].as_flattened() != MAGIC {
            return Ok(());
        }
        let [rank, of] = [hello[2], hello[3]].map(|number| u32::from_le_bytes(number) as usize);
        let fits = of == self.ranks && (1..of).contains(&rank) && !self.has(rank);
        // Even a misfit is kept, so that it hears why the group failed.
        self.peers.push(Peer::new(rank, stream, self.timeout)?);
        if fits {
            Ok(())
        } else {
            Err(Error::Misfit {
                rank,
                of,
                ranks: self.ranks,
            })
        }
    }

    fn has(&self, rank: usize) -> bool {
        self.peers.iter().any(|peer| peer.rank == rank)
    }
}

fn dial(addresses: Vec<SocketAddr>, timeout: Duration) -> Result<TcpStream> {
    let deadline = Instant::now() + timeout;
    let mut cause = io::Error::from(ErrorKind::AddrNotAvailable);
    while Instant::now() < deadline {
        for address in &addresses {
            match TcpStream::connect_timeout(address, timeout.min(DIAL_TIMEOUT)) {
                Ok(stream) => return Ok(stream),
                Err(error) => cause = error,
            }
        }
        sleep(RETRY * 10);
    }
    Err(Error::Unreachable {
        addresses,
        timeout,
        cause,
    })
}

fn frame(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind][..], &(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

#[derive(Debug)]
struct Peer {
    rank: usize,
    stream: TcpStream,
}

impl Peer {
    fn new(rank: usize, stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { rank, stream })
    }

    fn send(&mut self, frames: &[u8]) -> Result<()> {
        // A peer that left may have said why.
        self.stream
            .write_all(frames)
            .or_else(|error| self.check().and(Err(self.blame(error))))
    }

    fn receive(&mut self, deadline: Instant) -> Result<Vec<u8>> {
        let left = deadline.saturating_duration_since(Instant::now());
        self.stream.set_read_timeout(Some(left.max(RETRY)))?;
        let mut header = [0; 5];
        self.stream
            .read_exact(&mut header)
            .map_err(|error| self.blame(error))?;
        let [kind, len @ ..] = header;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_CONTRIBUTION {
            return Err(Error::TooLarge(len));
        }
        let mut bytes = vec![0; len];
        self.stream
            .read_exact(&mut bytes)
            .map_err(|error| self.blame(error))?;
        match kind {
            DATA => Ok(bytes),
            _ => Err(Error::Aborted(String::from_utf8_lossy(&bytes).into_owned())),
        }
    }

    fn check(&mut self) -> Result<()> {
        let mut kind = [DATA];
        self.stream.set_nonblocking(true)?;
        let peeked = self.stream.peek(&mut kind);
        self.stream.set_nonblocking(false)?;
        match peeked {
            Ok(0) => Err(Error::Gone(self.rank)),
            Ok(_) if kind == [DATA] => Ok(()),
            Ok(_) => self.receive(Instant::now() + ABORT_TIMEOUT).map(drop),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            Err(error) => Err(self.blame(error)),
        }
    }

    fn blame(&self, error: io::Error) -> Error {
        match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => Error::Silent(self.rank),
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
                Error::Gone(self.rank)
            }
            _ => error.into(),
        }
    }
}
