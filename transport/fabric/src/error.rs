use std::ffi::c_int;

use crate::Libfabric;

pub type Result<T> = std::result::Result<T, Error>;

/// A call that failed, with its positive error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call}: {}", Libfabric::loaded().describe(*.code))]
pub struct Error {
    pub call: &'static str,
    pub code: c_int,
}

/// Passes a count through, and turns a negative result into an error.
#[inline]
pub(crate) fn check(call: &'static str, result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| Error {
        call,
        code: -result as c_int,
    })
}
