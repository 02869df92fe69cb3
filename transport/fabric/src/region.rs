//! Memory registration.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::rc::Rc;

use libfabric_sys::*;

use crate::fid::Fid;
use crate::{Domain, Endpoint, Result};

pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub kind: MemoryKind,
    /// A DMA-BUF, and where in it the memory starts.
    pub dmabuf: Option<(OwnedFd, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryKind {
    Host,
    Cuda { device: c_int },
}

pub struct Region {
    fid: Fid<fid_mr>,
    _endpoint: Option<Rc<Endpoint>>,
    _domain: Rc<Domain>,
}

impl Region {
    /// `key` is used unless the provider chooses keys. `endpoint` is for `FI_MR_ENDPOINT`.
    ///
    /// # Safety
    /// The memory stays allocated, and may be accessed as `access` allows, until the region is dropped.
    pub unsafe fn register(
        domain: &Rc<Domain>,
        memory: &Memory,
        access: u64,
        key: u64,
        endpoint: Option<&Rc<Endpoint>>,
    ) -> Result<Self> {
        let at = ptr::with_exposed_provenance_mut::<c_void>;
        let iov = iovec {
            iov_base: at(memory.address),
            iov_len: memory.len,
        };
        let dmabuf = memory.dmabuf.as_ref().map(|(fd, offset)| fi_mr_dmabuf {
            fd: fd.as_raw_fd(),
            offset: *offset,
            len: memory.len,
            base_addr: at(memory.address.wrapping_sub(*offset as usize)),
        });
        let mut padded = PaddedMrAttr::default();
        let attr = &mut padded.attr;
        (attr.iov_count, attr.access, attr.requested_key) = (1, access, key);
        match &dmabuf {
            Some(dmabuf) => attr.__bindgen_anon_1.dmabuf = dmabuf,
            None => attr.__bindgen_anon_1.mr_iov = &iov,
        }
        if let MemoryKind::Cuda { device } = memory.kind {
            (attr.iface, attr.device.cuda) = (FI_HMEM_CUDA, device);
        }
        let flags = if dmabuf.is_some() { FI_MR_DMABUF } else { 0 };
        // SAFETY: the domain is open, and the attributes point to locals that outlive the call.
        let fid = Fid::open("fi_mr_regattr", |out| unsafe {
            call!(domain.fid.ptr() => mr.regattr(domain.fid.fid(), padded.as_ptr(), flags, out))
        })?;
        let region = Self {
            fid,
            _endpoint: endpoint.cloned(),
            _domain: domain.clone(),
        };
        if let Some(endpoint) = endpoint {
            region.fid.bind("fi_mr_bind", &endpoint.fid, 0)?;
            region.fid.enable("fi_mr_enable")?;
        }
        Ok(region)
    }

    #[inline]
    pub fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.fid.ptr()).key }
    }

    #[inline]
    pub(crate) fn descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.fid.ptr()).mem_desc }
    }
}
