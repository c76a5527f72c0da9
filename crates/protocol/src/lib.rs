//! The agent protocol: one set of messages, over standard input and output or over pinned TLS.

mod backup;
mod channel;
mod fence;
mod messages;
mod report;
pub mod tls;

pub use backup::*;
pub use channel::{Channel, MAX_JSON, MAX_PIECE, Stream};
pub use fence::Term;
pub use messages::{
    Enrolment, EtcdCall, EtcdMember, Holder, PodQuery, PullStatus, Request, Response, RestoreCall, TakeOverCall,
};
pub use report::{
    CertificateStatus, ComponentState, ComponentStatus, Failure, NetworkStatus, Report, RestoreState, Running, Space,
    Status, Upkeep, stock_digest,
};

/// The version of the protocol. Raise it only for a change that an older peer would misread. New fields and requests do
/// not need a new version.
pub const VERSION: u32 = 1;

/// The line that `agent connect --api` prints before it starts to relay the API server's bytes.
pub const API_MARK: &str = "kubestead-api";

/// A lease that its holder has not renewed for this long is free, even if the connection lingers.
pub const LEASE_EXPIRY: std::time::Duration = std::time::Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection to the agent failed: {0}")]
    Io(#[from] std::io::Error),
    #[error("the connection to the agent was closed")]
    Closed,
    #[error("the agent did not answer within {0} s")]
    Timeout(u64),
    #[error("the other side does not speak the agent protocol")]
    Greeting,
    #[error("the other side speaks version {0} of the agent protocol, and this kubestead speaks {VERSION}")]
    Version(u32),
    #[error("a message of {0} bytes is over the limit")]
    TooLarge(usize),
    /// A message could not be encoded or decoded. The error gives no detail, because serde's message could quote a
    /// secret.
    #[error("a message was not understood; the two sides may be different releases of kubestead")]
    Malformed,
    #[error("{0}")]
    Refused(String),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Key(#[from] kubestead_pki::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
