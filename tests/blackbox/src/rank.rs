//! A rank's side: loading the plugin and connecting to the other ranks.

use std::ffi::OsString;
use std::io::Read;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nccl_net_host::{Context, Plugin, RecvComm, SendComm};

use crate::{Board, Log, library, poll};

const FLAG: &str = "--serve-as-rank";

pub struct Rank {
    /// Counts the job's ranks in the order of their start.
    pub index: usize,
    pub log: Log,
    board: Board,
    context: OnceLock<Context>,
}

pub(crate) fn log_path(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("log-{index}"))
}

/// Functions keep their distance from each other wherever the executable is loaded.
fn anchor() -> usize {
    static ANCHOR: fn() = serve_as_rank;
    ANCHOR as usize
}

pub(crate) fn arguments(directory: &Path, index: usize, body: fn(&Rank)) -> [OsString; 4] {
    let offset = (body as usize).wrapping_sub(anchor());
    let [index, offset] = [index, offset].map(|number| number.to_string().into());
    [FLAG.into(), directory.into(), index, offset]
}

/// Runs a rank and exits, if this process was started as one.
pub fn serve_as_rank() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [flag, directory, index, offset] = &arguments[..] else {
        return;
    };
    if flag != FLAG {
        return;
    }
    // SAFETY: this asks to die with the scenario, should that be killed itself, and undoes Rust's
    // ignoring of SIGPIPE, which a C program would not have.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
    }
    let address = anchor().wrapping_add(offset.parse().unwrap());
    // SAFETY: `arguments` took the offset of such a function in this same executable.
    let body = unsafe { std::mem::transmute::<usize, fn(&Rank)>(address) };
    let index = index.parse().unwrap();
    let mut rank = Rank {
        index,
        log: Log(log_path(directory.as_ref(), index)),
        board: Board(directory.into()),
        context: OnceLock::new(),
    };
    body(&rank);
    if let Some(context) = rank.context.take() {
        context.finalize().unwrap();
    }
    std::process::exit(0);
}

impl Rank {
    /// Loads the table of `version`, or else the newest.
    pub fn load(&self, version: Option<u32>) -> Plugin {
        // SAFETY: that the library keeps the contract is what is being tested.
        unsafe { Plugin::load(library(), version) }.unwrap()
    }

    /// A communicator of its own.
    #[track_caller]
    pub fn init(&self) -> Context {
        self.load(None).init().unwrap()
    }

    /// The rank's usual communicator, which is finalized when the rank ends.
    pub fn context(&self) -> &Context {
        self.context.get_or_init(|| self.init())
    }

    /// Accepts the rank that connects under `name`.
    #[track_caller]
    pub fn accept(&self, name: &str) -> RecvComm {
        self.accept_in(self.context(), name)
    }

    #[track_caller]
    pub fn accept_in(&self, context: &Context, name: &str) -> RecvComm {
        let (listener, handle) = context.listen(0).unwrap();
        self.post_handle(name, &handle);
        let comm = poll(|| listener.accept()).unwrap();
        listener.close().unwrap();
        comm
    }

    #[track_caller]
    pub fn connect(&self, name: &str) -> SendComm {
        self.connect_in(self.context(), name)
    }

    #[track_caller]
    pub fn connect_in(&self, context: &Context, name: &str) -> SendComm {
        let mut handle = self.take_handle(name);
        poll(|| context.connect(0, &mut handle)).unwrap()
    }

    /// Calls nothing until the rank is killed or its job is over.
    pub fn park(&self) -> ! {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    }
}

impl Deref for Rank {
    type Target = Board;

    fn deref(&self) -> &Board {
        &self.board
    }
}
