//! The topology file. NCCL completes it from sysfs and keeps the attributes that it finds set, so
//! the file holds only corrections, each under the chain of parents that NCCL would have built.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
};

use quick_xml::Writer;

use crate::{pci::Function, platform::Hidden, sysfs};

/// What NCCL assumes where sysfs does not say.
const DEFAULT_WIDTH: u32 = 16;
const DEFAULT_LANE_MBPS: u32 = 6_000;
/// Transfer rates in GT/s, with what NCCL expects of one lane.
const LANE_MBPS: [(f32, u32); 6] = [
    (2.5, 1_500),
    (5.0, 3_000),
    (8.0, 6_000),
    (16.0, 12_000),
    (32.0, 24_000),
    (64.0, 48_000),
];

const P4D_LINK: [(&str, &str); 2] = [("link_speed", "8 GT/s"), ("link_width", "16")];
/// NCCL cannot look these up for a switch that sysfs does not have.
const HIDDEN_SWITCH: [(&str, &str); 5] = [
    ("class", "0x060400"),
    ("vendor", "0xffff"),
    ("device", "0xffff"),
    ("subsystem_vendor", "0xffff"),
    ("subsystem_device", "0xffff"),
];

/// Corrections by NUMA node.
#[derive(Default)]
pub struct Hints(BTreeMap<i32, Node>);

#[derive(Default)]
struct Node {
    attributes: BTreeMap<&'static str, &'static str>,
    width: Option<u32>,
    children: BTreeMap<String, Node>,
}

impl Hints {
    /// Places a GPU or NIC where the hypervisor does not show it.
    pub fn reveal(&mut self, function: &Function, hidden: Hidden) {
        let cpu = self.0.entry(function.numa).or_default();
        let id = function.id.to_string();
        match hidden {
            Hidden::G5Sockets => _ = cpu.child(&id),
            Hidden::P4dSwitches => {
                let switch = cpu.child(&format!("ffff:{:02x}:00.0", function.id.bus));
                switch
                    .attributes
                    .extend(HIDDEN_SWITCH.into_iter().chain(P4D_LINK));
                switch.child(&id).attributes.extend(P4D_LINK);
            }
        }
    }

    /// NCCL sends all of a device's traffic over the links of its first NIC. Each of those that is
    /// too narrow for that also gets the width of the parallel links of the other NICs.
    pub fn widen(&mut self, nics: &[&Function], speed_mbps: u32) {
        let chains: Vec<_> = nics.iter().map(|nic| chain(nic)).collect();
        for (level, &dir) in chains[0].iter().enumerate() {
            let is_nic = level + 1 == chains[0].len();
            let parallel: BTreeSet<_> = (chains.iter())
                .filter_map(|other| other.get(level).filter(|_| !is_nic).or(other.last()))
                .collect();
            let (width, lane_mbps) = link(dir);
            if parallel.len() > 1 && width * lane_mbps < speed_mbps {
                let cpu = self.0.entry(nics[0].numa).or_default();
                let parents = chains[0][..=level].iter();
                let node = parents.fold(cpu, |node, dir| node.child(sysfs::name(dir)));
                node.width = node.width.max(Some(width * parallel.len() as u32));
            }
        }
    }

    /// NCCL's parser takes no XML declaration and no tabs.
    pub fn into_xml(self) -> Option<String> {
        if self.0.is_empty() {
            return None;
        }
        let mut writer = Writer::new_with_indent(Vec::new(), ' ', 2);
        let system = writer
            .create_element("system")
            .with_attribute(("version", "1"));
        let written = system.write_inner_content(|writer| {
            self.0
                .iter()
                .try_for_each(|(numa, cpu)| cpu.write(writer, "cpu", ("numaid", &numa.to_string())))
        });
        written.expect("a Vec takes every write");
        Some(String::from_utf8_lossy(&writer.into_inner()).into_owned() + "\n")
    }
}

impl Node {
    fn child(&mut self, bus_id: &str) -> &mut Self {
        self.children.entry(bus_id.to_owned()).or_default()
    }

    fn write(&self, writer: &mut Writer<Vec<u8>>, tag: &str, key: (&str, &str)) -> io::Result<()> {
        let width = self.width.map(|width| width.to_string());
        let mut attributes: BTreeMap<&str, &str> = self.attributes.clone();
        attributes.extend(width.as_deref().map(|width| ("link_width", width)));
        let element = writer
            .create_element(tag)
            .with_attribute(key)
            .with_attributes(attributes);
        if self.children.is_empty() {
            element.write_empty()?;
        } else {
            element.write_inner_content(|writer| {
                (self.children.iter())
                    .try_for_each(|(id, child)| child.write(writer, "pci", ("busid", id)))
            })?;
        }
        Ok(())
    }
}

/// The directories that become NCCL's nodes, from the top down to the function. NCCL takes every
/// second one, since a switch shows as an upstream port above a downstream port.
fn chain(function: &Function) -> Vec<&Path> {
    let dirs = function.path.ancestors().take(function.bridges.len());
    let mut chain: Vec<_> = dirs.step_by(2).collect();
    chain.reverse();
    chain
}

/// The width and lane speed of the link above `dir`: the lesser of what its two ends can do.
fn link(dir: &Path) -> (u32, u32) {
    let ends = || dir.ancestors().take(2);
    let width = |end| sysfs::read(end, "max_link_width")?.parse::<u8>().ok();
    let lane_mbps = |end| {
        let rate: f32 = sysfs::read(end, "max_link_speed")?
            .split(' ')
            .next()?
            .parse()
            .ok()?;
        LANE_MBPS.iter().find(|row| row.0 == rate).map(|row| row.1)
    };
    let width = ends().map(width).min().flatten().filter(|&width| width > 0);
    let lane_mbps = ends().filter_map(lane_mbps).min();
    (
        width.map_or(DEFAULT_WIDTH, u32::from),
        lane_mbps.unwrap_or(DEFAULT_LANE_MBPS),
    )
}
