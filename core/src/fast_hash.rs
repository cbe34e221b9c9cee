//! Hash tables whose keys are the operator's names, or keyed digests. No peer can choose them, so
//! a quick hash is safe.

pub type FastMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
pub type FastSet<K> = std::collections::HashSet<K, foldhash::fast::RandomState>;
