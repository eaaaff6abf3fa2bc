//! Makes the Secrets that are missing, renews the certificates that it made, and hands out the CA.

use std::time::SystemTime;

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use serde_json::{Value, json};

use crate::{
    kubernetes::{
        Release,
        api::OnConflict,
        release::{StatefulSet, list},
    },
    output::say,
    pki::{self, Authority},
};

const CALLERS: [(&str, &str); 3] = [("nodes", "peer"), ("admin", "admin"), ("viewer", "viewer")];

#[derive(clap::Args)]
#[group(id = "secrets")]
pub struct Args {
    #[arg(long)]
    tls_secret: Option<String>,
    #[arg(long)]
    callers_secret: Option<String>,
    /// Without it, the Secrets are only read
    #[arg(long)]
    generate: bool,
    /// Where to put the ConfigMap with the CA
    #[arg(long)]
    ca_namespace: Vec<String>,
}

struct Secret(Value);

/// `set` is the StatefulSet that is about to be changed.
pub async fn make(release: &Release, args: &Args, set: Option<&StatefulSet>) -> anyhow::Result<()> {
    if let Some(name) = args.callers_secret.as_ref().filter(|_| args.generate)
        && find(release, name, set, "callers").await?.is_none()
    {
        let mut files = pki::callers(&CALLERS)?;
        // Prometheus's operator would send the line break too.
        files.iter_mut().filter(|(name, _)| name == "viewer.token").for_each(|(_, token)| _ = token.pop());
        write(release, name, files).await?;
    }
    let Some(name) = &args.tls_secret else { return Ok(()) };
    if args.generate {
        make_certificates(release, name, find(release, name, set, "tls").await?).await?;
    }
    if args.ca_namespace.is_empty() {
        return Ok(());
    }
    match read(release, name).await?.and_then(|secret| secret.text("ca.crt")) {
        Some(roots) => hand_out(release, &roots, &args.ca_namespace).await,
        // cert-manager may be about to write it.
        None => say(&format!("the Secret {name} has no ca.crt yet, so the next run will hand out the CA")),
    }
}

async fn make_certificates(release: &Release, name: &str, old: Option<Secret>) -> anyhow::Result<()> {
    let (now, ca_name) = (SystemTime::now(), format!("{}-ca", release.name));
    let stored = read(release, &ca_name)
        .await?
        .map(|secret| Authority::from_key(&secret.text("ca.key").unwrap_or_default()));
    let (authority, roots) = match (stored, old) {
        (Some(Ok(authority)), Some(old)) => {
            let [own, roots] = ["tls.crt", "ca.crt"].map(|key| old.text(key).unwrap_or_default());
            if !authority.should_renew(&own, now) {
                return Ok(());
            }
            let new_root =
                if authority.should_renew(&roots, now) { authority.root(now)? } else { String::new() };
            (authority, new_root + &roots)
        }
        // The certificate is the user's own.
        (_, Some(_)) => return Ok(()),
        (stored, None) => {
            let authority = match stored {
                Some(stored) => stored.with_context(|| format!("ca.key in the Secret {ca_name}"))?,
                None => {
                    let authority = Authority::new()?;
                    write(release, &ca_name, [("ca.key".into(), authority.key())]).await?;
                    authority
                }
            };
            let root = authority.root(now)?;
            (authority, root)
        }
    };
    let service = format!("{}.{}", release.name, release.api.namespace);
    let names = vec![
        format!("*.{}", release.peers_domain()),
        format!("{service}.svc"),
        format!("{service}.svc.cluster.local"),
        service,
        release.name.clone(),
    ];
    let node = authority.issue(names, now)?;
    let files = [("tls.crt", node.certificate), ("tls.key", node.key), ("ca.crt", roots)];
    write(release, name, files.map(|(key, contents)| (key.into(), contents))).await
}

async fn hand_out(release: &Release, roots: &str, namespaces: &[String]) -> anyhow::Result<()> {
    let name = format!("{}-ca", release.name);
    for namespace in namespaces {
        let path = format!("/api/v1/namespaces/{namespace}/configmaps/{name}");
        let object = release.object("ConfigMap", &name, json!({ "ca.crt": roots }));
        // So that it never takes over one of the user's, or of a release of the same name in another namespace.
        let manager = format!("fleetcap-{}", release.api.namespace);
        let applied = release.api.apply(&path, &manager, OnConflict::Fail, object).await;
        applied.with_context(|| {
            format!(
                "cannot write the ConfigMap {name} in {namespace}; if it is another's, rename one release"
            )
        })?;
    }
    say(&format!("the ConfigMap {name} has the CA in {}", namespaces.join(", ")))
}

/// `None` if it is to be made. `volume` is what the StatefulSet mounts it as.
async fn find(
    release: &Release,
    name: &str,
    set: Option<&StatefulSet>,
    volume: &str,
) -> anyhow::Result<Option<Secret>> {
    let Some(secret) = read(release, name).await? else {
        let mounted = set.and_then(|set| list(&set.pod_spec()["volumes"]).find(|it| it["name"] == volume));
        let in_use = mounted.and_then(|volume| volume["secret"]["secretName"].as_str()).unwrap_or(name);
        ensure!(
            in_use == name,
            "there is no Secret {name}, and a new one would lock out all who use {in_use}; create it first"
        );
        return Ok(None);
    };
    let owner = secret.0["metadata"]["labels"]["fleetcap/release"].as_str().unwrap_or(&release.name);
    ensure!(
        owner == release.name,
        "the Secret {name} was made for the release {owner}; set {volume}Secret to another name"
    );
    Ok(Some(secret))
}

async fn read(release: &Release, name: &str) -> anyhow::Result<Option<Secret>> {
    Ok(release.api.get(&release.api.path("secrets", name)).await?.map(Secret))
}

async fn write(
    release: &Release,
    name: &str,
    files: impl IntoIterator<Item = (String, String)>,
) -> anyhow::Result<()> {
    let data = files.into_iter().map(|(key, contents)| (key, BASE64.encode(contents))).collect();
    let (api, object) = (&release.api, release.object("Secret", name, data));
    api.apply(&api.path("secrets", name), "fleetcap", OnConflict::Overwrite, object).await?;
    say(&format!("wrote the Secret {name}"))
}

impl Secret {
    fn text(&self, key: &str) -> Option<String> {
        String::from_utf8(BASE64.decode(self.0["data"][key].as_str()?).ok()?).ok()
    }
}
