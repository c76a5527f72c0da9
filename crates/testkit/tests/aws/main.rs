//! The AWS backend through its traits, against moto.
#![allow(clippy::unwrap_used)]

mod account;
mod credentials;
mod faults;
mod life;
mod neighbours;
mod route53;

use kubestead_testkit::aws::Moto;
use kubestead_testkit::{Suite, scenario_test, scenarios};

scenario_test! { #[ignore = "needs moto"] real_moto_a_cluster_lives_among_others = neighbour_suite }

fn neighbour_suite() -> Suite<Moto> {
    scenarios! { Suite::new(Moto::start) =>
        neighbours::look_alikes_stay,
        neighbours::borrowed_subnets_stay,
        route53::only_our_values_change,
        credentials::profiles_are_read_and_wrong_keys_are_named,
    }
}

scenario_test! { #[ignore = "needs moto"] real_moto_faults_leave_nothing_twice = fault_suite }

fn fault_suite() -> Suite<Moto> {
    scenarios! { Suite::new(Moto::start) =>
        faults::a_kill_after_every_change,
        faults::lost_answers_throttling_and_short_pages,
        faults::late_listings,
        faults::a_second_vpc_does_no_harm,
    }
}

mod soak {
    use super::*;

    scenario_test! { #[ignore = "takes minutes"] real_moto_slow_faults = suite }

    fn suite() -> Suite<Moto> {
        scenarios! { Suite::new(Moto::start) =>
            faults::all_at_once,
            faults::one_kill_in_each_run,
            faults::a_request_that_never_arrived,
        }
    }
}
