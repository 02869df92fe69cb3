use ofi_settings::{Platform as Family, Protocol::*};
use ofi_topology::Platform;

use crate::machine::*;

#[test]
fn each_instance_type_gets_its_row() {
    for (instance, protocol, latency_us, gdr_required, variables) in [
        ("p3dn.24xlarge", Some(SendRecv), 150.0, false, 0),
        ("p4de.24xlarge", Some(SendRecv), 75.0, true, 2),
        ("p5.4xlarge", Some(SendRecv), 75.0, false, 0),
        ("p5.48xlarge", Some(Rdma), 75.0, true, 5),
        ("p5e.48xlarge", Some(Rdma), 75.0, true, 5),
        ("p5en.48xlarge", Some(Rdma), 35.0, true, 6),
        ("p6-b200.48xlarge", Some(Rdma), 35.0, true, 6),
        ("p6-b300.48xlarge", Some(Rdma), 35.0, true, 5),
        ("g5.48xlarge", Some(SendRecv), 75.0, false, 0),
        ("g7e.8xlarge", Some(SendRecv), 35.0, false, 2),
        ("g7e.24xlarge", Some(Rdma), 35.0, true, 2),
        ("trn1.32xlarge", Some(Rdma), 75.0, true, 0),
        ("inf2.48xlarge", Some(SendRecv), 75.0, true, 0),
        ("z99.metal", None, 75.0, false, 0),
    ] {
        let row = Platform::detect(&Machine::ec2(instance).settings).with_provider("efa");
        assert_eq!(
            (
                row.protocol,
                row.latency_us,
                row.gdr_required,
                row.nccl_env().count()
            ),
            (protocol, latency_us, gdr_required, variables),
            "{instance}"
        );
        assert_eq!(row.writes_keep_128_bytes, instance == "p5en.48xlarge");
        assert_eq!(row.libfabric_env, [("FI_EFA_FORK_SAFE", "1")]);
    }
}

#[test]
fn slingshots_variables_are_split_by_who_reads_them() {
    let platform = Platform::detect(&slingshot().settings).with_provider("cxi");
    assert!(
        platform
            .libfabric_env
            .contains(&("FI_CXI_DISABLE_HOST_REGISTER", "1"))
    );
    assert!(
        platform
            .libfabric_env
            .iter()
            .all(|(name, _)| name.starts_with("FI_") || name.starts_with("CXI_"))
    );
    let nccl = Vec::from_iter(platform.nccl_env());
    assert_eq!(
        nccl,
        [("NCCL_CROSS_NIC", "1"), ("NCCL_NET_GDR_LEVEL", "PHB")]
    );
}

#[test]
fn settings_and_the_provider_override_detection() {
    let mut machine = Machine::new();
    let generic = Platform::detect(&machine.settings);
    assert_eq!((generic.name, generic.libfabric_env), ("generic", &[][..]));
    machine.nic(&port(0, 0), efa("0xefa1"), 100);
    assert_eq!(Platform::detect(&machine.settings).name, "AWS");
    machine.settings.force_product_name = Some("P5EN.48xlarge".into());
    assert_eq!(Platform::detect(&machine.settings).name, "AWS p5en");
    assert_eq!(
        Platform::detect(&machine.settings).with_provider("tcp"),
        generic
    );
    machine.settings.platform = Some(Family::Default);
    assert_eq!(Platform::detect(&machine.settings), generic);
}

#[test]
fn g5_gets_its_sockets_back() {
    let mut machine = Machine::ec2("g5.48xlarge");
    machine.numa = -1;
    machine.nic("pci0000:00/0000:00:15.0", efa("0xefa1"), 100);
    (0x16..=0x1d).for_each(|slot| machine.gpu(&format!("pci0000:00/0000:00:{slot:x}.0")));
    let border = r#"<pci busid="0000:00:19.0"/></cpu><cpu numaid="1"><pci busid="0000:00:15.0"/><pci busid="0000:00:1a.0"/>"#;
    assert!(crate::xml(&machine.topology()).contains(border));
}
