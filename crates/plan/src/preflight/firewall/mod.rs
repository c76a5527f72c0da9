//! The checks of a host's own firewall. No pod exists yet to try its paths, so they are played through the rules.

mod commands;
mod iptables;
mod nftables;
mod rules;

use std::collections::BTreeMap;

use kubestead_spec::Cidr;
use kubestead_spec::survey::{Firewall, Port, Survey};

pub(super) use self::commands::advise;
use self::rules::{Dropped, Hook, Packet, Program, Table};
use super::Subject;
use super::ports::{self, list};

/// Pods may use any port among themselves. This one stands for them all, since no rule is likely to name it.
const ANY_PORT: Port = Port::Tcp(18_081);

fn cure(subject: &Subject<'_>, dropped: &Dropped<'_>, hook: Hook) -> String {
    let pods = subject.desired.cluster.spec.network.pod_cidr;
    let Dropped { table, base_chain, .. } = dropped;
    let allow = |option: &str, field: &str| match table.program {
        Program::Iptables => format!("iptables -I {base_chain} {option} {pods} -j ACCEPT"),
        Program::Nftables => format!("nft insert rule {} {base_chain} ip {field} {pods} accept", table.name),
    };
    let from_pods = allow("-s", "saddr");
    let lasting = "and add that to the rules that the host loads at boot";
    match (table.program, hook) {
        (Program::Iptables, _) if subject.survey.firewall == Some(Firewall::Ufw) => {
            format!("run `{}`", commands::needed(subject, Firewall::Ufw))
        }
        (_, Hook::Input) => format!("run `{from_pods}`, {lasting}"),
        (Program::Iptables, Hook::Forward) => {
            format!("if Docker left it so, reboot; else run `{from_pods}; {}`, {lasting}", allow("-d", "daddr"))
        }
        (Program::Nftables, Hook::Forward) => format!("run `{from_pods}; {}`, {lasting}", allow("-d", "daddr")),
    }
}

fn report(subject: &mut Subject<'_>, dropped: &Dropped<'_>, hook: Hook, what: &str) {
    let Dropped { table, chain, rule, .. } = dropped;
    let cause = format!("the chain {chain} of the {} table {} drops {what}: `{rule}`", table.program, table.name);
    let cure = cure(subject, dropped, hook);
    subject.unfit(cause, cure);
}

fn tables(survey: &Survey) -> Vec<Table> {
    let iptables = iptables::parse(&survey.iptables_rules);
    let mut tables = nftables::parse(&survey.nftables_rules);
    // `nft` lists the rules of iptables too, but may leave out the matches that it cannot translate.
    if iptables.chains.values().any(|chain| !chain.rules.is_empty()) {
        for table in tables.iter_mut().filter(|table| table.name == "ip filter") {
            table.chains.retain(|name, _| !iptables.chains.contains_key(name));
        }
    }
    tables.insert(0, iptables);
    tables
}

pub(super) fn examine(subject: &mut Subject<'_>) {
    let desired = subject.desired;
    let survey = subject.survey;
    let pods = desired.cluster.spec.network.pod_cidr;
    let tables = tables(survey);
    let first_drop = |packet: Packet| tables.iter().find_map(|table| table.drops(&packet));

    let own = subject.observed.machines.get(&subject.node.name).and_then(|machine| machine.address);
    let own = own.map_or(Cidr::around([0; 4], 0), |address| Cidr::around(address, 32));
    let mut by_rule = BTreeMap::<_, (Dropped<'_>, Vec<Port>)>::new();
    for port in ports::for_pods(&desired.cluster, subject.node.is_control_plane()) {
        if let Some(dropped) = first_drop(Packet { hook: Hook::Input, from: pods, to: own, port }) {
            let key = (dropped.table.name.as_str(), dropped.chain, dropped.rule);
            by_rule.entry(key).or_insert((dropped, Vec::new())).1.push(port);
        }
    }
    for (dropped, ports) in by_rule.into_values() {
        report(subject, &dropped, Hook::Input, &format!("what pods send to {}", list(ports)));
    }
    if let Some(dropped) = first_drop(Packet { hook: Hook::Forward, from: pods, to: pods, port: ANY_PORT }) {
        report(subject, &dropped, Hook::Forward, "the traffic between pods");
    }
}
