"""The folders under a home: the source of truth. Nothing here imports TensorFlow or MLflow."""
