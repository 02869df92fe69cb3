//! Memory regions: registration, local descriptors and remote keys.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;

use libfabric_sys::*;

use super::domain::Profile;
use super::{Id, new_id};
use crate::memory::{self, Place, Pretence, Span};
use crate::personality::Family;
use crate::record::record;
use crate::rules::{Rule, require};
use crate::settings::{Hmem, settings};
use crate::wire::Packet;
use crate::{Outcome, cuda};

pub struct Registration {
    pub range: Range<usize>,
    pub access: u64,
    pub iface: fi_hmem_iface,
    pub device: c_int,
    pub requested_key: u64,
    pub dmabuf: bool,
}

pub struct Region {
    span: Span,
    access: u64,
    key: u64,
    pub endpoint: Option<Id>,
    enabled: bool,
    _pretence: Option<Pretence>,
}

pub struct Regions {
    profile: Profile,
    by_id: BTreeMap<Id, Region>,
    by_key: BTreeMap<u64, Id>,
}

impl Regions {
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            by_id: BTreeMap::new(),
            by_key: BTreeMap::new(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Region> {
        self.by_id.values()
    }

    pub fn register(&mut self, request: &Registration) -> Outcome<Id> {
        let Registration {
            range,
            access,
            dmabuf,
            ..
        } = request;
        require!(
            !range.is_empty() || self.profile.is(Family::Cxi),
            Api,
            FI_EINVAL,
            "an empty range was registered"
        );
        let place = self.place_of(request)?;
        let id = new_id();
        let key = self.key_for(id, request.requested_key)?;
        let region = Region {
            span: Span {
                address: range.start,
                len: range.len(),
                place,
            },
            access: *access,
            key,
            endpoint: None,
            enabled: !self.profile.has_mr_mode(FI_MR_ENDPOINT),
            _pretence: (place == Place::Pretended).then(|| Pretence::new(range.clone())),
        };
        record!(
            "register",
            "nic={} region={id} memory={place} len={} dmabuf={dmabuf} access={access:#x}",
            self.profile.nic,
            range.len()
        );
        self.by_id.insert(id, region);
        self.by_key.insert(key, id);
        Ok(id)
    }

    /// Checks that the memory is what the registration says it is.
    fn place_of(&self, request: &Registration) -> Outcome<Place> {
        let Registration {
            range,
            iface,
            device,
            ..
        } = request;
        let claimed = match *iface {
            FI_HMEM_SYSTEM => Place::Host,
            FI_HMEM_CUDA if settings().hmem == Hmem::Host => Place::Pretended,
            FI_HMEM_CUDA => Place::Cuda(*device),
            _ => return Err(FI_ENOSYS),
        };
        require!(
            claimed == Place::Host || self.profile.caps & FI_HMEM != 0,
            Descriptor,
            FI_EINVAL,
            "device memory was registered without FI_HMEM"
        );
        let truthful = range.is_empty()
            || claimed == Place::Pretended
            || [range.start, range.end - 1].map(memory::locate) == [claimed; 2];
        require!(
            truthful,
            Descriptor,
            FI_EINVAL,
            "{range:#x?} is not the {claimed} memory (device {device}) that it was registered as"
        );
        match claimed {
            Place::Cuda(gpu) => cuda::prepare(gpu).map_err(memory::cuda_failed)?,
            _ if !range.is_empty() && !memory::is_mapped(range) => return Err(FI_EFAULT),
            _ => {}
        }
        Ok(claimed)
    }

    fn key_for(&self, id: Id, requested: u64) -> Outcome<u64> {
        if self.profile.has_mr_mode(FI_MR_PROV_KEY) {
            // Distinct for distinct ids, and as wide as the provider's keys.
            let low = u64::from(
                (id as u32)
                    .wrapping_add(std::process::id() << 10)
                    .wrapping_mul(0x9e37_79b1),
            );
            return Ok(if self.profile.is(Family::Cxi) {
                (0xc1 << 56) | low
            } else {
                low
            });
        }
        match u32::try_from(requested) {
            Err(_) => Err(FI_EKEYREJECTED),
            Ok(_) if self.by_key.contains_key(&requested) => Err(FI_ENOKEY),
            Ok(_) => Ok(requested),
        }
    }

    /// What `fi_mr_key` gives: nothing before the region is enabled.
    pub fn public_key(&self, id: Id) -> u64 {
        let region = &self.by_id[&id];
        if region.enabled {
            region.key
        } else {
            FI_KEY_NOTAVAIL
        }
    }

    pub fn bind(&mut self, id: Id, endpoint: Id) -> Outcome {
        require!(
            self.profile.has_mr_mode(FI_MR_ENDPOINT),
            Api,
            FI_ENOSYS,
            "a region was bound without FI_MR_ENDPOINT"
        );
        let region = self.by_id.get_mut(&id).expect("open region");
        require!(
            region.endpoint.is_none(),
            BoundRegion,
            FI_EINVAL,
            "a region was bound twice"
        );
        region.endpoint = Some(endpoint);
        Ok(())
    }

    pub fn enable(&mut self, id: Id) -> Outcome {
        require!(
            self.profile.has_mr_mode(FI_MR_ENDPOINT),
            Api,
            FI_ENOSYS,
            "a region was enabled without FI_MR_ENDPOINT"
        );
        let region = self.by_id.get_mut(&id).expect("open region");
        require!(
            region.endpoint.is_some(),
            BoundRegion,
            FI_EINVAL,
            "a region was enabled before it was bound"
        );
        region.enabled = true;
        Ok(())
    }

    pub fn remove(&mut self, id: Id) {
        let region = self.by_id.remove(&id).expect("open region");
        self.by_key.remove(&region.key);
        record!("deregister", "nic={} region={id}", self.profile.nic);
    }

    /// Checks a descriptor against the buffer it came with.
    pub fn local(
        &self,
        id: Id,
        endpoint: Id,
        address: usize,
        len: usize,
        access: u64,
    ) -> Outcome<Span> {
        let Some(region) = self.by_id.get(&id) else {
            return Err(Rule::Descriptor.broken(
                FI_EINVAL,
                format_args!("descriptor {id:#x} is not that of an open region of this domain"),
            ));
        };
        require!(
            region.serves(endpoint),
            BoundRegion,
            FI_EINVAL,
            "a region was used without being bound to this endpoint and enabled"
        );
        require!(
            region.access & access != 0,
            Descriptor,
            FI_EACCES,
            "a region with access {:#x} was used for {access:#x}",
            region.access
        );
        let offset = if len == 0 {
            0
        } else {
            address.wrapping_sub(region.span.address)
        };
        require!(
            region.covers(offset, len),
            Descriptor,
            FI_EINVAL,
            "{len} bytes at {address:#x} lie outside their descriptor's {} bytes at {:#x}",
            region.span.len,
            region.span.address
        );
        Ok(region.span.part(offset, len))
    }

    /// The whole target of a remote operation. A closed region's key just fails: that is the fence.
    pub fn remote(&self, packet: &Packet, endpoint: Id, access: u64) -> Outcome<Span> {
        let refusal = self.profile.personality.bad_key_error;
        let region = &self.by_id[self.by_key.get(&packet.key).ok_or(refusal)?];
        require!(
            region.serves(endpoint),
            BoundRegion,
            refusal,
            "RMA reached a region that is not bound to this endpoint and enabled"
        );
        let base = if self.profile.has_mr_mode(FI_MR_VIRT_ADDR) {
            region.span.address
        } else {
            0
        };
        let offset = (packet.address as usize).wrapping_sub(base);
        require!(
            region.access & access != 0,
            Api,
            refusal,
            "RMA needs access {access:#x}, but its region has {:#x}",
            region.access
        );
        require!(
            region.covers(offset, packet.total),
            Api,
            refusal,
            "RMA of {} bytes at {:#x} lies outside its region's {} bytes at {base:#x}",
            packet.total,
            packet.address,
            region.span.len
        );
        Ok(region.span.part(offset, packet.total))
    }
}

impl Region {
    fn serves(&self, endpoint: Id) -> bool {
        self.enabled && self.endpoint.is_none_or(|bound| bound == endpoint)
    }

