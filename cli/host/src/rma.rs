//! Drives a library's GIN or RMA table, of any version, as NCCL's proxy does.
//!
//! Nothing here releases itself, so that a caller can also make the calls in a wrong order.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nccl_net_sys::rma::{self, GinConfig, RmaConfig, SIGNAL_OP_ADD, SIGNAL_OP_INC};
use nccl_net_sys::slot::Ptr;
use nccl_net_sys::{PropertiesV12, TRAFFIC_CLASS_UNDEF};

use crate::table::{POISON, POISON_PTR, call};
use crate::{Buffer, Error, Handle, Result, log};

/// Below 14 a version is of the GIN table, and from there of the RMA table.
pub const VERSIONS: [u32; 5] = [11, 13, 14, 15, 16];

/// A copy of a table whose library stays loaded.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    GinV11(rma::GinV11),
    GinV13(rma::GinV13),
    RmaV14(rma::RmaV14),
    RmaV15(rma::RmaV15),
    RmaV16(rma::RmaV16),
}

/// A pattern that binds `$slot` in versions where it has the same type, by default all.
macro_rules! slot {
    ($slot:ident) => { slot!($slot in GinV11 GinV13 RmaV14 RmaV15 RmaV16) };
    ($slot:ident in $($version:ident)+) => { $(Table::$version(rma::$version { $slot, .. }))|+ };
}

/// A listener, group, memory handle or request.
#[derive(Clone, Copy, Debug)]
pub struct Object(Ptr);

/// An offset in a window.
pub type Place = (Object, usize);
/// What NCCL passes for the ends of an empty put.
pub const NOWHERE: Place = (Object(null_mut()), 0);

/// Runs a call that makes an object, which must not be null.
fn make(what: &'static str, call: impl FnOnce(*mut Ptr) -> Result<()>) -> Result<Object> {
    let mut made = POISON_PTR;
    call(&mut made)?;
    let written = !made.is_null() && made != POISON_PTR;
    written
        .then_some(Object(made))
        .ok_or(Error::Unwritten(what))
}

impl Table {
    /// # Safety
    /// The library keeps NCCL's contract. Only its own live objects are passed to the table, and
    /// a window's buffer outlives its registration.
    pub unsafe fn load(path: impl AsRef<Path>, version: u32) -> Result<Self> {
        let failure = |error: libloading::Error| Error::Load(error.to_string());
        let symbol = format!(
            "nccl{}Plugin_v{version}",
            if version < 14 { "Gin" } else { "Rma" }
        );
        // SAFETY: the caller's promise; a symbol of this name is a table of this version.
        unsafe {
            let library =
                Library::open(Some(path.as_ref()), RTLD_NOW | RTLD_LOCAL).map_err(failure)?;
            let address: Ptr = *library.get(symbol.as_bytes()).map_err(failure)?;
            library.into_raw();
            match version {
                11 => Ok(Self::GinV11(*address.cast())),
                13 => Ok(Self::GinV13(*address.cast())),
                14 => Ok(Self::RmaV14(*address.cast())),
                15 => Ok(Self::RmaV15(*address.cast())),
                16 => Ok(Self::RmaV16(*address.cast())),
                _ => Err(Error::Load(format!("the layout of {symbol} is unknown"))),
            }
        }
    }

    pub fn init(&self) -> Result<Object> {
        let (slot!(init)) = self;
        make("the instance", |out| {
            call!("init", init(out, 0, Some(log::LOGGER)))
        })
    }

    pub fn finalize(&self, instance: Object) -> Result<()> {
        let (slot!(finalize)) = self;
        call!("finalize", finalize(instance.0))
    }

    pub fn devices(&self) -> Result<c_int> {
        let (slot!(devices), mut count) = (self, -1);
        call!("devices", devices(&mut count)).map(|()| count)
    }

