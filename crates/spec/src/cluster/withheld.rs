//! The parts of a cluster file that are not published, because people put passwords and tokens into them.

use super::Cluster;

impl Cluster {
    /// Returns the file without the commands of `prepare` and without the inline values of charts.
    pub fn without_private_parts(&self) -> Self {
        let mut cluster = self.clone();
        let spec = &mut cluster.spec;
        spec.prepare.clear();
        spec.control_plane.prepare.clear();
        for pool in &mut spec.pools {
            pool.prepare.clear();
        }
        for chart in spec.addons.iter_mut().filter_map(|addon| addon.helm.as_mut()).chain(&mut spec.network.helm) {
            chart.values.clear();
        }
        cluster
    }
}
