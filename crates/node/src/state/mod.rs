//! What a node stores about itself, and the rules for changing it. Memory changes only after the disk has.

mod applied;
mod copy;
mod generations;
mod identities;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use generations::{Generations, Late};
use identities::Identities;
use kubestead_pki::{Key, Signable, Signed};
use kubestead_protocol::Enrolment;
use kubestead_spec::node::Generation;
use kubestead_spec::roster::{Founding, Roster};
use kubestead_spec::{Diagnostic, PublicKey, Secret, layout};
use kubestead_sys::files::{self, Record};
use serde::{Deserialize, Serialize};

use self::applied::LastApplied;
use crate::Root;

const IDENTITY: &str = "identity.json";
const ROSTER: &str = "roster.json";
const IMAGES: &str = "images.json";
const FOUNDING: &str = "founding.json";
const ETCD_MEMBER: &str = "etcd-member.json";

macro_rules! records {
    ($($item:item $type:ty;)*) => {$(
        #[derive(Clone, Serialize, Deserialize)]
        $item

        impl Record for $type {
            const FORMAT: u32 = 1;
        }
    )*};
}

records! {

    struct Enrolled {
        enrolment: Enrolment,
        /// The former signing keys. They are trusted only for documents that are already on disk.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        former: Vec<PublicKey>,
    } Enrolled;
    struct Stored { signed: Signed } Stored;
    struct Loaded { names: Vec<String> } Loaded;
    /// An empty record whose presence shows that etcd has had data on this node.
    struct EtcdMember {} EtcdMember;
}

/// A signed document and what it says.
struct SignedDocument<T> {
    stored: Stored,
    content: Arc<T>,
}

/// Reads a record. A damaged record is moved aside, so that the agent still starts and can be sent the record again.
fn recover<T: Record>(path: &Path) -> Result<Option<T>> {
    match T::load(path) {
        Err(error) if error.is::<serde_json::Error>() && !error.is::<Diagnostic>() => {
            tracing::warn!("{error:#}; setting it aside");
            std::fs::rename(path, path.with_extension("damaged")).map(|()| None).map_err(Into::into)
        }
        other => other,
    }
}

fn open<T: Signable>(signed: Signed, enrolment: Option<&Enrolment>) -> Result<SignedDocument<T>> {
    let enrolment = enrolment.context("this node belongs to no cluster yet")?;
    Ok(SignedDocument {
        content: Arc::new(signed.open(enrolment.cluster, &enrolment.signers)?),
        stored: Stored { signed },
    })
}

fn load<T: Signable>(path: &Path, enrolment: Option<&Enrolment>) -> Result<Option<SignedDocument<T>>> {
    let document = recover::<Stored>(path)?.map(|stored| open(stored.signed, enrolment));
    Ok(document.and_then(|document| {
        document.inspect_err(|error| tracing::warn!("ignoring {}: {error:#}", path.display())).ok()
    }))
}

pub(crate) struct State {
    root: Root,
    /// A counter that rises with every change to the state.
    pub epoch: u64,
    /// The paths of the records that were restored from the copy. They are kept here until a pass has reported them.
    pub mended: Vec<String>,
    enrolment: Option<Enrolment>,
    former: Vec<PublicKey>,
    pub identities: Identities,
    roster: Option<SignedDocument<Roster>>,
    founding: Option<SignedDocument<Founding>>,
    images: Vec<String>,
    had_etcd_data: bool,
    pub generations: Generations,
    pub applied: LastApplied,
}

impl State {
    pub fn load(root: &Root) -> Result<Self> {
        let mended = copy::mend(root);
        let identities =
            Identities::open(recover(&root.state(IDENTITY))?).with_context(|| format!("{IDENTITY} is damaged"))?;
        identities.stored.save(&root.state(IDENTITY))?;
        let (own, former) =
            recover::<Enrolled>(&root.at(layout::ENROLMENT))?.map(|record| (record.enrolment, record.former)).unzip();
        let mut enrolment = own.clone();
        let former = former.unwrap_or_default();
        if let Some(lenient) = &mut enrolment {
            lenient.signers.extend(former.clone());
        }
        Ok(Self {
            root: root.clone(),
            epoch: 0,
            mended,
            roster: load(&root.state(ROSTER), enrolment.as_ref())?,
            founding: load(&root.state(FOUNDING), enrolment.as_ref())?,
            had_etcd_data: root.state(ETCD_MEMBER).try_exists()?,
            images: recover::<Loaded>(&root.state(IMAGES))?.map(|loaded| loaded.names).unwrap_or_default(),
            generations: Generations::load(root.state("generations"), enrolment.as_ref())?,
            applied: LastApplied::load(root),
            enrolment: own,
            former,
            identities,
        })
    }