    pub fn properties(&self, device: c_int) -> Result<PropertiesV12> {
        fn read<P: Into<PropertiesV12>>(
            slot: &Option<nccl_net_sys::slot::GetProperties<P>>,
            device: c_int,
        ) -> Result<PropertiesV12> {
            let mut properties = MaybeUninit::<P>::zeroed();
            call!("getProperties", slot(device, properties.as_mut_ptr()))?;
            // SAFETY: any bytes are valid properties.
            Ok(unsafe { properties.assume_init() }.into())
        }
        match self {
            slot!(get_properties in GinV11) => read(get_properties, device),
            slot!(get_properties in GinV13 RmaV14 RmaV15 RmaV16) => read(get_properties, device),
        }
    }

    pub fn listen(&self, instance: Object, device: c_int) -> Result<(Object, Handle)> {
        let (slot!(listen), mut handle) = (self, [POISON; _]);
        let bytes = std::ptr::from_mut::<Handle>(&mut handle).cast();
        let listener = make("the listener", |out| {
            call!("listen", listen(instance.0, device, bytes, out))
        })?;
        Ok((listener, handle))
    }

    /// Connects, creates a context and closes the listener. As NCCL does, it passes an instance
    /// that `init` did not make.
    pub fn connect(&self, listener: Object, handles: &mut [Handle], rank: usize) -> Result<Group> {
        let (slot!(connect), slot!(close_listen)) = (self, self);
        let mut handles: Vec<Ptr> = handles
            .iter_mut()
            .map(|it| it.as_mut_ptr().cast())
            .collect();
        let (all, ranks) = (handles.as_mut_ptr(), handles.len() as c_int);
        let group = make("the group", |out| {
            call!(
                "connect",
                connect(POISON_PTR, all, ranks, rank as c_int, listener.0, out)
            )
        });
        call!("closeListen", close_listen(listener.0))?;
        let Object(group) = group?;
        let (n_contexts, traffic_class) = (1, TRAFFIC_CLASS_UNDEF);
        let mut gin = GinConfig {
            n_contexts,
            traffic_class,
            ..GinConfig::default()
        };
        let mut rma = RmaConfig {
            n_contexts,
            traffic_class,
            rank_stride: 1,
        };
        let Object(context) = make("the context", |out| match self {
            Self::GinV11(_) => {
                // SAFETY: `make` passes its own variable.
                unsafe { out.write(group) };
                Ok(())
            }
            slot!(create_context in GinV13) => call!(
                "createContext",
                create_context(group, &mut gin, out, null_mut())
            ),
            slot!(create_context in RmaV14 RmaV15 RmaV16) => {
                call!("createContext", create_context(group, &mut rma, out))
            }
        })?;
        Ok(Group {
            table: *self,
            group,
            context,
        })
    }
}

/// A group and its one context.
#[derive(Debug)]
pub struct Group {
    table: Table,
    group: Ptr,
    context: Ptr,
}

impl Group {
    pub fn register(&self, buffer: &Buffer, kind: c_int) -> Result<Object> {
        let (group, data, len) = (self.group, buffer.as_ptr().cast(), buffer.len());
        make("the memory handle", |out| match &self.table {
            // Operations get the second handle.
            slot!(reg_mr_sym in GinV11 GinV13) => call!(
                "regMrSym",
                reg_mr_sym(group, data, len, kind, 0, &mut null_mut(), out)
            ),
            slot!(reg_mr_sym in RmaV14 RmaV15 RmaV16) => {
                call!("regMrSym", reg_mr_sym(group, data, len, kind, 0, out))
            }
        })
    }

    pub fn deregister(&self, window: Object) -> Result<()> {
        let (slot!(dereg_mr_sym)) = &self.table;
        call!("deregMrSym", dereg_mr_sym(self.group, window.0))
    }

