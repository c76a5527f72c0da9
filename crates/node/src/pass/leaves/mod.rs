//! The node's certificates. Their keys are made here and never leave.

mod pair;

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use kubestead_pki::{Certificate, Key, Profile, Unfit};
use kubestead_protocol::{CertificateStatus, call};
use kubestead_spec::Interval;
use kubestead_spec::node::{Certificates, Leaf, NodeSpec};

use self::pair::Pair;
use super::{Drift, Findings, restarts};
use crate::{Agent, peers, signing};

/// What a leaf certificate must contain, and which CA must have signed it.
#[derive(Clone, PartialEq)]
struct Slot {
    leaf: Leaf,
    profile: Profile,
    trust: String,
    any_signer: bool,
}

/// A certificate and key that meet their slot's requirements. The validity period has not been checked.
struct Sound {
    slot: Slot,
    pair: Pair,
    certificate: Certificate,
    signer: Certificate,
}

impl Slot {
    fn new(spec: &NodeSpec, leaf: Leaf, wanted: &Certificates) -> Result<Self> {
        let path = leaf.authority().trust_path();
        let trust = spec.file(&path).with_context(|| format!("the generation lacks {path}"))?.into();
        Ok(Self {
            leaf,
            profile: Profile::of(leaf, &spec.name, spec.address, &wanted.api_names),
            trust,
            any_signer: wanted.any_signer,
        })
    }

    fn examine(&self, pair: Pair) -> Result<Sound, Unfit> {
        let certificate = Certificate::parse(pair.certificate.expose());
        let key = Key::parse(&pair.key);
        let (certificate, key) = certificate.ok().zip(key.ok()).ok_or(Unfit::Unreadable)?;
        let mut signers = Certificate::parse_all(&self.trust).unwrap_or_default();
        signers.truncate(if self.any_signer { usize::MAX } else { 1 });
        let signer = signers.into_iter().find(|signer| certificate.is_signed_by(signer)).ok_or(Unfit::OtherSigner)?;
        certificate.check_content(&self.profile, &key.public(), &signer)?;
        Ok(Sound { slot: self.clone(), pair, certificate, signer })
    }
}

/// A leaf certificate that must be issued.
struct Order {
    slot: Slot,
    key: Key,
    why: Unfit,
    /// Whether the component that reads the certificate must restart, because it would otherwise keep using one that
    /// does not work.
    restart: bool,
}

#[derive(Default)]
pub(super) struct Leaves {
    /// The last good pair of each leaf. It saves checking a signature in every pass, and lets the agent repair a file
    /// when no signer is available.
    sound: BTreeMap<Leaf, Sound>,
    /// The lifetime that all certificates were last checked against.
    lifetime: Option<Interval>,
}

/// Writes a pair to disk. If the component that reads it must not keep using the old pair, `restart` gives the reason.
fn replace(agent: &Agent, leaf: Leaf, pair: &Pair, restart: Option<Unfit>) -> Result<()> {
    let root = &agent.root;
    let owing = leaf.slow_reader().zip(restart).filter(|(component, _)| restarts::owed(root, *component).is_none());
    if let Some((component, why)) = owing {
        restarts::owe(root, component, &format!("the certificate {} was replaced, since {why}", leaf.name()))?;
    }
    let written = pair.write(root, leaf);
    // Cancel the restart if the write failed. On a full disk, each try would otherwise restart the component for
    // nothing.
    if written.is_err()
        && let Some((component, _)) = owing
    {
        restarts::settle(root, component)?;
    }
    written
}

