//! The devices that NCCL sees: those of the topology, then the virtual ones that it asks for.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::provider::Provider;
use crate::{Error, Result};

/// The members of each virtual device, in order. NCCL asks for them once for each time that it
/// loads the library, which may be once for several runtimes.
static VIRTUAL: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());

pub struct Properties {
    pub name: &'static CStr,
    pub pci_path: Option<&'static CStr>,
    pub guid: u64,
    pub speed_mbps: u32,
    pub latency_us: f32,
    pub rail_id: Option<i16>,
    /// The physical devices that make it up.
    pub members: Vec<usize>,
    pub gpudirect: bool,
    pub dmabuf: bool,
    pub max_message: usize,
}

pub(crate) struct Device {
    pub layout: ofi_topology::Device,
    pub members: Vec<usize>,
    /// Unique in the runtime, and the device's number in traces and messages.
    pub number: usize,
}

pub(crate) struct Devices {
    physical: Vec<ofi_topology::Device>,
    built: HashMap<Vec<usize>, Arc<Device>>,
    /// How many of `VIRTUAL` to count. After a reload NCCL would take the others for physical.
    announced: usize,
}

impl Devices {
    pub fn new(physical: Vec<ofi_topology::Device>) -> Self {
        let device = |(number, layout): (usize, &ofi_topology::Device)| {
            (
                vec![number],
                Arc::new(Device {
                    layout: layout.clone(),
                    members: vec![number],
                    number,
                }),
            )
        };
        Self {
            built: physical.iter().enumerate().map(device).collect(),
            physical,
            announced: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.physical.len() + self.announced
    }

    pub fn forget_virtual(&mut self) {
        self.announced = 0;
    }

    /// `on_new` hears of a device that this runtime has not had before.
    pub fn get(&mut self, index: usize, on_new: impl FnOnce(&Device)) -> Result<Arc<Device>> {
        let members = match index.checked_sub(self.physical.len()) {
            None => Some(vec![index]),
            Some(index) => VIRTUAL.lock().get(index).cloned(),
        };
        let members = members.ok_or_else(|| {
            Error::argument(format_args!(
                "there is no device {}, only {}",
                index as isize,
                self.count()
            ))
        })?;
        if !self.built.contains_key(&members) {
            let layout = ofi_topology::merge(&self.physical, &members).map_err(Error::usage)?;
            let device = Device {
                layout,
                members: members.clone(),
                number: self.built.len(),
            };
            on_new(&device);
            self.built.insert(members.clone(), Arc::new(device));
        }
        Ok(self.built[&members].clone())
    }

    /// Returns the new device's index.
    pub fn add_virtual(&mut self, members: &[usize]) -> Result<usize> {
        ofi_topology::merge(&self.physical, members).map_err(Error::usage)?;
        let mut all = VIRTUAL.lock();
        all.truncate(self.announced);
        all.push(members.to_vec());
        self.announced = all.len();
        Ok(self.count() - 1)
    }
}

impl Device {
    pub fn properties(&self, provider: &Provider, dmabuf: bool) -> Properties {
        let layout = &self.layout;
        Properties {
            name: intern(layout.name.as_bytes()),
            pci_path: layout
                .pci_path
                .as_ref()
                .map(|path| intern(path.as_os_str().as_bytes())),
            guid: layout.guid,
            speed_mbps: layout.speed_mbps,
            latency_us: layout.latency_us,
            rail_id: layout.rail_id,
            members: self.members.clone(),
            gpudirect: provider.gpudirect,
            dmabuf,
            max_message: provider.limits.message,
        }
    }
}

/// NCCL keeps these strings for as long as it likes, so each distinct one lives for ever.
fn intern(text: &[u8]) -> &'static CStr {
    static INTERNED: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).unwrap_or_default();
    let mut interned = INTERNED.lock();
    if let Some(known) = interned.get(text.as_c_str()) {
        return known;
    }
    let leaked = &*Box::leak(text.into_boxed_c_str());
    interned.insert(leaked);
    leaked
}
