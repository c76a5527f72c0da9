//! The security settings of pods and containers.

use serde::Deserialize;

/// The security context of a pod or of a container. The API has a type for each, and they share most fields.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_non_root: Option<bool>,
    pub run_as_user: Option<i64>,
    pub app_armor_profile: Option<Profile>,
    pub seccomp_profile: Option<Profile>,
    pub se_linux_options: SeLinuxOptions,
    pub windows_options: WindowsSecurityContextOptions,

    // Only a pod has this field.
    pub sysctls: Vec<Sysctl>,

    // Only a container has these fields.
    pub privileged: bool,
    pub allow_privilege_escalation: Option<bool>,
    pub capabilities: Capabilities,
    pub proc_mount: Option<String>,
}

/// A profile of AppArmor or of seccomp.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    #[serde(rename = "type")]
    pub kind: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SeLinuxOptions {
    #[serde(rename = "type")]
    pub kind: String,
    pub user: String,
    pub role: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WindowsSecurityContextOptions {
    pub host_process: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sysctl {
    pub name: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}
