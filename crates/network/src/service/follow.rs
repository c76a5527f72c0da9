//! Keeps a local copy of the API's pods, namespaces and policies.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, anyhow};
use kubestead_k8s::{self as k8s, Namespace, NetworkPolicy};
use kubestead_kubeapi::{Client, Mirror, ObjectKey, Update, refusal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::calls::Claim;
use crate::policy::{Labels, Pod, Policy, World};

const POLICIES: &str = "/apis/networking.k8s.io/v1";
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Picture {
    pub world: World,
    /// A counter that rises with each change to the picture.
    pub revision: u64,
    pub isolate: bool,
    has_namespaces: bool,
    has_policies: bool,
    /// Whether `world` has the pods of every node, or only of this one. It is `None` until the first list of pods
    /// arrives.
    has_all_pods: Option<bool>,
    /// The connection that the watches use. If there is none, the error gives the reason and whether that is a missing
    /// permission. Setting this to `None` makes the follower reconnect.
    pub source: Option<Result<Client, (String, bool)>>,
}

impl Picture {
    /// Returns whether other nodes' pods are needed. They do not matter while nothing is restricted, which spares a
    /// large cluster from sending every pod to every node.
    fn needs_all_pods(&self) -> bool {
        self.isolate || !self.world.policies.is_empty()
    }

    pub fn is_whole(&self) -> bool {
        self.has_namespaces && self.has_policies && self.has_all_pods.is_some_and(|all| all || !self.needs_all_pods())
    }

    pub fn pod(&self, claim: &Claim) -> Option<&Pod> {
        self.world.pods.get(&claim.key()).filter(|pod| pod.uid == claim.uid)
    }
}

/// One namespace and its policies, as the API has them at this moment.
pub(super) struct Fresh {
    name: String,
    labels: Option<Labels>,
    policies: BTreeMap<ObjectKey, Policy>,
}

fn namespaces(query: &str) -> Mirror<Namespace, Labels> {
    Mirror::new(format!("/api/v1/namespaces{query}"), |namespace: &Namespace| Some(Labels::of(&namespace.metadata)))
}

impl Fresh {
    pub async fn read(client: &Client, name: &str) -> Result<Self> {
        let mut own = namespaces(&format!("?fieldSelector=metadata.name%3D{name}"));
        let mut policies = Mirror::new(format!("{POLICIES}/namespaces/{name}/networkpolicies"), Policy::read);
        let (own, policies) = tokio::try_join!(own.list(client), policies.list(client))?;
        Ok(Self { name: name.into(), labels: own.into_values().next(), policies })
    }

    pub fn is_in(&self, world: &World) -> bool {
        let known = world
            .policies
            .range((self.name.clone(), String::new())..)
            .take_while(|((namespace, _), _)| *namespace == self.name);
        world.namespaces.get(&(String::new(), self.name.clone())) == self.labels.as_ref() && known.eq(&self.policies)
    }
}

struct Follower<'a> {
    picture: &'a watch::Sender<Picture>,
    namespaces: Mirror<Namespace, Labels>,
    policies: Mirror<NetworkPolicy, Policy>,
    own_pods: Mirror<k8s::Pod, Pod>,
    all_pods: Mirror<k8s::Pod, Pod>,
}

impl Follower<'_> {
    async fn follow(&mut self, client: &Client) -> Result<Infallible> {
        let Self { picture, namespaces, policies, own_pods, all_pods } = self;
        macro_rules! take {
            ($field:ident, $flag:ident = $value:expr) => {
                |update: Update<_>| {
                    picture.send_if_modified(|picture| {
                        let is_first = picture.$flag != $value;
                        picture.$flag = $value;
                        let changed = update.put_into(&mut picture.world.$field) || is_first;
                        picture.revision += u64::from(changed);
                        changed
                    });
                }
            };
        }
        let pods = async {
            let mut seen = picture.subscribe();
            seen.wait_for(|picture| picture.has_policies).await.map(drop)?;
            let widens = async {
                seen.wait_for(|picture| picture.needs_all_pods() || picture.has_all_pods == Some(true)).await.map(drop)
            };
            tokio::select! {
                biased;
                widened = widens => widened?,
                failed = own_pods.follow(client, take!(pods, has_all_pods = Some(false))) => return failed,
            }
            all_pods.follow(client, take!(pods, has_all_pods = Some(true))).await
        };
        tokio::select! {
            failed = namespaces.follow(client, take!(namespaces, has_namespaces = true)) => failed,
            failed = policies.follow(client, take!(policies, has_policies = true)) => failed,
            failed = pods => failed,
        }
    }
}

/// Keeps the picture up to date, and reconnects after any failure. While the API is unreachable, the picture keeps its
/// last contents.
pub(super) async fn for_ever<F: Future<Output = Result<Client>>>(
    picture: &watch::Sender<Picture>,
    node: &str,
    connect: impl Fn() -> F,
) -> Infallible {
    let mut follower = Follower {
        picture,
        namespaces: namespaces(""),
        policies: Mirror::new(format!("{POLICIES}/networkpolicies"), Policy::read),
        own_pods: Mirror::new(format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"), Pod::read),
        all_pods: Mirror::new("/api/v1/pods", Pod::read),
    };
    let mut failing_since = Instant::now();
    loop {
        let started = Instant::now();
        let Err(error) = async {
            let client = connect().await?;
            picture.send_modify(|picture| picture.source = Some(Ok(client.clone())));
            let mut seen = picture.subscribe();
            let expired = async { drop(seen.wait_for(|picture| picture.source.is_none()).await) };
            tokio::select! {
                failed = follower.follow(&client) => failed,
                () = expired => Err(anyhow!("its credentials have expired")),
            }
        }
        .await;
        picture.send_modify(|picture| picture.source = Some(Err((format!("{error:#}"), refusal(&error) == Some(403)))));
        if started.elapsed() > LAST_RETRY {
            failing_since = Instant::now();
        }
        sleep((failing_since.elapsed() / 30).clamp(FIRST_RETRY, LAST_RETRY)).await;
    }
}