impl Leaves {
    /// Makes `sound` agree with the disk, repairing the files if necessary. Returns why the pair on disk is unfit, if
    /// it is and could not be repaired.
    fn examine(&mut self, agent: &Agent, slot: &Slot, findings: &mut Findings) -> Result<Option<Unfit>> {
        let root = &agent.root;
        let leaf = slot.leaf;
        let paused = findings.paused;
        let found = Pair::read(root, leaf);
        let known = self.sound.get(&leaf).filter(|known| known.slot == *slot);
        let examined = known.is_none_or(|known| known.pair != found).then(|| slot.examine(found));
        match (examined, known) {
            (Some(Ok(new)), _) => drop(self.sound.insert(leaf, new)),
            (Some(Err(why)), Some(known)) if !paused => {
                // No component can have started with a pair that cannot be read, so that case needs no restart.
                replace(
                    agent,
                    leaf,
                    &known.pair,
                    Some(why).filter(|why| !matches!(why, Unfit::Unreadable | Unfit::OtherKey)),
                )?;
                findings.repaired(Drift::Certificate, format!("put the certificate {} back: {why}", leaf.name()));
            }
            (Some(Err(why)), _) => return Ok(Some(why)),
            (None, Some(known))
                if !paused && !known.pair.is_guarded(root, leaf) && Pair::read(root, leaf) == known.pair =>
            {
                known.pair.write(root, leaf)?;
                findings
                    .repaired(Drift::Certificate, format!("set the owner and mode of the certificate {}", leaf.name()));
            }
            (None, _) => {}
        }
        Ok(None)
    }

    fn order(
        &mut self,
        agent: &Agent,
        spec: &NodeSpec,
        wanted: &Certificates,
        leaf: Leaf,
        findings: &mut Findings,
    ) -> Result<Option<Order>> {
        let slot = Slot::new(spec, leaf, wanted)?;
        let now = Timestamp::now();
        let unsound = self.examine(agent, &slot, findings)?;
        let current = if unsound.is_none() { self.sound.get(&leaf) } else { None };
        let why = unsound.or_else(|| {
            let Sound { certificate, signer, .. } = current?;
            // The kubelet rotates its own certificates. The agent steps in only if that has failed, or if the kubelet's
            // requests would be denied.
            let contested = || agent.roster().is_some_and(|roster| roster.contested(&spec.name, now).is_some());
            let is_ours = || !leaf.is_kubelets() || certificate.is_overdue(now) || contested();
            let too_long =
                self.lifetime != Some(wanted.lifetime) && certificate.outlasts(wanted.lifetime.duration(), now);
            let late = certificate.check_time(signer, now).err().filter(|why| *why != Unfit::Due || is_ours());
            late.or(too_long.then_some(Unfit::TooLong))
        });
        let only_renews = |why: &Unfit| !leaf.is_kubelets() && matches!(why, Unfit::Due | Unfit::Expired);
        let Some(why) = why.filter(|why| !findings.paused || only_renews(why)) else { return Ok(None) };

        let in_time = current.is_some_and(|current| {
            matches!(why, Unfit::Due | Unfit::TooLong) && !current.certificate.ends_before_reload(now)
        });
        let restart = leaf.is_kubelets() || !(in_time || why == Unfit::Unreadable);
        // A pair in two files keeps its key, so that no reader can find a new key beside an old certificate. The key is
        // replaced when the CA changes, because a new CA may be the response to a leak.
        let may_keep_key = !leaf.is_kubelets() && why != Unfit::OtherSigner;
        let key = match Key::parse(&Pair::read(&agent.root, leaf).key) {
            Ok(key) if may_keep_key => key,
            _ => Key::generate()?,
        };
        Ok(Some(Order { slot, key, why, restart }))
    }

    fn store(&mut self, agent: &Agent, order: &Order, pem: &str, findings: &mut Findings) -> Result<()> {
        let leaf = order.slot.leaf;
        let why = order.why;
        let new = order.slot.examine(Pair::new(leaf, pem, order.key.pem()));
        let new = new.and_then(|new| new.certificate.check_time(&new.signer, Timestamp::now()).map(|()| new));
        let new =
            new.map_err(|fault| anyhow!("the new one is no better, since {fault}; check the clocks and the roster"))?;
        replace(agent, leaf, &new.pair, order.restart.then_some(why))?;
        self.sound.insert(leaf, new);
        let what = format!("issued the certificate {}: {why}", leaf.name());
        if matches!(why, Unfit::Due | Unfit::TooLong) {
            agent.counts().renewals += 1;
            tracing::info!("{what}");
        } else {
            findings.changed(Drift::Certificate, what);
        }
        Ok(())
    }