    pub fn put(&self, rank: usize, from: Place, to: Place, len: usize) -> Result<Object> {
        let (it, rank, [(src, from), (dst, to)]) = (self.context, rank as u32, [from, to].map(raw));
        make("the request", |out| match &self.table {
            slot!(iput in GinV11) => call!("iput", iput(it, from, src, len, to, dst, rank, out)),
            slot!(iput in GinV13 RmaV14) => {
                call!("iput", iput(it, 0, from, src, len, to, dst, rank, out))
            }
            slot!(iput in RmaV15 RmaV16) => {
                call!("iput", iput(it, 0, from, src, len, to, dst, rank, 0, out))
            }
        })
    }

    /// With no value to add, the signal is incremented.
    pub fn put_signal(
        &self,
        rank: usize,
        from: Place,
        to: Place,
        len: usize,
        signal: Place,
        add: Option<u64>,
    ) -> Result<Object> {
        let (it, rank) = (self.context, rank as u32);
        let [(src, from), (dst, to), (word, at)] = [from, to, signal].map(raw);
        let (value, op) = add.map_or((POISON.into(), SIGNAL_OP_INC), |value| {
            (value, SIGNAL_OP_ADD)
        });
        make("the request", |out| match &self.table {
            slot!(iput_signal in GinV11) => call!(
                "iputSignal",
                iput_signal(it, from, src, len, to, dst, rank, at, word, value, op, out)
            ),
            slot!(iput_signal in GinV13) => call!(
                "iputSignal",
                iput_signal(
                    it, 0, from, src, len, to, dst, rank, at, word, value, op, out
                )
            ),
            slot!(iput_signal in RmaV14) => call!(
                "iputSignal",
                iput_signal(
                    it, 0, from, src, len, to, dst, rank, at, word, value, op, true, out
                )
            ),
            slot!(iput_signal in RmaV15 RmaV16) => call!(
                "iputSignal",
                iput_signal(
                    it, 0, from, src, len, to, dst, rank, at, word, value, op, true, 0, out
                )
            ),
        })
    }

    pub fn get(&self, rank: usize, from: Place, to: Place, len: usize) -> Result<Object> {
        let (it, rank, [(src, from), (dst, to)]) = (self.context, rank as u32, [from, to].map(raw));
        make("the request", |out| match &self.table {
            Table::GinV11(_) => Err(Error::Missing("iget")),
            slot!(iget in GinV13 RmaV14) => {
                call!("iget", iget(it, 0, from, src, len, to, dst, rank, out))
            }
            slot!(iget in RmaV15 RmaV16) => {
                call!("iget", iget(it, 0, from, src, len, to, dst, rank, 0, out))
            }
        })
    }

    pub fn flush(&self, rank: usize) -> Result<Object> {
        let (slot!(iflush in GinV13 RmaV14 RmaV15 RmaV16)) = &self.table else {
            return Err(Error::Missing("iflush"));
        };
        make("the request", |out| {
            call!(
                "iflush",
                iflush(self.context, 0, null_mut(), rank as u32, out)
            )
        })
    }

    pub fn test(&self, request: Object) -> Result<bool> {
        let (slot!(test), mut done) = (&self.table, -1);
        call!("test", test(self.group, request.0, &mut done)).map(|()| done == 1)
    }

    pub fn progress(&self) -> Result<()> {
        let (slot!(progress)) = &self.table;
        call!("progress", progress(self.context))
    }

    pub fn has_error(&self) -> Result<bool> {
        let (slot!(query_last_error), mut has_error) = (&self.table, false);
        call!(
            "queryLastError",
            query_last_error(self.context, &mut has_error)
        )
        .map(|()| has_error)
    }

    pub fn close(self) -> Result<()> {
        let (slot!(destroy_context), slot!(close_coll)) = (&self.table, &self.table);
        if !matches!(self.table, Table::GinV11(_)) {
            call!("destroyContext", destroy_context(self.context))?;
        }
        call!("closeColl", close_coll(self.group))
    }
}

fn raw((window, offset): Place) -> (Ptr, u64) {
    (window.0, offset as u64)
}
