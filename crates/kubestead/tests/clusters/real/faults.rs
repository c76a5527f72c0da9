//! A sample of the fault matrix, from the operations that take least time. `scripts/faults` runs it all.

use kubestead_testkit::faults::{Matrix, Operation, table};
use kubestead_testkit::{prefetch, turn};

#[test]
#[ignore = "needs containers"]
fn a_sample_of_the_matrix_passes() {
    prefetch::releases(&["1.33.4"]);
    let _turn = turn();
    let operations = vec![Operation::Create, Operation::Replace, Operation::Destroy];
    let rows = Matrix { operations, seed: 1, sample: Some(3), suspend_at: None }.run(crate::program().as_ref());
    assert!(rows.iter().all(|row| !row.has_failed()) && rows.iter().any(|row| row.has_struck()), "{}", table(&rows));
}
