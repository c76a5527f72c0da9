//! Checks that the provider can carry out the rollout strategy.

use super::faults::Faults;
use crate::cluster::{Cluster, Strategy};

pub(super) fn validate(cluster: &Cluster, faults: &mut Faults) {
    let pools = cluster.spec.pools.iter().enumerate();
    let set = pools.map(|(index, pool)| (format!("spec.pools.{index}"), pool.rollout.strategy));
    for (path, strategy) in set.chain([("spec".into(), Some(cluster.spec.rollout.strategy))]) {
        if strategy == Some(Strategy::Replace) && cluster.spec.provider.borrows() {
            let cure = "use inPlace; or add other hosts to the pool and take the old ones out, which leaves them blank";
            faults.add(
                format!("{path}.rollout.strategy"),
                "this provider makes no machines to replace yours with",
                cure,
            );
        }
    }
}
