//! Shrinking: removes the items that a finding does not need.

/// Removes halves, then quarters and so on down to single items, wherever `still_hits` allows it.
/// At least one item stays. `still_hits` ends the work early by answering `None`.
pub async fn minimize<T: Clone>(
    mut items: Vec<T>,
    mut still_hits: impl AsyncFnMut(&[T]) -> Option<bool>,
) -> Vec<T> {
    let mut size = items.len().div_ceil(2);
    while items.len() > 1 {
        let (before, mut start) = (items.len(), 0);
        while start < items.len() {
            let kept = items
                .iter()
                .enumerate()
                .filter(|(position, _)| !(start..start + size).contains(position));
            let kept: Vec<T> = kept.map(|(_, item)| item.clone()).collect();
            match if kept.is_empty() { Some(false) } else { still_hits(&kept).await } {
                Some(true) => items = kept,
                Some(false) => start += size,
                None => return items,
            }
        }
        // One removal can allow another, so single items are retried until none can be removed.
        if size == 1 && items.len() == before {
            break;
        }
        size = size.div_ceil(2);
    }
    items
}

#[cfg(test)]
mod tests {
    use super::minimize;

    #[tokio::test]
    async fn only_what_is_needed_stays_and_a_budget_is_kept() {
        let needs = |items: &[u32]| [3, 17, 18, 40].iter().all(|needed| items.contains(needed));
        assert_eq!(
            minimize((0..50).collect(), async |items| Some(needs(items))).await,
            [3, 17, 18, 40]
        );
        let mut tries = 0..3;
        let partly =
            minimize((0..50).collect(), async |items| tries.next().map(|_| needs(items))).await;
        assert!(needs(&partly) && partly.len() > 4);
    }
}