    /// Repairs and renews the node's certificates. Returns whether a certificate changed.
    pub async fn keep(&mut self, agent: &Agent, spec: &NodeSpec, findings: &mut Findings) -> bool {
        let Some(wanted) = &spec.certificates else { return false };
        let repairs = findings.repairs.len();
        let mut orders = Vec::new();
        for leaf in &wanted.leaves {
            let order = self.order(agent, spec, wanted, *leaf, findings);
            orders.extend(findings.attempt(order).flatten());
        }
        let renew = async {
            let issued = obtain(agent, spec, wanted.lifetime, &orders).await?;
            orders.iter().try_for_each(|order| {
                self.store(agent, order, issued.get(&order.slot.leaf).map_or("", String::as_str), findings)
            })
        };
        let names = || orders.iter().map(|order| order.slot.leaf.name()).collect::<Vec<_>>().join(", ");
        let renewed = renew.await.with_context(|| format!("cannot get the certificates {}", names()));
        if findings.attempt(renewed).is_some() && !findings.paused {
            self.lifetime = Some(wanted.lifetime);
            let mut kubelets = wanted.leaves.iter().filter(|leaf| leaf.is_kubelets());
            findings.attempt(kubelets.try_for_each(|leaf| pair::prune(&agent.root, *leaf)));
        }
        let status = |leaf: &Leaf| {
            Some(CertificateStatus { name: leaf.name().into(), not_after: self.sound.get(leaf)?.certificate.not_after })
        };
        findings.certificates = wanted.leaves.iter().filter_map(status).collect();
        !orders.is_empty() || findings.repairs.len() > repairs
    }
}

/// Gets the ordered certificates signed. A control-plane node signs its own. A worker asks a control-plane node, which
/// knows from the worker's identity which node is asking.
async fn obtain(
    agent: &Agent,
    spec: &NodeSpec,
    lifetime: Interval,
    orders: &[Order],
) -> Result<BTreeMap<Leaf, String>> {
    if orders.iter().all(|order| spec.file(&order.slot.leaf.authority().key_path()).is_some()) {
        let sign = |Order { slot, key, .. }: &Order| {
            Ok((slot.leaf, signing::issue(spec, slot.leaf, &slot.profile, &key.public(), None)?))
        };
        return orders.iter().map(sign).collect();
    }
    let keys = || orders.iter().map(|order| (order.slot.leaf, order.key.public())).collect();
    let is_too_long =
        |pem: &String| Certificate::parse(pem).is_ok_and(|new| new.outlasts(lifetime.duration(), Timestamp::now()));
    // A control-plane node that a rotation has not reached yet still signs with the old CA.
    let is_from_another_ca = |order: &Order, issued: &BTreeMap<Leaf, String>| {
        let Some(pem) = issued.get(&order.slot.leaf) else { return false };
        matches!(order.slot.examine(Pair::new(order.slot.leaf, pem, order.key.pem())), Err(Unfit::OtherSigner))
    };
    peers::ask_control_plane(agent, &spec.name, |mut channel| async move {
        let mut issued = channel.ask(&call::sign(keys()), peers::CALL).await?;
        // The signer may still have a longer lifetime, because the operator changes its own node after the workers.
        // `Sign` is tried first because older agents do not know `SignWithin`.
        if issued.values().any(is_too_long) {
            issued = channel.ask(&call::sign_within(keys(), lifetime), peers::CALL).await?;
        }
        ensure!(
            !orders.iter().any(|order| is_from_another_ca(order, &issued)),
            "the control plane signs with another CA; run `kubestead apply`"
        );
        Ok(issued)
    })
    .await
}
