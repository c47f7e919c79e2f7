"""What sources are made of: arrays, streams, splits, targets and caches."""
