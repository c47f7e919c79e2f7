"""From what is typed to a checked config. Nothing here imports TensorFlow or MLflow."""
