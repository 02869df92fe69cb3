//! Runs nsys, and queries its export.

use std::path::PathBuf;
use std::process::Command;

use rusqlite::types::FromSql;
use rusqlite::{Connection, OpenFlags};
use tempfile::TempDir;

/// `domains` has the creations and destructions, and `events` the marks and ranges.
const VIEWS: &str = "
    CREATE TEMP VIEW domains AS SELECT eventType = 75 AS creation, start, domainId, text AS name
        FROM NVTX_EVENTS WHERE eventType IN (75, 76);
    CREATE TEMP VIEW events AS SELECT *, eventType = 60 AS is_range, value AS title,
        (SELECT name FROM domains d WHERE creation AND d.domainId = e.domainId) AS domain
        FROM NVTX_EVENTS e LEFT JOIN StringIds ON textId = id WHERE eventType IN (34, 59, 60)";

/// One run of nsys.
pub struct Profile(TempDir);

pub struct Export(Connection);

impl Profile {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// nsys, ready for more options and then the program.
    pub fn command(&self) -> Command {
        let mut command = ofi_tracing_tests::nsys(self.0.path());
        command.arg("--export=sqlite");
        command
    }

    /// Records nothing until a range called `title` starts.
    pub fn command_capturing(&self, title: &str) -> Command {
        let mut command = self.command();
        command.args(["--capture-range=nvtx", "--capture-range-end=none"]);
        command.arg(format!("--nvtx-capture={title}@*"));
        command
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("run.sqlite")
    }

    /// `None` if there was no NVTX call at all.
    pub fn export(&self) -> Option<Export> {
        let database = Connection::open_with_flags(self.path(), OpenFlags::SQLITE_OPEN_READ_ONLY);
        let database = database.expect("nsys captured nothing");
        database
            .table_exists(None, "NVTX_EVENTS")
            .unwrap()
            .then(|| {
                database.execute_batch(VIEWS).unwrap();
                Export(database)
            })
    }

    /// The export, checked for what must hold of every trace of one process.
    #[track_caller]
    pub fn sound_export(&self) -> Export {
        let export = self.export().expect("no NVTX events");
        let alive = "SELECT sum(2 * creation - 1) OVER (PARTITION BY domainId ORDER BY start)
            FROM domains ORDER BY domainId, start";
        let alive: Vec<i64> = export.column(alive);
        assert_eq!(
            alive,
            [1, 0].repeat(alive.len() / 2),
            "each creation has one destruction"
        );
        for (fault, condition) in [
            ("unregistered titles", "title IS NULL"),
            // nsys ends those with the capture.
            (
                "unclosed ranges",
                "end >= (SELECT duration FROM ANALYSIS_DETAILS)",
            ),
            (
                "events that outlast their domain",
                "(SELECT creation FROM domains d WHERE d.domainId = events.domainId
                  AND d.start <= ifnull(end, events.start) ORDER BY d.start DESC) IS NOT 1",
            ),
        ] {
            assert_eq!(export.count(condition), 0, "{fault}");
        }
        export
    }
}

impl Export {
    pub fn column<T: FromSql>(&self, query: &str) -> Vec<T> {
        let mut query = self.0.prepare(query).unwrap();
        query
            .query_map([], |row| row.get(0))
            .unwrap()
            .map(Result::unwrap)
            .collect()
    }

    /// The number of marks and ranges that meet `condition`.
    pub fn count(&self, condition: &str) -> usize {
        self.column(&format!("SELECT count(*) FROM events WHERE {condition}"))[0]
    }

    /// The name of each domain created, less the common prefix.
    pub fn domains(&self) -> Vec<String> {
        self.column(
            "SELECT replace(name, 'aws-ofi-nccl ', '') FROM domains WHERE creation ORDER BY 1",
        )
    }
}
