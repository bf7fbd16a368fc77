//! The pods whose cgroups need not be read in every pass, which would be most of the plugin's work.

use std::collections::HashMap;

use anyhow::Result;

/// A runtime writes a container's settings just after it has made the cgroup, perhaps over ours.
const TIMES_TO_CONFIRM: u8 = 2;

/// By UID: what each pod is to have, and in how many passes in a row it was given that.
#[derive(Default)]
pub struct Confirmed<T> {
    last_pass: HashMap<String, (T, u8)>,
    this_pass: HashMap<String, (T, u8)>,
    is_trusted: bool,
}

impl<T: PartialEq> Confirmed<T> {
    pub fn begin_pass(&mut self, is_trusted: bool) {
        (self.last_pass, self.is_trusted) = (std::mem::take(&mut self.this_pass), is_trusted);
    }

    /// Calls `apply` unless the pod is known to have what is `wanted`. Both return whether it has.
    pub fn ensure(
        &mut self,
        uid: &str,
        wanted: T,
        apply: impl FnOnce(&T) -> Result<bool>,
    ) -> Result<bool> {
        let same = self.last_pass.get(uid).filter(|(last, _)| *last == wanted);
        let times = same.map_or(0, |(_, times)| *times);
        let has_it = (self.is_trusted && times >= TIMES_TO_CONFIRM) || apply(&wanted)?;
        if has_it {
            self.this_pass.insert(uid.to_owned(), (wanted, times.saturating_add(1)));
        }
        Ok(has_it)
    }
}
