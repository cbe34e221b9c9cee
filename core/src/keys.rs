//! The gateway's secret, and the keys derived from it.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use aws_lc_rs::aead;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::private_file::{private_file_options, sync_folder};
use crate::text::hex;

/// One key for each purpose, so that nothing signed for one is valid for another.
pub struct Keys {
    pub chain: Signer,
    pub audit: Signer,
    state: Signer,
    seal: Option<aead::LessSafeKey>,
}

/// An HMAC-SHA256 key. It does not use AWS-LC, which copies over a kilobyte for each of a call's
/// five signatures.
#[derive(Clone)]
pub struct Signer(Hmac<Sha256>);

impl Signer {
    #[expect(clippy::expect_used, reason = "HMAC takes a key of any length")]
    fn new(key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(key).expect("any length is valid"))
    }

    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mut mac = self.0.clone();
        for part in parts {
            mac.update(part);
        }
        mac.finalize().into_bytes().into()
    }

    /// Checks a signature in constant time.
    pub fn verify(&self, message: &[u8], signature: &[u8]) -> bool {
        self.0.clone().chain_update(message).verify_slice(signature).is_ok()
    }
}

/// A keyed, fixed-size digest that stands for some values in the state without revealing them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 16]);

/// Digests are ordered by their bytes. Comparing them as integers avoids a call to `memcmp`.
impl Ord for Digest {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        u128::from(*self).cmp(&u128::from(*other))
    }
}

impl PartialOrd for Digest {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// An id that is not secret can be its own digest.
impl From<u64> for Digest {
    fn from(id: u64) -> Self {
        Self(u128::from(id).to_be_bytes())
    }
}

impl From<Digest> for u128 {
    fn from(Digest(bytes): Digest) -> Self {
        Self::from_be_bytes(bytes)
    }
}

impl From<Digest> for String {
    fn from(Digest(bytes): Digest) -> Self {
        hex(&bytes)
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(|n| Self(n.to_be_bytes())).map_err(|_| "not a digest")
    }
}

impl Keys {
    /// Reads the file `key` in the data folder, and makes it on first use.
    pub fn open(data_dir: &Path) -> io::Result<Self> {
        let path = data_dir.join("key");
        if !path.try_exists()? {
            // The folder is often made inside a repository, by a command that knows nothing of git.
            if let Ok(mut file) = fs::File::create_new(data_dir.join(".gitignore")) {
                file.write_all(
                    b"/key\n/audit/\n/state.jsonl\n/running.jsonl\n/connect.json\n/sessions/\n",
                )?;
            }
            // Renamed into place, so that a crash cannot leave half a key.
            let temp_path = data_dir.join("key.new");
            let mut file =
                private_file_options().create(true).truncate(true).write(true).open(&temp_path)?;
            writeln!(file, "{}", hex(&random_bytes::<32>()?))?;
            file.sync_all()?;
            fs::rename(&temp_path, &path)?;
            sync_folder(data_dir)?;
        }
        Self::read(data_dir)
    }

    pub fn read(data_dir: &Path) -> io::Result<Self> {
        let path = data_dir.join("key");
        let secret = fs::read_to_string(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        })?;
        if secret.trim().len() < 32 {
            let path = path.display();
            return Err(io::Error::other(format!("{path} is too short to be the gateway's key")));
        }
        Ok(Self::derive(secret.trim()))
    }

    pub fn derive(secret: &str) -> Self {
        let master = Signer::new(secret.as_bytes());
        let derived = |purpose: &str| master.sign(&[purpose.as_bytes()]);
        let key = |purpose: &str| Signer::new(derived(purpose).as_ref());
        let seal = aead::UnboundKey::new(&aead::AES_256_GCM_SIV, derived("seal").as_ref());
        Self {
            chain: key("chain"),
            audit: key("audit"),
            state: key("state"),
            seal: seal.ok().map(aead::LessSafeKey::new),
        }
    }

    /// Encrypts `text` so that only [`Keys::unseal`], given the same `context`, can read it.
    pub fn seal(&self, context: &str, text: &str) -> Option<String> {
        let (nonce, mut sealed) = (random_bytes().ok()?, text.as_bytes().to_vec());
        let (aead_nonce, context) =
            (aead::Nonce::assume_unique_for_key(nonce), aead::Aad::from(context));
        self.seal.as_ref()?.seal_in_place_append_tag(aead_nonce, context, &mut sealed).ok()?;
        Some(URL_SAFE_NO_PAD.encode([&nonce[..], &sealed].concat()))
    }

    pub fn unseal(&self, context: &str, sealed: &str) -> Option<String> {
        let mut bytes = URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        let text =
            self.seal.as_ref()?.open_in_place(nonce, aead::Aad::from(context), sealed).ok()?;
        String::from_utf8(text.to_vec()).ok()
    }

    /// A digest that tells two secrets apart and reveals neither.
    pub fn fingerprint(&self) -> Digest {
        self.digest(["fingerprint"])
    }

    /// The keyed digest of a list of strings.
    pub fn digest<S: AsRef<str>>(&self, parts: impl IntoIterator<Item = S>) -> Digest {
        let mut context = self.state.0.clone();
        for part in parts {
            let part = part.as_ref();
            // With the length, ("ab", "c") and ("a", "bc") differ.
            context.update(&(part.len() as u64).to_be_bytes());
            context.update(part.as_bytes());
        }
        Digest(context.finalize().into_bytes().first_chunk().copied().unwrap_or_default())
    }
}

pub fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)
        .map_err(|_| io::Error::other("cannot get random numbers from the operating system"))?;
    Ok(bytes)
}

/// The SHA-256 digest of `bytes`.
pub fn sha256(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(bytes).into()
}