    /// Adopts the signing keys of the current generation, and the identities that go with them.
    fn follow_keys(&mut self) -> Result<()> {
        let Some(keys) = self.generations.current().and_then(|generation| generation.spec.keys.clone()) else {
            return Ok(());
        };
        if let Some(old) = self.enrolment.as_ref().filter(|old| old.signers != keys.signers) {
            let dropped = old.signers.iter().filter(|signer| !keys.signers.contains(signer));
            let former = self.former.iter().chain(dropped).cloned().collect();
            let record = Enrolled { enrolment: Enrolment { signers: keys.signers.clone(), ..old.clone() }, former };
            record.save(&self.root.at(layout::ENROLMENT))?;
            self.enrolment = Some(record.enrolment);
            self.former = record.former;
        }
        if let Some(identities) = self.identities.under(&keys.signers)? {
            identities.stored.save(&self.root.state(IDENTITY))?;
            self.identities = identities;
        }
        Ok(())
    }

    pub fn enrolment(&self) -> Option<&Enrolment> {
        self.enrolment.as_ref()
    }

    pub fn roster(&self) -> Option<Arc<Roster>> {
        self.roster.as_ref().map(|document| document.content.clone())
    }

    pub fn signed_roster(&self) -> Option<Signed> {
        self.roster.as_ref().map(|document| document.stored.signed.clone())
    }

    pub fn founding(&self) -> Option<&Founding> {
        self.founding.as_ref().map(|document| document.content.as_ref())
    }

    pub fn had_etcd_data(&self) -> bool {
        self.had_etcd_data
    }

    pub fn note_etcd_data(&mut self) -> Result<()> {
        EtcdMember {}.save(&self.root.state(ETCD_MEMBER))?;
        self.had_etcd_data = true;
        Ok(())
    }

    pub fn images(&self) -> &[String] {
        &self.images
    }

    pub fn note_images(&mut self, mut names: Vec<String>) -> Result<()> {
        names.extend(self.images.clone());
        names.sort();
        names.dedup();
        Loaded { names: names.clone() }.save(&self.root.state(IMAGES)).map(|_| self.images = names)
    }

    pub fn enrol(&mut self, enrolment: Enrolment) -> Result<()> {
        if let Some(Enrolment { cluster, name, .. }) = &self.enrolment {
            ensure!(*cluster == enrolment.cluster, "this host is the node {name} of another cluster, {cluster}");
            ensure!(*name == enrolment.name, "this host is the node {name} already");
            return Ok(());
        }
        Enrolled { enrolment: enrolment.clone(), former: Vec::new() }.save(&self.root.at(layout::ENROLMENT))?;
        // Reload the state, so that documents which could not be verified while the enrolment was damaged count again.
        let epoch = self.epoch;
        *self = Self { epoch, ..Self::load(&self.root)? };
        Ok(())
    }

    pub fn put_roster(&mut self, signed: Signed) -> Result<()> {
        let new: SignedDocument<Roster> = open(signed, self.enrolment())?;
        match self.roster() {
            Some(old) if old == new.content => return Ok(()),
            Some(old) if old.serial >= new.content.serial => {
                bail!("roster {} does not follow roster {}, which this node has", new.content.serial, old.serial)
            }
            _ => {}
        }
        new.stored.save(&self.root.state(ROSTER))?;
        self.roster = Some(new);
        Ok(())
    }

    /// Returns whether `signed` is a new record for joining a running cluster, sent to a node whose etcd has been
    /// started before.
    pub fn must_start_over(&self, signed: &Signed) -> Result<bool> {
        let new = open::<Founding>(signed.clone(), self.enrolment())?.content;
        let named = self.enrolment().is_some_and(|enrolment| new.members.contains_key(&enrolment.name));
        Ok(named && new.existing && self.founding() != Some(&new) && self.generations.last() > 0)
    }

