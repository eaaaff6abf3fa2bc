//! Checks Kubernetes service-account tokens against their issuer's keys, with no call to the API server.

use std::sync::Arc;

use jsonwebtoken::{Algorithm, DecodingKey, Validation, errors::ErrorKind, jwk::Jwk};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Notify;
use tonic::Status;

/// For clocks that differ between machines.
const LEEWAY_SECONDS: u64 = 5;

pub struct ServiceAccounts {
    audience: String,
    issuer: Mutex<Option<Arc<Issuer>>>,
    unknown_key: Notify,
}

struct Issuer {
    name: String,
    /// With their ids.
    keys: Vec<(Option<String>, DecodingKey)>,
}

impl ServiceAccounts {
    pub fn new(audience: String) -> Self {
        Self { audience, issuer: Mutex::default(), unknown_key: Notify::new() }
    }

    /// Takes the issuer's OpenID configuration and its key set. The last ones stay in force if they are of no use.
    pub fn trust(&self, configuration: &Value, key_set: &Value) -> Result<(), &'static str> {
        let name = configuration["issuer"].as_str().ok_or("the OpenID configuration names no issuer")?.into();
        let usable = |key: &Value| {
            let key: Jwk = serde_json::from_value(key.clone()).ok()?;
            Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?))
        };
        let keys: Vec<_> = key_set["keys"].as_array().into_iter().flatten().filter_map(usable).collect();
        if keys.is_empty() {
            return Err("the issuer has no key of a kind that is supported");
        }
        *self.issuer.lock() = Some(Arc::new(Issuer { name, keys }));
        Ok(())
    }

    /// Completes when a token has named a key that may be new.
    pub async fn unknown_key(&self) {
        self.unknown_key.notified().await;
    }

    /// Gives `NAMESPACE/NAME`, or `None` if the token is not of this kind at all.
    pub(super) fn verify(&self, token: &[u8]) -> Result<Option<String>, Status> {
        let token = str::from_utf8(token).unwrap_or_default();
        let Ok(header) = jsonwebtoken::decode_header(token) else { return Ok(None) };
        // Not a refusal, which would stop a pod's calls and halt its rollout.
        let unready =
            || Status::unavailable("this node has yet to get the service accounts' keys; see its log");
        let issuer = self.issuer.lock().clone().ok_or_else(unready)?;
        let refusal =
            |problem: &str| Status::unauthenticated(format!("the service account's token {problem}"));
        let is_asymmetric = matches!(header.alg, Algorithm::RS256 | Algorithm::ES256 | Algorithm::ES384);
        let Some((_, key)) = issuer.keys.iter().find(|(id, _)| *id == header.kid && is_asymmetric) else {
            self.unknown_key.notify_one();
            return Err(refusal("is not signed with a key of this Kubernetes cluster"));
        };

        let mut rules = Validation::new(header.alg);
        rules.set_required_spec_claims(&["aud", "exp", "iss", "nbf", "sub"]);
        rules.set_audience(&[&self.audience]);
        rules.set_issuer(&[&issuer.name]);
        (rules.validate_nbf, rules.leeway) = (true, LEEWAY_SECONDS);
        let claims =
            jsonwebtoken::decode::<Value>(token, key, &rules).map_err(|error| match error.kind() {
                ErrorKind::ExpiredSignature => refusal("has expired"),
                ErrorKind::ImmatureSignature => refusal("is not valid yet; check the machines' clocks"),
                ErrorKind::InvalidIssuer => refusal(&format!("is not from the issuer {:?}", issuer.name)),
                ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
                    refusal(&format!("must be a projected one, for the audience {:?}", self.audience))
                }
                _ => refusal("is not valid"),
            })?;
        let subject = claims.claims["sub"].as_str().and_then(|it| it.strip_prefix("system:serviceaccount:"));
        let (namespace, name) =
            subject.and_then(|it| it.split_once(':')).ok_or_else(|| refusal("names none"))?;
        Ok(Some(format!("{namespace}/{name}")))
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
    use jsonwebtoken::{EncodingKey, Header};
    use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as P256, EcdsaKeyPair, KeyPair};
    use serde_json::json;
    use tonic::Code;

    use super::*;

    /// With its key set.
    fn new_key() -> (EncodingKey, Value) {
        let random = ring::rand::SystemRandom::new();
        let secret = EcdsaKeyPair::generate_pkcs8(&P256, &random).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(&P256, secret.as_ref(), &random).unwrap();
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let key =
            json!({ "kty": "EC", "crv": "P-256", "kid": "k", "x": BASE64.encode(x), "y": BASE64.encode(y) });
        (EncodingKey::from_ec_der(secret.as_ref()), json!({ "keys": [{ "kty": "future" }, key] }))
    }

    fn token(algorithm: Algorithm, key: &EncodingKey, changes: Value) -> String {
        let now = jsonwebtoken::get_current_timestamp();
        let mut claims = json!({
            "iss": "ours", "aud": ["fleetcap"], "sub": "system:serviceaccount:shop:claims", "nbf": now, "exp": now + 600,
        });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        jsonwebtoken::encode(&Header { kid: Some("k".into()), ..Header::new(algorithm) }, &claims, key)
            .unwrap()
    }

    #[test]
    fn only_a_token_that_is_right_in_every_way_names_its_account() {
        let (accounts, (key, key_set)) = (ServiceAccounts::new("fleetcap".into()), new_key());
        let good = token(Algorithm::ES256, &key, json!({}));
        assert_eq!(accounts.verify(good.as_bytes()).unwrap_err().code(), Code::Unavailable);
        accounts.trust(&json!({ "issuer": "ours" }), &key_set).unwrap();
        assert!(accounts.trust(&json!({ "issuer": "ours" }), &json!({ "keys": [] })).is_err());
        assert_eq!(accounts.verify(good.as_bytes()).unwrap().unwrap(), "shop/claims");
        assert_eq!(accounts.verify(b"an-ordinary-token").unwrap(), None);

        let now = jsonwebtoken::get_current_timestamp();
        let changed = [
            (json!({ "exp": now - 10 }), "has expired"),
            (json!({ "exp": null }), "projected"),
            (json!({ "exp": (now - 10).to_string() }), "projected"),
            (json!({ "nbf": now + 600 }), "not valid yet"),
            (json!({ "aud": ["https://kubernetes.default.svc"] }), "for the audience \"fleetcap\""),
            (json!({ "aud": null }), "for the audience"),
            (json!({ "aud": [] }), "for the audience"),
            (json!({ "iss": "theirs" }), "not from the issuer"),
            (json!({ "sub": "shop:claims" }), "names none"),
        ];
        let forged = [
            (token(Algorithm::ES256, &new_key().0, json!({})), "is not valid"),
            (token(Algorithm::HS256, &EncodingKey::from_secret(b""), json!({})), "not signed with a key of"),
        ];
        let changed = changed.map(|(changes, words)| (token(Algorithm::ES256, &key, changes), words));
        for (token, words) in changed.into_iter().chain(forged) {
            let refusal = accounts.verify(token.as_bytes()).unwrap_err();
            assert!(
                refusal.code() == Code::Unauthenticated && refusal.message().contains(words),
                "{words}: {refusal}"
            );
        }
    }
}
