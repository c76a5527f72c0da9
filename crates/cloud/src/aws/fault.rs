//! Interprets the errors that AWS returns.

use kubestead_spec::{BadInput, Diagnostic};

const THROTTLED: [&str; 5] =
    ["RequestLimitExceeded", "Throttling", "ThrottlingException", "RequestThrottled", "PriorRequestNotComplete"];
const BAD_KEYS: [&str; 7] = [
    "AuthFailure",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "IncompleteSignature",
    "UnrecognizedClientException",
    "ExpiredToken",
    "RequestExpired",
];

/// An error response from AWS. The request was not carried out.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.diagnostic().map_or_else(|| self.cause(), |diagnostic| diagnostic.to_string()))]
pub struct Refusal {
    pub action: &'static str,
    pub code: String,
    pub message: String,
}

/// A request that got no usable response. AWS may or may not have carried it out.
#[derive(Debug, thiserror::Error)]
#[error("AWS gave no answer to {action}: {reason}")]
pub struct Lost {
    pub action: &'static str,
    pub reason: String,
}

/// Returns AWS's error code, or an empty string if the error is not a `Refusal`.
pub fn code(error: &anyhow::Error) -> &str {
    error.downcast_ref::<Refusal>().map_or("", |refusal| &refusal.code)
}

pub fn is_throttled(error: &anyhow::Error) -> bool {
    THROTTLED.contains(&code(error))
}

/// Returns whether AWS did not know an ID. That happens for a while after a resource is created, and permanently after
/// it is deleted.
pub fn is_unknown_id(error: &anyhow::Error) -> bool {
    code(error).ends_with("NotFound")
}

impl Refusal {
    pub fn is_capacity(&self) -> bool {
        self.code.starts_with("Insufficient") && self.code.ends_with("Capacity")
    }

    fn cause(&self) -> String {
        format!("AWS refused {}: {} ({})", self.action, self.message, self.code)
    }

    /// Returns None for a code that we know no cure for.
    pub fn diagnostic(&self) -> Option<Diagnostic> {
        let cure = match self.code.as_str() {
            code if THROTTLED.contains(&code) => "something else uses up this account's requests; try again later",
            _ if self.is_capacity() => {
                "this zone has none left for now; try again later, or choose another machineType"
            }
            "VolumeModificationRateExceeded" => "AWS limits how often a volume changes; try again in some hours",
            "InsufficientFreeAddressesInSubnet" => "the subnet is full; free some of its addresses",
            code if code.ends_with("LimitExceeded") || code.starts_with("TooMany") => {
                "a quota of this account is used up; raise it in Service Quotas, or ask for less"
            }
            "OperationNotPermitted" => "if it is protected in AWS and this is meant, lift the protection there",
            _ => return None,
        };
        Some(Diagnostic::new(self.cause(), cure))
    }

    pub fn into_error(self) -> anyhow::Error {
        let Self { action, code, message } = &self;
        match code.as_str() {
            // AWS's message is left out, because it may quote the request with its session token.
            code if BAD_KEYS.contains(&code) => BadInput::new(
                format!("AWS does not accept the credentials ({code})"),
                "check or renew the keys in the AWS_* variables or the profile, and check this machine's clock",
            )
            .into(),
            "UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException" => BadInput::new(
                format!("AWS does not allow {action}: {}", message.split(" Encoded auth").next().unwrap_or_default()),
                "allow these credentials the actions that docs/aws.md lists",
            )
            .into(),
            _ => self.into(),
        }
    }
}
