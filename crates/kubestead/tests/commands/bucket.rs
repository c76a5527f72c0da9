//! The bucket, against a real server on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::Command;

use kubestead_backup::Bucket;
use kubestead_spec::Secret;
use kubestead_spec::backup::BucketSpec;
use kubestead_spec::node::Login;
use kubestead_testkit::{Background, s3};

#[tokio::test]
#[ignore = "needs seaweedfs"]
async fn real_s3_keeps_a_file_of_several_parts_and_names_a_wrong_key() {
    let folder = tempfile::tempdir().unwrap();
    let ports = [(); 8]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port());
    let _server = Background::start(
        Command::new("sh").args(["-c", &s3::server("weed", "127.0.0.1", &ports)]).current_dir(&folder),
    );
    let endpoint = format!("http://127.0.0.1:{}", ports[0]);
    s3::make_bucket(&endpoint);
    let bucket = |folder: &str, password: &str| {
        let login = Login { username: s3::LOGIN[0].into(), password: Secret::new(password) };
        let endpoint = endpoint.clone();
        let bucket = s3::BUCKET.into();
        let region = "us-east-1".into();
        Bucket::new(&BucketSpec {
            endpoint,
            bucket,
            region,
            path_style: true,
            folder: folder.into(),
            login,
            trust: None,
        })
        .unwrap()
    };

    let ours = bucket("a/demo/", s3::LOGIN[1]);
    let key = "one/20260102T030405Z-manual.tar.gz.age";
    let content = (0..1_700_000u64).flat_map(u64::to_le_bytes).collect::<Vec<u8>>();
    let [sent, back] = ["sent", "back"].map(|name| folder.path().join(name));
    fs::write(&sent, &content).unwrap();
    ours.put(key, &File::open(&sent).unwrap()).await.unwrap();
    ours.put("one/notes.txt", &File::open(folder.path().join("log")).unwrap()).await.unwrap();
    let listed = ours.list("").await.unwrap();
    assert_eq!(
        listed.iter().map(|(key, file)| (key.as_str(), file.size)).collect::<Vec<_>>(),
        [(key, content.len() as u64)]
    );
    assert_eq!(bucket("a/demo-2/", s3::LOGIN[1]).list("").await.unwrap(), []);
    ours.get(key, &File::create(&back).unwrap()).await.unwrap();
    assert!(fs::read(back).unwrap() == content);

    ours.try_out().await.unwrap();
    assert!(bucket("a/demo/", "wrong").try_out().await.unwrap_err().to_string().contains("SignatureDoesNotMatch"));
    let refusal = format!("{:#}", bucket("a/demo/", "wrong").delete(key).await.unwrap_err());
    assert!(refusal.contains("SignatureDoesNotMatch") && !refusal.contains("X-Amz"), "{refusal}");
    ours.delete(key).await.unwrap();
    assert_eq!(ours.list("").await.unwrap(), []);
}
