//! Tests whether an address leads to a ready API server of the cluster.

use std::time::Duration;

use anyhow::{Result, anyhow};
use kubestead_spec::Endpoint;
use kubestead_spec::layout::port;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::{Client, Credential, SERVER_NAME, plainly};

const ANSWER: Duration = Duration::from_secs(4);

async fn ask(address: &Endpoint, name: &str, trust: &str, credential: &Credential) -> Result<()> {
    let stream = TcpStream::connect((address.host.as_str(), address.port.unwrap_or(port::API))).await?;
    let opened = Client::open_at(stream, name, trust, credential).await;
    let client = opened.map_err(|error| anyhow!("what listens there is not this cluster's API: {}", plainly(error)))?;
    match client.text("/readyz").await {
        Ok(_) => Ok(()),
        Err(error) => Err(anyhow!("the server there is not ready: {error:#}")),
    }
}

/// Connects to an address as a kubeconfig's user would, and fails unless a ready API server of the cluster answers.
/// `own_chain` is the user's own certificate for the API with its chain, if there is one.
pub async fn try_address(
    address: &Endpoint,
    trust: &str,
    own_chain: Option<&str>,
    credential: &Credential,
) -> Result<()> {
    let attempt = async {
        let with_own = format!("{trust}\n{}", own_chain.unwrap_or_default());
        let by_name = ask(address, &address.host, &with_own, credential).await;
        // The chain may lack its issuer. The server then proves itself with its certificate from the cluster's CA.
        if by_name.is_err() && own_chain.is_some() {
            return ask(address, SERVER_NAME, trust, credential).await;
        }
        by_name
    };
    timeout(ANSWER, attempt).await.map_err(|_| anyhow!("no answer within {} s", ANSWER.as_secs()))?
}

#[cfg(test)]
mod tests {
    use kubestead_pki::{Key, Profile, Secrets};
    use kubestead_spec::node::Authority;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn neither_a_closed_port_nor_another_program_passes_for_the_api() {
        let now = std::time::SystemTime::now().try_into().unwrap();
        let secrets = Secrets::generate(&"demo".parse().unwrap(), now).unwrap();
        let key = Key::generate().unwrap();
        let signer = secrets.signer(Authority::Kubernetes).unwrap();
        let certificate = signer.sign(&Profile::client("me", None), &key.public(), now, ANSWER * 900).unwrap();
        let credential = Credential { certificate, key: key.pem().clone() };
        let trust = secrets.trust(Authority::Kubernetes);

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address: Endpoint = listener.local_addr().unwrap().to_string().parse().unwrap();
        let hang_up = async move { drop(listener.accept().await) };
        let (outcome, ()) = tokio::join!(try_address(&address, &trust, None, &credential), hang_up);
        let said = outcome.unwrap_err().to_string();
        assert!(said.starts_with("what listens there is not this cluster's API: "), "{said}");

        let said = try_address(&address, &trust, None, &credential).await.unwrap_err().to_string();
        assert!(said.starts_with("Connection refused"), "{said}");
    }
}
