//! Picks the one process of a node that samples its hardware.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

/// The leader holds a POSIX record lock. The kernel frees it however the process ends and,
/// unlike `flock`, a forked child does not keep it.
pub(super) struct Leader {
    path: PathBuf,
    lock: Option<File>,
}

impl Leader {
    /// Each metrics directory gets a leader of its own. The host's name is in the lock's, since
    /// a directory may be shared between nodes.
    pub fn new(metrics_dir: Option<&Path>, host: &str) -> Self {
        let name = format!(
            ".ofi-nccl-{host}-{}.lock",
            rustix::process::geteuid().as_raw()
        );
        Self {
            path: metrics_dir.unwrap_or(Path::new("/dev/shm")).join(name),
            lock: None,
        }
    }

    pub fn leads(&self) -> bool {
        self.lock.is_some()
    }

    /// Takes the lead if nobody has it, and says whether this process has it now.
    pub fn claim(&mut self) -> io::Result<bool> {
        if !self.leads() {
            let path = self.path.display();
            let named = |error: io::Error| io::Error::other(format!("locking {path}: {error}"));
            self.lock = self.try_lock().map_err(named)?;
            if self.leads() {
                tracing::info!("This process samples the node's hardware counters");
            }
        }
        Ok(self.leads())
    }

    fn try_lock(&self) -> io::Result<Option<File>> {
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&self.path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(file)),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
