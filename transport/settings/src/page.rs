//! The text of `docs/settings.md`.

use crate::{no_effect, table};

const INTRODUCTION: &str = "\
# Settings

<!-- Generated from transport/settings/src by `UPDATE_DOCS=1 cargo test -p ofi-settings`. -->

Settings are environment variables, read when NCCL initialises the plugin. None is required.
A bad value fails initialisation with a message that says what the variable takes. An unknown
`OFI_NCCL_` name draws a warning with the nearest known one.

| Value | Written as |
|---|---|
| on or off | `1`, `true`, `on`, `yes`; `0`, `false`, `off`, `no` |
| size | `4096`, `8k`, `8 KiB`, `1.5M`, `0x2000`; every suffix is a power of 1024 |
| time | `250ms`, `10 s`, `30 min`, `1h`; a bare number counts seconds |

Letter case matters only in paths and interface names. Spaces and quotes around a value are
dropped, and an empty value means the default.
";

const NO_EFFECT: &str = "
## Accepted without effect

These variables of aws-ofi-nccl may stay in a job script. Each one that is set logs one line.

| Variable | Why |
|---|---|
";

/// The reference page, in Markdown.
pub fn reference_page() -> String {
    let mut page = INTRODUCTION.to_owned();
    for section in table::rows().chunk_by(|a, b| a.section == b.section) {
        page += &format!("\n## {}\n\n", section[0].section);
        page += "| Variable | Takes | Default | Meaning |\n|---|---|---|---|\n";
        for row in section {
            page += &format!(
                "| `{}` | {} | {} | {} |\n",
                row.name, row.takes, row.default, row.doc
            );
        }
    }
    page += NO_EFFECT;
    for (name, reason) in no_effect::variables() {
        page += &format!("| `{name}` | {reason} |\n");
    }
    page
}
