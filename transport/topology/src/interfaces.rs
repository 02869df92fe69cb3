//! Choosing the rails of the host's one tcp device.

use std::{cmp::Reverse, env, fmt, io, net::IpAddr, path::Path};

use ofi_settings::{MAX_RAILS, NameList, Settings, clean};

use crate::sysfs;

/// A local rail.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix_len: u8,
    /// Unknown on loopback and many virtual NICs.
    pub speed_mbps: Option<u32>,
    /// Its position in the provider's list.
    pub offered: usize,
}

/// An address as the kernel lists it.
#[derive(Debug, Clone)]
pub struct HostAddress {
    pub name: String,
    pub ip: IpAddr,
    pub prefix_len: u8,
    /// Up, and with a carrier.
    pub running: bool,
}

/// The variables of NCCL and libfabric that narrow the choice.
#[derive(Debug, Clone, Default)]
pub struct Filters {
    pub nccl_socket_ifname: Option<String>,
    pub fi_tcp_iface: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    /// One to eight, the best first.
    pub rails: Vec<Interface>,
    pub skipped: Vec<Skipped>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name} {ip} ({reason})")]
pub struct Skipped {
    pub name: String,
    pub ip: IpAddr,
    pub reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("left out by NCCL_SOCKET_IFNAME")]
    SocketIfname,
    #[error("left out by FI_TCP_IFACE")]
    TcpIface,
    #[error("in OFI_NCCL_EXCLUDE_TCP_IF")]
    Excluded,
    #[error("down or without carrier")]
    Down,
    #[error("link-local")]
    LinkLocal,
    #[error("not offered by libfabric")]
    NotOffered,
    #[error("loopback, and there are others")]
    Loopback,
    #[error("IPv6, and OFI_NCCL_USE_IPV6_TCP is off")]
    Ipv6,
    #[error("another address of this interface is used")]
    SecondAddress,
    #[error("{MAX_RAILS} better ones are used")]
    TooMany,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot list the network interfaces: {0}")]
    List(#[from] io::Error),
    #[error("no network interface is usable{filters}; there are: {}", list(.skipped))]
    NoneUsable {
        filters: Filters,
        skipped: Vec<Skipped>,
    },
}

fn list(skipped: &[Skipped]) -> String {
    let items: Vec<_> = skipped.iter().map(Skipped::to_string).collect();
    if items.is_empty() {
        "none with an address".into()
    } else {
        items.join(", ")
    }
}

/// Chooses among the interface names and addresses that the provider offers.
pub fn choose(
    offered: &[(String, IpAddr)],
    filters: &Filters,
    settings: &Settings,
) -> Result<Choice, Error> {
    // Sysfs can belong to another network namespace, so the state comes from the kernel's list.
    let host = if_addrs::get_if_addrs()?
        .into_iter()
        .map(|found| HostAddress {
            ip: found.ip(),
            prefix_len: match &found.addr {
                if_addrs::IfAddr::V4(v4) => v4.prefixlen,
                if_addrs::IfAddr::V6(v6) => v6.prefixlen,
            },
            running: found.is_oper_up(),
            name: found.name,
        });
    choose_with(&host.collect::<Vec<_>>(), offered, filters, settings)
}

/// [`choose`], given the kernel's list.
pub fn choose_with(
    host: &[HostAddress],
    offered: &[(String, IpAddr)],
    filters: &Filters,
    settings: &Settings,
) -> Result<Choice, Error> {
    let sysfs_dir = |name: &str| {
        settings
            .sysfs_root
            .join("class/net")
            .join(without_label(name))
    };
    let mut choice = Choice {
        rails: Vec::new(),
        skipped: Vec::new(),
    };
    for address in host {
        let HostAddress {
            name,
            ip,
            prefix_len,
            ..
        } = address.clone();
        let position = offered
            .iter()
            .position(|offer| offer.0 == name && offer.1 == ip);
        match screen(address, filters, settings).and(position.ok_or(Reason::NotOffered)) {
            Ok(offered) => choice.rails.push(Interface {
                speed_mbps: speed(&sysfs_dir(&name)),
                name,
                ip,
                prefix_len,
                offered,
            }),
            Err(reason) => choice.skipped.push(Skipped { name, ip, reason }),
        }
    }
    if choice.rails.is_empty() {
        return Err(Error::NoneUsable {
            filters: filters.clone(),
            skipped: choice.skipped,
        });
    }

    choice.rails.sort_by_cached_key(|rail| {
        let hardware = has_hardware(&sysfs_dir(&rail.name));
        let other_family = rail.ip.is_ipv6() != settings.use_ipv6_tcp;
        let name = without_label(&rail.name).to_owned();
        (
            rail.ip.is_loopback(),
            !hardware,
            Reverse(rail.speed_mbps),
            name,
            other_family,
        )
    });
    choice.narrow(Reason::Loopback, |rail, _| {
        !rail.ip.is_loopback() || filters.names(&rail.name)
    });
    choice.narrow(Reason::Ipv6, |rail, _| {
        rail.ip.is_ipv4() || settings.use_ipv6_tcp
    });
    choice.narrow(Reason::SecondAddress, |rail, before| {
        before
            .iter()
            .all(|other| without_label(&other.name) != without_label(&rail.name))
    });
    choice.narrow(Reason::TooMany, |_, before| before.len() < MAX_RAILS);
    Ok(choice)
}

