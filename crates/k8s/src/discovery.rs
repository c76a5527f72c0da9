//! The documents in which an API server says what it serves.

use serde::Deserialize;

/// The versions of an API group, as `/apis/GROUP` lists them.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiGroup {
    pub versions: Vec<GroupVersionForDiscovery>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupVersionForDiscovery {
    pub group_version: String,
}

/// The kinds in one version of an API group.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiResourceList {
    pub resources: Vec<ApiResource>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiResource {
    /// The plural name in paths. The name of a subresource has a slash, as in `pods/log`.
    pub name: String,
    pub kind: String,
    pub namespaced: bool,
}

/// The answer at `/version`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VersionInfo {
    pub git_version: Option<String>,
}
