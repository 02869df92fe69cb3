use std::path::PathBuf;

use nccl_net_sys::NcclResult;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Calls are named as in NCCL's headers.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load the plugin: {0}")]
    Load(String),
    #[error("{} exports no ncclNetPlugin_{wanted}", path.display())]
    NoTable { path: PathBuf, wanted: String },
    #[error("{call} returned {code}")]
    Call {
        call: &'static str,
        code: NcclResult,
    },
    #[error("the plugin's table has no {0}")]
    Missing(&'static str),
    #[error("the plugin returned success without writing {0}")]
    Unwritten(&'static str),
    #[error("{0} is more than this version of the table can take")]
    TooLarge(usize),
    #[error("cannot call {0} while objects that depend on it are alive")]
    InUse(&'static str),
}

impl Error {
    /// What the plugin returned, if this is the failure of a call.
    pub fn code(&self) -> Option<NcclResult> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}
