//! An issuer's public keys, from a JWKS file or URL, kept fresh as they rotate.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use parking_lot::Mutex;
use reachgate_client::service::ServiceClient;
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::yaml::Source;
use serde_json::Value;
use tokio::time::Instant;

/// How long a key that the issuer has withdrawn can still be accepted.
const FRESH_FOR: Duration = Duration::from_secs(300);
/// How long a withdrawn key can still be accepted while the issuer cannot be reached.
const USABLE_FOR: Duration = Duration::from_secs(3600);
/// Anyone can send a token with an unknown key id, and must not be able to flood the issuer.
const MIN_LOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
pub(crate) enum KeySource {
    File(PathBuf),
    Url(String),
}

/// A cache of one issuer's public keys.
pub(crate) struct KeySet {
    source: KeySource,
    loaded: Mutex<Option<(Instant, Arc<[Key]>)>>,
    /// The lock is held during a load, so that one load serves all who wait.
    attempts: tokio::sync::Mutex<LoadAttempts>,
    /// The last load failed.
    is_down: AtomicBool,
}

/// The start times of loads. A load is left incomplete if the caller that drives it disconnects.
#[derive(Default)]
struct LoadAttempts {
    latest: Option<Instant>,
    completed: Option<Instant>,
}

pub(super) struct Key {
    pub(super) id: Option<String>,
    pub(super) public: DecodingKey,
    algorithm: Option<Algorithm>,
}

impl Key {
    pub(super) fn could_sign(&self, header: &Header) -> bool {
        self.public.family() == header.alg.family()
            && self.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && (self.id.is_none() || header.kid.is_none() || self.id == header.kid)
    }
}

impl KeySet {
    /// The key set for `source`. Keys from a URL are shared, so that a reload while the issuer is
    /// down does not lose them.
    pub(crate) fn for_source(source: KeySource) -> Arc<Self> {
        static BY_URL: Mutex<Vec<Weak<KeySet>>> = Mutex::new(Vec::new());
        let mut known = BY_URL.lock();
        known.retain(|set| set.strong_count() > 0);
        let shared = known.iter().filter_map(Weak::upgrade).find(|set| set.source == source);
        shared.unwrap_or_else(|| {
            let set = Arc::new(Self {
                source,
                loaded: Mutex::default(),
                attempts: Default::default(),
                is_down: AtomicBool::new(false),
            });
            if matches!(set.source, KeySource::Url(_)) {
                known.push(Arc::downgrade(&set));
            }
            set
        })
    }

    pub(crate) fn check_file(path: &Path) -> Result<(), String> {
        read_file(path).map(drop)
    }

    /// The cached keys. This waits for a load only if none are usable.
    pub(super) async fn current(&self) -> Result<Arc<[Key]>, Refusal> {
        match self.cached_within(USABLE_FOR) {
            Some(keys) => Ok(keys),
            None => self.load_now().await,
        }
    }

    /// Reloads the keys for a token with an unknown key id. An issuer that is down is not waited
    /// for.
    pub(super) async fn refresh(&self) -> Result<Arc<[Key]>, Refusal> {
        match self.cached_within(USABLE_FOR) {
            Some(keys) if self.is_down.load(Ordering::Relaxed) => Ok(keys),
            _ => self.load_now().await,
        }
    }

    /// Reloads stale keys in the background. Keys that nobody has needed yet are left alone.
    pub(super) fn refresh_if_stale(self: &Arc<Self>) {
        let is_old =
            self.loaded.lock().as_ref().is_some_and(|(when, _)| when.elapsed() >= FRESH_FOR);
        if (is_old || self.is_down.load(Ordering::Relaxed)) && self.attempts.try_lock().is_ok() {
            let set = Arc::clone(self);
            tokio::spawn(async move { set.load_now().await });
        }
    }

