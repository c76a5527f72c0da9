//! Text in the clouds' URLs.

/// As a value in a query or a form, or a part of a path. AWS signs exactly this form.
pub(crate) fn encode(text: &str) -> String {
    let encoded = kubestead_spec::node::percent_encode(text);
    encoded.replace("%2D", "-").replace("%2E", ".").replace("%5F", "_").replace("%7E", "~")
}