    fn covers(&self, offset: usize, len: usize) -> bool {
        offset
            .checked_add(len)
            .is_some_and(|end| end <= self.span.len)
    }
}

/// Applies the kernel's demands on a DMA-BUF registration, and returns the addresses it covers.
pub fn dmabuf_range(dmabuf: &fi_mr_dmabuf, api_version: u32) -> Outcome<Range<usize>> {
    require!(
        api_version >= fi_version(1, 20),
        Api,
        FI_EBADFLAGS,
        "FI_MR_DMABUF needs API version 1.20"
    );
    if !settings().dmabuf {
        return Err(FI_EOPNOTSUPP);
    }
    let fi_mr_dmabuf {
        fd,
        offset,
        len,
        base_addr,
    } = *dmabuf;
    let (base, offset) = (base_addr as usize, offset as usize);
    // SAFETY: lseek accepts any descriptor. It is how a DMA-BUF tells its size.
    let size = usize::try_from(unsafe { libc::lseek(fd, 0, libc::SEEK_END) });
    require!(
        size.is_ok(),
        Api,
        FI_EBADF,
        "DMA-BUF descriptor {fd} is not open on a buffer"
    );
    let size = size.unwrap_or_default();
    require!(
        offset.saturating_add(len) <= size,
        Api,
        FI_EINVAL,
        "{len} bytes at offset {offset} lie outside a DMA-BUF of {size} bytes"
    );
    require!(
        base % memory::page_size() == 0,
        Api,
        FI_EINVAL,
        "the DMA-BUF's base address {base:#x} is not on a page boundary"
    );
    Ok(base + offset..base + offset + len)
}
