//! Clusters on the user's own hosts that lose hosts, and move.

use kubestead_testkit::{Suite, scenario_test, scenarios};

use crate::real::borrowed::{Site, moving, running, site};

scenario_test! { #[ignore = "long"] hosts_leave_and_members_move = suite }

fn suite() -> Suite<Site> {
    scenarios! { Suite::in_turn(site::build) =>
        moving::a_host_leaves_for_a_second_cluster_and_a_dead_one_is_forgotten,
        running::three_members_outlast_killed_runs_and_a_move,
    }
}
