//! A minimal HTTP server and client for the AWS stand-in.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use aws_lc_rs::hmac;
use kubestead_spec::Digest;

pub type Fields = BTreeMap<String, String>;

pub struct Request {
    pub method: String,
    pub target: String,
    /// The request's headers, keyed by their names in lower case.
    pub headers: Fields,
    pub body: String,
}

pub fn decode(form: &str) -> Fields {
    form_urlencoded::parse(form.as_bytes()).into_owned().collect()
}

pub fn encode(fields: &Fields) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    let escape = |byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    let pairs = fields.iter().map(|(key, value)| format!("{key}={}", value.bytes().map(escape).collect::<String>()));
    pairs.collect::<Vec<_>>().join("&")
}

impl Request {
    /// Reads one request. Returns `None` once the client has closed the connection.
    pub fn read(stream: &mut BufReader<TcpStream>) -> Option<Self> {
        let mut lines = stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let header =
            |line: String| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().into()));
        let headers: Fields = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).ok()?;
        let mut words = first.split(' ').map(str::to_owned);
        Some(Self { method: words.next()?, target: words.next()?, headers, body: String::from_utf8(body).ok()? })
    }

    /// Returns the access key ID, the region and the service if the request's signature is right. This check shares no
    /// code with the signer under test.
    pub fn signer(&self, secret: &str) -> Option<[String; 3]> {
        let authorization = self.headers.get("authorization")?;
        let part = |name: &str| authorization.split_once(name)?.1.split(',').next();
        let (key, scope) = part("Credential=")?.split_once('/')?;
        let signed = part("SignedHeaders=")?;
        let (path, query) = self.target.split_once('?').unwrap_or((&self.target, ""));
        let headers = signed.split(';').map(|name| Some(format!("{name}:{}\n", self.headers.get(name)?)));
        let headers = headers.collect::<Option<String>>()?;
        let query = encode(&decode(query));
        let canonical =
            format!("{}\n{path}\n{query}\n{headers}\n{signed}\n{}", self.method, Digest::of(self.body.as_bytes()));
        let text = format!(
            "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
            self.headers.get("x-amz-date")?,
            Digest::of(canonical.as_bytes())
        );
        let mac = |key: Vec<u8>, data: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), data.as_bytes()).as_ref().to_vec()
        };
        let signature = scope.split('/').chain([text.as_str()]).fold(format!("AWS4{secret}").into_bytes(), mac);
        let is_right = hex::encode(signature) == part("Signature=")? && signed.split(';').any(|name| name == "host");
        let scope: Vec<&str> = scope.split('/').collect();
        is_right.then(|| [key, scope[1], scope[2]].map(str::to_owned))
    }
}

/// Sends a request to moto, which takes the region and the service from the signature but does not verify it.
pub fn ask_moto(port: u16, [region, service]: [&str; 2], method: &str, target: &str, body: &str) -> (u16, String) {
    let kind = if body.starts_with('<') { "xml" } else { "x-www-form-urlencoded" };
    let request = format!(
        "{method} {target} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/{kind}\r\nContent-Length: {}\r\n\
         Authorization: AWS4-HMAC-SHA256 Credential=none/20260101/{region}/{service}/aws4_request, SignedHeaders=host, Signature=0\r\n\r\n{body}",
        body.len()
    );
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    let mut stream = BufReader::new(stream);
    let answer = Request::read(&mut stream).expect("moto has gone");
    (answer.target.parse().unwrap(), answer.body)
}
