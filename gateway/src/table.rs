//! Hash tables whose keys are the operator's names. No peer can fill one, so a quick hash is safe.

pub(crate) type Table<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
pub(crate) type Set<K> = std::collections::HashSet<K, foldhash::fast::RandomState>;
