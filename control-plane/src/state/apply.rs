//! Makes many limits as given, all of them or none.

use std::collections::BTreeSet;

use fleetcap_proto::{
    LimitName,
    internal::{ApplyLimits, Author, LimitRecord, Revision, SetLimit},
};

use super::{Applied, State, history::revision, limits, settings};
use crate::fault::{Fault, parse_name};

/// The limits that change. `None` deletes one.
type Plan = Vec<(LimitName, Option<LimitRecord>)>;

impl State {
    pub(super) fn apply_limits(
        &mut self,
        index: u64,
        author: &Author,
        mut wanted: Vec<SetLimit>,
        part: ApplyLimits,
    ) -> Result<Applied, Fault> {
        wanted.extend(part.limits);
        if part.more_follow {
            self.staged = wanted;
            return Ok(Applied::Nothing);
        }
        let plan = self.plan(&wanted, part.prune)?;
        let revisions = self.describe(&plan);
        for ((name, record), revision) in plan.into_iter().zip(&revisions) {
            self.put_on_record(author, revision.clone());
            self.replace_or_delete(&name, index, record);
        }
        Ok(Applied::LimitsApplied(revisions))
    }

    /// What applying these would do.
    pub fn rehearse(&self, wanted: &[SetLimit], prune: bool) -> Result<Vec<Revision>, Fault> {
        Ok(self.describe(&self.plan(wanted, prune)?))
    }

    fn describe(&self, plan: &Plan) -> Vec<Revision> {
        plan.iter().map(|(name, new)| revision(name, self.live_record(name), new.as_ref())).collect()
    }

    fn plan(&self, wanted: &[SetLimit], prune: bool) -> Result<Plan, Fault> {
        let (mut plan, mut named) = (Plan::new(), BTreeSet::new());
        for (index, given) in wanted.iter().enumerate() {
            let (name, new) = self.plan_one(given).map_err(|fault| fault.in_entry(index))?;
            if !named.insert(name.clone()) {
                return Err(Fault::invalid("name", format!("\"{name}\" appears twice")).in_entry(index));
            }
            if self.live_record(&name) != Some(&new) {
                plan.push((name, Some(new)));
            }
        }
        self.check_room(plan.iter().filter_map(|(name, new)| Some((name, new.as_ref()?))))?;
        let unwanted = self
            .limits
            .iter()
            .filter(|(name, limit)| prune && !limit.record.deleted && !named.contains(*name));
        plan.extend(unwanted.map(|(name, _)| (name.clone(), None)));
        Ok(plan)
    }

    /// A pipeline that applies its file every minute must not undo an emergency override, so that stays on top.
    fn plan_one(&self, given: &SetLimit) -> Result<(LimitName, LimitRecord), Fault> {
        let name = parse_name("name", &given.name)?;
        if given.max_concurrent.is_none() {
            return Err(Fault::invalid("max_concurrent", "it is required"));
        }
        let whole = settings::overlay(&settings::of(&settings::default_record()), given);
        let old = self.live_record(&name).cloned().unwrap_or_default();
        let (displaced, before) = (settings::displaced(&old), settings::reverted(&old));
        let mut new = settings::changed(old, settings::except(&whole, &displaced));
        if let Some(temporary) = &mut new.temporary {
            temporary.lasting = Some(settings::only(&whole, &displaced));
        }
        // A limit that was lowered under its reservations can be listed and applied again.
        let lasting = settings::reverted(&new);
        if (lasting.max_concurrent, &lasting.classes) != (before.max_concurrent, &before.classes) {
            limits::check_reservations(&lasting)?;
        }
        Ok((name, new))
    }
}
