//! Runs nodes against each other in virtual time, over a seeded fabric that reorders and fails.
//!
//! - `SIMULATION_SCHEDULES=1000000` sets the total number of schedules, which the tests share.
//! - `SIMULATION_SEED=N` runs one seed, and `SIMULATION_TRACE=1` prints each event.

mod caller;
mod cluster;
mod decoders;
mod fabric;
mod flow;
mod ledger;
mod network;
mod plan;
mod tamper;
mod trouble;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

use cluster::Cluster;
use fastrand::Rng;
use plan::{Plan, Scenario};

const DEFAULT_SCHEDULES: u64 = 10_000;

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(
        value
            .trim()
            .parse()
            .unwrap_or_else(|_| panic!("{name} takes a whole number, not {value:?}")),
    )
}

/// On failure, returns what went wrong.
fn simulate(scenario: Scenario, seed: u64, adjust: impl Fn(&mut Plan)) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed ^ (scenario as u64) << 48);
    let mut plan = Plan::new(scenario, &mut rng);
    adjust(&mut plan);
    let mut cluster = Cluster::new(plan.clone(), rng.fork());
    cluster.script(&mut rng);
    catch_unwind(AssertUnwindSafe(|| cluster.run())).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("a panic");
        format!("at {} us: {text}\n{plan:?}", cluster.now())
    })
}

fn explore(test: &str, scenario: Scenario, per_thousand: u64) {
    let count = (setting("SIMULATION_SCHEDULES").unwrap_or(DEFAULT_SCHEDULES) * per_thousand)
        .div_ceil(1000);
    for seed in setting("SIMULATION_SEED").map_or(0..count, |seed| seed..seed + 1) {
        if let Err(failure) = simulate(scenario, seed, |_| {}) {
            panic!(
                "seed {seed} failed {failure}\nrerun it with: SIMULATION_SEED={seed} SIMULATION_TRACE=1 \
                 cargo test -p ofi-protocol --test simulation {test}"
            );
        }
    }
}

/// Each test, with its scenario and its share of every thousand schedules.
macro_rules! scenarios {
    ($($test:ident: $scenario:ident, $share:literal;)*) => {
        const _: () = assert!(0 $(+ $share)* == 1000);
        $(#[test]
        fn $test() {
            explore(stringify!($test), Scenario::$scenario, $share);
        })*
    };
}

scenarios! {
    messages_arrive_exactly_under_reordering: Calm, 70;
    declined_grants_come_back_at_once: Moody, 10;
    senders_outrun_receivers: Flood, 10;
    counters_and_generations_wrap: Long, 3;
    aborts_spare_memory_and_neighbours: Aborts, 150;
    completed_sends_outlive_their_sender: Leaving, 100;
    a_failed_rail_is_left_and_taken_back: Failover, 30;
    rails_flap_while_one_lives: Flapping, 100;
    resets_late_stripes_and_aborts_combine: Storm, 156;
    a_slow_rail_is_not_declared_dead: Slow, 40;
    a_killed_peer_is_an_error_in_time: Killed, 80;
    a_partition_is_an_error_and_heals: Partition, 80;
    an_idle_peer_is_never_failed: Idle, 1;
    strangers_stay_out: Strangers, 20;
    mutated_frames_stay_inside_posted_buffers: Mutation, 150;
}

#[test]
fn a_removed_fence_is_found() {
    for connected in [false, true] {
        for symptom in ["late write", "late read"] {
            let unfenced =
                |plan: &mut Plan| (plan.connected, plan.ignores_fences) = (connected, true);
            let trips = |&seed: &u64| {
                simulate(Scenario::Aborts, seed, unfenced)
                    .is_err_and(|failure| failure.contains(symptom))
            };
            let seed = (0..2000)
                .find(trips)
                .unwrap_or_else(|| panic!("no {symptom} was seen"));
            assert_eq!(
                simulate(Scenario::Aborts, seed, |plan| plan.connected = connected),
                Ok(())
            );
        }
    }
}
