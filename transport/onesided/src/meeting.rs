//! Forming a group: every rank connects to every listener, and says who it is.

use std::sync::Arc;
use std::time::Duration;

use ofi_transport::{Error, ErrorKind, HANDLE_SIZE, Listener, Result};

use crate::Group;
use crate::hub::Hub;
use crate::link::{Half, Link};
use crate::order::{Note, Peer};

type Handle = [u8; HANDLE_SIZE];

/// Between the attempts of a call that blocks.
pub(crate) const PAUSE: Duration = Duration::from_micros(50);

/// A rank's listener for one group.
pub struct Meeting {
    listener: Arc<Listener>,
    device: usize,
    hub: Arc<Hub>,
}

impl Meeting {
    /// Groups with the same `communicator` share their endpoints, pool and thread.
    pub fn open(communicator: Option<usize>, device: usize) -> Result<(Self, Handle)> {
        let hub = Hub::of(communicator)?;
        let (listener, handle) = hub.context.listen(device, None)?;
        Ok((
            Self {
                listener,
                device,
                hub,
            },
            handle,
        ))
    }

    /// Returns when every rank has called it with the same handles.
    pub fn connect(&self, handles: &[&Handle], rank: usize) -> Result<Group> {
        let ranks = handles.len();
        if rank >= ranks || ranks > Group::MAX_RANKS {
            return Err(Error::argument(format_args!(
                "rank {rank} of {ranks} is not a rank of a group of 1 to {}",
                Group::MAX_RANKS
            )));
        }
        let mut outs: Vec<_> = handles.iter().map(|_| None).collect();
        let mut backs: Vec<_> = handles.iter().map(|_| None).collect();
        let mut strangers = Vec::new();
        let hello = Note::Hello {
            rank: rank as u64,
            ranks: ranks as u64,
        };
        while outs.iter().chain(&backs).any(Option::is_none) {
            for (out, handle) in outs
                .iter_mut()
                .zip(handles)
                .filter(|(out, _)| out.is_none())
            {
                *out = self.call(handle, hello)?;
            }
            while strangers.len() < backs.iter().filter(|back| back.is_none()).count()
                && let Some(comm) = self.listener.accept()?
            {
                strangers.push(Half::new(comm)?);
            }
            strangers = identify(strangers, &mut backs)?;
            std::thread::sleep(PAUSE);
        }
        let halves = outs.into_iter().flatten().zip(backs.into_iter().flatten());
        let peers = halves
            .enumerate()
            .map(|(rank, (out, back))| Peer::new(rank, Link { out, back }));
        let properties = self.hub.context.runtime().properties(self.device)?;
        Ok(Group::new(self.hub.clone(), peers.collect(), &properties))
    }

    /// `None` means "call again".
    fn call(&self, handle: &Handle, hello: Note) -> Result<Option<Half>> {
        let Some(comm) = self.hub.context.connect(self.device, None, handle)? else {
            return Ok(None);
        };
        let mut out = Half::new(comm)?;
        while !out.tell(hello.encode(0))? {}
        Ok(Some(out))
    }
}

/// Files the comms whose first note has come under their ranks, and returns the rest.
fn identify(strangers: Vec<Half>, backs: &mut [Option<Half>]) -> Result<Vec<Half>> {
    let mut silent = Vec::new();
    let size = backs.len() as u64;
    for mut stranger in strangers {
        match stranger.hear()?.map(Note::decode).transpose()? {
            None => silent.push(stranger),
            Some((Note::Hello { rank, ranks }, _))
                if ranks == size && rank < size && backs[rank as usize].is_none() =>
            {
                backs[rank as usize] = Some(stranger);
            }
            Some((note, _)) => {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format_args!(
                        "the ranks disagree about their group of {size}: one began with {note:?}"
                    ),
                ));
            }
        }
    }
    Ok(silent)
}

impl Drop for Meeting {
    fn drop(&mut self) {
        self.listener.close();
    }
}
