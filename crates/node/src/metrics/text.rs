//! Writes metrics in Prometheus' text format.

use std::fmt::Write;

use jiff::Timestamp;

#[derive(Default)]
pub(crate) struct Metrics(String);

/// Returns a time as the value of a sample.
pub(super) fn seconds(time: Timestamp) -> u64 {
    time.as_second().max(0).unsigned_abs()
}

fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")
}

impl Metrics {
    /// Adds a metric with a sample for each set of the labels' values. A label whose value is empty is left out, and
    /// so is a metric that has no samples.
    pub fn labelled<const N: usize, V: AsRef<str>>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([V; N], u64)>,
    ) {
        let mut samples = samples.into_iter().peekable();
        if samples.peek().is_some() {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(self.0, "# HELP kubestead_{name} {help}\n# TYPE kubestead_{name} {kind}");
        }
        for (values, sample) in samples {
            let mut pairs = Vec::new();
            for (label, value) in labels.iter().zip(values) {
                let value: &str = value.as_ref();
                if !value.is_empty() {
                    pairs.push(format!("{label}=\"{}\"", escaped(value)));
                }
            }
            let pairs = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            let _ = writeln!(self.0, "kubestead_{name}{pairs} {sample}");
        }
    }

    /// Adds a metric with no labels, if its value is known.
    pub fn optional(&mut self, name: &str, help: &str, sample: Option<u64>) {
        self.labelled(name, help, [""], sample.map(|sample| ([""], sample)));
    }

    pub fn add<'a>(&mut self, samples: impl IntoIterator<Item = (&'a str, &'a str, u64)>) {
        for (name, help, sample) in samples {
            self.optional(name, help, Some(sample));
        }
    }

    pub fn into_text(self) -> String {
        self.0
    }

    /// Returns the lines of the samples, without the prefix that all names have.
    #[cfg(test)]
    pub fn samples(&self) -> Vec<&str> {
        self.0.lines().filter_map(|line| line.strip_prefix("kubestead_")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_labels_value_stays_text_and_an_unknown_value_has_no_lines() {
        let mut metrics = Metrics::default();
        metrics.labelled("a_total", "Help.", ["x", "y"], [(["q\"\\\né", ""], 3)]);
        metrics.optional("b", "Help.", None);
        metrics.add([("c", "Help.", 0)]);
        let expected = [
            "# HELP kubestead_a_total Help.",
            "# TYPE kubestead_a_total counter",
            r#"kubestead_a_total{x="q\"\\\né"} 3"#,
            "# HELP kubestead_c Help.",
            "# TYPE kubestead_c gauge",
            "kubestead_c 0",
        ];
        assert_eq!(metrics.into_text(), expected.join("\n") + "\n");
    }
}
