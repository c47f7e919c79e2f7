"""Ways to train that make a model smaller. They know nothing of files or MLflow."""
