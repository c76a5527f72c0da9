//! A loopback web server with the layout of upstream's download servers, which a test cannot reach.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard};

use flate2::Compression;
use flate2::write::GzEncoder;
use kubestead_spec::Digest;

#[derive(Default)]
pub struct MirrorState {
    /// The content of each file that is served, keyed by `<host>/<path>`.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Files whose next download breaks off half way.
    pub flaky: Vec<String>,
    pub requests: Vec<String>,
}

pub struct Mirror {
    pub url: String,
    state: Arc<Mutex<MirrorState>>,
}

fn answer(state: &Mutex<MirrorState>, mut stream: std::net::TcpStream) -> std::io::Result<()> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default().trim_start_matches('/');
    let mut state = state.lock().unwrap();
    state.requests.push(path.to_owned());
    let broken = state.flaky.extract_if(.., |file| file == path).count() > 0;
    let body = state.files.get(path).cloned();
    drop(state);
    let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(&body[..if broken { body.len() / 2 } else { body.len() }])
}

fn tarball(folder: &str, names: &[&str], binary: &dyn Fn(&str) -> Vec<u8>) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
    for (name, content) in names.iter().map(|name| (*name, binary(name))).chain([("README.md", b"words".to_vec())]) {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, format!("{folder}{name}"), content.as_slice()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

impl Mirror {
    /// Publishes a Kubernetes release as the newest of its minor, and the projects that go with it.
    /// `binary` returns the content of each program.
    pub fn with_release(kubernetes: &str, etcd: &str, binary: impl Fn(&str) -> Vec<u8>) -> Self {
        let arch = kubestead_spec::lock::Arch::OURS;
        let minor = kubernetes.rsplit_once('.').unwrap().0;
        let mut files = BTreeMap::from([(
            format!("dl.k8s.io/release/stable-{minor}.txt"),
            format!("v{kubernetes}\n").into_bytes(),
        )]);
        for name in ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"]
        {
            let path = format!("dl.k8s.io/release/v{kubernetes}/bin/linux/{arch}/{name}");
            let content = binary(name);
            files.extend([(format!("{path}.sha256"), Digest::of(&content).to_string().into_bytes()), (path, content)]);
        }
        let mut release = |repository: &str, version: &str, file: &str, checksums: &str, content: Vec<u8>| {
            let folder = format!("github.com/{repository}/releases/download/v{version}");
            let file = file.replace('V', version).replace('A', &arch.to_string());
            let lines = format!("{}  another-file\n{}  {file}\n", Digest::of(b""), Digest::of(&content));
            let signed =
                format!("-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n{lines}-----BEGIN PGP SIGNATURE-----\n");
            let text = if file.starts_with("runc") { signed } else { lines };
            files.extend([
                (format!("{folder}/{}", checksums.replace('*', &file)), text.into_bytes()),
                (format!("{folder}/{file}"), content),
            ]);
        };
        let pack = |folder: &str, names: &[&str]| tarball(folder, names, &binary);
        release(
            "etcd-io/etcd",
            etcd,
            "etcd-vV-linux-A.tar.gz",
            "SHA256SUMS",
            pack(&format!("etcd-v{etcd}-linux-{arch}/"), &["etcd", "etcdctl", "etcdutl"]),
        );
        release(
            "containerd/containerd",
            "2.1.5",
            "containerd-static-V-linux-A.tar.gz",
            "*.sha256sum",
            pack("bin/", &["containerd", "containerd-shim-runc-v2", "ctr"]),
        );
        release("opencontainers/runc", "1.3.3", "runc.A", "runc.sha256sum", binary("runc"));
        release(
            "containernetworking/plugins",
            "1.8.0",
            "cni-plugins-linux-A-vV.tgz",
            "*.sha256",
            pack("./", kubestead_spec::layout::CNI_PLUGINS),
        );
        release("coredns/coredns", "1.12.1", "coredns_V_linux_A.tgz", "*.sha256", pack("", &["coredns"]));
        release(
            "kubernetes-sigs/cri-tools",
            &format!("{minor}.0"),
            "crictl-vV-linux-A.tar.gz",
            "*.sha256",
            pack("", &["crictl"]),
        );

        let helm = format!("get.helm.sh/helm-v4.0.5-linux-{arch}.tar.gz");
        let crio = format!("storage.googleapis.com/cri-o/artifacts/cri-o.{arch}.v{minor}.2.tar.gz");
        for (path, content) in [
            (helm, pack(&format!("linux-{arch}/"), &["helm"])),
            (crio, pack("cri-o/bin/", &["crio", "conmon", "pinns", "crun"])),
        ] {
            let line = format!("{}  {}\n", Digest::of(&content), path.rsplit('/').next().unwrap());
            files.extend([(format!("{path}.sha256sum"), line.into_bytes()), (path, content)]);
        }

        Self::serving(files)
    }

    /// Starts a server for arbitrary files, which are keyed by their paths.
    pub fn serving(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(MirrorState { files, ..MirrorState::default() }));
        let url = format!("http://{}", listener.local_addr().unwrap());
        let served = state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = served.clone();
                std::thread::spawn(move || answer(&state, stream));
            }
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, MirrorState> {
        self.state.lock().unwrap()
    }
}
