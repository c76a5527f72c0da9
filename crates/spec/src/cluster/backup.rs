//! When backups are taken, and where they are kept.

use crate::Schedule;

const USUAL_KEEP: u32 = 24;

blocks! {
    /// Backups of etcd, the keys and this file, encrypted for the secrets file's age recipients.
    #[serde(default)]
    pub struct Backup {
        /// When each control-plane node takes one: a crontab's five fields in UTC, or off.
        pub schedule: Schedule,
        /// How many of the newest scheduled ones stay, on each node and in the bucket.
        pub keep: u32,
        /// Whether older ones stay too: one an hour for a day, one a day for a week, and one a week for a month. Unless
        /// this is set, they do where `keep` has its default.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub thin: Option<bool>,
        /// The most GiB that they take on each node. The newest always stays.
        pub max_size: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub s3: Option<S3>,
    }

    /// S3-compatible storage that gets a copy of each.
    pub struct S3 {
        /// As in https://s3.eu-central-1.amazonaws.com.
        pub endpoint: String,
        /// It must exist.
        pub bucket: String,
        #[serde(default = "usual_region")]
        pub region: String,
        /// A folder in the bucket.
        #[serde(default)]
        pub prefix: String,
        /// Whether the bucket's name goes into the host's, and not into the path.
        #[serde(default)]
        pub virtual_host: bool,
        pub access_key_id: String,
        /// A file with the secret key, plain or encrypted by sops.
        pub secret_key_file: String,
        /// The authority of the endpoint's certificate, in PEM.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub ca_file: Option<String>,
    }
}

fn usual_region() -> String {
    "us-east-1".into()
}

impl Default for Backup {
    fn default() -> Self {
        Self { schedule: Schedule::hourly(), keep: USUAL_KEEP, thin: None, max_size: 10, s3: None }
    }
}

impl Backup {
    /// Returns whether backups are thinned by age. The cluster's record of the file has every default written out, so a
    /// `keep` that equals the default must mean the same as none.
    pub fn thins(&self) -> bool {
        self.thin.unwrap_or(self.keep == USUAL_KEEP)
    }
}
