//! Chooses the availability zone of a new machine.

use std::collections::BTreeMap;

use kubestead_spec::Name;

/// Chooses the zone for `node`. `members` are the nodes of its group in the cluster file's order, and `placed` holds
/// the zones of those that have one.
///
/// A client token is idempotent only within a zone, so a repeated run must choose as the killed run did, whichever of
/// that run's machines it can see. The members therefore take the zones in turn, and the zone with the fewest members
/// is chosen only if that order is already broken.
pub fn choose<'a>(
    node: &Name,
    members: &[Name],
    placed: &BTreeMap<Name, String>,
    zones: &[&'a str],
) -> Option<&'a str> {
    let node = match node.stands_in_for() {
        Some(original) if !members.contains(node) => original,
        _ => node.clone(),
    };
    if let Some(zone) = zones.iter().find(|zone| placed.get(&node).is_some_and(|own| own == *zone)) {
        return Some(zone);
    }
    let turns: Vec<(&Name, &str)> = members.iter().zip(zones.iter().copied().cycle()).collect();
    let is_in_order = turns.iter().all(|(member, zone)| placed.get(*member).is_none_or(|own| own == zone));
    let turn = turns.iter().find(|(member, _)| is_in_order && **member == node).map(|(_, zone)| *zone);
    let count =
        |zone: &&str| members.iter().filter(|member| placed.get(*member).is_some_and(|own| own == zone)).count();
    turn.or(zones.iter().copied().min_by_key(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zone(node: &str, members: &str, placed: &[(&str, &str)]) -> Option<&'static str> {
        let members: Vec<Name> = members.split(' ').map(|name| name.parse().unwrap()).collect();
        let placed = placed.iter().map(|(name, zone)| (name.parse().unwrap(), zone.to_string())).collect();
        choose(&node.parse().unwrap(), &members, &placed, &["a", "b", "c"])
    }

    #[test]
    fn the_choice_does_not_depend_on_which_machines_show() {
        for placed in [&[][..], &[("n4", "a")], &[("n2", "b"), ("n4", "a")]] {
            assert_eq!(zone("n1", "n1 n2 n3 n4", placed), Some("a"));
            assert_eq!(zone("n3", "n1 n2 n3 n4", placed), Some("c"));
        }
    }

    #[test]
    fn a_gap_is_filled_and_a_stand_in_joins_its_node() {
        let placed = [("n1", "a"), ("n2", "b"), ("n3", "c")];
        assert_eq!(zone("n4", "n1 n3 n4", &placed), Some("b"));
        assert_eq!(zone("n3-next", "n1 n2 n3", &placed), Some("c"));
    }
}
