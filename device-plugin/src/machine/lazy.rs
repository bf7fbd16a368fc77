//! Starts a thing when it is first needed. A node's cgroups may appear later than the plugin.

use anyhow::Result;

/// After a failure, the next call tries again.
pub fn started<T>(kept: &mut Option<T>, start: impl FnOnce() -> Result<T>) -> Result<&mut T> {
    let thing = kept.take().map_or_else(start, Ok)?;
    Ok(kept.insert(thing))
}
