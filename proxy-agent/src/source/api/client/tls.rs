//! TLS, with the certificates that Go takes and rustls by itself does not.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::client::ConfigExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::credentials::Credentials;
use super::kubeconfig::Access;
use super::proxy::{address, unbracket};

/// Pods reach every API server by this name, so each has it in its certificate.
const SERVICE_NAME: &str = "kubernetes.default.svc";

pub fn configure(
    mut config: kube::Config,
    access: &Access,
    credentials: &Credentials,
) -> Result<ClientConfig> {
    let roots = (credentials.authority.as_deref())
        .filter(|_| !config.accept_invalid_certs)
        .map(|pem| certificates(pem).context("certificate-authority"))
        .transpose()?;
    if roots.is_some()
        || config.accept_invalid_certs
        || config.cluster_url.scheme_str() == Some("http")
    {
        // The machine's own authorities are not needed then, and an image may have none.
        config.root_cert = Some(vec![]);
    }
    let mut tls = config.rustls_client_config()?;
    let provider = tls.crypto_provider().clone();
    if let Some(pem) = &credentials.certificate {
        let identity = identity(pem, credentials.key.as_deref(), &provider)?;
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    if let Some(roots) = roots {
        let hosts = access.servers.iter().filter_map(|it| it.host());
        let hosts = hosts.chain([&*access.cluster.tls_server_name]);
        let configured = hosts.filter_map(|host| address(unbracket(host))).collect();
        let verifier =
            Verifier::new(roots, configured, provider).context("certificate-authority")?;
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(tls)
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    ensure!(!all.is_empty(), "it holds no certificate in PEM");
    Ok(all)
}

/// rustls's own check of the pair parses the certificate, and so refuses X.509 v1.
fn identity(pem: &str, key: Option<&str>, provider: &CryptoProvider) -> Result<CertifiedKey> {
    let chain = certificates(pem).context("client-certificate")?;
    let key = key.context("a client-certificate needs a client-key")?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .context("client-key: it holds no unencrypted key in PEM")?;
    let key = provider.key_provider.load_private_key(key).context(
        "client-key: it must be RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519",
    )?;
    let is_certified = |public: &[u8]| chain[0].windows(public.len()).any(|part| part == public);
    ensure!(
        key.public_key().is_none_or(|public| is_certified(&public)),
        "the client-key does not belong to the client-certificate"
    );
    Ok(CertifiedKey::new(chain, key))
}

/// Also takes a server whose certificate is itself one of the authorities, and a learnt one whose
/// certificate has the Service's name in place of its address.
#[derive(Debug)]
struct Verifier {
    roots: Vec<CertificateDer<'static>>,
    configured: Vec<IpAddr>,
    usual: Arc<WebPkiServerVerifier>,
}

impl Verifier {
    fn new(
        roots: Vec<CertificateDer<'static>>,
        configured: Vec<IpAddr>,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let usual = WebPkiServerVerifier::builder_with_provider(store.into(), provider).build()?;
        Ok(Self {
            roots,
            configured,
            usual,
        })
    }

    fn is_learnt(&self, name: &ServerName) -> bool {
        address(&name.to_str()).is_some_and(|it| !self.configured.contains(&it))
    }

    fn verify(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match (self.usual).verify_server_cert(server, intermediates, name, ocsp, now) {
            // webpki has checked the dates before it gets to this.
            Err(Error::InvalidCertificate(CertificateError::Other(cause)))
                if matches!(
                    cause.0.downcast_ref(),
                    Some(webpki::Error::CaUsedAsEndEntity)
                ) && self.roots.contains(server) =>
            {
                verify_server_name(&server.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify = |name: &ServerName| self.verify(server, intermediates, name, ocsp, now);
        match ServerName::try_from(SERVICE_NAME) {
            Ok(service) if self.is_learnt(name) => {
                verify(name).or_else(|error| verify(&service).or(Err(error)))
            }
            _ => verify(name),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual
            .verify_tls12_signature(message, server, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual
            .verify_tls13_signature(message, server, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use super::*;

    /// A key and an authority's certificate for the name `api` and the Service's, good for a day, in one text.
    fn self_signed() -> String {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -days 1 \
                         -subj /CN=api -addext subjectAltName=DNS:api,DNS:kubernetes.default.svc";
        let made = Command::new("openssl")
            .args(arguments.split_whitespace())
            .output();
        String::from_utf8(made.unwrap().stdout).unwrap()
    }

    fn provider() -> Arc<CryptoProvider> {
        let mut config = kube::Config::new(hyper::Uri::default());
        config.root_cert = Some(vec![]);
        let tls = config.rustls_client_config().unwrap();
        tls.crypto_provider().clone()
    }

    #[test]
    fn a_server_may_be_its_own_authority_under_its_name_and_in_its_time() {
        let [ours, other] = [(); 2].map(|()| certificates(&self_signed()).unwrap());
        let verifier = Verifier::new(ours.clone(), vec![[10, 0, 0, 1].into()], provider()).unwrap();
        let accepts = |server, name: &'static str, days: u64| {
            let then = Duration::from_secs(UnixTime::now().as_secs() + days * 86_400);
            let (name, then) = (name.try_into().unwrap(), UnixTime::since_unix_epoch(then));
            let verdict = verifier.verify_server_cert(server, &[], &name, &[], then);
            verdict.is_ok()
        };
        assert!(accepts(&ours[0], "api", 0));
        assert!(!accepts(&ours[0], "elsewhere", 0));
        assert!(!accepts(&ours[0], "api", 2));
        assert!(!accepts(&other[0], "api", 0));

        let (configured, learnt) = ("10.0.0.1", "10.0.0.2");
        assert!(accepts(&ours[0], learnt, 0));
        assert!(!accepts(&ours[0], configured, 0));
        assert!(!accepts(&other[0], learnt, 0));
    }

    #[test]
    fn a_half_renewed_pair_is_refused() {
        let (old, new) = (self_signed(), self_signed());
        assert!(identity(&new, Some(&new), &provider()).is_ok());
        let error = identity(&new, Some(&old), &provider()).unwrap_err();
        assert!(error.to_string().contains("does not belong"), "{error}");
    }
}
