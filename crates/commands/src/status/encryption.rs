//! Whether pods' traffic between the nodes is encrypted, according to the roster that they follow.

use std::collections::BTreeMap;

use kubestead_spec::cluster::Plugin;
use kubestead_spec::roster::{Member, Roster};
use kubestead_spec::tunnel::Stage;

use super::Encryption;

pub(super) fn of(roster: &Roster) -> Encryption {
    if roster.fixed.plugin != Plugin::Builtin {
        return Encryption::Plugin;
    }
    // Two members of each kind stand for all of that kind, which spares comparing every pair.
    let mut kinds = BTreeMap::<_, Vec<&Member>>::new();
    for member in roster.members.values() {
        let stages = member.tunnel.map(|tunnel| (tunnel.stages.public, tunnel.stages.private));
        kinds.entry((member.address.is_private(), stages)).or_default().push(member);
    }
    let samples: Vec<&Member> = kinds.into_values().flat_map(|alike| alike.into_iter().take(2)).collect();
    let mut pairs = Vec::new();
    for (index, one) in samples.iter().enumerate() {
        pairs.extend(samples[..index].iter().map(|other| one.stage_with(other) >= Stage::Send));
    }
    match (pairs.contains(&true), pairs.contains(&false)) {
        (true, false) => Encryption::All,
        (true, true) => Encryption::Partial,
        (false, true) => Encryption::Off,
        (false, false) => Encryption::SingleNode,
    }
}

#[cfg(test)]
mod tests {
    use kubestead_spec::tunnel::{Stages, Tunnel, TunnelKey};
    use kubestead_spec::{Name, PublicKey};

    use super::*;

    fn between(addresses: &[&str], public: Stage, private: Stage) -> Encryption {
        let range = Member::no_range();
        let member = |address: &&str| -> (Name, Member) {
            let plain = Member::new(None, address.parse().unwrap(), range, PublicKey(address.to_string()));
            let tunnel = Tunnel { key: TunnelKey([0; 32]), stages: Stages { public, private } };
            (address.parse().unwrap(), Member { tunnel: Some(tunnel), ..plain })
        };
        of(&Roster::new(1, range, range, addresses.iter().map(member).collect()))
    }

    #[test]
    fn traffic_counts_as_encrypted_only_where_it_is_sent_through_the_tunnel() {
        use Stage::*;
        let private = ["10.0.0.1", "10.0.0.2", "10.0.0.3"];
        assert_eq!(between(&private, Require, Off), Encryption::Off);
        assert_eq!(between(&private, Require, Accept), Encryption::Off);
        assert_eq!(between(&private, Require, Require), Encryption::All);
        assert_eq!(between(&["10.0.0.1", "192.0.2.1"], Require, Off), Encryption::All);
        assert_eq!(between(&["10.0.0.1", "10.0.0.2", "192.0.2.1"], Require, Off), Encryption::Partial);
        assert_eq!(between(&["192.0.2.1"], Require, Off), Encryption::SingleNode);
    }
}
