//! Parses a rendered unit, for a host that runs the component through a unit of its own.

/// What one of our units does beyond the settings that are the same in every generation.
#[derive(Debug, Default, PartialEq)]
pub struct Launch {
    pub command: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// The files that `EnvironmentFile` names. Each must exist.
    pub variable_files: Vec<String>,
    pub unset: Vec<String>,
    pub open_files: Option<u64>,
    pub oom_score: Option<i32>,
}

/// Undoes `unit::quote`.
fn unquote(word: &str) -> Option<String> {
    let Some(quoted) = word.strip_prefix('"') else { return Some(word.into()) };
    let mut plain = String::new();
    let mut rest = quoted.strip_suffix('"')?.chars();
    while let Some(c) = rest.next() {
        plain.push(match c {
            '%' | '$' => rest.next()?,
            '\\' => match rest.next()? {
                'x' => u8::from_str_radix(&String::from_iter([rest.next()?, rest.next()?]), 16).ok()?.into(),
                escaped => escaped,
            },
            _ => c,
        });
    }
    Some(plain)
}

impl Launch {
    /// Parses the text of a unit. Returns `None` if the text is not one of our units.
    pub fn read(unit: &str) -> Option<Self> {
        let mut launch = Self::default();
        let mut lines = unit.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=').unwrap_or_default() {
                ("ExecStart", mut word) => {
                    while let Some(continued) = word.strip_suffix(" \\") {
                        launch.command.push(unquote(continued)?);
                        word = lines.next()?.trim_start();
                    }
                    launch.command.push(unquote(word)?);
                }
                ("Environment", pair) => {
                    launch.variables.push(pair.split_once('=').map(|(a, b)| (a.into(), b.into()))?)
                }
                ("EnvironmentFile", path) => launch.variable_files.push(path.into()),
                ("UnsetEnvironment", names) => launch.unset.extend(names.split(' ').map(String::from)),
                ("LimitNOFILE", limit) => launch.open_files = Some(limit.parse().ok()?),
                ("OOMScoreAdjust", score) => launch.oom_score = Some(score.parse().ok()?),
                _ => {}
            }
        }
        Some(launch).filter(|launch| !launch.command.is_empty())
    }

    /// Adds the variables of an environment file whose values were quoted with `shell_quote`.
    pub fn add_variables(&mut self, file: &str) {
        for (name, value) in file.lines().filter_map(|line| line.split_once('=')) {
            let quoted = value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
            self.variables.push((name.into(), quoted.map_or(value.into(), |text| text.replace(r"'\''", "'"))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unit::quote;

    #[test]
    fn every_word_comes_back_as_it_was() {
        let words = ["/bin/x", "", "--a=b c \\", "100%$HOME", "\"\\x41\"", "two\nLimitNOFILE=1", "é\t'"];
        let unit = format!("[Service]\nExecStart={}\nLimitNOFILE=9\n", words.map(quote).join(" \\\n  "));
        let mut launch = Launch::read(&unit).unwrap();
        assert_eq!((launch.command.as_slice(), launch.open_files), (words.map(String::from).as_slice(), Some(9)));
        launch.add_variables(&format!("A={}\nB=plain\n", kubestead_spec::shell_quote("a='b' c")));
        assert_eq!(launch.variables, [("A".into(), "a='b' c".into()), ("B".into(), "plain".into())]);
        assert_eq!(Launch::read("[Service]\n"), None);
    }
}
