//! A Helm release's StatefulSet, its pods, and the ConfigMap that records its cluster.

use serde_json::{Value, json};

use super::api::{Api, Error, OnConflict};

#[derive(Clone)]
pub struct Release {
    pub api: Api,
    pub name: String,
}

pub struct StatefulSet(pub Value);

pub struct Pod(pub Value);

/// Neither Helm nor the volumes own it, so it outlasts both.
pub struct Record {
    pub cluster_id: Option<String>,
    /// The replicas that are coming, and the version of the StatefulSet that they are to follow.
    shrinking: Option<(usize, String)>,
}

impl Release {
    pub fn new(name: String) -> anyhow::Result<Self> {
        Ok(Self { api: Api::in_pod()?, name })
    }

    pub fn pod_name(&self, ordinal: usize) -> String {
        format!("{}-{ordinal}", self.name)
    }

    pub fn ordinal_of(&self, pod_name: &str) -> Option<usize> {
        pod_name.strip_prefix(&self.name)?.strip_prefix('-')?.parse().ok()
    }

    /// Each pod's host name is its own name, a dot, and this.
    pub fn peers_domain(&self) -> String {
        format!("{}-peers.{}.svc", self.name, self.api.namespace)
    }

    pub fn record_name(&self) -> String {
        format!("{}-cluster", self.name)
    }

    pub async fn stateful_set(&self) -> Result<Option<StatefulSet>, Error> {
        let path = format!("/apis/apps/v1/namespaces/{}/statefulsets/{}", self.api.namespace, self.name);
        Ok(self.api.get(&path).await?.map(StatefulSet))
    }

    pub async fn pod(&self, ordinal: usize) -> Result<Option<Pod>, Error> {
        Ok(self.api.get(&self.api.path("pods", &self.pod_name(ordinal))).await?.map(Pod))
    }

    pub async fn record(&self) -> Result<Record, Error> {
        let record =
            self.api.get(&self.api.path("configmaps", &self.record_name())).await?.unwrap_or_default();
        let text = |key| record["data"][key].as_str().map(String::from);
        let replicas = text("next_replicas").and_then(|count| count.parse().ok());
        Ok(Record { cluster_id: text("id"), shrinking: replicas.zip(text("next_after")) })
    }

    /// Each id has a manager of its own, so of two that race, the second gets a conflict.
    pub async fn record_cluster(&self, id: &str) -> Result<(), Error> {
        self.write_record(&format!("fleetcap-{id}"), OnConflict::Fail, json!({ "id": id })).await
    }

    /// Keeps the pods from `replicas` on out of the cluster, until the StatefulSet changes.
    pub async fn record_replicas(&self, replicas: usize, set: &StatefulSet) -> Result<(), Error> {
        let data = json!({ "next_replicas": replicas.to_string(), "next_after": set.version() });
        self.write_record("fleetcap", OnConflict::Overwrite, data).await
    }

    async fn write_record(&self, manager: &str, on_conflict: OnConflict, data: Value) -> Result<(), Error> {
        let (name, api) = (self.record_name(), &self.api);
        api.apply(&api.path("configmaps", &name), manager, on_conflict, self.object("ConfigMap", &name, data))
            .await
            .map(drop)
    }

    /// A ConfigMap or a Secret.
    pub fn object(&self, kind: &str, name: &str, data: Value) -> Value {
        let labels = json!({ "app.kubernetes.io/part-of": "fleetcap", "fleetcap/release": self.name });
        json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": name, "labels": labels }, "data": data })
    }
}

impl StatefulSet {
    pub fn replicas(&self) -> usize {
        self.0["spec"]["replicas"].as_u64().unwrap_or(0) as usize
    }

    /// How many of its pods should be members.
    pub fn members(&self, record: &Record) -> usize {
        let coming = record.shrinking.as_ref().filter(|(_, after)| *after == self.version());
        coming.map_or(usize::MAX, |(replicas, _)| *replicas).min(self.replicas())
    }

    pub fn pod_spec(&self) -> &Value {
        &self.0["spec"]["template"]["spec"]
    }

    fn version(&self) -> String {
        format!(
            "{}/{}",
            self.0["metadata"]["uid"].as_str().unwrap_or_default(),
            self.0["metadata"]["generation"]
        )
    }
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        self.0["metadata"]["deletionTimestamp"].is_null()
            && list(&self.0["status"]["conditions"]).any(is_ready)
    }

    /// Whether its node takes the members from the StatefulSet, as those of the first chart do not.
    pub fn follows_replicas(&self) -> bool {
        let mut arguments =
            list(&self.0["spec"]["containers"]).flat_map(|container| list(&container["args"]));
        arguments.any(|argument| argument.as_str().is_some_and(|text| text.starts_with("--stateful-set")))
    }
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
