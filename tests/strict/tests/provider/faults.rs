//! Injected faults.

use libfabric_sys::*;

use crate::client::*;
use crate::sandbox::*;

const TWO_NICS: (&str, &str) = ("STRICT_NICS", "2");

fn across_nics() -> (Node, Node) {
    pair_of(
        Hints::default(),
        Hints {
            nic: 1,
            ..Hints::default()
        },
    )
}

#[test]
fn a_silent_nic_at_either_end_delays_until_it_recovers() {
    on(&["efa-direct", "cxi"], &[TWO_NICS], || {
        let (a, b) = across_nics();
        for fault in ["0:silent", "1:silent"] {
            let (source, target) = (a.memory(&[1; 8]), b.zeros(8));
            harness().set_nic_faults(fault).unwrap();
            a.write(source, target, FI_DELIVERY_COMPLETE).unwrap();
            assert_quiet(&[&a, &b]);
            assert_eq!(target.bytes(), [0; 8]);
            harness().set_nic_faults("").unwrap();
            a.done(&[&b]);
            assert_eq!(target.bytes(), [1; 8]);
        }
    });
}

#[test]
fn a_failed_nic_at_either_end_gives_errors_until_it_recovers() {
    on(&["efa-direct", "verbs"], &[TWO_NICS], || {
        let (a, b) = across_nics();
        for (fault, errno, byte) in [
            ("0:error", FI_EHOSTUNREACH, 0),
            ("1:error", FI_EHOSTUNREACH, 0),
            ("", 0, 1),
        ] {
            let target = b.zeros(8);
            harness().set_nic_faults(fault).unwrap();
            a.write(a.memory(&[1; 8]), target, FI_DELIVERY_COMPLETE)
                .unwrap();
            assert_eq!((a.wait(&[&b]).err, target.bytes()), (errno, vec![byte; 8]));
        }
    });
}

#[test]
fn a_nic_fails_and_recovers_by_count() {
    on(
        &["cxi"],
        &[TWO_NICS, ("STRICT_NIC_FAULTS", "0:error@3,0:up@5")],
        || {
            // Introducing the two is the first transmit.
            let (a, b) = across_nics();
            let errors = [(); 4].map(|()| {
                a.write(a.zeros(8), b.zeros(8), 0)
                    .map(|()| a.wait(&[&b]).err)
                    .unwrap()
            });
            assert_eq!(errors, [0, FI_EHOSTUNREACH, FI_EHOSTUNREACH, 0]);
        },
    );
}

#[test]
fn chosen_calls_and_completions_fail() {
    on(
        &["efa-direct"],
        &[(
            "STRICT_FAIL",
            "send:2-3:EAGAIN,tx_completion:3:ECANCELED,rx_completion:2",
        )],
        || {
            let (a, b) = pair();
            let source = a.zeros(8);
            let outcomes = [(); 5].map(|()| {
                a.send(source)?;
                b.recv(b.zeros(8))?;
                Ok(a.wait(&[&b]).err)
            });
            assert_eq!(
                outcomes,
                [
                    Ok(0),
                    Err(FI_EAGAIN),
                    Err(FI_EAGAIN),
                    Ok(FI_ECANCELED),
                    Ok(0)
                ]
            );
            let mut errors = [b.wait(&[]).err, b.wait(&[]).err];
            errors.sort_unstable();
            assert_eq!((errors, events("fault").len()), ([0, FI_EIO], 4));
        },
    );
}

#[test]
fn the_nth_setup_call_fails() {
    on(&["verbs"], &[("STRICT_FAIL", "setup:4:ENOMEM")], || {
        assert_eq!(Node::open(Hints::default()).err(), Some(FI_ENOMEM));
        assert_eq!(events("fault")[0]["call"], "cq_open");
        Node::open(Hints::default()).unwrap();
    });
}
