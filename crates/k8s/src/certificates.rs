//! The group `certificates.k8s.io`.

use serde::Deserialize;

use crate::{Condition, ObjectMeta};

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateSigningRequest {
    pub metadata: ObjectMeta,
    pub spec: CertificateSigningRequestSpec,
    pub status: CertificateSigningRequestStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateSigningRequestSpec {
    /// The request's PEM, in base64.
    pub request: String,
    pub signer_name: String,
    pub usages: Vec<String>,
    /// The user who has created the request. The API server sets this field and `groups`.
    pub username: String,
    pub groups: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateSigningRequestStatus {
    pub conditions: Vec<Condition>,
}
