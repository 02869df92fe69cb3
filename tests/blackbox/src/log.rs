//! What a rank has written to its standard error.

use std::fs;
use std::path::PathBuf;

/// Each method reads the file afresh.
#[derive(Clone)]
pub struct Log(pub(crate) PathBuf);

impl Log {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.0).unwrap()).into_owned()
    }

    /// The messages at `level`, as NCCL names it, that hold all of `words`.
    pub fn lines(&self, level: &str, words: &[&str]) -> Vec<String> {
        let prefix = format!("] NCCL {level} ");
        (self.text().lines())
            .filter_map(|line| Some(line.split_once(&prefix)?.1.to_owned()))
            .filter(|line| words.iter().all(|word| line.contains(word)))
            .collect()
    }

    pub fn warnings(&self, words: &[&str]) -> Vec<String> {
        self.lines("WARN", words)
    }

    #[track_caller]
    pub fn assert_warned(&self, words: &[&str]) {
        assert!(!self.warnings(words).is_empty(), "no WARN has {words:?}");
    }

    #[track_caller]
    pub fn assert_informed(&self, words: &[&str]) {
        let lines = self.lines("INFO", words);
        assert!(!lines.is_empty(), "no INFO has {words:?}");
    }

    #[track_caller]
    pub fn assert_no_warning(&self, words: &[&str]) {
        let warnings = self.warnings(words);
        assert!(warnings.is_empty(), "unexpected: {warnings:#?}");
    }

    /// The beginning and the end, for a failure's report.
    pub(crate) fn excerpt(&self) -> String {
        const EACH_END: usize = 30;
        let text = self.text();
        let mut lines: Vec<_> = text.lines().collect();
        if lines.len() > 2 * EACH_END {
            lines.splice(EACH_END..lines.len() - EACH_END, ["..."]);
        }
        lines.join("\n")
    }
}
