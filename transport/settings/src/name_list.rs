//! NCCL's lists of NICs, as in `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`.

use crate::clean;

/// `[^][=]name[:port],...`: `^` excludes, and without `=` the names are prefixes.
pub struct NameList<'a> {
    pub excludes: bool,
    exact: bool,
    names: Vec<&'a str>,
}

impl<'a> NameList<'a> {
    /// `None` if it names nothing, which NCCL takes for no list.
    pub fn parse(text: &'a str) -> Option<Self> {
        let flag = |text: &'a str, sign| {
            text.strip_prefix(sign)
                .map_or((false, text), |rest| (true, rest))
        };
        let (excludes, text) = flag(clean(text), '^');
        let (exact, text) = flag(text, '=');
        let names = text.split(',').filter_map(|entry| entry.split(':').next());
        let names: Vec<_> = names.map(clean).filter(|name| !name.is_empty()).collect();
        (!names.is_empty()).then_some(Self {
            excludes,
            exact,
            names,
        })
    }

    pub fn admits(&self, nic: &str) -> bool {
        let matches = |name: &&str| nic == *name || !self.exact && nic.starts_with(name);
        self.names.iter().any(matches) != self.excludes
    }
}

#[cfg(test)]
mod tests {
    use super::NameList;

    #[test]
    fn reads_lists_as_nccl_does() {
        let admits = |list| NameList::parse(list).unwrap().admits("mlx5_10");
        for list in [
            "mlx5",
            "mlx5_1",
            "=mlx5_0:1, mlx5_10:1",
            "^mlx5_2",
            "^=mlx5_1",
        ] {
            assert!(admits(list), "{list}");
        }
        for list in ["mlx4,", "=mlx5_1", "^mlx5_1", "^=mlx5_10:1"] {
            assert!(!admits(list), "{list}");
        }
        assert!(NameList::parse(" ^=, ").is_none());
    }
}
