//! Every event of the table under nsys, straight from the tracer.

use ofi_tracing_events::{EVENTS, Mark, Range, Role};

use crate::nsys::Profile;
use crate::{EMIT, run};

#[test]
fn every_event_reaches_both_dimensions_and_a_teardown_ends_what_is_open() {
    let profile = Profile::new();
    run(profile.command().args([EMIT, "every-event"]));
    let export = profile.sound_export();
    assert_eq!(
        export.domains(),
        ["dev 0_0", "dev 0_1", "s_comm 0x1_0", "samples"]
    );
    for event in EVENTS
        .iter()
        .filter(|event| *event != Mark::Abandon.event())
    {
        let rail = if event.role == Role::Message {
            "dev 0_0"
        } else {
            "dev 0_1"
        };
        for domain in [rail, "s_comm 0x1_0"] {
            let (title, is_range) = (event.title, event.is_range());
            let found = format!(
                "title = '{title}' AND domain = 'aws-ofi-nccl {domain}' AND uint64Value = 420000003000"
            );
            assert_eq!(
                export.count(&format!("{found} AND is_range = {is_range}")),
                2,
                "{found}"
            );
            // The range around a first mark.
            assert_eq!(export.count(&found), 2 + usize::from(!is_range), "{found}");
        }
    }
    assert_eq!(
        export.count("title = 'Abandon' AND NOT is_range"),
        2 * Range::ALL.len()
    );
    assert_eq!(
        export.count("endGlobalTid != globalTid"),
        2 * Range::ALL.len()
    );

    // Two finished transfers and four arrivals.
    let sent = "rail_bytes:#dev=0,rail=1,nic=lo,peer=far__:1,direction=send#";
    assert_eq!(
        export.count(&format!("title = '{sent}' AND uint64Value = 18000")),
        1
    );
    let threads: Vec<String> = export.column("SELECT text FROM NVTX_EVENTS WHERE eventType = 39");
    assert_eq!(threads, ["ofi-sampler"]);
}

#[test]
fn the_title_of_a_mark_starts_a_capture() {
    let profile = Profile::new();
    run(profile
        .command_capturing("Stall")
        .args([EMIT, "every-event"]));
    let export = profile.export().unwrap();
    let marks = |title| export.count(&format!("title = '{title}' AND NOT is_range"));
    assert_eq!(["Retry", "Stall", "Failover"].map(marks), [0, 4, 4]);
}

#[test]
fn verbose_titles_past_the_cache_fall_back_to_registered_compact_ones() {
    let profile = Profile::new();
    run(profile.command().args([EMIT, "many-titles"]));
    let export = profile.sound_export();
    assert_eq!(export.count("title = 'Send:#dev=0,peer=far:7,size=4K#'"), 2);
    assert_eq!(export.count("title LIKE 'Send:#%'"), 2 * 1024);
    assert_eq!(export.count("title = 'Send'"), 2 * (1500 - 1024));
}
