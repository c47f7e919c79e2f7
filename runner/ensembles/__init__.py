"""The model to ship from a sweep: an average of its trials, or a refit of its best."""
