//! `ofi-nccl bench` with each rank started as a launcher would start it.

use std::net::TcpListener;
use std::process::{self, Command, Output, Stdio};

use crate::{assert_fails, bench, json, stderr};

/// Starts three ranks. In `variables` and `options`, `#` stands for the rank.
fn launch(variables: &str, options: &str, adjust: impl Fn(usize, &mut Command)) -> Vec<Output> {
    let start = |rank: usize| {
        let [variables, options] =
            [variables, options].map(|text| text.replace('#', &rank.to_string()));
        let mut command = bench(&format!("--json --only allreduce --sizes 1001 {options}"));
        command.envs(
            variables
                .split_whitespace()
                .map(|pair| pair.split_once('=').unwrap()),
        );
        adjust(rank, &mut command);
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let ranks: Vec<_> = (0..3).rev().map(start).collect();
    ranks
        .into_iter()
        .rev()
        .map(|rank| rank.wait_with_output().unwrap())
        .collect()
}

#[track_caller]
fn assert_one_run(variables: &str, options: &str) {
    let outputs = launch(variables, options, |_, _| ());
    assert_eq!(json(&outputs[0])["ranks"], 3);
    for output in &outputs[1..] {
        assert!(
            output.status.success() && output.stdout.is_empty(),
            "{}",
            stderr(output)
        );
    }
}

/// A loopback address that no other test uses, so that no port on it is taken.
pub fn own_host(test: u8) -> String {
    let [_, _, high, low] = process::id().to_be_bytes();
    format!("127.{test}.{high}.{low}")
}

#[test]
fn torchrun_keeps_its_own_port() {
    let host = own_host(1);
    let _agent = TcpListener::bind((host.as_str(), 19500)).unwrap();
    let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
    assert_one_run(
        &format!("RANK=# WORLD_SIZE=3 MASTER_ADDR={host} MASTER_PORT=19500 {slurm}"),
        "",
    );
}

#[test]
fn srun_meets_on_the_first_node_of_the_step() {
    let host = own_host(2);
    let (network, last) = host.rsplit_once('.').unwrap();
    let step = format!("SLURM_STEP_NODELIST={network}.[{last}-255],localhost SLURM_STEP_ID=4");
    assert_one_run(
        &format!("SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=77 {step}"),
        "",
    );
}

#[test]
fn a_batch_script_without_srun_starts_its_own_ranks() {
    let mut command = bench("--json --only startup");
    command.envs([("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")]);
    assert_eq!(json(&command.output().unwrap())["ranks"], 2);
}

#[test]
fn open_mpi_meets_where_mpirun_is() {
    let uri = format!(
        "OMPI_MCA_orte_hnp_uri=9.0;tcp://{},127.0.0.1:1",
        own_host(3)
    );
    assert_one_run(
        &format!("OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 {uri}"),
        "",
    );
}

#[test]
fn pmi_ranks_on_one_host_meet_on_loopback() {
    assert_one_run(
        &format!(
            "PMI_RANK=# PMI_SIZE=3 MPI_LOCALNRANKS=3 SLURM_JOB_ID={}",
            process::id()
        ),
        "",
    );
}

#[test]
fn ranks_can_be_started_by_hand() {
    assert_one_run(
        "",
        &format!("--rank # --ranks 3 --rendezvous {}", own_host(4)),
    );
}

#[test]
fn one_crash_ends_every_rank_with_its_cause() {
    let options = format!("--rank # --ranks 3 --rendezvous {}", own_host(5));
    let outputs = launch("", &options, |rank, command| {
        command.envs((rank == 2).then_some(("MOCK_FAULT", "crash")));
    });
    for output in &outputs {
        assert_fails(output, "rank 2 died (signal: 6");
    }
}

#[test]
fn ranks_must_agree_on_the_options() {
    let options = format!(
        "--rank # --ranks 3 --rendezvous {} --window 1#",
        own_host(6)
    );
    for output in launch("", &options, |_, _| ()) {
        assert_fails(&output, "ranks 0 and 1 were started with different options");
    }
}

#[test]
fn an_unusable_environment_is_explained() {
    for (rank, options, cause) in [
        ("0", "", "name its host with --rendezvous"),
        ("first", "", "PMI_RANK is \"first\""),
        ("0", "--ranks 4", "--ranks is 4, but the launcher started 2"),
        (
            "0",
            &format!("--timeout 0.1 --rendezvous {}", own_host(7)),
            "ranks [1] did not reach",
        ),
        (
            "1",
            &format!("--timeout 0.1 --rendezvous {}", own_host(7)),
            "cannot reach rank 0",
        ),
    ] {
        let mut command = bench(options);
        assert_fails(
            &command
                .envs([("PMI_RANK", rank), ("PMI_SIZE", "2")])
                .output()
                .unwrap(),
            cause,
        );
    }
}
