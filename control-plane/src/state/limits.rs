//! All the limits. A change is first planned, which can fail, and then made, which cannot.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use fleetcap_proto::{LeaseId, LimitName, words::Action};

use super::{
    Applied, Definition, Limit, Patch, Revision, SetLimit, Settings, Spent,
    limit::{check_counts, check_reservations},
    links::{self, LinkIndex},
    rates::check_kind,
};
use crate::fault::Fault;

pub const MAX_LIMITS: usize = 100_000;
/// Keeps a snapshot within what a node will take, however many limits have long lists of keys.
const MAX_LIST_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// Shared, so that a copy of the state costs little.
    by_name: BTreeMap<LimitName, Arc<Limit>>,
    /// Those that are under a temporary change, by when it ends.
    temporaries: BTreeSet<(u64, LimitName)>,
    links: LinkIndex,
    list_bytes: usize,
    spent_batches: usize,
}

/// A change to one limit that has been checked.
pub(super) struct Edit {
    pub revision: Revision,
    /// `None` deletes it.
    pub definition: Option<Definition>,
}

impl Limits {
    /// Tombstones included.
    pub fn get(&self, name: &LimitName) -> Option<&Limit> {
        self.by_name.get(name).map(Arc::as_ref)
    }

    pub fn live(&self, name: &LimitName) -> Result<&Limit, Fault> {
        self.get(name).filter(|limit| !limit.deleted).ok_or_else(|| Fault::UnknownLimit(name.clone()))
    }

