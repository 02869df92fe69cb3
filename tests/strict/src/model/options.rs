//! `fi_getopt` and `fi_setopt`, with the answers each provider gives.

use std::ffi::c_int;

use libfabric_sys::*;

use super::domain::Profile;
use crate::Outcome;
use crate::personality::{Family, Limits};
use crate::record::record;
use crate::settings::{Hmem, settings};

pub struct Options {
    profile: Profile,
    pub limits: Limits,
    /// Writes keep each aligned 128-byte block whole.
    pub writes_in_order: bool,
    cuda_api_permitted: bool,
    rnr_retries: usize,
    p2p: c_int,
}

impl Options {
    pub fn new(profile: &Profile, inject_size: usize) -> Self {
        let mut limits = settings().limits(profile.personality);
        for limit in [
            &mut limits.inject_send,
            &mut limits.inject_tagged,
            &mut limits.inject_rma,
        ] {
            *limit = inject_size.min(*limit);
        }
        let direct = profile.is(Family::EfaDirect);
        Self {
            profile: *profile,
            limits,
            writes_in_order: false,
            cuda_api_permitted: true,
            rnr_retries: if direct { 7 } else { 3 },
            p2p: if direct {
                FI_HMEM_P2P_REQUIRED
            } else {
                FI_HMEM_P2P_PREFERRED
            },
        }
    }

    /// Only EFA has options for its limits.
    fn limit(&mut self, name: c_int) -> Outcome<&mut usize> {
        let (limits, tagged) = (&mut self.limits, self.profile.is(Family::Efa));
        match name {
            _ if !self.profile.personality.is_efa() => Err(FI_ENOPROTOOPT),
            FI_OPT_MAX_MSG_SIZE => Ok(&mut limits.send),
            FI_OPT_MAX_RMA_SIZE => Ok(&mut limits.rma),
            FI_OPT_INJECT_MSG_SIZE => Ok(&mut limits.inject_send),
            FI_OPT_INJECT_RMA_SIZE => Ok(&mut limits.inject_rma),
            FI_OPT_MAX_TAGGED_SIZE if tagged => Ok(&mut limits.tagged),
            FI_OPT_INJECT_TAGGED_SIZE if tagged => Ok(&mut limits.inject_tagged),
            _ => Err(FI_ENOPROTOOPT),
        }
    }

    pub fn get(&mut self, name: c_int) -> Outcome<Vec<u8>> {
        let personality = self.profile.personality;
        let efa = personality.is_efa();
        Ok(match name {
            FI_OPT_CUDA_API_PERMITTED if self.profile.is(Family::Cxi) => {
                vec![self.cuda_api_permitted.into()]
            }
            FI_OPT_EFA_EMULATED_READ if efa => vec![false.into()],
            FI_OPT_EFA_EMULATED_WRITE if efa => vec![(!personality.native_writes).into()],
            FI_OPT_EFA_RNR_RETRY if efa => self.rnr_retries.to_ne_bytes().into(),
            FI_OPT_FI_HMEM_P2P if efa => self.p2p.to_ne_bytes().into(),
            _ => self.limit(name)?.to_ne_bytes().into(),
        })
    }

    pub fn set(&mut self, name: c_int, value: &[u8], enabled: bool) -> Outcome {
        let outcome = self.apply(name, value, enabled);
        let number = value
            .iter()
            .rev()
            .fold(0u64, |number, &byte| (number << 8) | u64::from(byte));
        record!(
            "setopt",
            "nic={} option={name} value={number} errno={}",
            self.profile.nic,
            outcome.err().unwrap_or(0)
        );
        outcome
    }

    fn apply(&mut self, name: c_int, value: &[u8], enabled: bool) -> Outcome {
        let switch = || sized(value).map(|[byte]| byte != 0);
        let direct = self.profile.is(Family::EfaDirect);
        let in_order = settings().in_order_128 && self.profile.personality.native_writes;
        match name {
            FI_OPT_CUDA_API_PERMITTED => self.permit_cuda_api(switch()?)?,
            _ if !self.profile.personality.is_efa() => return Err(FI_ENOPROTOOPT),
            FI_OPT_SHARED_MEMORY_PERMITTED => drop(switch()?),
            FI_OPT_EFA_USE_DEVICE_RDMA => supported(switch()? || !direct)?,
            FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => {
                supported(direct && (in_order || !switch()?))?
            }
            FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => {
                supported(in_order || !switch()?)?;
                self.writes_in_order = switch()?;
            }
            FI_OPT_EFA_RNR_RETRY if enabled => return Err(FI_EINVAL),
            FI_OPT_EFA_RNR_RETRY => self.rnr_retries = usize::from_ne_bytes(sized(value)?),
            FI_OPT_FI_HMEM_P2P => {
                let p2p = c_int::from_ne_bytes(sized(value)?);
                supported(p2p != FI_HMEM_P2P_DISABLED || !direct)?;
                self.p2p = p2p;
            }
            _ => {
                let ceiling = *Self::new(&self.profile, usize::MAX).limit(name)?;
                let wanted = usize::from_ne_bytes(sized(value)?);
                *self.limit(name)? = (wanted <= ceiling).then_some(wanted).ok_or(FI_EINVAL)?;
            }
        }
        Ok(())
    }

    fn permit_cuda_api(&mut self, permitted: bool) -> Outcome {
        match (self.profile.personality.family, settings().hmem) {
            (Family::EfaDirect, _) => {}
            (Family::Cxi, Hmem::Off) => return Err(FI_EOPNOTSUPP),
            (_, Hmem::Off) => return Err(FI_EINVAL),
            _ => supported(permitted || !settings().needs_cuda_api)?,
        }
        self.cuda_api_permitted = permitted;
        Ok(())
    }
}

fn sized<const N: usize>(value: &[u8]) -> Outcome<[u8; N]> {
    value.try_into().map_err(|_| FI_EINVAL)
}

fn supported(is_supported: bool) -> Outcome {
    is_supported.then_some(()).ok_or(FI_EOPNOTSUPP)
}
