//! Summaries of repeated measurements.

/// The value that this share of `values` does not exceed.
pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() as f64 * share).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

/// The least, the median and the most.
pub fn spread(values: &[f64]) -> [f64; 3] {
    [0.0, 0.5, 1.0].map(|share| percentile(values, share))
}
