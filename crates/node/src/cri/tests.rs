//! The client against a made-up runtime.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use hyper::Response;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::service::service_fn;
use kubestead_spec::{Locked, layout};

use super::messages::{
    Id, ImageStatusResponse, ListPodSandboxResponse, PodSandbox, PodSandboxMetadata, RunPodSandboxRequest,
    RuntimeCondition, RuntimeStatus,
};
use super::sandbox::{NAME, Setting};
use super::*;

const UNIMPLEMENTED: u32 = 12;

#[derive(Default)]
struct Runtime {
    lacks_image: bool,
    fails_to_start: bool,
    /// The calls that change something.
    changes: Mutex<Vec<String>>,
}

impl Runtime {
    fn answer(&self, method: &str, request: &[u8]) -> Result<Bytes, (u32, &'static str)> {
        let sandbox = |id: &str, uid: &str| PodSandbox {
            id: id.into(),
            metadata: Some(PodSandboxMetadata { uid: uid.into(), ..Default::default() }),
        };
        match method {
            "Status" => {
                let ready = RuntimeCondition { kind: "RuntimeReady".into(), status: true, message: String::new() };
                let info = [("config".to_owned(), r#"{"sandboxImage": "theirs"}"#.to_owned())].into();
                Ok(frame(&StatusResponse { status: Some(RuntimeStatus { conditions: vec![ready] }), info }))
            }
            "ListPodSandbox" => {
                Ok(frame(&ListPodSandboxResponse { items: vec![sandbox("left", NAME), sandbox("users", "1234")] }))
            }
            "ImageStatus" => Ok(frame(&ImageStatusResponse { image: (!self.lacks_image).then(Id::default) })),
            "RunPodSandbox" if self.fails_to_start => {
                Err((2, "task %220123456789abcdef0123456789abcdef%22: runc is 100%25 gone"))
            }
            "RunPodSandbox" => {
                let linux = RunPodSandboxRequest::decode(request).unwrap().config.unwrap().linux.unwrap();
                self.changes.locked().push(format!("run in {}", linux.cgroup_parent));
                Ok(frame(&Id { id: "new".into() }))
            }
            // The kubelet has been quicker.
            "StopPodSandbox" => Err((NOT_FOUND, "it is gone")),
            "RemovePodSandbox" => {
                self.changes.locked().push(format!("remove {}", Id::decode(request).unwrap().id));
                Ok(frame(&()))
            }
            _ => Err((UNIMPLEMENTED, "unknown method")),
        }
    }

    /// Runs the proof, and returns its error and the changes that it has made.
    async fn prove(self, image: Option<&str>) -> (Option<String>, String) {
        let runtime = Arc::new(self);
        let served = runtime.clone();
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let runtime = served.clone();
            async move {
                let method = request.uri().path().rsplit('/').next().unwrap().to_owned();
                let body = request.into_body().collect().await.unwrap().to_bytes();
                let mut headers = HeaderMap::new();
                let mut trailers = None;
                let message = match runtime.answer(&method, &body[PREFIX..]) {
                    Ok(message) => {
                        trailers.insert(HeaderMap::new()).insert("grpc-status", HeaderValue::from(OK));
                        message
                    }
                    Err((code, message)) => {
                        headers.insert("grpc-status", HeaderValue::from(code));
                        headers.insert("grpc-message", HeaderValue::from_static(message));
                        Bytes::new()
                    }
                };
                let trailers = std::future::ready(trailers.map(Ok::<HeaderMap, Infallible>));
                let mut response = Response::new(Full::new(message).with_trailers(trailers));
                *response.headers_mut() = headers;
                Ok::<_, Infallible>(response)
            }
        });
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(theirs), service));
        let mut client = Client::over(ours).await.unwrap();
        let proof = client.prove(&Setting { image, uses_systemd: true, logs: Path::new("/logs") }).await;
        let changes = runtime.changes.locked().join(", ");
        (proof.err().map(|error| error.to_string()), changes)
    }
}

#[tokio::test]
async fn a_sandbox_is_run_and_removed_after_what_an_earlier_call_has_left() {
    for image in [Some(layout::SANDBOX_IMAGE), None] {
        let changes = "remove left, run in system.slice, remove new".to_owned();
        assert_eq!(Runtime::default().prove(image).await, (None, changes));
    }
}

#[tokio::test]
async fn nothing_is_pulled_and_only_our_own_image_is_missed() {
    let lacking = || Runtime { lacks_image: true, ..Runtime::default() };
    assert_eq!(lacking().prove(None).await, (None, "remove left".to_owned()));
    let (error, _) = lacking().prove(Some(layout::SANDBOX_IMAGE)).await;
    assert_eq!(error.unwrap(), "it lacks the sandbox image localhost/kubestead/sandbox:1");
}

#[tokio::test]
async fn a_failure_is_in_the_runtimes_words_without_its_ids() {
    let (error, _) = Runtime { fails_to_start: true, ..Runtime::default() }.prove(None).await;
    assert_eq!(error.unwrap(), r#"task "ID": runc is 100% gone"#);
}
