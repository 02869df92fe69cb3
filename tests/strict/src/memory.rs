//! The caller's memory: where an address lives, and the only code that reads or writes it.

use std::ffi::c_int;
use std::fmt;
use std::ops::Range;
use std::sync::Mutex;

use cudarc::driver::DriverError;
use libfabric_sys::FI_EFAULT;

use crate::settings::{Hmem, settings};
use crate::{Errno, Outcome, cuda};

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Host,
    /// Host memory that stands in for a GPU's.
    Pretended,
    Cuda(c_int),
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Host { "host" } else { "cuda" })
    }
}

static PRETENDED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());

pub fn locate(address: usize) -> Place {
    match settings().hmem {
        Hmem::Cuda => cuda::device_of(address).map_or(Place::Host, Place::Cuda),
        Hmem::Host
            if PRETENDED
                .lock()
                .unwrap()
                .iter()
                .any(|range| range.contains(&address)) =>
        {
            Place::Pretended
        }
        _ => Place::Host,
    }
}

/// While this lives, the range counts as device memory in every domain.
pub struct Pretence(Range<usize>);

impl Pretence {
    pub fn new(range: Range<usize>) -> Self {
        PRETENDED.lock().unwrap().push(range.clone());
        Self(range)
    }
}

impl Drop for Pretence {
    fn drop(&mut self) {
        let mut ranges = PRETENDED.lock().unwrap();
        let index = ranges.iter().position(|range| *range == self.0);
        ranges.swap_remove(index.expect("added by new"));
    }
}

pub fn page_size() -> usize {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub fn is_mapped(range: &Range<usize>) -> bool {
    let start = range.start - range.start % page_size();
    // SAFETY: MS_ASYNC changes nothing; it fails on pages that are not mapped.
    unsafe { libc::msync(start as *mut _, range.end - start, libc::MS_ASYNC) == 0 }
}

pub fn cuda_failed(error: DriverError) -> Errno {
    eprintln!("strict provider: a CUDA call failed: {:?}", error.0);
    FI_EFAULT
}

/// Memory that the caller has lent, by posting or registering it. libfabric's contract keeps it
/// valid until the operation completes or the region closes, and no span is kept past that.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub len: usize,
    pub place: Place,
}

impl Span {
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self {
            address: self.address + offset,
            len,
            ..self
        }
    }

    pub fn read(self, bytes: &mut [u8]) -> Outcome {
        assert_eq!(bytes.len(), self.len);
        match self.place {
            _ if self.len == 0 => {}
            Place::Cuda(gpu) => cuda::read(gpu, self.address, bytes).map_err(cuda_failed)?,
            // SAFETY: the span is lent, and as long as `bytes`.
            _ => unsafe {
                bytes
                    .as_mut_ptr()
                    .copy_from(self.address as *const u8, self.len)
            },
        }
        Ok(())
    }

    pub fn write(self, bytes: &[u8]) -> Outcome {
        assert_eq!(bytes.len(), self.len);
        match self.place {
            _ if self.len == 0 => {}
            Place::Cuda(gpu) => cuda::write(gpu, self.address, bytes).map_err(cuda_failed)?,
            // SAFETY: the span is lent, and as long as `bytes`.
            _ => unsafe { store_once(self.address as *mut u8, bytes) },
        }
        Ok(())
    }
}

/// Stores each aligned word once, whole and in ascending order, as DMA does and `memcpy` may not.
///
/// # Safety
/// `to` is writable for the length of `bytes`.
unsafe fn store_once(to: *mut u8, bytes: &[u8]) {
    let (head, rest) = bytes.split_at(to.align_offset(8).min(bytes.len()));
    let (words, tail) = rest.as_chunks::<8>();
    // SAFETY: the three parts tile the range, and `head` aligns the words.
    unsafe {
        to.copy_from(head.as_ptr(), head.len());
        let to = to.add(head.len()).cast::<u64>();
        for (index, word) in words.iter().enumerate() {
            to.add(index).write_volatile(u64::from_ne_bytes(*word));
        }
        to.add(words.len())
            .cast::<u8>()
            .copy_from(tail.as_ptr(), tail.len());
    }
}

/// An operation's local memory.
#[derive(Default)]
pub struct Buffer {
    pub spans: Vec<Span>,
    /// The regions whose closing the operation would notice.
    pub regions: Vec<usize>,
    /// An injected operation's bytes, which `spans` then points into.
    _copy: Vec<u8>,
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.spans.iter().map(|span| span.len).sum()
    }

    pub fn place(&self) -> Place {
        let mut places = self.spans.iter().map(|span| span.place);
        places
            .find(|&place| place != Place::Host)
            .unwrap_or(Place::Host)
    }

    pub fn snapshot(&self) -> Outcome<Self> {
        let mut copy = vec![0; self.len()];
        self.read(0, &mut copy)?;
        let span = Span {
            address: copy.as_ptr() as usize,
            len: copy.len(),
            place: Place::Host,
        };
        Ok(Self {
            spans: vec![span],
            regions: Vec::new(),
            _copy: copy,
        })
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Outcome {
        self.window(offset, bytes.len())
            .try_for_each(|(span, range)| span.read(&mut bytes[range]))
    }

    /// Drops the bytes that fall past the end.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Outcome {
        self.window(offset, bytes.len())
            .try_for_each(|(span, range)| span.write(&bytes[range]))
    }

    /// The parts that overlap `len` bytes at `offset`, each with its position among those bytes.
    fn window(&self, offset: usize, len: usize) -> impl Iterator<Item = (Span, Range<usize>)> {
        let mut end = 0;
        self.spans.iter().filter_map(move |span| {
            let start = end;
            end += span.len;
            let (from, to) = (start.max(offset), end.min(offset + len));
            (from < to).then(|| {
                (
                    span.part(from - start, to - from),
                    from - offset..to - offset,
                )
            })
        })
    }
}