    /// Stores a founding record. A record for a new cluster can be replaced only until the node is configured, since no
    /// member starts before that. A record for joining a running cluster is accepted at any time if etcd has no data.
    pub fn found(&mut self, signed: Signed) -> Result<()> {
        let new: SignedDocument<Founding> = open(signed, self.enrolment())?;
        // The mark of earlier data is removed last, because without it an old founding record would start an empty
        // cluster. If the mark is still there, the record has only been half applied.
        let half_taken = new.content.existing && self.had_etcd_data && !self.root.has_etcd_data();
        if self.founding() == Some(&new.content) && !half_taken {
            return Ok(());
        }
        let started = self.had_etcd_data || self.generations.last() > 0;
        let served = (started && !new.content.existing) || self.root.has_etcd_data();
        ensure!(!served, "this node has been started as part of a cluster, and cannot found another");
        let named = self.enrolment().is_some_and(|enrolment| new.content.members.contains_key(&enrolment.name));
        ensure!(named, "this node is not among the founding members");
        new.stored.save(&self.root.state(FOUNDING))?;
        self.founding = Some(new);
        if std::mem::take(&mut self.had_etcd_data) {
            copy::forget(&self.root)?;
            files::remove(&self.root.state(ETCD_MEMBER))?;
        }
        Ok(())
    }

    /// Stores a generation and switches to it. `ready` may refuse a generation that is signed and in order, but that
    /// the node could not run.
    pub fn put_generation(&mut self, signed: Signed, ready: impl FnOnce(&Generation) -> Result<()>) -> Result<()> {
        let new: SignedDocument<Generation> = open(signed, self.enrolment())?;
        let name = &new.content.spec.name;
        ensure!(self.enrolment().is_some_and(|own| own.name == *name), "this generation is for another node, {name}");
        self.generations.put(new, ready).and_then(|()| self.follow_keys())
    }

    /// Forgets the generation and etcd's data on a node that goes back to kubeadm. The data then belongs to kubeadm.
    pub fn give_back(&mut self) -> Result<()> {
        copy::forget(&self.root)?;
        self.generations.drop_unproven()?;
        files::remove(&self.root.at(layout::ETCD_ENVIRONMENT))?;
        files::remove(&self.root.state(ETCD_MEMBER)).map(|()| self.had_etcd_data = false)
    }

    /// Signs a document with the signing key in a control-plane node's own generation.
    pub fn sign<T: Signable>(&self, content: &T) -> Result<Signed> {
        let generation = self.generations.current();
        let credentials =
            generation.as_ref().and_then(|generation| generation.spec.file(layout::SIGNING_KEY)).zip(self.enrolment());
        let (key, enrolment) = credentials.context("this node holds no signing key")?;
        Ok(Signed::new(content, enrolment.cluster, &Key::parse(&Secret::new(key))?)?)
    }

    /// Rewrites each record on disk that no longer matches memory, and returns their paths.
    pub fn restore(&mut self) -> Result<Vec<String>> {
        self.follow_keys()?;
        let mut records = vec![(self.root.state(IDENTITY), self.identities.stored.to_bytes()?)];
        if let Some(enrolment) = self.enrolment.clone() {
            records.push((
                self.root.at(layout::ENROLMENT),
                Enrolled { enrolment, former: self.former.clone() }.to_bytes()?,
            ));
        }
        let signed = [
            (ROSTER, self.roster.as_ref().map(|document| &document.stored)),
            (FOUNDING, self.founding.as_ref().map(|document| &document.stored)),
        ];
        for (name, stored) in signed.into_iter().filter_map(|(name, stored)| Some((name, stored?))) {
            records.push((self.root.state(name), stored.to_bytes()?));
        }
        if self.had_etcd_data {
            records.push((self.root.state(ETCD_MEMBER), EtcdMember {}.to_bytes()?));
        }
        if !self.images.is_empty() {
            records.push((self.root.state(IMAGES), Loaded { names: self.images.clone() }.to_bytes()?));
        }
        records.extend(self.applied.record()?);
        records.extend(self.generations.records()?);
        let mut restored = Vec::new();
        for (path, content) in &records {
            if files::ensure(path, content, files::PRIVATE)? {
                restored.push(path.display().to_string());
            }
        }
        copy::keep(&self.root, &records).map(|()| restored)
    }
}
