//! A map that stays small by forgetting.

use std::collections::HashMap;
use std::hash::Hash;

/// Keeps at least the `CAPACITY` keys used last, and at most twice as many.
#[derive(Debug)]
pub struct Recent<K, V, const CAPACITY: usize> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K, V, const CAPACITY: usize> Default for Recent<K, V, CAPACITY> {
    fn default() -> Self {
        Self { newer: HashMap::new(), older: HashMap::new() }
    }
}

impl<K: Copy + Eq + Hash, V: Default, const CAPACITY: usize> Recent<K, V, CAPACITY> {
    pub fn get(&self, key: K) -> Option<&V> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    /// The key's value, which starts as the default.
    pub fn entry(&mut self, key: K) -> &mut V {
        if self.newer.len() >= CAPACITY {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default())
    }
}
