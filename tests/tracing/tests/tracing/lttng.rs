//! The built plugin under LTTng and nsys at once.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::nsys::Profile;
use crate::{DRIVE, Running, built, drive, eventually, run, under, words};

/// A session daemon with one session. root's daemon would serve the whole machine, so this one
/// has a `/run` of its own.
struct Session {
    daemon: Running,
    home: TempDir,
}

impl Session {
    fn start() -> Self {
        let home = TempDir::new().unwrap();
        let script = "mount -t tmpfs run /run && exec lttng-sessiond --no-kernel --quiet";
        let mut daemon = Command::new("unshare");
        daemon
            .args(["--mount", "sh", "-c", script])
            .env("LTTNG_HOME", home.path());
        let daemon = Running(daemon.spawn().unwrap());
        let name = format!("/proc/{}/comm", daemon.0.id());
        eventually(|| fs::read_to_string(&name).unwrap() == "lttng-sessiond\n");

        let session = Self { daemon, home };
        eventually(|| session.lttng("list").output().unwrap().status.success());
        run(session
            .lttng("create job --output")
            .arg(session.home.path().join("trace")));
        run(&mut session.lttng("enable-event --userspace nccl_ofi_plugin:*"));
        run(&mut session.lttng("start"));
        session
    }

    /// `command`, made to see this daemon.
    fn enter(&self, command: &Command) -> Command {
        let launcher = format!("nsenter --mount --target {}", self.daemon.0.id());
        let mut command = under(&launcher, command);
        command.env("LTTNG_HOME", self.home.path());
        command
    }

    fn lttng(&self, arguments: &str) -> Command {
        self.enter(&words(&format!("lttng --no-sessiond {arguments}")))
    }

    /// The chunks that are complete, oldest first.
    fn chunks(&self) -> Vec<PathBuf> {
        let archives = fs::read_dir(self.home.path().join("trace/archives")).unwrap();
        let mut chunks: Vec<_> = archives.map(|entry| entry.unwrap().path()).collect();
        chunks.sort();
        chunks
    }
}

/// `field` of each event called `name` in the output of babeltrace2.
fn values(events: &str, name: &str, field: &str) -> Vec<u64> {
    let name = format!(" nccl_ofi_plugin:{name}: ");
    let value = |line: &str| {
        let rest = line.split_once(&format!(" {field} = ")).unwrap().1;
        rest.split([',', ' ']).next().unwrap().parse().unwrap()
    };
    events
        .lines()
        .filter(|line| line.contains(&name))
        .map(value)
        .collect()
}

#[test]
fn a_session_is_rotated_and_read_mid_run_and_loses_nothing_that_nvtx_saw() {
    let (session, profile) = (Session::start(), Profile::new());
    let mut job = drive(session.enter(&profile.command()), "rounds");
    job.env("OFI_NCCL_LTTNG", "1")
        .env("OFI_NCCL_SAMPLE_PERIOD", "100ms");
    // The default gives up on a busy daemon after three seconds.
    job.env("LTTNG_UST_REGISTER_TIMEOUT", "30000");
    let mut job = Running(
        job.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut input = job.0.stdin.take().unwrap();
    let mut output = BufReader::new(job.0.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);

    // Each line asks for an exchange, and comes back when that is done.
    write!(input, "first\n{}", "more\n".repeat(19)).unwrap();
    assert!(output.any(|line| line == "first"));
    run(&mut session.lttng("rotate"));
    let first = run(Command::new("babeltrace2").args(session.chunks()));
    assert!(job.0.try_wait().unwrap().is_none());
    writeln!(input, "last").unwrap();
    drop(input);
    output.for_each(drop);
    assert!(job.0.wait().unwrap().success());
    run(&mut session.lttng("destroy"));
    let second = run(Command::new("babeltrace2").arg(&session.chunks()[1]));

    for chunk in [&first, &second] {
        assert!(values(chunk, "Send", "size").len() >= 20);
    }
    let all = first + &second;
    let sequence = values(&all, "Send", "msg_seq_num");
    assert_eq!(sequence, Vec::from_iter((sequence[0]..).take(21 * 20)));
    let export = profile.sound_export();
    for event in ofi_tracing_events::EVENTS {
        let (title, is_range) = (event.title, event.is_range());
        let in_nvtx = export.count(&format!("title = '{title}' AND is_range = {is_range}"));
        for name in event.tracepoints {
            assert_eq!(values(&all, name, "size").len(), in_nvtx, "{name}");
        }
    }
    let sent: u64 = values(&all, "SendEnd", "size").iter().sum();
    assert!(values(&all, "Sample", "value").contains(&sent));
}

#[test]
fn only_a_process_that_asks_for_lttng_needs_it() {
    let alone = TempDir::new().unwrap();
    let plugin = alone.path().join("plugin.so");
    fs::copy(built("libnccl_net_ofi.so"), &plugin).unwrap();
    assert!(!run(Command::new("ldd").arg(&plugin)).contains("lttng"));

    let mut job = Command::new(DRIVE);
    job.arg(plugin)
        .arg("traffic")
        .env_remove("LD_LIBRARY_PATH")
        .env("NCCL_SOCKET_IFNAME", "lo");
    run(&mut job);
    let output = job.env("OFI_NCCL_LTTNG", "1").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && log.contains("cannot load the LTTng provider"),
        "{log}"
    );
}
