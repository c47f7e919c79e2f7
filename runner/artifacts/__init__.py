"""A trained model, wherever it is stored: finding, loading, scoring and exporting it."""
