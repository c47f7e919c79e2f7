"""The engine, the loop and their parts. They know nothing of files, Hydra or MLflow."""
