//! Every event that the plugin traces, declared once. The back ends, the LTTng provider's build
//! and `ofi-nccl report` all read this table.
#![forbid(unsafe_code)]

pub mod nvtx;

/// What the back ends know about one kind of event.
#[derive(Debug, PartialEq, Eq)]
pub struct Event {
    /// Its place in [`EVENTS`].
    pub index: usize,
    /// The NVTX title.
    pub title: &'static str,
    /// The NVTX colour, as RGB.
    pub color: u32,
    /// The LTTng tracepoint of a mark, or those that start and end a range.
    pub tracepoints: &'static [&'static str],
    pub role: Role,
}

/// What an event stands for, which decides how it is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// One of NCCL's requests. It belongs to no rail.
    Message,
    /// Bytes on their way out over one rail.
    Transfer,
    /// Bytes that came in over one rail.
    Arrival,
    Retry,
    Stall,
    Failover,
    /// Shown, but not counted.
    Detail,
}

macro_rules! events {
    ($($(#[$kind_doc:meta])* $kind:ident {$(
        $(#[$doc:meta])* $name:ident($title:literal, $color:literal, $tracepoints:expr, $role:ident),
    )*})*) => {
        enum Index { $($($name,)*)* }

        /// The ranges, then the marks.
        pub static EVENTS: &[Event] = &[$($(Event {
            index: Index::$name as usize,
            title: $title,
            color: $color,
            tracepoints: &$tracepoints,
            role: Role::$role,
        },)*)*];

        $(
            $(#[$kind_doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            pub enum $kind { $($(#[$doc])* $name = Index::$name as isize,)* }

            impl $kind {
                pub const ALL: &[Self] = &[$(Self::$name),*];

                pub fn event(self) -> &'static Event {
                    &EVENTS[self as usize]
                }
            }
        )*
    };
}

// Names and colours are aws-ofi-nccl's wherever it has the event.
events! {
    /// An event with a start and an end, which may be on different threads.
    Range {
        /// From `isend` until the request is done.
        Send("Send", 0xeb9234, ["Send", "SendEnd"], Message),
        /// From `irecv` until the request is done.
        Recv("Recv", 0x34eb37, ["Recv", "RecvEnd"], Message),
        /// A copied message, until its frame has left.
        SendEager("Send_eager", 0x0000ff, ["Send_eager_start", "Send_eager_complete"], Transfer),
        /// One stripe, from its posting until the receiver acknowledges it.
        SendWriteSeg("Send_write_seg", 0xff0000,
            ["Send_write_segment_start", "Send_write_segment_complete"], Transfer),
        /// A grant, until its first stripe lands or its receive finishes.
        WriteCtrlStart("Write_ctrl_start", 0x00ffff,
            ["Write_ctrl_start", "Write_ctrl_end"], Detail),
        /// From `iflush` until the request is done.
        Flush("Flush", 0xa52a2a, ["Flush", "FlushEnd"], Detail),
    }
    /// An event at one instant.
    Mark {
        /// A grant reached the sender.
        SendCtrlRecv("Send_ctrl_recv", 0x00ffff, ["Send_ctrl_recv"], Detail),
        /// A stripe reached the receiver.
        RecvSegmentComplete("Recv_segment_complete", 0xff0000, ["Recv_segment_complete"], Arrival),
        /// A copied message reached the receiver.
        EagerRecv("Eager_recv", 0x0000ff, ["Eager_recv"], Arrival),
        /// An RDMA read was posted.
        Read("Read", 0xff00ff, ["Read"], Detail),
        /// The provider had no room, so an operation was queued.
        PendingInsert("Pending_insert", 0xff8c00, ["Pending_queue_insert"], Detail),
        /// A queued operation was posted.
        PendingRemove("Pending_remove", 0xff8c00, ["Pending_queue_remove"], Detail),
        /// A stripe was sent again.
        Retry("Retry", 0xffd700, ["Retry"], Retry),
        /// Work is waiting and nothing has moved for too long.
        Stall("Stall", 0x8b0000, ["Stall"], Stall),
        /// A rail was given up, and its work moved to the others.
        Failover("Failover", 0x9400d3, ["Failover"], Failover),
        /// Comes just before the end of a range that moved nothing, and repeats its fields.
        Abandon("Abandon", 0x808080, ["Abandon"], Detail),
    }
}

impl Event {
    pub fn is_range(&self) -> bool {
        self.index < Range::ALL.len()
    }
}

/// The numbers that come with an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    /// The rail within the comm's device. `Send` and `Recv` ignore it.
    pub rail: u8,
    pub bytes: u32,
    /// The message's sequence number within its comm.
    pub seq: u32,
}