impl Choice {
    /// Keeps the rails that pass, given those kept before them, unless that would leave none.
    fn narrow(&mut self, reason: Reason, keep: impl Fn(&Interface, &[Interface]) -> bool) {
        if !self.rails.iter().any(|rail| keep(rail, &[])) {
            return;
        }
        for rail in std::mem::take(&mut self.rails) {
            if keep(&rail, &self.rails) {
                self.rails.push(rail);
            } else {
                self.skipped.push(Skipped {
                    name: rail.name,
                    ip: rail.ip,
                    reason,
                });
            }
        }
    }
}

/// The reasons that hold whatever other interfaces there are.
fn screen(address: &HostAddress, filters: &Filters, settings: &Settings) -> Result<(), Reason> {
    let HostAddress {
        name, ip, running, ..
    } = address;
    filters.admit(name)?;
    let named = filters.names(name);
    // The default list yields to a filter, and loopback stays as the last resort.
    let spared = (named || ip.is_loopback())
        && settings.exclude_tcp_if == Settings::default().exclude_tcp_if;
    let link_local = match ip {
        // Hosts that are cabled directly to each other may have nothing else.
        IpAddr::V4(v4) => v4.is_link_local() && !named,
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    if settings.exclude_tcp_if.contains(name) && !spared {
        Err(Reason::Excluded)
    } else if !running {
        Err(Reason::Down)
    } else if link_local {
        Err(Reason::LinkLocal)
    } else {
        Ok(())
    }
}

/// `eth0:1` is a second address of `eth0`.
fn without_label(name: &str) -> &str {
    name.split_once(':')
        .map_or(name, |(interface, _)| interface)
}

fn speed(dir: &Path) -> Option<u32> {
    sysfs::read(dir, "speed")?
        .parse()
        .ok()
        .filter(|&speed| speed > 0)
}

/// A bond, VLAN or bridge counts as hardware if it stands on some. The kernel allows no cycles.
fn has_hardware(dir: &Path) -> bool {
    let on_hardware = |link: &Path| sysfs::name(link).starts_with("lower_") && has_hardware(link);
    dir.join("device").exists() || sysfs::list(dir).iter().any(|link| on_hardware(link))
}

impl Filters {
    pub fn from_env() -> Self {
        let read = |name| Some(env::var_os(name)?.to_string_lossy().into_owned());
        Self {
            nccl_socket_ifname: read("NCCL_SOCKET_IFNAME"),
            fi_tcp_iface: read("FI_TCP_IFACE"),
        }
    }

    fn nccl_list(&self) -> Option<NameList<'_>> {
        NameList::parse(self.nccl_socket_ifname.as_deref()?)
    }

    fn is_tcp_iface(&self, name: &str) -> Option<bool> {
        match clean(self.fi_tcp_iface.as_deref()?) {
            "" => None,
            "loopback" => Some(name == "lo"),
            wanted => Some(name == wanted),
        }
    }

    fn admit(&self, name: &str) -> Result<(), Reason> {
        match (self.nccl_list(), self.is_tcp_iface(name)) {
            (Some(list), _) if !list.admits(name) => Err(Reason::SocketIfname),
            (_, Some(false)) => Err(Reason::TcpIface),
            _ => Ok(()),
        }
    }

    /// Whether the user asked for this interface, and did not merely leave it in.
    fn names(&self, name: &str) -> bool {
        self.nccl_list()
            .is_some_and(|list| !list.excludes && list.admits(name))
            || self.is_tcp_iface(name) == Some(true)
    }
}

/// Nothing, or a clause that starts with " with".
impl fmt::Display for Filters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [
            ("NCCL_SOCKET_IFNAME", &self.nccl_socket_ifname),
            ("FI_TCP_IFACE", &self.fi_tcp_iface),
        ];
        let set = all
            .iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)));
        set.zip(["with", "and"])
            .try_for_each(|((name, value), word)| write!(f, " {word} {name}={value:?}"))
    }
}
