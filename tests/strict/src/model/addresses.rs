//! Address vectors, and endpoint names in each provider's format.

use libfabric_sys::*;

use crate::Outcome;
use crate::personality::Personality;
use crate::rules::{Rule, require};
use crate::wire::Address;

/// The inbox address goes last, so that a name cut short is useless.
pub fn encode(personality: &Personality, nic: usize, address: Address) -> Vec<u8> {
    let mut name = match personality.address_format {
        FI_SOCKADDR_IN => [
            (libc::AF_INET as u16).to_ne_bytes(),
            [0, 0],
            [127, 0],
            [nic as u8, 1],
        ]
        .concat(),
        _ => [[0xfe, 0x80], [0, nic as u8]].concat(),
    };
    name.resize(personality.address_len - size_of::<u64>(), 0);
    name.extend(address.0.to_ne_bytes());
    name
}

#[derive(Default)]
pub struct AddressVector {
    /// Each peer ever inserted, and whether it still is.
    entries: Vec<(Address, bool)>,
}

impl AddressVector {
    /// As on EFA, inserting a name again gives the same entry, which one removal ends.
    pub fn insert(&mut self, name: &[u8]) -> Outcome<fi_addr_t> {
        let address = Address(
            name.last_chunk()
                .map_or(0, |bytes| u64::from_ne_bytes(*bytes)),
        );
        if address.0 == 0 {
            return Err(FI_EINVAL);
        }
        let known = self
            .entries
            .iter()
            .position(|&entry| entry == (address, true));
        Ok(known.unwrap_or_else(|| {
            self.entries.push((address, true));
            self.entries.len() - 1
        }) as fi_addr_t)
    }

    pub fn remove(&mut self, peer: fi_addr_t) -> Outcome {
        self.resolve(peer)?;
        self.entries[peer as usize].1 = false;
        Ok(())
    }

    pub fn resolve(&self, peer: fi_addr_t) -> Outcome<Address> {
        match self.entries.get(peer as usize) {
            Some(&(address, true)) => Ok(address),
            _ => Err(Rule::Api.broken(
                FI_EINVAL,
                format_args!("address {peer:#x} is not in the address vector"),
            )),
        }
    }

    /// Late RMA from a removed peer merely fails; RMA from a stranger is a mistake.
    pub fn admit_rma(&self, initiator: Address) -> Outcome {
        if self.entries.contains(&(initiator, true)) {
            return Ok(());
        }
        require!(
            self.entries.contains(&(initiator, false)),
            KnownInitiator,
            FI_ENOTCONN,
            "RMA arrived from a peer whose address was never inserted here"
        );
        Err(FI_ENOTCONN)
    }
}
