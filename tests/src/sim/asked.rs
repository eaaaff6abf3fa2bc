//! What operators have asked of each limit, worked out from the log's own bytes.
//!
//! It shares no code with the shipped state, so a fault there cannot loosen the bound that it is judged by.

use std::collections::{BTreeMap, BTreeSet};

use fleetcap_proto::internal::{ClassRecord, Command, LimitRecord, RateRecord, SetLimit, command::Change};

#[derive(Default)]
pub struct Asked {
    limits: BTreeMap<String, Entry>,
    staged: Vec<SetLimit>,
    /// Pods may have leases from the cluster that a backup came from.
    restoring: bool,
    is_upgraded: bool,
}

#[derive(Default)]
struct Entry {
    /// `None` if it does not exist.
    wish: Option<Wish>,
    version: u64,
    leases: BTreeSet<u64>,
    /// The last version that the log says is obeyed.
    enforced_version: u64,
}

#[derive(Clone, PartialEq)]
struct Wish {
    now: Fields,
    /// The values that a temporary change will put back, and when.
    undo: Option<(Fields, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fields(BTreeMap<Field, Value>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Cap,
    /// These three are a rate's.
    Calls,
    Window,
    Margin,
    Ttl,
    Grace,
    Hold,
    Observe,
    ByCaller,
    OnPushback,
    PauseByKey,
    MaxPause,
    MinConcurrent,
    PerKey,
    Keys,
    Classes,
    CountsCost,
    Links,
}

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Number(Option<u32>),
    Keys(BTreeMap<String, u32>),
    Classes(BTreeMap<String, ClassRecord>),
    Links(BTreeSet<String>),
}

impl Asked {
    pub fn settings(&self, name: &str) -> Option<&Fields> {
        Some(&self.limits.get(name)?.wish.as_ref()?.now)
    }

    /// Whether the present settings bind every pod: the log says so, or there is no pod to say it of.
    pub fn is_binding(&self, name: &str) -> bool {
        self.limits.get(name).is_none_or(|limit| {
            limit.enforced_version == limit.version || (limit.leases.is_empty() && !self.restoring)
        })
    }

    pub fn follow_restore(&mut self, is_upgraded: bool) {
        (self.restoring, self.is_upgraded) = (true, is_upgraded);
        self.limits.values_mut().for_each(|limit| limit.leases.clear());
    }

    pub fn follow(&mut self, index: u64, term: u64, bytes: &[u8]) {
        let (command, mut staged): (Command, _) =
            (prost::Message::decode(bytes).unwrap(), std::mem::take(&mut self.staged));
        let unix_ms = command.author.map_or(0, |author| author.unix_ms);
        match command.change.filter(|_| command.decided_term == term) {
            Some(Change::SetLimit(set)) => _ = self.set(index, &set, unix_ms),
            Some(Change::DeleteLimit(it)) if self.is_at(&it.name, it.if_version) => {
                _ = self.replace_all(index, [(it.name, None)].into())
            }
            Some(Change::RevertLimit(it)) if self.is_at(&it.name, Some(it.version)) => {
                let lasting = self.wish(&it.name).map(|wish| Wish { now: wish.lasting(), undo: None });
                self.replace(index, &it.name, lasting);
            }
            Some(Change::ApplyLimits(file)) => {
                staged.extend(file.limits);
                if file.more_follow {
                    self.staged = staged
                } else {
                    _ = self.apply(index, &staged, file.prune)
                }
            }
            Some(Change::MarkEnforced(mark)) => {
                if let Some(limit) = self.limits.get_mut(&mark.name).filter(|it| it.version == mark.version) {
                    limit.enforced_version = mark.version;
                }
            }
            Some(Change::OpenLease(open)) if self.may_open(&open.limit) => {
                self.limits.entry(open.limit).or_default().leases.insert(index);
            }
            Some(Change::EndLease(end)) => self.end_lease(end.lease_id),
            Some(Change::CloseLease(close)) => self.end_lease(close.lease_id),
            Some(Change::EvictLease(evict)) if evict.force => self.end_lease(evict.lease_id),
            Some(Change::RaiseVersion(_)) => self.is_upgraded = true,
            Some(Change::EndRestoreWait(_)) => self.restoring = false,
            _ => {}
        }
    }

