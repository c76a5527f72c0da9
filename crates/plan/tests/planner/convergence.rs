//! Runs that die anywhere still end in one cluster, founded once.

use kubestead_plan::Action;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::world::World;

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// Each run completes some stages, and any subset of the next.
    #[test]
    fn killed_runs_converge(
        control_plane_nodes in prop::sample::select(&[1, 3, 5][..]),
        workers in 0..3u32,
        kills in prop::collection::vec((0..6usize, any::<u8>()), 0..8),
    ) {
        let mut world = World::new(&format!("controlPlane: {{count: {control_plane_nodes}}}, pools: [{{name: web, count: {workers}}}]"));
        for (stages, subset) in kills {
            let plan = world.plan().unwrap();
            world.execute(&plan, stages);
            for (index, step) in plan.stages.get(stages).into_iter().flatten().enumerate() {
                match step.action() {
                    Action::FoundCluster => world.found(usize::from(subset) % control_plane_nodes),
                    _ if subset >> index & 1 == 1 => world.run_stage(&plan, std::slice::from_ref(step)),
                    _ => {}
                }
            }
        }
        world.converge();
        let records: Vec<_> = world.observed.reports().filter_map(|(_, report)| report.founding.as_ref()).collect();
        prop_assert!(records.len() == control_plane_nodes && records.iter().all(|record| *record == records[0]));
        prop_assert!(world.observed.reports().all(|(_, report)| report.last_generation == 1));
    }
}
