//! `fid_nic`: a NIC's device, PCI and link attributes.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use libfabric_sys::*;

use super::object::{new_fid, operations};
use crate::personality::Personality;
use crate::settings::settings;

#[repr(C)]
struct Nic {
    public: fid_nic,
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
    name: CString,
    personality: &'static Personality,
    index: usize,
}

pub fn describe(personality: &'static Personality, index: usize) -> *mut fid_nic {
    let card = &personality.card;
    let name = CString::new(personality.device_name(index)).expect("names hold no NUL");
    let text = |text: &CStr| text.as_ptr().cast_mut();
    let ops = operations!(fi_ops {
        close: close,
        control: control,
        tostr: tostr
    });
    let nic = Box::leak(Box::new(Nic {
        public: fid_nic {
            fid: new_fid(FI_CLASS_NIC, std::ptr::null_mut(), ops),
            ..Default::default()
        },
        device: fi_device_attr {
            name: text(&name),
            device_id: text(card.device_id),
            device_version: text(c"1"),
            vendor_id: text(card.vendor_id),
            driver: text(card.driver),
            firmware: text(c"0.0.0.0"),
        },
        bus: fi_bus_attr {
            bus_type: FI_BUS_PCI,
            attr: fi_bus_attr__bindgen_ty_1 {
                pci: settings().nics[index],
            },
        },
        link: fi_link_attr {
            address: text(&name),
            mtu: card.mtu,
            speed: settings().gbps.unwrap_or(card.gbps) * 1_000_000_000,
            state: FI_LINK_UP,
            network_type: text(card.network),
        },
        name,
        personality,
        index,
    }));
    nic.public.device_attr = &raw mut nic.device;
    nic.public.bus_attr = &raw mut nic.bus;
    nic.public.link_attr = &raw mut nic.link;
    std::ptr::from_mut(nic).cast()
}

unsafe extern "C" fn close(nic: *mut fid) -> c_int {
    // SAFETY: this is the box that `describe` made.
    drop(unsafe { Box::from_raw(nic.cast::<Nic>()) });
    0
}

unsafe extern "C" fn control(nic: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    if command != FI_DUP {
        return -FI_ENOSYS;
    }
    // SAFETY: the fid is ours, and FI_DUP's argument is a place for the copy.
    unsafe {
        let nic = &*nic.cast::<Nic>();
        argument
            .cast::<*mut fid_nic>()
            .write(describe(nic.personality, nic.index));
    }
    0
}

unsafe extern "C" fn tostr(nic: *const fid, buffer: *mut c_char, len: usize) -> c_int {
    // SAFETY: the fid is ours, and `buffer` holds a C string in `len` bytes, to be appended to.
    unsafe {
        let used = libc::strlen(buffer);
        libc::snprintf(
            buffer.add(used),
            len - used,
            c"    nic: %s\n".as_ptr(),
            (*nic.cast::<Nic>()).name.as_ptr(),
        );
    }
    0
}
