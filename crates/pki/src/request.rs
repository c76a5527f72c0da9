//! Certificate signing requests, as kubelets and joining machines make them.

use std::net::Ipv4Addr;

use kubestead_spec::PublicKey;
use rcgen::{CertificateParams, DistinguishedName, DnType};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

use crate::{Error, Key, Result};

/// The whole content of a certificate signing request. `parse` refuses a request that holds anything more.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SigningRequest {
    pub user: String,
    pub groups: Vec<String>,
    pub names: Vec<String>,
    pub addresses: Vec<Ipv4Addr>,
    pub key: PublicKey,
}

impl SigningRequest {
    /// Makes a certificate signing request and returns it in PEM. Each item of `serves` is a DNS name or an IP address.
    pub fn make(key: &Key, user: &str, group: &str, serves: &[String]) -> Result<String> {
        let mut params = CertificateParams::new(serves)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, group);
        params.distinguished_name.push(DnType::CommonName, user);
        Ok(params.serialize_request(&key.pair)?.pem()?)
    }

    /// Parses a request in PEM, and checks by its signature that the requester holds the private key.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let unreadable = || Error::Request("is not PKCS #10 in PEM");
        // Only one PEM block is allowed. With several, a signer might read a different request from the one checked
        // here.
        let Ok([block]) = <[_; 1]>::try_from(pem::parse_many(pem).unwrap_or_default()) else {
            return Err(unreadable());
        };
        let Ok((&[], request)) = X509CertificationRequest::from_der(block.contents()) else { return Err(unreadable()) };
        request.verify_signature().map_err(|_| Error::Request("is not signed by its own key"))?;

        let info = &request.certification_request_info;
        let users: Vec<&str> = info.subject.iter_common_name().filter_map(|name| name.as_str().ok()).collect();
        let groups: Vec<String> =
            info.subject.iter_organization().filter_map(|group| Some(group.as_str().ok()?.into())).collect();
        let ([user], true) = (users.as_slice(), info.subject.iter_attributes().count() == 1 + groups.len()) else {
            return Err(Error::Request("has more or less in its subject than one name and its groups"));
        };
        let mut names = Vec::new();
        let mut addresses = Vec::new();
        let more = || Error::Request("asks for more than DNS names and IPv4 addresses");
        if info.attributes().len() > usize::from(request.requested_extensions().is_some()) {
            return Err(more());
        }
        for extension in request.requested_extensions().into_iter().flatten() {
            let ParsedExtension::SubjectAlternativeName(alternatives) = extension else { return Err(more()) };
            for name in &alternatives.general_names {
                match name {
                    GeneralName::DNSName(name) => names.push((*name).to_owned()),
                    GeneralName::IPAddress(bytes) => {
                        addresses.push(<[u8; 4]>::try_from(*bytes).map_err(|_| more())?.into())
                    }
                    _ => return Err(more()),
                }
            }
        }
        Ok(Self { user: (*user).into(), groups, names, addresses, key: Key::public_from_der(info.subject_pki.raw) })
    }
}
