//! TLS between agents. Each side presents its identity as a raw public key (RFC 7250), and the other looks it up in the
//! roster. No certificate or clock is involved, so the connection works even when every leaf certificate has expired.

use std::net::SocketAddr;
use std::sync::Arc;

use kubestead_pki::Key;
use kubestead_spec::PublicKey;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Error, Result, Stream};

/// Returns the crypto backend that every user of rustls in the program shares.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn certified(identity: &Key) -> Result<Arc<CertifiedKey>> {
    let key = provider().key_provider.load_private_key(identity.der()?)?;
    Ok(Arc::new(CertifiedKey::new(vec![Key::public_to_der(&identity.public())?.into()], key)))
}

/// Connects to the agent that has exactly this identity.
pub async fn connect(address: SocketAddr, identity: &Key, peer: &PublicKey) -> Result<impl Stream + use<>> {
    connect_to_any(address, identity, vec![peer.clone()]).await
}

/// Connects to an agent that may present any of these identities, for example while its identity is being replaced.
pub async fn connect_to_any(address: SocketAddr, identity: &Key, peer: Vec<PublicKey>) -> Result<impl Stream + use<>> {
    Ok(connect_if(address, identity, move |key| peer.contains(key)).await?.0)
}

/// Connects to an agent whose identity `known` accepts, and also returns that identity. If `known` accepts any key, the
/// caller must find out whose key it is.
pub async fn connect_if(
    address: SocketAddr,
    identity: &Key,
    known: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Result<(TlsStream<TcpStream>, PublicKey)> {
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pins(Box::new(known))))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(identity)?)));
    config.resumption = rustls::client::Resumption::disabled();
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(address.ip().into(), stream).await?;
    let peer = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).ok_or(Error::Greeting)?;
    let peer = Key::public_from_der(peer);
    Ok((stream, peer))
}

#[derive(Clone)]
pub struct Acceptor(TlsAcceptor);

impl Acceptor {
    /// Makes an acceptor. It calls `known` at each handshake, so it follows changes to the roster.
    pub fn new(identity: &Key, known: impl Fn(&PublicKey) -> bool + Send + Sync + 'static) -> Result<Self> {
        let mut config = rustls::ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(Pins(Box::new(known))))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(identity)?)));
        config.send_tls13_tickets = 0;
        Ok(Self(Arc::new(config).into()))
    }

    /// Completes the handshake. Returns the stream, and the identity that the peer proved.
    pub async fn accept(&self, stream: TcpStream) -> Result<(impl Stream + use<>, PublicKey)> {
        stream.set_nodelay(true)?;
        let stream = self.0.accept(stream).await?;
        let peer = stream.get_ref().1.peer_certificates().and_then(<[_]>::first).ok_or(Error::Greeting)?;
        let peer = Key::public_from_der(peer);
        Ok((stream, peer))
    }
}

struct Pins(Box<dyn Fn(&PublicKey) -> bool + Send + Sync>);

impl std::fmt::Debug for Pins {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Pins")
    }
}

type Verdict<T> = std::result::Result<T, rustls::Error>;

impl Pins {
    fn check(&self, key: &CertificateDer<'_>) -> Verdict<()> {
        if self.0(&Key::public_from_der(key)) { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// Expands to the methods that the two verifier traits have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Verdict<HandshakeSignatureValid> {
            let algorithms = provider().signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ECDSA_NISTP256_SHA256]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pins {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Pins {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Verdict<ClientCertVerified> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}