    fn set(&mut self, index: u64, set: &SetLimit, unix_ms: u64) -> Option<()> {
        let (old, given) = (self.wish(&set.name), Fields::given(set));
        let may_create = has_cap(set) && set.revert_after_ms.is_none();
        (self.is_at(&set.name, set.if_version) && (old.is_some() || may_create)).then_some(())?;
        let Wish { mut now, undo } = old.cloned().unwrap_or(Wish { now: Fields::defaults(), undo: None });
        let (mut undo, mut until) = undo.unwrap_or((Fields(BTreeMap::new()), 0));
        for (field, value) in given.0 {
            let before = now.0.insert(field, value).unwrap();
            match set.revert_after_ms {
                Some(_) => _ = undo.0.entry(field).or_insert(before),
                None => _ = undo.0.remove(&field),
            }
        }
        until = set.revert_after_ms.map_or(until, |after| unix_ms + after);
        (set.classes.is_none() || now.has_room_for_reservations()).then_some(())?;
        let is_same_kind = old.is_none_or(|old| old.now.0[&Field::CountsCost] == now.0[&Field::CountsCost]);
        (is_same_kind && (now.is_rate() || now.number(Field::PerKey) <= Some(1_000_000))).then_some(())?;
        let wish = Wish { now, undo: (!undo.0.is_empty()).then_some((undo, until)) };
        self.replace_all(index, [(set.name.clone(), Some(wish))].into())
    }

    fn apply(&mut self, index: u64, file: &[SetLimit], prune: bool) -> Option<()> {
        let mut wishes = BTreeMap::new();
        for set in file {
            let (old, mut all) = (self.wish(&set.name), Fields::defaults());
            all.0.extend(Fields::given(set).0);
            let before = old.map_or_else(Fields::defaults, Wish::lasting);
            let as_before = [Field::Cap, Field::Calls, Field::Classes]
                .iter()
                .all(|field| all.0[field] == before.0[field]);
            (has_cap(set) && (as_before || all.has_room_for_reservations())).then_some(())?;
            let mut undo = old.and_then(|old| old.undo.clone());
            for (field, later) in undo.iter_mut().flat_map(|(fields, _)| &mut fields.0) {
                *later = all.0.insert(*field, old?.now.0[field].clone())?;
            }
            wishes.insert(set.name.clone(), Some(Wish { now: all, undo })).is_none().then_some(())?;
        }
        for name in self.limits.keys().filter(|_| prune) {
            wishes.entry(name.clone()).or_default();
        }
        self.replace_all(index, wishes)
    }

    /// Fails unless each link would then lead to a limit that has none.
    fn replace_all(&mut self, index: u64, wishes: BTreeMap<String, Option<Wish>>) -> Option<()> {
        let after = |name: &String| wishes.get(name).map_or_else(|| self.wish(name), Option::as_ref);
        let mut links = self.limits.keys().chain(wishes.keys()).filter_map(after).flat_map(Wish::links);
        links.all(|link| after(link).is_some_and(|it| it.links().next().is_none())).then_some(())?;
        drop(links);
        wishes.into_iter().for_each(|(name, wish)| self.replace(index, &name, wish));
        Some(())
    }

    fn may_open(&self, name: &str) -> bool {
        let observes = |wish: &Wish| wish.now.number(Field::Observe) == Some(1);
        self.wish(name).is_some_and(|wish| !self.restoring || (observes(wish) && self.is_upgraded))
    }

    fn wish(&self, name: &str) -> Option<&Wish> {
        self.limits.get(name)?.wish.as_ref()
    }

    fn is_at(&self, name: &str, version: Option<u64>) -> bool {
        version.is_none_or(|version| version == self.wish(name).map_or(0, |_| self.limits[name].version))
    }

    fn replace(&mut self, index: u64, name: &str, wish: Option<Wish>) {
        let limit = self.limits.entry(name.into()).or_default();
        if limit.wish != wish {
            limit.wish = wish;
            limit.version = index;
        }
    }

    fn end_lease(&mut self, id: u64) {
        self.limits.values_mut().for_each(|limit| _ = limit.leases.remove(&id));
    }
}

fn has_cap(set: &SetLimit) -> bool {
    set.max_concurrent.is_some() || set.max_rate.is_some_and(|rate| rate.window_ms > 0)
}

impl Wish {
    /// Now, and once a temporary change has ended.
    fn links(&self) -> impl Iterator<Item = &String> {
        let later = self.undo.iter().map(|(fields, _)| fields).filter(|it| it.0.contains_key(&Field::Links));
        later.chain([&self.now]).flat_map(Fields::links)
    }

