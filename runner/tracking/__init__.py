"""MLflow as a mirror of the folders."""