    /// In name order, tombstones included.
    pub fn after(&self, name: &str) -> impl Iterator<Item = (&LimitName, &Limit)> + use<'_> {
        self.by_name
            .range::<str, _>((Bound::Excluded(name), Bound::Unbounded))
            .map(|(name, limit)| (name, &**limit))
    }

    pub fn live_after(&self, name: &str) -> impl Iterator<Item = (&LimitName, &Limit)> + use<'_> {
        self.after(name).filter(|(_, limit)| !limit.deleted)
    }

    /// The limits that link to this one, now or when a temporary change has ended.
    pub fn linking_to(&self, name: &LimitName) -> impl Iterator<Item = &LimitName> + use<'_> {
        self.links.linking_to(name)
    }

    /// Whether the first has the second in its `also` now.
    pub fn has_link(&self, name: &str, link: &LimitName) -> bool {
        self.by_name.get(name).is_some_and(|limit| limit.settings().also.contains(link))
    }

    pub fn count(&self) -> usize {
        self.by_name.len()
    }

    pub fn spent_batches(&self) -> usize {
        self.spent_batches
    }

    /// The limits whose temporary change is over by then, with their versions.
    pub fn due_to_revert(&self, unix_ms: u64) -> impl Iterator<Item = (LimitName, u64)> {
        let due = self.temporaries.iter().take_while(move |(until, _)| *until <= unix_ms);
        due.map(|(_, name)| (name.clone(), self.by_name[name].version))
    }

    /// `None` if it would change nothing.
    pub(super) fn plan_set(&self, change: SetLimit, unix_ms: u64) -> Result<Option<Edit>, Fault> {
        let SetLimit { name, patch, if_version, revert_after } = change;
        let old = self.live(&name).ok();
        check_version(if_version, old.map_or(0, |limit| limit.version))?;
        if old.is_none() && revert_after.is_some() {
            return Err(Fault::UnknownLimit(name));
        }
        if old.is_none() && !patch.has_cap() {
            let problem = format!("it is required to create \"{name}\", or max_rate in its place");
            return Err(Fault::invalid("max_concurrent", problem));
        }
        let (base, defines_classes) =
            (self.definition(&name).cloned().unwrap_or_default(), patch.classes.is_some());
        let settings = base.settings.clone().with(patch.clone());
        check_kind(self.get(&name), &patch, &settings)?;
        check_counts(self.get(&name), &settings)?;
        let new = match revert_after {
            Some(time) => base.changed_until(patch, unix_ms.saturating_add(time.as_millis() as u64)),
            None => base.changed(patch),
        };
        // A lowering on its own always succeeds, and scales the reservations down.
        if defines_classes {
            check_reservations(&new.settings)?;
        }
        let edit = self.edit(&name, Some(new));
        self.check_room(edit.as_slice())?;
        links::check(self, edit.as_slice()).map_err(|(_, fault)| fault)?;
        Ok(edit)
    }

    pub(super) fn plan_delete(&self, name: &LimitName, if_version: Option<u64>) -> Result<Edit, Fault> {
        let old = self.live(name)?;
        check_version(if_version, old.version)?;
        let edit = Edit { revision: Revision::between(name, Some(&old.definition), None), definition: None };
        links::check(self, std::slice::from_ref(&edit)).map_err(|(_, fault)| fault)?;
        Ok(edit)
    }

    pub(super) fn plan_revert(&self, name: &LimitName, version: u64) -> Result<Edit, Fault> {
        let old = self.live(name)?;
        check_version(Some(version), old.version)?;
        let new = Definition { settings: old.definition.lasting(), temporary: None };
        let revision = Revision::between(name, Some(&old.definition), Some(&new));
        Ok(Edit { revision: Revision { action: Action::Reverted, ..revision }, definition: Some(new) })
    }

    /// Settings that the list leaves out are reset.
    pub(super) fn plan_apply(
        &self,
        wanted: Vec<(LimitName, Patch)>,
        prune: bool,
    ) -> Result<Vec<Edit>, Fault> {
        let (mut edits, mut named) = (Vec::new(), BTreeMap::new());
        for (index, (name, patch)) in wanted.into_iter().enumerate() {
            let new = self.replacement(&name, patch).map_err(|fault| fault.in_entry(index))?;
            if named.insert(name.clone(), index).is_some() {
                return Err(Fault::invalid("name", format!("\"{name}\" appears twice")).in_entry(index));
            }
            edits.extend(self.edit(&name, Some(new)));
        }
        self.check_room(&edits)?;
        let unwanted = self.live_after("").filter(|(name, _)| prune && !named.contains_key(*name));
        edits.extend(unwanted.filter_map(|(name, _)| self.edit(name, None)));
        links::check(self, &edits).map_err(|(name, fault)| match named.get(name) {
            Some(index) => fault.in_entry(*index),
            None => fault,
        })?;
        // A new link is waited for as long as its limit's window, so that limit must be in place first.
        edits.sort_by_key(|edit| edit.definition.as_ref().is_some_and(|it| !it.settings.also.is_empty()));
        Ok(edits)
    }

    pub(super) fn redefine(
        &mut self,
        name: &LimitName,
        version: u64,
        definition: Option<Definition>,
    ) -> &Limit {
        let old = self.remove(name);
        let added = old
            .iter()
            .zip(&definition)
            .flat_map(|(old, new)| new.settings.also.difference(&old.settings().also));
        let new_links = added.filter_map(|link| self.get(link)).map(Limit::cooling).max();
        let mut limit = old.unwrap_or_default();
        limit.redefine(version, definition, new_links);
        self.insert(name.clone(), limit);
        &self.by_name[name]
    }

    /// R8: a mark counts only for the very version that the leader saw obeyed.
    pub(super) fn mark_enforced(&mut self, name: LimitName, version: u64) -> Applied {
        match self.get_mut(&name) {
            Some(limit) if limit.version == version => {
                limit.mark_enforced();
                Applied::Enforced(name)
            }
            _ => Applied::Nothing,
        }
    }

    /// With no leases there is nothing to drain.
    pub(super) fn finish_if_unleased(&mut self, name: &LimitName) {
        match self.get_mut(name).filter(|limit| limit.is_at_rest()) {
            Some(limit) if limit.deleted => drop(self.remove(name)),
            Some(limit) => limit.mark_enforced(),
            None => {}
        }
    }

    pub(super) fn add_spent(&mut self, name: &LimitName, index: u64, batches: Vec<Spent>) {
        if !batches.is_empty() {
            self.spent_batches += batches.len();
            self.get_mut(name).expect("every lease has its limit").spent.insert(index, batches.into());
        }
    }

    pub(super) fn forget_spent(&mut self, name: &LimitName, index: u64) {
        let forgotten = self.get_mut(name).and_then(|limit| limit.spent.remove(&index));
        self.spent_batches -= forgotten.map_or(0, |batches| batches.len());
    }

    pub(super) fn add_lease(&mut self, name: &LimitName, id: LeaseId) {
        self.get_mut(name).expect("every lease has its limit").leases.insert(id);
    }

    pub(super) fn remove_lease(&mut self, name: &LimitName, id: LeaseId) {
        self.get_mut(name).expect("every lease has its limit").leases.remove(&id);
    }

    pub(super) fn insert(&mut self, name: LimitName, limit: Limit) {
        self.temporaries
            .extend(limit.definition.temporary.as_ref().map(|it| (it.until_unix_ms, name.clone())));
        self.links.add(&name, &limit.definition);
        self.list_bytes += limit.definition.list_bytes();
        self.spent_batches += batches_of(&limit);
        self.by_name.insert(name, limit.into());
    }

    fn get_mut(&mut self, name: &LimitName) -> Option<&mut Limit> {
        self.by_name.get_mut(name).map(Arc::make_mut)
    }

    fn remove(&mut self, name: &LimitName) -> Option<Limit> {
        let limit = self.by_name.remove(name)?;
        if let Some(temporary) = &limit.definition.temporary {
            self.temporaries.remove(&(temporary.until_unix_ms, name.clone()));
        }
        self.links.remove(name, &limit.definition);
        self.list_bytes -= limit.definition.list_bytes();
        self.spent_batches -= batches_of(&limit);
        Some(Arc::unwrap_or_clone(limit))
    }

    pub(super) fn definition(&self, name: &LimitName) -> Option<&Definition> {
        self.live(name).ok().map(|limit| &limit.definition)
    }

    fn edit(&self, name: &LimitName, definition: Option<Definition>) -> Option<Edit> {
        let old = self.definition(name);
        (old != definition.as_ref())
            .then(|| Edit { revision: Revision::between(name, old, definition.as_ref()), definition })
    }

    fn replacement(&self, name: &LimitName, patch: Patch) -> Result<Definition, Fault> {
        if !patch.has_cap() {
            return Err(Fault::invalid("max_concurrent", "it is required, or max_rate in its place"));
        }
        let old = self.definition(name).cloned().unwrap_or_default();
        let (before, after) = (old.lasting(), Settings::default().with(patch.clone()));
        check_kind(self.get(name), &patch, &after)?;
        check_counts(self.get(name), &after)?;
        // A limit that was lowered under its reservations can be listed and applied again.
        if (after.cap(), &after.classes) != (before.cap(), &before.classes) {
            check_reservations(&after)?;
        }
        Ok(old.replaced(after))
    }

    fn check_room(&self, edits: &[Edit]) -> Result<(), Fault> {
        let (mut count, mut bytes) = (self.by_name.len(), self.list_bytes);
        for Edit { revision, definition } in edits {
            let old = self.get(&revision.limit);
            count += usize::from(old.is_none());
            bytes += definition.as_ref().map_or(0, Definition::list_bytes);
            bytes -= old.map_or(0, |limit| limit.definition.list_bytes());
        }
        if count > MAX_LIMITS {
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {MAX_LIMITS} limits; delete some"
            )));
        }
        if bytes > MAX_LIST_BYTES.max(self.list_bytes) {
            let most = MAX_LIST_BYTES >> 20;
            return Err(Fault::Exhausted(format!(
                "a cluster holds at most {most} MiB of classes and key_overrides"
            )));
        }
        Ok(())
    }
}

fn batches_of(limit: &Limit) -> usize {
    limit.spent.values().map(|batches| batches.len()).sum()
}

fn check_version(expected: Option<u64>, actual: u64) -> Result<(), Fault> {
    match expected {
        Some(expected) if expected != actual => Err(Fault::StaleVersion { expected, actual }),
        _ => Ok(()),
    }
}
