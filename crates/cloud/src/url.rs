//! Encodes text for the URLs of the cloud APIs.

/// Percent-encodes a value in a query or a form, or a segment of a path. AWS signs exactly this encoding.
pub(crate) fn encode(text: &str) -> String {
    let encoded = kubestead_spec::node::percent_encode(text);
    encoded.replace("%2D", "-").replace("%2E", ".").replace("%5F", "_").replace("%7E", "~")
}
