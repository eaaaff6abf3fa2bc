//! Calls the API server from inside a pod, as the pod's service account.

use std::{env, fs, path::Path, sync::Arc, time::Duration};

use anyhow::Context;
use fleetcap_transport::{Reloading, describe};
use http::{Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsConnector;

use super::trust;

const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const MAX_RESPONSE_BYTES: usize = 4 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Api {
    pub namespace: String,
    timeout: Duration,
    host: String,
    port: u16,
    tls: Arc<Reloading<ClientConfig>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// `None` if there was no answer.
    pub status: Option<StatusCode>,
    message: String,
}

/// What an apply does about a field that another manager has set to another value.
#[derive(Clone, Copy, PartialEq)]
pub enum OnConflict {
    Overwrite,
    Fail,
}

impl Api {
    pub fn in_pod() -> anyhow::Result<Self> {
        let (dir, outside) = (Path::new(SERVICE_ACCOUNT_DIR), "it works only in a Kubernetes pod");
        let (host, port) =
            (env::var("KUBERNETES_SERVICE_HOST").ok().context(outside)?, env::var("KUBERNETES_SERVICE_PORT"));
        let namespace = fs::read_to_string(dir.join("namespace"))
            .context("the pod needs automountServiceAccountToken")?;
        let tls = Reloading::new(|| trust::client_config(&dir.join("ca.crt"))).map_err(anyhow::Error::msg)?;
        let port = port.ok().and_then(|port| port.parse().ok()).context(outside)?;
        Ok(Self { namespace: namespace.trim().into(), timeout: DEFAULT_TIMEOUT, host, port, tls })
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// That of an object of the core group, such as one of the `pods`, in the pod's own namespace.
    pub fn path(&self, resource: &str, name: &str) -> String {
        format!("/api/v1/namespaces/{}/{resource}/{name}", self.namespace)
    }

    /// `None` if there is no such object.
    pub async fn get(&self, path: &str) -> Result<Option<Value>, Error> {
        match self.call(Method::GET, path, None).await {
            Err(error) if error.status == Some(StatusCode::NOT_FOUND) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Creates the object if it is missing. Unlike a plain creation, a role can allow this for one name alone.
    pub async fn apply(
        &self,
        path: &str,
        manager: &str,
        on_conflict: OnConflict,
        object: Value,
    ) -> Result<Value, Error> {
        let path = format!("{path}?fieldManager={manager}&force={}", on_conflict == OnConflict::Overwrite);
        self.call(Method::PATCH, &path, Some(("application/apply-patch+yaml", object))).await
    }

    pub async fn merge(&self, path: &str, changes: Value) -> Result<Value, Error> {
        self.call(Method::PATCH, path, Some(("application/merge-patch+json", changes))).await
    }

    async fn call(&self, method: Method, path: &str, body: Option<(&str, Value)>) -> Result<Value, Error> {
        let failed = |cause: String| Error {
            status: None,
            message: format!("cannot reach the Kubernetes API: {cause}"),
        };
        let answer = timeout(self.timeout, self.exchange(method, path, body)).await;
        let (status, body) = answer
            .map_err(|_| failed("no answer in time".into()))?
            .map_err(|error| failed(describe(&*error)))?;
        match serde_json::from_slice::<Value>(&body) {
            Ok(body) if status.is_success() => Ok(body),
            body => {
                let reason = body.as_ref().ok().and_then(|body| body["message"].as_str()).unwrap_or(path);
                Err(Error {
                    status: Some(status),
                    message: format!("the Kubernetes API answered {status}: {reason}"),
                })
            }
        }
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, Value)>,
    ) -> anyhow::Result<(StatusCode, Vec<u8>)> {
        // The kubelet replaces it every hour.
        let token = fs::read_to_string(Path::new(SERVICE_ACCOUNT_DIR).join("token"))?;
        let (kind, body) =
            body.map_or(("application/json", String::new()), |(kind, body)| (kind, body.to_string()));
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "kubernetes.default.svc")
            .header(header::USER_AGENT, concat!("fleetcap/", env!("CARGO_PKG_VERSION")))
            .header(header::AUTHORIZATION, format!("Bearer {}", token.trim()))
            .header(header::CONTENT_TYPE, kind)
            .body(body)?;
        let socket = TcpStream::connect((&*self.host, self.port)).await?;
        socket.set_nodelay(true)?;
        let socket = TlsConnector::from(self.tls.get())
            .connect(ServerName::try_from(self.host.clone())?, socket)
            .await?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        // The connection ends once the sender and the response are dropped.
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body =
            Limited::new(body, MAX_RESPONSE_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
        Ok((head.status, body.to_bytes().into()))
    }
}