    fn lasting(&self) -> Fields {
        let undone = self.undo.iter().flat_map(|(fields, _)| fields.0.clone());
        Fields(self.now.0.clone().into_iter().chain(undone).collect())
    }
}

impl Fields {
    pub fn of(record: LimitRecord) -> Self {
        let numbers = [
            (Field::Cap, Some(record.max_concurrent)),
            (Field::Calls, record.max_rate.map(|rate| rate.calls)),
            (Field::Window, record.max_rate.map(|rate| rate.window_ms)),
            (Field::Margin, record.rate_margin_ms),
            (Field::Ttl, Some(record.lease_ttl_ms)),
            (Field::Grace, Some(record.grace_ms)),
            (Field::Hold, Some(record.hold.into())),
            (Field::Observe, Some(record.observe.into())),
            (Field::ByCaller, Some(record.by_caller.into())),
            (Field::OnPushback, Some(record.on_pushback as u32)),
            (Field::PauseByKey, Some(record.pause_by_key.into())),
            (Field::MaxPause, record.max_pause_ms.or(Some(300_000))),
            (Field::MinConcurrent, record.min_concurrent.or(Some(1))),
            (Field::PerKey, record.per_key_max),
            (Field::CountsCost, Some(record.counts_cost.into())),
        ];
        let lists = [
            (Field::Keys, Value::Keys(record.key_overrides)),
            (Field::Classes, Value::Classes(record.classes)),
            (Field::Links, Value::Links(record.also.into_iter().collect())),
        ];
        Self(numbers.into_iter().map(|(field, number)| (field, Value::Number(number))).chain(lists).collect())
    }

    pub fn number(&self, field: Field) -> Option<u32> {
        if let Value::Number(number) = self.0[&field] { number } else { unreachable!() }
    }

    pub fn cap(&self) -> Option<u32> {
        self.number(Field::Calls).or(self.number(Field::Cap))
    }

    pub fn keys(&self) -> &BTreeMap<String, u32> {
        if let Value::Keys(keys) = &self.0[&Field::Keys] { keys } else { unreachable!() }
    }

    pub fn classes(&self) -> &BTreeMap<String, ClassRecord> {
        if let Value::Classes(classes) = &self.0[&Field::Classes] { classes } else { unreachable!() }
    }

    pub fn links(&self) -> &BTreeSet<String> {
        if let Value::Links(links) = &self.0[&Field::Links] { links } else { unreachable!() }
    }

    pub fn is_rate(&self) -> bool {
        self.number(Field::Window).is_some()
    }

    pub fn enforces(&self) -> bool {
        self.number(Field::Observe) != Some(1)
    }

    fn defaults() -> Self {
        Self::of(LimitRecord { lease_ttl_ms: 10_000, grace_ms: 5_000, ..Default::default() })
    }

    fn given(set: &SetLimit) -> Self {
        let number = |number: Option<u32>| number.map(Some).map(Value::Number);
        let of_rate = |part: fn(RateRecord) -> u32| {
            set.max_rate.map(|rate| Value::Number((rate.window_ms > 0).then(|| part(rate))))
        };
        let fields = [
            (Field::Cap, number(set.max_concurrent)),
            (Field::Calls, of_rate(|rate| rate.calls)),
            (Field::Window, of_rate(|rate| rate.window_ms)),
            (Field::Margin, set.rate_margin.map(|margin| Value::Number(margin.millis))),
            (Field::Ttl, number(set.lease_ttl_ms)),
            (Field::Grace, number(set.grace_ms)),
            (Field::Hold, number(set.hold.map(u32::from))),
            (Field::Observe, number(set.observe.map(u32::from))),
            (Field::ByCaller, number(set.by_caller.map(u32::from))),
            (Field::OnPushback, number(set.on_pushback.map(|it| it as u32))),
            (Field::PauseByKey, number(set.pause_by_key.map(u32::from))),
            (Field::MaxPause, number(set.max_pause_ms)),
            (Field::MinConcurrent, number(set.min_concurrent)),
            (Field::PerKey, set.per_key_max.map(|cap| Value::Number(cap.max))),
            (Field::Keys, set.key_overrides.clone().map(|keys| Value::Keys(keys.by_key))),
            (Field::Classes, set.classes.clone().map(|classes| Value::Classes(classes.by_name))),
            (Field::CountsCost, number(set.counts_cost.map(u32::from))),
            (Field::Links, set.also.clone().map(|links| Value::Links(links.names.into_iter().collect()))),
        ];
        Self(fields.into_iter().filter_map(|(field, value)| Some((field, value?))).collect())
    }

    fn has_room_for_reservations(&self) -> bool {
        Some(self.classes().values().map(|class| class.reserved).sum()) <= self.cap()
    }
}
