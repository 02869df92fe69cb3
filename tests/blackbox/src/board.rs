//! Named notes that a job's processes leave for each other. They are files, so they reach across
//! network namespaces and outlive their writers.

use std::fmt::{Debug, Display};
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nccl_net_host::Handle;

use crate::until;

pub struct Board(pub(crate) PathBuf);

impl Board {
    pub fn directory(&self) -> &Path {
        &self.0
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("note-{name}"))
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        let draft = self.0.join(format!("draft-{name}"));
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.path(name)).unwrap();
    }

    /// Says that a point has been reached.
    pub fn reach(&self, name: &str) {
        self.write(name, &[]);
    }

    pub fn post(&self, name: &str, value: impl Display) {
        self.write(name, value.to_string().as_bytes());
    }

    pub fn post_handle(&self, name: &str, handle: &Handle) {
        self.write(name, handle);
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    #[track_caller]
    pub fn wait(&self, name: &str) {
        until(|| self.has(name));
    }

    #[track_caller]
    pub fn read<T: FromStr<Err: Debug>>(&self, name: &str) -> T {
        self.wait(name);
        let text = fs::read_to_string(self.path(name)).unwrap();
        text.parse().unwrap()
    }

    /// Removes the note, so that its name can serve again.
    #[track_caller]
    pub fn take_handle(&self, name: &str) -> Handle {
        self.wait(name);
        let bytes = fs::read(self.path(name)).unwrap();
        fs::remove_file(self.path(name)).unwrap();
        bytes.try_into().unwrap()
    }
}
