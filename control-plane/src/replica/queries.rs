//! What operators can read, and the answers.

use std::ops::Bound;

use fleetcap_proto::{LeaseId, LimitName, v1};
use prost::Message;

use super::Reply;
use crate::{
    fault::Fault,
    insight::View,
    state::{
        Patch, Record,
        public::{show_record, show_revision},
    },
};

/// A page ends early rather than outgrow gRPC's usual 4 MiB.
const MAX_PAGE_BYTES: usize = 2 << 20;

#[derive(Clone, Debug)]
pub enum Query {
    /// Asks nothing, but what is read after its answer is up to date.
    Barrier,
    Limit(LimitName),
    Advice(LimitName),
    Backup,
    Rehearsal {
        limits: Vec<(LimitName, Patch)>,
        prune: bool,
    },
    History {
        limit: Option<LimitName>,
        before: u64,
        page_size: usize,
    },
    Limits {
        after: String,
        page_size: usize,
    },
    Leases {
        limit: Option<LimitName>,
        after: LeaseId,
        page_size: usize,
    },
}

impl Query {
    /// `applied` is the index of the last entry in the view's state.
    pub(super) fn answer(self, view: &View, applied: u64) -> Result<Reply, Fault> {
        let state = view.state;
        Ok(match self {
            Self::Barrier => Reply::Done,
            Self::Limit(name) => Reply::Limit(Box::new(view.picture(&name)?)),
            Self::Advice(name) => Reply::Advice(Box::new(view.advice(&name)?)),
            Self::Backup => Reply::Backup { state: state.clone().into(), index: applied },
            Self::Rehearsal { limits, prune } => {
                Reply::Changes(state.rehearse(limits, prune)?.into_iter().map(show_revision).collect())
            }
            Self::History { limit, before, page_size } => {
                let is_wanted = |record: &&Record| {
                    record.sequence < before
                        && limit.as_ref().is_none_or(|name| record.revision.limit == *name)
                };
                let records = state.history.records().iter().rev().filter(is_wanted);
                let (changes, next_page_token) =
                    page(records.map(|it| (it.sequence, show_record(it.clone()))), page_size);
                Reply::History(v1::ListHistoryResponse { changes, next_page_token })
            }
            Self::Limits { after, page_size } => {
                let limits =
                    state.limits.live_after(&after).map(|(name, limit)| (name, view.limit(name, limit)));
                let (limits, next_page_token) = page(limits, page_size);
                Reply::Limits(v1::ListLimitsResponse { limits, next_page_token })
            }
            Self::Leases { limit, after, page_size } => {
                let ids: Box<dyn Iterator<Item = LeaseId>> = match &limit {
                    Some(name) => Box::new(
                        state
                            .limits
                            .live(name)?
                            .leases
                            .range((Bound::Excluded(after), Bound::Unbounded))
                            .copied(),
                    ),
                    None => Box::new(state.leases.ids_after(after)),
                };
                let (leases, next_page_token) =
                    page(ids.filter_map(|id| Some((id.0, view.lease(id)?))), page_size);
                Reply::Leases(v1::ListLeasesResponse { leases, next_page_token })
            }
        })
    }
}

/// The first page's items, and the token for the next page: the last item's key, or nothing if no more follow.
fn page<K: ToString, T: Message>(items: impl Iterator<Item = (K, T)>, page_size: usize) -> (Vec<T>, String) {
    let (mut page, mut bytes, mut last_key) = (Vec::new(), 0, None::<K>);
    for (key, item) in items {
        if page.len() >= page_size || bytes >= MAX_PAGE_BYTES {
            return (page, last_key.map(|key| key.to_string()).unwrap_or_default());
        }
        bytes += item.encoded_len();
        page.push(item);
        last_key = Some(key);
    }
    (page, String::new())
}