    /// The keys as of a load that began after this call did.
    async fn load_now(&self) -> Result<Arc<[Key]>, Refusal> {
        let requested_at = Instant::now();
        let mut attempts = self.attempts.lock().await;
        if attempts.completed.is_none_or(|began| began < requested_at) {
            tokio::time::sleep_until(
                attempts.latest.map_or(requested_at, |began| began + MIN_LOAD_INTERVAL),
            )
            .await;
            attempts.latest = Some(Instant::now());
            let loaded = self.load().await;
            let was_down = self.is_down.swap(loaded.is_err(), Ordering::Relaxed);
            match loaded {
                Ok(keys) => *self.loaded.lock() = Some((Instant::now(), keys)),
                Err(_) if was_down => {}
                Err(cause) => tracing::warn!("cannot load an issuer's keys: {cause}"),
            }
            attempts.completed = attempts.latest;
        }
        self.cached_within(USABLE_FOR).ok_or_else(|| {
            Refusal::new(Code::Unavailable, "the keys of the JWT's issuer cannot be loaded")
        })
    }

    fn cached_within(&self, age: Duration) -> Option<Arc<[Key]>> {
        self.loaded.lock().clone().filter(|(when, _)| when.elapsed() < age).map(|(_, keys)| keys)
    }

    async fn load(&self) -> Result<Arc<[Key]>, String> {
        match &self.source {
            KeySource::File(path) => read_file(path),
            KeySource::Url(url) => {
                parse(&ServiceClient::default().get(url).await.map_err(|error| error.to_string())?)
            }
        }
    }
}

fn read_file(path: &Path) -> Result<Arc<[Key]>, String> {
    parse(Source::read(path).map_err(|diagnostic| diagnostic.to_string())?.text().as_bytes())
}

/// Parses a JWKS document. It skips keys that are not public signing keys, which a set may well
/// hold.
fn parse(json: &[u8]) -> Result<Arc<[Key]>, String> {
    let set: Value = serde_json::from_slice(json)
        .map_err(|error| format!("this key set is not JSON: {error}"))?;
    let entries = set
        .get("keys")
        .and_then(Value::as_array)
        .ok_or("this is not a key set: it has no list of `keys`")?;
    let key = |entry: &Value| {
        let jwk: Jwk = serde_json::from_value(entry.clone()).ok()?;
        let public = DecodingKey::from_jwk(&jwk).ok()?;
        let algorithm =
            entry.get("alg").and_then(Value::as_str).map(str::parse).transpose().ok()?;
        // A shared secret in a public document would let anyone sign.
        let signs =
            public.family() != AlgorithmFamily::Hmac && entry.get("use").is_none_or(|u| u == "sig");
        signs.then_some(Key { id: jwk.common.key_id, public, algorithm })
    };
    let keys: Arc<[Key]> = entries.iter().filter_map(key).collect();
    // An empty set is no error: it is how the last key is withdrawn.
    if keys.is_empty() && !entries.is_empty() {
        return Err(
            "no key in this set is an RSA, elliptic-curve or EdDSA key for signatures".to_owned()
        );
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn old_keys_are_renewed_in_the_background_and_no_call_waits_for_that() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys.json");
        let set = KeySet::for_source(KeySource::File(path.clone()));
        let long_ago = Instant::now() - FRESH_FOR;
        *set.loaded.lock() = Some((long_ago, Arc::default()));
        let is_answered_at_once =
            |keys: Option<Result<_, _>>| keys.is_some_and(|keys| keys.is_ok());
        assert!(is_answered_at_once(set.current().now_or_never()));

        set.refresh_if_stale();
        while !set.is_down.load(Ordering::Relaxed) {
            tokio::task::yield_now().await;
        }
        assert!(is_answered_at_once(set.current().now_or_never()));
        assert!(is_answered_at_once(set.refresh().now_or_never()));

        std::fs::write(path, r#"{"keys": []}"#).unwrap();
        while set.cached_within(FRESH_FOR).is_none() {
            set.refresh_if_stale();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}
