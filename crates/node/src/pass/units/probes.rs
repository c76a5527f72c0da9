//! Runs the units' checks.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::join_all;
use kubestead_render::{Check, Probe, Rendered};
use kubestead_spec::node::Component;

use crate::probe::Prober;

/// The first failed check of each unit that has one, with its error.
pub(super) type Failures<'a> = BTreeMap<Component, (&'a Check, String)>;

async fn error_of(prober: &Prober, probe: &Probe) -> Option<String> {
    prober.run(probe).await.err().map(|error| error.root_cause().to_string())
}

/// Runs each list of checks up to its first failure. No list waits for another, so their deadlines do not add up. A
/// probe that several lists share runs once.
pub(super) async fn first_failures<'a>(prober: &Prober, lists: &BTreeMap<Component, &'a [Check]>) -> Failures<'a> {
    // A probe starts only when a list reaches it.
    let mut runs = BTreeMap::new();
    for check in lists.values().copied().flatten() {
        runs.entry(&check.probe).or_insert_with(|| error_of(prober, &check.probe).shared());
    }
    let runs = &runs;
    let mut searches = Vec::new();
    for (&component, &checks) in lists {
        searches.push(async move {
            for check in checks {
                if let Some(why) = runs[&check.probe].clone().await {
                    return Some((component, (check, why)));
                }
            }
            None
        });
    }
    join_all(searches).await.into_iter().flatten().collect()
}

/// Returns whether etcd passes its health checks. If it does not, a stopping API server would only hang.
pub(super) async fn etcd_works(prober: &Prober, rendered: &Rendered) -> bool {
    for check in rendered.units.get(&Component::Etcd).iter().flat_map(|etcd| &etcd.health) {
        if prober.run(&check.probe).await.is_err() {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::net::UnixListener;
    use tokio::time::Instant;

    use super::*;
    use crate::Root;

    #[tokio::test(start_paused = true)]
    async fn silent_components_cost_one_deadline_together() {
        let folder = tempfile::tempdir().unwrap();
        let _silent = ["a", "b"].map(|name| UnixListener::bind(folder.path().join(name)).unwrap());
        let check = |probe| Check { what: String::new(), probe };
        let first = [check(Probe::Runtime("/a".into()))];
        let second = [check(Probe::Exists("/a".into())), check(Probe::Runtime("/b".into()))];
        let lists = BTreeMap::from([
            (Component::Containerd, first.as_slice()),
            (Component::Kubelet, second.as_slice()),
            (Component::CoreDns, &second[..1]),
        ]);
        let began = Instant::now();
        let failures = first_failures(&Prober::new(Root(folder.path().into())), &lists).await;
        assert!(began.elapsed() < Duration::from_secs(4));
        let silence = || "no answer within 3 s".to_owned();
        let expected = [(Component::Containerd, (&first[0], silence())), (Component::Kubelet, (&second[1], silence()))];
        assert_eq!(failures, BTreeMap::from(expected));
    }
}
