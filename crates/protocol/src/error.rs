//! The ways in which a call to an agent fails.

use crate::VERSION;
use crate::holder::Holder;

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
    /// The request needs the lease, which another run holds or has held since the caller did.
    #[error("the cluster is being changed by {0}")]
    Held(Holder),
    #[error("the relay is silent")]
    SilentRelay,
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Key(#[from] kubestead_pki::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
