//! Clusters on the user's own hosts that lose hosts, and move.

use kubestead_testkit::{Suite, scenario_test, scenarios};

use crate::real::borrowed::{BorrowedHosts, moving, running, set_up};

scenario_test! { #[ignore = "long"] hosts_leave_and_members_move = suite }

fn suite() -> Suite<BorrowedHosts> {
    scenarios! { Suite::in_turn(set_up::build) =>
        moving::a_host_leaves_for_a_second_cluster_and_a_dead_one_is_forgotten,
        running::three_members_outlast_killed_runs_and_a_move,
    }
}
