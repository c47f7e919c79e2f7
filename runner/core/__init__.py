"""The protocols that the parts of a run follow, and their types."""
