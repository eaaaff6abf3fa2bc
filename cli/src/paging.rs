//! Reads every page of a list.

use tonic::Status;

use crate::connection::explain;

/// `fetch` takes a page's token, and gives its items and the next token. That is empty before the first page and after
/// the last.
pub async fn read_all<T>(
    mut fetch: impl AsyncFnMut(String) -> Result<(Vec<T>, String), Status>,
) -> anyhow::Result<Vec<T>> {
    let (mut all, mut token) = (Vec::new(), String::new());
    loop {
        let (items, next) = fetch(token).await.map_err(explain)?;
        all.extend(items);
        if next.is_empty() {
            return Ok(all);
        }
        token = next;
    }
}
