//! Events.

use serde::Deserialize;

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Event {
    /// How often the Event has happened.
    pub count: Option<u64>,
    /// The type is `Normal` or `Warning`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The reason is one word for programs, such as `FailedCreate`.
    pub reason: String,
    pub message: String,
    pub last_timestamp: Option<String>,
    /// An Event that was written through the group `events.k8s.io` has this time in place of `lastTimestamp`.
    pub event_time: Option<String>,
}

impl Event {
    /// The reasons of the Events whose messages may be passed on. Others can quote a pod's command, or what a probe has printed.
    pub const QUOTABLE_REASONS: [&str; 8] = [
        "BackOff",
        "Evicted",
        "FailedAttachVolume",
        "FailedCreatePodSandBox",
        "FailedScheduling",
        "NetworkNotReady",
        "NodeNotReady",
        "Repaired",
    ];

    /// Returns the message if it can hold no secret, and otherwise the reason.
    pub fn summary(&self) -> &str {
        if Self::QUOTABLE_REASONS.contains(&self.reason.as_str()) { &self.message } else { &self.reason }
    }

    pub fn is_warning(&self) -> bool {
        self.kind == "Warning"
    }

    /// Returns the time in RFC 3339, so sorting by it sorts by time.
    pub fn time(&self) -> Option<&str> {
        self.last_timestamp.as_deref().or(self.event_time.as_deref())
    }
}
