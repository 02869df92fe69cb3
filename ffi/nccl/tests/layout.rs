//! Sizes and offsets as gcc computes them from the headers of NCCL 2.30.7, on 64-bit Linux.

use std::mem::offset_of;

use nccl_net_sys::*;

macro_rules! layout {
    ($type:ty, $size:literal bytes: $($field:ident $offset:literal)*) => {
        assert_eq!(size_of::<$type>(), $size, stringify!($type));
        $(assert_eq!(offset_of!($type, $field), $offset, stringify!($type.$field));)*
    };
}

#[test]
fn tables() {
    layout! {
        NetV6, 136 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128
    }
    layout! {
        NetV7, 152 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144
    }
    layout! {
        NetV8, 152 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144
    }
    layout! {
        NetV9, 160 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144 make_vdevice 152
    }
    layout! {
        NetV10, 160 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144 make_vdevice 152
    }
    layout! {
        NetV11, 176 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144 make_vdevice 152
        finalize 160 set_net_attr 168
    }
    layout! {
        NetV12, 176 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40 accept 48
        reg_mr 56 reg_mr_dma_buf 64 dereg_mr 72 isend 80 irecv 88 iflush 96 test 104 close_send 112
        close_recv 120 close_listen 128 get_device_mr 136 irecv_consumed 144 make_vdevice 152
        finalize 160 set_net_attr 168
    }
}

#[test]
fn properties() {
    layout! {
        PropertiesV6, 48 bytes: name 0 pci_path 8 guid 16 ptr_support 24 speed 28 port 32 latency 36
        max_comms 40 max_recvs 44
    }
    layout! {
        PropertiesV7, 56 bytes: name 0 pci_path 8 guid 16 ptr_support 24 speed 28 port 32 latency 36
        max_comms 40 max_recvs 44 net_device_type 48 net_device_version 52
    }
    layout! {
        PropertiesV8, 64 bytes: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28 speed 32
        port 36 latency 40 max_comms 44 max_recvs 48 net_device_type 52 net_device_version 56
    }
    layout! {
        PropertiesV9, 104 bytes: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
        force_flush 32 speed 36 port 40 latency 44 max_comms 48 max_recvs 52 net_device_type 56
        net_device_version 60 v_props 64 max_p2p_bytes 88 max_coll_bytes 96
    }
    layout! {
        PropertiesV10, 104 bytes: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
        force_flush 32 speed 36 port 40 latency 44 max_comms 48 max_recvs 52 net_device_type 56
        net_device_version 60 v_props 64 max_p2p_bytes 88 max_coll_bytes 96
    }
    layout! {
        PropertiesV11, 112 bytes: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
        force_flush 32 speed 36 port 40 latency 44 max_comms 48 max_recvs 52 net_device_type 56
        net_device_version 60 v_props 64 max_p2p_bytes 88 max_coll_bytes 96
        max_multi_request_size 104
    }
    layout! {
        PropertiesV12, 128 bytes: name 0 pci_path 8 guid 16 ptr_support 24 reg_is_global 28
        force_flush 32 speed 36 port 40 latency 44 max_comms 48 max_recvs 52 net_device_type 56
        net_device_version 60 v_props 64 max_p2p_bytes 104 max_coll_bytes 112
        max_multi_request_size 120 rail_id 124 plane_id 126
    }
}

#[test]
fn arguments() {
    layout! {
        VDevicePropsV9, 20 bytes: ndevs 0 devs 4
    }
    layout! {
        VDevicePropsV12, 36 bytes: ndevs 0 devs 4
    }
    layout! {
        DeviceHandle, 32 bytes: net_device_type 0 net_device_version 4 handle 8 size 16
        needs_proxy_progress 24
    }
    layout! {
        CommConfig, 4 bytes: traffic_class 0
    }
    layout! {
        CommAttr, 16 bytes: max_concurrent_peers 0 min_concurrent_peers 4 max_flows_per_peer 8
        min_flows_per_peer 12
    }
    layout! {
        NetAttr, 44 bytes: send_comm_attr 0 recv_comm_attr 16 op 32 algo 36 proto 40
    }
}

#[test]
fn properties_convert_between_versions() {
    let newest = PropertiesV12 {
        speed: 400_000,
        force_flush: 1,
        rail_id: 3,
        v_props: VDeviceProps::new(&[1, 2, 3, 4, 5]),
        ..Default::default()
    };
    let via_v9 = PropertiesV12::from(PropertiesV9::from(newest));
    assert_eq!(via_v9.v_props.members(), [1, 2, 3, 4]);
    assert_eq!((via_v9.force_flush, via_v9.rail_id), (1, ID_UNDEF));
    let via_v6 = PropertiesV12::from(PropertiesV6::from(newest));
    assert_eq!((via_v6.speed, via_v6.force_flush), (400_000, 0));
}

/// From the debug types of NCCL 2.28.9 (v11) and 2.32.3 (the rest).
#[test]
fn one_sided_tables() {
    use rma::*;
    layout! {
        GinV11, 152 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40
        create_context 48 reg_mr_sym 56 reg_mr_sym_dma_buf 64 dereg_mr_sym 72 destroy_context 80
        close_coll 88 close_listen 96 iput 104 iput_signal 112 test 120 progress 128
        query_last_error 136 finalize 144
    }
    macro_rules! with_gets {
        ($($table:ty),*) => {$(layout! {
            $table, 168 bytes: name 0 init 8 devices 16 get_properties 24 listen 32 connect 40
            create_context 48 reg_mr_sym 56 reg_mr_sym_dma_buf 64 dereg_mr_sym 72 destroy_context 80
            close_coll 88 close_listen 96 iput 104 iput_signal 112 iget 120 iflush 128 test 136
            progress 144 query_last_error 152 finalize 160
        })*};
    }
    with_gets!(GinV13, RmaV14, RmaV15);
    layout! {
        RmaV16, 176 bytes: name 0 init 8 devices 16 get_rma_properties 24 get_properties 32 listen 40
        connect 48 create_context 56 reg_mr_sym 64 reg_mr_sym_dma_buf 72 dereg_mr_sym 80
        destroy_context 88 close_coll 96 close_listen 104 iput 112 iput_signal 120 iget 128
        iflush 136 test 144 progress 152 query_last_error 160 finalize 168
    }
    layout! { GinConfig, 20 bytes: n_signals 0 n_counters 4 n_contexts 8 queue_depth 12 traffic_class 16 }
    layout! { RmaConfig, 12 bytes: n_contexts 0 traffic_class 4 rank_stride 8 }
    layout! { RmaProperties, 1 bytes: flushes_all_puts_on_any_signal 0 }
}

#[test]
fn tuner_table() {
    layout! { tuner::TunerV5, 32 bytes: name 0 init 8 get_coll_info 16 finalize 24 }
}
