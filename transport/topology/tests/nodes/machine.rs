//! Generated sysfs trees.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use ofi_settings::Settings;
use ofi_topology::{BusId, Nic, Platform, Topology};
use tempfile::TempDir;

/// Vendor, device and class.
pub type Model = [&'static str; 3];
pub const GPU: Model = ["0x10de", "0x2330", "0x030200"];
pub const CASSINI: Model = ["0x17db", "0x0501", "0x020000"];
pub const CONNECTX: Model = ["0x15b3", "0x1021", "0x020700"];
const BRIDGE: Model = ["0x1d0f", "0x0200", "0x060400"];

pub fn efa(device: &'static str) -> Model {
    ["0x1d0f", device, "0x020000"]
}

pub struct Machine {
    pub nics: Vec<Nic>,
    pub gpus: Vec<BusId>,
    pub settings: Settings,
    /// The NUMA node and link of the functions that are added next.
    pub numa: i32,
    pub link: (&'static str, &'static str),
    root: TempDir,
}

impl Machine {
    pub fn new() -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir_all(root.path().join("bus/pci/devices")).unwrap();
        let settings = Settings {
            sysfs_root: root.path().into(),
            ..Settings::default()
        };
        let link = ("32.0 GT/s PCIe", "16");
        Self {
            nics: vec![],
            gpus: vec![],
            settings,
            numa: 0,
            link,
            root,
        }
    }

    pub fn ec2(instance: &str) -> Self {
        let machine = Self::new();
        machine.write("devices/virtual/dmi/id/sys_vendor", "Amazon EC2");
        machine.write("devices/virtual/dmi/id/product_name", instance);
        machine
    }

    pub fn write(&self, file: &str, text: &str) {
        let path = self.root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    pub fn path(&self, dir: &str) -> PathBuf {
        self.root
            .path()
            .join("devices")
            .join(dir)
            .canonicalize()
            .unwrap()
    }

    /// Adds the function at `devices/DIR`, and the bridges above it.
    fn add(&self, dir: &str, [vendor, device, class]: Model) -> BusId {
        let (parent, id) = dir.rsplit_once('/').unwrap();
        if parent.contains('/') && !self.root.path().join("devices").join(parent).exists() {
            self.add(parent, BRIDGE);
        }
        for (file, text) in [
            ("vendor", vendor),
            ("device", device),
            ("class", class),
            ("numa_node", &self.numa.to_string()),
            ("max_link_speed", self.link.0),
            ("max_link_width", self.link.1),
        ] {
            self.write(&format!("devices/{dir}/{file}"), text);
        }
        let link = self.root.path().join("bus/pci/devices").join(id);
        symlink(format!("../../../devices/{dir}"), link).unwrap();
        id.parse().unwrap()
    }

    pub fn gpu(&mut self, dir: &str) {
        self.gpus.push(self.add(dir, GPU));
    }

    pub fn nic(&mut self, dir: &str, model: Model, gbps: u32) {
        let (name, bus_id) = (
            format!("nic{}", self.nics.len()),
            Some(self.add(dir, model)),
        );
        self.nics.push(Nic {
            name,
            bus_id,
            speed_mbps: Some(gbps * 1000),
        });
    }

    pub fn efa_guid(&self, dir: &str, card: u8, index: u8) {
        let guid = format!("1234:5678:0001:{card:02x}{index:02x}");
        self.write(&format!("devices/{dir}/infiniband/rdmap/node_guid"), &guid);
    }

    pub fn topology(&self) -> Topology {
        let platform = Platform::detect(&self.settings);
        Topology::of_nics(&self.nics, Some(&self.gpus), &platform, &self.settings).unwrap()
    }

    /// Each device's rails, as the numbers in the NICs' names.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let number = |&rail: &usize| self.nics[rail].name[3..].parse().unwrap();
        self.topology()
            .devices
            .iter()
            .map(|d| d.rails.iter().map(number).collect())
            .collect()
    }

    /// Leaves these GPUs and NICs usable, and all of them in sysfs.
    pub fn container(mut self, gpus: &[usize], nics: &[usize]) -> Self {
        self.gpus = gpus.iter().map(|&gpu| self.gpus[gpu]).collect();
        self.nics = nics.iter().map(|&nic| self.nics[nic].clone()).collect();
        self
    }
}

/// The directory of the function on a port of a switch.
pub fn port(switch: u8, port: u8) -> String {
    let [root, up, down, own] = [0, 1, 2, 3 + port].map(|bus| 0x40 + switch * 0x10 + bus);
    format!(
        "pci0000:{root:02x}/0000:{root:02x}:00.0/0000:{up:02x}:00.0/0000:{down:02x}:{port:02x}.0/0000:{own:02x}:00.0"
    )
}

/// Four flat buses with a NIC and two GPUs each; no switch, NUMA node or link shows.
pub fn p4d() -> Machine {
    let mut machine = Machine::ec2("p4d.24xlarge");
    (machine.numa, machine.link) = (-1, ("Unknown", "0"));
    for bus in ["10", "20", "90", "a0"] {
        machine.nic(
            &format!("pci0000:{bus}/0000:{bus}:1b.0"),
            efa("0xefa0"),
            100,
        );
        machine.gpu(&format!("pci0000:{bus}/0000:{bus}:1c.0"));
        machine.gpu(&format!("pci0000:{bus}/0000:{bus}:1d.0"));
    }
    machine
}

/// Switches on two sockets, each with GPUs and four EFAs whose indices on their cards are given.
fn switched(instance: &str, model: Model, switches: u8, indices: [u8; 4]) -> Machine {
    let mut machine = Machine::ec2(instance);
    for switch in 0..switches {
        machine.numa = (switch * 2 / switches).into();
        machine.link = ("32.0 GT/s PCIe", "16");
        (0..8 / switches).for_each(|gpu| machine.gpu(&port(switch, 4 + gpu)));
        machine.link = ("16.0 GT/s PCIe", "8");
        for (nic, index) in (0..).zip(indices) {
            machine.nic(&port(switch, nic), model, 100);
            machine.efa_guid(&port(switch, nic), switch * 2 + nic / 2, index);
        }
    }
    machine
}

pub fn p5() -> Machine {
    switched("p5.48xlarge", efa("0xefa1"), 8, [1, 0, 0, 1])
}

pub fn p5en() -> Machine {
    switched("p5en.48xlarge", efa("0xefa2"), 4, [0, 1, 0, 1])
}

/// Four NUMA nodes, each with a GPU and a NIC under host bridges of their own.
pub fn slingshot() -> Machine {
    let mut machine = Machine::new();
    for node in 0..4 {
        machine.numa = node;
        machine.write(&format!("class/cxi/cxi{node}/uevent"), "");
        machine.gpu(&format!(
            "pci000{node}:00/000{node}:00:01.1/000{node}:01:00.0"
        ));
        machine.nic(
            &format!("pci000{node}:40/000{node}:40:01.1/000{node}:41:00.0"),
            CASSINI,
            200,
        );
    }
    machine
}
