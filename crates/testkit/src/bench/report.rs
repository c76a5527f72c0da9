//! Samples, their medians, and the table.

use std::collections::BTreeMap;
use std::time::Instant;

#[derive(Default)]
pub struct Report {
    samples: BTreeMap<String, Vec<f64>>,
    rows: Vec<[String; 5]>,
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    // Dirty pages that the set-up has left must not be written out during the measurement.
    kubestead_testkit::shell("sync").ok();
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

impl Report {
    pub fn sample(&mut self, series: &str, value: f64) {
        eprintln!("{series}: {value:.2}");
        self.samples.entry(series.to_owned()).or_default().push(value);
    }

    pub fn has(&self, series: &str) -> bool {
        self.samples.contains_key(series)
    }

    /// Returns the median of a series, and a text that shows the median with the range.
    fn summary(&self, series: &str, unit: &str) -> (f64, String) {
        let mut values = self.samples[series].clone();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
        let digits = if median < 2.0 { 2 } else { 1 };
        (median, format!("{median:.digits$} {unit} ({:.digits$} to {:.digits$})", values[0], values[last]))
    }

    fn verdict(value: f64, limit: f64, unit: &str) -> String {
        format!("{limit}{unit}: {}", if value <= limit { "met" } else { "MISSED" })
    }

    /// Adds a row for a series of seconds whose target is a fraction of another series.
    pub fn ratio(&mut self, series: &str, baseline: &str, limit: f64) {
        let (ours, ours_shown) = self.summary(series, "s");
        let (theirs, theirs_shown) = self.summary(baseline, "s");
        let ratio = ours / theirs;
        self.rows.push([
            series.into(),
            ours_shown,
            theirs_shown,
            format!("{ratio:.2}"),
            Self::verdict(ratio, limit, ""),
        ]);
    }

    /// Adds a row that shows a series of seconds beside another, with no target.
    pub fn beside(&mut self, series: &str, other: &str) {
        let (ours, ours_shown) = self.summary(series, "s");
        let (theirs, theirs_shown) = self.summary(other, "s");
        self.rows.push([
            format!("That, against {other}"),
            ours_shown,
            theirs_shown,
            format!("{:.2}", ours / theirs),
            String::new(),
        ]);
    }

    /// Adds a row with no target.
    pub fn figure(&mut self, series: &str, unit: &str) {
        self.rows.push([series.into(), self.summary(series, unit).1, String::new(), String::new(), String::new()]);
    }

    /// Adds a row for a series that may exceed another by the factor `limit`.
    pub fn growth(&mut self, series: &str, smaller: &str, unit: &str, limit: f64) {
        let (large, shown) = self.summary(series, unit);
        let (small, _) = self.summary(smaller, unit);
        self.figure(smaller, unit);
        self.rows.push([
            series.into(),
            shown,
            String::new(),
            format!("{:.1}", large / small),
            Self::verdict(large / small, limit, " times"),
        ]);
    }

    pub fn limit(&mut self, series: &str, unit: &str, limit: f64) {
        let (median, shown) = self.summary(series, unit);
        self.rows.push([
            series.into(),
            shown,
            String::new(),
            String::new(),
            Self::verdict(median, limit, &format!(" {unit}")),
        ]);
    }

    /// Adds a row for a ratio that must not fall below `floor`.
    pub fn floor(&mut self, series: &str, floor: f64) {
        let (median, shown) = self.summary(series, "times");
        let verdict = format!("at least {floor}: {}", if median >= floor { "met" } else { "MISSED" });
        self.rows.push([series.into(), shown, String::new(), String::new(), verdict]);
    }

    pub fn table(&self) -> String {
        let rows = self.rows.iter().map(|row| format!("| {} |\n", row.join(" | ")));
        format!("| Work | Kubestead | kubeadm | Ratio | At most |\n|---|---|---|---|---|\n{}", rows.collect::<String>())
    }
}
